use std::collections::BTreeSet;

use aliquot_model::fixtures::{any_request, seeded};
use aliquot_model::{Host, Packing, Policy, Request};
use proptest::prelude::*;

use super::*;

fn cores(count: u64) -> Host {
    Host { millicores: count * 1000, memory: Mib(1 << 20) }
}

fn with_cores(count: u64, request: Request) -> Request {
    Request { host: Host { memory: Mib(0), ..cores(count) }, ..request }
}

/// As if these had come lately, over and over.
fn teach(cluster: &mut ClusterState, recent: &[Request]) {
    for (at, request) in (0..).zip(recent.iter().cycle().take(300)) {
        cluster.note((at, Uid("".into())), request);
    }
    cluster.learn();
}

fn place(cluster: &mut ClusterState, request: &Request) -> String {
    place_by(Policy::default(), cluster, request).unwrap()
}

fn named(product: &str, mut inventory: Inventory) -> Inventory {
    inventory.devices.iter_mut().for_each(|device| device.product = product.into());
    inventory
}

#[test]
fn a_pod_does_not_take_the_cpu_that_idle_cards_need() {
    let mut cluster = fleet(&[("ash", cards(&[100; 2])), ("birch", cards(&[100; 4]))]);
    cluster.set_allocatable("ash", Some(cores(16)));
    cluster.set_allocatable("birch", Some(cores(64)));
    teach(&mut cluster, &[with_cores(8, app(whole(1)))]);
    assert_eq!(place(&mut cluster.clone(), &with_cores(8, app(whole(1)))), "ash 0");
    assert_eq!(place(&mut cluster.clone(), &with_cores(16, app(whole(1)))), "birch 0");
    assert_eq!(place(&mut cluster, &with_cores(8, Request::default())), "birch ");
}

#[test]
fn a_pod_that_takes_any_card_leaves_those_that_others_insist_on() {
    let nodes = [("ash", named("T4", cards(&[100]))), ("birch", named("V100", cards(&[100; 8])))];
    for (others, node) in [("", "ash 0"), ("nvidia.com/use-gputype=T4", "birch 0")] {
        let mut cluster = fleet(&nodes);
        teach(&mut cluster, &[annotated(others, whole(1)), app(whole(1))]);
        assert_eq!(place(&mut cluster, &app(whole(1))), node, "{others}");
    }
}

#[test]
fn a_pod_that_takes_any_card_opens_another_node_to_leave_a_scarce_product() {
    let nodes =
        [("ash", named("T4", cards(&[100; 4]))), ("birch", named("V100", cards(&[100; 8])))];
    let insisting = annotated("nvidia.com/use-gputype=T4", whole(1));
    for (recent, node) in
        [(vec![app(whole(1))], "ash 1"), (vec![insisting.clone(), app(whole(1))], "birch 0")]
    {
        let mut cluster = fleet(&nodes);
        place(&mut cluster, &insisting);
        teach(&mut cluster, &recent);
        assert_eq!(place(&mut cluster, &app(whole(1))), node);
    }
}

#[test]
fn a_product_is_no_longer_spared_once_those_who_insist_on_it_have_stopped_coming() {
    let nodes = [("ash", named("T4", cards(&[100]))), ("birch", named("V100", cards(&[100; 8])))];
    let (insisting, any) = (annotated("nvidia.com/use-gputype=T4", whole(1)), app(whole(1)));
    for (since, node) in [(5, "birch 0"), (200, "ash 0")] {
        let mut cluster = fleet(&nodes);
        teach(
            &mut cluster,
            &[vec![insisting.clone(); 300 - since], vec![any.clone(); since]].concat(),
        );
        assert_eq!(place(&mut cluster, &any), node, "{since}");
    }
}

#[test]
fn a_small_pod_leaves_the_large_cards_to_large_pods() {
    let mut cluster = fleet(&[("ash", cards(&[80_000])), ("birch", cards(&[16_000; 2]))]);
    teach(&mut cluster, &[app(share(70_000, 0)), app(share(8000, 0))]);
    assert_eq!(place(&mut cluster, &app(share(8000, 0))), "birch 0");
}

#[test]
fn while_little_is_known_shares_keep_together_and_leave_whole_cards() {
    let mut cluster = ash(&[24000; 2]);
    for (at, ask) in (0..).zip([share(1000, 0), share(6000, 10), share(4800, 0), share(3000, 30)]) {
        cluster.note((at, Uid("".into())), &app(ask));
        cluster.learn();
        assert_eq!(place(&mut cluster, &app(ask)), "ash 0");
    }
}

