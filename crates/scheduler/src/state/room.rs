//! Where room may have appeared since waiting pods were last tried.

use std::collections::BTreeSet;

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
}

impl Room {
    pub(super) fn add(&mut self, freed: Option<Freed>) {
        if let Some(Freed { node, quota }) = freed {
            self.nodes.insert(node);
            self.quotas.extend(quota);
        }
    }
}
