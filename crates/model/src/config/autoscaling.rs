//! How Aliquot works with Cluster Autoscaler and Karpenter.

use std::collections::BTreeMap;
use std::num::NonZeroU8;

use serde::{Deserialize, Serialize};

use crate::Vendor;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Autoscaling {
    /// Whether a node with GPU pods is marked as one that must stay.
    pub protect_nodes: bool,
    /// Those that grow for waiting pods, the first choice first.
    pub pools: Vec<NodePool>,
}

impl Default for Autoscaling {
    fn default() -> Self {
        Self { protect_nodes: true, pools: Vec::new() }
    }
}

impl Autoscaling {
    pub(super) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// A kind of node that an autoscaler can add. Its sizes are quantities, as in `768Gi`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodePool {
    pub name: String,
    /// The labels by which the autoscaler knows it.
    pub node_selector: BTreeMap<String, String>,
    /// Others that its nodes have once they are up.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    #[serde(default)]
    pub taints: Vec<PoolTaint>,
    pub cpu: String,
    pub memory: String,
    pub gpus: Vec<PoolCards>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolTaint {
    pub key: String,
    pub value: Option<String>,
    pub effect: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolCards {
    pub product: String,
    pub memory: String,
    pub count: NonZeroU8,
    pub vendor: Option<Vendor>,
    pub slots: Option<NonZeroU8>,
}
