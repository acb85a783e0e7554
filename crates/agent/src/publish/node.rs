//! Changes a Node's labels, annotations and resources.

use aliquot_model::{NodeReport, Record};
use anyhow::Context;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::{Value, json};

use crate::context::Agent;
use crate::reconcile::node::{Changes, NodeUpdate};

pub async fn set_metadata(
    client: &Client,
    node: &Node,
    labels: &Changes,
    annotations: &Changes,
) -> anyhow::Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"labels": labels, "annotations": annotations}}));
    let (nodes, name) = (Api::<Node>::all(client.clone()), node.name_any());
    let patched = nodes.patch_metadata(&name, &PatchParams::default(), &patch).await;
    patched.map(drop).with_context(|| format!("writing the labels and the inventory of {name}"))
}

pub async fn set_resources(
    client: &Client,
    node: &Node,
    resources: &Changes,
) -> anyhow::Result<()> {
    if resources.is_empty() {
        return Ok(());
    }
    let patch: Patch<Value> =
        Patch::Merge(json!({"status": {"capacity": resources, "allocatable": resources}}));
    let (nodes, name) = (Api::<Node>::all(client.clone()), node.name_any());
    let patched = nodes.patch_status(&name, &PatchParams::default(), &patch).await;
    patched.map(drop).with_context(|| format!("writing the resources of {name}"))
}
pub async fn write(agent: &Agent, node: &Node, update: NodeUpdate) -> anyhow::Result<()> {
    set_resources(&agent.client, node, &update.resources).await?;
    if !update.annotations.is_empty() {
        set_metadata(&agent.client, node, &update.labels, &update.annotations).await?;
        let report = update.annotations.get(NodeReport::NAME).and_then(Option::as_deref);
        tracing::info!(report, "published the inventory and the labels");
    }
    for (kind, reason, note) in update.events {
        super::events::about(agent, &node.object_ref(&()), kind, reason, &note).await?;
    }
    Ok(())
}
