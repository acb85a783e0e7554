//! `cargo bench --workspace --bench limiter`: what the limiter adds and how exact its shares are,
//! against the stand-in driver. Give it an idle machine.
#![expect(clippy::unwrap_used, reason = "it shares the tests' helpers")]

#[expect(dead_code, reason = "the rest is for the tests")]
mod workers;

use std::time::{Duration, Instant};

use workers::*;

const ROUNDS: usize = 21;

/// Each side's median, from turns that alternate.
fn medians<const N: usize>(mut measure: impl FnMut(usize) -> f64) -> [f64; N] {
    let rounds: Vec<[f64; N]> = (0..ROUNDS).map(|_| std::array::from_fn(&mut measure)).collect();
    std::array::from_fn(|side| {
        let mut figures: Vec<_> = rounds.iter().map(|round| round[side]).collect();
        figures.sort_by(f64::total_cmp);
        figures[ROUNDS / 2]
    })
}

fn main() {
    let hosts = [(); 3].map(|()| Host::new());
    let tenants = [hosts[0].native(), hosts[1].capped(4000), hosts[2].sharing(30, 100)];
    let report = |what: &str, [native, capped, metered]: [f64; 3]| {
        println!(
            "{what}: {native:.2} native, {:+.2} with a memory cap, {:+.2} with a compute share",
            capped - native,
            metered - native
        );
    };
    let mut workers = tenants.each_ref().map(Tenant::start);
    let calls = [
        ("launch, ns", launch(0, "$stream"), 200_000),
        ("launch on the default stream, ns", launch(0, "0"), 200_000),
        ("allocate and free, ns", "cuMemAlloc_v2 &p 33554432; cuMemFree_v2 $p".to_owned(), 20_000),
    ];
    for (what, line, times) in calls {
        report(
            what,
            medians(|side| {
                workers[side].must(&format!("loop {times} {line}")).nanoseconds as f64
                    / f64::from(times)
            }),
        );
    }
    drop(workers);
    for (what, lines) in [
        ("start with no GPU, ms", &["exit"][..]),
        ("start to the first kernel, ms", &[START, &launch(1, "0"), "exit"]),
    ] {
        let start = |side: usize| {
            let began = Instant::now();
            assert!(
                tenants[side]
                    .command(Worker::PROGRAM)
                    .args(lines)
                    .output()
                    .unwrap()
                    .status
                    .success()
            );
            began.elapsed().as_secs_f64() * 1000.0
        };
        report(what, medians(start));
    }

    let shares = |loads: &[(&str, u32)]| {
        let host = Host::new();
        let tenants: Vec<_> = loads.iter().map(|(_, share)| host.sharing(*share, *share)).collect();
        let mut workers: Vec<_> =
            tenants.iter().zip(loads).map(|(it, (kind, _))| load(it.start(), kind)).collect();
        percents(&mut workers, Duration::from_secs(1));
        println!("{loads:?}: {:.1?} %", percents(&mut workers, Duration::from_secs(4)));
    };
    for kind in ["short", "long", "graph", "flood", "per-thread"] {
        [10, 25, 50, 75].into_iter().for_each(|share| shares(&[(kind, share)]));
    }
    for (one, other) in
        [("short", "short"), ("long", "long"), ("graph", "graph"), ("long", "short")]
    {
        shares(&[(one, 25), (other, 75)]);
    }
}
