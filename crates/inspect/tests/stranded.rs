//! What `top` and `doctor` say of GPUs that lack CPU.
#![cfg(test)]

use std::sync::Arc;

use aliquot_cluster::snapshot::Snapshot;
use aliquot_model::fixtures::cards;
use aliquot_model::{Inventory, Record};
use serde_json::json;

use aliquot_inspect::overview::Overview;
use aliquot_inspect::stranded::Stranded;

/// Four cards and 32 cores, a pod of `cores` with one of the cards, and one with none.
fn problem(cores: u32, plain_cores: u32) -> Option<String> {
    problem_with(Some("ash"), cores, plain_cores)
}

/// The GPU pod waits, unless it has a `host`.
fn problem_with(host: Option<&str>, cores: u32, plain_cores: u32) -> Option<String> {
    let node = json!({"metadata": {"name": "ash", "annotations": {Inventory::NAME: cards(&[100; 4]).encode()}},
            "status": {"allocatable": {"cpu": "32", "memory": "64Gi"}}});
    let record = json!({"version": 1, "containers": {"main": [{"id": "0", "memoryMiB": 100, "computeThousandths": 1000}]}});
    let pod = |name: &str, cores: u32, gpus: u32, annotations| {
        let requests = json!({"cpu": cores.to_string(), "nvidia.com/gpu": gpus.to_string()});
        let pod = json!({"metadata": {"name": name, "uid": name, "annotations": annotations}, "spec": {"nodeName": host.or((gpus == 0).then_some("ash")),
                "containers": [{"name": "main", "resources": {"limits": requests, "requests": requests}}]}});
        Arc::new(serde_json::from_value(pod).unwrap())
    };
    let pods = vec![
        pod(
            "oak",
            cores,
            1,
            json!(host.map(|_| json!({"aliquot.dev/assignment": record.to_string()}))),
        ),
        pod("web", plain_cores, 0, json!({})),
    ];
    let snapshot = Snapshot::new(
        vec![Arc::new(serde_json::from_value(node).unwrap())],
        pods,
        Vec::new(),
        Vec::new(),
    );
    let overview = Overview::new(&snapshot, &Default::default());
    Stranded::problem(&overview.stranded, 3).map(|it| it.to_string())
}

#[test]
fn idle_cards_are_counted_as_far_as_the_usual_pod_finds_no_cpu_and_the_remedy_fits_the_cause() {
    assert_eq!(problem(8, 0), None);
    let (hungry, crowded) = (problem(16, 0).unwrap(), problem(8, 1).unwrap());
    assert!(
        hungry.starts_with("2 idle GPUs are stranded, with too little CPU left on ash"),
        "{hungry}"
    );
    assert!(crowded.starts_with("1 idle GPU is stranded"), "{crowded}");
    assert_eq!([hungry, crowded].map(|it| it.contains("podsWithoutGpus")), [false, true]);
}

#[test]
fn while_no_gpu_pod_runs_those_that_wait_say_what_is_usual() {
    assert_eq!(problem_with(None, 8, 0), None);
    let problem = problem_with(None, 8, 30).unwrap();
    assert!(problem.starts_with("4 idle GPUs are stranded"), "{problem}");
}
