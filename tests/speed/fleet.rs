//! Nodes of eight linked cards and their pods, with both Aliquot's records and HAMi's.

use std::ops::Range;

use aliquot_model::{
    Assignment, Compute, Device, DeviceId, Grant, Index, Inventory, Link, LinkKind, Minor, Record,
    Share, Vendor,
};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use kube::api::{PostParams, Request};
use serde_json::{Value, json};
use xtask::workload::Shape;

pub const PODS_PER_NODE: usize = 20;
const PRODUCT: &str = "NVIDIA A100-SXM4-40GB";

pub fn node_name(at: usize) -> String {
    format!("gpu-{at:04}.eu-west.internal")
}

fn device(node: usize, card: u32) -> Device {
    let address = |card: u32| format!("0000:{:02x}:00.0", 16 + card);
    let link = |to| Link { to: address(to), kind: LinkKind::Nvswitch, count: Some(12) };
    let id = DeviceId(format!("GPU-{node:08x}-5a1d-4e57-9c3b-{card:012x}"));
    Device {
        pci: Some(address(card)),
        numa: Some(card / 4),
        links: (0..8).filter(|other| *other != card).map(link).collect(),
        ..Device::new(id, Vendor::Nvidia, Index(card), Minor(card), PRODUCT.into(), Shape::CARD)
    }
}

fn node(at: usize) -> Value {
    let inventory = Inventory { devices: (0..8).map(|card| device(at, card)).collect() };
    let for_hami = |it: &Device| {
        json!({"id": it.id, "index": it.index, "count": it.slots, "devmem": it.memory, "devcore": 100,
            "type": it.product, "numa": it.numa, "mode": "hami-core", "health": true})
    };
    let annotations = json!({
        Inventory::NAME: inventory.encode(),
        "hami.io/node-nvidia-register": Value::from_iter(inventory.devices.iter().map(for_hami)).to_string(),
        // With no handshake under way, HAMi would first write to every Node.
        "hami.io/node-handshake": "Requesting_2999-01-01 00:00:00",
    });
    let capacity = json!({"cpu": 96, "memory": "768Gi", "pods": 110, "nvidia.com/gpu": 80, "nvidia.com/gpumem": "1G"});
    json!({"metadata": {"name": node_name(at), "annotations": annotations}, "status": {"capacity": capacity}})
}

fn pod(name: String, Shape { millicores, cards, thousandths }: Shape) -> Value {
    let limits = json!({"cpu": format!("{millicores}m"), "memory": "8Gi", "nvidia.com/gpu": cards,
        "nvidia.com/gpumem": Shape::memory(thousandths)});
    let labels = json!({"app": format!("model-{millicores}"), "team": "inference", "pod-template-hash": "6648f9cdd7"});
    json!({"metadata": {"name": name, "labels": labels}, "spec": {"terminationGracePeriodSeconds": 0,
        "containers": [{"name": "main", "image": "none", "resources": {"limits": limits}}]}})
}

/// Up to three on each card but the last, of sizes that leave hardly two nodes alike.
fn resident(at: usize) -> Value {
    let shape = Shape::nth(at);
    let thousandths = 100 + (shape.thousandths + at / 7 * 30) % 240;
    let (node, memory) = (at / PODS_PER_NODE, Shape::memory(thousandths));
    let id = device(node, (at % PODS_PER_NODE % 7).try_into().unwrap_or(0)).id;
    let for_hami = format!("{id},NVIDIA,{},0:;", memory.0);
    let share = Share { memory, compute: Compute::NONE, ..Share::whole(&device(0, 0)) };
    let assignment = Assignment { containers: [("main".into(), vec![Grant { id, share }])].into() };
    let mut pod = pod(format!("resident-{at}"), Shape { cards: 1, thousandths, ..shape });
    pod["spec"]["nodeName"] = node_name(node).into();
    pod["metadata"]["annotations"] = json!({Assignment::NAME: assignment.encode(),
        "hami.io/vgpu-node": node_name(node), "hami.io/vgpu-devices-allocated": for_hami});
    pod
}

async fn create(
    client: &Client,
    path: &str,
    objects: impl Iterator<Item = Value>,
) -> anyhow::Result<Vec<String>> {
    let post = async |object: Value| {
        let request =
            Request::new(path).create(&PostParams::default(), object.to_string().into())?;
        anyhow::Ok(client.request_text(request).await?)
    };
    stream::iter(objects).map(post).buffered(16).try_collect().await
}

const PODS: &str = "/api/v1/namespaces/default/pods";

pub async fn add_nodes(client: &Client, nodes: Range<usize>) -> anyhow::Result<()> {
    create(client, "/api/v1/nodes", nodes.map(node)).await.map(drop)
}

pub async fn fill(client: &Client, nodes: Range<usize>) -> anyhow::Result<()> {
    let pods = nodes.start * PODS_PER_NODE..nodes.end * PODS_PER_NODE;
    create(client, PODS, pods.map(resident)).await.map(drop)
}

/// Pods of one card each, that wait for the scheduler of this name.
pub fn waiting(scheduler: &str, count: usize) -> impl Iterator<Item = Value> {
    let shape = |at| Shape { cards: 1, ..Shape::nth(at) };
    (0..count).map(move |at| routed(scheduler, format!("{scheduler}-{at}"), shape(at)))
}

pub fn routed(scheduler: &str, name: String, shape: Shape) -> Value {
    let mut pod = pod(name, shape);
    pod["spec"]["schedulerName"] = scheduler.into();
    pod
}

pub async fn add_pods(
    client: &Client,
    pods: impl Iterator<Item = Value>,
) -> anyhow::Result<Vec<Pod>> {
    let created = create(client, PODS, pods).await?;
    Ok(created.iter().map(|text| serde_json::from_str(text)).collect::<Result<_, _>>()?)
}
