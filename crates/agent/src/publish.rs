//! Keeps the Node true to the survey. It writes only when something has changed.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_cluster::{cordon, node};
use aliquot_core::dialect::Dialects;
use aliquot_core::inventory::{Inventory, Vendor};
use aliquot_core::labels::{self, Labels, amd, neutral, nvidia};
use aliquot_core::record::Record;
use aliquot_core::report::Report;
use anyhow::Context;
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use crate::step::KubeletFacts;
use crate::survey::Survey;
use crate::{Agent, events};

/// Ample, so that only the books ever refuse a pod. A true total could shrink with a lost card,
/// and a restarting kubelet would then evict pods from the good ones.
const AMPLE: &str = "1G";

const RECORDS: [&str; 3] = [Inventory::NAME, Report::NAME, cordon::OURS];

pub async fn node(agent: &Agent, survey: &Survey) -> anyhow::Result<()> {
    let Some(node) = agent.node() else { return Ok(()) };
    // An inventory with no report would have a predecessor's pods taken for new ones.
    let Some(KubeletFacts { report, counted }) = agent.facts.borrow().clone() else {
        return Ok(());
    };
    let (inventory, published) = (survey.inventory(), node::inventory(&node.metadata));
    // While a driver is down its labels stay. They go in the same write as the vendor's last card.
    let is_kept_current = |vendor| {
        let has = |inventory: &Inventory| inventory.of(vendor).next().is_some();
        let has_left = published.as_ref().is_ok_and(has) && !has(&inventory);
        survey.labelled.as_ref().is_some_and(|answered| answered.contains(&vendor) || has_left)
    };
    let owns = |key: &str| {
        neutral::owns(key)
            || is_kept_current(Vendor::Nvidia) && nvidia::owns(key)
            || is_kept_current(Vendor::Amd) && amd::owns(key)
    };
    let labels = survey.labels.changes(node.labels(), owns);
    set_resources(
        &agent.client,
        &node,
        resources(&agent.config.dialects, &node, &inventory, &counted),
    )
    .await?;
    let report = Some(report).filter(|_| !inventory.devices.is_empty());
    let is_reported = node::report(&node.metadata) == Ok(report.clone().unwrap_or_default());
    if !labels.is_empty() || published.as_ref() != Ok(&inventory) || !is_reported {
        let (devices, report) = report.map(|report| (inventory.encode(), report.encode())).unzip();
        let records =
            [(Inventory::NAME, devices.as_deref()), (Report::NAME, report.as_deref())].into();
        set_metadata(&agent.client, &node, &labels, records).await?;
        tracing::info!(devices = inventory.devices.len(), "published the inventory and the labels");
        for (kind, reason, note) in events::of_changes(&published.unwrap_or_default(), &inventory) {
            events::about_node(agent, kind, reason, &note).await?;
        }
    }
    Ok(())
}

/// Lists the amounts, and clears what a plugin left at 0. `counted` are the kubelet's to write.
///
/// Volcano refuses a pod for a resource that the Node lacks. kube-scheduler ignores the amounts
/// when it places a pod, but not when it decides whether a changed Node is worth a retry.
fn resources<'a>(
    dialects: &'a Dialects,
    node: &'a Node,
    inventory: &Inventory,
    counted: &BTreeSet<String>,
) -> Changes<'a> {
    let spoken = Vendor::ALL.into_iter().filter(|vendor| inventory.of(*vendor).next().is_some());
    let amounts = spoken.flat_map(|vendor| dialects.amounts(vendor));
    let missing = amounts.filter(|name| !capacity(node).any(|it| it == (name, AMPLE)));
    let dead = capacity(node).filter(|(name, amount)| *amount == "0" && dialects.covers(name));
    let changes = dead.map(|(name, _)| (name, None)).chain(missing.map(|name| (name, Some(AMPLE))));
    changes.filter(|(name, _)| !counted.contains(*name)).collect()
}

/// Takes from every Node that has an inventory all that the agents put there.
pub async fn withdraw(dialects: &Dialects, keep_vendor_labels: bool) -> anyhow::Result<()> {
    let owns = if keep_vendor_labels { neutral::owns } else { labels::is_ours };
    let client = Client::try_default().await.context("connecting to Kubernetes")?;
    let mut page = ListParams::default().limit(200);
    loop {
        let nodes =
            Api::<Node>::all(client.clone()).list(&page).await.context("listing the nodes")?;
        for node in nodes
            .iter()
            .filter(|node| node.annotations().keys().any(|key| RECORDS.contains(&&**key)))
        {
            // A resource left at 0 makes the kubelet refuse the pods of whatever comes next.
            let ours = capacity(node).filter(|(name, _)| dialects.has(name));
            set_resources(&client, node, ours.map(|(name, _)| (name, None)).collect()).await?;
            let records = RECORDS.map(|key| (key, None)).into();
            set_metadata(&client, node, &Labels::default().changes(node.labels(), owns), records)
                .await?;
            tracing::info!(node = node.name_any(), "cleaned up");
        }
        match nodes.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => page = page.continue_token(&token),
            None => return Ok(()),
        }
    }
}

fn capacity(node: &Node) -> impl Iterator<Item = (&str, &str)> {
    let listed = node.status.iter().flat_map(|status| status.capacity.iter().flatten());
    listed.map(|(name, amount)| (name.as_str(), amount.0.as_str()))
}

/// `None` removes the entry.
type Changes<'a> = BTreeMap<&'a str, Option<&'a str>>;

async fn set_metadata(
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

async fn set_resources(client: &Client, node: &Node, resources: Changes<'_>) -> anyhow::Result<()> {
    if resources.is_empty() {
        return Ok(());
    }
    let patch: Patch<Value> =
        Patch::Merge(json!({"status": {"capacity": resources, "allocatable": resources}}));
    let (nodes, name) = (Api::<Node>::all(client.clone()), node.name_any());
    let patched = nodes.patch_status(&name, &PatchParams::default(), &patch).await;
    patched.map(drop).with_context(|| format!("writing the resources of {name}"))
}
