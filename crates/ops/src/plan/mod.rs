//! Places manifests on a fleet, in order, by the scheduler's own code and with no cluster.

mod claims;
mod explain;
mod fleet;
mod host;
mod input;
mod neighbours;
mod planner;
mod preferences;
mod workload;
mod yaml;

use std::collections::BTreeMap;

use aliquot_core::assignment::Grant;
use aliquot_core::inventory::{Device, DeviceId, Index};
use aliquot_core::units::{Compute, Mib};
pub use explain::{Explanation, Refusal, Remedy, explain};
pub use input::Input;
pub use planner::plan;
use serde::Serialize;
pub use yaml::FileError;

pub const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_NODES: usize = 50_000;
const MAX_CARDS: usize = 1_000_000;
const MAX_PODS: usize = 1_000_000;

fn too_many_nodes() -> yaml::Flaw {
    yaml::Flaw::new("", format!("plan takes at most {MAX_NODES} nodes; split the fleet"))
}

/// Its JSON is a contract with users' programs.
#[derive(Debug, Serialize)]
pub struct Plan {
    pub pods: Vec<PodPlan>,
    /// What was skipped or looked mistaken.
    #[serde(skip)]
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct PodPlan {
    pub namespace: String,
    pub name: String,
    pub node: Option<String>,
    /// Only those with GPUs.
    pub containers: BTreeMap<String, Vec<CardPlan>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct CardPlan {
    pub uuid: DeviceId,
    /// `None` for a running pod whose card is not in the input.
    pub index: Option<Index>,
    #[serde(rename = "memoryMiB")]
    pub memory: Mib,
    #[serde(rename = "computePercent", serialize_with = "Compute::serialize_percent")]
    pub compute: Compute,
}

impl CardPlan {
    fn new<'a>(Grant { id, share }: Grant, devices: impl IntoIterator<Item = &'a Device>) -> Self {
        let index = devices.into_iter().find(|device| device.id == id).map(|device| device.index);
        Self { uuid: id, index, memory: share.memory, compute: share.compute }
    }
}
