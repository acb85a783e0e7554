//! Writes a cordon, or lifts one.

use aliquot_cluster::{cordon, node};
use anyhow::{anyhow, bail};
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;

use super::client::plain;

const ATTEMPTS: u32 = 10;

/// Returns whether anything changed. `card` is an index or an id.
pub async fn set_cordon(
    client: &Client,
    name: &str,
    card: &str,
    is_on: bool,
) -> anyhow::Result<bool> {
    let (nodes, change) =
        (Api::<Node>::all(client.clone()), if is_on { cordon::add } else { cordon::lift });
    for _ in 0..ATTEMPTS {
        let node = nodes.get_metadata(name).await.map_err(|error| anyhow!(plain(&error)))?.metadata;
        let edits = change(&node, &node::inventory(&node)?, card)
            .map_err(|error| anyhow!("node {name}: {error}"))?;
        if edits.is_empty() {
            return Ok(false);
        }
        // With the version, so that a cordon which someone adds meanwhile is not lost.
        let patch =
            json!({"metadata": {"resourceVersion": node.resource_version, "annotations": edits}});
        match nodes.patch_metadata(name, &PatchParams::default(), &Patch::Merge(patch)).await {
            Err(kube::Error::Api(status)) if status.is_conflict() => {}
            written => return written.map(|_| true).map_err(|error| anyhow!(plain(&error))),
        }
    }
    bail!("node {name} kept changing; try again")
}
