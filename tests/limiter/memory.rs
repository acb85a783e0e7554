//! The cap holds on every path, as the host sees it, and never refuses what fits.

use std::fs;
use std::time::Instant;

use crate::workers::*;

const CAP: u64 = 2000;
const ROOM: u64 = CAP - CONTEXT_MIB;
const PIECE: u64 = 64 * MIB;

/// The first two words of what places memory: on card 0, and on the host.
const ON_CARD: &str = "[1,1]";
const ON_HOST: &str = "[1,3]";
/// The second part of card 0.
const IN_PART: u64 = 0x100 << 32 | 6;

/// Each path's name, what takes one piece by it, and what gives the last piece back.
fn paths() -> Vec<(&'static str, String, &'static str)> {
    let mapped = format!(
        "cuMemCreate &h {PIECE} {ON_CARD} 0; cuMemAddressReserve &p; cuMemMap $p {PIECE} 0 $h 0"
    );
    let started = "cuGraphInstantiateWithFlags &e $g 0; cuGraphLaunch $e $stream";
    let (free, free_async) =
        ("cuMemFree_v2 $p", "cuMemFreeAsync $p $stream; cuStreamSynchronize $stream");
    vec![
        ("plain", format!("cuMemAlloc_v2 &p {PIECE}"), free),
        ("an odd size", format!("cuMemAlloc_v2 &p {}", PIECE - 2 * MIB + 1), free),
        ("pitched", format!("cuMemAllocPitch_v2 &p &pitch 513 {} 4", PIECE / 1024), free),
        ("async", format!("cuMemAllocAsync &p {PIECE} $stream"), free_async),
        ("async, per thread", format!("cuMemAllocAsync_ptsz &p {PIECE} 0"), free_async),
        ("a pool", format!("cuMemAllocFromPoolAsync &p {PIECE} $pool $stream"), free_async),
        ("in part of a card", format!("cuMemCreate &h {PIECE} [1,{IN_PART}] 0"), "cuMemRelease $h"),
        (
            "a part's own pool",
            format!("cuMemAllocFromPoolAsync &p {PIECE} $part $stream"),
            free_async,
        ),
        ("mapped", mapped.clone(), "cuMemUnmap $p 1; cuMemRelease $h"),
        ("mapped and released", format!("{mapped}; cuMemRelease $h"), "cuMemUnmap $p 1"),
        ("an array", "cuArrayCreate_v2 &p [4096,4096,4294967328]".into(), "cuArrayDestroy $p"),
        (
            "a volume",
            "cuArray3DCreate_v2 &p [256,256,256,4294967328,0]".into(),
            "cuArrayDestroy $p",
        ),
        (
            "mipmapped",
            "cuMipmappedArrayCreate &p [4096,4096,0,4294967328,0] 1".into(),
            "cuMipmappedArrayDestroy $p",
        ),
        ("a module", format!("cuModuleLoadData &m [{PIECE}]"), "cuModuleUnload $m"),
        (
            "an executable graph",
            format!(
                "cuStreamBeginCapture_v2 $stream 0; 1024* {}; cuStreamEndCapture $stream &g; cuGraphInstantiateWithFlags &e $g 0",
                launch(1, "$stream")
            ),
            "",
        ),
        (
            "a graph's node",
            format!(
                "cuGraphCreate &g; cuGraphAddMemAllocNode &n $g 0 0 [1,1,0,0,0,0,0,0,0,0,0,0,0,{PIECE},0]; {started}"
            ),
            "",
        ),
        (
            "a child graph's node",
            format!(
                "cuGraphCreate &c; cuGraphAddMemAllocNode &n $c 0 0 [1,1,0,0,0,0,0,0,0,0,0,0,0,{PIECE},0]; \
                 cuGraphCreate &g; cuGraphAddChildGraphNode &n $g 0 0 $c; {started}"
            ),
            "",
        ),
        (
            "a captured graph",
            format!(
                "cuStreamBeginCapture_v2 $stream 0; cuMemAllocAsync &p {PIECE} $stream; cuStreamEndCapture $stream &g; {started}"
            ),
            "",
        ),
    ]
}

#[test]
fn every_path_fills_the_cap_and_no_more() {
    let host = Host::new();
    for (path, take, give_back) in paths() {
        let tenant = host.capped(CAP);
        let mut worker = tenant.start().then(&format!(
            "cuMemPoolCreate &pool {ON_CARD}; cuMemGetDefaultMemPool &part [{IN_PART}] 1"
        ));
        if !give_back.is_empty() {
            // A sibling gets the room, so it must have been given back without being asked for.
            worker.must(&format!("loop 100 {take}; {give_back}"));
            assert_eq!(tenant.spawn().nvml(0)[2], CONTEXT_MIB, "{path}");
        }
        assert_eq!(worker.fill(&take), ROOM * MIB / PIECE, "{path}");
        assert!((CAP - 64..=CAP).contains(&host.used_mib(0)), "{path}: {}", host.used_mib(0));
    }
}

