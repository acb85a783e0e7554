//! Stream-ordered memory. A pool keeps what is freed into it, so the pool is charged, by the
//! driver's own figure, and its allocations are not.

use core::sync::atomic::Ordering::Relaxed;

use super::ledger::Ledger;
use super::{Capped, after, allocations, edit, sizes};
use crate::ffi::driver;
use crate::ffi::types::{Call, Code, Device, Handle, Location, Placing, Ptr, Stream};
use crate::process;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pool {
    OfStreams(Handle),
    /// All the graphs of a card draw on one.
    OfGraphs(Device),
}

/// Whose memory a pool of streams hands out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Home {
    Card(Device),
    /// Its location is only a preference.
    Managed,
    Host,
}

impl Home {
    fn new(kind: u32, location: Location) -> Self {
        const MANAGED: u32 = 2;
        if kind == MANAGED {
            Self::Managed
        } else {
            location.device().map_or(Self::Host, Self::Card)
        }
    }

    fn card(self) -> Option<Device> {
        if let Self::Card(device) = self { Some(device) } else { None }
    }
}

impl Pool {
    /// Even to read a pool spoils an open capture.
    pub fn reserved(self) -> Option<u64> {
        driver::beside_captures(|| match self {
            Self::OfStreams(pool) => driver::pool_attribute(pool, 5),
            Self::OfGraphs(device) => driver::graph_attribute(device, 2),
        })
    }

    pub fn trim(self) {
        driver::beside_captures(|| match self {
            Self::OfStreams(pool) => driver::trim_pool(pool, 0),
            Self::OfGraphs(device) => driver::trim_graphs(device),
        });
    }

    /// Books what it holds now, or else that it has grown as expected.
    pub(super) fn book(self, capped: Capped, ledger: &mut Ledger, expected: u64) {
        capped.process.memory.has_pools.store(true, Relaxed);
        let reserved = ledger.account(capped.card).pools.entry(self).or_default();
        *reserved = self.reserved().unwrap_or(reserved.saturating_add(expected));
    }
}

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
        edit(capped.process, Ledger::read_pools);
    };
    capped.take_on_trial(
        expected,
        || call.run(),
        |ledger| pool.book(capped, ledger, expected),
        undo,
    )
}

fn home(pool: Handle) -> Home {
    let known = || process::current()?.memory.ledger.lock().pool_homes.get(&pool).copied();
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
    after(|| call.run(), |ledger, _| _ = ledger.pool_homes.insert(out.get().unwrap_or(0), home))
}

/// The pool is forgotten first, so that no thread asks about a dead one. What is still allocated
/// from it lives on, and is left to the audit.
pub fn destroy(handle: Handle, call: Call<impl Fn() -> Code>) -> Code {
    let (pool, Some(capped)) = (Pool::OfStreams(handle), Capped::of(home(handle).card())) else {
        return call.run();
    };
    edit(capped.process, |ledger| {
        ledger.pool_homes.remove(&handle);
        let account = ledger.account(capped.card);
        let reserved = account.pools.remove(&pool).unwrap_or(0);
        account.unseen.bytes = account
            .unseen
            .bytes
            .saturating_add(reserved.saturating_sub(spare(handle).unwrap_or(0)));
    });
    after(|| call.run(), |ledger, _| capped.audit(ledger))
}

/// A pool gives memory back at a synchronisation, and a sibling process may be waiting for it.
pub fn may_shrink(call: Call<impl Fn() -> Code>) -> Code {
    let code = call.run();
    if let Some(process) = process::current().filter(|it| it.memory.has_pools.load(Relaxed)) {
        edit(process, Ledger::read_pools);
    }
    code
}
