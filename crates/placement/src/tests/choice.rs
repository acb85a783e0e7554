//! Which of the nodes and cards that fit are taken: policies and links.

use std::collections::BTreeSet;

use aliquot_model::{DeviceId, Packing, Policy, Request};

use super::*;

const PCIE: (LinkKind, Option<u32>) = (LinkKind::HostBridge, None);
const BRIDGE: (LinkKind, Option<u32>) = (LinkKind::Nvlink, Some(4));

fn cards_by(policy: &str, ask: Ask) -> Request {
    annotated(&format!("hami.io/gpu-scheduler-policy={policy}"), ask)
}

/// Pairs on a switch, and four cards to a NUMA node.
fn tree(count: usize) -> Inventory {
    let mut inventory = linked(count, |one, other| match one ^ other {
        1 => (LinkKind::PcieSwitch, None),
        2 | 3 => PCIE,
        _ => (LinkKind::AcrossCpus, None),
    });
    inventory.devices.iter_mut().for_each(|card| card.numa = Some(card.index.0 / 4));
    inventory
}

/// The node, with these cards taken whole.
fn without(taken: &str, inventory: Inventory) -> ClusterState {
    let mut cluster = fleet(&[("ash", inventory)]);
    for index in taken.split_whitespace() {
        place(&mut cluster, &annotated(&format!("nvidia.com/use-gpuindexes={index}"), whole(1)))
            .unwrap();
    }
    cluster
}

#[test]
fn a_pods_card_policy_holds_whatever_the_clusters_is() {
    for card in [None, Some(Packing::Binpack), Some(Packing::Spread)] {
        let second = |policy| {
            let mut cluster = ash(&[16000, 16000]);
            let default = Policy { card, ..Policy::default() };
            place_by(default, &mut cluster, &cards_by(policy, share(3000, 0))).unwrap();
            place_by(default, &mut cluster, &cards_by(policy, share(5000, 0))).unwrap()
        };
        let by_default = if card == Some(Packing::Spread) { "ash 1" } else { "ash 0" };
        assert_eq!(["binpack", "spread", ""].map(second), ["ash 0", "ash 1", by_default]);
    }
}

#[test]
fn a_node_policy_goes_by_how_full_the_nodes_are() {
    let spread = Policy { node: Some(Packing::Spread), ..Policy::default() };
    let cases = [
        (Policy::default(), "spread", ["ash 0", "birch 0", "birch 0", "ash 0"]),
        (spread, "", ["ash 0", "birch 0", "birch 0", "ash 0"]),
        (spread, "binpack", ["ash 0"; 4]),
    ];
    for (default, own, expected) in cases {
        let mut cluster = fleet(&[("ash", cards(&[100; 2])), ("birch", cards(&[100; 3]))]);
        let request = annotated(&format!("hami.io/node-scheduler-policy={own}"), share(20, 20));
        assert_eq!([(); 4].map(|()| place_by(default, &mut cluster, &request).unwrap()), expected);
    }
}

#[test]
fn weights_say_what_makes_a_card_full() {
    for (weights, fullest) in
        [("slot=0,core=1,memory=0", "ash 0"), ("memory=3,slot=1,core=1", "ash 1")]
    {
        let mut cluster = ash(&[100, 100]);
        place(&mut cluster, &app(share(10, 80))).unwrap();
        place(&mut cluster, &app(share(50, 30))).unwrap();
        let annotations = format!(
            "hami.io/gpu-scheduler-policy=binpack hami.io/device-scoring-weights={weights}"
        );
        assert_eq!(place(&mut cluster, &annotated(&annotations, share(1, 1))).unwrap(), fullest);
    }
}

#[test]
fn for_one_card_numa_and_links_lead_only_if_the_pod_says_so() {
    let cases = [
        ("binpack", "ash 0"),
        ("binpack,numa", "ash 0"),
        ("numa,binpack", "ash 4"),
        ("spread", "ash 1"),
        ("spread,numa", "ash 4"),
        ("spread,topology-aware", "ash 0"),
    ];
    for (policy, expected) in cases {
        let mut cluster = fleet(&[("ash", tree(8))]);
        place(&mut cluster, &app(share(10, 0))).unwrap();
        assert_eq!(
            place(&mut cluster, &cards_by(policy, share(10, 0))).unwrap(),
            expected,
            "{policy}"
        );
    }
}