#[test]
fn managed_memory_stacks_and_contexts_count_too() {
    let host = Host::new();
    let tenant = host.capped(CAP);
    assert_eq!(tenant.start().fill(&format!("cuMemAllocManaged &p {PIECE} 1")), ROOM * MIB / PIECE);
    for pool in ["cuMemPoolCreate &pool [2,0]", "cuMemGetMemPool &pool [0] 2"] {
        let take = format!("cuMemAllocFromPoolAsync &p {PIECE} $pool $stream");
        assert_eq!(tenant.start().then(pool).fill(&take), ROOM * MIB / PIECE, "{pool}");
    }

    let mut worker = tenant.start();
    // Each 1024 is 216 MiB on this card.
    assert_eq!(worker.ask("cuCtxSetLimit 0 9216").code, OUT_OF_MEMORY);
    assert_eq!(worker.then("cuCtxSetLimit 0 2048").fill_up(), ROOM - 216);

    let mut worker = tenant.start();
    assert_eq!(worker.fill("cuCtxCreate_v3 &c 0 0 0 0"), ROOM / CONTEXT_MIB);
    assert_eq!(host.used_mib(0), CAP / CONTEXT_MIB * CONTEXT_MIB);
}

#[test]
fn a_context_that_ends_gives_back_all_that_was_in_it() {
    let host = Host::new();
    let tenant = host.capped(CAP);
    let mut worker = tenant.start().then("cuDevicePrimaryCtxRetain &context 0");
    worker.must(&format!("cuCtxCreate_v3 &c 0 0 0 0; cuMemAlloc_v2 &p {PIECE}; cuCtxDestroy_v2 $c; cuCtxSetCurrent $context"));
    assert_eq!(worker.fill_up(), ROOM);
    let used = || tenant.spawn().nvml(0)[2];
    worker.must("cuDevicePrimaryCtxRelease_v2 0");
    assert_eq!(used(), CAP, "it was retained twice");
    worker.must("cuDevicePrimaryCtxRelease_v2 0");
    assert_eq!(used(), 0);
    assert_eq!(worker.then(START).then("cuDevicePrimaryCtxReset_v2 0").then(START).fill_up(), ROOM);
}

#[test]
fn what_the_driver_takes_with_no_hook_is_found_and_charged() {
    let host = Host::new();
    let tenant = host.capped(CAP);
    let mut worker = tenant.start().then(&format!("cuLibraryGetModule &m [{}]", 500 * MIB));
    assert_eq!((worker.fill_up(), host.used_mib(0)), (ROOM - 500, CAP));
    drop(worker);

    // Also in a program that allocates no more.
    let mut worker = tenant.start().then("cuStreamSynchronize $stream");
    worker.must(&format!("cuLibraryGetModule &m [{}]", 500 * MIB));
    let (mut sibling, began) = (tenant.spawn(), Instant::now());
    while sibling.nvml(0)[2] != CONTEXT_MIB + 500 {
        worker.must("cuStreamSynchronize $stream");
        assert!(began.elapsed().as_secs() < 60, "it was never found");
    }
}

#[test]
fn with_no_nvml_a_context_is_estimated() {
    let host = Host::new();
    fs::remove_file(host.root().join("usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1")).unwrap();
    assert_eq!(host.capped(CAP).start().fill_up(), CAP - 2 * 216);
}

#[test]
fn a_million_rounds_and_a_stray_free_leave_no_drift() {
    let host = Host::new();
    let tenant = host.capped(CAP);
    let mut worker = tenant.start();
    worker.must("loop 500000 cuMemAlloc_v2 &a 1000; cuMemAlloc_v2 &b 3000001; cuMemFree_v2 $a; cuMemFree_v2 $b");
    for stray in
        ["cuMemFree_v2 $a", "cuMemFree_v2 12345", "cuMemRelease 12345", "cuMemAlloc_v2 0 1000"]
    {
        assert_eq!(worker.ask(stray).code, 1, "{stray} gets the driver's own answer");
    }
    assert_eq!(worker.ask(&format!("cuMemAlloc_v2 &p {}", u64::MAX)).code, OUT_OF_MEMORY);
    assert_eq!(worker.fill_up(), ROOM);
}

