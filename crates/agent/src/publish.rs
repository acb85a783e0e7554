//! Keeps the Node's inventory record true. It writes only when something has changed.

use aliquot_cluster::node;
use aliquot_core::inventory::{Device, Health, Inventory};
use aliquot_core::record::Record;
use anyhow::Context;
use k8s_openapi::api::core::v1::{Node, ObjectReference};
use kube::api::{Patch, PatchParams};
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use kube::{Api, Resource};
use serde_json::json;

use crate::Agent;

pub async fn inventory(agent: &Agent, inventory: &Inventory) -> anyhow::Result<()> {
    let Some(node) = agent.node() else { return Ok(()) };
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
