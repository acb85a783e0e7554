//! What pods have lately asked for.

use std::collections::BTreeMap;

use aliquot_model::request::selection::List;
use aliquot_model::{Compute, ContainerAsk, Host, Instances, Memory, Request, Uid, Vendor};

use crate::search::instances::Size;

/// How many of the latest GPU pods make up the mix.
const WINDOW: usize = 2000;

/// Once this many pods of a sort were due at their earlier rate and have not come, the sort counts half.
/// It is more than chance explains, as replicas come in runs.
const MISSED_TO_DOUBT: f32 = 15.0;

/// One container's ask, with its part of its pod's CPU and memory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Demand {
    pub vendor: Vendor,
    pub cards: u32,
    pub memory: Memory,
    pub compute: Compute,
    pub host: Host,
    pub products: Vec<List>,
    pub by_claim: bool,
}

impl Demand {
    /// Those of the containers that last. `None` for a pod that names instances or partitions,
    /// which are all of one size and leave no gaps.
    pub fn all_of(request: &Request) -> Option<Vec<Self>> {
        let Request { asks, constraints, host, .. } = request;
        if constraints.instances == Instances::Only
            || asks.iter().any(|it| it.ask.profile.is_some())
        {
            return None;
        }
        let mut lasting: Vec<_> = asks.iter().filter(|it| !it.role.is_init()).collect();
        lasting.extend(asks.first().filter(|_| lasting.is_empty()));
        let demand = |ContainerAsk { ask, .. }: &&ContainerAsk| Self {
            vendor: ask.vendor,
            cards: ask.count,
            memory: ask.memory,
            compute: if constraints.exclusive { Compute::WHOLE } else { ask.compute },
            by_claim: constraints.by_claim,
            host: host.divided_by(lasting.len()),
            products: constraints.lists.iter().filter(|it| it.names_products()).cloned().collect(),
        };
        Some(lasting.iter().map(demand).collect())
    }
}

/// Orders pods by age. A restart finds the same order among the pods that are left.
pub type Arrival = (i64, Uid);

/// What the latest pods have asked for, counted.
#[derive(Clone, Debug)]
struct Window<T> {
    recent: BTreeMap<Arrival, Vec<T>>,
    counts: BTreeMap<T, u32>,
}

impl<T> Default for Window<T> {
    fn default() -> Self {
        Self { recent: BTreeMap::new(), counts: BTreeMap::new() }
    }
}

impl<T: Clone + Ord> Window<T> {
    /// Returns whether the pod is new to it. A pod counts once, however often it is noted.
    fn note(&mut self, arrival: &Arrival, asked: impl FnOnce() -> Vec<T>) -> bool {
        let is_too_old = self.recent.len() >= WINDOW && self.recent.keys().next() > Some(arrival);
        if is_too_old || self.recent.contains_key(arrival) {
            return false;
        }
        let asked = asked();
        if asked.is_empty() {
            return false;
        }
        asked.iter().for_each(|it| *self.counts.entry(it.clone()).or_default() += 1);
        self.recent.insert(arrival.clone(), asked);
        let oldest = (self.recent.len() > WINDOW).then(|| self.recent.pop_first()).flatten();
        for each in oldest.into_iter().flat_map(|(_, asked)| asked) {
            let left = self.counts.remove(&each).unwrap_or(1) - 1;
            self.counts.extend((left > 0).then_some((each, left)));
        }
        true
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Mix {
    demands: Window<Demand>,
    instances: Window<Size>,
    /// How many pods have ever been part of the demands.
    pub seen: usize,
}

impl Mix {
    pub fn note(&mut self, arrival: Arrival, request: &Request) {
        let is_new = self.demands.note(&arrival, || Demand::all_of(request).unwrap_or_default());
        self.seen += usize::from(is_new);
        let asks = request.asks.iter().map(|each| &each.ask).filter(|ask| request.needs_mig(ask));
        self.instances.note(&arrival, || asks.map(Size::of).collect());
    }

    /// Pods that insist on products count for less once they have stopped coming, or their cards would
    /// lie idle while the others break up the rest of the fleet.
    pub fn counts(&self) -> impl Iterator<Item = (&Demand, f32)> {
        // For each choice of products, how many have made it, and how many pods had come by the last.
        let (mut choices, mut all) = (BTreeMap::<_, (f32, f32)>::new(), 0.0);
        for demand in self.demands.recent.values().flatten() {
            all += 1.0;
            if !demand.products.is_empty() {
                let (count, until) = choices.entry(&demand.products).or_default();
                (*count, *until) = (*count + 1.0, all);
            }
        }
        self.demands.counts.iter().map(move |(demand, count)| {
            let missed = |(count, until): &(f32, f32)| (all - until) * count / until;
            let missed = choices.get(&demand.products).map_or(0.0, missed);
            (demand, *count as f32 / (1.0 + (missed / MISSED_TO_DOUBT).powi(4)))
        })
    }

    pub fn instances(&self) -> Vec<(Size, u32)> {
        self.instances.counts.iter().map(|(size, count)| (*size, *count)).collect()
    }
}
