//! How a pod, or its cluster, wants nodes and cards ranked.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::selection::items;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Packing {
    /// The fullest first.
    Binpack,
    /// The emptiest first.
    Spread,
}

impl FromStr for Packing {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "binpack" => Ok(Self::Binpack),
            "spread" => Ok(Self::Spread),
            _ => Err(format!("{text:?} is not a policy; write binpack or spread")),
        }
    }
}

/// How much slots, compute and memory count in how full a card is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Weights(pub [u16; 3]);

impl Default for Weights {
    fn default() -> Self {
        Self([1; 3])
    }
}

impl FromStr for Weights {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let weight = |name: &str| {
            let mut pairs = items(text).filter_map(|item| item.split_once('='));
            pairs.find(|(key, _)| key.trim() == name)?.1.trim().parse().ok()
        };
        match ["slot", "core", "memory"].map(weight) {
            [Some(slot), Some(core), Some(memory)]
                if items(text).count() == 3 && [slot, core, memory] != [0; 3] =>
            {
                Ok(Self([slot, core, memory]))
            }
            _ => Err(format!(
                "{text:?} is not three weights; write whole numbers up to 65535, not all 0, as in \"slot=1,core=1,memory=3\""
            )),
        }
    }
}

/// With nothing set it is headroom. Its ties go to the least memory left over, and then the least compute.
/// A cluster's has only the first three.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    #[serde(rename = "nodePolicy")]
    pub node: Option<Packing>,
    #[serde(rename = "cardPolicy")]
    pub card: Option<Packing>,
    /// If not, kube-scheduler spreads them over all nodes.
    #[serde(rename = "podsWithoutGpus", default, skip_serializing_if = "std::ops::Not::not")]
    pub places_pods_without_gpus: bool,
    #[serde(skip)]
    pub weights: Weights,
    /// Links come before packing also for one card, and between nodes.
    #[serde(skip)]
    pub links_first: bool,
    /// The highest NUMA node comes before packing, or breaks its ties.
    #[serde(skip)]
    pub numa_first: bool,
    #[serde(skip)]
    pub numa_second: bool,
}

impl Policy {
    /// A pod's own, completed by its cluster's.
    pub fn or(self, cluster: Self) -> Self {
        let (node, card) = (self.node.or(cluster.node), self.card.or(cluster.card));
        Self { node, card, places_pods_without_gpus: cluster.places_pods_without_gpus, ..self }
    }
}
