//! Places manifests on a fleet, in order, by the scheduler's own code and with no cluster.

mod cheapest;
mod claims;
mod explain;
mod fleet;
mod input;
pub mod limits;
mod neighbours;
pub mod node_filters;
mod operators;
pub mod output;
mod planner;
pub mod pod_affinity;
mod preferences;
mod purchase;
mod remedies;
mod standing;
mod totals;
mod turns;
mod unmodelled;
mod workload;
mod yaml;

pub use explain::{Explanation, Question, explain};
pub use fleet::{Offer, offers};
pub use input::{Input, Readings};
pub use output::{Refusal, Remedy};
pub use purchase::plan_with_more;
pub use turns::plan;
pub use yaml::FileError;