#[test]
fn memory_that_is_only_kept_for_reuse_is_won_back_before_a_refusal() {
    let (host, large) = (Host::new(), 1600 * MIB);
    let tenant = host.capped(CAP);
    let mut worker = tenant.start();
    worker.must(&format!(
        "cuDeviceGetDefaultMemPool &pool 0; cuMemPoolSetAttribute $pool 4 [{}]",
        u64::MAX
    ));
    let round = format!("cuMemAllocAsync &p {large} $stream; cuMemFreeAsync $p $stream");
    worker.must(&format!("loop 3 {round}; cuStreamSynchronize $stream"));
    assert_eq!(worker.free_and_total(), [ROOM - 1600, ROOM]);

    // Each graph frees what it allocates, so they all run in the same memory.
    worker.must(&format!(
        "cuStreamBeginCapture_v2 $stream 0; {round}; cuStreamEndCapture $stream &g"
    ));
    worker.must("loop 5 cuGraphInstantiateWithFlags &e $g 0; 2* cuGraphLaunch $e $stream");
    assert_eq!(worker.fill_up(), ROOM);
    assert_eq!(
        (worker.ask("cuGraphLaunch $e $stream").code, host.used_mib(0)),
        (OUT_OF_MEMORY, CAP)
    );
}

#[test]
fn a_graph_cannot_run_in_memory_that_another_has_left_allocated() {
    let (host, large) = (Host::new(), 1024 * MIB);
    let tenant = host.capped(CAP);
    let mut worker = tenant.start();
    let graph = |name: &str, nodes: &str| {
        format!(
            "cuStreamBeginCapture_v2 $stream 0; {nodes}; cuStreamEndCapture $stream &g; cuGraphInstantiateWithFlags &{name} $g 0"
        )
    };
    worker.must(&graph("keeps", &format!("cuMemAllocAsync &kept {large} $stream")));
    worker.must(&graph(
        "tidy",
        &format!("cuMemAllocAsync &p {large} $stream; cuMemFreeAsync $p $stream"),
    ));
    worker.must(&graph("frees", "cuMemFreeAsync $kept $stream"));
    for free in ["cuMemFree_v2 $kept", "cuGraphLaunch $frees $stream"] {
        worker.must("cuGraphLaunch $keeps $stream");
        assert_eq!(worker.ask("cuGraphLaunch $tidy $stream").code, OUT_OF_MEMORY);
        worker.must(&format!("{free}; cuGraphLaunch $tidy $stream"));
        assert_eq!(host.used_mib(0), CONTEXT_MIB + 1024);
    }
}

#[test]
fn tracking_memory_spoils_no_capture() {
    let host = Host::new();
    let tenant = host.capped(CAP);
    let mut worker = tenant.start().then(&format!("cuMemAllocAsync &p {PIECE} $stream"));
    worker.must(&format!(
        "cuStreamBeginCapture_v2 $stream 0; cuModuleLoadData &m [{PIECE}]; cuMemCreate &h {PIECE} {ON_CARD} 0; cuMemGetInfo_v2 &free &total; cuStreamEndCapture $stream &g"
    ));
}

#[test]
fn a_pool_that_grows_past_the_cap_by_its_own_rounding_is_undone() {
    let host = Host::new();
    let tenant = host.capped(CONTEXT_MIB + 40);
    let mut worker = tenant.start();
    assert_eq!(worker.fill(&format!("cuMemAllocAsync &p {MIB} $stream")), 32);
    assert_eq!(host.used_mib(0), CONTEXT_MIB + 32);
}

#[test]
fn host_memory_and_imported_memory_cost_nothing() {
    let (host, huge) = (Host::new(), 2 * CAP * MIB);
    let tenant = host.capped(CAP);
    let mut with_no_context = tenant.spawn();
    with_no_context
        .must(&format!("cuInit 0; cuMemCreate &h {huge} {ON_HOST} 0; cuMemHostAlloc &p {huge} 0"));
    let mut exporter = tenant.start().then(&format!("cuMemAlloc_v2 &p {}", 1000 * MIB));

    let mut importer = tenant.start();
    importer.must(&format!(
        "cuMemPoolCreate &pool {ON_HOST}; cuMemAllocFromPoolAsync &p {huge} $pool $stream"
    ));
    importer.must(
        "cuIpcOpenMemHandle_v2 &p; cuMemImportFromShareableHandle &h; cuMemAddressReserve &q",
    );
    importer.must(&format!("cuMemMap $q {} 0 $h 0", 1000 * MIB));
    assert_eq!(importer.free_and_total(), [ROOM - CONTEXT_MIB - 1000, ROOM]);
    importer.must("cuIpcCloseMemHandle $p; cuMemUnmap $q 1; cuMemRelease $h");
    assert_eq!(exporter.fill_up(), ROOM - CONTEXT_MIB - 1000);
}