#[test]
fn a_pods_second_container_does_not_pay_for_its_card_again() {
    let (mut cluster, request) =
        (ash(&[24000; 2]), pod(&[(App, share(1000, 0)), (App, share(6000, 0))]));
    cluster.note((0, Uid("".into())), &request);
    cluster.learn();
    assert_eq!(place(&mut cluster, &request), "ash 0 0");
}

#[test]
fn a_gap_is_kept_for_the_pods_that_fill_it() {
    let mut cluster = ash(&[100, 100]);
    place(&mut cluster, &annotated("nvidia.com/use-gpuindexes=0", share(60, 0)));
    place(&mut cluster, &annotated("nvidia.com/use-gpuindexes=1", share(30, 0)));
    assert_eq!(place(&mut cluster.clone(), &app(share(30, 0))), "ash 0", "by best fit");
    teach(&mut cluster, &[app(share(40, 0)), app(share(60, 0))]);
    assert_eq!(place(&mut cluster, &app(share(30, 0))), "ash 1");
}

#[test]
fn a_pod_that_needs_memory_joins_one_that_needs_compute() {
    let (hungry, busy) = (app(share(45, 5)), app(share(5, 45)));
    let mut cluster = ash(&[100; 4]);
    teach(&mut cluster, &[hungry.clone(), busy.clone()]);
    let placed: BTreeSet<_> =
        [&hungry, &busy, &busy, &hungry].map(|it| place(&mut cluster, it)).into();
    assert_eq!(placed.len(), 1, "{placed:?}");
}

#[test]
fn several_cards_are_taken_where_they_are_linked() {
    let (apart, bridged) = (
        linked(2, |_, _| (LinkKind::SameCpu, None)),
        linked(2, |_, _| (LinkKind::Nvlink, Some(4))),
    );
    let mut cluster = fleet(&[("ash", apart), ("birch", bridged)]);
    teach(&mut cluster, &[app(whole(2))]);
    assert_eq!(place(&mut cluster, &app(whole(2))), "birch 0,1");
}

#[test]
fn whole_nodes_are_kept_though_no_pod_has_asked_for_one() {
    let names: Vec<_> = (0..30).map(|at| format!("node-{at}")).collect();
    let mut cluster = fleet(&names.iter().map(|it| (&**it, cards(&[100; 8]))).collect::<Vec<_>>());
    // Two of the large ones leave a tenth of a card unusable, which the small ones would have filled.
    let (small, large) = (app(share(10, 0)), app(share(45, 50)));
    for (at, request) in (0..).zip([vec![&small; 240], vec![&large; 160]].concat()) {
        cluster.note((at, Uid("".into())), request);
        cluster.learn();
        place(&mut cluster, request);
    }
    // Packed as tightly as they came, they take 24 and 80 cards, which is 13 nodes.
    let free = cluster.nodes().filter(|(_, it)| it.holders().next().is_none()).count();
    assert!(free >= 16, "{free}");
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn it_refuses_no_pod_that_fits_and_ranks_first_what_it_takes(
        requests in prop::collection::vec(any_request(), 1..25),
    ) {
        let mut cluster = fleet(&[("ash", cards(&[10, 10, 12])), ("birch", cards(&[16, 8])), ("cedar", cards(&[10; 3]))]);
        for (at, request) in (0..).zip(&requests) {
            cluster.note((at, Uid("".into())), request);
            cluster.learn();
            let spread = Policy { node: Some(Packing::Spread), ..Policy::default() };
            let fits = Placer::new(request, spread, &cluster).best(|_| true).is_some();
            let first = Placer::new(request, Policy::default(), &cluster).rank(cluster.nodes()).first().map(|it| it.to_string());
            let taken = place_by(Policy::default(), &mut cluster, request).ok();
            prop_assert_eq!(taken.is_some(), fits);
            prop_assert_eq!(taken.as_ref().and_then(|it| it.split(' ').next()), first.as_deref());
        }
    }
}

#[test]
fn products_that_no_pod_tells_apart_tie_and_the_first_card_wins() {
    let mut inventory = cards(&[40960; 5]);
    inventory.devices[0].product = "Another".into();
    let mut cluster = fleet(&[("ash", inventory)]);
    cluster.set_allocatable("ash", Some(cores(2)));
    for at in 0..400i64 {
        let request = app(share(1000 + 50 * at.unsigned_abs(), [0, 30][usize::from(at % 3 == 1)]));
        cluster.note((at, Uid("".into())), &request);
        cluster.learn();
        assert_eq!(place(&mut cluster.clone(), &request), "ash 0", "{at}");
    }
}
