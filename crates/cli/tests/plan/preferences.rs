//! A pod's affinity and spread count before packing does.

use serde_json::{Value, json};

use crate::{cards, fleet, node_or_reason, outcomes, pod, pods};

/// Where the replicas go, when packing favours `birch`.
fn nodes_of(replicas: u32, mut spec: Value) -> Vec<String> {
    let nodes = fleet(json!({"ash": cards(1, 24000), "birch": cards(1, 24000)}));
    let resident =
        pod("", "nvidia.com/gpumem: 8000").replace("spec: {", "spec: {nodeName: birch, ");
    spec["containers"] =
        json!([{"name": "main", "resources": {"limits": {"nvidia.com/gpumem": 7000}}}]);
    let workload = json!({"kind": "Deployment", "metadata": {"name": "web"}, "spec": {
        "replicas": replicas, "template": {"metadata": {"labels": {"app": "web"}}, "spec": spec},
    }});
    let placed = pods("", &[&nodes, &resident, &workload.to_string()]);
    placed[1..].iter().map(|pod| node_or_reason(pod).to_owned()).collect()
}

fn preferring(names: &[&str], weight: u32) -> Value {
    let preference =
        json!({"matchExpressions": [{"key": "name", "operator": "In", "values": names}]});
    json!({"affinity": {"nodeAffinity": {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": weight, "preference": preference}],
    }}})
}

fn fellows() -> Value {
    json!({"topologyKey": "name", "labelSelector": {"matchLabels": {"app": "web"}}})
}

#[test]
fn a_preferred_node_is_taken_while_it_has_room() {
    assert_eq!(nodes_of(1, json!({})), ["birch"]);
    for weight in [1, 100] {
        assert_eq!(nodes_of(4, preferring(&["ash"], weight)), ["ash", "ash", "ash", "birch"]);
    }
    assert_eq!(nodes_of(1, preferring(&["ash", "birch"], 100)), ["birch"], "packing breaks a tie");
}

#[test]
fn replicas_are_spread_if_they_ask_and_wait_only_if_they_insist() {
    let spread = |when: &str| {
        let mut constraint = fellows();
        (constraint["maxSkew"], constraint["whenUnsatisfiable"]) = (json!(1), json!(when));
        nodes_of(4, json!({"topologySpreadConstraints": [constraint]}))
    };
    for when in ["ScheduleAnyway", "DoNotSchedule"] {
        assert_eq!(spread(when), ["birch", "ash", "birch", "ash"], "{when}");
    }

    let apart = |rule: &str, term: Value| {
        let key = format!("{rule}DuringSchedulingIgnoredDuringExecution");
        nodes_of(3, json!({"affinity": {"podAntiAffinity": {key: [term]}}}))
    };
    let softly = apart("preferred", json!({"weight": 1, "podAffinityTerm": fellows()}));
    assert_eq!(softly, ["birch", "ash", "birch"]);
    let strictly = apart("required", fellows());
    assert!(
        strictly[..2] == ["birch", "ash"] && strictly[2].contains("anti-affinity"),
        "{strictly:?}"
    );
}

#[test]
fn replicas_that_must_be_together_wait_rather_than_part() {
    let together = json!({"requiredDuringSchedulingIgnoredDuringExecution": [fellows()]});
    let nodes = nodes_of(3, json!({"affinity": {"podAffinity": together}}));
    assert!(nodes[..2] == ["birch"; 2] && nodes[2].contains("affinity"), "{nodes:?}");
}

#[test]
fn a_pod_with_no_gpu_goes_to_the_least_allocated_node_as_kube_scheduler_sends_it() {
    let fleet = "{apiVersion: aliquot.dev/v1, kind: Fleet, nodes: [{name: ash, cpu: 8, memory: 32Gi}, {name: birch, cpu: 28, memory: 112Gi}]}";
    let web = "{kind: Deployment, metadata: {name: web}, spec: {replicas: 4, template: {spec: {containers: \
               [{name: main, resources: {requests: {cpu: 2, memory: 8Gi}}}]}}}}";
    assert_eq!(outcomes(&[fleet, web]), ["web-0 birch", "web-1 birch", "web-2 birch", "web-3 ash"]);
}
