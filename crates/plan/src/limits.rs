//! The largest input that `plan` takes.

use crate::yaml;

pub const MAX_FILE_BYTES: u64 = 1 << 30;

pub const MAX_NODES: usize = 50_000;

pub const MAX_CARDS: usize = 1_000_000;

pub const MAX_PODS: usize = 1_000_000;

pub fn too_many_nodes() -> yaml::Flaw {
    yaml::Flaw::new("", format!("plan takes at most {MAX_NODES} nodes; split the fleet"))
}
