//! What a process pays for a stretch: the time from one sign of progress on the card to the next.
//!
//! A collective's kernel runs until every rank has launched it. If a rank paid for the time that
//! another is held, it would be held for longer in its turn, and so on without end. But a held rank
//! goes on only at a turn. So a stretch that ends just after one, and whose like is not known to end
//! at other times, was such a wait, and costs only as much as a usual stretch.

use super::{scaled, turns};
use crate::time::MILLISECOND;

/// By how much the clocks of two machines may differ.
const SKEW: u64 = 4 * MILLISECOND;
/// How soon after a turn a held rank reaches its collective, beyond a usual stretch of its own.
const SOON: u64 = 12 * MILLISECOND;
const LATEST: u64 = 40 * MILLISECOND;

/// A stretch that ends by itself outweighs this many of its length that end after a turn.
const WEIGHT: u8 = 3;
const MOST_EVIDENCE: u8 = 4 * WEIGHT;

#[derive(Default)]
pub struct Bill {
    /// Of the stretch that is under way.
    pub time: u64,
    cost: u64,
    /// The mean length of those that were paid for.
    pub usual: u64,
    /// For each half of an octave of length, how sure it is that such stretches end by themselves.
    evidence: [u8; 32],
}

impl Bill {
    pub fn add(&mut self, time: u64, cost: u64) {
        (self.time, self.cost) = (self.time.saturating_add(time), self.cost.saturating_add(cost));
    }

    /// Ends the stretch, and returns its cost.
    pub fn close(&mut self, wall_clock: u64) -> u64 {
        let (time, cost) = (core::mem::take(&mut self.time), core::mem::take(&mut self.cost));
        if time == 0 {
            return 0;
        }
        let (since_turn, _) = turns::around(wall_clock.saturating_add(SKEW));
        let soon = SOON.saturating_add(scaled(self.usual, 3, 2)).min(LATEST);
        let length = (time / MILLISECOND).saturating_pow(2).checked_ilog2().unwrap_or(0);
        match self.evidence.get_mut(length.min(31) as usize) {
            Some(it) if since_turn > soon.min(time) => {
                *it = it.saturating_add(WEIGHT).min(MOST_EVIDENCE);
            }
            Some(0) if (1..time).contains(&self.usual) => return scaled(cost, self.usual, time),
            Some(it) => *it = it.saturating_sub(1),
            None => {}
        }
        self.usual = match self.usual {
            0 => time,
            usual => scaled(usual, 7, 8).saturating_add(time / 8),
        };
        cost
    }
}
