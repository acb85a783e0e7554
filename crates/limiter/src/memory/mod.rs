//! The memory cap. Room is set aside before the driver is called, and given back after it has
//! freed, so the container's usage is never less than what it holds.
//!
//! The ledger is never locked across a call of the program's, which may wait for the card.

pub mod allocations;
mod audit;
mod books;
pub mod contexts;
pub mod graphs;
mod ledger;
pub mod pools;
pub mod reports;
mod sizes;

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use books::Serial;
use ledger::Ledger;

use crate::ffi::sync::Mutex;
use crate::ffi::types::{Call, Code, Device, OUT_OF_MEMORY, SUCCESS};
use crate::ffi::{driver, os};
use crate::process::{self, Card, Process};
use crate::time::SECOND;

/// However slow NVML is, a running program spends about a thousandth of its time on audits.
const AUDIT_THRIFT: u64 = 1000;

#[derive(Default)]
pub struct Memory {
    ledger: Mutex<Ledger>,
    /// The calls that the driver may have carried out, and the ledger not yet.
    in_flight: AtomicUsize,
    /// Whether anything was ever taken from a pool, or a graph ever allocated.
    has_pools: AtomicBool,
    next_audit: AtomicU64,
}

/// A card whose memory is capped.
#[derive(Clone, Copy)]
struct Capped {
    process: &'static Process,
    card: &'static Card,
    cap: u64,
}

impl Capped {
    fn of(device: Option<Device>) -> Option<Self> {
        let process = process::current()?;
        let card = process.card(device?)?;
        Some(Self { process, card, cap: card.cap? })
    }

    /// Those that the ledger has an account for.
    fn all(ledger: &Ledger) -> impl Iterator<Item = Self> + use<> {
        ledger.cards().into_iter().filter_map(|card| Self::of(Some(card.device)))
    }

    /// Runs `call` with `expected` set aside, and then `book` if it succeeded.
    fn take(
        self,
        expected: u64,
        call: impl FnOnce() -> Code,
        book: impl FnOnce(&mut Ledger),
    ) -> Code {
        if !self.persist(|ledger| self.set_aside(ledger, expected)) {
            return self.refuse(expected);
        }
        in_flight(self.process, call, |ledger, code| {
            let account = ledger.account(self.card);
            account.pending = account.pending.saturating_sub(expected);
            if code == SUCCESS {
                book(ledger);
            }
        })
    }

    /// For a call whose cost shows only afterwards. If that passes the cap, `undo` takes it back.
    fn take_on_trial(
        self,
        expected: u64,
        call: impl FnOnce() -> Code,
        book: impl FnOnce(&mut Ledger),
        undo: impl FnOnce(),
    ) -> Code {
        let before = edit(self.process, |ledger| ledger.held(self.card));
        let code = self.take(expected, call, book);
        let grown = edit(self.process, |ledger| ledger.held(self.card)).saturating_sub(before);
        if code != SUCCESS || grown == 0 || self.persist(|_| self.card.row.used() <= self.cap) {
            return code;
        }
        undo();
        self.refuse(grown)
    }

    fn set_aside(self, ledger: &mut Ledger, bytes: u64) -> bool {
        if bytes == 0 {
            return true;
        }
        if self.card.row.used().saturating_add(bytes) <= self.cap {
            self.audit_if_due(ledger, bytes);
        }
        let fits = self.card.row.raise(self.process.slot, ledger.held(self.card), bytes, self.cap);
        if fits {
            let account = ledger.account(self.card);
            account.pending = account.pending.saturating_add(bytes);
        }
        fits
    }

    /// Gives up on `attempt` only when all that can be won back is.
    fn persist(self, attempt: impl Fn(&mut Ledger) -> bool) -> bool {
        let again = || {
            edit(self.process, |ledger| {
                ledger.account(self.card).pools.keys().for_each(|pool| pool.trim());
                ledger.read_pools();
                if !ledger.is_audit_current(self.card) {
                    self.audit(ledger);
                }
                ledger.publish(self.process.slot);
                attempt(ledger)
            })
        };
        edit(self.process, &attempt) || self.process.try_again(self.card.row, again)
    }

