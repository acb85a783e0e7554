//! Why the scheduler will not put a pod on a node. Users read these in pod events.

use aliquot_placement::{Cause, Unfit};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("the pod is not waiting for GPUs: it is bound, deleted, or not yet seen")]
    NotWaiting,
    #[error("a Binding to {node} may still land; the pod is placed again once that is settled")]
    Unsettled { node: String },

    #[error("node's room is kept for the pod, which waits for pods of lower priority to end")]
    Nominated,
    #[error(transparent)]
    Unfit(Unfit),
}

impl Rejection {
    /// `None` if it says nothing of the node.
    pub fn cause(&self) -> Option<Cause> {
        match self {
            Self::NotWaiting | Self::Unsettled { .. } | Self::Nominated => None,
            Self::Unfit(unfit) => unfit.cause(),
        }
    }
}
