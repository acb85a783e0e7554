//! The one search for room: where a group of pods goes, and who must leave so that all of it fits.
//!
//! A single pod is a group of one. Preempting, reclaiming, waiting and defragmenting differ only in
//! who may leave, which `judge` says, and in whether a leaver needs a new place. `node` finds the
//! cheapest leavers of one node, and `search` goes through the members.

mod closeness;
mod group;
pub mod judge;
mod loans;
pub mod moves;
pub mod node;
mod search;
mod shortfall;
#[cfg(test)]
mod tests;

pub use group::{Group, Means, Member, Mover, Resident, Residents};
pub use node::Budget;
pub use search::{Room, Seat, find};
pub use shortfall::Shortfall;
