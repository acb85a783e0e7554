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

use crate::ffi::os::SECOND;
use crate::ffi::sync::Mutex;
use crate::ffi::types::{Call, Code, Device, OUT_OF_MEMORY, SUCCESS};
use crate::ffi::{driver, os};
use crate::process::{self, Card, Process};

/// A refusal can come of a race with a sibling, which then backs out too.
const TRIES: u64 = 3;
const PAUSE: u64 = 200_000;

/// However slow NVML is, a running program spends about a thousandth of its time on audits.
const AUDIT_THRIFT: u64 = 1000;

#[derive(Default)]
pub struct Memory {
    ledger: Mutex<Ledger>,
    /// The calls that the driver may have carried out, and the ledger not yet.
    in_flight: AtomicUsize,
    /// Whether anything was ever taken from a pool, or a graph ever allocated.
    has_pools: AtomicBool,
    has_explained: AtomicBool,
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
        if ledger.is_audit_due(self.card, bytes, self.cap) {
            self.audit(ledger);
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
        let again = |round: u64| {
            os::sleep(
                round.saturating_mul((self.process.identity.process % PAUSE).saturating_add(PAUSE)),
            );
            self.process.reap(self.card.row);
            edit(self.process, |ledger| {
                ledger.account(self.card).pools.keys().for_each(|pool| pool.trim());
                self.audit(ledger);
                attempt(ledger)
            })
        };
        edit(self.process, &attempt) || (0..TRIES).any(again)
    }

    fn audit(self, ledger: &mut Ledger) {
        ledger.audit(self.card, || self.process.memory.in_flight.load(SeqCst) > 0);
        ledger.publish(self.process.slot);
    }

    /// A program's own message would blame the card, so the first refusal says what happened.
    fn refuse(self, bytes: u64) -> Code {
        if !self.process.memory.has_explained.swap(true, Relaxed) {
            let [more, used, cap] =
                [bytes, self.card.row.used(), self.cap].map(|bytes| bytes.div_ceil(1 << 20));
            let card = &self.card.id;
            os::warn(format_args!(
                "{more} MiB more of {card} is refused, as {used} MiB of the cap of {cap} MiB is in use"
            ));
        }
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

/// For a call whose cost only NVML shows.
fn unseen_growth(call: impl FnOnce() -> Code, undo: impl FnOnce()) -> Code {
    let Some(capped) = Capped::of(driver::device()) else { return call() };
    let undo = || {
        undo();
        edit(capped.process, |ledger| capped.audit(ledger));
    };
    capped.take_on_trial(0, call, |ledger| capped.audit(ledger), undo)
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
