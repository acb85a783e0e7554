//! Small GPU pods and pods with no GPU, and then a wave of whole-node pods that nothing foretold.

use aliquot_replay::trace::{Node, Pod, Trace, WHOLE};
use aliquot_replay::{Contender, Policy, arrivals};
use fastrand::Rng;

const CARD: u32 = 81920;

/// A pod of `percent` of each of its cards.
fn pod(millicores: u64, cards: u32, percent: u32) -> Pod {
    let (card_memory, compute) =
        if percent == 100 { (None, WHOLE) } else { (Some(CARD * percent / 100), 0) };
    let (name, models) = Default::default();
    Pod { name, millicores, memory_mib: 2048, cards, card_memory, compute, models }
}

/// The small pods fill 20 to 55 % of the cards, and those with no GPU 3 to 25 % of the CPU. The wave brings the load to 95 %.
fn trace(random: &mut Rng) -> Trace {
    let (size, cores) = (random.choice([10, 25, 60, 150]).unwrap(), 32 * random.u64(2..=4));
    let node = |at| {
        let (name, model, millicores) = (format!("node-{at:03}"), "H100".into(), cores * 1000);
        Node { name, millicores, memory_mib: 1 << 20, cards: 8, card_memory: Some(CARD), model }
    };
    let (mut pods, filled, appetite) = (Vec::new(), random.u64(20..=55), random.u64(30..=100));
    let shape = |_| {
        let percent = random.choice([10, 20, 25, 30, 40, 50, 100]).unwrap();
        let fair = cores * 10 * u64::from(percent) / 8;
        (pod(fair * appetite * random.u64(50..=150) / 10_000, 1, percent), u64::from(percent))
    };
    let shares: Vec<_> = (0..6).map(shape).collect();
    let plain = [(); 2].map(|()| 500 << random.u32(..5)).map(|cpu| (pod(cpu, 0, 0), cpu));
    let cpu_without_gpus = size * cores * 10 * random.u64(3..=25);
    for (shapes, mut due) in [(&shares[..], size * 8 * filled), (&plain, cpu_without_gpus)] {
        while let Some((pod, amount)) = random.choice(shapes).filter(|_| due > 0) {
            pods.push(pod.clone());
            due = due.saturating_sub(*amount);
        }
    }
    random.shuffle(&mut pods);
    let trainer = pod(cores * 10 * random.u64(50..=85), 8, 100);
    pods.extend((0..size * (95 - filled) / 100).map(|_| trainer.clone()));
    Trace::new((0..size).map(node).collect(), pods)
}

/// Over 120 workloads, the points that the default is behind binpack: how often by more than 1, on average, and at most.
fn lags(gpus_only: bool) -> (usize, f64, f64) {
    let lag = |seed| {
        let trace = trace(&mut Rng::with_seed(seed));
        let [own, binpack] = [Policy::Headroom, Policy::Binpack].map(|policy| {
            let outcome = arrivals(&trace, Contender { policy, gpus_only, defrags: false }, |_| {});
            outcome.curve.last().unwrap().1
        });
        binpack - own
    };
    let all: Vec<_> = (0..120).map(lag).collect();
    let behind = all.iter().filter(|it| **it > 1.0).count();
    (behind, all.iter().sum::<f64>() / 120.0, all.into_iter().fold(0.0, f64::max))
}

/// The aim is no lag at all. These bounds are today's figures, so that none grows.
#[test]
fn pods_with_no_gpu_do_not_make_it_give_up_whole_nodes() {
    for (gpus_only, most) in [(true, (4, 0.15, 20.1)), (false, (17, 0.07, 6.7))] {
        let lags = lags(gpus_only);
        assert!(lags.0 <= most.0 && lags.1 <= most.1 && lags.2 <= most.2, "{gpus_only}: {lags:?}");
    }
}
