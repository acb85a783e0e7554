//! What the processes of one container hold of its cards.
//!
//! There is no lock and no running total. A process writes only its own slot, with one store, so
//! it may be killed anywhere. It owns the slot while it holds a lock on the byte of that
//! number, which the kernel drops at its death.

use alloc::vec::Vec;
use core::mem::offset_of;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use crate::{Version, set_once};

pub const VERSION: u64 = 1;
pub const MAX_PROCESSES: usize = 1024;
pub const MAX_CARDS: usize = 32;

#[repr(C)]
pub struct Usage {
    pub version: Version,
    tenant: AtomicU64,
    cards: [Card; MAX_CARDS],
    /// For each of `cards`.
    needs: [Need; MAX_CARDS],
}

/// An allocation within the container's share that the driver has refused, and that waits.
#[derive(Default)]
#[repr(C)]
pub struct Need {
    /// In nanoseconds of the wall clock. It lapses by itself, as the process may be killed.
    until: AtomicU64,
    /// How many more the card must have free.
    bytes: AtomicU64,
}

impl Need {
    pub fn publish(&self, bytes: u64, until: u64) {
        self.bytes.store(bytes, SeqCst);
        self.until.store(until, SeqCst);
    }
}

/// One card's row, as the agent reads it. It never maps the file, which a container could truncate.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Reading {
    /// By slot. Those of dead processes are among them.
    pub bytes: Vec<u64>,
    pub need: u64,
}

impl Reading {
    /// `words` gives so many words of the file from an offset in bytes, with 0 for what it lacks.
    pub fn of(key: u128, wall_clock: u64, words: impl Fn(usize, usize) -> Vec<u64>) -> Self {
        let word = |offset| words(offset, 1).first().copied().unwrap_or(0);
        let row = |at: usize| offset_of!(Usage, cards) + at * size_of::<Card>();
        let Some(at) = (0..MAX_CARDS).find(|at| word(row(*at)) == folded(key)) else {
            return Self::default();
        };
        let slots = usize::try_from(word(row(at) + offset_of!(Card, slots))).unwrap_or(usize::MAX);
        let need = offset_of!(Usage, needs) + at * size_of::<Need>();
        let is_due = word(need + offset_of!(Need, until)) > wall_clock;
        Self {
            bytes: words(row(at) + offset_of!(Card, bytes), slots.min(MAX_PROCESSES)),
            need: if is_due { word(need + offset_of!(Need, bytes)) } else { 0 },
        }
    }
}

fn folded(key: u128) -> u64 {
    u64::try_from(((key >> 64) ^ key) & u128::from(u64::MAX)).unwrap_or(0).max(1)
}

#[repr(C)]
pub struct Card {
    key: AtomicU64,
    /// When the compute used so far is paid for, in nanoseconds of the monotonic clock.
    pub deadline: AtomicU64,
    /// No slot from this one on was ever used.
    slots: AtomicU64,
    bytes: [AtomicU64; MAX_PROCESSES],
}

impl Usage {
    /// What tells this container from its neighbours: the first `proposal`, which must not be 0.
    pub fn tenant(&self, proposal: u64) -> u64 {
        set_once(&self.tenant, proposal)
    }

    /// The row of the card with this UUID, unless other cards have taken them all.
    pub fn card(&self, uuid: u128) -> Option<&Card> {
        let key = folded(uuid);
        self.cards.iter().find(|card| set_once(&card.key, key) == key)
    }

    pub fn need(&self, row: &Card) -> Option<&Need> {
        self.cards.iter().zip(&self.needs).find(|(it, _)| core::ptr::eq(*it, row)).map(|it| it.1)
    }

    /// For the holder of the slot's lock.
    pub fn clear(&self, slot: usize) {
        self.cards
            .iter()
            .filter_map(|card| card.used_slots().get(slot))
            .for_each(|it| it.store(0, SeqCst));
    }
}

impl Card {
    pub fn used(&self) -> u64 {
        self.used_slots().iter().map(|it| it.load(SeqCst)).fold(0, u64::saturating_add)
    }

    /// The slots that hold anything.
    pub fn holders(&self) -> impl Iterator<Item = usize> {
        self.used_slots()
            .iter()
            .enumerate()
            .filter(|(_, it)| it.load(SeqCst) > 0)
            .map(|(slot, _)| slot)
    }

    pub fn set(&self, slot: usize, bytes: u64) {
        if slot >= self.used_slots().len() {
            self.slots.fetch_max((slot as u64).saturating_add(1), SeqCst);
        }
        self.bytes.get(slot).inspect(|it| it.store(bytes, SeqCst));
    }

    /// Raises a slot from `held` by `more`, if all slots then stay within `cap`. Of two processes
    /// that race for the last room, both may fail, and never both succeed.
    pub fn raise(&self, slot: usize, held: u64, more: u64, cap: u64) -> bool {
        if self.used().saturating_add(more) > cap {
            return false;
        }
        self.set(slot, held.saturating_add(more));
        let fits = self.used() <= cap;
        if !fits {
            self.set(slot, held);
        }
        fits
    }

    fn used_slots(&self) -> &[AtomicU64] {
        let count = usize::try_from(self.slots.load(SeqCst)).unwrap_or(MAX_PROCESSES);
        self.bytes.get(..count).unwrap_or(&self.bytes)
    }
}

impl Default for Card {
    fn default() -> Self {
        let (key, deadline, slots) = Default::default();
        Self { key, deadline, slots, bytes: [const { AtomicU64::new(0) }; MAX_PROCESSES] }
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::{format, thread};

    use super::*;

    #[test]
    fn the_layout_of_version_1_stands() {
        let [tenant, cards] = [offset_of!(Usage, tenant), offset_of!(Usage, cards)];
        let [deadline, slots, bytes] =
            [offset_of!(Card, deadline), offset_of!(Card, slots), offset_of!(Card, bytes)];
        let layout = format!(
            "usage {VERSION} size={} tenant={tenant} cards={cards}\ncard size={} deadline={deadline} slots={slots} bytes={bytes}\n",
            offset_of!(Usage, needs),
            size_of::<Card>(),
        );
        assert_eq!(layout, include_str!("../tests/samples/usage-v1"));
    }

    #[test]
    fn racers_never_pass_the_cap_together() {
        let (card, inside) = (Card::default(), AtomicU64::new(0));
        let race = |slot| {
            let won = (0..200_000).filter(|_| card.raise(slot, 0, 600, 1000)).inspect(|_| {
                assert_eq!(inside.fetch_add(1, SeqCst), 0);
                inside.fetch_sub(1, SeqCst);
                card.set(slot, 0);
            });
            won.count()
        };
        let wins = thread::scope(|scope| {
            [0, 1, 7].map(|slot| scope.spawn(move || race(slot))).map(|it| it.join().unwrap())
        });
        assert!(wins.iter().sum::<usize>() > 0 && card.used() == 0);
    }
}
