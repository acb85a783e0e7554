//! Keeps the Node true to the survey. It writes only when something has changed.

use std::collections::BTreeMap;

use aliquot_cluster::node;
use aliquot_core::dialect::{DIALECTS, Dialect};
use aliquot_core::inventory::{Device, Health, Inventory};
use aliquot_core::record::Record;
use anyhow::Context;
use k8s_openapi::api::core::v1::{Node, ObjectReference};
use kube::api::{Patch, PatchParams};
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use kube::{Api, Resource};
use serde_json::json;

use crate::Agent;

/// Ample, so that only the books ever refuse a pod. A true total could shrink with a lost card,
/// and a restarting kubelet would then evict pods from the good ones.
const AMPLE: &str = "1G";

pub async fn node(agent: &Agent, inventory: &Inventory) -> anyhow::Result<()> {
    let Some(node) = agent.node() else { return Ok(()) };
    record(agent, &node, inventory).await?;
    amounts(agent, &node, inventory).await
}

/// kube-scheduler ignores the amount resources when it places a pod, but not when it decides
/// whether a changed Node is worth a retry. If no Node had them, a pod that waited for CPU or
/// for slots would sleep through their arrival.
async fn amounts(agent: &Agent, node: &Node, inventory: &Inventory) -> anyhow::Result<()> {
    let capacity = node.status.as_ref().and_then(|status| status.capacity.as_ref());
    let is_listed =
        |name: &str| capacity.and_then(|all| all.get(name)).is_some_and(|it| it.0 == AMPLE);
    let spoken = DIALECTS.iter().filter(|dialect| inventory.of(dialect.vendor).next().is_some());
    let missing = spoken.flat_map(Dialect::amounts).filter(|name| !is_listed(name));
    let missing: BTreeMap<_, _> = missing.map(|name| (name, AMPLE)).collect();
    if !missing.is_empty() {
        let patch = Patch::Merge(json!({"status": {"capacity": missing, "allocatable": missing}}));
        Api::<Node>::all(agent.client.clone())
            .patch_status(&agent.config.node_name, &PatchParams::default(), &patch)
            .await
            .context("publishing the amount resources")?;
    }
    Ok(())
}

async fn record(agent: &Agent, node: &Node, inventory: &Inventory) -> anyhow::Result<()> {
    let published = node::inventory(&node.metadata);
    if published.as_ref() == Ok(inventory) {
        return Ok(());
    }
    let record = (!inventory.devices.is_empty()).then(|| inventory.encode());
    let patch = Patch::Merge(json!({"metadata": {"annotations": {Inventory::ANNOTATION: record}}}));
    Api::<Node>::all(agent.client.clone())
        .patch_metadata(&agent.config.node_name, &PatchParams::default(), &patch)
        .await
        .context("publishing the inventory")?;
    tracing::info!(devices = inventory.devices.len(), "published the inventory");

    let reporter = Reporter {
        controller: "aliquot-agent".into(),
        instance: Some(agent.config.node_name.clone()),
    };
    let subject = ObjectReference {
        kind: Some("Node".into()),
        api_version: Some("v1".into()),
        ..node.object_ref(&())
    };
    for event in health_events(&published.unwrap_or_default(), inventory) {
        tracing::info!("{}", event.note.as_deref().unwrap_or_default());
        // One recorder would fold the events of different cards into one series.
        let recorder = Recorder::new(agent.client.clone(), reporter.clone());
        recorder.publish(&event, &subject).await.context("recording an event")?;
    }
    Ok(())
}

fn health_events(before: &Inventory, after: &Inventory) -> impl Iterator<Item = Event> {
    let has_changed = |device: &&Device| {
        device.health != *before.device(&device.id).map_or(&Health::Healthy, |was| &was.health)
    };
    after.devices.iter().filter(has_changed).map(|device| {
        let card = format!("{} card {} ({})", device.vendor, device.index.0, device.id);
        let (type_, reason, note) = match &device.health {
            Health::Healthy => {
                (EventType::Normal, "GPUAvailable", format!("{card} takes pods again"))
            }
            Health::Unhealthy { reason } => {
                (EventType::Warning, "GPUUnavailable", format!("{card} takes no pods: {reason}"))
            }
        };
        // The API server refuses a longer note.
        let note = note[..note.floor_char_boundary(1024)].to_owned();
        Event {
            type_,
            reason: reason.into(),
            note: Some(note),
            action: "Survey".into(),
            secondary: None,
        }
    })
}
