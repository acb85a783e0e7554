//! What fits, and what a refusal says.

use aliquot_model::{DeviceId, Holder, HolderKind, Part, Policy};

use super::*;

#[test]
fn a_card_fills_to_its_last_mebibyte_and_the_refusal_gives_the_numbers() {
    let mut cluster = ash(&[24000]);
    assert!(place(&mut cluster, &app(share(12000, 0))).is_ok());
    assert_eq!(
        place(&mut cluster, &app(share(12001, 0))).unwrap_err(),
        "container \"c0\" needs 12001 MiB of one card, \
         but the nearest card has 12000 MiB of memory free, of 24000 MiB"
    );
    assert!(place(&mut cluster, &app(share(12000, 0))).is_ok());
}

#[test]
fn each_rule_of_fit_has_its_own_reason() {
    let two = Ask { count: 2, ..share(9000, 0) };
    let cases = [
        (&[16000][..], vec![share(1, 80)], share(1, 21), "has 20% of its compute free"),
        (&[16000], vec![share(1, 50), share(1, 50)], share(1, 0), "has 0% of its compute free"),
        (&[16000], vec![share(1, 100)], share(1, 0), "has 0% of its compute free"),
        (&[16000], vec![share(1, 0)], share(1, 100), "is in use"),
        (&[16000], vec![share(1, 0)], whole(1), "needs the whole of one card"),
        (&[16000], vec![share(1, 0); 10], share(1, 0), "has no free slot, of 10"),
        (&[16000], vec![], two, "needs 2 distinct cards, node has 1"),
        (&[16000, 8000], vec![], two, "only 1 can give that, and the next card has 8000 MiB"),
        (&[16000], vec![], Ask { vendor: Vendor::Amd, ..whole(1) }, "node has no AMD GPU"),
        (&[16000], vec![], whole(u32::MAX), "needs 4294967295 distinct cards"),
    ];
    for (sizes, before, ask, reason) in cases {
        let mut cluster = ash(sizes);
        for ask in before {
            place(&mut cluster, &app(ask)).unwrap();
        }
        let refusal = place(&mut cluster, &app(ask)).unwrap_err();
        assert!(refusal.contains(reason), "{refusal}");
    }
}

#[test]
fn a_card_is_offered_only_as_its_mode_and_health_allow() {
    let mut inventory = cards(&[100, 100, 100, 100]);
    inventory.devices[0].mode = Mode::Mig;
    inventory.devices[1].mode = Mode::Host;
    inventory.devices[2].health =
        Health::Unhealthy { reason: "it fell off the bus".into(), problem: None };
    inventory.devices[3].mode = Mode::Whole;
    let mut cluster = fleet(&[("ash", inventory)]);
    let refusal = place(&mut cluster, &app(share(1, 0))).unwrap_err();
    assert!(refusal.ends_with("is unavailable: it fell off the bus"), "{refusal}");
    assert_eq!(place(&mut cluster, &app(whole(1))).unwrap(), "ash 3");
}

#[test]
fn an_instance_goes_only_to_a_pod_that_names_its_profile() {
    let named = |resource| Profile::of_resource(resource).map(|(_, profile)| profile);
    let mut inventory = cards(&[20, 40]);
    let instance = &mut inventory.devices[0];
    instance.part = Part::Instance { card: DeviceId("cut".into()), profile: mig("3g.20gb") };
    instance.offered_by_profile = true;
    let mut cluster = fleet(&[("ash", inventory)]);
    let mut next = |profile| place(&mut cluster, &app(Ask { profile, ..whole(1) }));
    assert_eq!(
        next(named("nvidia.com/mig-1g.5gb")).unwrap_err(),
        "node has no nvidia.com/mig-1g.5gb"
    );
    assert_eq!(next(None).unwrap(), "ash 1");
    assert!(next(None).is_err());
    assert_eq!(next(named("nvidia.com/mig-3g.20gb")).unwrap(), "ash 0");
}

#[test]
fn a_pod_with_unknown_cards_closes_its_node() {
    let mut cluster = ash(&[100]);
    let stranger = Uid("stranger".into());
    cluster.hold(&stranger, "ash", Holder::unaccounted(HolderKind::Pod, "team/oak"));
    assert!(
        place(&mut cluster, &app(share(1, 0)))
            .unwrap_err()
            .starts_with("a pod may be using any GPU")
    );
    cluster.release(&stranger);
    assert!(place(&mut cluster, &app(share(1, 0))).is_ok());
}

