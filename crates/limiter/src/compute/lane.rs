//! One stream that the program launches on. Events mark its launches off, in strides and from its
//! waits and copies, so that it counts as busy only while a kernel is next.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64};

use super::rules::queue::{Kernel, Mark, Queue};
use crate::card::Card;
use crate::ffi::sync::Mutex;
use crate::ffi::types::{Handle, NOT_READY, SUCCESS, Stream};
use crate::ffi::{driver, os};
use crate::time::MILLISECOND;

const NO_TIMING: u32 = 2;
const POLL: u64 = MILLISECOND / 10;

/// Launches that are under way for this long with no mark are longer than the stride allows for.
const UNMARKED_FOR: u64 = 4 * MILLISECOND;

pub struct Lane {
    pub context: Handle,
    pub stream: Stream,
    pub card: &'static Card,
    /// No other thread can ask about a per-thread stream, so an event follows each of its launches.
    tail: Option<Handle>,
    /// A large graph is under way before its launch returns.
    pub is_launching: AtomicBool,
    launched: AtomicU64,
    last_kernel: AtomicU64,
    next_mark: AtomicU64,
    /// Whether the next launch must look at the queue.
    needs_care: AtomicBool,
    /// Its stream or its context has ended.
    is_retired: AtomicBool,
    marks: Mutex<Marks>,
}

#[derive(Default)]
struct Marks {
    queue: Queue<Handle>,
    spare_events: Vec<Handle>,
    /// How many launches have a mark after them, or are known to have ended.
    covered: u64,
    /// Whether the stream may have had a wait or a copy since its last launch.
    is_paused: bool,
    has_progressed: bool,
    unmarked_since: Option<u64>,
}

#[derive(Clone, Copy, Default)]
pub struct Found {
    pub is_busy: bool,
    pub has_progressed: bool,
}

impl Marks {
    fn pass_all(&mut self, now: u64) {
        while self.queue.oldest().is_some_and(|it| driver::query_event(it.event) != Some(NOT_READY))
        {
            self.spare_events.extend(self.queue.pass(now));
            self.has_progressed = true;
        }
    }
}

impl Lane {
    pub fn new(context: Handle, stream: Stream, card: &'static Card) -> Self {
        let marks = Mutex::<Marks>::default();
        marks.lock().is_paused = true;
        let is_per_thread = stream == Stream::PER_THREAD;
        let tail = is_per_thread.then(|| driver::create_event(NO_TIMING)).flatten();
        let (launched, last_kernel, next_mark, is_retired, is_launching) = Default::default();
        let needs_care = true.into();
        Self {
            context,
            stream,
            card,
            tail,
            is_launching,
            launched,
            last_kernel,
            next_mark,
            needs_care,
            is_retired,
            marks,
        }
    }

    pub fn is_retired(&self) -> bool {
        self.is_retired.load(Relaxed)
    }

    /// Before its stream ends. What it has queued runs on, and is still charged.
    pub fn retire(&self) {
        self.pause();
        self.is_retired.store(true, SeqCst);
    }

    /// Once the sampler no longer has it. Its events may have ended with its context.
    pub fn discard(&self, has_events: bool) {
        self.is_retired.store(true, SeqCst);
        let Marks { spare_events, .. } = core::mem::take(&mut *self.marks.lock());
        for event in spare_events.into_iter().chain(self.tail).filter(|_| has_events) {
            driver::destroy_event(event);
        }
    }

    pub fn is_settled(&self) -> bool {
        let marks = self.marks.lock();
        marks.queue.oldest().is_none() && marks.covered == self.launched.load(SeqCst)
    }

    /// Before a launch. Returns whether the kernel is a long one.
    #[inline]
    pub fn make_room(&self, kernel: Kernel) -> bool {
        self.needs_care.load(Relaxed) && driver::beside_captures(|| self.await_room(kernel))
    }

