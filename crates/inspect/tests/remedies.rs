//! What `explain` advises.
#![cfg(test)]

use std::sync::Arc;

use aliquot_cluster::rules::Rules;
use aliquot_cluster::snapshot::Snapshot;
use aliquot_model::fixtures::cards;
use aliquot_model::{Inventory, Record};
use aliquot_plan::{Question, Readings};
use serde_json::{Value, from_value, json};

/// `name` is `NAMESPACE/DEPLOYMENT-HASH`.
fn pod(name: &str, memory: u64, card: Option<u32>) -> Value {
    let (namespace, name) = name.split_once('/').unwrap();
    let record = |id: u32| json!({"version": 1, "containers": {"main": [{"id": id.to_string(), "memoryMiB": memory, "computeThousandths": 0}]}});
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": name, "controller": true});
    json!({"metadata": {"namespace": namespace, "name": name, "uid": name, "ownerReferences": [owner],
            "labels": {"pod-template-hash": name.split_once('-').unwrap().1},
            "annotations": card.map(|it| json!({"aliquot.dev/assignment": record(it).to_string()}))},
        "spec": {"nodeName": card.map(|_| "ash"), "containers": [{"name": "main", "resources": {"limits": {"nvidia.com/gpu": 1, "nvidia.com/gpumem": memory}}}]}})
}

/// The summary and the remedies, for the last pod, on two cards of 12000 MiB.
fn advice(pods: &[Value], cordon: &str, is_tenants: bool) -> Vec<String> {
    advice_on(&["ash"], pods, cordon, is_tenants)
}

fn advice_on(nodes: &[&str], pods: &[Value], cordon: &str, is_tenants: bool) -> Vec<String> {
    let annotations =
        json!({Inventory::NAME: cards(&[12000; 2]).encode(), "aliquot.dev/cordon": cordon});
    let node = |name| {
        let metadata = json!({"name": name, "labels": {"host": name}, "annotations": annotations});
        Arc::new(from_value(json!({"metadata": metadata})).unwrap())
    };
    let all = pods.iter().map(|it| Arc::new(from_value(it.clone()).unwrap())).collect();
    let nodes = nodes.iter().map(node).collect();
    let (snapshot, rules) = (&Snapshot::new(nodes, all, Vec::new(), Vec::new()), &Rules::default());
    let question = Question {
        snapshot,
        rules,
        pod: &from_value(pods.last().unwrap().clone()).unwrap(),
        is_tenants,
    };
    let found = aliquot_inspect::explain::explain(question, &mut Readings::default()).unwrap();
    [found.summary].into_iter().chain(found.remedies.into_iter().map(|it| it.change)).collect()
}

#[test]
fn a_stuck_rollout_is_not_told_to_wait_for_its_own_pod_or_to_make_do_with_a_sliver() {
    let pods = [pod("a/web-old", 11616, Some(0)), pod("a/web-new", 12000, None)];
    let found = advice(&pods, "1", false);
    assert!(
        found.len() == 3 && found[1].starts_with("set maxSurge: 0 and maxUnavailable: 1"),
        "{found:?}"
    );
    assert_eq!(found[2], "have an operator lift a cordon, with `aliquot uncordon ash 1`");
}

#[test]
fn a_move_is_named_and_a_tenant_learns_no_others_name() {
    let pods =
        [pod("b/oak-1", 6000, Some(0)), pod("b/elm-1", 6000, Some(1)), pod("a/web-1", 12000, None)];
    let [own, tenants] = [false, true].map(|is_tenants| advice(&pods, "", is_tenants));
    assert!(
        own[1].starts_with("have an operator move b/") && own[3].starts_with("wait for b/"),
        "{own:?}"
    );
    assert!(
        tenants[1].contains("move a pod of another namespace") && !tenants.concat().contains("b/"),
        "{tenants:?}"
    );
}

#[test]
fn it_says_when_no_card_could_ever_do() {
    let found = advice(&[pod("a/web-1", 50000, None)], "", false);
    assert!(
        found.len() == 1 && found[0].contains("the largest in the cluster has 12000 MiB"),
        "{found:?}"
    );
    let mut isolated = pod("a/web-1", 5000, None);
    isolated["metadata"]["annotations"] = json!({"nvidia.com/vgpu-mode": "mig"});
    let found = advice(&[isolated], "", false);
    assert!(found.len() == 1 && found[0].contains("`mode: mig`"), "{found:?}");
}

#[test]
fn a_running_pods_node_is_compared_only_with_those_that_its_selector_allows() {
    let summary = |selector| {
        let mut pod = pod("a/web-1", 6000, Some(0));
        pod["spec"]["schedulerName"] = json!(Rules::default().config.profiles.first());
        pod["spec"]["nodeSelector"] = selector;
        advice_on(&["ash", "birch"], &[pod], "", false).remove(0)
    };
    let [free, tied] = [json!({}), json!({"host": "ash"})].map(summary);
    assert!(free.contains("of the 2 nodes with room"), "{free}");
    assert!(tied.contains("no other node has room"), "{tied}");
}
