//! The two protocols: pods that arrive in order and stay, and pods that come and go.

use std::collections::BTreeMap;
use std::io;

use crate::cluster::{Cluster, Outcome};
use crate::policy::Contender;
use crate::trace::{Pod, Trace};

/// In mean lifetimes of a pod.
const WARM_UP: f64 = 4.0;
const MEASURED: f64 = 3.0;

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

    /// For [`churn`]: the percent of the GPUs asked for by pods of several that were refused, and the
    /// moves for each hundred arrivals, after the warm-up.
    pub fn steady_refusals_and_moves(&self) -> (Option<f64>, Option<f64>) {
        let (mut asked, mut refused, mut arrivals, mut moves) = (0.0, 0.0, 0.0, 0.0);
        let all = self.curve.iter().zip(&self.arrivals).zip(&self.seatings);
        for ((_, (cards, moved)), seating) in all.filter(|(((time, _), _), _)| *time >= WARM_UP) {
            let cards = if *cards > 1 { f64::from(*cards) } else { 0.0 };
            (asked, arrivals, moves) = (asked + cards, arrivals + 1.0, moves + *moved as f64);
            refused += if seating.is_none() { cards } else { 0.0 };
        }
        let percent = |part: f64, all: f64| (all > 0.0).then(|| 100.0 * part / all);
        (percent(refused, asked), percent(moves, arrivals))
    }

    /// For [`churn`]: after the warm-up.
    pub fn steady_allocation(&self) -> Option<f64> {
        self.mean(|time| time >= WARM_UP)
    }
}

/// The pods arrive in their order, and none leaves or is tried again. The curve is over the demand
/// so far, in percent of the GPUs. `report` is told which part is done.
pub fn arrivals(trace: &Trace, contender: Contender, mut report: impl FnMut(f64)) -> Outcome {
    let (mut cluster, mut arrived) = (Cluster::new(trace, contender), 0);
    let capacity = trace.capacity() as f64;
    for (at, pod) in trace.pods.iter().enumerate() {
        arrived += trace.demand(pod);
        cluster.arrive(pod, 100.0 * arrived as f64 / capacity);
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
        let demand: u64 = trace.pods.iter().map(|pod| trace.demand(pod)).sum();
        let offered = trace.capacity() as f64 * f64::from(self.load) / 100.0;
        (demand > 0)
            .then(|| (WARM_UP + MEASURED) * offered * trace.pods.len() as f64 / demand as f64)
    }
}

/// Pods are drawn at random, live for exponential times, and are dropped if refused. The curve is
/// over time, in mean lifetimes.
pub fn churn(
    trace: &Trace,
    contender: Contender,
    churn: Churn,
    mut report: impl FnMut(f64),
) -> Outcome {
    let (mut cluster, mut random) =
        (Cluster::new(trace, contender), fastrand::Rng::with_seed(churn.seed));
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

/// A spreadsheet would run a field that starts so.
pub fn inert(text: &str) -> String {
    if text.starts_with(['=', '+', '-', '@', '\t', '\r']) {
        format!("'{text}")
    } else {
        text.to_owned()
    }
}

/// One row for each pod of [`arrivals`]: `pod,node,gpus`.
pub fn write_placements(trace: &Trace, outcome: &Outcome, file: impl io::Write) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(file);
    writer.write_record(["pod", "node", "gpus"])?;
    for (pod, seating) in trace.pods.iter().zip(&outcome.seatings) {
        let node = seating.as_ref().map_or("", |it| &trace.nodes[it.node].name);
        let cards: Vec<_> = seating.iter().flat_map(|it| &it.cards).map(usize::to_string).collect();
        writer.write_record([inert(&pod.name), inert(node), cards.join("|")])?;
    }
    writer.flush()
}
