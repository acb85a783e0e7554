//! The scheduler's state: the cluster's, plus the reservations that the API server does not show yet.
//!
//! A share is reserved at filter time, and is given up only when it is certain that no write
//! carries it. Every method is synchronous, and takes the time as an argument.

pub mod actions;
pub mod autoscaling;
pub mod claim;
mod claim_checks;
pub mod claims;
mod defrag;
mod find_room;
mod gang;
mod gangs;
mod head_start;
mod longest_wait;
mod moves;
mod nominate;
pub mod non_gpu_pods;
pub mod objects;
mod observe;
mod queue;
pub mod quota_use;
pub mod rejection;
pub mod reservation;
pub mod reserve;
mod residents;
mod resize;
mod retry;
pub mod room;
mod rounds;
mod steady;
pub mod store;
#[cfg(test)]
mod tests;

pub use actions::Action;
pub use gangs::{GangFacts, GangQuery};
pub use head_start::HeadStart;
pub use nominate::Offer;
pub use retry::RetryRound;
pub use room::Room;
