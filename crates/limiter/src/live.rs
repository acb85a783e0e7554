//! The parts of a card's limit that the agent can change under a running process.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use aliquot_usage::activity::{Terms, WHOLE};
use aliquot_usage::{CardLimit, DEFAULT_PRIORITY};

use crate::time::SECOND;

#[derive(Default)]
pub struct Live {
    share_mib: AtomicU64,
    cap_mib: AtomicU64,
    patience: AtomicU64,
    reserved: AtomicU64,
    ceiling: AtomicU64,
    priority: u16,
}

impl Live {
    pub fn new(limit: &CardLimit) -> Self {
        let live = Self { priority: limit.priority.unwrap_or(DEFAULT_PRIORITY), ..Self::default() };
        live.set(limit);
        live
    }

    pub fn set(&self, limit: &CardLimit) {
        self.share_mib.store(limit.memory_mib, Relaxed);
        self.cap_mib
            .store(if limit.is_frozen { limit.memory_mib } else { limit.most_mib() }, Relaxed);
        self.patience
            .store(u64::from(limit.patience_seconds.unwrap_or(0)).saturating_mul(SECOND), Relaxed);
        self.reserved.store(u64::from(limit.compute_thousandths).min(WHOLE), Relaxed);
        self.ceiling.store(limit.ceiling_thousandths.map_or(WHOLE, u64::from).min(WHOLE), Relaxed);
    }

    /// The bytes that are booked for the container. `None` if its memory is not capped.
    pub fn share(&self) -> Option<u64> {
        self.share_mib.load(Relaxed).checked_mul(1 << 20)
    }

    /// The same, with what it may borrow.
    pub fn cap(&self) -> Option<u64> {
        self.cap_mib.load(Relaxed).checked_mul(1 << 20)
    }

    /// How long an allocation within the share waits for borrowers, in nanoseconds.
    pub fn patience(&self) -> u64 {
        self.patience.load(Relaxed)
    }

    pub fn terms(&self) -> Terms {
        let [reserved, ceiling] = [&self.reserved, &self.ceiling].map(|it| it.load(Relaxed));
        Terms { reserved, ceiling, priority: self.priority }
    }
}
