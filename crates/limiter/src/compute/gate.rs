//! Where this process's launches wait for one card.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use aliquot_usage::DEFAULT_PRIORITY;
use aliquot_usage::activity::{Terms, WANTED_WORD, WHOLE};

use super::rules::account::MAX_DEBT;
use crate::ffi::os::{self, File};
use crate::live::Live;
use crate::time::{MILLISECOND, SECOND};

/// The gate opens within this, unless the sampler is stuck in the driver.
const LONGEST_HOLD: u64 = MAX_DEBT + 2 * SECOND;

/// A neighbour with a reservation may idle for this long, and still find the queues short.
const WANTED_FOR: u64 = 600 * SECOND;

pub struct Gate {
    live: &'static Live,
    /// The path of the card's activity.
    pub activity: Vec<u8>,
    pub is_shut: AtomicBool,
    waiters: AtomicUsize,
}

impl Gate {
    pub fn new(live: &'static Live, activity: Vec<u8>) -> Self {
        Self { live, activity, is_shut: false.into(), waiters: 0.into() }
    }

    /// Among containers that have no terms, the card's own turns are fair already.
    pub fn has_terms(&self) -> bool {
        let Terms { reserved, ceiling, priority } = self.live.terms();
        (1..WHOLE).contains(&reserved) || ceiling < WHOLE || priority != DEFAULT_PRIORITY
    }

    /// For the sake of its own terms, or of a neighbour's.
    pub fn needs_measuring(&self, now: u64) -> bool {
        self.has_terms() || {
            let mut words = [0; WANTED_WORD + 1];
            File::shared(&self.activity).inspect(|file| file.read_words(&mut words));
            let [.., wanted] = words;
            wanted != 0 && wanted.abs_diff(now) < WANTED_FOR
        }
    }

    pub fn holds_any(&self) -> bool {
        self.waiters.load(Relaxed) > 0
    }

    #[cold]
    pub fn wait(&self, has_exited: &AtomicBool) {
        let until = os::now().saturating_add(LONGEST_HOLD);
        self.waiters.fetch_add(1, Relaxed);
        while self.is_shut.load(Relaxed) && !has_exited.load(Relaxed) && os::now() < until {
            os::sleep(MILLISECOND / 4);
        }
        self.waiters.fetch_sub(1, Relaxed);
    }
}
