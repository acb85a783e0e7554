//! Gangs, priorities and guarantees.

use serde_json::{Value, json};

use crate::{cards, fleet, outcomes, pods};

/// Each pod asks for a whole GPU. `template` is laid over the pods' own.
fn job(name: &str, count: u32, mut template: Value) -> String {
    template["spec"]["containers"] =
        json!([{"name": "main", "resources": {"limits": {"nvidia.com/gpu": 1}}}]);
    let namespace = name.split('-').next();
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "namespace": namespace},
        "spec": {"parallelism": count, "template": template}})
    .to_string()
}

fn gang(name: &str, size: u32) -> Value {
    json!({"metadata": {"annotations": {"aliquot.dev/gang": name, "aliquot.dev/gang-size": size.to_string()}}})
}

fn placed(documents: &[&str]) -> Vec<String> {
    let pods = pods("", documents).into_iter().filter(|pod| pod["node"].is_string());
    pods.map(|pod| pod["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_gang_is_placed_whole_or_holds_nothing() {
    let nodes = fleet(json!({"ash": cards(3, 1000)}));
    let group = "{apiVersion: scheduling.x-k8s.io/v1alpha1, kind: PodGroup, metadata: {name: g, namespace: b}, spec: {minMember: 2}}";
    let by_group =
        job("b", 2, json!({"metadata": {"labels": {"scheduling.x-k8s.io/pod-group": "g"}}}));
    let all = outcomes(&[
        &nodes,
        &job("a", 2, gang("g", 2)),
        &by_group,
        group,
        &job("c", 1, gang("g", 2)),
        &job("d", 1, json!({})),
    ]);
    assert_eq!([&all[0], &all[1], &all[5]], ["a-0 ash", "a-1 ash", "d-0 ash"]);
    assert!(all[2].contains("1 of 2 fit; the second needs the whole of one card"), "{all:?}");
    assert!(all[4].contains("has only 1 of its 2 members"), "{all:?}");
}

#[test]
fn a_later_pod_of_higher_priority_evicts_a_whole_gang() {
    let class =
        "{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: high}, value: 9}";
    let high = job("high", 1, json!({"spec": {"priorityClassName": "high"}}));
    let documents =
        [&fleet(json!({"ash": cards(2, 1000)})), &job("low", 2, gang("g", 2)), &high, class];
    assert_eq!(placed(&documents), ["high-0"]);
    assert_eq!(pods("", &documents)[2]["evicts"], json!(["low/low-0", "low/low-1"]));
}

#[test]
fn an_owner_reclaims_up_to_its_guarantee() {
    let quota = |namespace: &str, memory: u32| {
        format!(
            "{{kind: ResourceQuota, metadata: {{name: q, namespace: {namespace}}}, spec: {{hard: {{guaranteed.nvidia.com/gpumem: {memory}}}}}}}"
        )
    };
    let (nodes, guest, owner) = (
        fleet(json!({"ash": cards(4, 1000)})),
        job("guest", 4, json!({})),
        job("owner", 3, json!({})),
    );
    assert_eq!(
        placed(&[&nodes, &guest, &owner, &quota("guest", 1000), &quota("owner", 2000)]),
        ["guest-0", "guest-1", "owner-0", "owner-1"]
    );
    assert_eq!(
        placed(&[&nodes, &guest, &owner, &quota("owner", 2000)]).concat().matches("guest").count(),
        4
    );
}
