//! Turns a machine's GPUs into inventory entries. A vendor is one back end here.

pub mod amd;
mod host;
pub mod nvidia;

use std::path::PathBuf;

use aliquot_core::inventory::Device;
pub use host::HostRoot;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceNode {
    /// Where programs expect it.
    pub path: PathBuf,
    /// Where the host has it, which differs when the driver runs in a container.
    pub host_path: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    pub device: Device,
    /// What opens this device and no other.
    pub nodes: Vec<DeviceNode>,
}

/// What one vendor's driver reports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scan {
    pub gpus: Vec<Gpu>,
    /// What every container needs, whichever card it has.
    pub control_nodes: Vec<DeviceNode>,
    /// The devices that could not be read, and why. One never hides the others.
    pub problems: Vec<String>,
}
