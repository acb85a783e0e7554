//! Why a container or a claim is held back. Users read these in pod events.

use aliquot_model::{DeviceId, RecordError};

/// A container has one limits file and one mask, so these would lose a cap.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misuse {
    #[error("container {0:?} has GPUs both by a claim and by its limits; use only one of the two")]
    Limits(String),
    #[error("{}", aliquot_cluster::claim::several_claims(.0))]
    Claims(String),
}

/// Users read these in pod events.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CannotStart {
    #[error(
        "no GPU is assigned to container {container:?} yet; the pod's GPUUnassigned event says why, and if it has none, check that Aliquot's scheduler runs"
    )]
    Unassigned { container: String },
    #[error("the pod's {0}; delete the pod, so that it is placed anew")]
    Unreadable(#[from] RecordError),
    #[error("card {0} is no longer on this node; delete the pod, so that it is placed anew")]
    Missing(DeviceId),
    #[error("card {id} is unavailable: {reason}")]
    Unavailable { id: DeviceId, reason: String },
    #[error(
        "card {0} has no room for the pod beside those that already use it; the scheduler evicts it, so that it is placed anew"
    )]
    Overbooked(DeviceId),
    #[error(
        "card {0} is still in use by the containers of a deleted pod; this one starts once they have ended"
    )]
    Terminating(DeviceId),
    #[error("the container waits for {need} on card {card}, as {why}")]
    NotYetCut { card: DeviceId, need: String, why: String },
    #[error(
        "card {0} is no longer cut on demand, and the pod's instance is gone; delete the pod, so that it is placed anew"
    )]
    NoLongerCut(DeviceId),
    #[error(
        "the limiter cannot be loaded with hostUsers: false, as the node has both /run and /var/lib mounted noexec; drop hostUsers, or mount /var/lib/aliquot without noexec"
    )]
    Noexec,
    #[error(transparent)]
    Misuse(#[from] Misuse),
}
