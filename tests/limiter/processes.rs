//! A container's processes share one cap, and none can hold the others up by dying.

use std::fs;

use crate::workers::*;

#[test]
fn three_hundred_processes_at_once_share_one_cap() {
    let (host, cap) = (Host::new(), 300 * CONTEXT_MIB + 1000);
    let tenant = host.capped(cap);
    let mut all: Vec<_> = (0..300).map(|_| tenant.spawn().then("cuInit 0")).collect();
    let mut together = |line: &str| {
        all.iter_mut().for_each(|worker| worker.send(line));
        all.iter_mut().map(Worker::receive).collect::<Vec<_>>()
    };
    // Those that cannot tell themselves from a twin keep an estimate, which is on the high side.
    let started = together(START).iter().filter(|it| it.code == 0).count() as u64;
    assert!(started >= cap / (2 * 216), "{started}");
    together(&format!("loop 100000 cuMemAlloc_v2 &p {}", 50 * MIB));
    assert!((cap * 2 / 3..=cap).contains(&host.used_mib(0)), "{}", host.used_mib(0));

    drop(all);
    assert_eq!(tenant.start().free_and_total(), [cap - CONTEXT_MIB; 2]);
}

#[test]
fn a_process_that_joins_a_full_cap_gets_no_context() {
    let host = Host::new();
    let tenant = host.capped(1000);
    // The first leaves room for the least that a context can take, and not for all of it.
    let _first = tenant.start().then(&format!("cuMemAlloc_v2 &p {}", 450 * MIB));
    let mut late = tenant.spawn();
    assert_eq!((late.ask(START).code, host.used_mib(0)), (OUT_OF_MEMORY, 750));
}

#[test]
fn a_process_that_is_killed_in_mid_allocation_leaves_nothing_behind() {
    let host = Host::new();
    let tenant = host.capped(2000);
    let mut survivor = tenant.start();
    let churn = format!("spawn loop {} cuMemAlloc_v2 &p {}; cuMemFree_v2 $p", u64::MAX, 500 * MIB);
    for _ in 0..50 {
        let mut victim =
            tenant.start().then(&format!("cuMemAlloc_v2 &kept {}", 800 * MIB)).then(&churn);
        // Until its thread is at work.
        while victim.free_and_total()[0] > 100 {}
        drop(victim);
        survivor.must(&format!("cuMemAlloc_v2 &p {}; cuMemFree_v2 $p", 1700 * MIB));
    }
    assert_eq!(survivor.fill_up(), 1700);
}

#[test]
fn a_child_of_fork_has_its_own_account() {
    let host = Host::new();
    let tenant = host.capped(2000);
    let used = || tenant.spawn().nvml(0)[2];

    // As a server does that asks NVML and then forks its workers.
    let mut server = tenant.spawn();
    server.nvml(0);
    assert_eq!(
        (server.must("fork").code, server.must(START).code, server.fill_up(), used()),
        (0, 0, 1700, 2000)
    );
    server.must("exit");
    assert_eq!(used(), 0, "the child's memory is back, while its parent lives");

    // As a data loader does.
    server.must(&format!("{START}; cuMemAlloc_v2 &p {}", 1000 * MIB));
    server.must("fork");
    server.must("exit");
    assert_eq!((used(), server.fill_up()), (1300, 700));
}

#[test]
fn the_cap_outlasts_a_cleared_environment_and_heeds_no_opt_out() {
    let host = Host::new();
    let tenant = host.capped(1000);
    let opt_outs = [
        ("CUDA_DISABLE_CONTROL", "true"),
        ("CUDA_DEVICE_MEMORY_LIMIT", "0"),
        ("GPU_CORE_UTILIZATION_POLICY", "disable"),
    ];
    let worker = Worker::new(tenant.command(Worker::PROGRAM).envs(opt_outs));
    assert_eq!(worker.then("clearenv").then(START).fill_up(), 700);
}

#[test]
fn a_broken_file_stops_no_program_and_is_spoken_of() {
    let host = Host::new();
    let outcome = |file: &str, content: Option<&[u8]>| {
        let tenant = host.capped(1000);
        let path = tenant.directory.as_ref().unwrap().path().join(file);
        _ = fs::remove_file(&path);
        content.map_or_else(|| fs::create_dir(&path), |content| fs::write(&path, content)).unwrap();
        let output = tenant
            .command(Worker::PROGRAM)
            .args([START, "cuMemGetInfo_v2 &free &total"])
            .output()
            .unwrap();
        let total: u64 = String::from_utf8(output.stdout)
            .unwrap()
            .split_whitespace()
            .last()
            .unwrap()
            .parse()
            .unwrap();
        (total / MIB, String::from_utf8(output.stderr).unwrap())
    };
    for content in [None, Some(&b"of a later version"[..])] {
        let (total, said) = outcome("usage", content);
        assert!(total == 700 && said.contains("capped on its own"), "{said}");
        assert_eq!(outcome("cards", content), (700, String::new()));
    }
}
