//! What the ledger is told of a pod.

use crate::adoption::Legacy;
use crate::books::{Holding, PodUid};
use crate::inventory::Device;
use crate::report::Sighting;
use crate::request::Request;
use crate::requirement::Labels;
use crate::units::Host;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodRef {
    pub uid: PodUid,
    pub namespace: String,
    pub name: String,
}

/// What decides who waits for whom, and who gives way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Standing {
    pub pod: PodRef,
    pub priority: i32,
    /// In seconds since the epoch, by the API server's clock. It only orders pods.
    pub created: i64,
    pub labels: Labels,
    /// Whether its deletion has begun.
    pub is_leaving: bool,
}

/// A GPU pod that has no cards yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Applicant {
    pub standing: Standing,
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
    /// The node on which pods were evicted for it.
    pub nominated: Option<String>,
}

/// A GPU pod that reached its node with no assignment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stray {
    pub node: String,
    pub applicant: Applicant,
    /// What is wrong with its limits or annotations.
    pub refusal: Option<String>,
    pub legacy: Legacy,
}

impl Stray {
    /// `None` if no other plugin has served it, so that it waits for cards of ours.
    pub fn holding<'a>(
        &self,
        sighting: Option<&Sighting>,
        devices: impl Iterator<Item = &'a Device> + Clone,
    ) -> Option<Holding> {
        (self.legacy.has_run() || sighting.is_some())
            .then(|| self.legacy.holding(sighting, devices))
    }
}

/// What the API server says of a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PodState {
    Unbound(Applicant),
    Unassigned(Box<Stray>),
    Assigned {
        node: String,
        holding: Holding,
        standing: Standing,
        request: Request,
    },
    /// It has a node, and asks for no GPU.
    Guest {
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
