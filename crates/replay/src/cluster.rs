//! A trace's nodes, as pods come and go under one policy.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use aliquot_model::{Host, Mib, Packing};
use aliquot_placement::kube_scheduler;

use crate::baseline::Baseline;
use crate::chooser::{Chooser, Free, Seating};
use crate::own::{self, Own};
use crate::policy::{Contender, Policy};
use crate::trace::{Pod, Trace};

#[derive(Default)]
pub struct Outcome {
    /// For each arrival.
    pub seatings: Vec<Option<Seating>>,
    /// After each arrival: how far the run has come, and the percent of the GPUs that is allocated.
    pub curve: Vec<(f64, f64)>,
    /// For each arrival: its GPUs, and how many pods were moved for it.
    pub arrivals: Vec<(u32, usize)>,
    /// The time spent in choosing.
    pub elapsed: Duration,
}

pub struct Cluster<'a> {
    trace: &'a Trace,
    chooser: Box<dyn Chooser + 'a>,
    gpus_only: bool,
    /// The pods that are there, by arrival, if pods are moved.
    movable: Option<HashMap<usize, Pod>>,
    free: Vec<Free<'a>>,
    capacity: f64,
    allocated: u64,
    pub outcome: Outcome,
}

impl<'a> Cluster<'a> {
    pub fn new(trace: &'a Trace, Contender { policy, gpus_only, defrags }: Contender) -> Self {
        let gpus_only = gpus_only || policy == Policy::HeadroomGpusOnly;
        let own = |packing| {
            let policy = aliquot_model::Policy {
                node: packing,
                card: packing,
                places_pods_without_gpus: !gpus_only,
                ..Default::default()
            };
            Box::new(Own::new(trace, policy))
        };
        let chooser: Box<dyn Chooser> = match policy {
            Policy::Headroom | Policy::HeadroomGpusOnly => own(None),
            Policy::Binpack => own(Some(Packing::Binpack)),
            Policy::Spread => own(Some(Packing::Spread)),
            Policy::Fgd => Box::new(Baseline::fgd(trace)),
            Policy::FirstFit => Box::new(Baseline::first_fit(trace)),
            Policy::BestFit => Box::new(Baseline::best_fit(trace)),
        };
        let (free, capacity) =
            (trace.nodes.iter().map(Free::of).collect(), trace.capacity() as f64);
        Self {
            trace,
            chooser,
            gpus_only,
            movable: defrags.then(HashMap::new),
            free,
            capacity,
            allocated: 0,
            outcome: Outcome::default(),
        }
    }

    /// Returns its number, if it was placed.
    pub fn arrive(&mut self, pod: &Pod, progress: f64) -> Option<usize> {
        let (arrival, began) = (self.outcome.seatings.len(), Instant::now());
        let mut seating = match pod.cards == 0 && self.gpus_only {
            true => self.spread(arrival, pod),
            false => self.chooser.choose(arrival, pod, &self.free),
        };
        let moves = if seating.is_none() { self.defrag(arrival, pod, &mut seating) } else { 0 };
        self.outcome.elapsed += began.elapsed();
        self.outcome.arrivals.push((pod.cards, moves));
        self.movable
            .iter_mut()
            .filter(|_| seating.is_some())
            .for_each(|all| _ = all.insert(arrival, pod.clone()));
        if let Some(Seating { node, cards }) = &seating {
            self.free[*node].take(pod, cards);
            self.allocated += self.trace.demand(pod);
        }
        self.outcome.curve.push((progress, 100.0 * self.allocated as f64 / self.capacity));
        self.outcome.seatings.push(seating);
        self.outcome.seatings[arrival].as_ref().map(|_| arrival)
    }

    /// Returns how many pods were moved.
    fn defrag(&mut self, arrival: usize, pod: &Pod, seating: &mut Option<Seating>) -> usize {
        let Some(movable) = self.movable.as_ref().filter(|_| pod.cards > 0) else { return 0 };
        let Some((own, moves)) = self.chooser.defrag(arrival, pod) else { return 0 };
        for (moved, to) in &moves {
            let (Some(pod), Some(Some(from))) =
                (movable.get(moved), self.outcome.seatings.get_mut(*moved))
            else {
                continue;
            };
            self.free[to.node].take(pod, &to.cards);
            self.free[from.node].give_back(pod, &from.cards);
            from.clone_from(to);
        }
        *seating = Some(own);
        moves.len()
    }

    /// As kube-scheduler would.
    fn spread(&mut self, arrival: usize, pod: &Pod) -> Option<Seating> {
        let score = |(at, free): (usize, &Free)| {
            let left = Host { millicores: free.millicores, memory: Mib(free.memory_mib) };
            let left = left.checked_sub(own::requests(pod))?;
            Some((kube_scheduler::score(own::allocatable(free.node), left), at))
        };
        let scores = self.free.iter().enumerate().filter_map(score);
        let (_, node) = scores.max_by(|one, other| one.0.total_cmp(&other.0))?;
        self.chooser.observe(arrival, pod, self.free[node].node);
        Some(Seating { node, cards: Vec::new() })
    }

    pub fn depart(&mut self, arrival: usize, pod: &Pod) {
        if let Some(Some(Seating { node, cards })) = self.outcome.seatings.get(arrival) {
            self.free[*node].give_back(pod, cards);
            self.allocated -= self.trace.demand(pod);
            self.chooser.depart(arrival);
            self.movable.iter_mut().for_each(|all| _ = all.remove(&arrival));
        }
    }

    /// Of the scheduler.
    pub fn restart(&mut self) {
        self.chooser.restart();
    }

    /// How many have GPUs, and no pod.
    pub fn free_nodes(&self) -> usize {
        let is_free = |it: &&Free| {
            it.millicores == it.node.millicores
                && it.cards.iter().all(|card| *card == it.node.idle_card())
        };
        self.free.iter().filter(|it| it.node.cards > 0).filter(is_free).count()
    }
}
