//! Simulated machines: a host root with sysfs, device nodes and a stand-in driver in it.
//!
//! The product runs its real code against these. Nothing here is linked into it.

mod amd;
mod nvidia;
mod tree;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use amd::{AmdGpu, Process};
use anyhow::Context;
pub use nvidia::{DriverLayout, NvidiaGpu};
use serde::{Deserialize, Serialize};
pub use tree::Nodes;
use tree::Tree;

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

    /// Writes the machine's files under `root`. Writing again changes it under a running program.
    pub fn write(&self, root: &Path, nodes: Nodes) -> anyhow::Result<()> {
        let tree = Tree(root, nodes);
        if let Some(name) = self.rest.get("machine_type").and_then(|it| it.as_str()) {
            tree.file("/sys/class/dmi/id/product_name", format!("{name}\n"))?;
        }
        nvidia::write(self, &tree)?;
        amd::write(&self.amd_gpus, &tree)
    }
}

/// Writes the machine that a JSON file describes, or that a `.tar.gz` of sysfs captures, with
/// libdrm's answers in a `.drm.json` beside it.
pub fn write_root(machine: &Path, root: &Path, nodes: Nodes) -> anyhow::Result<()> {
    let write = || {
        if machine.extension().is_some_and(|extension| extension == "gz") {
            tar::Archive::new(flate2::read::GzDecoder::new(File::open(machine)?)).unpack(root)?;
            let answers = machine.with_extension("").with_extension("drm.json");
            let answers = if answers.exists() {
                serde_json::from_slice(&fs::read(answers)?)?
            } else {
                Default::default()
            };
            amd::complete(&Tree(root, nodes), &answers)
        } else {
            Machine::from_file(machine)?.write(root, nodes)
        }
    };
    write().with_context(|| format!("{} is not a usable machine file", machine.display()))
}

/// Makes `command` see the machine at `root`, whether it is Aliquot or any other user of NVML.
pub fn attach(command: &mut Command, root: &Path) -> anyhow::Result<()> {
    let inherited = std::env::var_os("LD_LIBRARY_PATH").filter(|paths| !paths.is_empty());
    let ours = root.join(DriverLayout::Host.library_directory().trim_start_matches('/'));
    let paths = [ours].into_iter().chain(inherited.iter().flat_map(std::env::split_paths));
    command.env("ALIQUOT_HOST_ROOT", root).env("LD_LIBRARY_PATH", std::env::join_paths(paths)?);
    Ok(())
}

/// Other people's captures and reference output, if they are beside the checkout. If they are
/// not, it says so where a test harness cannot capture it.
pub fn reference_data(path: &str) -> Option<PathBuf> {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/compat").join(path);
    if !data.exists() {
        let _ = writeln!(
            std::io::stderr(),
            "==> SKIPPED: a test on {path}, as ../shared is not beside this checkout"
        );
    }
    data.exists().then_some(data)
}
