//! What the policy has learnt, and the classes of nodes that it weighs.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use aliquot_model::{Host, NodeAccount, Policy, Request};
use itertools::Itertools;

use super::bid::Bid;
use super::forecast::Forecast;
use super::mix::{Arrival, Mix};
use super::node::{Kind, Node};
use super::non_gpu::NonGpuLoad;
use super::premium::Premium;
use crate::search::instances::Size;

/// How many GPU pods arrive between two forecasts: one for each four nodes, within these bounds.
/// At first they are made more often, and in a very large fleet less often.
const FORECAST_PERIOD: [usize; 2] = [16, 128];

/// What the largest node costs over the smallest, which keeps large nodes empty for large pods.
pub const ORDER_COST: f32 = 0.03;

/// How many classes of used nodes are weighed for one pod, and how many of unused ones.
pub const SAMPLE: usize = 64;

/// From how many classes the room on the used nodes is estimated.
const ROOM_SAMPLE: usize = 1024;

#[derive(Clone, Debug)]
pub struct Class {
    node: Node,
    /// That of its first member.
    order_cost: f32,
    key: u64,
    members: BTreeSet<String>,
    /// The members that are not offered for now. They count in all else.
    barred: BTreeSet<String>,
}

impl Class {
    fn size(&self) -> usize {
        self.members.len() + self.barred.len()
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Outlook {
    places_non_gpu_pods: bool,
    mix: Mix,
    kinds: Vec<Kind>,
    /// By kind, as last counted.
    cards: Vec<f32>,
    classes: Vec<Class>,
    class_at: HashMap<u64, usize>,
    /// The keys of the classes whose open cards are all idle.
    unused: BTreeSet<u64>,
    free_nodes: usize,
    /// The part of all cards that was free at the last forecast.
    emptiness: f32,
    order_costs: HashMap<String, f32>,
    has_other_nodes: bool,
    forecast: Forecast,
    /// How many pods the mix had seen at the last forecast.
    learnt_from: usize,
}

impl Outlook {
    pub fn new(policy: Policy) -> Self {
        Self { places_non_gpu_pods: policy.places_pods_without_gpus, ..Self::default() }
    }

    pub fn note(&mut self, arrival: Arrival, request: &Request) {
        self.mix.note(arrival, request);
    }

    /// The MIG instances that pods have lately asked for, and how often.
    pub fn recent_instances(&self) -> Vec<(Size, u32)> {
        self.mix.instances()
    }

    /// Moves a node from the class `before` to the one that its account now has.
    pub fn reclassify(&mut self, name: &str, before: Option<u64>, account: &NodeAccount) {
        if before == account.class() {
            return;
        }
        self.has_other_nodes |= before.is_none() || account.class().is_none();
        let name = before.and_then(|key| self.leave(key, name)).unwrap_or_else(|| name.to_owned());
        let Some(key) = account.class() else { return };
        let at = *self.class_at.entry(key).or_insert(self.classes.len());
        if at == self.classes.len() {
            for card in account.cards().iter().filter(|card| Kind::covers(&card.device)) {
                let is_new = !self.kinds.iter().any(|kind| kind.has(&card.device));
                self.kinds.extend(is_new.then(|| Kind(card.device.clone())));
            }
            let mut node = Node::of(account, &self.kinds);
            self.forecast.appraise(&mut node);
            self.unused.extend(node.is_unused.then_some(key));
            let (order_cost, members, barred) = Default::default();
            self.classes.push(Class { node, order_cost, key, members, barred });
        }
        self.classes[at].members.insert(name);
        self.free_nodes += usize::from(self.classes[at].node.is_free);
        self.reorder(at);
    }

    fn leave(&mut self, key: u64, name: &str) -> Option<String> {
        let at = *self.class_at.get(&key)?;
        let Class { members, barred, .. } = &mut self.classes[at];
        let name = members.take(name).or_else(|| barred.take(name));
        self.free_nodes -= usize::from(name.is_some() && self.classes[at].node.is_free);
        if self.classes[at].size() == 0 {
            self.classes.swap_remove(at);
            self.class_at.remove(&key);
            self.unused.remove(&key);
            self.class_at.extend(self.classes.get(at).map(|moved| (moved.key, at)));
        } else {
            self.reorder(at);
        }
        name
    }

    pub fn bar(&mut self, name: &str, class: u64, is_barred: bool) {
        let Some(Class { members, barred, .. }) =
            self.class_at.get(&class).map(|at| &mut self.classes[*at])
        else {
            return;
        };
        let (from, to) = if is_barred { (members, barred) } else { (barred, members) };
        to.extend(from.take(name));
    }

    fn reorder(&mut self, at: usize) {
        let Class { members, barred, .. } = &self.classes[at];
        let first = members.first().into_iter().chain(barred.first()).min();
        self.classes[at].order_cost = first.map_or(0.0, |name| self.order_cost(name));
    }

    fn order_cost(&self, name: &str) -> f32 {
        self.order_costs.get(name).copied().unwrap_or(ORDER_COST)
    }

    /// Makes a new forecast, if one is due.
    pub fn learn(&mut self, cluster: &BTreeMap<String, NodeAccount>) {
        let (seen, has_other_nodes) =
            (self.mix.seen, self.has_other_nodes || !self.forecast.covers(&self.kinds));
        let [shortest, longest] = FORECAST_PERIOD;
        let period =
            (self.order_costs.len() / 4).clamp(shortest, longest).max(self.classes.len() / 8);
        let is_due = seen >= self.learnt_from + self.learnt_from.clamp(1, period);
        if seen == 0 || !(is_due || has_other_nodes) {
            return;
        }
        if has_other_nodes {
            self.rank_nodes(cluster);
        }
        let nodes = self.classes.iter_mut().map(|it| {
            let copies = it.size() as f32;
            (&mut it.node, copies)
        });
        let mut nodes: Vec<_> = nodes.collect();
        let sum = |of: fn(&Node) -> f32| {
            nodes.iter().map(|(it, copies)| copies * it.cards * of(it)).sum::<f32>()
        };
        self.emptiness = sum(|it| it.emptiness) / sum(|_| 1.0).max(1.0);
        self.forecast.non_gpu = NonGpuLoad::expect(&nodes, !self.places_non_gpu_pods);
        self.forecast.renew(&self.mix, &self.kinds, &self.cards, &mut nodes);
        (self.learnt_from, self.has_other_nodes) = (seen, false);
    }

    /// Orders the nodes from the smallest, and counts their cards.
    fn rank_nodes(&mut self, cluster: &BTreeMap<String, NodeAccount>) {
        let mut nodes: Vec<_> =
            cluster.iter().filter(|(_, account)| account.class().is_some()).collect();
        nodes.sort_by_key(|(_, account)| {
            (
                account.cards().len(),
                account.allocatable.unwrap_or(Host::AMPLE),
                account.cards().first().map(|it| &it.device.product),
            )
        });
        let step = ORDER_COST / nodes.len().max(1) as f32;
        let costs =
            nodes.iter().enumerate().map(|(rank, (name, _))| ((*name).clone(), step * rank as f32));
        self.order_costs = costs.collect();
        (0..self.classes.len()).for_each(|at| self.reorder(at));
        let cards = || nodes.iter().flat_map(|(_, account)| account.cards());
        let count = |kind: &Kind| cards().filter(|card| kind.has(&card.device)).count() as f32;
        self.cards = self.kinds.iter().map(count).collect();
    }

    /// `None` until there is a forecast for every kind of card, and for a pod that no weighed card will do for.
    pub fn bid(&self, request: &Request) -> Option<Bid<'_>> {
        let is_ready = self.learnt_from > 0 && self.forecast.covers(&self.kinds);
        let bid = is_ready.then(|| Bid::new(&self.forecast, &self.kinds, request)).flatten()?;
        if request.is_empty() {
            return Some(bid.with_premium(Premium::without_gpus(self.emptiness)));
        }
        let stride = self.classes.len().div_ceil(ROOM_SAMPLE).max(1);
        let sample = self.classes.iter().skip(self.mix.seen % stride).step_by(stride);
        let room = |it: &Class| (stride * it.size()) as f32 * bid.room_on(&it.node);
        let kept = sample.filter(|it| !it.node.is_free).map(room).sum();
        let (nodes, non_gpu) = (self.order_costs.len(), self.forecast.non_gpu);
        Some(bid.with_premium(Premium::new(kept, self.free_nodes, nodes, self.emptiness, non_gpu)))
    }

    pub fn cost(&self, bid: &mut Bid, name: &str, account: &NodeAccount) -> Option<f32> {
        let class = &self.classes[*self.class_at.get(&account.class()?)?];
        Some(bid.loss(&class.node)? + self.order_cost(name))
    }

    /// The classes to weigh first. Among thousands, the best of a sample is as good as the best.
    /// Unused nodes are few classes and many nodes, so they are sampled apart.
    pub fn sample(&self, bid: &Bid) -> Vec<usize> {
        let may_fit = |at: &usize| {
            !self.classes[*at].members.is_empty() && bid.may_fit(&self.classes[*at].node)
        };
        let unused = self.unused.iter().filter_map(|key| self.class_at.get(key).copied());
        let (count, stride) = (self.classes.len(), self.classes.len().div_ceil(SAMPLE));
        let all =
            (0..stride).flat_map(|pass| ((self.mix.seen + pass) % stride..count).step_by(stride));
        let used = all.filter(|at| may_fit(at) && !self.classes[*at].node.is_unused);
        used.take(SAMPLE).chain(unused.filter(may_fit).take(SAMPLE)).collect()
    }

    pub fn all(&self, bid: &Bid) -> Vec<usize> {
        self.classes.iter().positions(|class| bid.may_fit(&class.node)).collect()
    }

    /// The members of each class of `shortlist` that seems to have room, the cheapest first.
    pub fn by_cost(
        &self,
        bid: &mut Bid,
        shortlist: &[usize],
    ) -> impl Iterator<Item = &BTreeSet<String>> + use<'_> {
        let cost = |at: &usize| {
            let Class { node, order_cost, .. } = &self.classes[*at];
            Some((bid.loss(node)? + order_cost, *at))
        };
        let mut costs: Vec<_> = shortlist.iter().filter_map(cost).collect();
        let mut taken = 0;
        let next = move || {
            // The first nearly always does, so the rest are sorted only when they are needed.
            match taken {
                0 if !costs.is_empty() => {
                    _ = costs.select_nth_unstable_by(0, |one, other| one.0.total_cmp(&other.0))
                }
                1 => costs[1..].sort_unstable_by(|one, other| one.0.total_cmp(&other.0)),
                _ => {}
            }
            taken += 1;
            Some(&self.classes[costs.get(taken - 1)?.1])
        };
        std::iter::from_fn(next).fuse().map(|class| &class.members)
    }
}
