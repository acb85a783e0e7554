//! The two protocols: pods that arrive in order and stay, and pods that come and go.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use aliquot_model::Packing;

use crate::baseline::Baseline;
use crate::own::Own;
use crate::trace::{Pod, Trace};
use crate::{Chooser, Free, Policy, Seating};

/// In mean lifetimes of a pod.
const WARM_UP: f64 = 4.0;
const MEASURED: f64 = 3.0;

pub struct Outcome {
    /// For each arrival.
    pub seatings: Vec<Option<Seating>>,
    /// After each arrival: how far the run has come, and the percent of the GPUs that is allocated.
    pub curve: Vec<(f64, f64)>,
    /// The time spent in choosing.
    pub elapsed: Duration,
}

impl Outcome {
    /// The mean allocation over the points that `is_meant`, if there are any.
    fn mean(&self, is_meant: impl Fn(f64) -> bool) -> Option<f64> {
        let points = self.curve.iter().filter(|(progress, _)| is_meant(*progress));
        let (count, sum) = points.fold((0.0, 0.0), |(count, sum), it| (count + 1.0, sum + it.1));
        (count > 0.0).then(|| sum / count)
    }

    /// For [`arrivals`]: while the demand so far rounds to this percent of the GPUs.
    pub fn allocation_at(&self, percent: u32) -> Option<f64> {
        self.mean(|demand| demand.round_ties_even() == f64::from(percent))
    }

    /// For [`churn`]: after the warm-up.
    pub fn steady_allocation(&self) -> Option<f64> {
        self.mean(|time| time >= WARM_UP)
    }
}

struct Cluster<'a> {
    chooser: Box<dyn Chooser + 'a>,
    free: Vec<Free>,
    capacity: f64,
    allocated: u64,
    outcome: Outcome,
}

impl<'a> Cluster<'a> {
    fn new(trace: &'a Trace, policy: Policy) -> Self {
        let own = |packing| {
            Box::new(Own::new(
                trace,
                aliquot_model::Policy { node: packing, card: packing, ..Default::default() },
            ))
        };
        let chooser: Box<dyn Chooser> = match policy {
            Policy::Headroom => own(None),
            Policy::HeadroomGpusOnly => {
                Box::new(Own::new(trace, Default::default()).for_gpus_only())
            }
            Policy::Binpack => own(Some(Packing::Binpack)),
            Policy::Spread => own(Some(Packing::Spread)),
            Policy::Fgd => Box::new(Baseline::fgd(trace)),
            Policy::BestFit => Box::new(Baseline::best_fit(trace)),
        };
        let outcome = Outcome { seatings: Vec::new(), curve: Vec::new(), elapsed: Duration::ZERO };
        let free = trace.nodes.iter().map(Free::of).collect();
        Self { chooser, free, capacity: trace.capacity() as f64, allocated: 0, outcome }
    }

    /// Returns its number, if it was placed.
    fn arrive(&mut self, pod: &Pod, progress: f64) -> Option<usize> {
        let (arrival, began) = (self.outcome.seatings.len(), Instant::now());
        let seating = self.chooser.choose(arrival, pod, &self.free);
        self.outcome.elapsed += began.elapsed();
        if let Some(Seating { node, cards }) = &seating {
            self.free[*node].take(pod, cards);
            self.allocated += pod.demand();
        }
        self.outcome.curve.push((progress, 100.0 * self.allocated as f64 / self.capacity));
        self.outcome.seatings.push(seating);
        self.outcome.seatings[arrival].as_ref().map(|_| arrival)
    }

    fn depart(&mut self, arrival: usize, pod: &Pod) {
        if let Some(Seating { node, cards }) = &self.outcome.seatings[arrival] {
            self.free[*node].give_back(pod, cards);
            self.allocated -= pod.demand();
            self.chooser.depart(arrival);
        }
    }
}

/// The pods arrive in their order, and none leaves or is tried again. The curve is over the demand
/// so far, in percent of the GPUs. `report` is told which part is done.
pub fn arrivals(trace: &Trace, policy: Policy, mut report: impl FnMut(f64)) -> Outcome {
    let (mut cluster, mut arrived) = (Cluster::new(trace, policy), 0);
    for (at, pod) in trace.pods.iter().enumerate() {
        arrived += pod.demand();
        cluster.arrive(pod, 100.0 * arrived as f64 / cluster.capacity);
        report(at as f64 / trace.pods.len() as f64);
    }
    cluster.outcome
}

#[derive(Clone, Copy)]
pub struct Churn {
    /// What would be allocated if no pod were refused, in percent of the GPUs.
    pub load: u32,
    pub seed: u64,
}

impl Churn {
    /// `None` if no pod asks for a GPU.
    pub fn arrivals(self, trace: &Trace) -> Option<f64> {
        let demand: u64 = trace.pods.iter().map(Pod::demand).sum();
        let offered = trace.capacity() as f64 * f64::from(self.load) / 100.0;
        (demand > 0)
            .then(|| (WARM_UP + MEASURED) * offered * trace.pods.len() as f64 / demand as f64)
    }
}

/// Pods are drawn at random, live for exponential times, and are dropped if refused. The curve is
/// over time, in mean lifetimes.
pub fn churn(trace: &Trace, policy: Policy, churn: Churn, mut report: impl FnMut(f64)) -> Outcome {
    let (mut cluster, mut random) =
        (Cluster::new(trace, policy), fastrand::Rng::with_seed(churn.seed));
    let (end, mut now) = (WARM_UP + MEASURED, 0.0);
    let Some(interval) = churn.arrivals(trace).map(|count| end / count) else {
        return cluster.outcome;
    };
    // Positive floats sort as their bits do.
    let mut departures = BTreeMap::<(u64, usize), &Pod>::new();
    while let Some(pod) = random.choice(&trace.pods).filter(|_| now < end) {
        let mut exponential = || -(1.0 - random.f64()).ln();
        now += interval * exponential();
        let leaves_at = now + exponential();
        while let Some(due) = departures.first_entry().filter(|it| it.key().0 <= now.to_bits()) {
            cluster.depart(due.key().1, due.remove());
        }
        departures
            .extend(cluster.arrive(pod, now).map(|arrival| ((leaves_at.to_bits(), arrival), pod)));
        report(now / end);
    }
    cluster.outcome
}

/// One row for each pod of [`arrivals`]: `pod,node,gpus`.
pub fn write_placements(trace: &Trace, outcome: &Outcome, file: impl io::Write) -> io::Result<()> {
    // A spreadsheet would run a field that starts so.
    let inert = |name: &str| {
        if name.starts_with(['=', '+', '-', '@']) { format!("'{name}") } else { name.to_owned() }
    };
    let mut writer = csv::Writer::from_writer(file);
    writer.write_record(["pod", "node", "gpus"])?;
    for (pod, seating) in trace.pods.iter().zip(&outcome.seatings) {
        let node = seating.as_ref().map_or("", |it| &trace.nodes[it.node].name);
        let cards: Vec<_> = seating.iter().flat_map(|it| &it.cards).map(usize::to_string).collect();
        writer.write_record([inert(&pod.name), inert(node), cards.join("|")])?;
    }
    writer.flush()
}
