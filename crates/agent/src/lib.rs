//! Labels a node, publishes its GPUs, and hands each container the cards that the scheduler recorded.
//!
//! The agent checks and obeys; it never picks a card. `run` observes the node, asks `reconcile` what
//! to do, and does it. All that it writes follows from the kubelet's checkpoint, the node's pods and
//! claims, and the hardware, so it may be killed at any time.

pub mod container;
mod context;
pub mod cutting;
pub mod discovery;
mod enforcement;
#[cfg(test)]
mod fixtures;
pub mod kubelet;
pub mod node_pods;
pub mod publish;
pub mod reconcile;
mod run;

pub use context::Options;
pub use discovery::host_checks::check_host;
pub use publish::withdraw::withdraw;
pub use run::run;
