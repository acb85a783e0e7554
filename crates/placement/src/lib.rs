//! Which node a pod goes to, which cards it gets there, and who must leave to make room.
//!
//! Nothing here reads a clock, a file or the API server, so the scheduler, `plan` and `replay`
//! reach the same verdict from the same facts.

mod explain;
mod headroom;
pub mod kube_scheduler;
mod placer;
mod quota;
mod remedy;
pub mod resize;
pub mod room;
pub mod search;
mod state;
#[cfg(test)]
mod tests;
mod unfit;

pub use placer::{Access, Placement, Placer};
pub use quota::{Allowance, OverQuota};
pub use remedy::{Change, Remedy, remedies};
pub use state::{ClusterState, Freed};
pub use unfit::{CardUnfit, Cause, Unfit};
