//! Does by hand what a kubelet would do for the chart: it runs the scheduler's two containers as
//! plain processes, and shows the machine's cards on a Node.

use std::fs;
use std::process::Command;

use aliquot_model::{Inventory, Record};
use anyhow::Context;
use serde_json::{Value, json};

use super::{Cluster, NAMESPACE, NODE, Setup};
use crate::shell::Run;

/// The address of the cluster's own loopback, from `tests/rig/cluster.sh`.
const NODE_IP: &str = "10.200.0.1";

pub fn stand_in(cluster: &Cluster, setup: &Setup) -> anyhow::Result<()> {
    let directory = cluster.rig.directory();
    let chart = |kind| cluster.get(&[kind, "aliquot-scheduler", "--namespace", NAMESPACE]);

    let kubeconfig = cluster.schedulers_kubeconfig()?;
    let mut container = chart("deployment")?["spec"]["template"]["spec"]["containers"][0].take();
    let (arguments, variables) = (container["args"].take(), container["env"].as_array());
    let variable = |it: &Value| Some(format!("{}={}", it["name"].as_str()?, it["value"].as_str()?));
    let mut aliquot = cluster.rig.command("start");
    aliquot.arg("env").args(variables.into_iter().flatten().filter_map(variable));
    aliquot.arg(format!("KUBECONFIG={}", kubeconfig.display())).arg(&setup.binary);
    aliquot.args(serde_json::from_value::<Vec<String>>(arguments)?).read()?;

    let config = chart("configmap")?["data"]["config.yaml"].take();
    let connection = format!("clientConnection:\n  kubeconfig: {}", kubeconfig.display());
    let file = directory.join("scheduler.yaml");
    fs::write(
        &file,
        config.as_str().context("no scheduler config")?.replace("clientConnection:", &connection),
    )?;
    cluster
        .rig
        .command("start")
        .args(["kube-scheduler", "--secure-port=0", "--config"])
        .arg(file)
        .read()?;

    let root = directory.join("machine");
    setup.machine.write(&root, aliquot_sim::Nodes::Plain)?;
    let mut discover = Command::new(&setup.binary);
    aliquot_sim::attach(discover.args(["discover", "-o", "json"]), &root)?;
    let inventory = discover.read()?;
    let mut allocatable = json!({"cpu": 64, "memory": "256Gi", "pods": 110});
    for device in Inventory::decode(&inventory)?.devices {
        let of_vendor = format!("{}.com/gpu", device.vendor.name().to_lowercase());
        let slots = &mut allocatable
            [device.offered_profile().map_or(of_vendor, |it| it.resource(device.vendor))];
        *slots = (slots.as_u64().unwrap_or(0) + u64::from(device.slots)).into();
    }
    let node = json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {"name": NODE, "annotations": {Inventory::NAME: inventory}},
        "status": {"capacity": allocatable},
    });
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"name": "by-hand", "namespace": NAMESPACE, "labels": {"kubernetes.io/service-name": "aliquot"}},
        "endpoints": [{"addresses": [NODE_IP]}], "ports": [{"name": "webhook", "port": 8443}],
    });
    // Before 1.34, the API server finds a webhook by these and not by slices.
    let endpoints = json!({
        "apiVersion": "v1", "kind": "Endpoints", "metadata": {"name": "aliquot", "namespace": NAMESPACE},
        "subsets": [{"addresses": [{"ip": NODE_IP}], "ports": slice["ports"]}],
    });
    let all = json!({"apiVersion": "v1", "kind": "List", "items": [node, slice, endpoints]});
    cluster.apply(&all.to_string())
}

/// The webhook answers sooner, and the scheduler's state starts afresh when the replica takes the lead.
pub fn await_lead(cluster: &Cluster) -> anyhow::Result<()> {
    let token = cluster.token("metrics")?;
    cluster.until("the scheduler to lead", || {
        let metrics = cluster.get_over_tls("127.0.0.1:9395", "/metrics", Some(&token))?;
        Ok(metrics.contains("\naliquot_scheduler_leader 1").then_some(()))
    })
}