#[test]
fn a_percentage_is_of_the_card_that_is_chosen() {
    let mut cluster = ash(&[40960, 16000]);
    let fifth = Ask { count: 2, memory: Memory::Percent(20), ..share(1, 0) };
    place(&mut cluster, &app(fifth)).unwrap();
    assert_eq!(booked_memory(&cluster), [8192, 3200]);
}

#[test]
fn best_fit_takes_the_tightest_gap_and_keeps_large_nodes_whole() {
    let mut cluster = fleet(&[("ash", cards(&[24000; 4])), ("birch", cards(&[24000, 16000]))]);
    let mut next = |ask| place(&mut cluster, &app(ask)).unwrap();
    assert_eq!(next(share(20000, 0)), "birch 0");
    assert_eq!(next(share(5000, 0)), "birch 1");
    assert_eq!(next(share(4000, 0)), "birch 0");
    assert_eq!(next(whole(4)), "ash 0,1,2,3");
}

#[test]
fn a_node_that_is_not_allowed_does_not_hide_its_twin() {
    let cluster = fleet(&[("ash", cards(&[100])), ("birch", cards(&[100]))]);
    let request = app(whole(1));
    let placed = Placer::new(&request, Policy::default(), &cluster).best(|node| node != "ash");
    assert_eq!(placed.unwrap().node, "birch");
}

#[test]
fn a_pod_is_charged_its_busiest_stage() {
    let step = (Init, share(10000, 0));
    let cases = [
        (pod(&[step, step, step, (App, share(4000, 0))]), 10000),
        (pod(&[step, (Sidecar, share(1000, 0)), (App, share(6000, 0))]), 10000),
        (pod(&[(Sidecar, share(1000, 0)), step, (App, share(6000, 0))]), 11000),
        (pod(&[(Init, whole(1)), (App, share(1, 10)), (App, share(1, 10))]), 16000),
    ];
    for (request, peak) in cases {
        let mut cluster = ash(&[16000, 16000]);
        place(&mut cluster, &request).unwrap();
        assert_eq!(booked_memory(&cluster), [peak, 0], "{request:?}");
    }
}

#[test]
fn the_first_container_gives_way_to_the_second() {
    let mut cluster = ash(&[10, 12]);
    let request = pod(&[(App, share(6, 0)), (App, share(6, 0)), (App, share(10, 0))]);
    assert_eq!(place(&mut cluster, &request).unwrap(), "ash 1 1 0");
}

#[test]
fn a_hopeless_pod_on_unequal_cards_is_refused_without_trying_every_order() {
    let sizes: Vec<u64> = (1000..1064).collect();
    let refusal = place(&mut ash(&sizes), &pod(&[(App, share(600, 0)); 65])).unwrap_err();
    assert_eq!(refusal, Unfit::GaveUp.to_string());
}

#[test]
fn the_older_volcano_dialect_puts_a_pods_containers_on_one_card() {
    let part = |memory| (App, Ask { on_pods_card: true, ..share(memory, 0) });
    let mut cluster = ash(&[2048, 3072, 2048]);
    let request = pod(&[part(2048), part(1024)]);
    assert_eq!(place(&mut cluster, &request).unwrap(), "ash 1 1");
    assert_eq!(place(&mut cluster, &request).unwrap_err(), Unfit::Together.to_string());
}

#[test]
fn every_list_applies_whether_it_allows_or_denies() {
    let mut inventory = cards(&[300, 200, 100]);
    for (device, product) in inventory.devices.iter_mut().zip(["A100-SXM4", "A100-PCIE", "A10"]) {
        device.product = product.into();
    }
    let cases = [
        "nvidia.com/use-gpuindexes=0,1 nvidia.com/nouse-gpuindexes=1",
        "nvidia.com/use-gpuuuid=0,1 nvidia.com/nouse-gpuuuid=1",
        "volcano.sh/vgpu-use-gpuuuid=0,1 volcano.sh/vgpu-nouse-gpuuuid=1",
        "nvidia.com/use-gputype=a100 nvidia.com/nouse-gputype=PCIe",
        "nvidia.com/use-gpuindexes=0,2 nvidia.com/use-gpuuuid=0,1",
    ];
    for annotations in cases {
        let mut cluster = fleet(&[("ash", inventory.clone())]);
        let request = annotated(annotations, whole(1));
        assert_eq!(place(&mut cluster, &request).unwrap(), "ash 0", "{annotations}");
        assert!(place(&mut cluster, &request).unwrap_err().contains("of 300 MiB"), "{annotations}");
    }
    let request = annotated("nvidia.com/use-gputype=A10", whole(2));
    assert_eq!(
        place(&mut fleet(&[("ash", inventory)]), &request).unwrap_err(),
        "container \"c0\" needs 2 of the node's 3 cards, and nvidia.com/use-gputype leaves it 1"
    );
}