#[test]
fn several_cards_get_the_best_linked_set() {
    let bridged = linked(4, |one, other| if one + other == 4 { BRIDGE } else { PCIE });
    let switched = linked(4, |one, other| match one.min(other) {
        0 => BRIDGE,
        _ => (LinkKind::Nvswitch, Some(18)),
    });
    let one_ended = linked(4, |one, other| match (one, other) {
        (0, 1) => (LinkKind::Nvlink, Some(u32::MAX)),
        (2, 3) | (3, 2) => (LinkKind::PcieSwitch, None),
        _ => PCIE,
    });
    let mut garbled = bridged.clone();
    garbled.devices[0].links.iter_mut().for_each(|link| link.to = "0".into());
    garbled.devices[2].pci = None;
    let cases = [
        (bridged, "", 2, "ash 1,3"),
        (switched, "", 3, "ash 1,2,3"),
        (one_ended, "", 2, "ash 2,3"),
        (garbled, "", 2, "ash 1,3"),
        (tree(8), "0", 4, "ash 4,5,6,7"),
        (tree(8), "1 2", 2, "ash 4,5"),
        // Of equal pairs, the one that leaves four together.
        (tree(8), "4 5", 2, "ash 6,7"),
    ];
    for (inventory, taken, count, expected) in cases {
        for policy in ["", "spread", "binpack"] {
            let placed =
                place(&mut without(taken, inventory.clone()), &cards_by(policy, whole(count)));
            assert_eq!(placed.unwrap(), expected, "{taken} {policy}");
        }
    }
}

#[test]
fn one_card_is_taken_where_it_breaks_up_the_least() {
    for (taken, expected) in [("5", "ash 4"), ("4 5", "ash 6"), ("2 3 7", "ash 6")] {
        assert_eq!(place(&mut without(taken, tree(8)), &app(whole(1))).unwrap(), expected);
    }
    let pair_and_one = pod(&[(App, whole(1)), (App, whole(2))]);
    assert_eq!(place(&mut without("3", tree(4)), &pair_and_one).unwrap(), "ash 2 0,1");
}

#[test]
fn links_choose_between_equal_nodes_and_outrank_packing_if_the_pod_says_so() {
    let mut larger = linked(2, |_, _| (LinkKind::Nvlink, Some(12)));
    larger.devices.iter_mut().for_each(|card| card.memory = Mib(200));
    let nodes =
        [("ash", linked(2, |_, _| PCIE)), ("birch", linked(4, |_, _| BRIDGE)), ("cedar", larger)];
    assert_eq!(place(&mut fleet(&nodes), &app(whole(2))).unwrap(), "birch 0,1");
    assert_eq!(
        place(&mut fleet(&nodes), &cards_by("topology-aware", whole(2))).unwrap(),
        "cedar 0,1"
    );
}

#[test]
fn numa_bind_outranks_a_link_and_refuses_with_the_numbers() {
    let mut inventory = linked(4, |one, other| if one + other == 3 { BRIDGE } else { PCIE });
    inventory.devices.iter_mut().for_each(|card| card.numa = Some(card.index.0 / 2));
    let bound = |count| annotated("nvidia.com/numa-bind=true", whole(count));
    assert_eq!(place(&mut without("0", inventory.clone()), &app(whole(2))).unwrap(), "ash 1,2");
    assert_eq!(place(&mut without("0", inventory.clone()), &bound(2)).unwrap(), "ash 2,3");
    let refusal = place(&mut without("", inventory), &bound(3)).unwrap_err();
    assert!(
        refusal.contains("3 cards of one NUMA node") && refusal.contains("at most 2"),
        "{refusal}"
    );
}

/// Trying every set would take longer than anyone can wait.
#[test]
fn of_64_partitions_a_pod_gets_those_of_the_fewest_cards() {
    let mut inventory = linked(8, |_, _| (LinkKind::Xgmi, None));
    let parts = inventory.devices.iter().flat_map(|card| {
        (0..8).map(|part| Device { id: DeviceId(format!("{}.{part}", card.id)), ..card.clone() })
    });
    inventory.devices = parts.collect();
    let mut cluster = fleet(&[("ash", inventory)]);
    for (count, card_count) in [(3, 1), (5, 1), (20, 3), (32, 4)] {
        let placed = place(&mut cluster, &app(whole(count))).unwrap();
        let cards: BTreeSet<_> = placed[4..].split(',').map(|id| &id[..1]).collect();
        assert_eq!(cards.len(), card_count, "{placed}");
    }
}
