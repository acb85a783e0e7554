//! Runs a trace of pods through the scheduler's own placement, or through a baseline to compare with.
//!
//! Aliquot's policies see each pod only when it arrives.

mod baseline;
mod chooser;
mod cluster;
pub mod jobs;
mod own;
pub mod plot;
mod policy;
mod run;
pub mod trace;

pub use cluster::{Cluster, Outcome};
pub use policy::{Contender, Policy};
pub use run::{Churn, arrivals, churn, inert, write_placements};
