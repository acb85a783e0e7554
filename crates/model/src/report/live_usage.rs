//! What an agent sees just now. It changes too often for the Node, so the agent serves it instead.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{DeviceId, Finding, Mib, Record, Uid};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Use {
    #[serde(rename = "memoryMiB")]
    pub memory: Mib,
    /// `None` where the driver does not say.
    #[serde(rename = "computePercent")]
    pub percent: Option<u32>,
}

impl Use {
    pub fn plus(self, other: Self) -> Self {
        let percent = self.percent.zip(other.percent).map(|(one, other)| one.saturating_add(other));
        Self { memory: self.memory.saturating_add(other.memory), percent }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardUse {
    pub all: Use,
    /// What a container with no process on the card uses: nothing, as far as that can be told.
    pub absent: Use,
    /// By pod and container.
    pub pods: BTreeMap<Uid, BTreeMap<String, Use>>,
    /// The pod, the start and the id of each MIG instance that is cut. The rest includes their use.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub instances: Vec<(Uid, u8, DeviceId)>,
}

/// What holds a container to its share.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Enforcer {
    /// By the container's cgroup, and for memory only.
    Kernel,
    Limiter,
    /// One of a later release.
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LiveUsage {
    /// Those whose driver answers.
    pub cards: BTreeMap<DeviceId, CardUse>,
    pub findings: Vec<Finding>,
    /// By pod and container, why nothing holds it to its share.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unenforced: BTreeMap<Uid, BTreeMap<String, String>>,
    /// By pod and container, for each running one that has a share.
    #[serde(rename = "heldBy", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub held_by: BTreeMap<Uid, BTreeMap<String, Vec<Enforcer>>>,
    /// By pod and container, the seconds for which a running one has not computed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub idle: BTreeMap<Uid, BTreeMap<String, u64>>,
}

impl Record for LiveUsage {
    const NAME: &'static str = "/status";
    const VERSION: u32 = 1;
}
