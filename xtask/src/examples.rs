//! Applies `examples/` to a cluster, as the demo and a test both do.

use std::fs;
use std::path::PathBuf;

use aliquot_sim::Machine;
use serde_json::Value;

use crate::cluster::Cluster;

pub fn directory() -> PathBuf {
    crate::project().join("examples")
}

pub fn machine() -> anyhow::Result<Machine> {
    Machine::from_file(&directory().join("machines/workstation.json"))
}

/// All but the Fleet, in order.
pub fn manifests() -> anyhow::Result<Vec<PathBuf>> {
    let mut files: Vec<_> =
        fs::read_dir(directory())?.flatten().map(|entry| entry.path()).collect();
    files.retain(|file| {
        file.extension().is_some_and(|it| it == "yaml") && !file.ends_with("fleet.yaml")
    });
    files.sort();
    Ok(files)
}

/// kube-scheduler's account of why a pod has no node.
pub fn why_waiting(pod: &Value) -> Option<&str> {
    let mut conditions = pod["status"]["conditions"].as_array()?.iter();
    conditions.find(|condition| condition["reason"] == "Unschedulable")?["message"].as_str()
}

/// Lets each file's pods be placed before the next file, and returns the pods once they run.
pub fn apply(cluster: &Cluster) -> anyhow::Result<Vec<Value>> {
    cluster.until("the node to offer both vendors' cards", || {
        let node = cluster.get(&["node", crate::cluster::NODE])?;
        let offers =
            |resource| node["status"]["allocatable"][resource].as_str().is_some_and(|it| it != "0");
        Ok(["nvidia.com/gpu", "amd.com/gpu"].into_iter().all(offers).then_some(()))
    })?;
    let mut expected = 0;
    let settled = |expected: u64, is_done: &dyn Fn(&Value) -> bool| {
        cluster.until("the examples' pods", || {
            let pods = cluster.pods()?;
            let done = pods.iter().filter(|pod| is_done(pod) || why_waiting(pod).is_some()).count();
            Ok((done as u64 == expected).then_some(pods))
        })
    };
    for file in manifests()? {
        let applied = cluster.kubectl(&["apply", "-o=json", "-f", &file.to_string_lossy()])?;
        expected +=
            serde_json::from_str::<Value>(&applied)?["spec"]["replicas"].as_u64().unwrap_or(1);
        settled(expected, &|pod| pod["spec"]["nodeName"].is_string())?;
    }
    settled(expected, &|pod| cluster.no_node.is_some() || pod["status"]["phase"] == "Running")
}
