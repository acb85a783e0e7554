//! The kinds of operators, and what is left out.

use serde_json::{Value, json};

use crate::{cards, fleet, plan, pods};

fn gpus(count: u32) -> Value {
    json!({"limits": {"nvidia.com/gpu": count}})
}

fn template(count: u32) -> Value {
    json!({"spec": {"containers": [{"name": "node", "resources": gpus(count)}]}})
}

fn object(version: &str, kind: &str, spec: Value) -> String {
    json!({"apiVersion": version, "kind": kind, "metadata": {"name": "it"}, "spec": spec})
        .to_string()
}

#[test]
fn each_kind_has_the_pods_that_its_operator_would_make() {
    let ray = json!({"headGroupSpec": {"template": template(0)}, "workerGroupSpecs": [
        {"groupName": "a", "replicas": 9, "maxReplicas": 1, "numOfHosts": 2, "template": template(1)},
        {"groupName": "b", "minReplicas": 1, "template": template(2)}]});
    let roles = json!({"Master": {"template": template(1)}, "Worker": {"replicas": 2, "template": template(2)}});
    let jobs = json!([{"name": "node", "replicas": 2, "template": {"spec": {"parallelism": 5, "completions": 1, "template": template(3)}}}]);
    let trainer = |kind, spec| object("trainer.kubeflow.org/v1alpha1", kind, spec);
    let runtime = trainer(
        "ClusterTrainingRuntime",
        json!({"mlPolicy": {"numNodes": 2}, "template": {"spec": {"replicatedJobs": jobs}}}),
    );
    let train = |own| trainer("TrainJob", json!({"runtimeRef": {"name": "it"}, "trainer": own}));
    let leaders = json!({"replicas": 2, "leaderWorkerTemplate": {"size": 2, "leaderTemplate": template(1), "workerTemplate": template(2)}});
    let served = json!({"predictor": {"minReplicas": 2, "model": {"resources": gpus(1)}}, "transformer": {"containers": [{"image": "x"}]}});
    for (manifest, expected) in [
        (object("ray.io/v1", "RayCluster", ray.clone()), "head-0:0 a-0:1 a-1:1 b-0:2"),
        (
            object("ray.io/v1", "RayJob", json!({"rayClusterSpec": ray})),
            "head-0:0 a-0:1 a-1:1 b-0:2",
        ),
        (
            object("kubeflow.org/v1", "PyTorchJob", json!({"pytorchReplicaSpecs": roles})),
            "master-0:1 worker-0:2 worker-1:2",
        ),
        (train(json!({"numNodes": 1, "resourcesPerNode": gpus(2)})), "node-0:2"),
        (format!("{}\n---\n{runtime}", train(json!({}))), "node-0:3 node-1:3"),
        (
            format!("{runtime}\n---\n{}", train(json!({"resourcesPerNode": gpus(1)}))),
            "node-0:1 node-1:1",
        ),
        (
            object("jobset.x-k8s.io/v1alpha2", "JobSet", json!({"replicatedJobs": jobs})),
            "node-0:3 node-1:3",
        ),
        (
            object("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", leaders),
            "leader-0:1 leader-1:1 worker-0:2 worker-1:2",
        ),
        (
            object("serving.kserve.io/v1beta1", "InferenceService", served),
            "predictor-0:1 predictor-1:1 transformer-0:0",
        ),
    ] {
        let spell = |pod: &Value| {
            let cards = pod["containers"]
                .as_object()
                .unwrap()
                .values()
                .flat_map(|it| it.as_array().unwrap());
            format!("{}:{}", pod["name"].as_str().unwrap().trim_start_matches("it-"), cards.count())
        };
        let all = pods("", &[&fleet(json!({"ash": cards(8, 1000)})), &manifest]);
        assert_eq!(Vec::from_iter(all.iter().map(spell)).join(" "), expected, "{manifest}");
    }
}

#[test]
fn whatever_is_skipped_and_asks_for_gpus_is_named() {
    let documents = [
        object("example.com/v1", "Notebook", json!({"template": template(1)})),
        object("v1", "Service", json!({})),
        object("batch/v1", "Job", json!({"suspend": true, "template": template(1)})),
        object(
            "batch/v1",
            "CronJob",
            json!({"suspend": true, "jobTemplate": {"spec": {"template": template(0)}}}),
        ),
        object(
            "trainer.kubeflow.org/v1alpha1",
            "TrainJob",
            json!({"runtimeRef": {"name": "gone"}}),
        ),
    ];
    let (status, json, remarks) = plan(documents.join("\n---\n"));
    let kinds: Vec<_> = json["skipped"].as_array().unwrap().iter().map(|it| &it["kind"]).collect();
    assert_eq!((status, json!(kinds)), (0, json!(["Notebook", "Job", "TrainJob"])));
    for note in [
        "the Job default/it asks for GPUs, and is NOT counted, as it is suspended",
        "the kind \"Service\"",
        "the CronJob it",
    ] {
        assert!(remarks.contains(note), "{remarks}");
    }
}

#[test]
fn the_manuals_workloads_fit_as_their_pages_say() {
    for (page, expected) in [("vllm", 2), ("jupyter", 1), ("training", 4)] {
        let text =
            std::fs::read_to_string(format!("{}/../../docs/{page}.md", env!("CARGO_MANIFEST_DIR")))
                .unwrap();
        let blocks = text.split("```yaml\n").skip(1).filter_map(|it| it.split("```").next());
        let manifests: Vec<_> = blocks.filter(|it| it.starts_with("apiVersion")).collect();
        let nodes = fleet(json!({"ash": cards(8, 81920), "birch": cards(8, 81920)}));
        let (status, json, remarks) = plan(format!("{nodes}\n---\n{}", manifests.join("---\n")));
        let placed = json["pods"].as_array().unwrap().iter().filter(|it| it["node"].is_string());
        let is_clean = remarks.lines().all(|it| it.contains("skipped the kind"));
        assert!(status == 0 && is_clean && placed.count() == expected, "{page}: {json}\n{remarks}");
    }
}
