//! What autoscalers are told, and what the real Cluster Autoscaler makes of it.

use std::path::Path;

use aliquot_cluster::autoscaling::protection::KEYS;
use aliquot_cluster::autoscaling::stand_in::NO_SCALE_UP;
use aliquot_model::{Inventory, Record};
use aliquot_sim::Machine;
use serde_json::{Value, json};
use xtask::cluster::{NODE, Setup};
use xtask::shell::Run;
use xtask::tools;

use crate::pods::{self, deployment, simple};
use crate::testbed::{AS_SCHEDULER, Testbed, setup};

const QUARTER: &str = "nvidia.com/gpumem=6000";

/// It has a pool of eight-card nodes, which is at zero. The inventory is that of such a node.
fn start() -> (Testbed, Inventory) {
    let pool = "name=a10 nodeSelector.pool=a10 cpu=64 memory=256Gi \
                gpus[0].product=A10 gpus[0].memory=24000Mi gpus[0].count=8";
    let values = pool.split(' ').map(|it| format!("autoscaling.pools[0].{it}")).collect();
    let machine = Machine::default().with_nvidia("NVIDIA A10", 24000, &[0, 1, 2, 3, 4, 5, 6, 7]);
    let testbed = Testbed::without_node(&Setup { values, ..setup(machine) });
    let inventory = testbed.inventory();
    testbed.kubectl(&["delete", "node", NODE]).unwrap();
    let status = json!({"capacity": {"cpu": 4, "memory": "9Gi", "pods": 110}, "conditions": [{"type": "Ready", "status": "True"}]});
    let system = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "system"}, "status": status});
    testbed.apply(&system.to_string()).unwrap();
    (testbed, inventory)
}

/// Pods that no node could help. They are more than a node has slots for.
fn add_hopeless_pods(testbed: &Testbed) {
    let quota = json!({"apiVersion": "v1", "kind": "ResourceQuota", "spec": {"hard": {"limits.nvidia.com/gpumem": 5000}},
        "metadata": {"name": "cap", "namespace": "kube-public"}});
    let mut capped = deployment(90, &simple("capped", QUARTER));
    capped["metadata"]["namespace"] = json!("kube-public");
    let mut homeless = simple("homeless", "nvidia.com/gpu=8 nvidia.com/gpumem=24000");
    homeless["spec"]["volumes"] =
        json!([{"name": "it", "persistentVolumeClaim": {"claimName": "none"}}]);
    testbed
        .apply(&pods::list(&[quota, capped, homeless, simple("huge", "nvidia.com/gpumem=24001")]))
        .unwrap();
}

/// Does what the kubelet and the agent of a new node would.
fn boot(testbed: &Testbed, node: &str, inventory: &Inventory) {
    let slots = json!({"nvidia.com/gpu": "80", "nvidia.com/gpumem": "1G"});
    let metadata = json!({"labels": {"kubernetes.io/hostname": node}, "annotations": {Inventory::NAME: inventory.encode()}});
    let patch = json!({"metadata": metadata, "status": {"capacity": slots, "allocatable": slots}});
    testbed
        .kubectl(&["patch", "node", node, "--subresource=status", "-p", &patch.to_string()])
        .unwrap();
}

fn items(testbed: &Testbed, arguments: &[&str]) -> Vec<Value> {
    serde_json::from_value(testbed.get(arguments).unwrap()["items"].take()).unwrap()
}

fn await_stand_ins(testbed: &Testbed, count: usize) -> Vec<Value> {
    let look = || {
        let all = items(testbed, &["pods", "-n=aliquot", "-l=aliquot.dev/stand-in=a10"]);
        let is_marked = |it: &Value| it["status"]["conditions"][0]["reason"] == "Unschedulable";
        Ok(Some(all).filter(|all| all.len() == count && all.iter().all(is_marked)))
    };
    testbed.until(&format!("{count} stand-ins"), look).unwrap()
}

fn await_placed(testbed: &Testbed, count: usize) {
    let is_placed = |it: &&Value| it["spec"]["nodeName"].is_string();
    testbed.await_pods(&format!("{count} pods to be placed"), |all| {
        all.iter().filter(is_placed).count() == count
    });
}

fn await_protection(testbed: &Testbed, node: &str, value: Option<&str>) {
    let look = || {
        let annotations = testbed.get(&["node", node])?["metadata"]["annotations"].take();
        Ok(KEYS.iter().all(|key| annotations[key].as_str() == value).then_some(()))
    };
    testbed.until(&format!("the protection of {node} to be {value:?}"), look).unwrap();
}

/// No kubelet is there to end them.
fn remove(testbed: &Testbed, name: &str) {
    testbed.kubectl(&["delete", "deployment", name]).unwrap();
    let is_gone = || {
        let deleted = testbed.kubectl(&["delete", "pods", "--force", &format!("-l=app={name}")])?;
        Ok(deleted.starts_with("No resources").then_some(()))
    };
    testbed.until("its pods to go", is_gone).unwrap();
}

