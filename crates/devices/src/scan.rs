//! What one vendor's driver reports of its devices.

use std::collections::BTreeMap;
use std::path::PathBuf;

use aliquot_model::hardware::compute_units::Layout;
use aliquot_model::hardware::faults::{InstanceIds, RESET};
use aliquot_model::hardware::mig::MigState;
use aliquot_model::{Device, DeviceId, Mib, Problem, Settings};

pub fn lost() -> Problem {
    Problem::new("it does not answer, and may have fallen off the bus", "check the kernel log")
}

pub fn uncorrectable() -> Problem {
    Problem::new("its memory has had an uncorrectable error", RESET)
}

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
    /// For a MIG instance.
    pub instance: Option<InstanceIds>,
    /// For an NVIDIA card that Aliquot cuts, or has cut.
    pub mig: Option<Result<MigState, Problem>>,
    /// For an AMD card, the compute partition modes that it has, as sysfs spells them.
    pub compute_partitions: Vec<String>,
    /// For an AMD card.
    pub compute_units: Option<Layout>,
    /// For an AMD card, its `gpu_id`.
    pub kfd_id: Option<u32>,
}

impl Gpu {
    pub fn new(device: Device, nodes: Vec<DeviceNode>) -> Self {
        let (instance, mig, compute_partitions, compute_units, kfd_id) = Default::default();
        Self { device, nodes, instance, mig, compute_partitions, compute_units, kfd_id }
    }
}

/// How much of a device is in use right now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Without what the driver keeps for itself. 0 if it is not known.
    pub used: Mib,
    /// By the host's process id. The driver may not list them all.
    pub processes: BTreeMap<u32, Mib>,
    /// In percent. `None` where the driver does not say, as for a MIG instance.
    pub busy: Option<u32>,
    /// The same for each process that is not idle.
    pub busy_processes: Option<BTreeMap<u32, u32>>,
}

/// What one vendor's driver reports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scan {
    pub gpus: Vec<Gpu>,
    pub usage: BTreeMap<DeviceId, Usage>,
    /// What every container needs, whichever card it has.
    pub control_nodes: Vec<DeviceNode>,
    /// The devices that could not be read, and why. One never hides the others.
    pub problems: Vec<String>,
    /// Whether the driver lists a card that does not answer, and so is not in `gpus`.
    pub has_silent_card: bool,
    /// Why the settings leave a device unoffered that they were meant to offer.
    pub unoffered: Option<Problem>,
}

impl Scan {
    /// Decides how each device is offered.
    pub fn under(mut self, settings: &Settings) -> Self {
        let host = rustix::system::sysinfo();
        let host_memory = Mib::within_bytes(host.totalram.saturating_mul(host.mem_unit.into()));
        let mut devices: Vec<_> = self.gpus.iter_mut().map(|gpu| &mut gpu.device).collect();
        self.unoffered = settings.apply(&mut devices, host_memory);
        self
    }
}
