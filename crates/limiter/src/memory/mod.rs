//! The memory cap. Room is set aside before the driver is called, and given back after it has
//! freed, so the container's usage is never less than what it holds.
//!
//! The tracker is never locked across a call of the program's, which may wait for the card.

pub mod allocations;
mod audit;
pub mod capped;
pub mod contexts;
pub mod graphs;
pub mod pool;
pub mod pools;
pub mod registry;
pub mod reports;
mod sizes;
pub mod tracker;

use core::sync::atomic::Ordering::Relaxed;

use capped::{Capped, edit};

use crate::ffi::os;
use crate::ffi::types::{Call, Code};
use crate::process;
use crate::time::SECOND;

/// However slow NVML is, a running program spends about a thousandth of its time on audits.
const AUDIT_THRIFT: u64 = 1000;

/// A program that has stopped allocating can still grow, as a launch loads code and widens stacks.
/// The audit comes before the wait, while the card is at work.
pub fn synchronise(call: Call<impl Fn() -> Code>) -> Code {
    let began = os::now();
    if let Some(process) =
        process::current().filter(|it| began > it.memory.next_audit.load(Relaxed))
    {
        edit(process, |tracker| Capped::all(tracker).for_each(|capped| capped.audit(tracker)));
        let pause =
            os::now().saturating_sub(began).saturating_mul(AUDIT_THRIFT).clamp(SECOND, 10 * SECOND);
        process.memory.next_audit.store(began.saturating_add(pause), Relaxed);
    }
    pools::may_shrink(call)
}
