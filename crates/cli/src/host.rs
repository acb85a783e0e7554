//! The flags that say where the host's files are.

use std::path::{Path, PathBuf};

use aliquot_devices::HostRoot;
use clap::Args;

#[derive(Args)]
pub struct Hardware {
    /// Where the host's file system is mounted
    #[arg(long, env = "ALIQUOT_HOST_ROOT", default_value = "/", value_name = "DIR")]
    pub host_root: PathBuf,
    /// The NVIDIA driver's root on the host [default: /run/nvidia/driver, else /]
    #[arg(long, value_name = "DIR")]
    pub nvidia_driver_root: Option<PathBuf>,
}

pub fn host(root: &Path) -> anyhow::Result<HostRoot> {
    anyhow::ensure!(root.is_dir(), "--host-root: {} is not a directory", root.display());
    Ok(HostRoot::new(root))
}
