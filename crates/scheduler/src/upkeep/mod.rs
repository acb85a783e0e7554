//! What the leader does unasked: the ledger's chores, and offering freed room.

mod removal;

use std::time::{Duration, Instant};

use aliquot_cluster::{event_note, pod};
use aliquot_core::assignment::Assignment;
use aliquot_core::ledger::{Chore, PodRef, PodState};
use aliquot_core::record::Record;
use anyhow::Context;
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::runtime::events::{Event, EventType, Recorder};
use serde_json::{Value, json};
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use crate::Scheduler;

/// Any change to a waiting pod makes kube-scheduler try it again.
const RETRY_ANNOTATION: &str = "aliquot.dev/retry";

const PERIOD: Duration = Duration::from_millis(200);

/// How long a chore may wait for its turn, and how long it may then take.
const CHORE_LIFE: Duration = Duration::from_secs(10);

/// Time for a pod to take the room, so that a thousand others are not woken for it in vain.
const OFFER_PAUSE: Duration = Duration::from_millis(50);

pub async fn lead(scheduler: &Scheduler) -> anyhow::Result<()> {
    tokio::try_join!(
        do_chores(scheduler),
        offer_room(scheduler),
        removal::clear_discarded(scheduler)
    )
    .map(drop)
}

/// A follower has only Volcano's reservations to expire.
pub async fn follow(scheduler: &Scheduler) -> anyhow::Result<()> {
    loop {
        sleep(PERIOD).await;
        let mut ledger = scheduler.ledger();
        ledger.sweep(Instant::now());
        ledger.retry_round();
    }
}

/// One by one, so that each preemption meets the budgets as the one before left them.
async fn do_chores(scheduler: &Scheduler) -> anyhow::Result<()> {
    loop {
        sleep(PERIOD).await;
        let now = Instant::now();
        let chores = scheduler.ledger().chores(now);
        // The others come up again, as the books then stand.
        let is_current =
            |it: &Chore| now.elapsed() < CHORE_LIFE || matches!(it, Chore::Explain { .. });
        for chore in chores.into_iter().filter(is_current) {
            let outcome = timeout(CHORE_LIFE, perform(scheduler, &chore)).await;
            if let Err(error) = outcome.context("the API server does not answer").flatten() {
                tracing::warn!(?chore, "{error:#}");
            }
        }
    }
}

async fn perform(scheduler: &Scheduler, chore: &Chore) -> anyhow::Result<()> {
    match chore {
        Chore::ReadBack(pod) => read_back(scheduler, pod).await.map(drop),
        Chore::Assign { pod, assignment } => assign(scheduler, pod, assignment).await,
        Chore::Explain { pod, reason } => {
            let note = format!("no GPU is assigned yet, and the containers wait: {reason}");
            tell(scheduler, pod, "GPUUnassigned", &note).await
        }
        Chore::Preempt { pod, node, victims, breaks_budgets } => {
            removal::preempt(scheduler, pod, node, victims, *breaks_budgets).await
        }
        Chore::UndoOverQuota { pod, reason } => {
            removal::delete(scheduler, pod).await?;
            let note = format!("deleted, as it was placed during a change of leader, and {reason}");
            tell(scheduler, pod, "GPUOverQuota", &note).await
        }
        Chore::EvictOverbooked(pod) => {
            removal::evict(scheduler, pod, false).await?;
            let note = "evicted before it started, as its card has no room for it beside the pods that came first";
            tell(scheduler, pod, "GPUOverbooked", note).await
        }
    }
}

fn pods(scheduler: &Scheduler, pod: &PodRef) -> Api<Pod> {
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
    let state =
        same.as_ref().map_or(PodState::Absent, |it| pod::state(&scheduler.config.dialects, it));
    scheduler.ledger().settle(&pod.uid, &state, began);
    Ok(same.map(|same| (same, state)))
}

async fn assign(
    scheduler: &Scheduler,
    pod: &PodRef,
    assignment: &Assignment,
) -> anyhow::Result<()> {
    let found = read_back(scheduler, pod).await?;
    let is_due =
        |state: &PodState| matches!(state, PodState::Unassigned(it) if !it.legacy.has_run());
    let Some((found, _)) = found.filter(|(_, state)| is_due(state)) else { return Ok(()) };
    // With the version that was read, no other leader's assignment can be overwritten.
    let (version, record) = (found.metadata.resource_version, assignment.encode());
    let metadata = json!({"resourceVersion": version, "annotations": {Assignment::NAME: record}});
    match patch_metadata(scheduler, pod, metadata).await {
        Err(kube::Error::Api(status)) if status.is_conflict() => {
            scheduler.ledger().hurry(&pod.uid, Instant::now())
        }
        written => {
            written.context("writing the assignment")?;
            tracing::info!(pod.namespace, pod.name, assignment = record, "assigned late");
        }
    }
    Ok(())
}

pub async fn tell(
    scheduler: &Scheduler,
    pod: &PodRef,
    reason: &str,
    note: &str,
) -> anyhow::Result<()> {
    tracing::info!(pod.namespace, pod.name, "{note}");
    let (type_, note, action) = (EventType::Warning, event_note(note), "Scheduling".into());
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

/// kube-scheduler cannot see room appear in our books, and may see a deletion before we do.
async fn offer_room(scheduler: &Scheduler) -> anyhow::Result<()> {
    loop {
        sleep(PERIOD).await;
        let round = scheduler.ledger().retry_round();
        for pod in &round.pods {
            if scheduler.ledger().would_fit(&pod.uid, &round.room) {
                wake(scheduler, pod).await;
                sleep(OFFER_PAUSE).await;
            }
            yield_now().await;
        }
    }
}

async fn wake(scheduler: &Scheduler, pod: &PodRef) {
    let now = jiff::Timestamp::now().to_string();
    let metadata = json!({"uid": pod.uid, "annotations": {RETRY_ANNOTATION: now}});
    let Err(error) = patch_metadata(scheduler, pod, metadata).await else { return };
    // Most likely it is gone. If not, kube-scheduler tries it again within five minutes anyway.
    if !matches!(read_back(scheduler, pod).await, Ok(None)) {
        tracing::warn!(pod.namespace, pod.name, %error, "waking a waiting pod failed");
    }
}

async fn patch_metadata(scheduler: &Scheduler, pod: &PodRef, metadata: Value) -> kube::Result<()> {
    let (pods, patch) = (pods(scheduler, pod), Patch::Merge(json!({"metadata": metadata})));
    pods.patch_metadata(&pod.name, &PatchParams::default(), &patch).await.map(drop)
}
