//! Places manifests on a fleet, in order, by the scheduler's own code and with no cluster.

mod explain;
mod fleet;
mod input;
pub mod limits;
pub mod node_filters;
pub mod output;
mod planner;
pub mod pod_affinity;
mod preferences;
mod standing;
mod turns;
mod workload;
mod yaml;

pub use explain::{Explanation, Remedy, explain};
pub use input::Input;
pub use output::Refusal;
pub use turns::plan;
pub use yaml::FileError;
