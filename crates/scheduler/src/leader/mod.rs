//! What the leader does unasked: the state's actions, and offering freed room.

mod autoscaling;
pub mod claims;
mod defrag;
mod head_starts;
pub mod pods;
mod quotas;
mod removal;

use std::time::{Duration, Instant};

use aliquot_cluster::elastic::{ResizeState, ResizeStatus};
use aliquot_cluster::pod_state::{PodRef, PodState};
use aliquot_model::{Assignment, Record};
use anyhow::Context;
use futures::{StreamExt, stream};
use kube::runtime::events::EventType;
use pods::{CALLS_AT_ONCE, patch_metadata, read_back, tell};
use serde_json::json;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use crate::context::Scheduler;
use crate::pod_groups;
use crate::state::Action;
use crate::state::store::ResizeWrite;

/// Any change to a waiting pod makes kube-scheduler try it again.
const RETRY_ANNOTATION: &str = "aliquot.dev/retry";

const PERIOD: Duration = Duration::from_millis(200);

/// How long an action may wait for its turn, and how long it may then take.
const ACTION_LIFE: Duration = Duration::from_secs(10);

/// Time for a pod to take the room, so that a thousand others are not woken for it in vain.
const OFFER_PAUSE: Duration = Duration::from_millis(50);

/// How much longer an action may take for each pod that it evicts.
const EVICTION_TIME: Duration = Duration::from_millis(50);

pub async fn lead(scheduler: &Scheduler) -> anyhow::Result<()> {
    tokio::try_join!(
        do_actions(scheduler),
        offer_room(scheduler),
        call_pods(scheduler),
        head_starts::give(scheduler),
        defrag::answer_orders(scheduler),
        quotas::publish_use(scheduler),
        removal::clear_discarded(scheduler),
        autoscaling::protect_nodes(scheduler),
        autoscaling::keep_stand_ins(scheduler)
    )
    .map(drop)
}

/// A follower has only Volcano's reservations to expire.
pub async fn follow(scheduler: &Scheduler) -> anyhow::Result<()> {
    loop {
        sleep(PERIOD).await;
        scheduler.state().follow(Instant::now());
    }
}

/// One by one, so that each preemption meets the budgets as the one before left them.
async fn do_actions(scheduler: &Scheduler) -> anyhow::Result<()> {
    loop {
        sleep(PERIOD).await;
        let now = Instant::now();
        let actions = scheduler.state().actions(now);
        // The others come up again, as the state then stands.
        let is_current =
            |it: &Action| now.elapsed() < ACTION_LIFE || matches!(it, Action::Explain { .. });
        for action in actions.into_iter().filter(is_current) {
            let evictions = match &action {
                Action::Preempt { victims: pods, .. } | Action::Move { pods, .. } => pods.len(),
                _ => 0,
            };
            let life = ACTION_LIFE + EVICTION_TIME * evictions.try_into().unwrap_or(u32::MAX);
            let outcome = timeout(life, perform(scheduler, &action)).await;
            if let Err(error) = outcome.context("the API server does not answer").flatten() {
                tracing::warn!(?action, "{error:#}");
            }
        }
    }
}

