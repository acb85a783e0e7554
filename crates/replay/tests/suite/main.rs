//! The default policy beside the simple ones, on workloads that are not openb.
//!
//! Its constants were chosen on the workloads 0 to 119 and 240 to 599, so these are others.
#![cfg(test)]

mod measure;
mod waves;
mod workload;

use std::io::{Write, stderr};

use aliquot_replay::Policy;
use measure::measure;
use workload::Workload;

/// How far the default is behind, in points of GPU allocated, and in nodes.
struct Lags {
    online: f64,
    /// FGD is told the pods of every phase in advance.
    fgd: f64,
    /// From nine tenths of binpack's.
    free_nodes: f64,
}

fn lags(workload: &Workload) -> Lags {
    let policies = [Policy::Headroom, Policy::Binpack, Policy::BestFit, Policy::Fgd];
    let [own, binpack, best_fit, fgd] = policies.map(|it| measure(workload, it));
    let lags = Lags {
        online: binpack.allocated.max(best_fit.allocated) - own.allocated,
        fgd: fgd.allocated - own.allocated,
        free_nodes: if workload.load < 100 {
            0.9 * binpack.free_nodes - own.free_nodes
        } else {
            0.0
        },
    };
    if lags.online.max(lags.fgd) > 1.0 || lags.free_nodes > 0.0 {
        println!(
            "{workload}\n  {own:.1?}, binpack {binpack:.1?}, best fit {:.1}, FGD {:.1}",
            best_fit.allocated, fgd.allocated
        );
    }
    lags
}

/// How many workloads are more than a point behind binpack or best fit, more than a point behind
/// FGD alone, and short of free nodes. Then the most points behind binpack or best fit.
fn shortfalls(most_nodes: usize) -> ([usize; 3], f64) {
    let workloads = (120..240).map(Workload::new).filter(|it| it.nodes() <= most_nodes);
    let all: Vec<_> = workloads.map(|it| lags(&it)).collect();
    let count = |is_short: fn(&&Lags) -> bool| all.iter().filter(is_short).count();
    let counts = [
        count(|it| it.online > 1.0),
        count(|it| it.online <= 1.0 && it.fgd > 1.0),
        count(|it| it.free_nodes > 0.0),
    ];
    let worst = all.iter().map(|it| it.online).fold(0.0, f64::max);
    writeln!(
        stderr(),
        "==> Of {} workloads {counts:?} fall short, by at most {worst:.1} points",
        all.len()
    )
    .unwrap();
    (counts, worst)
}

/// The aim is no shortfall at all. These bounds are today's figures, so that none grows.
#[track_caller]
fn assert_within((counts, worst): ([usize; 3], f64), most: [usize; 3], most_points: f64) {
    assert!(counts.iter().zip(most).all(|(count, most)| *count <= most) && worst <= most_points);
}

#[test]
fn on_small_fleets_it_falls_no_further_behind_the_simple_policies() {
    assert_within(shortfalls(25), [2, 5, 3], 1.4);
}

#[test]
#[ignore = "it takes minutes"]
fn on_the_whole_suite_it_falls_no_further_behind_the_simple_policies() {
    assert_within(shortfalls(usize::MAX), [4, 10, 7], 2.8);
}
