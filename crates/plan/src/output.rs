//! What `plan` prints.

use std::collections::BTreeMap;

use aliquot_model::{Compute, Device, DeviceId, Grant, Index, Mib, Profile};
use serde::{Deserialize, Serialize};

/// Its JSON is a contract with users' programs.
#[derive(Debug, Serialize)]
pub struct Plan {
    pub pods: Vec<PodPlan>,
    pub totals: Totals,
    /// Only what may ask for GPUs.
    pub skipped: Vec<Skipped>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub add: Option<Purchase>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub without: Option<Without>,
    /// What was skipped or looked mistaken.
    #[serde(skip)]
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Totals {
    pub products: Vec<ProductTotal>,
    pub namespaces: Vec<NamespaceTotal>,
}

/// In GPUs.
#[derive(Debug, Default, Serialize)]
pub struct ProductTotal {
    pub product: String,
    pub gpus: f64,
    pub booked: f64,
    pub idle: f64,
}

#[derive(Debug, Default, Serialize)]
pub struct NamespaceTotal {
    pub namespace: String,
    pub pods: usize,
    pub placed: usize,
    /// In GPUs.
    pub booked: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Skipped {
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub reason: String,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Purchase {
    pub nodes: Vec<Addition>,
    pub cost: Option<f64>,
    /// Whether everything cheaper has been tried.
    pub is_least: bool,
    /// If not, some pods fit on none of the nodes on offer.
    pub fits: bool,
}

#[derive(Debug, Serialize)]
pub struct Addition {
    pub name: String,
    pub count: usize,
    /// Of one.
    pub price: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct Without {
    pub nodes: Vec<String>,
    /// Whether every pod has a place, and none was evicted for good.
    pub fits: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Remedy {
    pub change: String,
    /// Where it would then go.
    pub node: String,
}

#[derive(Debug, Serialize)]
pub struct PodPlan {
    /// Its own name, or that of all its replicas.
    #[serde(skip)]
    pub workload: String,
    #[serde(skip)]
    pub gpus: f64,
    pub namespace: String,
    pub name: String,
    pub node: Option<String>,
    /// Only those with GPUs.
    pub containers: BTreeMap<String, Vec<CardPlan>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The pods that are evicted for it, or for its gang.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub evicts: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CardPlan {
    pub uuid: DeviceId,
    /// `None` for a running pod whose card is not in the input.
    pub index: Option<Index>,
    #[serde(rename = "memoryMiB")]
    pub memory: Mib,
    #[serde(
        rename = "computePercent",
        serialize_with = "Compute::serialize_percent",
        deserialize_with = "Compute::deserialize_percent"
    )]
    pub compute: Compute,
    /// That of a MIG instance or a partition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
    /// The first memory slice of an instance that is cut for the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<u8>,
}

impl CardPlan {
    pub fn new<'a>(
        Grant { id, share }: Grant,
        devices: impl IntoIterator<Item = &'a Device>,
    ) -> Self {
        let index = devices.into_iter().find(|device| device.id == id).map(|device| device.index);
        Self {
            uuid: id,
            index,
            memory: share.memory,
            compute: share.compute,
            profile: share.profile,
            start: share.start,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub cause: String,
    pub nodes: Vec<String>,
}

impl Refusal {
    pub fn ranked(nodes_by_cause: impl IntoIterator<Item = (String, Vec<String>)>) -> Vec<Self> {
        let mut all: Vec<_> =
            nodes_by_cause.into_iter().map(|(cause, nodes)| Self { cause, nodes }).collect();
        all.sort_by_cached_key(|it| (std::cmp::Reverse(it.nodes.len()), it.nodes.first().cloned()));
        all
    }
}
