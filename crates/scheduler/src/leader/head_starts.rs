//! Writes the nodes that the state has chosen for the pods in kube-scheduler's queue.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::time::sleep;

use super::pods::pods;
use crate::context::{Scheduler, WRITES_IN_A_BURST};
use crate::state::HeadStart;

const POLL: Duration = Duration::from_millis(20);

pub async fn give(scheduler: &Scheduler) -> anyhow::Result<()> {
    let next = async || loop {
        let due = scheduler.state().next_head_start(Instant::now());
        match due {
            Some(it) => return it,
            None => sleep(POLL).await,
        }
    };
    let due = stream::repeat(()).then(|()| next());
    due.for_each_concurrent(WRITES_IN_A_BURST, |it| write(scheduler, it)).await;
    Ok(())
}

/// A pod that goes without is placed all the same.
async fn write(scheduler: &Scheduler, HeadStart { pod, version, node }: HeadStart) {
    let patch =
        json!({"metadata": {"resourceVersion": version}, "status": {"nominatedNodeName": node}});
    let written = pods(scheduler, &pod)
        .patch_status(&pod.name, &PatchParams::default(), &Patch::Merge(patch))
        .await;
    if let Err(error) = written {
        tracing::debug!(pod.namespace, pod.name, %error, "the pod gets no head start");
    }
}
