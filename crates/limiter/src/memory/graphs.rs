//! Graphs that allocate. Their nodes get addresses when they are added, and memory when the graph
//! is uploaded or launched.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use super::pools::Pool;
use super::{Capped, after, sizes};
use crate::ffi::driver;
use crate::ffi::types::{Call, Code, Device, Handle, Ptr, SUCCESS};
use crate::process;

const ALLOCATION_NODE: u32 = 10;
const FREE_NODE: u32 = 11;

#[derive(Clone, Copy)]
pub struct Need {
    device: Device,
    bytes: u64,
    /// Whether it can run in memory that graphs already have: it frees all that it allocates, or
    /// it has run before.
    can_reuse: bool,
}

pub fn instantiate(out: Ptr<Handle>, graph: Handle, call: Call<impl Fn() -> Code>) -> Code {
    let code = call.run();
    let Some(process) = process::current().filter(|_| code == SUCCESS) else { return code };
    let nodes: Vec<_> = driver::graph_nodes(graph)
        .into_iter()
        .map(|node| (node, driver::node_kind(node)))
        .collect();
    let of_kind =
        |kind| nodes.iter().filter(move |(_, it)| *it == Some(kind)).map(|(node, _)| *node);
    let allocations: Vec<_> =
        of_kind(ALLOCATION_NODE).filter_map(driver::allocation_node).collect();
    let can_reuse = of_kind(FREE_NODE).count() >= allocations.len();
    let need = |device| {
        let own = allocations.iter().filter(|node| node.placing.device() == Some(device));
        Need {
            device,
            bytes: sizes::covered(own.map(|node| (node.address, node.bytes))),
            can_reuse,
        }
    };
    let devices: BTreeSet<_> =
        allocations.iter().filter_map(|node| node.placing.device()).collect();
    if !devices.is_empty() {
        process.memory.has_pools.store(true, Relaxed);
        let needs = devices.into_iter().map(need).collect();
        process.memory.ledger.lock().graph_needs.insert(out.get().unwrap_or(0), needs);
    }
    code
}

pub fn destroy(executable: Handle, call: Call<impl Fn() -> Code>) -> Code {
    process::current().inspect(|it| _ = it.memory.ledger.lock().graph_needs.remove(&executable));
    after(|| call.run(), |ledger, _| ledger.read_pools())
}

pub fn start(executable: Handle, call: &dyn Fn() -> Code) -> Code {
    let Some(process) = process::current().filter(|it| it.memory.has_pools.load(Relaxed)) else {
        return call();
    };
    let Some(needs) = process.memory.ledger.lock().graph_needs.get(&executable).cloned() else {
        return call();
    };
    let code = with_room(&needs, call);
    if code == SUCCESS {
        let mut ledger = process.memory.ledger.lock();
        ledger
            .graph_needs
            .get_mut(&executable)
            .into_iter()
            .flatten()
            .for_each(|need| need.can_reuse = true);
    }
    code
}

/// A launch cannot be undone, and making room trims the pool. So the growth is worked out after that.
fn with_room(needs: &[Need], call: &dyn Fn() -> Code) -> Code {
    let Some((need, rest)) = needs.split_first() else { return call() };
    let Some(capped) = Capped::of(Some(need.device)) else { return with_room(rest, call) };
    let pool = Pool::OfGraphs(need.device);
    let growth = || {
        need.bytes.saturating_sub(
            if need.can_reuse { pool.reserved() } else { pool.spare() }.unwrap_or(0),
        )
    };
    if growth() > 0 {
        capped.persist(|_| capped.card.row.used().saturating_add(growth()) <= capped.cap);
    }
    let expected = growth();
    capped.take(expected, || with_room(rest, call), |ledger| pool.book(capped, ledger, expected))
}
