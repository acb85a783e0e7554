//! Tells the Node's and the pods' events what an operator should know.

use aliquot_core::inventory::{Device, Health, Inventory};
use anyhow::Context;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Resource;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};

use crate::Agent;

pub async fn about_node(
    agent: &Agent,
    type_: EventType,
    reason: &str,
    note: &str,
) -> anyhow::Result<()> {
    let Some(node) = agent.node() else { return Ok(()) };
    about(agent, &node.object_ref(&()), type_, reason, note).await
}

pub async fn about(
    agent: &Agent,
    object: &ObjectReference,
    type_: EventType,
    reason: &str,
    note: &str,
) -> anyhow::Result<()> {
    tracing::info!(object = object.name, "{note}");
    let note = aliquot_cluster::event_note(note);
    let event =
        Event { type_, reason: reason.into(), note, action: "Survey".into(), secondary: None };
    let reporter = Reporter {
        controller: "aliquot-agent".into(),
        instance: Some(agent.config.node_name.clone()),
    };
    // One recorder for all would fold the events of different cards into one series.
    let recorder = Recorder::new(agent.client.clone(), reporter);
    recorder.publish(&event, object).await.context("recording an event")
}

pub fn of_changes(before: &Inventory, after: &Inventory) -> Vec<(EventType, &'static str, String)> {
    let name =
        |device: &Device| format!("{} card {} ({})", device.vendor, device.index.0, device.id);
    let has_changed = |device: &&Device| {
        device.health != *before.device(&device.id).map_or(&Health::Healthy, |was| &was.health)
    };
    let health = after.devices.iter().filter(has_changed).map(|device| match &device.health {
        Health::Healthy => {
            (EventType::Normal, "GPUAvailable", format!("{} takes pods again", name(device)))
        }
        Health::Unhealthy { reason } => (
            EventType::Warning,
            "GPUUnavailable",
            format!("{} takes no pods: {reason}", name(device)),
        ),
    });
    let removed = before.devices.iter().filter(|device| after.device(&device.id).is_none());
    let removed = removed.map(|device| {
        (EventType::Warning, "GPURemoved", format!("{} is no longer on the node", name(device)))
    });
    let is_newly_taken = |device: &&Device| {
        !device.taken_by_others().is_zero()
            && before.device(&device.id).is_none_or(|was| was.taken_by_others().is_zero())
    };
    let taken = after.devices.iter().filter(is_newly_taken).map(|device| {
        let (card, Device { foreign, reserve, .. }) = (name(device), device);
        let note = format!(
            "processes that Aliquot did not place use {foreign} of {card}, which is above its reserve of {reserve} and is kept from pods"
        );
        (EventType::Warning, "GPUForeignUse", note)
    });
    health.chain(removed).chain(taken).collect()
}
