//! Writes a cordon or lifts one, and finds and evicts the pods behind it.

use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::view::NodeView;
use aliquot_cluster::{claim, cordon, node, pod};
use aliquot_model::Uid;
use anyhow::{anyhow, bail};
use itertools::Itertools;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::{EvictParams, ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::client::plain;

const ATTEMPTS: u32 = 10;

#[derive(Clone, Copy)]
pub enum Cordon<'a> {
    /// With its reason.
    On(Option<&'a str>),
    Off,
}

/// Returns whether anything changed. `card` is a name, an index or an id.
pub async fn set(
    client: &Client,
    name: &str,
    card: &str,
    cordon: Cordon<'_>,
) -> anyhow::Result<bool> {
    let nodes = Api::<Node>::all(client.clone());
    let change = |node: &_, inventory: &_, card| match cordon {
        Cordon::On(reason) => cordon::add(node, inventory, card, reason),
        Cordon::Off => cordon::lift(node, inventory, card),
    };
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

/// The namespace and the name of each pod that has the card, or a part of it.
pub async fn holders(
    client: &Client,
    name: &str,
    card: &str,
) -> anyhow::Result<Vec<(String, String)>> {
    let failed = |error: kube::Error| anyhow!(plain(&error));
    let node = Api::<Node>::all(client.clone()).get(name).await.map_err(failed)?;
    let own = ListParams::default().fields(&format!("spec.nodeName={name},{}", pod::NOT_ENDED));
    let pods = Api::<Pod>::all(client.clone()).list(&own).await.map_err(failed)?.items;
    let (inventory, mut claims) = (node::inventory(&node.metadata)?, Vec::new());
    for (pod, used) in
        pods.iter().flat_map(|pod| claim::uses(pod).into_iter().map(move |it| (pod, it)))
    {
        let api =
            Api::<ResourceClaim>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
        let found = api.get_opt(used.claim).await.map_err(failed)?;
        claims.extend(found.map(|it| {
            (Uid(it.uid().unwrap_or_default().into()), claim::read(&it, &inventory.devices))
        }));
    }
    let meant = cordon::named(&inventory, card).map_err(|error| anyhow!("node {name}: {error}"))?;
    let cards = NodeView::new(&Dialects::default(), &node, &pods, &claims).cards.into_iter();
    let pods =
        cards.filter(|card| meant.iter().any(|it| it.id == card.uuid)).flat_map(|it| it.pods);
    Ok(pods.map(|it| (it.namespace, it.name)).sorted().dedup().collect())
}

/// A disruption budget can refuse it.
pub async fn evict(client: &Client, namespace: &str, name: &str) -> Result<(), String> {
    match Api::<Pod>::namespaced(client.clone(), namespace)
        .evict(name, &EvictParams::default())
        .await
    {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        outcome => outcome.map(drop).map_err(|error| plain(&error)),
    }
}
