//! What a pod that kube-scheduler asks about needs of the cards.

use std::time::{Duration, Instant};

use aliquot_cluster::claim::{Claimant, Unready};
use aliquot_cluster::pod_state::PendingPod;
use aliquot_cluster::{gang, pod, request};
use aliquot_model::Request;
use k8s_openapi::api::core::v1::Pod;
use tokio::time::sleep;

use crate::context::Scheduler;

const NO_COUNT: &str =
    "the pod has a GPU amount and no count, as it missed Aliquot's webhook; create it again";

/// A new pod's claim is mostly made within this. No other pod is placed meanwhile, so an older
/// pod's is not waited for.
const CLAIM_PATIENCE: Duration = Duration::from_millis(100);
const CLAIM_POLL: Duration = Duration::from_millis(5);

pub enum Demand {
    /// It has only CPU and memory.
    Nothing(Request),
    Room(Box<PendingPod>),
}

/// The error says why no node can take it.
pub async fn demand(scheduler: &Scheduler, pod: &Pod) -> Result<Demand, String> {
    let dialects = &scheduler.options.rules.dialects;
    if let Some(claimant) = Claimant::read(dialects, pod).filter(|it| it.is_routed) {
        let completed = with_claims(scheduler, claimant.pending).await;
        return completed.map(|it| Demand::Room(it.into())).map_err(|why| why.to_string());
    }
    let read = pod.spec.as_ref().map(|spec| request::read(dialects, &pod.metadata, spec));
    let reading = read.transpose().map_err(|why| why.to_string())?.unwrap_or_default();
    if !reading.missing_counts.is_empty() {
        return Err(NO_COUNT.to_owned());
    }
    let is_in_a_gang = gang::is_member(&pod.metadata);
    Ok(match reading.request {
        request if request.is_empty() && !is_in_a_gang => Demand::Nothing(request),
        request => Demand::Room(pod::pending(pod, request).into()),
    })
}

async fn with_claims(scheduler: &Scheduler, pod: PendingPod) -> Result<PendingPod, Unready> {
    let began = Instant::now();
    loop {
        let outcome = scheduler.lock.as_leader(|state| state.complete(pod.clone())).await;
        let outcome = outcome.unwrap_or(Err(Unready::Unseen));
        let is_coming =
            matches!(outcome, Err(Unready::Unseen | Unready::Missing(_))) && !pod.parked;
        if !is_coming || began.elapsed() >= CLAIM_PATIENCE {
            return outcome;
        }
        sleep(CLAIM_POLL).await;
    }
}
