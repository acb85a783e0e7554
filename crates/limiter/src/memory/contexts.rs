//! Contexts, and what grows inside them with no allocation call: stacks, the heap and modules.

use super::audit::Unseen;
use super::capped::{Capped, after, edit, unseen_growth};
use super::registry::Serial;
use super::tracker::Tracker;
use crate::ffi::types::{Call, Code, Device, Handle, Ptr};
use crate::ffi::{driver, os};

const STACK_SIZE: u32 = 0;
const HEAP_SIZE: u32 = 2;
const DEFAULT_STACK: u64 = 1024;

/// The driver keeps a stack for each thread that the card can hold.
fn threads(device: Device) -> u64 {
    let [multiprocessors, each] =
        [16, 39].map(|attribute| driver::attribute(attribute, device).unwrap_or(0));
    u64::from(multiprocessors).saturating_mul(each.into())
}

pub fn create(out: Ptr<Handle>, device: Device, call: Call<impl Fn() -> Code>) -> Code {
    begin(out, device, false, call)
}

pub fn retain_primary(out: Ptr<Handle>, device: Device, call: Call<impl Fn() -> Code>) -> Code {
    begin(out, device, true, call)
}

fn begin(
    out: Ptr<Handle>,
    device: Device,
    is_primary: bool,
    call: Call<impl Fn() -> Code>,
) -> Code {
    let Some(capped) = Capped::of(Some(device)) else { return call.run() };
    if is_primary && edit(capped.process, |tracker| tracker.account(capped.card).primary.is_some())
    {
        return call.run();
    }
    capped.card.nvml.get_or_make(|| Some(driver::nvml_card(&capped.card.id)));
    let stacks = threads(device).saturating_mul(DEFAULT_STACK);
    let before = edit(capped.process, |tracker| {
        let account = tracker.account(capped.card);
        account.contexts.is_empty().then(|| account.processes()).flatten()
    });
    let record = |tracker: &mut Tracker| {
        let (account, context) = (tracker.account(capped.card), out.get().unwrap_or(0));
        // It stands only until NVML has answered. Code and buffers take about as much again.
        let estimate = stacks.saturating_mul(2);
        if account.contexts.insert(context, estimate).is_none() {
            account.unseen.bytes = account.unseen.bytes.saturating_add(estimate);
        }
        account.primary = account.primary.or(is_primary.then_some(context));
        if let Some((before, after)) =
            before.and_then(|before| Some((before, account.processes()?)))
        {
            account.unseen.identify(os::pid(), &before, &after);
        }
        capped.audit(tracker);
    };
    let undo = || {
        let context = out.get().unwrap_or(0);
        if is_primary {
            end_primary(device, || driver::release_primary(device).unwrap_or(0));
        } else {
            after(
                || driver::destroy_context(context).unwrap_or(0),
                |tracker, seen| ended(tracker, context, seen),
            );
        }
    };
    capped.take_on_trial(stacks, || call.run(), record, undo)
}

pub fn destroy(context: Handle, call: Call<impl Fn() -> Code>) -> Code {
    after(|| call.run(), |tracker, seen| ended(tracker, context, seen))
}

pub fn release_primary(device: Device, call: Call<impl Fn() -> Code>) -> Code {
    end_primary(device, || call.run())
}

fn end_primary(device: Device, call: impl FnOnce() -> Code) -> Code {
    let Some(capped) = Capped::of(Some(device)) else { return call() };
    after(call, |tracker, seen| {
        let primary = tracker.account(capped.card).primary;
        if let Some(context) = primary.filter(|_| driver::is_primary_active(device) == Some(false))
        {
            ended(tracker, context, seen);
        }
    })
}

fn ended(tracker: &mut Tracker, context: Handle, seen: Serial) {
    tracker.registry.end_context(context, seen);
    for capped in Capped::all(tracker) {
        let account = tracker.account(capped.card);
        let Some(estimate) = account.contexts.remove(&context) else { continue };
        account.primary.take_if(|primary| *primary == context);
        account.unseen.bytes = account.unseen.bytes.saturating_sub(estimate);
        if account.contexts.is_empty() {
            account.unseen = Unseen::default();
        }
        capped.audit(tracker);
    }
}

pub fn set_limit(limit: u32, value: u64, call: Call<impl Fn() -> Code>) -> Code {
    let Some(capped) = Capped::of(driver::device()) else { return call.run() };
    let times = match limit {
        STACK_SIZE => threads(capped.card.device),
        HEAP_SIZE => 1,
        _ => 0,
    };
    let [old, new] =
        [driver::limit(limit).unwrap_or(0), value].map(|size| size.saturating_mul(times));
    capped.take(
        new.saturating_sub(old),
        || call.run(),
        |tracker| {
            let unseen = &mut tracker.account(capped.card).unseen;
            unseen.bytes = unseen.bytes.saturating_add(new).saturating_sub(old);
        },
    )
}

pub fn load_module(out: Ptr<Handle>, call: Call<impl Fn() -> Code>) -> Code {
    unseen_growth(|| call.run(), || _ = driver::unload_module(out.get().unwrap_or(0)))
}

pub fn unload_module(call: Call<impl Fn() -> Code>) -> Code {
    let Some(capped) = Capped::of(driver::device()) else { return call.run() };
    let before = driver::free_memory();
    after(
        || call.run(),
        |tracker, _| {
            let rise = before
                .zip(driver::free_memory())
                .map_or(u64::MAX, |(before, after)| after.saturating_sub(before));
            let account = tracker.account(capped.card);
            // A sibling may be waiting for what an audit has counted.
            let was_counted = rise > account.suspected;
            (account.suspected, account.audited_at_held) =
                (account.suspected.saturating_sub(rise), None);
            if was_counted {
                capped.audit(tracker);
            }
        },
    )
}
