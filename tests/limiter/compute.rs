//! The compute share, against a card that is time-sliced. How exact it is shows in the benchmark,
//! and in the limiter's own tests with a virtual clock. These only wait for it to take hold.

use std::time::Duration;

use crate::workers::*;

/// A busy machine spoils some windows, and a share that does not hold spoils all.
#[track_caller]
fn await_percents(workers: &mut [Worker], expected: &[f64]) {
    let mut windows = Vec::new();
    for _ in 0..60 {
        let got = percents(workers, Duration::from_millis(1500));
        if got.iter().zip(expected).all(|(got, it)| (got - it).abs() < 6.0) {
            return;
        }
        windows.push(got);
    }
    panic!("never near {expected:?}: {windows:.0?}");
}

#[test]
fn a_hard_cap_holds_for_every_way_of_launching() {
    for kind in ["short", "long", "flood", "legacy", "per-thread", "fleeting", "graph"] {
        let host = Host::new();
        await_percents(&mut [load(host.sharing(25, 25).start(), kind)], &[25.0]);
    }
}

#[test]
fn two_tenants_get_their_shares_and_two_processes_share_one() {
    let host = Host::new();
    let tenants = [host.sharing(30, 30), host.sharing(70, 70)];
    await_percents(&mut tenants.each_ref().map(|it| load(it.start(), "graph")), &[30.0, 70.0]);
    await_percents(&mut [(); 2].map(|()| load(tenants[0].start(), "long")), &[15.0, 15.0]);
}

#[test]
fn a_share_bursts_while_the_card_is_otherwise_idle() {
    let host = Host::new();
    let (reserved, unreserved) = (host.sharing(20, 100), host.capped(1000));
    let mut workers = vec![load(reserved.start(), "long")];
    await_percents(&mut workers, &[100.0]);
    workers.push(load(unreserved.start(), "long"));
    await_percents(&mut workers, &[20.0, 80.0]);
    workers.pop();
    await_percents(&mut workers, &[100.0]);
}

#[test]
fn a_compute_share_follows_its_card() {
    let host = Host::new();
    let line =
        |share| format!("memoryMiB=1000 computeThousandths={share} ceilingThousandths={share}");
    let tenant = host.tenant(&[&line(700), &line(200)]);
    let swapped = Worker::new(tenant.command(Worker::PROGRAM).env("CUDA_VISIBLE_DEVICES", "1,0"));
    await_percents(&mut [load(swapped.then(START), "long")], &[20.0]);
}

#[test]
fn throttled_processes_that_wait_for_each_other_get_through() {
    let round = format!(
        "loop 200 {}; {}; cuStreamSynchronize $stream",
        launch(500_000, "$stream"),
        launch(u64::MAX, "$stream")
    );
    let pairs = [[0, 0], [0, 1]].map(|pair| (Host::new(), pair));
    std::thread::scope(|scope| {
        for (host, pair) in &pairs {
            scope.spawn(|| {
                let tenants = [host.sharing(20, 20), host.sharing(30, 30)];
                let mut workers = pair.map(|at| tenants[at].start());
                workers.iter_mut().for_each(|worker| worker.send(&round));
                assert_eq!(workers.each_mut().map(|worker| worker.receive().rounds), [200; 2]);
            });
        }
    });
}

#[test]
fn captures_streams_and_contexts_come_and_go_under_a_throttle() {
    let host = Host::new();
    let tenant = host.sharing(50, 50);
    let mut worker = tenant.start();
    let (own, legacy) = (launch(1_000_000, "$stream"), launch(1_000_000, "0"));
    let captured = format!(
        "cuStreamBeginCapture_v2 $stream 0; 300* {own}; usleep 2000; cuStreamEndCapture $stream &graph"
    );
    worker.must(&format!("loop 50 {own}; {legacy}; {captured}"));
    let again = captured.replace("Capture_v2", "RecaptureToGraph");
    worker.must(&format!("loop 20 {own}; {legacy}; {again}"));
    worker.must(&format!(
        "loop 100 cuStreamCreate &s 0; 3* {}; cuStreamDestroy_v2 $s; usleep 500",
        launch(1_000_000, "$s")
    ));
    worker.must(&format!(
        "loop 20 {START}; {own}; {legacy}; cuDevicePrimaryCtxReset_v2 0; usleep 2000"
    ));
    await_percents(&mut [load(worker.then(START), "long")], &[50.0]);
}

#[test]
fn a_memory_cap_alone_starts_no_thread() {
    let host = Host::new();
    let threads = |tenant: Tenant| {
        let mut worker = tenant.start().then(&launch(1000, "$stream"));
        std::fs::read_dir(format!("/proc/{}/task", worker.ask("getpid").code)).unwrap().count()
    };
    assert_eq!([threads(host.capped(1000)), threads(host.sharing(50, 50))], [1, 2]);
}
