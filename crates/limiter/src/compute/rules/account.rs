//! Whether a process may launch on a card, from what its container reserves, wants and has used.
//!
//! A container has one deadline: the time by which it has paid for what it has used, at the rate
//! that was its due just then. It is held while that is later than the next turn. Unless it has a
//! ceiling, it is held only for the sake of a neighbour that wants the card and owes less.

use alloc::vec::Vec;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use aliquot_usage::activity::{Demand, Identity, Seat, Terms, WHOLE};

use super::bill::Bill;
use super::{division, scaled, turns};
use crate::time::{MILLISECOND, SECOND};

/// How much idle time can be saved up.
const CREDIT: u64 = 100 * MILLISECOND;
pub const MAX_DEBT: u64 = 30 * SECOND;

/// A neighbour that pauses for less than this still wants the card.
const PAUSE: u64 = 3 * MILLISECOND;

const LATELY: u64 = 16 * MILLISECOND;
/// A process that has lately had work for less of the time is kept back by something else than the
/// card, which would only idle if others were held for it.
const HUNGRY: u64 = WHOLE * 2 / 3;

/// What a process is found doing on a card.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    pub now: u64,
    pub wall_clock: u64,
    /// Since the last sample.
    pub gap: u64,
    pub is_busy: bool,
    /// Whether any of its work has ended since then.
    pub has_progressed: bool,
    pub is_held: bool,
}

pub struct Account {
    who: Identity,
    pub terms: Terms,
    bill: Bill,
    /// How much of `LATELY` it had work.
    appetite: u64,
    last_busy: u64,
    last_active: u64,
}

impl Account {
    pub fn new(who: Identity, terms: Terms) -> Self {
        Self { who, terms, bill: Bill::default(), appetite: 0, last_busy: 0, last_active: 0 }
    }

    /// Returns what to tell the others, and whether launches must wait.
    pub fn update(
        &mut self,
        sample: Sample,
        others: &[Seat],
        deadline: &AtomicU64,
    ) -> (Seat, bool) {
        let Sample { now, wall_clock, gap, is_busy, has_progressed, is_held } = sample;
        let neighbours = others.iter().filter(|it| it.who.tenant != self.who.tenant);
        if has_progressed || !is_busy {
            let began = now.saturating_sub(self.bill.time);
            pay(deadline, (began, now), self.bill.close(wall_clock));
        }
        let deadline = deadline.load(Relaxed);
        if is_busy {
            // The card takes turns between the processes that are busy.
            let crowd = (others.iter().filter(|it| it.is_busy).count() as u64).saturating_add(1);
            let cost = match self.rate(neighbours.clone(), now) {
                WHOLE => 0,
                rate => scaled(gap, WHOLE, rate.saturating_mul(crowd)),
            };
            self.bill.add(gap, cost);
            self.last_busy = now;
        }
        self.appetite = scaled(self.appetite, LATELY.saturating_sub(gap), LATELY);
        if is_busy || is_held {
            (self.appetite, self.last_active) =
                (self.appetite.saturating_add(gap.min(LATELY)), now);
        }

        let is_in_debt = deadline > now.saturating_add(turns::around(wall_clock).1);
        let is_shut = is_in_debt
            && (self.terms.ceiling < WHOLE
                || neighbours.into_iter().any(|it| self.gives_way(it, deadline, now)));
        let (terms, last_busy, appetite) =
            (self.terms, self.last_busy, scaled(self.appetite, WHOLE, LATELY));
        let demand = Demand { terms, is_held, appetite, last_busy, deadline };
        (Seat { who: self.who, beat: self.last_active, is_busy, demand: Some(demand) }, is_shut)
    }

    fn rate<'a>(&self, neighbours: impl Iterator<Item = &'a Seat> + Clone, now: u64) -> u64 {
        let contenders = neighbours.clone().filter_map(|seat| {
            let it = seat.demand.filter(|it| it.appetite > HUNGRY)?;
            let wants = seat.is_busy || it.is_held || now.abs_diff(it.last_busy) < PAUSE;
            wants.then_some((seat.who.tenant, it))
        });
        let contenders = division::distinct(contenders);
        let rate_beside = |terms: fn(&Demand) -> Terms| {
            division::rate(self.terms, &Vec::from_iter(contenders.iter().map(terms)))
        };
        // One with gaps between its kernels needs more of the rest of the time to get what it
        // reserves. That comes out of spare time only.
        let with_gaps = |it: &Demand| Terms {
            reserved: scaled(it.terms.reserved, WHOLE, it.appetite).min(WHOLE),
            ..it.terms
        };
        let rate = rate_beside(with_gaps).max(rate_beside(|it| it.terms).min(self.terms.reserved));
        // One that states no terms may have reserved all the rest.
        let is_beside_unknown = neighbours.into_iter().any(|it| it.is_busy && it.demand.is_none());
        if is_beside_unknown && self.terms.reserved > 0 {
            rate.min(self.terms.reserved)
        } else {
            rate
        }
    }

    /// A kernel cannot be stopped, so a neighbour's pause is filled only once it has lasted as long
    /// as a usual stretch of ours.
    fn gives_way(&self, neighbour: &Seat, deadline: u64, now: u64) -> bool {
        let Some(it) = neighbour.demand else { return neighbour.is_busy };
        let is_at_work =
            neighbour.is_busy || now.abs_diff(it.last_busy) < self.bill.usual.max(PAUSE);
        let is_next = it.is_held && it.terms.ceiling == WHOLE;
        let is_first = (it.deadline, neighbour.who.tenant) < (deadline, self.who.tenant);
        is_first && (it.appetite > HUNGRY || self.bill.usual > LATELY) && (is_at_work || is_next)
    }
}

/// Moves the container's deadline on by the cost of the stretch from `began` to `now`.
fn pay(deadline: &AtomicU64, (began, now): (u64, u64), cost: u64) {
    let (least, most) = (began.saturating_sub(CREDIT), now.saturating_add(MAX_DEBT));
    let moved = |old: u64| (cost > 0).then(|| old.max(least).saturating_add(cost).min(most));
    _ = deadline.fetch_update(Relaxed, Relaxed, moved);
}
