//! Why the scheduler will not put a pod on a node. Users read these in pod events.

use aliquot_placement::{Cause, Unfit};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("the pod is not waiting for GPUs: it is bound, deleted, or not yet seen")]
    NotWaiting,
    #[error("a Binding to {node} may still land; the pod is placed again once that is settled")]
    Unsettled { node: String },

    #[error("the pod's claim has its devices on {node}")]
    Tied { node: String },
    #[error("node's room is kept for the pod, which waits for other pods to end")]
    Nominated,
    #[error("node's free room is kept for a pod that has waited longer")]
    Kept,
    #[error("the pod waits with its gang {name}: {reason}")]
    Gang { name: String, reason: String },
    #[error("kube-scheduler has not accepted the other members of the pod's gang yet")]
    Held,
    #[error(transparent)]
    Unfit(Unfit),
}

impl Rejection {
    /// `None` if it says nothing of the node.
    pub fn cause(&self) -> Option<Cause> {
        match self {
            Self::NotWaiting | Self::Unsettled { .. } | Self::Nominated | Self::Held => None,
            Self::Tied { .. } => Some(Cause::Selection),
            Self::Kept | Self::Gang { .. } => Some(Cause::Cards),
            Self::Unfit(unfit) => unfit.cause(),
        }
    }
}
