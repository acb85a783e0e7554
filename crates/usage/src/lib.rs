//! What the agent and the limiter share: the limits file, and the layouts of the two files that
//! processes write. The limiter is loaded into every process, so this needs no standard library.
#![no_std]

extern crate alloc;

pub mod activity;
mod limits;
pub mod usage;

use core::sync::atomic::{AtomicU64, Ordering};

pub use limits::{ALL_MEMORY, ANY_CARD, BadLine, CardLimit, DEFAULT_PRIORITY, Limits, uuid};

/// Where a container finds its limits, read-only.
pub const LIMITS_DIRECTORY: &str = "/etc/aliquot";
pub const LIMITS_FILE: &str = "limits";

/// Names another limits file, but only where the container's is absent.
pub const LIMITS_VARIABLE: &str = "ALIQUOT_LIMITS";

/// Beside the limits file: the container's [`usage::Usage`].
pub const USAGE_FILE: &str = "usage";

/// Beside the limits file: each card's [`activity::Activity`], under its id.
pub const CARDS_DIRECTORY: &str = "cards";

/// The first word of a mapped file. All zeroes is an empty file of any version.
///
/// The limiters of several releases use the same files, so a layout can only grow at its end.
#[derive(Default)]
#[repr(transparent)]
pub struct Version(AtomicU64);

impl Version {
    /// Whether the file is of the version `ours`, which an empty one becomes.
    pub fn adopt(&self, ours: u64) -> bool {
        set_once(&self.0, ours) == ours
    }
}

/// Sets `word` if it is 0, and returns what it then holds.
fn set_once(word: &AtomicU64, value: u64) -> u64 {
    word.compare_exchange(0, value, Ordering::SeqCst, Ordering::SeqCst).err().unwrap_or(value)
}
