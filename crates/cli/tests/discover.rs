//! `aliquot discover` on simulated machines, through the real NVML and sysfs code.
#![cfg(test)]

use std::path::Path;
use std::process::{Command, Output};

use aliquot_model::{Health, Inventory, Mode, Record};
use aliquot_sim::{DriverLayout, Machine, Nodes};

fn discover(root: &Path, arguments: &[&str]) -> (Inventory, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_aliquot"));
    command.args(["discover", "-o", "json", "--host-root"]).arg(root).args(arguments);
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success());
    (
        Inventory::decode(str::from_utf8(&stdout).unwrap()).unwrap(),
        String::from_utf8(stderr).unwrap(),
    )
}

fn on(machine: &Machine, arguments: &[&str]) -> (Inventory, String) {
    let root = tempfile::tempdir().unwrap();
    machine.write(root.path(), Nodes::Plain).unwrap();
    discover(root.path(), arguments)
}

#[test]
fn the_driver_is_found_where_gke_bottlerocket_and_talos_keep_it() {
    let machine = Machine::default().with_nvidia("NVIDIA A10", 24000, &[0]);
    for (directory, count) in [
        ("home/kubernetes/bin/nvidia/lib64", 1),
        ("usr/lib/nvidia/tesla", 1),
        ("usr/local/glibc/usr/lib", 1),
        ("opt/elsewhere", 0),
    ] {
        let root = tempfile::tempdir().unwrap();
        machine.write(root.path(), Nodes::Plain).unwrap();
        let moved = root.path().join(directory);
        std::fs::create_dir_all(&moved).unwrap();
        std::fs::rename(root.path().join("usr/lib/x86_64-linux-gnu"), moved).unwrap();
        assert_eq!(discover(root.path(), &[]).0.devices.len(), count, "{directory}");
    }
}

#[test]
fn both_vendors_are_found_with_index_and_minor_apart() {
    let machine = Machine::default().with_nvidia("NVIDIA A10", 24000, &[2, 0]).with_amd(
        "AMD Instinct MI210",
        65520,
        1,
    );
    let (inventory, remarks) = on(&machine, &[]);
    let spelt = inventory.devices.iter().map(|it| {
        format!(
            "{} {} {} {} {}",
            it.product,
            it.index.0,
            it.minor.0,
            it.memory,
            it.pci.as_deref().unwrap()
        )
    });
    let expected = [
        "NVIDIA A10 0 2 24000 MiB 0000:1c:00.0",
        "NVIDIA A10 1 0 24000 MiB 0000:1a:00.0",
        "AMD Instinct MI210 0 128 65520 MiB 0000:c0:00.0",
    ];
    assert_eq!(
        (spelt.collect::<Vec<_>>(), remarks.as_str()),
        (expected.map(String::from).into(), "")
    );
}

#[test]
fn the_driver_is_found_under_each_layout() {
    let card = Machine::default().with_nvidia("NVIDIA A10", 24000, &[0]);
    let folder = ["--nvidia-driver-root", DriverLayout::Folder.root()];
    for (driver_layout, arguments) in
        [(DriverLayout::Operator, &[][..]), (DriverLayout::Folder, &folder)]
    {
        assert_eq!(on(&Machine { driver_layout, ..card.clone() }, arguments).0.devices.len(), 1);
    }
}

#[test]
fn with_no_driver_it_says_what_it_looked_for() {
    let (inventory, remarks) = on(&Machine::default(), &[]);
    assert!(inventory.devices.is_empty());
    for part in ["no GPU found", "libnvidia-ml.so.1", "/run/nvidia/driver", "/sys/class/kfd"] {
        assert!(remarks.contains(part), "{remarks}");
    }
    let (_, remarks) = on(&Machine::default().with_nvidia("", 0, &[]), &[]);
    assert!(remarks.contains("NVIDIA: the driver lists no card"), "{remarks}");
}

#[test]
fn one_card_that_does_not_answer_hides_no_other() {
    let mut machine = Machine::default().with_nvidia("NVIDIA A10", 24000, &[0, 1, 2]);
    machine.gpus[1].set("lost", true);
    let (inventory, remarks) = on(&machine, &[]);
    assert_eq!(inventory.devices.iter().map(|it| it.index.0).collect::<Vec<_>>(), [0, 2]);
    assert!(remarks.contains("card 1 does not answer"), "{remarks}");
}

#[test]
fn captured_amd_machines_give_one_device_for_each_card_or_partition() {
    let Some(captures) = aliquot_sim::amd_captures() else { return };
    let cases = [
        ("vega10-1gpu", 1, 16368, Mode::Shared, 0),
        ("mi210-8gpu", 8, 65520, Mode::Shared, 3),
        ("mi308x-8gpu-cpx", 32, 49136, Mode::Whole, 7),
    ];
    for (name, count, memory, mode, xgmi_peers) in cases {
        let root = tempfile::tempdir().unwrap();
        aliquot_sim::write_root(
            &captures.join(format!("{name}.tar.gz")),
            root.path(),
            Nodes::Plain,
        )
        .unwrap();
        let devices = discover(root.path(), &[]).0.devices;
        assert_eq!(devices.len(), count, "{name}");
        assert_eq!(devices.iter().map(|it| it.memory.0).min(), Some(memory), "{name}");
        assert!(devices.iter().all(|it| it.mode == mode), "{name}");
        let links = devices[0].links.iter().filter(|link| link.to_string() == "XGMI");
        assert_eq!(links.count(), xgmi_peers, "{name}");
    }
}