async fn perform(scheduler: &Scheduler, action: &Action) -> anyhow::Result<()> {
    if matches!(action, Action::Preempt { victims, .. } if victims.iter().any(|it| scheduler.state().is_idle(&it.uid)))
    {
        defrag::record_who_gives_way(scheduler).await?;
    }
    match action {
        Action::ReadBack(pod) => read_back(scheduler, pod).await.map(drop),
        Action::Assign { pod, assignment } => assign(scheduler, pod, assignment).await,
        Action::Explain { pod, reason } => {
            let note = format!("no GPU is assigned yet, and the containers wait: {reason}");
            tell(scheduler, pod, "GPUUnassigned", &note).await
        }
        Action::Preempt { pod, node, victims, breaks_budgets, reclaims } => {
            removal::preempt(scheduler, (pod, node), victims, *breaks_budgets, *reclaims).await
        }
        Action::Move { record, pods } => defrag::make_moves(scheduler, record, pods).await,
        Action::ReadGangs(query) => {
            let facts = pod_groups::read(&scheduler.client, query).await?;
            scheduler.state().observe_gangs(query, &facts);
            Ok(())
        }
        Action::EvictFromHalfGang(pod) => {
            removal::evict(scheduler, pod, false).await?;
            let note = "evicted, as the rest of its gang has found no room for a minute, and half a gang only holds GPUs";
            tell(scheduler, pod, "GangIncomplete", note).await
        }
        Action::Resize(write) => resize(scheduler, write).await,
        Action::EvictBorrower(pod) => removal::evict_borrower(scheduler, pod).await,
        Action::ClearNomination(pod) => pods::nominate(scheduler, pod, None).await,
        Action::UndoOverQuota { pod, reason } => {
            removal::delete(scheduler, pod).await?;
            tell(scheduler, pod, "GPUOverQuota", &format!("deleted, as {reason}")).await
        }
        Action::Deallocate { claim, version } => {
            claims::deallocate(scheduler, claim, version).await
        }
        Action::EvictOverbooked(pod) => {
            removal::evict(scheduler, pod, false).await?;
            let note = "evicted before it started, as its card has no room for it beside the pods that came first";
            tell(scheduler, pod, "GPUOverbooked", note).await
        }
    }
}

async fn assign(
    scheduler: &Scheduler,
    pod: &PodRef,
    assignment: &Assignment,
) -> anyhow::Result<()> {
    let found = read_back(scheduler, pod).await?;
    let is_due =
        |state: &PodState| matches!(state, PodState::Unassigned(it) if !it.adoption.has_run());
    let Some((found, _)) = found.filter(|(_, state)| is_due(state)) else { return Ok(()) };
    // With the version that was read, no other leader's assignment can be overwritten.
    let (version, record) = (found.metadata.resource_version, assignment.encode());
    let metadata = json!({"resourceVersion": version, "annotations": {Assignment::NAME: record}});
    match patch_metadata(scheduler, pod, metadata).await {
        Err(kube::Error::Api(status)) if status.is_conflict() => {
            scheduler.state().hurry(&pod.uid, Instant::now())
        }
        written => {
            written.context("writing the assignment")?;
            tracing::info!(pod.namespace, pod.name, assignment = record, "assigned late");
        }
    }
    Ok(())
}

async fn resize(
    scheduler: &Scheduler,
    ResizeWrite { pod, version, assignment, status }: &ResizeWrite,
) -> anyhow::Result<()> {
    let mut annotations = json!({ResizeStatus::NAME: status.encode()});
    assignment.iter().for_each(|it| annotations[Assignment::NAME] = it.encode().into());
    let metadata =
        json!({"uid": pod.uid, "resourceVersion": version.to_string(), "annotations": annotations});
    match patch_metadata(scheduler, pod, metadata).await {
        // The watch brings the pod as it is.
        Err(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => {
            return Ok(());
        }
        written => written.context("resizing the pod")?,
    }
    match status.state {
        ResizeState::Applying => Ok(()),
        ResizeState::Deferred => tell(scheduler, pod, "GPUResizeDeferred", &status.reason).await,
        ResizeState::Refused => tell(scheduler, pod, "GPUResizeRefused", &status.reason).await,
        ResizeState::Done => {
            pods::record(scheduler, pod, (EventType::Normal, "GPUResized"), &status.reason).await
        }
    }
}

/// kube-scheduler cannot see room appear on our cards, and may see a deletion before we do.
async fn offer_room(scheduler: &Scheduler) -> anyhow::Result<()> {
    loop {
        sleep(PERIOD).await;
        let round = scheduler.state().retry_round(Instant::now());
        for pod in &round.pods {
            if scheduler.state().offer(&pod.uid, &round.room, Instant::now()) {
                wake(scheduler, pod).await;
                sleep(OFFER_PAUSE).await;
            }
            yield_now().await;
        }
    }
}

/// With no pause: their room is reserved, and a gang's first member is held until its last has come.
async fn call_pods(scheduler: &Scheduler) -> anyhow::Result<()> {
    loop {
        sleep(PERIOD).await;
        let called = scheduler.state().take_called();
        stream::iter(called)
            .for_each_concurrent(CALLS_AT_ONCE, |pod| async move { wake(scheduler, &pod).await })
            .await;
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
