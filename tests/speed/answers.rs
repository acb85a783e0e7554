//! How long the inspector takes over an answer, on 5,000 nodes and 100,000 pods. It runs in one
//! process, from the mirror's objects to the decoded JSON, so the API server's proxy is left out.

use std::sync::Arc;
use std::time::Instant;

use aliquot_cluster::rules::Rules;
use aliquot_cluster::snapshot::{Snapshot, Statuses};
use aliquot_inspect::fleet::{Fleet, Query, Request, Subject};
use aliquot_inspect::overview::Digests;
use aliquot_model::fixtures::cards;
use aliquot_model::{Inventory, LiveUsage, Record};
use aliquot_plan::{Question, Readings};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{from_value, json};
use xtask::shell::say;

const NODES: usize = 5000;
const PODS_A_NODE: usize = 20;
const RUNS: usize = 5;

/// With `at` it runs, and is one of ten of a Deployment.
fn pod(at: Option<usize>, memory: usize) -> anyhow::Result<Pod> {
    let number = at.unwrap_or(NODES * PODS_A_NODE);
    let grant = json!({"id": (number % PODS_A_NODE % 8).to_string(), "memoryMiB": memory, "computeThousandths": 0});
    let record = at.map(|_| json!({"aliquot.dev/assignment": json!({"version": 1, "containers": {"main": [grant]}}).to_string()}));
    let set = format!("app-{}-5d8f", number / 10);
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": set, "uid": set, "controller": true});
    let limits =
        json!({"cpu": 2, "memory": "8Gi", "nvidia.com/gpu": 1, "nvidia.com/gpumem": memory});
    Ok(from_value(
        json!({"metadata": {"namespace": format!("team-{}", number / 10 % 100), "name": format!("{set}-{number}"),
            "uid": number.to_string(), "annotations": record, "labels": {"app": set, "pod-template-hash": "5d8f"}, "ownerReferences": [owner]},
        "spec": {"nodeName": at.map(|it| format!("node-{}", it / PODS_A_NODE)), "containers": [{"name": "main", "resources": {"limits": limits}}]}}),
    )?)
}

pub fn run() -> anyhow::Result<()> {
    let node = |at| {
        let annotations = json!({Inventory::NAME: cards(&[40000; 8]).encode()});
        let allocatable = json!({"cpu": "96", "memory": "768Gi", "pods": "110"});
        from_value(
            json!({"metadata": {"name": format!("node-{at}"), "annotations": annotations}, "status": {"allocatable": allocatable}}),
        )
    };
    let nodes: Vec<Arc<_>> = (0..NODES).map(node).collect::<Result<_, _>>()?;
    let running =
        (0..NODES * PODS_A_NODE).map(|at| pod(Some(at), 9000 + at * 7919 % 9 * 500).map(Arc::new));
    let (pods, waiting) = (running.collect::<anyhow::Result<Vec<_>>>()?, pod(None, 30000)?);
    let statuses: Statuses =
        (0..NODES).map(|at| (format!("node-{at}"), Ok(LiveUsage::default()))).collect();
    let (rules, digests, readings) =
        (&Rules::default(), &mut Digests::default(), &mut Readings::default());
    let snapshot = || Snapshot::new(nodes.clone(), pods.clone(), Vec::new(), Vec::new());
    let time = |title: &str, answer: &mut dyn FnMut() -> anyhow::Result<()>| {
        let run = |_| {
            let began = Instant::now();
            answer().map(|()| began.elapsed().as_secs_f64())
        };
        // The inspector reads what has changed before anyone asks, as the first run does here.
        let mut times = (0..=RUNS).map(run).collect::<anyhow::Result<Vec<_>>>()?.split_off(1);
        times.sort_by(f64::total_cmp);
        say(format_args!("| {title} | {:.2} s |", times[RUNS / 2]));
        anyhow::Ok(())
    };
    for (title, subject, tenant) in [
        ("top pods, of 1,000", Subject::Pods, Some("team-7")),
        ("top nodes", Subject::Totals, None),
        ("top, as a tenant", Subject::Cards, Some("team-7")),
        ("top, with every pod", Subject::Cards, None),
    ] {
        let request =
            Request { query: &Query { subject, ..Query::default() }, tenant, picked: None };
        time(title, &mut || {
            let fleet = request.finish(request.begin(&snapshot(), rules, digests), &statuses);
            Ok(serde_json::from_str::<Fleet>(&serde_json::to_string(&fleet)?).map(drop)?)
        })?;
    }
    for (title, pod) in
        [("explain, of a running pod", &*pods[7]), ("explain, of a waiting pod", &waiting)]
    {
        time(title, &mut || {
            let question = Question { snapshot: &snapshot(), rules, pod, is_tenants: false };
            aliquot_inspect::explain::explain(question, readings).map(drop)
        })?;
    }
    Ok(())
}
