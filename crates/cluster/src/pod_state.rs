//! All that placement and the scheduler need to know of a pod.

use std::time::Duration;

use aliquot_model::{Holder, Host, Request, Uid};
use serde::{Deserialize, Serialize};

use crate::adoption::Adoption;
use crate::elastic::Resize;
use crate::gang::Membership;
use crate::labels::Labels;
use crate::mobility::Mobility;
use crate::node_selection::NodeSelection;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodRef {
    pub uid: Uid,
    pub namespace: String,
    pub name: String,
}

impl std::fmt::Display for PodRef {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// What decides who waits for whom, and who gives way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodMeta {
    pub pod: PodRef,
    pub priority: i32,
    /// In seconds since the epoch, by the API server's clock. It only orders pods.
    pub created: i64,
    /// When it was bound, by the same clock.
    pub started: Option<i64>,
    pub labels: Labels,
    /// Whether its deletion has begun.
    pub is_leaving: bool,
    /// Whether it belongs to its node, as a DaemonSet's pod does, and needs no other if that goes.
    pub is_daemon: bool,
    /// Whether it runs to completion, as a Job's pod does.
    pub ends: bool,
    pub controller: Option<Uid>,
    pub gang: Option<Box<Membership>>,
    /// Only for a pod that has its cards.
    pub resize: Option<Box<Resize>>,
}

impl PodMeta {
    /// What its replacements have in common, also after a rollout of its Deployment.
    pub fn lineage(&self) -> Option<String> {
        let (controller, PodRef { namespace, name, .. }) = (self.controller.as_ref()?, &self.pod);
        let deployment = self
            .labels
            .get("pod-template-hash")
            .and_then(|hash| name.split_once(&format!("-{hash}-")));
        Some(deployment.map_or(controller.to_string(), |(name, _)| format!("{namespace}/{name}")))
    }
    /// For a pod of which no more is known.
    pub fn new(pod: PodRef) -> Self {
        let (priority, created, started, labels, is_leaving, is_daemon, ends, controller, gang) =
            Default::default();
        Self {
            pod,
            priority,
            created,
            started,
            labels,
            is_leaving,
            is_daemon,
            ends,
            controller,
            gang,
            resize: None,
        }
    }
}

/// A GPU pod that has no cards yet, or a gang's member that has no node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PendingPod {
    pub meta: PodMeta,
    pub request: Request,
    /// The extended resources that its limits name.
    pub resources: Vec<String>,
    /// Whether a scheduler other than ours will pick its node.
    pub is_foreign: bool,
    /// Whether kube-scheduler has put it aside, and needs a reason to try it again.
    pub parked: bool,
    /// Whether it has soft preferences among nodes, which only kube-scheduler can weigh.
    pub has_preferences: bool,
    pub may_preempt: bool,
    pub nomination: Nomination,
    /// `None` if no new node could help it, as it waits for something else.
    pub selection: Option<Box<NodeSelection>>,
    /// The node on which a claim of its has devices already.
    pub tied_to: Option<String>,
    /// Whether a scheduling gate holds it back, as Kueue's does.
    pub is_gated: bool,
    /// Whether a node can have only one pod like it.
    pub is_solitary: bool,
    /// Whether the other pods on a node or in its zone can keep it away.
    pub depends_on_neighbours: bool,
    /// Its age when it was read.
    pub waited: Duration,
    /// Its `resourceVersion` then.
    pub version: String,
}

impl PendingPod {
    /// For a pod that any node with room would take.
    pub fn new(meta: PodMeta, request: Request) -> Self {
        let (resources, is_foreign, parked, has_preferences, nomination) = Default::default();
        let (is_gated, is_solitary, depends_on_neighbours, waited, version) = Default::default();
        let (may_preempt, selection) = (true, Some(Box::default()));
        Self {
            meta,
            request,
            resources,
            is_foreign,
            parked,
            has_preferences,
            may_preempt,
            nomination,
            selection,
            tied_to: None,
            is_gated,
            is_solitary,
            depends_on_neighbours,
            waited,
            version,
        }
    }
}

/// The node on which pods were evicted for a pod, as its status says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Nomination {
    /// In `nominatedNodeName`. kube-scheduler may clear it after a failed try, or leave it for ever.
    pub field: Option<String>,
    /// In a condition that only Aliquot writes and clears.
    pub condition: Option<String>,
}

impl Nomination {
    pub const CONDITION: &str = "aliquot.dev/NominatedNode";

    pub fn of(node: &str) -> Self {
        Self { field: Some(node.to_owned()), condition: Some(node.to_owned()) }
    }

    /// The field comes first, as kube-scheduler may have preempted since.
    pub fn node(&self) -> Option<&String> {
        self.field.as_ref().or(self.condition.as_ref())
    }
}

/// A GPU pod that reached its node with no assignment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnassignedPod {
    pub node: String,
    pub pending: PendingPod,
    /// What is wrong with its limits or annotations.
    pub refusal: Option<String>,
    pub adoption: Adoption,
}

/// What the API server says of a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PodState {
    Unbound(PendingPod),
    Unassigned(Box<UnassignedPod>),
    Assigned {
        node: String,
        holder: Holder,
        meta: PodMeta,
        request: Request,
        /// `None` if it must not be moved.
        mobility: Option<Box<Mobility>>,
    },
    /// It has a node, and asks for no GPU.
    NonGpu {
        node: String,
        host: Host,
        /// Only for a gang's member.
        meta: Option<Box<PodMeta>>,
    },
    /// One of Aliquot's agents, which is up.
    Agent {
        node: String,
    },
    /// It has ended, is gone, or has no node, no GPUs and no gang.
    Absent,
}
