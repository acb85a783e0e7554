//! Runs one workload under one policy, as a default install would have it.

use std::collections::BTreeSet;

use aliquot_replay::{Cluster, Contender, Policy};
use fastrand::Rng;

use crate::workload::{LIFETIMES, Workload};

/// At the end, or with departures the mean after the first lifetime.
#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    /// In percent of the GPUs.
    pub allocated: f64,
    pub free_nodes: f64,
}

/// One pod is several points of a small fleet, so the figures are means over many orders of arrival.
pub fn measure(workload: &Workload, policy: Policy) -> Figures {
    let orders = (200 / workload.nodes()).clamp(1, 40) as u64;
    mean((0..orders).map(|order| run(workload, policy, &mut Rng::with_seed(order))).collect())
}

fn mean(all: Vec<Figures>) -> Figures {
    let of = |figure: fn(&Figures) -> f64| all.iter().map(figure).sum::<f64>() / all.len() as f64;
    Figures { allocated: of(|it| it.allocated), free_nodes: of(|it| it.free_nodes) }
}

fn run(workload: &Workload, policy: Policy, random: &mut Rng) -> Figures {
    let trace = workload.trace(random);
    let mut cluster = Cluster::new(&trace, Contender { policy, gpus_only: true, defrags: false });
    // Time is counted in the demand that has arrived.
    let end: u64 = trace.pods.iter().map(|pod| trace.demand(pod)).sum();
    let lifetime = end as f64 / f64::from(LIFETIMES);
    let (mut now, mut departures, mut samples) = (0, BTreeSet::<(u64, usize)>::new(), Vec::new());
    for (at, pod) in trace.pods.iter().enumerate() {
        if workload.has_restart && at == trace.pods.len() / 2 {
            cluster.restart();
        }
        now += trace.demand(pod);
        while let Some(&(due, leaver)) =
            departures.first().filter(|it| it.0 <= (now as f64).to_bits())
        {
            cluster.depart(leaver, &trace.pods[leaver]);
            departures.remove(&(due, leaver));
        }
        // Positive floats sort as their bits do.
        let leaves_at = (now as f64 - lifetime * (1.0 - random.f64()).ln()).to_bits();
        if cluster.arrive(pod, 0.0).is_some() && workload.has_departures {
            departures.insert((leaves_at, at));
        }
        let is_steady = workload.has_departures && now as f64 > lifetime;
        if is_steady && at % (1 + trace.pods.len() / 200) == 0 || at + 1 == trace.pods.len() {
            let (allocated, free_nodes) =
                (cluster.outcome.curve[at].1, cluster.free_nodes() as f64);
            samples.push(Figures { allocated, free_nodes });
        }
    }
    mean(samples)
}
