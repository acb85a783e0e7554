//! The changes that would each let a waiting pod fit. Every one has been tried on the cluster state.

use aliquot_model::request::constraints::{GROUP_POLICY, NUMA_BIND};
use aliquot_model::{
    Ask, Compute, Constraints, Instances, Memory, Mib, Policy, QuotaScope, Request, Uid,
};

use crate::placer::Placer;
use crate::room::node::{self, Candidate, Evictions, Occupancy, Rank};
use crate::state::ClusterState;

/// How many nodes are searched for the fewest pods that are in the way.
const MOST_NODES: usize = 200;

/// Where a change that has no size ranks: after one that keeps half of what the pod asks for.
const UNSIZED: f64 = 0.5;

/// A program that lost any more of its memory or its cards would be of no use.
const LARGEST_DIVISOR: u64 = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// The most that a container can ask for. What is `None` stays as it is.
    Less {
        container: String,
        cards: Option<u32>,
        memory: Option<Mib>,
        compute: Option<Compute>,
    },
    /// It does without the constraint of this annotation.
    Forgo(&'static str),
    /// It asks for MIG, and takes a whole instance.
    TakeInstance,
    MoreQuota,
    /// These pods end.
    Outlast(Vec<Uid>),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Remedy {
    pub change: Change,
    /// Where the pod would then go.
    pub node: String,
}

/// The smallest first, and last the one that needs no change to the pod. `allowed` accepts the
/// nodes that are open to it.
pub fn remedies(
    request: &Request,
    policy: Policy,
    cluster: &ClusterState,
    allowed: impl Fn(&str) -> bool,
) -> Vec<Remedy> {
    let place =
        |request: &Request| Some(Placer::new(request, policy, cluster).best(&allowed)?.node);
    let cards = cluster.nodes().flat_map(|(_, account)| account.cards());
    let largest = cards.map(|card| card.device.memory).max().unwrap_or_default();
    let mut found: Vec<_> =
        (0..request.asks.len()).flat_map(|at| with_less(request, at, largest, &place)).collect();
    let relaxed = forgoing(&request.constraints).map(|(name, constraints)| {
        (Change::Forgo(name), Request { constraints, ..request.clone() })
    });
    let unmetered = QuotaScope { namespace: String::new(), ..request.scope.clone() };
    let unmetered = (!cluster.allowances(&request.scope).is_empty())
        .then(|| (Change::MoreQuota, Request { scope: unmetered, ..request.clone() }));
    let on_instances = (request.constraints.instances == Instances::WhereAllowed).then(|| {
        let constraints = Constraints { instances: Instances::Only, ..request.constraints.clone() };
        (Change::TakeInstance, Request { constraints, ..request.clone() })
    });
    for (change, changed) in unmetered.into_iter().chain(relaxed).chain(on_instances) {
        found.extend(place(&changed).map(|node| (UNSIZED, Remedy { change, node })));
    }
    found.sort_by(|one, other| other.0.total_cmp(&one.0));
    found.into_iter().map(|(_, it)| it).chain(outlast(request, policy, cluster, &allowed)).collect()
}

/// For the container at `at`, each with the part of its ask that it keeps.
fn with_less(
    request: &Request,
    at: usize,
    largest_card: Mib,
    place: &impl Fn(&Request) -> Option<String>,
) -> Vec<(f64, Remedy)> {
    let asked = request.asks[at].ask;
    let (asked_memory, asked_percent) = (asked.memory.of(largest_card), asked.compute.0 / 10);
    let attempt = |cards: Option<u32>, memory: Option<Mib>, compute: Option<Compute>| {
        let mut changed = request.clone();
        changed.asks[at].ask = Ask {
            count: cards.unwrap_or(asked.count),
            memory: memory.map_or(asked.memory, Memory::Amount),
            compute: compute.unwrap_or(asked.compute),
            ..asked
        };
        let kept = cards.map_or(1.0, |it| f64::from(it) / f64::from(asked.count))
            * memory.map_or(1.0, |it| it.0 as f64 / asked_memory.0 as f64)
            * compute.map_or(1.0, |it| f64::from(it.0) / f64::from(asked.compute.0));
        let container = request.asks[at].container.clone();
        let change = Change::Less { container, cards, memory, compute };
        Some((kept, Remedy { change, node: place(&changed)? }))
    };
    let less_compute = |memory| {
        let percent = |it: u64| Compute::from_percent(it.try_into().unwrap_or(100));
        most(0, asked_percent.into(), |it| attempt(None, memory, Some(percent(it))))
    };
    let least = |asked: u64| asked.div_ceil(LARGEST_DIVISOR).max(1);
    let less_memory = |compute| {
        most(least(asked_memory.0), asked_memory.0, |it| attempt(None, Some(Mib(it)), compute))
    };
    let mut found = Vec::from_iter(most(least(asked.count.into()), asked.count.into(), |it| {
        attempt(it.try_into().ok(), None, None)
    }));
    // An instance or a partition comes in one size.
    if asked.profile.is_none() {
        let either: Vec<_> = less_memory(None).into_iter().chain(less_compute(None)).collect();
        let both = || less_compute(Some(Mib(less_memory(Some(Compute::NONE))?.0)));
        let both = either.is_empty().then(both).flatten();
        found.extend(either.into_iter().chain(both));
    }
    found.into_iter().map(|(_, found)| found).collect()
}

/// The largest value from `low` and below `high` that works, given that all below it do.
fn most<T>(mut low: u64, mut high: u64, attempt: impl Fn(u64) -> Option<T>) -> Option<(u64, T)> {
    let mut best = (low < high).then(|| attempt(low))??;
    while high - low > 1 {
        let middle = low.midpoint(high);
        match attempt(middle) {
            Some(found) => (low, best) = (middle, found),
            None => high = middle,
        }
    }
    Some((low, best))
}

fn forgoing(constraints: &Constraints) -> impl Iterator<Item = (&'static str, Constraints)> {
    let lists = constraints.lists.iter().map(|list| {
        let lists = constraints.lists.iter().filter(|other| *other != list).cloned().collect();
        (list.annotation, Constraints { lists, ..constraints.clone() })
    });
    // Whoever asks for MIG needs its isolation.
    let instances = match constraints.instances {
        own if own == Instances::Only || constraints.by_claim => own,
        _ => Instances::default(),
    };
    let others = [
        (NUMA_BIND, Constraints { numa_bound: false, ..constraints.clone() }),
        (GROUP_POLICY, Constraints { apart: false, ..constraints.clone() }),
        ("gpu-scheduler-policy: mutex", Constraints { exclusive: false, ..constraints.clone() }),
        ("vgpu-mode", Constraints { instances, ..constraints.clone() }),
    ];
    lists.chain(others).filter(move |(_, changed)| changed != constraints)
}

fn outlast(
    request: &Request,
    policy: Policy,
    cluster: &ClusterState,
    allowed: &impl Fn(&str) -> bool,
) -> Option<Remedy> {
    let (mut placer, mut best) = (Placer::new(request, policy, cluster), None::<Evictions>);
    let open = cluster.nodes().filter(|(name, account)| account.has_inventory() && allowed(name));
    for (name, account) in open.take(MOST_NODES) {
        let holders = account.holders().filter(|(_, holder)| holder.unaccounted.is_none());
        let candidates = holders.map(|(uid, it)| Candidate::new(uid, it, Rank::Priority(0), 0));
        let occupancy =
            Occupancy { candidates: candidates.collect(), ..Occupancy::new(name, account) };
        best = node::make_room(&mut placer, &occupancy, best.as_ref().map(|it| it.cost)).or(best);
    }
    best.map(|it| Remedy { change: Change::Outlast(it.victims), node: it.placement.node })
}
