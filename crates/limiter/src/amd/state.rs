//! What a process holds of its AMD cards.

use alloc::collections::BTreeMap;

use crate::ffi::kfd::Kfd;
use crate::ffi::sync::Mutex;

/// The driver's id for a card.
pub type Gpu = u32;

#[derive(Default)]
pub struct Amd {
    /// The bytes that this process holds of each card. It is locked last.
    pub held: Mutex<BTreeMap<Gpu, u64>>,
    /// By handle.
    pub allocations: Mutex<BTreeMap<u64, (Gpu, u64)>>,
    pub managed: Mutex<Managed>,
    /// The card of each compute queue.
    pub queues: Mutex<BTreeMap<u32, Gpu>>,
}

#[derive(Default)]
pub struct Managed {
    /// The end of each range, by its card and its start. None overlap.
    pub ranges: BTreeMap<(Gpu, u64), u64>,
    pub kfd: Option<Kfd>,
}
