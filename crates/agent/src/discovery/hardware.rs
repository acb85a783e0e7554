//! What a container's cards and the node's labels depend on, as it was last discovered.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_devices::HostRoot;
use aliquot_devices::cdi::Edits;
use aliquot_devices::scan::Gpu;
use aliquot_labeller::labels::set::Labels;
use aliquot_model::{Device, DeviceId, Grant, Health, Inventory, Problem, Vendor};

use super::runtime::Runtime;
use crate::cutting::outcome::Outcome;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hardware {
    /// A card that could not be handed over is unhealthy, with the reason.
    pub gpus: Vec<Gpu>,
    /// The MIG instances that are cut for pods, which are not among `gpus`.
    pub cut: Outcome,
    /// What every container of a vendor gets: control nodes and the driver's files.
    pub common: BTreeMap<Vendor, Edits>,
    pub runtime: Option<Runtime>,
    pub labels: Labels,
    /// The vendors whose drivers answered. `None` if the vendors' labels are another program's.
    pub labelled: Option<BTreeSet<Vendor>>,
    /// What is wrong with the settings.
    pub complaint: Option<Problem>,
    pub uncapped_namespaces: Vec<String>,
    pub no_burst_namespaces: Vec<String>,
    pub hard_compute_cap: bool,
    /// Whether the limiter can be kept only where the host runs no programs.
    pub is_noexec: bool,
}

impl Hardware {
    /// Whether all that it would give a container is still there. A driver's upgrade ends that.
    pub fn is_current(&self, host: &HostRoot) -> bool {
        let mounts = self.common.values().flat_map(|it| &it.mounts).map(|it| &it.host_path);
        let usable = self.gpus.iter().filter(|gpu| gpu.device.health == Health::Healthy);
        mounts
            .chain(usable.flat_map(|gpu| &gpu.nodes).map(|it| &it.host_path))
            .all(|it| host.has(it))
    }

    pub fn allows_burst(&self, namespace: &str) -> bool {
        self.no_burst_namespaces.iter().all(|it| it != namespace && it != "*")
    }

    pub fn device(&self, id: &DeviceId) -> Option<&Device> {
        self.gpu(id).map(|gpu| &gpu.device)
    }

    pub fn gpu(&self, id: &DeviceId) -> Option<&Gpu> {
        self.gpus
            .iter()
            .chain(self.cut.devices().map(|(_, gpu)| gpu))
            .find(|it| it.device.id == *id)
    }

    /// Whether any of them is a share that only the limiter can hold.
    pub fn needs_limiter(&self, grants: &[Grant]) -> bool {
        grants
            .iter()
            .any(|it| self.device(&it.id).is_some_and(|device| it.share.needs_limiter(device)))
    }

    pub fn inventory(&self) -> Inventory {
        Inventory { devices: self.gpus.iter().map(|gpu| gpu.device.clone()).collect() }
    }
}