    fn audit(self, ledger: &mut Ledger) {
        ledger.audit(self.card, || self.process.memory.in_flight.load(SeqCst) > 0);
        ledger.publish(self.process.slot);
    }

    /// Before the process grows by `more`.
    fn audit_if_due(self, ledger: &mut Ledger, more: u64) {
        let room = self.cap.saturating_sub(self.card.row.used());
        if ledger.is_audit_due(self.card, more, (room / 8).max(self.cap / 100)) {
            self.audit(ledger);
        }
    }

    fn is_near_cap(self) -> bool {
        self.cap.saturating_sub(self.card.row.used()) < self.cap / 50
    }

    fn refuse(self, bytes: u64) -> Code {
        self.process.explain_refusal(&self.card.id, bytes, self.card.row, self.cap);
        OUT_OF_MEMORY
    }
}

fn edit<T>(process: &Process, change: impl FnOnce(&mut Ledger) -> T) -> T {
    let mut ledger = process.memory.ledger.lock();
    let outcome = change(&mut ledger);
    ledger.publish(process.slot);
    outcome
}

fn in_flight(
    process: &Process,
    call: impl FnOnce() -> Code,
    book: impl FnOnce(&mut Ledger, Code),
) -> Code {
    process.memory.in_flight.fetch_add(1, SeqCst);
    let code = call();
    edit(process, |ledger| {
        process.memory.in_flight.fetch_sub(1, SeqCst);
        book(ledger, code);
    });
    code
}

/// Runs a call that takes nothing, and then `book` if it succeeded, with the books' latest serial
/// from before it.
fn after(call: impl FnOnce() -> Code, book: impl FnOnce(&mut Ledger, Serial)) -> Code {
    let Some(process) = process::current() else { return call() };
    let seen = process.memory.ledger.lock().books.latest();
    in_flight(process, call, |ledger, code| {
        if code == SUCCESS {
            book(ledger, seen);
        }
    })
}

/// For a call whose cost only NVML shows. Until that is next asked, the fall in the card's free
/// memory stands for it.
fn unseen_growth(call: impl FnOnce() -> Code, undo: impl FnOnce()) -> Code {
    let Some(capped) = Capped::of(driver::device()) else { return call() };
    let undo = || {
        undo();
        edit(capped.process, |ledger| capped.audit(ledger));
    };
    let before = driver::free_memory();
    let book = |ledger: &mut Ledger| {
        let fall =
            before.zip(driver::free_memory()).map(|(before, after)| before.saturating_sub(after));
        let account = ledger.account(capped.card);
        account.suspected = account.suspected.saturating_add(fall.unwrap_or(0));
        ledger.publish(capped.process.slot);
        match fall.is_none() || capped.is_near_cap() {
            true => capped.audit(ledger),
            false => capped.audit_if_due(ledger, 0),
        }
    };
    capped.take_on_trial(0, call, book, undo)
}

/// A program that has stopped allocating can still grow, as a launch loads code and widens stacks.
/// The audit comes before the wait, while the card is at work.
pub fn synchronise(call: Call<impl Fn() -> Code>) -> Code {
    let began = os::now();
    if let Some(process) =
        process::current().filter(|it| began > it.memory.next_audit.load(Relaxed))
    {
        edit(process, |ledger| Capped::all(ledger).for_each(|capped| capped.audit(ledger)));
        let pause =
            os::now().saturating_sub(began).saturating_mul(AUDIT_THRIFT).clamp(SECOND, 10 * SECOND);
        process.memory.next_audit.store(began.saturating_add(pause), Relaxed);
    }
    pools::may_shrink(call)
}
