//! All that placement and the scheduler need to know of a pod.

use aliquot_model::{Holder, Host, Request, Uid};

use crate::adoption::Adoption;
use crate::budget::Labels;
use crate::node_selection::NodeSelection;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodRef {
    pub uid: Uid,
    pub namespace: String,
    pub name: String,
}

/// What decides who waits for whom, and who gives way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodMeta {
    pub pod: PodRef,
    pub priority: i32,
    /// In seconds since the epoch, by the API server's clock. It only orders pods.
    pub created: i64,
    pub labels: Labels,
    /// Whether its deletion has begun.
    pub is_leaving: bool,
    /// Whether it belongs to its node, as a DaemonSet's pod does, and needs no other if that goes.
    pub is_daemon: bool,
}

/// A GPU pod that has no cards yet.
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
}

/// The node on which pods were evicted for a pod, as its status says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Nomination {
    /// In `nominatedNodeName`. kube-scheduler 1.34 never clears it, and others do after a failed try.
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
    },
    /// It has a node, and asks for no GPU.
    NonGpu {
        node: String,
        host: Host,
    },
    /// One of Aliquot's agents, which is up.
    Agent {
        node: String,
    },
    /// It has ended, is gone, or has neither a node nor GPUs.
    Absent,
}
