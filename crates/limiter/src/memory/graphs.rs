//! Graphs that allocate. Their nodes get addresses when they are added, and memory when the graph
//! is uploaded or launched. All of a card's graphs take turns in one pool, but for what one of them
//! has left allocated.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use super::capped::{Capped, after, edit, unseen_growth};
use super::pool::Pool;
use super::sizes;
use super::tracker::{Graphs, Plan};
use crate::ffi::driver;
use crate::ffi::types::{AllocationNode, Call, Code, Device, Handle, Ptr, SUCCESS};
use crate::process;

const CHILD_NODE: u32 = 4;
const ALLOCATION_NODE: u32 = 10;
const FREE_NODE: u32 = 11;

impl Graphs {
    pub fn free(&mut self, address: Handle) {
        self.left.remove(&address);
    }

    fn left_by_others(&self, plan: &Plan, device: Device) -> u64 {
        covered(self.left.values().filter(|node| !plan.leaves.contains_key(&node.address)), device)
    }
}

fn covered<'a>(nodes: impl Iterator<Item = &'a AllocationNode>, device: Device) -> u64 {
    let own = nodes.filter(|node| node.placing.device() == Some(device));
    sizes::covered(own.map(|node| (node.address, node.bytes)))
}

impl Plan {
    fn of(graph: Handle) -> Option<Self> {
        let (mut allocations, mut frees) = (Vec::new(), Vec::new());
        let mut nodes = driver::graph_nodes(graph);
        while let Some(node) = nodes.pop() {
            match driver::node_kind(node) {
                Some(CHILD_NODE) => nodes
                    .extend(driver::child_graph(node).into_iter().flat_map(driver::graph_nodes)),
                Some(ALLOCATION_NODE) => allocations.extend(driver::allocation_node(node)),
                Some(FREE_NODE) => frees.extend(driver::freed_address(node)),
                _ => {}
            }
        }
        allocations.reverse();
        // A graph can use an address again once it has freed it.
        let mut balances = BTreeMap::<Handle, i64>::new();
        let changes = allocations.iter().map(|node| (node.address, 1));
        for (address, change) in changes.chain(frees.iter().map(|address| (*address, -1))) {
            let balance = balances.entry(address).or_default();
            *balance = balance.saturating_add(change);
        }
        let left = allocations.iter().filter(|node| balances.get(&node.address) > Some(&0));
        let devices: BTreeSet<_> =
            allocations.iter().filter_map(|node| node.placing.device()).collect();
        (!balances.is_empty()).then(|| Self {
            needs: devices.into_iter().map(|it| (it, covered(allocations.iter(), it))).collect(),
            leaves: left.map(|node| (node.address, *node)).collect(),
            frees,
        })
    }
}

/// An executable graph itself takes memory of the card.
pub fn instantiate(out: Ptr<Handle>, graph: Handle, call: Call<impl Fn() -> Code>) -> Code {
    let code = unseen_growth(|| call.run(), || _ = driver::destroy_graph(out.get().unwrap_or(0)));
    if let Some(process) = process::current().filter(|_| code == SUCCESS)
        && let Some(plan) = Plan::of(graph)
    {
        process.memory.has_pools.store(true, Relaxed);
        process.memory.tracker.lock().graphs.plans.insert(out.get().unwrap_or(0), Arc::new(plan));
    }
    code
}

pub fn destroy(executable: Handle, call: Call<impl Fn() -> Code>) -> Code {
    process::current().inspect(|it| _ = it.memory.tracker.lock().graphs.plans.remove(&executable));
    after(|| call.run(), |tracker, _| tracker.read_pools())
}

pub fn start(executable: Handle, call: &dyn Fn() -> Code) -> Code {
    let Some(process) = process::current().filter(|it| it.memory.has_pools.load(Relaxed)) else {
        return call();
    };
    let Some(plan) = process.memory.tracker.lock().graphs.plans.get(&executable).cloned() else {
        return call();
    };
    let code = with_room(&plan, &plan.needs, call);
    if code == SUCCESS {
        let graphs = &mut process.memory.tracker.lock().graphs;
        plan.frees.iter().for_each(|address| graphs.free(*address));
        graphs.left.extend(&plan.leaves);
    }
    code
}

/// A launch cannot be undone, and making room trims the pool. So the growth is worked out after that.
fn with_room(plan: &Plan, needs: &[(Device, u64)], call: &dyn Fn() -> Code) -> Code {
    let Some((&(device, bytes), rest)) = needs.split_first() else { return call() };
    let Some(capped) = Capped::of(Some(device)) else { return with_room(plan, rest, call) };
    let pool = Pool::OfGraphs(device);
    let taken = edit(capped.process, |tracker| tracker.graphs.left_by_others(plan, device));
    let growth = || bytes.saturating_sub(pool.reserved().unwrap_or(0).saturating_sub(taken));
    if growth() > 0 {
        capped.persist(|_| capped.card.row.used().saturating_add(growth()) <= capped.cap);
    }
    let expected = growth();
    let record = |tracker: &mut _| capped.record_pool(pool, tracker, expected);
    capped.take(expected, || with_room(plan, rest, call), record)
}
