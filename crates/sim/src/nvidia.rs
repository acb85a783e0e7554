//! An NVIDIA driver, laid out in one of the ways that real hosts have it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Machine;
use crate::tree::Tree;

const STAND_IN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/nvml.so"));
const LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DriverLayout {
    /// Distribution packages, and a `nvidia.com/gpu` CDI spec.
    #[default]
    Host,
    /// Distribution packages and `nvidia-ctk`, but no CDI spec.
    Toolkit,
    /// The GPU Operator's driver container, and a `management.nvidia.com/gpu` CDI spec.
    Operator,
    /// A bare folder of libraries and programs, as on GKE.
    Folder,
}

impl DriverLayout {
    pub fn root(self) -> &'static str {
        match self {
            Self::Host | Self::Toolkit => "",
            Self::Operator => "/run/nvidia/driver",
            Self::Folder => "/var/lib/nvidia",
        }
    }

    pub fn library_directory(self) -> String {
        format!("{}{}", self.root(), if self == Self::Folder { "/lib64" } else { LIBRARIES })
    }

    fn dev_root(self) -> &'static str {
        if self == Self::Operator { self.root() } else { "" }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NvidiaGpu {
    pub uuid: String,
    pub minor: u32,
    pub pci_bus_id: String,
    /// `name`, `memory_total_bytes`, `mig_mode`, and `lost` for a card that fell off the bus.
    #[serde(flatten)]
    pub facts: serde_json::Map<String, Value>,
}

impl NvidiaGpu {
    pub(crate) fn made_up(product: &str, memory_mib: u64, minor: u32) -> Self {
        let facts = [("name", json!(product)), ("memory_total_bytes", json!(memory_mib << 20))];
        Self {
            uuid: format!(
                "GPU-{:08x}-5a1d-4e57-9c3b-51a7ed000000",
                0x1f3d_5b79_u32.wrapping_mul(minor + 1)
            ),
            minor,
            pci_bus_id: format!("00000000:{:02X}:00.0", 0x1a + minor),
            facts: facts.into_iter().map(|(name, value)| (name.to_owned(), value)).collect(),
        }
    }
}

pub fn write(machine: &Machine, tree: &Tree) -> anyhow::Result<()> {
    let Some(version) = &machine.driver_version else { return Ok(()) };
    let layout = machine.driver_layout;
    let (libraries, dev) = (layout.library_directory(), format!("{}/dev", layout.dev_root()));

    let mut facts = String::new();
    flatten("", &serde_json::to_value(machine)?, &mut facts);
    tree.file(&format!("{libraries}/nvml.facts"), facts)?;
    tree.file(&format!("{libraries}/libnvidia-ml.so.{version}"), STAND_IN)?;
    tree.link(&format!("{libraries}/libnvidia-ml.so.1"), &format!("libnvidia-ml.so.{version}"))?;
    tree.file(&format!("{libraries}/libcuda.so.{version}"), format!("stand-in {version}\n"))?;

    let control = [("nvidiactl", 195, 255), ("nvidia-uvm", 510, 0), ("nvidia-uvm-tools", 510, 1)];
    for (name, major, minor) in control {
        tree.device(&format!("{dev}/{name}"), major, minor)?;
    }
    for card in &machine.gpus {
        tree.device(&format!("{dev}/nvidia{}", card.minor), 195, card.minor)?;
    }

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

/// One `path=value` line for each scalar, and a `length` for each array.
fn flatten(path: &str, value: &Value, lines: &mut String) {
    let mut line =
        |text: &str| lines.push_str(&format!("{}={text}\n", path.trim_start_matches('/')));
    match value {
        Value::Null => {}
        Value::String(text) => line(text),
        Value::Bool(_) | Value::Number(_) => line(&value.to_string()),
        Value::Object(fields) => {
            fields
                .iter()
                .for_each(|(name, field)| flatten(&format!("{path}/{name}"), field, lines));
        }
        Value::Array(items) => {
            flatten(&format!("{path}/length"), &items.len().into(), lines);
            (0..).zip(items).for_each(|(at, item)| flatten(&format!("{path}/{at}"), item, lines));
        }
    }
}

/// Its one device is `all`, so a container that is given it by mistake holds every card.
fn cdi_spec(machine: &Machine, kind: &str, version: &str) -> String {
    let layout = machine.driver_layout;
    let node = |card: &NvidiaGpu| {
        let path = format!("/dev/nvidia{}", card.minor);
        json!({"hostPath": format!("{}{path}", layout.dev_root()), "path": path})
    };
    let mount = |library: &str| {
        let path = format!("{LIBRARIES}/{library}.so.{version}");
        let options = ["ro", "nosuid", "nodev", "rbind", "rprivate"];
        json!({"hostPath": format!("{}{path}", layout.root()), "containerPath": path, "options": options})
    };
    // A hook runs in the container's root, where the real ones make links and update the cache.
    let link = format!("ln -sf libcuda.so.{version} .{LIBRARIES}/libcuda.so.1");
    let hook = json!({"hookName": "createContainer", "path": "/bin/sh", "args": ["sh", "-c", link], "env": ["PATH=/usr/bin:/bin"]});
    let spec = json!({
        "cdiVersion": "0.5.0",
        "kind": kind,
        "devices": [{"name": "all", "containerEdits": {"deviceNodes": machine.gpus.iter().map(node).collect::<Vec<_>>()}}],
        "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "mounts": [mount("libcuda"), mount("libnvidia-ml")],
            "hooks": [hook],
        },
    });
    format!("{spec:#}")
}
