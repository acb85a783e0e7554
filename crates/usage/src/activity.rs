//! Which processes are computing on one card, across containers.
//!
//! Everything here expires, so a process that dies leaves nothing to clean up. Times are
//! nanoseconds of the monotonic clock.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::Version;

pub const VERSION: u64 = 1;

const SEATS: usize = 128;
const MILLISECOND: u64 = 1_000_000;

/// How late a sampler may be, and still be believed.
const BUSY_FOR: u64 = 50 * MILLISECOND;
/// A card is otherwise idle when no other container has wanted it for this long.
const ACTIVE_FOR: u64 = 200 * MILLISECOND;
const KEPT_FOR: u64 = 2000 * MILLISECOND;

#[repr(C)]
pub struct Activity {
    pub version: Version,
    /// When a process with a compute share was last active, or 0 if that is long ago.
    wanted: AtomicU64,
    seats: [Seat; SEATS],
}

#[derive(Default)]
#[repr(C)]
struct Seat {
    process: AtomicU64,
    tenant: AtomicU64,
    /// When it was last active. The lowest bit says whether it is on the card now.
    beat: AtomicU64,
}

/// A process, and its container. Neither is 0.
#[derive(Clone, Copy)]
pub struct Identity {
    pub process: u64,
    pub tenant: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Idle,
    /// It has work to launch, and is held back.
    Held,
    Busy,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Crowd {
    /// The other processes that are on the card now.
    pub busy: u64,
    /// Whether another container wants the card.
    pub is_contested: bool,
}

impl Activity {
    /// Publishes what a process is doing, and returns what the others are.
    pub fn report(&self, who: Identity, state: State, now: u64) -> Crowd {
        let own = self.seats.iter().find(|seat| seat.process.load(Relaxed) == who.process);
        if state == State::Idle {
            own.inspect(|seat| _ = seat.beat.fetch_and(!1, Relaxed));
        } else if let Some(seat) = own.or_else(|| self.sit(who, now)) {
            seat.beat.store(now & !1 | u64::from(state == State::Busy), Relaxed);
        }
        let mut crowd = Crowd::default();
        for seat in self.seats.iter().filter(|seat| seat.process.load(Relaxed) != who.process) {
            let beat = seat.beat.load(Relaxed);
            let age = beat.abs_diff(now);
            crowd.busy = crowd.busy.saturating_add(if age < BUSY_FOR { beat & 1 } else { 0 });
            crowd.is_contested |= age < ACTIVE_FOR && seat.tenant.load(Relaxed) != who.tenant;
        }
        crowd
    }

    fn sit(&self, who: Identity, now: u64) -> Option<&Seat> {
        let take = |beat: u64| (beat == 0 || beat.abs_diff(now) > KEPT_FOR).then_some(now);
        let seat = self
            .seats
            .iter()
            .find(|seat| seat.beat.fetch_update(Relaxed, Relaxed, take).is_ok())?;
        seat.tenant.store(who.tenant, Relaxed);
        seat.process.store(who.process, Relaxed);
        Some(seat)
    }

    /// Asks the processes that have no compute share to report too.
    pub fn want_reports(&self, now: u64) {
        self.wanted.store(now, Relaxed);
    }

    /// It reads no clock, as each launch asks.
    pub fn are_reports_wanted(&self) -> bool {
        self.wanted.load(Relaxed) != 0
    }

    pub fn expire_want(&self, now: u64) {
        let expire = |wanted: u64| (wanted != 0 && wanted.abs_diff(now) > KEPT_FOR).then_some(0);
        _ = self.wanted.fetch_update(Relaxed, Relaxed, expire);
    }
}

impl Default for Activity {
    fn default() -> Self {
        let (version, wanted) = Default::default();
        Self { version, wanted, seats: core::array::from_fn(|_| Seat::default()) }
    }
}

#[cfg(test)]
mod tests {
    use alloc::format;
    use core::mem::offset_of;

    use super::*;

    #[test]
    fn the_layout_of_version_1_stands() {
        let [wanted, seats] = [offset_of!(Activity, wanted), offset_of!(Activity, seats)];
        let [tenant, beat] = [offset_of!(Seat, tenant), offset_of!(Seat, beat)];
        let layout = format!(
            "activity {VERSION} size={} wanted={wanted} seats={seats}\nseat size={} tenant={tenant} beat={beat}\n",
            size_of::<Activity>(),
            size_of::<Seat>(),
        );
        assert_eq!(layout, include_str!("../tests/samples/activity-v1"));
    }

    #[test]
    fn a_process_that_died_busy_stops_counting_and_gives_up_its_seat() {
        let (card, start) = (Activity::default(), 10 * KEPT_FOR);
        for process in 1..=SEATS as u64 {
            card.report(Identity { process, tenant: 1 }, State::Busy, start);
        }
        let seen = |tenant, after| {
            let Crowd { busy, is_contested } =
                card.report(Identity { process: 999, tenant }, State::Idle, start + after);
            (busy, is_contested)
        };
        assert_eq!([seen(1, 0), seen(2, 0)], [(128, false), (128, true)]);
        assert_eq!([seen(2, 2 * BUSY_FOR), seen(2, 2 * ACTIVE_FOR)], [(0, true), (0, false)]);
        card.report(Identity { process: 500, tenant: 3 }, State::Busy, start + 2 * KEPT_FOR);
        assert_eq!(seen(2, 2 * KEPT_FOR), (1, true));
    }
}