    #[cold]
    fn await_room(&self, kernel: Kernel) -> bool {
        loop {
            let (mut marks, now) = (self.marks.lock(), os::now());
            marks.pass_all(now);
            if self.is_retired() {
                return false;
            } else if marks.queue.admits(kernel, now) {
                self.cover(&mut marks);
                if core::mem::take(&mut marks.is_paused) {
                    self.mark(&mut marks, 0);
                }
                self.next_mark
                    .store(marks.covered.saturating_add(marks.queue.stride_from(kernel)), Relaxed);
                self.needs_care.store(false, Relaxed);
                return marks.queue.is_long(kernel);
            }
            drop(marks);
            os::sleep(POLL);
        }
    }

    /// After a launch, on the thread that made it.
    #[inline]
    pub fn count(&self, kernel: Kernel, needs_mark: bool) {
        if let Some(tail) = self.tail {
            driver::record_event(tail, self.stream);
        }
        self.last_kernel.store(kernel, Relaxed);
        if self.launched.fetch_add(1, SeqCst).saturating_add(1) >= self.next_mark.load(Relaxed)
            || needs_mark
        {
            self.end_stride(false);
        }
    }

    /// Before the stream gets work that is no kernel. From here on it is not asked about, so it may
    /// also be captured.
    pub fn pause(&self) {
        self.end_stride(true);
    }

    #[cold]
    fn end_stride(&self, is_paused: bool) {
        let mut marks = self.marks.lock();
        self.cover(&mut marks);
        marks.is_paused |= is_paused;
        self.needs_care.store(true, Relaxed);
    }

    fn cover(&self, marks: &mut Marks) {
        let launched = self.launched.load(SeqCst);
        let launches = launched.saturating_sub(core::mem::replace(&mut marks.covered, launched));
        if launches > 0 && !self.is_retired() {
            self.mark(marks, launches);
        }
    }

    fn mark(&self, marks: &mut Marks, launches: u64) {
        let event = marks.spare_events.pop().or_else(|| self.create_event());
        if let Some(event) =
            event.filter(|it| driver::record_event(*it, self.stream) == Some(SUCCESS))
        {
            let kernel = self.last_kernel.load(Relaxed);
            marks.queue.push(Mark { event, launches, kernel, set_at: os::now() });
        }
        marks.unmarked_since = None;
    }

    /// It must be of the stream's context, which need not be the current one.
    fn create_event(&self) -> Option<Handle> {
        driver::within(self.context, || driver::create_event(NO_TIMING))
    }

    /// For the sampler. To ask about the legacy stream would spoil a capture.
    pub fn look(&self, now: u64, is_beside_capture: bool) -> Found {
        let (mut marks, launched) = (self.marks.lock(), self.launched.load(SeqCst));
        let may_ask = !(is_beside_capture && self.stream == Stream::LEGACY);
        let has_unmarked = (launched > marks.covered || self.is_launching.load(Relaxed)) && may_ask;
        if has_unmarked || marks.queue.oldest().is_some() {
            driver::enter(self.context);
            marks.pass_all(now);
        }
        let is_busy = match marks.queue.oldest() {
            Some(mark) => mark.launches > 0,
            None => has_unmarked && self.is_unmarked_work_pending(&mut marks, launched, now),
        };
        Found { is_busy, has_progressed: core::mem::take(&mut marks.has_progressed) }
    }

    fn is_unmarked_work_pending(&self, marks: &mut Marks, launched: u64, now: u64) -> bool {
        let answer =
            self.tail.map_or_else(|| driver::query_stream(self.stream), driver::query_event);
        if answer != Some(NOT_READY) {
            (marks.covered, marks.has_progressed, marks.unmarked_since) = (launched, true, None);
        } else if now.saturating_sub(*marks.unmarked_since.get_or_insert(now)) > UNMARKED_FOR {
            marks.queue.stride = 1;
            self.needs_care.store(true, Relaxed);
        }
        answer == Some(NOT_READY)
    }
}
