//! Two policies from Weng et al., "Beware of Fragmentation" (USENIX ATC '23), and
//! kube-scheduler's own, to compare with.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use aliquot_model::{Host, Mib};
use aliquot_placement::kube_scheduler;

use crate::chooser::{Chooser, Free, Seating};
use crate::own;
use crate::trace::{Node, Pod, Trace};

/// FGD's typical pods are the commonest shapes that make up this much of the trace.
const TYPICAL_PERCENT: usize = 95;

const MAX_KEPT_SCORES: usize = 5_000_000;

/// The highest wins. It is cut to a whole number, as kube-scheduler's plugins must.
type Scored = Option<(i64, Vec<usize>)>;

enum Rule<'a> {
    Fgd { typical: Vec<(&'a Pod, f64)>, card: f64 },
    BestFit { most_millicores: f64, most_gpu: f64 },
    FirstFit,
}

pub struct Baseline<'a> {
    rule: Rule<'a>,
    /// Ties go to the first of these.
    order: Vec<usize>,
    /// For each shape of pod and each node, the node's version and its score then.
    scores: HashMap<Pod, Vec<(u64, Option<i64>)>>,
}

impl<'a> Baseline<'a> {
    fn new(nodes: &'a [Node], rule: Rule<'a>) -> Self {
        let mut order: Vec<_> = (0..nodes.len()).collect();
        fastrand::Rng::with_seed(0).shuffle(&mut order);
        Self { rule, order, scores: HashMap::new() }
    }

    pub fn fgd(trace @ Trace { nodes, pods, .. }: &'a Trace) -> Self {
        let mut shapes = BTreeMap::new();
        for pod in pods {
            shapes
                .entry((
                    pod.millicores,
                    pod.cards,
                    pod.card_memory.unwrap_or(u32::MAX),
                    pod.compute,
                    &pod.models,
                ))
                .or_insert((pod, 0))
                .1 += 1;
        }
        let mut shapes: Vec<_> = shapes.into_values().collect();
        shapes.sort_by_key(|(_, count)| Reverse(*count));
        let mut covered = 0;
        shapes.retain(|(_, count)| {
            let is_needed = covered * 100 < pods.len() * TYPICAL_PERCENT;
            covered += if is_needed { *count } else { 0 };
            is_needed
        });
        let typical = shapes.into_iter().map(|(pod, count)| (pod, count as f64 / covered as f64));
        Self::new(nodes, Rule::Fgd { typical: typical.collect(), card: trace.mean_card() })
    }

    pub fn best_fit(Trace { nodes, .. }: &'a Trace) -> Self {
        let most = |of: fn(&Node) -> u64| nodes.iter().map(of).max().unwrap_or(0).max(1) as f64;
        let (most_millicores, most_gpu) = (
            most(|it| it.millicores),
            most(|it| u64::from(it.cards) * u64::from(it.idle_card().memory)),
        );
        Self::new(nodes, Rule::BestFit { most_millicores, most_gpu })
    }

    pub fn first_fit(Trace { nodes, .. }: &'a Trace) -> Self {
        Self::new(nodes, Rule::FirstFit)
    }

    #[expect(clippy::cast_possible_truncation, reason = "the published scores are cut")]
    fn score(&self, free: &Free, pod: &Pod) -> Scored {
        let mut roomy: Vec<_> =
            (0..free.cards.len()).filter(|at| free.has_room(free.cards[*at], pod)).collect();
        if roomy.len() < pod.cards as usize || !free.has_host_for(pod) || !pod.accepts(free.node) {
            return None;
        }
        if !matches!(self.rule, Rule::FirstFit) {
            roomy.sort_by_key(|at| free.cards[*at]);
        }
        let after = |cards: &[usize]| {
            let mut after = free.clone();
            after.take(pod, cards);
            after
        };
        match &self.rule {
            Rule::FirstFit => {
                roomy.truncate(pod.cards as usize);
                let Free { millicores, memory_mib, .. } = after(&roomy);
                let left = Host { millicores, memory: Mib(memory_mib) };
                Some((
                    (200.0 * kube_scheduler::score(own::allocatable(free.node), left)) as i64,
                    roomy,
                ))
            }
            Rule::BestFit { most_millicores, most_gpu } => {
                roomy.truncate(pod.cards as usize);
                let Free { millicores, cards, .. } = after(&roomy);
                let left = millicores as f64 / most_millicores
                    + cards.iter().map(|it| f64::from(it.memory)).sum::<f64>() / most_gpu;
                Some(((100.0 - 50.0 * left) as i64, roomy))
            }
            Rule::Fgd { typical, card } => {
                let before = fragmentation(free, typical);
                let score = |cards: Vec<usize>| {
                    let growth = fragmentation(&after(&cards), typical) - before;
                    ((100.0 / (1.0 + (growth / card).exp())) as i64, cards)
                };
                if pod.cards != 1 {
                    return Some(score(roomy[..pod.cards as usize].to_vec()));
                }
                roomy.dedup_by_key(|at| free.cards[*at]);
                roomy.into_iter().rev().map(|at| score(vec![at])).max_by_key(|(score, _)| *score)
            }
        }
    }
}

/// The free GPU that the next pod is expected to be unable to use. Memory is ignored.
fn fragmentation(free: &Free, typical: &[(&Pod, f64)]) -> f64 {
    let all: f64 = free.cards.iter().map(|it| f64::from(it.memory)).sum();
    let unusable = |pod: &Pod| {
        let roomy = free.cards.iter().filter(|card| free.has_room(**card, pod));
        let (count, usable) =
            roomy.fold((0, 0.0), |(count, sum), card| (count + 1, sum + f64::from(card.memory)));
        let fits = (1..=count).contains(&pod.cards)
            && pod.millicores <= free.millicores
            && pod.accepts(free.node);
        if fits { all - usable } else { all }
    };
    typical.iter().map(|(pod, odds)| odds * unusable(pod)).sum()
}

impl Chooser for Baseline<'_> {
    fn choose(&mut self, _: usize, pod: &Pod, free: &[Free]) -> Option<Seating> {
        if self.scores.len() * free.len() > MAX_KEPT_SCORES {
            self.scores.clear();
        }
        let shape = Pod { name: String::new(), ..pod.clone() };
        let mut scores =
            self.scores.remove(&shape).unwrap_or_else(|| vec![(u64::MAX, None); free.len()]);
        for (kept, free) in scores.iter_mut().zip(free) {
            if kept.0 != free.version {
                *kept = (free.version, self.score(free, pod).map(|(score, _)| score));
            }
        }
        let best = self.order.iter().rev().copied().max_by_key(|at| scores[*at].1);
        self.scores.insert(shape, scores);
        let (node, (_, cards)) = best.and_then(|at| Some((at, self.score(&free[at], pod)?)))?;
        Some(Seating { node, cards })
    }
}
