//! A machine's description.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The JSON of a machine file. Facts that only the stand-in NVML reads pass through in `rest`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Machine {
    /// A machine with none has no NVIDIA driver.
    pub driver_version: Option<String>,
    #[serde(default)]
    pub driver_layout: DriverLayout,
    #[serde(default)]
    pub gpus: Vec<NvidiaGpu>,
    #[serde(default)]
    pub amd_gpus: Vec<AmdGpu>,
    #[serde(flatten)]
    pub rest: serde_json::Map<String, serde_json::Value>,
}

impl Machine {
    /// Adds a card for each of `minors`, in the order of their indexes.
    pub fn with_nvidia(mut self, product: &str, memory_mib: u64, minors: &[u32]) -> Self {
        self.driver_version.get_or_insert_with(|| "570.86.15".to_owned());
        self.rest.entry("cuda_driver_version").or_insert(12080.into());
        self.gpus
            .extend(minors.iter().map(|minor| NvidiaGpu::made_up(product, memory_mib, *minor)));
        self
    }

    /// Eight A100s of 40 GB, each cut into two `3g.20gb`.
    pub fn eight_halved_a100s() -> Self {
        let mut machine =
            Self::default().with_nvidia("A100-SXM4-40GB", 40537, &[2, 3, 1, 0, 6, 7, 5, 4]);
        machine.gpus.iter_mut().for_each(|gpu| gpu.cut(&[3, 3]));
        machine
    }

    /// A100s of 40 GB that can be cut, with MIG on and no instance.
    pub fn a100s(minors: &[u32]) -> Self {
        let mut machine = Self::default().with_nvidia("NVIDIA A100-SXM4-40GB", 40960, minors);
        for card in &mut machine.gpus {
            card.cut(&[]);
            card.set("mig_product", "A100-40GB");
        }
        machine
    }

    /// Adds H100s that can be cut, with MIG off.
    pub fn with_h100s(self, minors: &[u32]) -> Self {
        let mut machine = self.with_nvidia("NVIDIA H100 PCIe", 81559, minors);
        for card in machine.gpus.iter_mut().filter(|it| minors.contains(&it.minor)) {
            card.set("compute_capability", json!([9, 0]));
            card.set("mig_product", "H100-80GB PCIe");
        }
        machine
    }

    /// Joins two NVIDIA cards, by their indexes, with four NVLinks.
    pub fn bridge(&mut self, one: usize, other: usize) {
        for (here, there) in [(one, other), (other, one)] {
            let address = self.gpus[there].pci_bus_id.clone();
            self.gpus[here].set("nvlinks", vec![address; 4]);
        }
    }

    pub fn with_amd(mut self, product: &str, memory_mib: u64, count: usize) -> Self {
        let card = AmdGpu {
            name: product.to_owned(),
            memory_total_bytes: memory_mib << 20,
            ..AmdGpu::default()
        };
        self.amd_gpus.extend(vec![card; count]);
        self
    }

    pub fn from_file(path: &Path) -> anyhow::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(path)?)?)
    }
}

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

    pub fn dev_root(self) -> &'static str {
        if self == Self::Operator { self.root() } else { "" }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NvidiaGpu {
    pub uuid: String,
    pub minor: u32,
    pub pci_bus_id: String,
    /// The other fields, which `docs/testing.md` lists.
    #[serde(flatten)]
    pub facts: serde_json::Map<String, Value>,
}

impl NvidiaGpu {
    pub(crate) fn made_up(product: &str, memory_mib: u64, minor: u32) -> Self {
        let facts = [
            ("name", json!(product)),
            ("compute_capability", json!([8, 0])),
            ("pci_class", json!("0x030200")),
            ("memory_total_bytes", json!(memory_mib << 20)),
        ];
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

    pub fn set(&mut self, fact: &str, value: impl Into<Value>) {
        self.facts.insert(fact.to_owned(), value.into());
    }

    /// Turns MIG on, with an instance of each of these sizes, from 1g to 3g, as on an A100 of 40 GB.
    pub fn cut(&mut self, sizes: &[u32]) {
        let mut end = 0u32;
        let instance = |(id, slices): (u32, &u32)| {
            let (profile_id, memory, size) = match slices {
                1 => (19, 4864, 1),
                2 => (14, 9984, 2),
                _ => (9, 20096, 4),
            };
            end = end.next_multiple_of(size) + size;
            json!({
                "uuid": format!("{}-{id}", self.uuid.replace("GPU", "MIG")), "gi_id": id, "ci_id": 0,
                "gi_profile": slices - 1, "gi_profile_id": profile_id, "ci_profile": slices - 1,
                "gi_slices": slices, "ci_slices": slices, "memory_mib": memory, "start": end - size, "slices": size,
                "multiprocessors": 14 * slices, "copy": slices, "decoder": slices - 1,
            })
        };
        let instances: Value = (1..).zip(sizes).map(instance).collect();
        self.set("mig_mode", "enabled");
        self.set("mig_devices", instances);
    }
}

pub const LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AmdGpu {
    pub name: String,
    pub memory_total_bytes: u64,
    /// From 2 up, the card is in `CPX` and `NPS4` mode, and its memory is split evenly.
    pub partitions: u32,
    /// Whether it has partition modes, also while it is in `SPX`.
    pub has_partition_modes: bool,
    pub uncorrected_ecc_errors: u32,
    pub lost: bool,
    /// On its first partition.
    pub processes: Vec<Process>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub memory_mib: u64,
    #[serde(default)]
    pub busy_percent: u32,
}
