//! Stream-ordered memory. A pool keeps what is freed into it, so the pool is charged, by the
//! driver's own figure, and its allocations are not.

use core::sync::atomic::Ordering::Relaxed;

use super::capped::{Capped, after, edit};
use super::pool::{Home, Pool};
use super::tracker::Tracker;
use super::{allocations, sizes};
use crate::ffi::driver;
use crate::ffi::types::{Call, Code, Handle, Location, Placing, Ptr, Stream};
use crate::process;

/// What a pool of streams holds and has not handed out.
fn spare(pool: Handle) -> Option<u64> {
    let used = driver::beside_captures(|| driver::pool_attribute(pool, 7))?;
    Some(Pool::OfStreams(pool).reserved()?.saturating_sub(used))
}

/// `pool` is `None` for the current one of the stream's card.
pub fn allocate(
    out: Ptr<Handle>,
    bytes: u64,
    pool: Option<Handle>,
    stream: Stream,
    call: Call<impl Fn() -> Code>,
) -> Code {
    let stream = call.meaning(stream);
    // A capture only adds a node, which is charged when its graph starts.
    if driver::is_capturing(stream) {
        return call.run();
    }
    let home = pool.map(home);
    if home == Some(Home::Managed) {
        return allocations::managed(out, bytes, call);
    }
    let Some(capped) = Capped::of(home.map_or_else(|| driver::device_of(stream), Home::card))
    else {
        return call.run();
    };
    let pool = pool.or_else(|| driver::current_pool(capped.card.device));
    let Some((pool, spare)) = pool.and_then(|pool| Some((Pool::OfStreams(pool), spare(pool)?)))
    else {
        return allocations::plain(out, bytes, call);
    };
    let expected = sizes::linear(bytes.saturating_sub(spare));
    let undo = || {
        driver::beside_captures(|| {
            driver::free_async(out.get().unwrap_or(0), stream);
            driver::synchronize(stream);
            pool.trim();
        });
        edit(capped.process, Tracker::read_pools);
    };
    capped.take_on_trial(
        expected,
        || call.run(),
        |tracker| capped.record_pool(pool, tracker, expected),
        undo,
    )
}

fn home(pool: Handle) -> Home {
    let known = || process::current()?.memory.tracker.lock().pool_homes.get(&pool).copied();
    let by_default =
        || (0..driver::device_count()?).find(|device| driver::default_pool(*device) == Some(pool));
    known().or_else(|| by_default().map(Home::Card)).unwrap_or(Home::Host)
}

pub fn create(out: Ptr<Handle>, placing: Ptr<Placing>, call: Call<impl Fn() -> Code>) -> Code {
    let Placing { kind, location, .. } = placing.get().unwrap_or_default();
    learn(out, kind, location, call)
}

/// For each call that gives the program a pool.
pub fn learn(
    out: Ptr<Handle>,
    kind: u32,
    location: Location,
    call: Call<impl Fn() -> Code>,
) -> Code {
    let home = Home::new(kind, location);
    after(|| call.run(), |tracker, _| _ = tracker.pool_homes.insert(out.get().unwrap_or(0), home))
}

/// The pool is forgotten first, so that no thread asks about a dead one. What is still allocated
/// from it lives on, and is left to the audit.
pub fn destroy(handle: Handle, call: Call<impl Fn() -> Code>) -> Code {
    let (pool, Some(capped)) = (Pool::OfStreams(handle), Capped::of(home(handle).card())) else {
        return call.run();
    };
    edit(capped.process, |tracker| {
        tracker.pool_homes.remove(&handle);
        let account = tracker.account(capped.card);
        let reserved = account.pools.remove(&pool).unwrap_or(0);
        account.unseen.bytes = account
            .unseen
            .bytes
            .saturating_add(reserved.saturating_sub(spare(handle).unwrap_or(0)));
    });
    after(|| call.run(), |tracker, _| capped.audit(tracker))
}

/// A pool gives memory back at a synchronisation, and a sibling process may be waiting for it.
pub fn may_shrink(call: Call<impl Fn() -> Code>) -> Code {
    let code = call.run();
    if let Some(process) = process::current().filter(|it| it.memory.has_pools.load(Relaxed)) {
        edit(process, Tracker::read_pools);
    }
    code
}
