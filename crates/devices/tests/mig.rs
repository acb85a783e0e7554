//! Cutting, through the bindings that are generated from NVIDIA's header, on the simulated driver.
#![cfg(test)]

use aliquot_devices::HostRoot;
use aliquot_devices::MigChange::{self, Complete, Cut, Destroy, Mode};
use aliquot_devices::nvidia::driver::Driver;
use aliquot_model::hardware::mig::MigState;
use aliquot_model::hardware::mig_products::Product;
use aliquot_model::{Place, Profile};
use aliquot_sim::{Machine, Nodes};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings::nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_RESOURCES as NO_RESOURCES;
use serde_json::json;

struct Host {
    machine: Machine,
    root: tempfile::TempDir,
    driver: Driver,
}

impl Host {
    fn new(machine: Machine) -> Self {
        let root = tempfile::tempdir().unwrap();
        machine.write(root.path(), Nodes::Plain).unwrap();
        let driver = Driver::open(&HostRoot::new(root.path()), None).unwrap();
        Self { machine, root, driver }
    }

    fn set(&mut self, fact: &str, value: serde_json::Value) {
        self.machine.gpus[0].set(fact, value);
        self.machine.write(self.root.path(), Nodes::Plain).unwrap();
    }

    fn state(&self) -> MigState {
        let reading = self.driver.read(&HostRoot::new(self.root.path())).unwrap();
        self.driver.mig_state(&reading.facts.cards[0]).unwrap()
    }

    /// Each instance, with a star if a program could use it.
    fn instances(&self) -> Vec<String> {
        let spell = |(place, id): (Place, Option<_>)| format!("{place}{}", id.map_or("", |_| "*"));
        self.state().instances.into_iter().map(spell).collect()
    }

    fn change(&self, change: MigChange) -> Result<(), NvmlError> {
        self.driver.change_mig(&aliquot_model::DeviceId(self.machine.gpus[0].uuid.clone()), change)
    }
}

fn place(name: &str, start: u8, slices: u8) -> Place {
    Place {
        start,
        slices,
        profile: Profile::of_resource(&format!("nvidia.com/mig-{name}")).unwrap().1,
    }
}

#[test]
fn the_driver_and_the_table_for_fleets_give_the_same_profiles() {
    let products = [
        ("A30", "NVIDIA A30"),
        ("A100-40GB", "NVIDIA A100-PCIE-40GB"),
        ("A100-80GB", "NVIDIA A100 80GB PCIe"),
        ("H100-80GB PCIe", "NVIDIA H100 PCIe"),
        ("H100-80GB SXM", "NVIDIA H100 80GB HBM3"),
        ("H100-94GB NVL", "NVIDIA H100 NVL"),
        ("H200-141GB", "NVIDIA H200"),
        ("B200-180GB", "NVIDIA B200"),
        ("RTX PRO 6000 Blackwell", "NVIDIA RTX PRO 6000 Blackwell Server Edition"),
    ];
    for (row, name) in products {
        let product = Product::named(name).unwrap();
        let mut machine = Machine::default().with_nvidia(name, product.memory.0, &[0]);
        machine.gpus[0].cut(&[]);
        machine.gpus[0].set("mig_product", row);
        assert_eq!(Host::new(machine).state().slicing, product.slicing(), "{name}");
    }
}

#[test]
fn an_overlap_a_wrong_start_and_a_profiles_limit_are_refused() {
    let host = Host::new(Machine::a100s(&[0]));
    let (half, media) = (place("3g.20gb", 4, 4), place("1g.5gb.me", 0, 1));
    [Cut(half), Complete(half), Complete(half), Cut(media)]
        .into_iter()
        .for_each(|it| host.change(it).unwrap());
    for taken in [half, place("1g.5gb", 6, 1), place("7g.40gb", 0, 8), place("1g.5gb.me", 1, 1)] {
        assert!(
            matches!(host.change(Cut(taken)), Err(NvmlError::UnexpectedVariant(NO_RESOURCES))),
            "{taken}"
        );
    }
    for illegal in [place("2g.10gb", 1, 2), place("2g.10gb", 2, 1)] {
        assert!(matches!(host.change(Cut(illegal)), Err(NvmlError::InvalidArg)), "{illegal}");
    }
    assert_eq!(host.instances(), ["1g.5gb.me at slice 0", "3g.20gb at slice 4*"]);
}

#[test]
fn an_instance_in_use_is_not_destroyed_and_a_monitor_can_stop_that_halfway() {
    let mut machine = Machine::a100s(&[0]);
    machine.gpus[0].cut(&[3]);
    machine.gpus[0].facts["mig_devices"][0]["processes"] = json!([{"pid": 7, "memory_mib": 9}]);
    let (mut host, half) = (Host::new(machine), place("3g.20gb", 0, 4));
    assert!(matches!(host.change(Destroy(half)), Err(NvmlError::InUse)));
    assert_eq!(host.instances(), ["3g.20gb at slice 0*"]);

    host.machine.gpus[0].cut(&[3]);
    host.set("monitor_holds", json!("gpu_instances"));
    assert!(matches!(host.change(Destroy(half)), Err(NvmlError::InUse)));
    assert_eq!(host.instances(), ["3g.20gb at slice 0"]);
    host.set("monitor_holds", json!(null));
    host.change(Destroy(half)).unwrap();
    assert_eq!(host.instances(), [""; 0]);
}

#[test]
fn the_mode_changes_only_on_an_idle_card_that_needs_no_reset() {
    let (mut host, whole) =
        (Host::new(Machine::default().with_h100s(&[0])), place("7g.80gb", 0, 8));
    assert!(matches!(host.change(Cut(whole)), Err(NvmlError::NotSupported)));
    host.set("processes", json!([{"pid": 7, "memory_mib": 9}]));
    assert!(matches!(host.change(Mode(true)), Err(NvmlError::InUse)) && !host.state().is_on);
    host.set("processes", json!([]));
    [Mode(true), Cut(whole)].into_iter().for_each(|it| host.change(it).unwrap());
    assert!(matches!(host.change(Mode(false)), Err(NvmlError::InUse)) && host.state().is_on);

    let a100 = Host::new(Machine::a100s(&[0]));
    assert!(
        a100.state().needs_reset
            && matches!(a100.change(Mode(false)), Err(NvmlError::ResetRequired))
    );
}
