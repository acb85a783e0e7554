//! What the operator's commands work out. The `aliquot` binary only prints it.

pub mod doctor;
pub mod live;
pub mod overview;
pub mod page;
pub mod plan;
pub mod snapshot;

pub use aliquot_cluster::abridged;
