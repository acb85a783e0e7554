//! The calls whose cost is known beforehand. Host memory and imported memory have no hook, or no
//! entry, and so cost nothing.

use super::capped::{Capped, after};
use super::registry::{Allocation, Key};
use super::sizes;
use crate::ffi::driver;
use crate::ffi::types::{Array, Call, Code, Handle, Placing, Ptr};

/// On the current context's card. `actual` gives the cost once the call has returned.
fn allocate(
    key: fn(Handle) -> Key,
    out: Ptr<Handle>,
    (expected, actual): (u64, impl FnOnce() -> u64),
    is_managed: bool,
    call: Call<impl Fn() -> Code>,
) -> Code {
    let Some(capped) = Capped::of(driver::device()) else { return call.run() };
    let (device, context) = (capped.card.device, driver::context());
    capped.take(
        expected,
        || call.run(),
        |tracker| {
            let allocation = Allocation { device, bytes: actual(), is_managed, context };
            tracker.registry.add(key(out.get().unwrap_or(0)), allocation);
        },
    )
}

fn exactly(bytes: u64) -> (u64, impl FnOnce() -> u64) {
    (bytes, move || bytes)
}

pub fn plain(out: Ptr<Handle>, bytes: u64, call: Call<impl Fn() -> Code>) -> Code {
    allocate(Key::Address, out, exactly(sizes::linear(bytes)), false, call)
}

/// In full, as all of it may move to the card at any time.
pub fn managed(out: Ptr<Handle>, bytes: u64, call: Call<impl Fn() -> Code>) -> Code {
    allocate(Key::Address, out, exactly(sizes::linear(bytes)), true, call)
}

pub fn pitched(
    out: Ptr<Handle>,
    pitch: Ptr<u64>,
    width: u64,
    height: u64,
    call: Call<impl Fn() -> Code>,
) -> Code {
    let actual = || sizes::pitched(pitch.get().unwrap_or(width), height);
    allocate(Key::Address, out, (sizes::pitched(width, height), actual), false, call)
}

pub fn free(address: Handle, call: Call<impl Fn() -> Code>) -> Code {
    after(
        || call.run(),
        |tracker, seen| {
            tracker.registry.release(Key::Address(address), seen);
            tracker.graphs.free(address);
        },
    )
}

pub fn array(
    out: Ptr<Handle>,
    shape: Option<Array>,
    levels: u32,
    call: Call<impl Fn() -> Code>,
) -> Code {
    allocate(
        Key::Array,
        out,
        exactly(shape.map_or(0, |shape| sizes::array(shape, levels))),
        false,
        call,
    )
}

pub fn destroy_array(array: Handle, call: Call<impl Fn() -> Code>) -> Code {
    after(|| call.run(), |tracker, seen| tracker.registry.release(Key::Array(array), seen))
}

/// It names its own card, and needs no context.
pub fn physical(
    out: Ptr<Handle>,
    bytes: u64,
    placing: Ptr<Placing>,
    call: Call<impl Fn() -> Code>,
) -> Code {
    let Some(capped) = Capped::of(placing.get().and_then(Placing::device)) else {
        return call.run();
    };
    let allocation =
        Allocation { device: capped.card.device, bytes, is_managed: false, context: None };
    capped.take(
        bytes,
        || call.run(),
        |tracker| tracker.registry.add(Key::Physical(out.get().unwrap_or(0)), allocation),
    )
}

pub fn retain(out: Ptr<Handle>, call: Call<impl Fn() -> Code>) -> Code {
    after(
        || call.run(),
        |tracker, _| _ = tracker.registry.retain(Key::Physical(out.get().unwrap_or(0))),
    )
}

pub fn release(handle: Handle, call: Call<impl Fn() -> Code>) -> Code {
    after(|| call.run(), |tracker, seen| tracker.registry.release(Key::Physical(handle), seen))
}

pub fn map(address: Handle, handle: Handle, call: Call<impl Fn() -> Code>) -> Code {
    after(|| call.run(), |tracker, _| tracker.registry.map(address, handle))
}

pub fn unmap(address: Handle, bytes: u64, call: Call<impl Fn() -> Code>) -> Code {
    after(|| call.run(), |tracker, seen| tracker.registry.unmap(address, bytes, seen))
}
