//! The leader's calls to the API server about one pod.

use std::time::Instant;

use aliquot_cluster::object::event_note;
use aliquot_cluster::pod;
use aliquot_cluster::pod_state::{Nomination, PodRef, PodState};
use anyhow::Context;
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::runtime::events::{Event, EventType, Recorder};
use serde_json::{Value, json};

use crate::context::Scheduler;
use crate::state::objects::PodFacts;

pub const CALLS_AT_ONCE: usize = 16;

pub fn pods(scheduler: &Scheduler, pod: &PodRef) -> Api<Pod> {
    Api::namespaced(scheduler.client.clone(), &pod.namespace)
}

/// Asks the API server what became of a pod. If it does not answer, the share stays booked.
pub async fn read_back(
    scheduler: &Scheduler,
    pod: &PodRef,
) -> anyhow::Result<Option<(Pod, PodState)>> {
    let began = Instant::now();
    let found = pods(scheduler, pod).get_opt(&pod.name).await.context("reading the pod back")?;
    let same = found.filter(|found| pod::uid(found) == pod.uid);
    let read = |it| PodFacts::read(&scheduler.options.rules, it, 0).into_state();
    let state = same.as_ref().map_or(PodState::Absent, read);
    scheduler.state().settle(&pod.uid, &state, began);
    Ok(same.map(|same| (same, state)))
}

/// The field keeps the node's CPU and memory for the pod, and the condition tells the next leader.
pub async fn nominate(
    scheduler: &Scheduler,
    pod: &PodRef,
    node: Option<&str>,
) -> anyhow::Result<()> {
    let condition = match node {
        Some(node) => json!({"type": Nomination::CONDITION, "status": "True", "message": node}),
        None => json!({"type": Nomination::CONDITION, "$patch": "delete"}),
    };
    let status = json!({"nominatedNodeName": node, "conditions": [condition]});
    let patch = Patch::Strategic(json!({"metadata": {"uid": pod.uid}, "status": status}));
    let patched =
        pods(scheduler, pod).patch_status(&pod.name, &PatchParams::default(), &patch).await;
    patched.map(drop).context("recording the pod's nominated node")
}

pub async fn tell(
    scheduler: &Scheduler,
    pod: &PodRef,
    reason: &str,
    note: &str,
) -> anyhow::Result<()> {
    record(scheduler, pod, (EventType::Warning, reason), note).await
}

pub async fn record(
    scheduler: &Scheduler,
    pod: &PodRef,
    (type_, reason): (EventType, &str),
    note: &str,
) -> anyhow::Result<()> {
    tracing::info!(pod.namespace, pod.name, "{note}");
    let (note, action) = (event_note(note), "Scheduling".into());
    let event = Event { type_, reason: reason.into(), note, action, secondary: None };
    let about = ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Pod".into()),
        namespace: Some(pod.namespace.clone()),
        name: Some(pod.name.clone()),
        uid: Some(pod.uid.to_string()),
        ..ObjectReference::default()
    };
    let recorder = Recorder::new(scheduler.client.clone(), "aliquot-scheduler".into());
    recorder.publish(&event, &about).await.context("recording an event")
}

pub async fn patch_metadata(
    scheduler: &Scheduler,
    pod: &PodRef,
    metadata: Value,
) -> kube::Result<()> {
    let (pods, patch) = (pods(scheduler, pod), Patch::Merge(json!({"metadata": metadata})));
    pods.patch_metadata(&pod.name, &PatchParams::default(), &patch).await.map(drop)
}
