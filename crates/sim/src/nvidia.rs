//! An NVIDIA driver, laid out in one of the ways that real hosts have it.

use serde_json::{Value, json};

use crate::machine::{DriverLayout, LIBRARIES, Machine, NvidiaGpu};
use crate::tree::Tree;

pub fn write(machine: &Machine, tree: &Tree) -> anyhow::Result<()> {
    let Some(version) = &machine.driver_version else { return Ok(()) };
    let (layout, machine) = (machine.driver_layout, &crate::mig::with_profiles(machine)?);
    let (libraries, dev) = (layout.library_directory(), format!("{}/dev", layout.dev_root()));

    let library = format!("libnvidia-ml.so.{version}");
    tree.stand_in(&libraries, &library, "nvml.facts", &serde_json::to_value(machine)?)?;
    tree.link(&format!("{libraries}/libnvidia-ml.so.1"), &format!("libnvidia-ml.so.{version}"))?;
    tree.cuda(&libraries, &format!("libcuda.so.{version}"))?;

    let control = [("nvidiactl", 195, 255), ("nvidia-uvm", 510, 0), ("nvidia-uvm-tools", 510, 1)];
    for (name, major, minor) in control {
        tree.device(&format!("{dev}/{name}"), major, minor)?;
    }
    let mut mig_minors = String::new();
    for card in &machine.gpus {
        write_card(card, machine, tree, &mut mig_minors)?;
    }
    tree.file("/proc/driver/nvidia-caps/mig-minors", mig_minors)?;

    let spec = |kind| cdi_spec(machine, kind, version);
    match layout {
        DriverLayout::Host => tree.file("/run/cdi/nvidia.yaml", spec("nvidia.com/gpu")),
        DriverLayout::Operator => {
            tree.file("/run/cdi/management.nvidia.com-gpu.yaml", spec("management.nvidia.com/gpu"))
        }
        DriverLayout::Toolkit => {
            let script = format!(
                "#!/bin/sh\n[ \"$1 $2\" = 'cdi generate' ] && cat <<'END'\n{}\nEND\n",
                spec("nvidia.com/gpu")
            );
            tree.program("/usr/bin/nvidia-ctk", &script)
        }
        DriverLayout::Folder => Ok(()),
    }
}

/// The card in sysfs, and the capabilities of its MIG instances, which are added to `mig_minors`.
fn write_card(
    card: &NvidiaGpu,
    machine: &Machine,
    tree: &Tree,
    mig_minors: &mut String,
) -> anyhow::Result<()> {
    let dev = format!("{}/dev", machine.driver_layout.dev_root());
    tree.device(&format!("{dev}/nvidia{}", card.minor), 195, card.minor)?;
    let fact = |name: &str| card.facts.get(name).unwrap_or(&Value::Null);

    let address = card.pci_bus_id.get(4..).unwrap_or_default().to_lowercase();
    let numa = fact("numa").as_i64().unwrap_or(-1).to_string();
    let mut attributes = vec![("vendor", "0x10de"), ("numa_node", &numa)];
    attributes.extend(fact("pci_class").as_str().map(|class| ("class", class)));
    let device = tree.pci_device(fact("pci_parent").as_str(), &address, &attributes)?;
    let length = machine.rest.get("pci_config_bytes").and_then(Value::as_u64).unwrap_or(256);
    tree.file(
        &format!("/sys/{device}/config"),
        config_space(fact("vgpu"), length.min(4096).try_into()?),
    )?;

    let ids = |it: &Value| ["gi_id", "ci_id"].map(|name| it[name].as_u64().unwrap_or(0));
    let existing: Vec<_> = fact("mig_devices").as_array().into_iter().flatten().map(ids).collect();
    // The driver lists all that there could be, and makes no node for a new instance.
    let possible = (0..15)
        .map(|gpu| [gpu, 0])
        .filter(|it| fact("mig_profiles").is_array() && !existing.contains(it));
    for [gpu, compute] in existing.iter().copied().chain(possible) {
        // The driver's own numbering: 15 GPU instances a card, and 8 compute instances in each.
        let (parent, first) =
            (format!("gpu{}/gi{gpu}", card.minor), 3 + u64::from(card.minor) * 135 + gpu * 9);
        for (name, minor) in
            [(format!("{parent}/ci{compute}"), first + 1 + compute), (parent, first)]
        {
            mig_minors.push_str(&format!("{name}/access {minor}\n"));
            if existing.contains(&[gpu, compute]) {
                tree.device(
                    &format!("{dev}/nvidia-caps/nvidia-cap{minor}"),
                    511,
                    minor.try_into()?,
                )?;
            }
        }
    }
    Ok(())
}

/// All zeroes, but for a virtual GPU: a capability of another kind, and then the vendor's own.
fn config_space(vgpu: &Value, length: usize) -> Vec<u8> {
    let mut config = vec![0; 256];
    if vgpu.is_object() {
        (config[6], config[0x34]) = (0x10, 0x40);
        config[0x40..0x42].copy_from_slice(&[0x01, 0x50]);
        config[0x50..0x5b].copy_from_slice(&[0x09, 0, 31, b'V', b'F', 1, 4, 0, 0, 0, 22]);
        for (at, name) in [(0x5b, "host_driver_version"), (0x65, "host_driver_branch")] {
            let text = vgpu[name].as_str().unwrap_or_default().bytes().take(10);
            config[at..].iter_mut().zip(text).for_each(|(byte, letter)| *byte = letter);
        }
    }
    config.resize(length, 0);
    config
}

/// Its one device is `all`, so a container that is given it by mistake holds every card.
fn cdi_spec(machine: &Machine, kind: &str, version: &str) -> String {
    let layout = machine.driver_layout;
    let node = |card: &NvidiaGpu| {
        let path = format!("/dev/nvidia{}", card.minor);
        json!({"hostPath": format!("{}{path}", layout.dev_root()), "path": path})
    };
    let mount = |name: &str, access: &str| {
        let path = format!("{LIBRARIES}/{name}");
        let options = [access, "nosuid", "nodev", "rbind", "rprivate"];
        json!({"hostPath": format!("{}{path}", layout.root()), "containerPath": path, "options": options})
    };
    // A hook runs in the container's root, where the real ones make links and update the cache.
    let link = format!(
        "for it in libcuda libnvidia-ml; do ln -sf $it.so.{version} .{LIBRARIES}/$it.so.1; done"
    );
    let hook = json!({"hookName": "createContainer", "path": "/bin/sh", "args": ["sh", "-c", link], "env": ["PATH=/usr/bin:/bin"]});
    let spec = json!({
        "cdiVersion": "0.5.0",
        "kind": kind,
        "devices": [{"name": "all", "containerEdits": {"deviceNodes": machine.gpus.iter().map(node).collect::<Vec<_>>()}}],
        "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "mounts": [
                mount(&format!("libcuda.so.{version}"), "ro"), mount(&format!("libnvidia-ml.so.{version}"), "ro"),
                mount("nvml.facts", "ro"), mount("cuda.state", "rw"),
            ],
            "hooks": [hook],
        },
    });
    format!("{spec:#}")
}