#[test]
fn a_cap_follows_its_card_when_cards_are_hidden_or_swapped() {
    let host = Host::new();
    let tenant = host
        .tenant(&["memoryMiB=1000 computeThousandths=0", "memoryMiB=3000 computeThousandths=0"]);
    for (visible, card, cap) in [("0,1", 0, 1000), ("1,0", 1, 3000), ("1", 1, 3000)] {
        let mut worker =
            Worker::new(tenant.command(Worker::PROGRAM).env("CUDA_VISIBLE_DEVICES", visible))
                .then(START);
        assert_eq!(worker.must("cuDeviceTotalMem_v2 &total 0").words, [cap * MIB]);
        assert_eq!((worker.fill_up(), host.used_mib(card)), (cap - CONTEXT_MIB, cap), "{visible}");
    }
    // Physical memory names its card, whichever is current.
    let mut worker = tenant.start();
    assert_eq!(
        worker.fill(&format!("cuMemCreate &h {} [1,{}] 0", 100 * MIB, 1 + (1u64 << 32))),
        30
    );
    assert_eq!(worker.free_and_total(), [1000 - CONTEXT_MIB; 2]);
}

#[test]
fn the_share_is_reported_and_never_more_than_the_card_has_free() {
    let host = Host::new();
    let tenant = host.capped(CAP);
    let mut worker = tenant.start().then(&format!("cuMemAlloc_v2 &p {}", 200 * MIB));
    assert_eq!(worker.free_and_total(), [ROOM - 200, ROOM]);
    let mut smi = tenant.spawn();
    assert_eq!([smi.nvml(0), smi.nvml(1)], [[CAP, ROOM - 200, 500], [CARD_MIB, CARD_MIB, 0]]);
    smi.nvml(0);
    assert_eq!(
        smi.must("nvmlDeviceGetMemoryInfo $card [0,0,0]").words,
        [CAP, ROOM - 200, 500].map(|it| it * MIB)
    );

    // On an overcommitted card a neighbour can take what was promised. Only the late allocation fails.
    let neighbour = host.capped(CARD_MIB);
    let mut early = neighbour.start().then(&format!("cuMemAlloc_v2 &p {}", (CARD_MIB - 900) * MIB));
    assert_eq!(
        (worker.free_and_total(), smi.nvml(0)[1], worker.fill_up()),
        ([100, ROOM], 100, 100)
    );
    early.must("cuMemFree_v2 $p");
    assert_eq!(worker.fill_up(), ROOM - 300);
}

#[test]
fn vllms_check_at_start_passes_on_a_small_share_also_with_nccl() {
    let host = Host::new();
    let nccl = host.root().join("libnccl.so.2");
    let mut link = std::process::Command::new("cc");
    assert!(
        link.args(["-shared", "-xc", "/dev/null", "-Wl,-soname,libnccl.so.2", "-o"])
            .arg(&nccl)
            .status()
            .unwrap()
            .success()
    );
    for (cap, buffers) in [(1024, 0), (2048, 0), (3072, 400), (8192, 1500)] {
        let tenant = host.capped(cap);
        let mut worker = tenant.start();
        if buffers > 0 {
            worker.must(&format!("keep nccl dlopen '{} 1", nccl.display()));
            worker.must(&format!("cuMemAlloc_v2 &p {}", buffers * MIB));
        }
        // It demands that its default of 0.92 of the total is free, and then fills that much.
        let [free, total] = worker.free_and_total();
        assert!(free * 100 >= total * 92, "{free} of {total} MiB");
        assert_eq!([total, worker.fill_up()], [cap - CONTEXT_MIB - buffers; 2]);
    }
}

#[test]
fn a_slow_nvml_is_seldom_asked_except_near_the_cap() {
    let host = Host::with(|machine| machine.gpus[0].set("process_list_microseconds", 4500));
    let tenant = host.capped(CAP);
    let mut worker = tenant.start().then("cuGraphCreate &graph 0");
    let calls = [
        "cuMemGetInfo_v2 &free &total",
        "cuGraphInstantiateWithFlags &runnable $graph 0",
        "cuModuleLoadData &module [4096]; cuModuleUnload $module",
        "cuMemAlloc_v2 &p 99999999999",
    ];
    let mut asked = |line: &str| {
        let before = worker.must("nvmlSimProcessLists &count").words[0];
        (0..200).for_each(|_| _ = worker.ask(line));
        worker.must("nvmlSimProcessLists &count").words[0] - before
    };
    let counts = calls.map(&mut asked);
    assert!(counts.iter().all(|it| *it <= 10), "{counts:?}");
    worker.fill(&format!("cuModuleLoadData &module [{}]", 2 * MIB));
    assert_eq!(host.used_mib(0), CAP);
}
