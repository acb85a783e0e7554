//! What pods have lately asked for.

use std::collections::BTreeMap;

use aliquot_model::request::selection::List;
use aliquot_model::{Compute, ContainerAsk, Host, Instances, Memory, Request, Uid, Vendor};

/// How many of the latest GPU pods make up the mix.
const WINDOW: usize = 2000;

/// One container's ask, with its part of its pod's CPU and memory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Demand {
    pub vendor: Vendor,
    pub cards: u32,
    pub memory: Memory,
    pub compute: Compute,
    pub host: Host,
    pub products: Vec<List>,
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
            host: host.divided_by(lasting.len()),
            products: constraints.lists.iter().filter(|it| it.names_products()).cloned().collect(),
        };
        Some(lasting.iter().map(demand).collect())
    }
}

/// Orders pods by age. A restart finds the same order among the pods that are left.
pub type Arrival = (i64, Uid);

#[derive(Clone, Debug, Default)]
pub(super) struct Mix {
    recent: BTreeMap<Arrival, Vec<Demand>>,
    counts: BTreeMap<Demand, u32>,
    /// How many pods have ever been part of it.
    pub seen: usize,
}

impl Mix {
    /// A pod counts once, however often it is noted.
    pub fn note(&mut self, arrival: Arrival, request: &Request) {
        let is_too_old = self.recent.len() >= WINDOW && self.recent.keys().next() > Some(&arrival);
        if is_too_old || self.recent.contains_key(&arrival) {
            return;
        }
        let Some(demands) = Demand::all_of(request).filter(|all| !all.is_empty()) else { return };
        demands.iter().for_each(|it| *self.counts.entry(it.clone()).or_default() += 1);
        self.recent.insert(arrival, demands);
        self.seen += 1;
        let oldest = (self.recent.len() > WINDOW).then(|| self.recent.pop_first()).flatten();
        for demand in oldest.into_iter().flat_map(|(_, demands)| demands) {
            let left = self.counts.remove(&demand).unwrap_or(1) - 1;
            self.counts.extend((left > 0).then_some((demand, left)));
        }
    }

    pub fn counts(&self) -> impl Iterator<Item = (&Demand, f32)> + Clone {
        self.counts.iter().map(|(demand, count)| (demand, *count as f32))
    }
}
