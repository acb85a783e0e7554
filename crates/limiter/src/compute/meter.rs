//! What a process knows of its streams.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU64};

use super::lane::Lane;
use crate::ffi::os;
use crate::ffi::sync::{Alarm, Mutex, PerThread};
use crate::ffi::types::Stream;
use crate::time::MILLISECOND;

#[derive(Default)]
pub struct Lanes {
    pub all: Vec<Arc<Lane>>,
    pub captures: Vec<Stream>,
    /// The sampler keeps away from the driver meanwhile.
    pub ending_contexts: usize,
    pub has_sampler: bool,
}

pub struct Meter {
    /// It starts once the process or a neighbour has terms, and never stops.
    pub is_on: AtomicBool,
    pub off_until: AtomicU64,
    /// The sampler holds it while it asks the driver.
    pub lanes: Mutex<Lanes>,
    /// Those that each thread has used, so that a launch takes no lock.
    pub known: Option<PerThread<RefCell<Vec<Arc<Lane>>>>>,
    pub has_captures: AtomicBool,
    pub has_exited: AtomicBool,
    /// Also before the sampler has started.
    pub is_parked: AtomicBool,
    pub alarm: Alarm,
    pub samples: AtomicU64,
}

impl Meter {
    pub fn new() -> Self {
        let (is_on, off_until, lanes, has_captures, has_exited, alarm, samples) =
            Default::default();
        let (known, is_parked) = (PerThread::new(), true.into());
        Self { is_on, off_until, lanes, known, has_captures, has_exited, is_parked, alarm, samples }
    }

    pub fn edit<T>(&self, change: impl FnOnce(&mut Lanes) -> T) -> T {
        let mut lanes = self.lanes.lock();
        let outcome = change(&mut lanes);
        self.has_captures.store(!lanes.captures.is_empty(), SeqCst);
        outcome
    }

    pub fn discard(&self, have_events: bool, is_doomed: impl Fn(&Arc<Lane>) -> bool) {
        let doomed: Vec<_> =
            self.edit(|lanes| lanes.all.extract_if(.., |lane| is_doomed(lane)).collect());
        doomed.iter().for_each(|lane| lane.discard(have_events));
    }

    /// Until the work that has just ended is charged.
    #[cold]
    pub fn await_sample(&self) {
        let (seen, until) = (self.samples.load(SeqCst), os::now().saturating_add(20 * MILLISECOND));
        while self.samples.load(SeqCst).wrapping_sub(seen) < 2
            && !self.is_parked.load(SeqCst)
            && os::now() < until
        {
            os::sleep(MILLISECOND / 10);
        }
    }
}
