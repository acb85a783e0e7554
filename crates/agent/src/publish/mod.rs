//! Keeps the Node true to the survey. It writes only when something has changed.

mod patch;
mod withdraw;

use std::collections::BTreeSet;
use std::sync::Arc;

use aliquot_cluster::node;
use aliquot_core::dialect::Dialects;
use aliquot_core::inventory::{Inventory, Vendor};
use aliquot_core::labels::{amd, neutral, nvidia};
use aliquot_core::record::Record;
use aliquot_core::report::Report;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
pub use patch::capacity;
use patch::{Changes, set_metadata, set_resources};
pub use withdraw::withdraw;

use crate::step::KubeletFacts;
use crate::survey::Survey;
use crate::{Agent, events};

/// Ample, so that only the books ever refuse a pod. A true total could shrink with a lost card,
/// and a restarting kubelet would then evict pods from the good ones.
const AMPLE: &str = "1G";

/// All that a write follows from.
#[derive(PartialEq)]
pub struct Basis {
    node_version: Option<String>,
    survey: Arc<Survey>,
    facts: KubeletFacts,
}

/// `done` keeps a write and its events from being repeated before the watch has shown it.
pub async fn node(
    agent: &Agent,
    survey: &Arc<Survey>,
    done: &mut Option<Basis>,
) -> anyhow::Result<()> {
    let Some(node) = agent.node() else { return Ok(()) };
    // An inventory with no report would have a predecessor's pods taken for new ones.
    let Some(facts) = agent.facts.borrow().clone() else { return Ok(()) };
    let basis = Basis { node_version: node.resource_version(), survey: survey.clone(), facts };
    if done.as_ref() != Some(&basis) {
        *done = None;
        write(agent, &node, survey, basis.facts.clone()).await?;
        *done = Some(basis);
    }
    Ok(())
}

async fn write(
    agent: &Agent,
    node: &Node,
    survey: &Survey,
    KubeletFacts { report, counted }: KubeletFacts,
) -> anyhow::Result<()> {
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
        node,
        resources(&agent.config.dialects, node, &inventory, &counted),
    )
    .await?;
    let report = Some(report).filter(|_| !inventory.devices.is_empty());
    let is_reported = node::report(&node.metadata) == Ok(report.clone().unwrap_or_default());
    if !labels.is_empty() || published.as_ref() != Ok(&inventory) || !is_reported {
        let (devices, report) = report.map(|report| (inventory.encode(), report.encode())).unzip();
        let records =
            [(Inventory::NAME, devices.as_deref()), (Report::NAME, report.as_deref())].into();
        set_metadata(&agent.client, node, &labels, records).await?;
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
