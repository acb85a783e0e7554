//! What the scheduler does unasked: it settles old promises, and offers freed room.

use std::time::{Duration, Instant};

use aliquot_cluster::pod;
use aliquot_core::ledger::{PodRef, PodState};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::time::sleep;

use crate::Scheduler;

/// Any change to a waiting pod makes kube-scheduler try it again.
const RETRY_ANNOTATION: &str = "aliquot.dev/retry";

const SWEEP_PERIOD: Duration = Duration::from_secs(5);
const OFFER_PERIOD: Duration = Duration::from_millis(200);

/// Time for a pod to take the room, so that a thousand others are not woken for it in vain.
const OFFER_PAUSE: Duration = Duration::from_millis(50);

pub async fn settle_promises(scheduler: &Scheduler) -> anyhow::Result<()> {
    loop {
        sleep(SWEEP_PERIOD).await;
        let unsettled = scheduler.ledger().sweep(Instant::now());
        for pod in unsettled {
            read_back(scheduler, &pod).await;
        }
    }
}

/// Asks the API server what became of a pod. If it does not answer, the share stays booked.
pub async fn read_back(scheduler: &Scheduler, pod: &PodRef) {
    let began = Instant::now();
    match Api::<Pod>::namespaced(scheduler.client.clone(), &pod.namespace).get_opt(&pod.name).await
    {
        Ok(found) => {
            let same = found.filter(|found| pod::uid(found) == pod.uid);
            let state =
                same.map_or(PodState::Absent, |it| pod::state(&scheduler.config.dialects, &it));
            scheduler.ledger().settle(&pod.uid, &state, began);
        }
        Err(error) => tracing::warn!(pod.namespace, pod.name, %error, "reading a pod back failed"),
    }
}

/// kube-scheduler cannot see room appear in our books, and may see a deletion before we do.
pub async fn offer_room(scheduler: &Scheduler) -> anyhow::Result<()> {
    loop {
        sleep(OFFER_PERIOD).await;
        if !scheduler.is_ready() {
            continue;
        }
        let round = scheduler.ledger().retry_round();
        for pod in &round.pods {
            if scheduler.ledger().would_fit(&pod.uid, &round.room) {
                wake(scheduler, pod).await;
                sleep(OFFER_PAUSE).await;
            }
        }
    }
}

async fn wake(scheduler: &Scheduler, pod: &PodRef) {
    let now = jiff::Timestamp::now().to_string();
    let patch = Patch::Merge(json!({"metadata": {"annotations": {RETRY_ANNOTATION: now}}}));
    let pods = Api::<Pod>::namespaced(scheduler.client.clone(), &pod.namespace);
    match pods.patch_metadata(&pod.name, &PatchParams::default(), &patch).await {
        Ok(_) => {}
        Err(kube::Error::Api(status)) if status.is_not_found() => {
            scheduler.ledger().observe_pod(&pod.uid, PodState::Absent, Instant::now());
        }
        // kube-scheduler tries every waiting pod again within five minutes anyway.
        Err(error) => {
            tracing::warn!(pod.namespace, pod.name, %error, "waking a waiting pod failed")
        }
    }
}
