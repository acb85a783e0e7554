//! What the commands work out about a live cluster. The `aliquot` binary only prints it.

pub mod doctor;
pub mod explain;
pub mod fleet;
pub mod inspector;
pub mod live;
pub mod overview;
pub mod page;
pub mod stranded;
pub mod usage;