#[test]
fn links_are_drawn_and_one_that_only_one_end_reports_is_not_trusted() {
    let mut machine = Machine::default().with_nvidia("NVIDIA A100", 40960, &[0, 1, 2, 3, 4]);
    let addresses: Vec<_> = machine.gpus.iter().map(|gpu| gpu.pci_bus_id.clone()).collect();
    let ends = [
        vec![&*addresses[1]; 4],
        vec![&*addresses[0]; 4],
        vec![&*addresses[0]],
        vec!["switch"; 6],
        vec!["switch"; 6],
    ];
    let parents = [
        "pci0000:10/a/up/1",
        "pci0000:10/a/up/2",
        "pci0000:10/a/up/3",
        "pci0000:10/b",
        "pci0000:80/a",
    ];
    for (at, gpu) in machine.gpus.iter_mut().enumerate() {
        gpu.set("nvlinks", ends[at].clone());
        gpu.set("pci_parent", parents[at]);
        gpu.set("numa", at / 4);
    }
    let root = tempfile::tempdir().unwrap();
    machine.write(root.path(), Nodes::Plain).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_aliquot"));
    let table =
        command.arg("discover").arg("--host-root").arg(root.path()).output().unwrap().stdout;
    let expected = "\
NVIDIA LINKS  0    1    2    3     4
0             -    NV4  PIX  PHB   SYS
1             NV4  -    PIX  PHB   SYS
2             PIX  PIX  -    PHB   SYS
3             PHB  PHB  PHB  -     NVS6
4             SYS  SYS  SYS  NVS6  -
";
    assert_eq!(str::from_utf8(&table).unwrap().split_once("\n\n").unwrap().1, expected);
}

#[test]
fn an_uncorrectable_memory_error_costs_only_its_own_card() {
    let mut machine =
        Machine::default().with_nvidia("NVIDIA A10", 24000, &[0, 1]).with_amd("", 65520, 2);
    machine.gpus[0].set("uncorrected_ecc_errors", 2);
    machine.amd_gpus[1].uncorrected_ecc_errors = 1;
    let devices = on(&machine, &[]).0.devices;
    assert_eq!(
        devices.iter().map(|it| it.health == Health::Healthy).collect::<Vec<_>>(),
        [false, true, true, false]
    );
    assert_eq!(
        devices[2].product, "AMD Instinct MI210",
        "a card with no name is known by its PCI id"
    );
}

#[test]
fn an_amd_card_that_fails_renumbers_no_other() {
    let mut machine = Machine::default().with_amd("AMD Instinct MI210", 65520, 3);
    machine.amd_gpus[1].lost = true;
    let root = tempfile::tempdir().unwrap();
    machine.write(root.path(), Nodes::Plain).unwrap();
    std::fs::remove_file(root.path().join("sys/class/kfd/kfd/topology/nodes/1/properties"))
        .unwrap();
    let devices = discover(root.path(), &[]).0.devices;
    let states: Vec<_> =
        devices.iter().map(|it| (it.index.0, it.health == Health::Healthy)).collect();
    assert_eq!(states, [(1, false), (2, true)]);
}

#[test]
fn an_mi300s_errors_and_a_virtual_functions_name_are_read() {
    let root = tempfile::tempdir().unwrap();
    Machine::default().with_amd("", 196_288, 1).write(root.path(), Nodes::Plain).unwrap();
    let pci = discover(root.path(), &[]).0.devices.remove(0).pci.unwrap();
    let card = root.path().join("sys/bus/pci/devices").join(pci);
    for gone in ["product_name", "ras/umc_err_count"] {
        std::fs::remove_file(card.join(gone)).unwrap();
    }
    let with_errors = |counts: &str| {
        for (name, text) in [("device", "0x74b5"), ("revision", "0x00"), ("ras/aca_umc", counts)] {
            std::fs::write(card.join(name), text).unwrap();
        }
        discover(root.path(), &[]).0.devices.remove(0)
    };
    let sound = with_errors("ue: 0\nce: 7\nde: 0\n");
    assert_eq!((&*sound.product, sound.health), ("AMD Instinct MI300X VF", Health::Healthy));
    assert_ne!(with_errors("ue: 1\nce: 0\nde: 0\n").health, Health::Healthy);
}

#[test]
fn a_card_with_unified_memory_is_offered_whole() {
    let mut machine = Machine::default().with_nvidia("NVIDIA GB10", 0, &[0]);
    machine.gpus[0].set("memory_total_bytes", serde_json::Value::Null);
    let (inventory, remarks) = on(&machine, &[]);
    let card = &inventory.devices[0];
    assert_eq!(
        (card.mode, card.slots, card.memory.is_zero(), &*remarks),
        (Mode::Whole, 1, false, "")
    );
}
