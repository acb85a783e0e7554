//! Where room may have appeared since waiting pods were last tried, and who is offered it first.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use aliquot_cluster::pod_state::{PodMeta, PodRef};

use aliquot_model::Uid;
use aliquot_placement::Freed;

/// Where room may have appeared.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Room {
    pub(super) nodes: BTreeSet<String>,
    /// The namespaces whose quotas have more left, which is room on every node.
    pub(super) quotas: BTreeSet<String>,
    /// Whether a pod that may preempt has other choices than before, on any node.
    pub(super) has_more_victims: bool,
    /// The pods that have lost a nomination. They have let all other room pass meanwhile.
    pub(super) disappointed: BTreeSet<Uid>,
    /// The pods for which no room has been sought yet, as they now stand.
    pub(super) newcomers: BTreeSet<Uid>,
}

/// The least is the most deserving.
pub(super) fn deserts(pod: &PodMeta) -> impl Ord {
    (Reverse(pod.priority), pod.created, &pod.pod.name)
}

pub(super) fn most_deserving_first(mut pods: Vec<&PodMeta>) -> Vec<PodRef> {
    pods.sort_by_key(|each| deserts(each));
    pods.into_iter().map(|each| each.pod.clone()).collect()
}

impl Room {
    pub(super) fn add(&mut self, freed: Option<Freed>) {
        if let Some(Freed { node, quota }) = freed {
            self.nodes.insert(node);
            self.quotas.extend(quota);
        }
    }
}