#[test]
fn nodes_that_differ_only_in_what_a_list_reads_get_their_own_verdicts() {
    let mut other = cards(&[100]);
    let changes: [(_, fn(&mut Device)); 3] = [
        ("nvidia.com/use-gpuuuid=x", |card| card.id.0 = "x".into()),
        ("nvidia.com/use-gputype=A100", |card| card.product = "NVIDIA A100".into()),
        ("nvidia.com/use-gpuindexes=7", |card| card.index.0 = 7),
    ];
    for (annotation, change) in changes {
        other.devices = cards(&[100]).devices;
        change(&mut other.devices[0]);
        let mut cluster = fleet(&[("ash", cards(&[100])), ("birch", other.clone())]);
        assert!(
            place(&mut cluster, &annotated(annotation, whole(1))).unwrap().starts_with("birch")
        );
    }
}

#[test]
fn a_list_covers_the_parts_of_a_card_and_only_its_own_vendor() {
    let mut inventory = cards(&[40, 10, 10]);
    cut(&mut inventory, 0, &[("3g.20gb", 20)]);
    for (device, id) in inventory.devices[1..3].iter_mut().zip(["GPU-a-0", "GPU-ab-0"]) {
        (device.vendor, device.id.0) = (Vendor::Amd, id.into());
        device.part = Part::Partition(Profile::amd("CPX", "NPS4").unwrap());
    }
    let mut cluster = fleet(&[("ash", inventory)]);
    let mut next = |annotations, ask| place(&mut cluster, &annotated(annotations, ask));
    assert!(next("nvidia.com/nouse-gpuuuid=0", share(5, 0)).unwrap_err().contains("nouse-gpuuuid"));
    let amd = Ask { vendor: Vendor::Amd, ..whole(1) };
    assert_eq!(
        next("amd.com/nouse-gpu-uuid=GPU-a nvidia.com/use-gputype=x", amd).unwrap(),
        "ash GPU-ab-0"
    );
}

#[test]
fn mig_mode_takes_the_smallest_instance_that_fits_and_all_of_it() {
    let mut inventory = cards(&[40000, 9000]);
    cut(&mut inventory, 0, &[("3g.20gb", 20000), ("1g.5gb", 4800), ("2g.10gb", 9900)]);
    let third = Ask { memory: Memory::Percent(33), ..share(1, 0) };
    let cases = [
        ("nvidia.com/vgpu-mode=mig", share(8000, 0), "ash 0.2"),
        ("volcano.sh/vgpu-mode=mig", share(10240, 0), "ash 0.2"),
        ("volcano.sh/vgpu-mode=mig", share(10241, 0), "ash 0.0"),
        ("nvidia.com/vgpu-mode=mig", third, "ash 0.0"),
        ("nvidia.com/vgpu-mode=mig", whole(1), "ash 0.1"),
        ("nvidia.com/vgpu-mode=hami-core,mig", share(4800, 0), "ash 1"),
        ("", share(4800, 0), "ash 1"),
        ("nvidia.com/vgpu-mode=hami-core,mig", share(9001, 0), "ash 0.2"),
    ];
    for (annotation, ask, expected) in cases {
        let (mut cluster, request) =
            (fleet(&[("ash", inventory.clone())]), annotated(annotation, ask));
        assert_eq!(place(&mut cluster, &request).unwrap(), expected, "{annotation} {ask:?}");
        for card in &cluster.node("ash").unwrap().cards()[2..] {
            assert!(card.load.is_idle() || card.load.memory == card.device.memory);
        }
    }
    let request = annotated("nvidia.com/vgpu-mode=hami-core", share(9001, 0));
    assert!(place(&mut fleet(&[("ash", inventory)]), &request).is_err());
    let request = annotated("nvidia.com/vgpu-mode=mig", share(1, 0));
    assert!(place(&mut ash(&[100]), &request).unwrap_err().contains("no MIG instance"));
}

#[test]
fn mutex_takes_an_idle_card_and_keeps_later_pods_out() {
    let mut cluster = ash(&[100, 200]);
    let mutex = annotated("hami.io/gpu-scheduler-policy=binpack,mutex", share(10, 10));
    assert_eq!(place(&mut cluster, &app(share(10, 0))).unwrap(), "ash 0");
    assert_eq!(place(&mut cluster, &mutex).unwrap(), "ash 1");
    assert_eq!(booked_memory(&cluster), [10, 10]);
    assert!(place(&mut cluster, &app(share(100, 0))).unwrap_err().contains("mutex"));
}

