//! One stream that the program launches on.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64};

use super::pace::{PERIOD, Stride};
use crate::ffi::sync::Mutex;
use crate::ffi::types::{Handle, NOT_READY, Stream};
use crate::ffi::{driver, os};
use crate::process::Card;

const NO_TIMING: u32 = 2;
const POLL: u64 = 100_000;

pub struct Lane {
    pub context: Handle,
    pub stream: Stream,
    pub card: &'static Card,
    /// No other thread can ask about a per-thread stream, so an event follows each of its launches.
    tail: Option<Handle>,
    launched: AtomicU64,
    /// How many launches are known to have ended.
    settled: AtomicU64,
    next_fence: AtomicU64,
    /// `None` once the lane is retired.
    fences: Mutex<Option<Fences>>,
    is_retired: AtomicBool,
}

struct Fences {
    /// The one before last, and the last.
    events: [Option<Handle>; 2],
    stride: Stride,
    set_at: u64,
}

impl Lane {
    pub fn new(context: Handle, stream: Stream, card: &'static Card) -> Self {
        let fences = Mutex::default();
        *fences.lock() = Some(Fences { events: [None; 2], stride: Stride::FIRST, set_at: 0 });
        let tail =
            (stream == Stream::PER_THREAD).then(|| driver::create_event(NO_TIMING)).flatten();
        let (launched, settled, next_fence, is_retired) = Default::default();
        Self { context, stream, card, tail, launched, settled, next_fence, fences, is_retired }
    }

    /// A lane of no stream, which is busy until the work that is now on this one has ended.
    pub fn remainder(&self) -> Option<Self> {
        let tail = driver::create_event(NO_TIMING)?;
        driver::record_event(tail, self.stream);
        let empty = Self::new(self.context, Stream::NONE, self.card);
        Some(Self { tail: Some(tail), launched: 1.into(), ..empty })
    }

    pub fn is_retired(&self) -> bool {
        self.is_retired.load(Relaxed)
    }

    /// Before its stream or its context ends.
    pub fn retire(&self, keeps_events: bool) {
        self.is_retired.store(true, SeqCst);
        let fences = self.fences.lock().take().map(|fences| fences.events).unwrap_or_default();
        for event in fences.into_iter().chain([self.tail]).flatten().filter(|_| !keeps_events) {
            driver::destroy_event(event);
        }
    }

    /// After a launch, on the thread that made it.
    #[inline]
    pub fn count(&self) {
        if let Some(tail) = self.tail {
            driver::record_event(tail, self.stream);
        }
        self.launched.fetch_add(1, SeqCst);
    }

    pub fn is_settled(&self) -> bool {
        self.launched.load(SeqCst) == self.settled.load(Relaxed)
    }

    /// For the sampler.
    pub fn is_busy(&self) -> bool {
        let launched = self.launched.load(SeqCst);
        if launched == self.settled.load(Relaxed) {
            return false;
        }
        driver::enter(self.context);
        let answer = match self.tail {
            Some(tail) => driver::query_event(tail),
            None => driver::query_stream(self.stream),
        };
        if answer != Some(NOT_READY) {
            self.settled.store(launched, Relaxed);
        }
        answer == Some(NOT_READY)
    }

    /// Before a launch. It keeps the queue to about two strides.
    #[inline]
    pub fn keep_short(&self) {
        if self.launched.load(Relaxed) >= self.next_fence.load(Relaxed) {
            self.fence();
        }
    }

    #[cold]
    fn fence(&self) {
        // Threads that share a stream take turns, or the others would run ahead of the one that waits.
        let mut guard = self.fences.lock();
        let is_still_due = self.launched.load(Relaxed) >= self.next_fence.load(Relaxed);
        let Some(fences) = guard.as_mut().filter(|_| is_still_due) else { return };
        driver::beside_captures(|| {
            let is_pending =
                |event: Option<Handle>| event.and_then(driver::query_event) == Some(NOT_READY);
            let ([older, newer], began) = (fences.events, os::now());
            let mut now = began;
            while is_pending(older) && now.saturating_sub(began) < PERIOD && !self.is_retired() {
                os::sleep(POLL);
                now = os::now();
            }
            let time = now.saturating_sub(fences.set_at);
            fences.stride = match now.saturating_sub(began) {
                PERIOD.. => fences.stride.gave_up(),
                1.. => fences.stride.waited(time),
                0 if !is_pending(newer) => fences.stride.kept_up(time),
                0 => fences.stride,
            };
            let event = older.or_else(|| driver::create_event(NO_TIMING));
            event.inspect(|event| _ = driver::record_event(*event, self.stream));
            (fences.events, fences.set_at) = ([newer, event], now);
        });
        self.next_fence
            .store(self.launched.load(Relaxed).saturating_add(fences.stride.launches), Relaxed);
    }
}
