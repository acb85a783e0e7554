//! Changes a Node's labels, annotations and resources.

use std::collections::BTreeMap;

use anyhow::Context;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

pub fn capacity(node: &Node) -> impl Iterator<Item = (&str, &str)> {
    let listed = node.status.iter().flat_map(|status| status.capacity.iter().flatten());
    listed.map(|(name, amount)| (name.as_str(), amount.0.as_str()))
}

/// `None` removes the entry.
pub type Changes<'a> = BTreeMap<&'a str, Option<&'a str>>;

pub async fn set_metadata(
    client: &Client,
    node: &Node,
    labels: &Changes<'_>,
    annotations: Changes<'_>,
) -> anyhow::Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"labels": labels, "annotations": annotations}}));
    let (nodes, name) = (Api::<Node>::all(client.clone()), node.name_any());
    let patched = nodes.patch_metadata(&name, &PatchParams::default(), &patch).await;
    patched.map(drop).with_context(|| format!("writing the labels and the inventory of {name}"))
}

pub async fn set_resources(
    client: &Client,
    node: &Node,
    resources: Changes<'_>,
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
