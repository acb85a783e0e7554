//! The default policy: a pod goes where it destroys the least of what recent pods could still use.
//!
//! `docs/packing.md` explains it. Like every policy it only ranks, so its rounding and its floats
//! cannot overbook a card. Nodes in the same state form a class, which is weighed once.

mod bid;
mod forecast;
mod gaps;
mod mix;
mod node;
mod non_gpu;
pub mod offer;
pub mod outlook;
mod premium;
mod scarcity;

pub(crate) use bid::Bid;
pub use mix::Arrival;
