//! Keeps a background job from running twice at once, or too often.

use std::time::{Duration, Instant};

/// The pause before anything that failed is tried again.
pub const RETRY: Duration = Duration::from_secs(1);

/// That of all that is done again with no cause, such as discovery.
pub const PERIOD: Duration = Duration::from_secs(5);

/// The time of one pass, and when the next must come at the latest.
#[derive(Clone, Copy)]
pub struct Clock {
    pub now: Instant,
    pub next: Instant,
}

impl Clock {
    /// If `time` has not come, the next pass is no later.
    pub fn has_reached(&mut self, time: Instant) -> bool {
        if time > self.now {
            self.next = self.next.min(time);
        }
        time <= self.now
    }

    pub fn again_within(&mut self, pause: Duration) {
        self.next = self.next.min(self.now + pause);
    }
}

#[derive(Debug, Default)]
pub struct Pace {
    is_running: bool,
    ended: Option<Instant>,
    pub has_failed: bool,
}

impl Pace {
    /// Whether the job is to start, `pause` after its last end.
    pub fn start(&mut self, pause: Duration, clock: &mut Clock) -> bool {
        let pause = if self.has_failed { pause.max(RETRY) } else { pause };
        let is_due = !self.is_running && self.ended.is_none_or(|it| clock.has_reached(it + pause));
        self.is_running |= is_due;
        is_due
    }

    pub fn is_running(&self) -> bool {
        self.is_running
    }

    pub fn end(&mut self, has_succeeded: bool, now: Instant) {
        *self = Self { is_running: false, ended: Some(now), has_failed: !has_succeeded };
    }
}