#[test]
fn waiting_shares_get_a_stand_in_for_each_node_and_a_node_is_protected_while_it_has_any() {
    let (testbed, inventory) = start();
    add_hopeless_pods(&testbed);
    testbed.apply(&deployment(40, &simple("shares", QUARTER)).to_string()).unwrap();
    await_stand_ins(&testbed, 2);
    testbed.apply(&simple("whole", "nvidia.com/gpu=9").to_string()).unwrap();
    let delay =
        |pod| testbed.get(&["pod", pod]).unwrap()["metadata"]["annotations"][NO_SCALE_UP.0].take();
    assert_eq!(["huge", "whole"].map(delay), [json!(NO_SCALE_UP.1), Value::Null]);

    let share =
        testbed.kubectl(&["get", "pods", "-l=app=shares", "-o=jsonpath={.items[0].metadata.name}"]);
    for (pod, said) in
        [(&*share.unwrap(), "asks the autoscaler for a node"), ("huge", "Nor could an empty node")]
    {
        testbed.await_output(&format!("explain {pod}"), |it| it.contains(said));
    }

    testbed.add_node("birch", json!({}));
    testbed.kubectl(&["label", "node", "birch", "pool=a10"]).unwrap();
    boot(&testbed, "birch", &inventory);
    await_protection(&testbed, "birch", Some("true"));
    let excludes_birch = || Ok(await_stand_ins(&testbed, 1)[0]["spec"].to_string().find("birch"));
    testbed.until("the stand-in to keep off the full node", excludes_birch).unwrap();
    for change in ["label node birch team=a", "annotate node birch note=a", "cordon birch"] {
        let refusal = testbed.shell(&format!("kubectl {change} {AS_SCHEDULER} 2>&1 || true"));
        assert!(refusal.contains("may change only the annotations"), "{refusal}");
    }

    remove(&testbed, "shares");
    await_stand_ins(&testbed, 0);
    await_protection(&testbed, "birch", None);
}

fn start_autoscaler(testbed: &Testbed) {
    let size = json!({"cpu": "64", "memory": "256Gi", "pods": "110", "nvidia.com/gpu": "8"});
    let template = json!({"apiVersion": "v1", "kind": "Node",
        "metadata": {"name": "a10", "labels": {"pool": "a10", "zone": "east"}, "annotations": {"cluster-autoscaler.kwok.nodegroup/max-count": "9"}},
        "status": {"capacity": size, "allocatable": size, "conditions": [{"type": "Ready", "status": "True"}]}});
    let config = json!({"apiVersion": "v1alpha1", "readNodesFrom": "configmap", "nodegroups": {"fromNodeLabelKey": "pool"},
        "nodes": {"skipTaint": true, "gpuConfig": {"gpuLabelKey": "pool", "availableGPUTypes": {"a10": {}}}},
        "configmap": {"name": "kwok-provider-templates"}});
    let map = |name: &str, key: &str, text: String| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("kwok-provider-{name}")}, "data": {key: text}});
    let maps = [
        map("config", "config", config.to_string()),
        map("templates", "templates", pods::list(&[template])),
    ];
    testbed.apply(&pods::list(&maps)).unwrap();
    // Only its clocks are changed.
    let script = "KWOK_PROVIDER_MODE=local POD_NAMESPACE=default exec $0 --kubeconfig=$KUBECONFIG --v=2 \
        --cloud-provider=kwok --leader-elect=false --address=127.0.0.1:8085 --scan-interval=1s \
        --scale-down-unneeded-time=10s --scale-down-delay-after-add=0s --unremovable-node-recheck-timeout=2s";
    let program = tools::own_program("cluster-autoscaler").unwrap();
    testbed.start_component(Path::new("sh"), &["-c", script, program.to_str().unwrap()]).unwrap();
}

#[test]
#[ignore = "it needs Cluster Autoscaler, built with its kwok provider"]
fn the_real_cluster_autoscaler_adds_the_nodes_that_shares_need_and_removes_only_empty_ones() {
    let (testbed, inventory) = start();
    add_hopeless_pods(&testbed);
    start_autoscaler(&testbed);
    let nodes = || -> Vec<String> {
        items(&testbed, &["nodes", "-l=pool"]).iter().map(|it| pods::name(it).to_owned()).collect()
    };
    let grow = |name, replicas, limits, others: &[Value], placed| {
        let before = nodes();
        let all = [&[deployment(replicas, &simple(name, limits))], others].concat();
        testbed.apply(&pods::list(&all)).unwrap();
        let new = || Ok(nodes().into_iter().find(|it| !before.contains(it)));
        let node = testbed.until("a new node", new).map_err(|_| testbed.log("sh")).unwrap();
        boot(&testbed, &node, &inventory);
        await_placed(&testbed, placed);
        await_stand_ins(&testbed, 0);
        assert_eq!(nodes().len(), before.len() + 1, "{}", testbed.log("sh").unwrap());
        node
    };
    // These get a stand-in of their own, which can share the node.
    let mut picky = simple("picky", "nvidia.com/gpumem=1000");
    picky["spec"]["nodeSelector"] = json!({"zone": "east"});
    let first = grow("shares", 30, QUARTER, &[deployment(1, &picky)], 31);
    // These seem to fit into the slots of any node, and leave their own 10 % used.
    let full = [
        grow("whole", 8, "nvidia.com/gpu=1", &[], 39),
        grow("more", 8, "nvidia.com/gpu=1", &[], 47),
    ];

    // The autoscaler would imagine these on an empty node, and keep it for them.
    testbed.shell("kubectl delete pod huge; kubectl delete deployment capped -n kube-public");
    // By the time that this one goes, the others have seemed unneeded for longer.
    remove(&testbed, "picky");
    remove(&testbed, "shares");
    testbed
        .until("the emptied node to go", || Ok((!nodes().contains(&first)).then_some(())))
        .unwrap();
    assert_eq!(nodes().len(), 2);
    assert!(testbed.pods().unwrap().iter().all(|it| it["metadata"]["deletionTimestamp"].is_null()));
    await_placed(&testbed, 16);

    // It is the annotation that keeps them.
    let lift = format!("{}=false", KEYS[0]);
    testbed
        .command("kubectl")
        .args(["annotate", "--overwrite", "node", &full[0], &lift])
        .read()
        .unwrap();
    testbed.await_pods("a full node to be drained", |all| {
        all.iter().any(|it| it["metadata"]["deletionTimestamp"].is_string())
    });
}
