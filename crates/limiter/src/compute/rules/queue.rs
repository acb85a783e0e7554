//! What one stream has queued, as marks between its launches.
//!
//! Work that is queued cannot be held any more, so a stream may have only a few milliseconds behind
//! the kernel that runs. But that kernel may be waiting for a peer, or for a later launch. So the
//! allowance grows for as long as the stream is stuck, and no wait is for ever.

use alloc::collections::VecDeque;

use super::scaled;
use crate::time::{MILLISECOND, SECOND};

/// What is launched, and on what grid. Launches that share it mostly take as long.
pub type Kernel = u64;

/// The work between two marks, unless one kernel is longer.
const STRIDE: u64 = 2 * MILLISECOND;
const MOST_LAUNCHES: u64 = 256;
const ALLOWANCE: u64 = 2 * STRIDE;
/// Below this a kernel is worth queuing early, so that the card does not idle before it.
const LONG: u64 = 50 * MILLISECOND;

/// The guess for a kernel that was never seen to end, and for one whose first run is under way.
const UNKNOWN: u64 = MILLISECOND / 10;
const ON_TRIAL: u64 = 2 * SECOND;

const REMEMBERED: usize = 64;

pub struct Mark<E> {
    pub event: E,
    /// Since the mark before. With none, the stream only waits or copies there.
    pub launches: u64,
    /// The last of them.
    pub kernel: Kernel,
    pub set_at: u64,
}

pub struct Queue<E> {
    marks: VecDeque<Mark<E>>,
    moved_at: u64,
    /// How many launches go before the next mark.
    pub stride: u64,
    lengths: [Option<(Kernel, u64)>; REMEMBERED],
}

fn place(kernel: Kernel) -> usize {
    (kernel.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58) as usize
}

impl<E> Default for Queue<E> {
    fn default() -> Self {
        Self { marks: VecDeque::new(), moved_at: 0, stride: 1, lengths: [None; REMEMBERED] }
    }
}

impl<E> Queue<E> {
    pub fn push(&mut self, mark: Mark<E>) {
        self.marks.push_back(mark);
    }

    pub fn oldest(&self) -> Option<&Mark<E>> {
        self.marks.front()
    }

    /// The stream has passed its oldest mark.
    pub fn pass(&mut self, now: u64) -> Option<E> {
        let Mark { event, launches, kernel, set_at } = self.marks.pop_front()?;
        let time = now.saturating_sub(core::mem::replace(&mut self.moved_at, now).max(set_at));
        // Marks that are passed at one look seem to take no time, so a length falls only by halves.
        let least = self.length(kernel).unwrap_or(0) / 2;
        let each = time.checked_div(launches).map(|each| each.max(least));
        if let Some((each, known)) = each.zip(self.lengths.get_mut(place(kernel))) {
            *known = Some((kernel, each));
            let most = launches.saturating_mul(2).max(self.stride).min(MOST_LAUNCHES);
            self.stride = scaled(STRIDE, 1, each.max(1)).min(most).max(1);
        }
        Some(event)
    }

    fn length(&self, kernel: Kernel) -> Option<u64> {
        let (known, length) = (*self.lengths.get(place(kernel))?)?;
        (known == kernel).then_some(length)
    }

    /// The stride that begins with `kernel`.
    pub fn stride_from(&self, kernel: Kernel) -> u64 {
        if self.length(kernel) > Some(STRIDE) { 1 } else { self.stride }
    }

    pub fn is_long(&self, kernel: Kernel) -> bool {
        self.length(kernel) > Some(LONG)
    }

    pub fn admits(&self, kernel: Kernel, now: u64) -> bool {
        let length = |it: &Mark<E>| {
            self.length(it.kernel).unwrap_or(UNKNOWN).saturating_mul(it.launches).max(UNKNOWN)
        };
        let mut work = self.marks.iter().filter(|mark| mark.launches > 0);
        let Some(running) = work.next() else { return true };
        let guess = if kernel == running.kernel { ON_TRIAL } else { UNKNOWN };
        let (own, behind) =
            (self.length(kernel).unwrap_or(guess), work.map(length).fold(0, u64::saturating_add));
        let due = self.moved_at.max(running.set_at).saturating_add(length(running));
        behind == 0 && own < LONG
            || behind.saturating_add(own) <= ALLOWANCE.saturating_add(now.saturating_sub(due))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `kernel` get into the queue by `now`.
    fn flood(queue: &mut Queue<()>, kernel: Kernel, now: u64) -> usize {
        let launch = |_: &usize| {
            let is_admitted = queue.admits(kernel, now);
            is_admitted
                .then(|| queue.push(Mark { event: (), launches: 1, kernel, set_at: now }))
                .is_some()
        };
        (0..10_000).take_while(launch).count()
    }

    fn knowing(kernel: Kernel, length: u64) -> Queue<()> {
        let mut queue = Queue::default();
        assert_eq!(flood(&mut queue, kernel, 0), 1, "a new kernel runs once before it is queued");
        queue.pass(length);
        queue
    }

    #[test]
    fn a_queue_holds_a_few_milliseconds_and_no_long_kernel() {
        let depth = |length| flood(&mut knowing(1, length), 1, length);
        assert_eq!([MILLISECOND, 17 * MILLISECOND, SECOND].map(depth), [5, 2, 1]);
    }

    #[test]
    fn a_late_look_does_not_open_the_queue() {
        let mut queue = knowing(1, 5 * MILLISECOND);
        assert_eq!(flood(&mut queue, 1, 5 * MILLISECOND), 2);
        (0..2).for_each(|_| _ = queue.pass(20 * MILLISECOND));
        assert_eq!(flood(&mut queue, 1, 20 * MILLISECOND), 2);
    }

    #[test]
    fn launches_go_ahead_of_a_kernel_that_is_stuck() {
        let mut queue = knowing(2, 5 * MILLISECOND);
        assert_eq!([flood(&mut queue, 1, SECOND), flood(&mut queue, 3, SECOND)], [1, 40]);
        assert_eq!(flood(&mut queue, 2, SECOND + 101 * MILLISECOND), 20);
    }

    #[test]
    fn a_stride_settles_on_two_milliseconds_of_work() {
        let settled = |length: u64| {
            let mut queue = Queue::default();
            for set_at in (0..20).map(|round| round * 100 * SECOND) {
                let launches = queue.stride;
                queue.push(Mark { event: (), launches, kernel: 1, set_at });
                queue.pass(set_at + launches * length);
            }
            queue.stride
        };
        assert_eq!([1_000, 20_000, 17 * MILLISECOND].map(settled), [256, 100, 1]);
    }
}
