//! What the operator's commands work out. The `aliquot` binary only prints it.

pub mod plan;
