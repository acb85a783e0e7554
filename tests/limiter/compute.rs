//! The compute share in real processes, against a card that is time-sliced. Its arithmetic has
//! tests of its own in simulated time, and these show that the library feeds it what happens.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use crate::workers::*;

const COLLECTIVE: u64 = u64::MAX;
const MS: u64 = 1_000_000;

/// A pause of the machine can spoil one measurement, so after a miss the median of three decides.
#[track_caller]
fn assert_near(expected: &[f64], points: f64, mut measure: impl FnMut() -> Vec<f64>) {
    let is_near =
        |got: &[f64]| got.iter().zip(expected).all(|(got, it)| (got - it).abs() <= points);
    let first = measure();
    if !is_near(&first) {
        let all = [first, measure(), measure()];
        let median = |at: usize| {
            let mut own = all.each_ref().map(|it| it[at]);
            own.sort_by(f64::total_cmp);
            own[1]
        };
        assert!(
            is_near(&Vec::from_iter((0..expected.len()).map(median))),
            "{all:.1?} for {expected:?}"
        );
    }
}

/// Once the credit of an idle start is spent.
#[track_caller]
pub fn assert_percents(workers: &mut [Worker], expected: &[f64]) {
    percents(workers, Duration::from_millis(700));
    assert_near(expected, 3.0, || percents(workers, Duration::from_secs(3)));
}

fn forever(worker: Worker, round: &str) -> Worker {
    worker.then(&format!("spawn loop {} {round}", u64::MAX))
}

fn trickle(tenant: &Tenant) -> Worker {
    let round =
        format!("{}; cuStreamSynchronize $stream; usleep 100000", launch(600_000, "$stream"));
    forever(tenant.start(), &round)
}

#[test]
fn a_hard_cap_holds_for_every_way_of_launching() {
    let _alone = alone();
    let kinds =
        ["short", "long", "flood", "legacy", "per-thread", "fleeting", "graph", "grid", "several"];
    for kinds in kinds.chunks(3) {
        let hosts: Vec<_> = kinds.iter().map(|_| Host::new()).collect();
        let tenants: Vec<_> = hosts.iter().map(|host| host.sharing(25, 25)).collect();
        let mut workers: Vec<_> =
            tenants.iter().zip(kinds).map(|(it, kind)| load(it.start(), kind)).collect();
        assert_percents(&mut workers, &[25.0; 3]);
    }
}

#[test]
fn two_tenants_get_their_shares_and_two_processes_share_one() {
    let (_alone, host) = (alone(), Host::new());
    let tenants = [host.sharing(30, 30), host.sharing(60, 60)];
    assert_percents(&mut tenants.each_ref().map(|it| load(it.start(), "flood")), &[30.0, 60.0]);
    assert_percents(&mut [(); 2].map(|()| load(tenants[0].start(), "long")), &[15.0, 15.0]);
}

#[test]
fn a_share_bursts_beside_a_quiet_neighbour_and_is_met_beside_a_busy_one() {
    let (_alone, host) = (alone(), Host::new());
    let (reserved, quiet, unreserved) =
        (host.sharing(75, 100), host.sharing(20, 100), host.capped(1000));
    let mut workers = vec![load(reserved.start(), "flood"), trickle(&quiet)];
    assert_percents(&mut workers, &[99.0, 0.6]);
    workers[1] = load(unreserved.start(), "flood");
    assert_percents(&mut workers, &[75.0, 25.0]);
    workers.swap_remove(0);
    assert_percents(&mut workers, &[100.0]);
}

#[test]
fn spare_time_goes_to_the_higher_priority() {
    let (_alone, host) = (alone(), Host::new());
    let tenants =
        [host.tenant(&["memoryMiB=1000 computeThousandths=100 priority=0"]), host.sharing(30, 100)];
    assert_percents(&mut tenants.each_ref().map(|it| load(it.start(), "flood")), &[70.0, 30.0]);
}

#[test]
fn a_neighbour_that_states_no_terms_is_left_all_that_is_not_reserved() {
    let (_alone, host) = (alone(), Host::new());
    let tenant = host.sharing(30, 100);
    let mut workers = [load(tenant.start(), "flood"), load(host.native().start(), "flood")];
    // The library of version 1 writes only a seat: its process, its container, and the time with a busy bit.
    let mut file = File::options();
    let file =
        file.write(true).create(true).open(host.root().join("cards").join(&host.ids[0])).unwrap();
    let beat = || {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        let now = u64::try_from(Duration::try_from(now).unwrap().as_nanos()).unwrap();
        file.write_all_at([9, 9, now | 1].map(u64::to_ne_bytes).as_flattened(), 16).unwrap();
    };
    std::thread::scope(|scope| {
        let test = scope.spawn(|| assert_percents(&mut workers, &[30.0, 70.0]));
        until("the test to end", || (beat(), test.is_finished()).1);
    });
}

#[test]
fn a_compute_share_follows_its_card() {
    let (_alone, host) = (alone(), Host::new());
    let line =
        |share| format!("memoryMiB=1000 computeThousandths={share} ceilingThousandths={share}");
    let tenant = host.tenant(&[&line(700), &line(200)]);
    let swapped = Worker::new(tenant.command(Worker::PROGRAM).env("CUDA_VISIBLE_DEVICES", "1,0"));
    assert_percents(&mut [load(swapped.then(START), "long")], &[20.0]);
}

