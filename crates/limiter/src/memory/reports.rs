//! What a program is told of the card's memory, so that it sizes itself to its share.
//! What it may borrow is left out, or a program that fills its card at the start would borrow it all.

use super::capped::{Capped, edit};
use crate::ffi::types::{Call, Code, Device, Handle, NvmlMemory, NvmlMemory2, Ptr, SUCCESS};
use crate::ffi::{driver, elf};
use crate::process;

/// More than NCCL's buffers were seen to take.
const MOST_FOR_NCCL: u64 = 2 << 30;

/// Under overcommit the card can have less free than the share.
fn as_share(real: NvmlMemory, cap: u64, used: u64) -> NvmlMemory {
    let total = cap.min(real.total);
    NvmlMemory { total, free: total.saturating_sub(used).min(real.free), used: used.min(total) }
}

/// On a whole card a context is too small to matter, so vLLM demands that nearly all of the total is
/// free as it starts. The total therefore leaves out what the process could not help holding when
/// it first asked: its context, and with NCCL its first allocations.
pub fn free_and_total(free: Ptr<u64>, total: Ptr<u64>, call: Call<impl Fn() -> Code>) -> Code {
    let code = call.run();
    let Some(capped) = Capped::of(driver::device()).filter(|_| code == SUCCESS) else {
        return code;
    };
    capped.process.reap(capped.card.row);
    let is_first = edit(capped.process, |tracker| tracker.account(capped.card).overhead.is_none());
    let of_buffers = if is_first && elf::is_loaded(c"libnccl.so.2") { MOST_FOR_NCCL } else { 0 };
    let overhead = edit(capped.process, |tracker| {
        tracker.read_pools();
        match is_first || capped.is_near_cap() {
            true => capped.audit(tracker),
            false => capped.audit_if_due(tracker, 0),
        }
        let held = tracker.held(capped.card);
        let account = tracker.account(capped.card);
        let unseen = account.unseen.bytes;
        let at_first = if held.saturating_sub(unseen) <= of_buffers { held } else { unseen };
        *account.overhead.insert(account.overhead.unwrap_or(at_first).min(held))
    });
    let real = NvmlMemory {
        total: total.get().unwrap_or(u64::MAX),
        free: free.get().unwrap_or(0),
        used: 0,
    };
    let [cap, used] = [capped.share, capped.card.row.used()].map(|it| it.saturating_sub(overhead));
    let share = as_share(real, cap, used);
    free.set(share.free);
    total.set(share.total);
    code
}

pub fn total(total: Ptr<u64>, device: Device, call: Call<impl Fn() -> Code>) -> Code {
    let code = call.run();
    if let Some((capped, real)) =
        (code == SUCCESS).then(|| Capped::of(Some(device)).zip(total.get())).flatten()
    {
        total.set(real.min(capped.share));
    }
    code
}

fn share_of(card: Handle, real: NvmlMemory) -> Option<NvmlMemory> {
    let process = process::current()?;
    let (cap, row) = process.share_of(driver::nvml_id(card, &mut [0; 96])?)?;
    process.reap(row);
    Some(as_share(real, cap, row.used()))
}

pub fn nvml(card: Handle, out: Ptr<NvmlMemory>, call: Call<impl Fn() -> Code>) -> Code {
    let code = call.run();
    if let Some(share) = (code == SUCCESS).then(|| share_of(card, out.get()?)).flatten() {
        out.set(share);
    }
    code
}

pub fn nvml_2(card: Handle, out: Ptr<NvmlMemory2>, call: Call<impl Fn() -> Code>) -> Code {
    let code = call.run();
    if let Some(NvmlMemory2 { version, total, free, used, .. }) =
        (code == SUCCESS).then(|| out.get()).flatten()
        && let Some(NvmlMemory { total, free, used }) =
            share_of(card, NvmlMemory { total, free, used })
    {
        out.set(NvmlMemory2 { version, total, reserved: 0, free, used });
    }
    code
}
