//! What only a node's agent can know of its pods and its kubelet. It is written with the inventory.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{DeviceId, Record, Uid};

/// By container, the cards that the kubelet's checkpoint shows. It may show none.
pub type CheckpointCards = BTreeMap<String, Vec<DeviceId>>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeReport {
    /// The agent's own pod. The inventory counts only while that runs, which takes no clock to tell.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<Uid>,
    /// The pods that another device plugin gave their cards.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub inherited: BTreeMap<Uid, CheckpointCards>,
    /// The pods that are kept from starting, as their cards have no room for them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub overbooked: BTreeSet<Uid>,
    /// Resources that the kubelet still takes for another plugin's, and would fail a pod for.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub retiring: BTreeSet<String>,
    /// Why the agent cannot prepare containers, though it runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stuck: Option<String>,
    /// For the pods that ask for other sizes, or are being given them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub resizes: BTreeMap<Uid, ResizeProgress>,
    /// The pods that must be evicted, as they have borrowed memory that its owner needs.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub borrowers: BTreeSet<Uid>,
    /// The pods that have been idle for as long as they allow, and have been warned.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub idle: BTreeSet<Uid>,
    /// Whether the kubelet can have a ResourceClaim prepared.
    #[serde(rename = "servesClaims", default, skip_serializing_if = "std::ops::Not::not")]
    pub serves_claims: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResizeProgress {
    /// That of the assignment that the agent speaks of.
    pub revision: u32,
    /// Whether every container is held to its new size, and uses no more.
    #[serde(rename = "isApplied")]
    pub is_applied: bool,
    /// What that waits for, if it is more than a moment.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<String>,
    /// The containers that cannot be resized, each with why.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub fixed: BTreeMap<String, String>,
}

impl Record for NodeReport {
    const NAME: &'static str = "aliquot.dev/agent";
    const VERSION: u32 = 1;
}
