//! Every way in which the leader ends a pod.

use std::pin::pin;
use std::time::{Duration, Instant};

use aliquot_cluster::elastic::RECLAIM_WHEN_IDLE;
use aliquot_cluster::pod;
use aliquot_cluster::pod_state::{PodRef, PodState};
use anyhow::Context;
use futures::TryStreamExt;
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::runtime::{WatchStreamExt, watcher};
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::sleep;

use super::pods::{CALLS_AT_ONCE, nominate, pods, read_back, tell};
use crate::context::Scheduler;

const BORROWERS_GRACE_SECONDS: u32 = 10;

const RELIST_PAUSE: Duration = Duration::from_secs(10);

pub async fn preempt(
    scheduler: &Scheduler,
    (pod, node): (&PodRef, &str),
    victims: &[PodRef],
    breaks_budgets: bool,
    reclaims: bool,
) -> anyhow::Result<()> {
    let Some((_, PodState::Unbound(pending))) = read_back(scheduler, pod).await? else {
        return Ok(());
    };
    // One refusal would leave the others dead in vain, so all are tried out first.
    if !breaks_budgets {
        for_each(victims, |victim| evict(scheduler, victim, true)).await?;
    }
    nominate(scheduler, pod, Some(node)).await?;

    // The name of another tenant's pod is not the victim's to know.
    let (uid, priority) = (&pod.uid, pending.meta.priority);
    let title = match reclaims {
        true => "which is within its namespace's guarantee".to_owned(),
        false => format!("of priority {priority}"),
    };
    let whose = if pending.meta.gang.is_some() { "the gang of pod" } else { "pod" };
    let note = &format!("evicted to make GPU room for {whose} {uid}, {title}");
    for_each(victims, |victim| async move {
                let is_idle = scheduler.state().is_idle(&victim.uid);
        let idle = format!("evicted to make GPU room for {whose} {uid}, as it was idle for longer than {RECLAIM_WHEN_IDLE} allows");
        let note = if is_idle { &idle } else { note };
        let note = match ask_to_evict(scheduler, victim, false).await {
            Err(kube::Error::Api(_)) if breaks_budgets => {
                                let outcome = overrule(scheduler, victim, "preempted to make room for a GPU pod", None).await;
                outcome.inspect_err(|_| {
                    scheduler.state().removal_failed(&victim.uid, Instant::now())
                })?;
                format!("{note}, against its disruption budget, as no other pods would make room")
            }
            outcome => report(scheduler, victim, outcome).map(|()| note.clone())?,
        };
        let _ = tell(scheduler, victim, "Preempted", &note).await;
        Ok(())
    })
    .await
}

/// Several at a time, as a gang can have thousands of victims.
pub async fn for_each<'a, T, Call: Future<Output = anyhow::Result<()>>>(
    all: &'a [T],
    call: impl Fn(&'a T) -> Call,
) -> anyhow::Result<()> {
    for some in all.chunks(CALLS_AT_ONCE) {
        try_join_all(some.iter().map(&call)).await?;
    }
    Ok(())
}

pub async fn evict(scheduler: &Scheduler, pod: &PodRef, dry_run: bool) -> anyhow::Result<()> {
    report(scheduler, pod, ask_to_evict(scheduler, pod, dry_run).await)
}

/// The API server holds an eviction to the pod's disruption budget.
async fn ask_to_evict(scheduler: &Scheduler, pod: &PodRef, dry_run: bool) -> kube::Result<()> {
    let eviction = json!({
        "apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    });
    let (pods, parameters) = (pods(scheduler, pod), PostParams { dry_run, field_manager: None });
    unless_gone::<IgnoredAny>(
        pods.create_subresource("eviction", &pod.name, &parameters, &eviction).await,
    )
}

fn unless_gone<T>(outcome: kube::Result<T>) -> kube::Result<()> {
    match outcome {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        outcome => outcome.map(drop),
    }
}

fn report(scheduler: &Scheduler, pod: &PodRef, eviction: kube::Result<()>) -> anyhow::Result<()> {
    match &eviction {
        Ok(()) => {}
        Err(kube::Error::Api(_)) => scheduler.state().eviction_refused(&pod.uid, Instant::now()),
        Err(_) => scheduler.state().removal_failed(&pod.uid, Instant::now()),
    }
    eviction.with_context(|| format!("evicting {}/{}", pod.namespace, pod.name))
}

/// As the kubelet evicts under memory pressure: with little grace, whatever the pod's budget.
pub async fn evict_borrower(scheduler: &Scheduler, pod: &PodRef) -> anyhow::Result<()> {
    let note = "evicted, as it uses more GPU memory than its share, and a pod that booked that memory needs it";
    overrule(scheduler, pod, note, Some(BORROWERS_GRACE_SECONDS)).await?;
    tell(scheduler, pod, "GPUMemoryReclaimed", note).await
}

/// As kube-scheduler preempts. The condition tells a Job that its pod did not fail by itself.
async fn overrule(
    scheduler: &Scheduler,
    pod: &PodRef,
    why: &str,
    grace: Option<u32>,
) -> anyhow::Result<()> {
    let condition = json!({
        "type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler",
                "message": why,
        "lastTransitionTime": jiff::Timestamp::now(),
    });
    let mark = Patch::Strategic(
        json!({"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}}),
    );
    let marked = pods(scheduler, pod).patch_status(&pod.name, &PatchParams::default(), &mark).await;
    unless_gone(marked).context("marking a victim")?;
    delete_within(scheduler, pod, grace).await
}

pub async fn delete(scheduler: &Scheduler, pod: &PodRef) -> anyhow::Result<()> {
    delete_within(scheduler, pod, None).await
}

async fn delete_within(
    scheduler: &Scheduler,
    pod: &PodRef,
    grace_period_seconds: Option<u32>,
) -> anyhow::Result<()> {
    let same = Preconditions { uid: Some(pod.uid.to_string()), resource_version: None };
    let parameters =
        DeleteParams { grace_period_seconds, ..DeleteParams::default().preconditions(same) };
    let deleted = pods(scheduler, pod).delete(&pod.name, &parameters).await;
    unless_gone(deleted).with_context(|| format!("deleting {}/{}", pod.namespace, pod.name))
}

/// After a reboot the kubelet fails the GPU pods that it meets before any device plugin is back.
pub async fn clear_discarded(scheduler: &Scheduler) -> anyhow::Result<()> {
    let follow = async || -> anyhow::Result<()> {
        let (all, failed) = (Api::<Pod>::all(scheduler.client.clone()), "status.phase=Failed");
        let mut failed =
            pin!(watcher(all, watcher::Config::default().fields(failed)).applied_objects());
        while let Some(found) = failed.try_next().await? {
            if pod::is_discarded(&found) {
                let pod = pod::reference(&found);
                let note = "deleted, as the kubelet failed it before a device plugin had registered, and its controller makes another";
                match delete(scheduler, &pod).await {
                    Ok(()) => tell(scheduler, &pod, "GPUPodReplaced", note).await?,
                    Err(error) => tracing::warn!("{error:#}"),
                }
            }
        }
        Ok(())
    };
    loop {
        if let Err(error) = follow().await {
            tracing::warn!("clearing away failed pods: {error:#}; trying again");
        }
        sleep(RELIST_PAUSE).await;
    }
}
