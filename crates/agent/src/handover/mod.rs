//! Gets each container the cards of its record, with no lock across the node.
//!
//! `Allocate` is not told which pod it is for, so it answers with a fresh token. The kubelet's
//! checkpoint then ties the token to a container, and the token's CDI spec is written from that
//! container's record. `PreStartContainer` is the barrier.

mod decide;
mod files;
mod limiter;
mod masks;
#[cfg(test)]
pub(crate) mod tests;
mod token;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use aliquot_cluster::pod;
use aliquot_core::books::PodUid;
use anyhow::{Context, anyhow};
use files::Files;
pub use files::SPEC_PREFIX;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::node::v1::RuntimeClass;
use kube::Api;
pub use limiter::inspect_limiters;
pub use token::{Token, allocation};
use tokio::time::{sleep, timeout};

use crate::Agent;
use crate::kubelet::checkpoint::{self, Entry};
use crate::kubelet::slots;
use crate::survey::Survey;

const WATCH_POLL: Duration = Duration::from_millis(50);
/// The kubelet gives PreStart 30 seconds, and tries again after an error.
const WATCH_PATIENCE: Duration = Duration::from_secs(10);

type Pods = HashMap<PodUid, Arc<Pod>>;

pub fn live(pods: impl IntoIterator<Item = Arc<Pod>>) -> Pods {
    pods.into_iter().filter(|it| !pod::has_ended(it)).map(|it| (pod::uid(&it), it)).collect()
}

/// Writes specs as soon as their tokens are known, because containerd takes a moment to notice a
/// new file. Also removes those of ended pods, and keeps the slots current.
pub async fn keep_in_step(agent: &Agent) -> anyhow::Result<()> {
    loop {
        agent.handover_due.notified().await;
        let _alone = agent.handover_lock.lock().await;
        if let Err(error) = step(agent) {
            tracing::warn!("{error:#}");
        }
    }
}

fn step(agent: &Agent) -> anyhow::Result<()> {
    let (survey, pods) = (agent.survey.borrow().clone(), live(agent.pods.state()));
    let checkpoint = checkpoint::read(&agent.config.host)?;
    let entries = checkpoint.as_deref().unwrap_or_default();
    let held: Vec<_> = entries.iter().filter(|entry| pods.contains_key(&entry.pod)).collect();
    let footprints: Vec<_> = pods.values().map(|pod| pod::footprint(pod)).collect();
    let booked = |id: &_| footprints.iter().map(|footprint| footprint.on(id).slots).sum();
    let offer = slots::offer(&agent.config.dialects, &survey.inventory(), &held, booked);
    agent.slots.send_if_modified(|current| std::mem::replace(current, offer) != *current);

    let Some(runtime) = &survey.runtime else { return Ok(()) };
    let files = Files::new(&agent.config.host, runtime);
    for entry in held.iter().filter(|entry| !files.has(&entry.token)) {
        // The same refusal reaches the pod's events at PreStart.
        if let Err(error) = prepare(&files, entry, entries, &pods, &survey) {
            tracing::debug!(%entry.pod, entry.container, "not prepared: {error:#}");
        }
    }
    if checkpoint.is_some() {
        files.retain(&held.iter().map(|entry| &entry.token).collect())?;
    }
    Ok(())
}

/// Succeeds once every container that holds exactly `slots` has a current spec.
pub async fn before_start(
    agent: &Agent,
    resource: &str,
    slots: &BTreeSet<String>,
) -> anyhow::Result<()> {
    let survey = agent.resurvey().await?;
    let entries = checkpoint::read(&agent.config.host)?.unwrap_or_default();
    // One pod's init and app containers can hold the same slots.
    let holders: Vec<_> =
        entries.iter().filter(|it| it.resource == resource && it.slots == *slots).collect();
    let uid = &holders.first().context(
        "the container's slots were given out by another device plugin; delete the pod, so that it is placed anew",
    )?.pod;

    // The kubelet's watch can be ahead of ours.
    let seen = async {
        loop {
            match live(agent.pods.state()).remove(uid) {
                Some(pod) => return pod,
                None => sleep(WATCH_POLL).await,
            }
        }
    };
    let pod = timeout(WATCH_PATIENCE, seen)
        .await
        .context("the API server does not show the pod; a static pod cannot have GPUs")?;
    let runtime = survey
        .runtime
        .as_ref()
        .context("the container runtime is unknown; see the Node's events")?;
    if runtime.depends_on_handler() {
        let obstacle = runtime.handler_obstacle(handler(agent, &pod).await?.as_deref());
        obstacle.map_or(Ok(()), |why| Err(anyhow!(why)))?;
    }

    let _alone = agent.handover_lock.lock().await;
    let (files, pods) = (Files::new(&agent.config.host, runtime), live(agent.pods.state()));
    holders.iter().try_for_each(|entry| prepare(&files, entry, &entries, &pods, &survey))
}

async fn handler(agent: &Agent, pod: &Pod) -> anyhow::Result<Option<String>> {
    let Some(name) = pod.spec.as_ref().and_then(|spec| spec.runtime_class_name.as_ref()) else {
        return Ok(None);
    };
    let class = Api::<RuntimeClass>::all(agent.client.clone()).get(name).await;
    Ok(Some(class.with_context(|| format!("reading the RuntimeClass {name}"))?.handler))
}

fn prepare(
    files: &Files,
    entry: &Entry,
    entries: &[Entry],
    pods: &Pods,
    survey: &Survey,
) -> anyhow::Result<()> {
    let prepared: Vec<_> =
        entries.iter().filter_map(|other| Some((other, files.limits(&other.token)?))).collect();
    let delivery = decide::delivery(entry, pods, &prepared, survey)?;
    files.write(&entry.token, delivery).context("writing the container's CDI spec")
}