#[test]
fn pods_of_one_group_keep_off_each_others_cards() {
    let mut cluster = fleet(&[("ash", cards(&[100])), ("birch", cards(&[100]))]);
    let mut next = |namespace: &str, group: &str| {
        let mut request = annotated("volcano.sh/vgpu-podgroup-policy=spread", share(10, 0));
        (request.scope.namespace, request.scope.group) = (namespace.into(), Some(group.into()));
        place(&mut cluster, &request)
    };
    assert_eq!(
        [next("a", "train"), next("a", "train")],
        ["ash 0", "birch 0"].map(|it| Ok(it.into()))
    );
    assert!(next("a", "train").unwrap_err().contains("same group"));
    assert!(next("a", "other").is_ok() && next("b", "train").is_ok());
}

#[test]
fn foreign_use_counts_in_full_once_it_is_above_the_reserve() {
    let with_foreign = |foreign| {
        let mut inventory = cards(&[24000]);
        (inventory.devices[0].foreign, inventory.devices[0].reserve) = (Mib(foreign), Mib(1024));
        fleet(&[("ash", inventory)])
    };
    assert!(place(&mut with_foreign(1024), &app(whole(1))).is_ok());
    assert!(place(&mut with_foreign(12000), &app(share(12000, 0))).is_ok());
    for (foreign, ask) in [(1025, whole(1)), (1025, share(1, 100)), (12000, share(12001, 0))] {
        let refusal = place(&mut with_foreign(foreign), &app(ask)).unwrap_err();
        assert!(refusal.ends_with(&format!("did not place use {foreign} MiB")), "{refusal}");
    }
}

#[test]
fn overcommit_adds_room_but_no_share_exceeds_what_is_there() {
    let mut inventory = cards(&[24000]);
    inventory.devices[0].overcommitted = Some(Mib(48000));
    let mut cluster = fleet(&[("ash", inventory)]);
    let mut next = |ask| place(&mut cluster, &app(ask));
    assert!(next(share(24001, 0)).unwrap_err().contains("has 24000 MiB of memory free, of 24000"));
    assert!(next(share(20000, 0)).is_ok() && next(share(20000, 0)).is_ok());
    assert!(next(Ask { memory: Memory::Percent(25), ..share(1, 0) }).is_ok());
    assert!(next(share(2001, 0)).unwrap_err().contains("has 2000 MiB of memory free"));
}

#[test]
fn a_share_takes_an_instance_only_if_it_asks_or_the_administrator_allows_it() {
    let place = |annotations, takes_shares, offered_by_profile| {
        let mut inventory = cards(&[40000]);
        cut(&mut inventory, 0, &[("3g.20gb", 20000)]);
        inventory.devices[1] =
            Device { takes_shares, offered_by_profile, ..inventory.devices[1].clone() };
        place(&mut fleet(&[("ash", inventory)]), &annotated(annotations, share(500, 0)))
    };
    for is_mixed in [true, false] {
        assert!(place("", false, is_mixed).unwrap_err().ends_with("nvidia.com/vgpu-mode: mig"));
        assert!(place("", true, is_mixed).is_ok());
        assert!(place("nvidia.com/vgpu-mode=mig", false, is_mixed).is_ok());
        assert!(place("nvidia.com/vgpu-mode=hami-core,mig", false, is_mixed).is_ok());
        assert!(place("nvidia.com/vgpu-mode=hami-core", true, is_mixed).is_err());
    }
}

#[test]
fn a_bare_count_still_gets_an_instance_under_single_when_there_is_a_default_memory() {
    let place = |offered_by_profile| {
        let mut inventory = cards(&[40000]);
        cut(&mut inventory, 0, &[("3g.20gb", 20000)]);
        inventory.devices[1].offered_by_profile = offered_by_profile;
        let bare = Ask { is_by_default: true, ..share(4000, 0) };
        place(&mut fleet(&[("ash", inventory)]), &annotated("", bare)).is_ok()
    };
    assert_eq!([false, true].map(place), [true, false]);
}

#[test]
fn many_containers_that_fit_are_placed_and_a_search_that_gives_up_says_so() {
    let of = |sizes: Vec<u64>| pod(&Vec::from_iter(sizes.iter().map(|it| (App, share(*it, 0)))));
    let twenty = of((0..20).map(|at| 3000 + 100 * at).collect());
    assert!(place(&mut ash(&[40960; 2]), &twenty).is_ok());
    assert!(place(&mut ash(&[39000; 2]), &twenty).unwrap_err().contains("the cards lack"));
    // The sizes add up to the cards' exactly, but are all multiples of 100.
    assert!(place(&mut ash(&[39550, 39450]), &twenty).unwrap_err().contains("gave up"));
}
