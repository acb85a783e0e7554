//! What the operator's commands work out. The `aliquot` binary only prints it.

pub mod doctor;
pub mod explain;
pub mod live;
pub mod overview;
pub mod page;
pub mod quotas;
pub mod stranded;
