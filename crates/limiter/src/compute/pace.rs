//! When a container may launch, from what it has used. Times are nanoseconds.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::ffi::os::{MILLISECOND, SECOND};

/// A card, in thousandths.
pub const WHOLE: u64 = 1000;

/// How much idle time can be saved up.
const CREDIT: u64 = 100 * MILLISECOND;
/// The debt at which launches stop, until all of it is paid.
const SLACK: u64 = 30 * MILLISECOND;
const MAX_DEBT: u64 = 20 * SECOND;

/// A kernel that waits for a held launch runs up debt for as long as that is held. So a gate that
/// has been shut for `STUCK` opens regardless, for half its share of each `PERIOD`. It goes by the
/// wall clock, so that all who wait for each other open together, also on other machines.
const STUCK: u64 = SECOND;
pub const PERIOD: u64 = 4 * SECOND;

#[derive(Clone, Copy)]
pub struct Share {
    /// 0 if none is reserved.
    pub reserved: u64,
    pub ceiling: u64,
}

impl Share {
    pub fn can_bind(self) -> bool {
        self.rate(true) < WHOLE
    }

    /// A share bursts up to its ceiling while no other container wants the card.
    pub fn rate(self, is_contested: bool) -> u64 {
        let rate = if is_contested && self.reserved > 0 {
            self.reserved.min(self.ceiling)
        } else {
            self.ceiling
        };
        rate.clamp(1, WHOLE)
    }
}

/// Moves the container's deadline on by what `busy` of device time costs, and returns its debt.
pub fn charge(deadline: &AtomicU64, now: u64, busy: u64, rate: u64) -> u64 {
    let cost = busy.saturating_mul(WHOLE).checked_div(rate).unwrap_or(0);
    let most = now.saturating_add(if rate < WHOLE { MAX_DEBT } else { 0 });
    let moved = |old: u64| old.max(now.saturating_sub(CREDIT)).saturating_add(cost).min(most);
    let (Ok(old) | Err(old)) = deadline.fetch_update(Relaxed, Relaxed, |old| Some(moved(old)));
    moved(old).saturating_sub(now)
}

#[derive(Default)]
pub struct Gate {
    shut_since: Option<u64>,
}

impl Gate {
    pub fn is_shut(&mut self, now: u64, wall_clock: u64, debt: u64, rate: u64) -> bool {
        self.shut_since = self.shut_since.filter(|_| debt > 0).or((debt > SLACK).then_some(now));
        let is_common_turn = wall_clock % PERIOD < rate.saturating_mul(PERIOD / WHOLE / 2);
        self.shut_since.is_some_and(|since| !(now.saturating_sub(since) > STUCK && is_common_turn))
    }
}

/// How many launches go between two fences. A launcher waits for the fence before last, so that a
/// program which never synchronises cannot queue its work before any debt shows.
#[derive(Clone, Copy)]
pub struct Stride {
    pub launches: u64,
    floor: u64,
}

impl Stride {
    pub const FIRST: Self = Self { launches: 1, floor: 1 };
    const MOST: u64 = 256;
    const WORK: u64 = 2 * MILLISECOND;

    /// The card was done with a stride within `time`.
    pub fn kept_up(self, time: u64) -> Self {
        let times = if time < Self::WORK / 2 { 2 } else { 1 };
        Self { launches: self.launches.saturating_mul(times).min(Self::MOST), ..self }
    }

    /// The launcher had to wait, so `time` is what a stride takes.
    pub fn waited(self, time: u64) -> Self {
        let fitting =
            self.launches.saturating_mul(Self::WORK).checked_div(time).unwrap_or(u64::MAX);
        Self {
            launches: fitting.min(self.launches.saturating_mul(2)).min(Self::MOST).max(self.floor),
            ..self
        }
    }

    /// The queue may be waiting for a later launch, so it is never this short again.
    pub fn gave_up(self) -> Self {
        let floor = self.launches.saturating_mul(2);
        Self { launches: floor, floor }
    }
}

