//! Simulated machines: a host root with sysfs, device nodes and a stand-in driver in it.
//!
//! The product runs its real code against these. Nothing here is linked into it.

mod amd;
mod machine;
mod mig;
mod nvidia;
mod tree;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;
pub use machine::{AmdGpu, DriverLayout, Machine, NvidiaGpu, Process};
pub use tree::Nodes;
use tree::Tree;

impl Machine {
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

/// One of the project's own comparisons with the programs that it replaces.
pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/compat").join(path)
}

/// The captures of AMD machines, which are other people's data, if they are beside the checkout.
/// If they are not, it says so where a test harness cannot capture it.
pub fn amd_captures() -> Option<PathBuf> {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/compat/amd");
    if !data.exists() {
        let _ = writeln!(
            std::io::stderr(),
            "==> SKIPPED: a test on AMD's captures, as ../shared is not beside this checkout"
        );
    }
    data.exists().then_some(data)
}
