//! Sets room aside on a card whose memory is capped, and records what the driver then did.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::pool::Pool;
use super::registry::Serial;
use super::tracker::Tracker;
use crate::card::Card;
use crate::ffi::types::{Code, Device, OUT_OF_MEMORY, SUCCESS};
use crate::ffi::{driver, os};
use crate::process::{self, Process};
use crate::time::{MILLISECOND, SECOND};

/// What a borrower leaves free, for what its neighbours take by no call that could wait, such as a launch.
const NOT_LENT: u64 = 256 << 20;

/// A card whose memory is capped.
#[derive(Clone, Copy)]
pub struct Capped {
    pub process: &'static Process,
    pub card: &'static Card,
    pub share: u64,
    /// More than the share, for a container that may borrow.
    pub cap: u64,
}

impl Capped {
    pub fn of(device: Option<Device>) -> Option<Self> {
        let process = process::current()?;
        let card = process.card(device?)?;
        process.reread_limits();
        Some(Self { process, card, share: card.live.share()?, cap: card.live.cap()? })
    }

    /// Those that the tracker has an account for.
    pub fn all(tracker: &Tracker) -> impl Iterator<Item = Self> + use<> {
        tracker.cards().into_iter().filter_map(|card| Self::of(Some(card.device)))
    }

    /// Runs `call` with `expected` set aside, and then `record` if it succeeded.
    pub fn take(
        self,
        expected: u64,
        call: impl Fn() -> Code,
        record: impl FnOnce(&mut Tracker),
    ) -> Code {
        if !self.persist(|tracker| self.set_aside(tracker, expected)) {
            return self.refuse(expected);
        }
        in_flight(
            self.process,
            || self.among_borrowers(expected, call),
            |tracker, code| {
                let account = tracker.account(self.card);
                account.pending = account.pending.saturating_sub(expected);
                if code == SUCCESS {
                    record(tracker);
                }
            },
        )
    }

    /// A borrower gets only what is free. Anyone else has the agent evict borrowers, and waits for that.
    fn among_borrowers(self, expected: u64, call: impl Fn() -> Code) -> Code {
        let row = self.card.row;
        if self.cap > self.share && row.used() > self.share {
            let is_short =
                driver::free_memory().is_some_and(|it| it < expected.saturating_add(NOT_LENT));
            return if expected > 0 && is_short { OUT_OF_MEMORY } else { call() };
        }
        let mut began = None;
        loop {
            let code = call();
            let Some(need) =
                (code == OUT_OF_MEMORY).then(|| self.process.usage.need(row)).flatten()
            else {
                return code;
            };
            self.process.reread_limits();
            let now = os::now();
            if now.saturating_sub(*began.get_or_insert(now)) >= self.card.live.patience() {
                return code;
            }
            let lack = expected.saturating_sub(driver::free_memory().unwrap_or(0));
            need.publish(lack.max(1), os::wall_clock().saturating_add(SECOND));
            os::sleep(100 * MILLISECOND);
        }
    }

    /// For a call whose cost shows only afterwards. If that passes the cap, `undo` takes it back.
    pub fn take_on_trial(
        self,
        expected: u64,
        call: impl Fn() -> Code,
        record: impl FnOnce(&mut Tracker),
        undo: impl FnOnce(),
    ) -> Code {
        let before = edit(self.process, |tracker| tracker.held(self.card));
        let code = self.take(expected, call, record);
        let grown = edit(self.process, |tracker| tracker.held(self.card)).saturating_sub(before);
        if code != SUCCESS || grown == 0 || self.persist(|_| self.card.row.used() <= self.cap) {
            return code;
        }
        undo();
        self.refuse(grown)
    }

    pub fn set_aside(self, tracker: &mut Tracker, bytes: u64) -> bool {
        if bytes == 0 {
            return true;
        }
        if self.card.row.used().saturating_add(bytes) <= self.cap {
            self.audit_if_due(tracker, bytes);
        }
        let fits = self.card.row.raise(self.process.slot, tracker.held(self.card), bytes, self.cap);
        if fits {
            let account = tracker.account(self.card);
            account.pending = account.pending.saturating_add(bytes);
        }
        fits
    }