#[cfg(test)]
mod tests {
    use aliquot_usage::activity::{Activity, Identity, State};

    use super::*;

    const TICK: u64 = MILLISECOND / 2;

    /// The thousandths of a time-sliced card that each tenant gets. A tenant is its share and the
    /// length of its kernels, each of which it waits for.
    fn outcome(tenants: &[(u64, u64, u64)]) -> Vec<u64> {
        let (card, ticks) = (Activity::default(), 120_000);
        let mut all: Vec<_> =
            tenants.iter().map(|_| (AtomicU64::new(0), Gate::default(), false, 0, 0)).collect();
        for now in (0..ticks).map(|tick| 100 * SECOND + tick * TICK) {
            for ((_, _, is_shut, left, _), (_, _, kernel)) in all.iter_mut().zip(tenants) {
                *left = if *left == 0 && !*is_shut { *kernel } else { *left };
            }
            let slice = TICK / all.iter().filter(|it| it.3 > 0).count().max(1) as u64;
            for (id, ((deadline, gate, is_shut, left, done), &(reserved, ceiling, _))) in
                (1..).zip(all.iter_mut().zip(tenants))
            {
                let state = if *left > 0 { State::Busy } else { State::Held };
                let crowd = card.report(Identity { process: id, tenant: id }, state, now);
                let rate = Share { reserved, ceiling }.rate(crowd.is_contested);
                let busy = if *left > 0 { TICK / (crowd.busy + 1) } else { 0 };
                *is_shut = gate.is_shut(now, now, charge(deadline, now, busy, rate), rate);
                *done += slice.min(*left);
                *left = left.saturating_sub(slice);
            }
        }
        all.iter().map(|it| it.4 * WHOLE / (ticks * TICK)).collect()
    }

    fn assert_near(tenants: &[(u64, u64, u64)], expected: &[u64]) {
        let got = outcome(tenants);
        assert!(
            got.iter().zip(expected).all(|(got, it)| got.abs_diff(*it) <= 30),
            "{tenants:?}: {got:?}"
        );
    }

    #[test]
    fn a_hard_cap_holds_for_short_and_long_kernels() {
        for share in [100, 250, 500, 750] {
            for kernel in [TICK, 17 * MILLISECOND, 300 * MILLISECOND] {
                assert_near(&[(share, share, kernel)], &[share]);
            }
        }
    }

    #[test]
    fn time_spent_waiting_for_a_neighbour_is_not_charged() {
        for kernel in [TICK, 17 * MILLISECOND] {
            assert_near(&[(250, 250, kernel), (750, 750, kernel)], &[250, 750]);
        }
    }

    #[test]
    fn a_share_bursts_only_on_an_idle_card_and_one_with_no_compute_takes_the_rest() {
        assert_near(&[(300, WHOLE, TICK)], &[WHOLE]);
        assert_near(&[(250, 600, TICK)], &[600]);
        assert_near(&[(300, WHOLE, TICK), (250, 600, TICK)], &[300, 250]);
        assert_near(&[(300, WHOLE, TICK), (0, WHOLE, TICK)], &[300, 700]);
    }

    #[test]
    fn gates_that_are_stuck_open_together() {
        let (mut low, mut high) = (Gate::default(), Gate::default());
        let moments = (0..3 * PERIOD).step_by(10_000_000);
        let both = moments.filter(|now| {
            !(low.is_shut(*now, *now, MAX_DEBT, 100) | high.is_shut(now + 7, *now, MAX_DEBT, 750))
        });
        assert_eq!(both.count(), 2 * 20, "a twentieth of each period but the first");
    }

    #[test]
    fn a_stride_settles_on_two_milliseconds_of_work() {
        let settled = |kernel: u64| {
            (0..20).fold(Stride::FIRST.kept_up(0), |it, _| it.waited(it.launches * kernel)).launches
        };
        assert_eq!([1_000, 20_000, 17 * MILLISECOND].map(settled), [256, 100, 1]);
        assert_eq!(Stride::FIRST.gave_up().gave_up().waited(SECOND).launches, 4);
    }
}