#[test]
fn ranks_that_wait_for_each_other_get_their_share() {
    let (_alone, host) = (alone(), Host::new());
    let line = "memoryMiB=1000 computeThousandths=250 ceilingThousandths=250";
    let tenants = [host.tenant(&[line, line]), host.tenant(&[line, line])];
    for pair in [[0, 0], [0, 1]] {
        let mut ranks = [("0", 5 * MS, pair[0]), ("1", 4 * MS, pair[1])].map(|(card, work, at)| {
            let worker =
                Worker::new(tenants[at].command(Worker::PROGRAM).env("CUDA_VISIBLE_DEVICES", card));
            (worker.then(START), work)
        });
        let step = |work| {
            format!(
                "{}; {}; cuStreamSynchronize $stream",
                launch(work, "$stream"),
                launch(COLLECTIVE, "$stream")
            )
        };
        assert_near(&[25.0], 5.0, || {
            ranks
                .iter_mut()
                .for_each(|(worker, work)| worker.send(&format!("loop 250 {}", step(*work))));
            let answers = ranks.each_mut().map(|(worker, _)| worker.receive());
            vec![100.0 * (answers[0].rounds * 5 * MS) as f64 / answers[0].nanoseconds as f64]
        });
    }
}

#[test]
fn a_stream_that_only_waits_or_copies_is_not_charged_and_does_not_lower_its_neighbours_bill() {
    let (_alone, host) = (alone(), Host::new());
    let tenants = [host.sharing(25, 25), host.sharing(10, 10), host.sharing(10, 10)];
    let kernel = launch(MS, "$stream");
    let waiter = tenants[1]
        .start()
        .then(&format!("{kernel}; cuStreamWaitValue64_v2 $stream &never 1 0; {kernel}"));
    // Each copy takes 20 ms, so its kernels stay within its share.
    let copies = format!(
        "cuMemcpyHtoDAsync_v2 0 0 500000000 $stream; {kernel}; cuStreamSynchronize $stream"
    );
    let mut workers =
        [load(tenants[0].start(), "long"), waiter, forever(tenants[2].start(), &copies)];
    assert_percents(&mut workers, &[25.0, 0.0, 4.7]);
}

#[test]
fn a_capture_on_one_thread_frees_no_other() {
    let (_alone, host) = (alone(), Host::new());
    let tenant = host.sharing(25, 25);
    let capture = "cuStreamBeginCapture_v2 $other 2; usleep 20000; cuStreamEndCapture $other &graph; usleep 20000";
    let round =
        format!("{}; cuEventRecord $done $stream; cuEventSynchronize $done", launch(MS, "$stream"));
    let worker = tenant.start().then("cuStreamCreate &other 1; cuEventCreate &done 0");
    assert_percents(&mut [forever(forever(worker, capture), &round)], &[25.0]);
}

#[test]
fn long_kernels_are_paid_for_before_the_next_starts() {
    let hosts = [Host::new(), Host::new()];
    let kernel = launch(1000 * MS, "$stream");
    let rounds = [kernel.clone(), format!("{kernel}; cuStreamSynchronize $stream")];
    let tenants = hosts.each_ref().map(|host| host.sharing(10, 10));
    let mut workers = [0, 1].map(|at| forever(tenants[at].start(), &rounds[at]));
    // They start at 0 and at 10 seconds, and the third not before 20.
    let got = percents(&mut workers, Duration::from_secs(19));
    assert!(got.iter().all(|it| (it - 10.0).abs() <= 3.0), "{got:.1?}");
}

#[test]
fn launches_go_ahead_of_a_late_peer() {
    let host = Host::new();
    let tenant = host.sharing(50, 50);
    let (meet, small) = (launch(COLLECTIVE, "$stream"), launch(1000, "$stream"));
    let mut early = tenant.start();
    // The peer comes only after this has returned.
    let queued = early.must(&format!("{meet}; 20* {small}"));
    assert!(queued.nanoseconds < 2000 * MS, "a launch waited until its patience ran out");
    let _late = host.native().start().then(&meet);
    early.must("cuStreamSynchronize $stream");
}

#[test]
fn captures_streams_and_contexts_come_and_go_under_a_throttle() {
    let (_alone, host) = (alone(), Host::new());
    let tenant = host.sharing(50, 50);
    let mut worker = tenant.start().then("cuStreamCreate &side 1; cuEventCreate &fork 0");
    let [own, side, legacy] = ["$stream", "$side", "0"].map(|stream| launch(MS, stream));
    let joined =
        format!("cuEventRecord $fork $stream; cuStreamWaitEvent $side $fork 0; 300* {side}");
    let captured = format!(
        "cuStreamBeginCapture_v2 $stream 0; 300* {own}; {joined}; usleep 2000; cuStreamEndCapture $stream &graph"
    );
    worker.must(&format!("loop 50 {own}; {side}; {legacy}; {captured}"));
    let again = captured.replace("Capture_v2", "RecaptureToGraph");
    worker.must(&format!("loop 20 {own}; {legacy}; {again}"));
    worker.must(&format!(
        "loop 100 cuStreamCreate &s 0; 3* {}; cuStreamDestroy_v2 $s; usleep 500",
        launch(MS, "$s")
    ));
    worker.must(&format!(
        "loop 20 {START}; {own}; {legacy}; cuDevicePrimaryCtxReset_v2 0; usleep 2000"
    ));
    assert_percents(&mut [load(worker.then(START), "long")], &[50.0]);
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