    /// Gives up on `attempt` only when all that can be won back is.
    pub fn persist(self, attempt: impl Fn(&mut Tracker) -> bool) -> bool {
        let again = || {
            edit(self.process, |tracker| {
                tracker.account(self.card).pools.keys().for_each(|pool| pool.trim());
                tracker.read_pools();
                if !tracker.is_audit_current(self.card) {
                    self.audit(tracker);
                }
                tracker.publish(self.process.slot);
                attempt(tracker)
            })
        };
        edit(self.process, &attempt) || self.process.try_again(self.card.row, again)
    }

    pub fn audit(self, tracker: &mut Tracker) {
        tracker.audit(self.card, || self.process.memory.in_flight.load(SeqCst) > 0);
        tracker.publish(self.process.slot);
    }

    /// Before the process grows by `more`.
    pub fn audit_if_due(self, tracker: &mut Tracker, more: u64) {
        let room = self.cap.saturating_sub(self.card.row.used());
        if tracker.is_audit_due(self.card, more, (room / 8).max(self.cap / 100)) {
            self.audit(tracker);
        }
    }

    /// Books what the pool holds now, or else that it has grown as expected.
    pub fn record_pool(self, pool: Pool, tracker: &mut Tracker, expected: u64) {
        self.process.memory.has_pools.store(true, Relaxed);
        let reserved = tracker.account(self.card).pools.entry(pool).or_default();
        *reserved = pool.reserved().unwrap_or(reserved.saturating_add(expected));
    }

    pub fn is_near_cap(self) -> bool {
        self.cap.saturating_sub(self.card.row.used()) < self.cap / 50
    }

    pub fn refuse(self, bytes: u64) -> Code {
        self.process.explain_refusal(&self.card.id, bytes, self.card.row, self.cap);
        OUT_OF_MEMORY
    }
}

pub fn edit<T>(process: &Process, change: impl FnOnce(&mut Tracker) -> T) -> T {
    let mut tracker = process.memory.tracker.lock();
    let outcome = change(&mut tracker);
    tracker.publish(process.slot);
    outcome
}

pub fn in_flight(
    process: &Process,
    call: impl FnOnce() -> Code,
    record: impl FnOnce(&mut Tracker, Code),
) -> Code {
    process.memory.in_flight.fetch_add(1, SeqCst);
    let code = call();
    edit(process, |tracker| {
        process.memory.in_flight.fetch_sub(1, SeqCst);
        record(tracker, code);
    });
    code
}

/// Runs a call that takes nothing, and then `record` if it succeeded, with the tracker's latest serial
/// from before it.
pub fn after(call: impl FnOnce() -> Code, record: impl FnOnce(&mut Tracker, Serial)) -> Code {
    let Some(process) = process::current() else { return call() };
    let seen = process.memory.tracker.lock().registry.latest();
    in_flight(process, call, |tracker, code| {
        if code == SUCCESS {
            record(tracker, seen);
        }
    })
}

/// For a call whose cost only NVML shows. Until that is next asked, the fall in the card's free
/// memory stands for it.
pub fn unseen_growth(call: impl Fn() -> Code, undo: impl FnOnce()) -> Code {
    let Some(capped) = Capped::of(driver::device()) else { return call() };
    let undo = || {
        undo();
        edit(capped.process, |tracker| capped.audit(tracker));
    };
    let before = driver::free_memory();
    let record = |tracker: &mut Tracker| {
        let fall =
            before.zip(driver::free_memory()).map(|(before, after)| before.saturating_sub(after));
        let account = tracker.account(capped.card);
        account.suspected = account.suspected.saturating_add(fall.unwrap_or(0));
        tracker.publish(capped.process.slot);
        match fall.is_none() || capped.is_near_cap() {
            true => capped.audit(tracker),
            false => capped.audit_if_due(tracker, 0),
        }
    };
    capped.take_on_trial(0, call, record, undo)
}
