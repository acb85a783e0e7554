//! Tells the Node's and the pods' events what an operator should know.

use anyhow::Context;
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::Resource;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};

use crate::context::Agent;

pub async fn about(
    agent: &Agent,
    object: &ObjectReference,
    type_: EventType,
    reason: &str,
    note: &str,
) -> anyhow::Result<()> {
    tracing::info!(object = object.name, "{note}");
    let note = aliquot_cluster::object::event_note(note);
    let event =
        Event { type_, reason: reason.into(), note, action: "Discover".into(), secondary: None };
    let reporter = Reporter {
        controller: "aliquot-agent".into(),
        instance: Some(agent.options.node_name.clone()),
    };
    // One recorder for all would fold the events of different cards into one series.
    let recorder = Recorder::new(agent.client.clone(), reporter);
    recorder.publish(&event, object).await.context("recording an event")
}

/// Returns whether it was sent.
pub async fn warn(agent: &Agent, pod: &Pod, reason: &str, note: &str) -> bool {
    let sent = about(agent, &pod.object_ref(&()), EventType::Warning, reason, note).await;
    sent.inspect_err(|error| tracing::warn!("{error:#}; trying again")).is_ok()
}
