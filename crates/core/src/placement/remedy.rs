//! The changes that would each let a waiting pod fit. Every one has been tried on the books.

use super::{Placer, Policy};
use crate::books::{Books, PodUid};
use crate::preemption::{self, Candidate, Clearance, Scene};
use crate::quota::Tenant;
use crate::request::{Ask, Memory, Request};
use crate::units::{Compute, Mib};
use crate::wishes::{GROUP_POLICY, Instances, NUMA_BIND, Wishes};

/// How many nodes are searched for the fewest pods that are in the way.
const MOST_NODES: usize = 200;

/// Where a change that has no size ranks: after one that keeps half of what the pod asks for.
const UNSIZED: f64 = 0.5;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// The most that a container can ask for. What is `None` stays as it is.
    Less {
        container: String,
        cards: Option<u32>,
        memory: Option<Mib>,
        compute: Option<Compute>,
    },
    /// It does without the wish of this annotation.
    Forgo(&'static str),
    /// It asks for MIG, and takes a whole instance.
    TakeInstance,
    MoreQuota,
    /// These pods end.
    Outlast(Vec<PodUid>),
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
    books: &Books,
    allowed: impl Fn(&str) -> bool,
) -> Vec<Remedy> {
    let place = |request: &Request| Some(Placer::new(request, policy, books).best(&allowed)?.node);
    let cards = books.nodes().flat_map(|(_, book)| book.cards());
    let largest = cards.map(|card| card.device.memory).max().unwrap_or_default();
    let mut found: Vec<_> =
        (0..request.asks.len()).flat_map(|at| with_less(request, at, largest, &place)).collect();
    let wished = forgoing(&request.wishes)
        .map(|(name, wishes)| (Change::Forgo(name), Request { wishes, ..request.clone() }));
    let unmetered = Tenant { namespace: String::new(), ..request.tenant.clone() };
    let unmetered = (!books.allowances(&request.tenant).is_empty())
        .then(|| (Change::MoreQuota, Request { tenant: unmetered, ..request.clone() }));
    let on_instances = (request.wishes.instances == Instances::WhereAllowed).then(|| {
        let wishes = Wishes { instances: Instances::Only, ..request.wishes.clone() };
        (Change::TakeInstance, Request { wishes, ..request.clone() })
    });
    for (change, changed) in unmetered.into_iter().chain(wished).chain(on_instances) {
        found.extend(place(&changed).map(|node| (UNSIZED, Remedy { change, node })));
    }
    found.sort_by(|one, other| other.0.total_cmp(&one.0));
    found.into_iter().map(|(_, it)| it).chain(outlast(request, policy, books, &allowed)).collect()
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
    let less_memory = |compute| most(1, asked_memory.0, |it| attempt(None, Some(Mib(it)), compute));
    let mut found =
        Vec::from_iter(most(1, asked.count.into(), |it| attempt(it.try_into().ok(), None, None)));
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

fn forgoing(wishes: &Wishes) -> impl Iterator<Item = (&'static str, Wishes)> {
    let lists = wishes.lists.iter().map(|list| {
        let lists = wishes.lists.iter().filter(|other| *other != list).cloned().collect();
        (list.annotation, Wishes { lists, ..wishes.clone() })
    });
    let others = [
        (NUMA_BIND, Wishes { numa_bound: false, ..wishes.clone() }),
        (GROUP_POLICY, Wishes { apart: false, ..wishes.clone() }),
        ("gpu-scheduler-policy: mutex", Wishes { exclusive: false, ..wishes.clone() }),
        ("vgpu-mode", Wishes { instances: Instances::default(), ..wishes.clone() }),
    ];
    lists.chain(others).filter(move |(_, changed)| changed != wishes)
}

fn outlast(
    request: &Request,
    policy: Policy,
    books: &Books,
    allowed: &impl Fn(&str) -> bool,
) -> Option<Remedy> {
    let (mut placer, mut best) = (Placer::new(request, policy, books), None::<Clearance>);
    let open = books.nodes().filter(|(name, book)| book.has_inventory() && allowed(name));
    for (node, book) in open.take(MOST_NODES) {
        let candidates = book.holdings().filter_map(|(uid, holding)| {
            let footprint = holding.footprint()?;
            Some(Candidate {
                uid,
                footprint,
                priority: 0,
                created: 0,
                budgets: Vec::new(),
                is_guarded: false,
            })
        });
        let (candidates, (leaving, spoken_for)) = (candidates.collect(), Default::default());
        let scene = Scene { node, book, leaving, candidates, spoken_for };
        best = preemption::clear(&mut placer, &scene, best.as_ref().map(|it| it.toll)).or(best);
    }
    best.map(|it| Remedy { change: Change::Outlast(it.victims), node: it.placement.node })
}
