//! Node labels, and the two programs that stand in for NVIDIA's and AMD's labellers.

pub mod gfd;
mod job;
pub mod labels;
mod sink;

pub use job::{Job, Schedule, amd_job, run};
pub use sink::{Cluster, Sink};
