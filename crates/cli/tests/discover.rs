//! `aliquot discover` on simulated machines, through the real NVML and sysfs code.
#![cfg(test)]

use std::io::Write;
use std::path::Path;
use std::process::{Command, Output};

use aliquot_core::inventory::{Inventory, Mode};
use aliquot_core::record::Record;
use aliquot_sim::{DriverLayout, Machine};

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
    machine.write(root.path()).unwrap();
    discover(root.path(), arguments)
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
    machine.gpus[1].facts.insert("lost".into(), true.into());
    let (inventory, remarks) = on(&machine, &[]);
    assert_eq!(inventory.devices.iter().map(|it| it.index.0).collect::<Vec<_>>(), [0, 2]);
    assert!(remarks.contains("card 1 does not answer"), "{remarks}");
}

#[test]
fn captured_amd_machines_give_one_device_for_each_card_or_partition() {
    let captures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/compat/amd");
    if !captures.exists() {
        return writeln!(
            std::io::stderr(),
            "==> SKIPPED: the captured AMD machines are not beside this checkout"
        )
        .unwrap();
    }
    let cases = [
        ("vega10-1gpu", 1, 16368, Mode::Shared),
        ("mi210-8gpu", 8, 65520, Mode::Shared),
        ("mi308x-8gpu-cpx", 32, 49136, Mode::Whole),
    ];
    for (name, count, memory, mode) in cases {
        let root = tempfile::tempdir().unwrap();
        aliquot_sim::write_root(&captures.join(format!("{name}.tar.gz")), root.path()).unwrap();
        let devices = discover(root.path(), &[]).0.devices;
        assert_eq!(devices.len(), count, "{name}");
        assert_eq!(devices.iter().map(|it| it.memory.0).min(), Some(memory), "{name}");
        assert!(devices.iter().all(|it| it.mode == mode), "{name}");
    }
}
