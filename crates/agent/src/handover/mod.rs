//! Gets each container the cards of its record, with no lock across the node.
//!
//! `Allocate` is not told which pod it is for, so it answers with a fresh token. The kubelet's
//! checkpoint then ties the token to a container, and the token's CDI spec is written from that
//! container's record. `PreStartContainer` is the barrier.

pub mod claims;
mod decide;
mod files;
mod limiter;
mod masks;
#[cfg(test)]
pub(crate) mod tests;
mod token;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use aliquot_cluster::pod;
use aliquot_core::books::PodUid;
use aliquot_usage::Limits;
use anyhow::{Context, anyhow, ensure};
use decide::Withheld;
use files::Files;
pub use files::SPEC_PREFIX;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::node::v1::RuntimeClass;
use kube::Api;
pub use limiter::inspect_limiters;
pub use token::{Token, allocation};
use tokio::time::{sleep, timeout};

use crate::Agent;
use crate::kubelet::checkpoint::{Checkpoint, Entry};
use crate::runtime::Runtime;
use crate::survey::Survey;
use crate::tenants::{Tenants, live};

const WATCH_POLL: Duration = Duration::from_millis(50);
/// The kubelet gives PreStart 30 seconds, and tries again after an error.
const WATCH_PATIENCE: Duration = Duration::from_secs(10);
const ASSIGNMENT_PATIENCE: Duration = Duration::from_secs(5);

/// Writes specs as soon as their tokens are known, because containerd takes a moment to notice a
/// new file, and removes those of ended pods. Returns the pods whose cards have no room for them.
pub fn prepare_all(
    agent: &Agent,
    tenants: &Tenants,
    survey: &Survey,
) -> anyhow::Result<BTreeSet<PodUid>> {
    let mut overbooked = BTreeSet::new();
    let Some(runtime) = &survey.runtime else { return Ok(overbooked) };
    let files = Files::new(&agent.config.host, runtime);
    for entry in tenants.own().filter(|entry| !files.has(&entry.token)) {
        // The same refusal reaches the pod's events at PreStart.
        if let Err(error) = prepare(&files, entry, tenants, survey) {
            tracing::debug!(%entry.pod, entry.container, "not prepared: {error:#}");
            if let Some(Withheld::Overbooked(_)) = error.downcast_ref() {
                overbooked.insert(entry.pod.clone());
            }
        }
    }
    claims::refresh(&agent.config.host, &files, tenants, survey);
    if tenants.checkpoint.exists {
        let of_claims = tenants.claims.iter().map(|(token, _)| token);
        files.retain(&tenants.own().map(|entry| &entry.token).chain(of_claims).collect())?;
    }
    Ok(overbooked)
}

/// Succeeds once every container that holds exactly `slots` has a current spec.
pub async fn before_start(
    agent: &Agent,
    resource: &str,
    slots: &BTreeSet<String>,
) -> anyhow::Result<()> {
    let survey = agent.resurvey().await?;
    let tenants = agent.tenants()?;
    let Checkpoint { own, foreign, .. } = &tenants.checkpoint;
    // One pod's init and app containers can hold the same slots.
    let holders: Vec<_> =
        own.iter().filter(|it| it.resource == resource && it.slots == *slots).collect();
    let Some(Entry { pod: uid, .. }) = holders.first() else {
        // Its cards come with the reply of the plugin that gave them, which the kubelet has kept.
        let is_inherited = foreign.iter().any(|it| it.resource == resource && it.ids == *slots);
        ensure!(is_inherited, "the kubelet's checkpoint does not show the container yet");
        return Ok(());
    };

    let pod = until_watched(agent, |it| pod::uid(it) == *uid).await?;
    let assigned = async {
        while live(agent.pods.state()).get(uid).is_some_and(|it| pod::assignment(it).is_none()) {
            sleep(WATCH_POLL).await;
        }
    };
    // A pod that came by another way than our scheduler gets its assignment a moment later.
    let _ = timeout(ASSIGNMENT_PATIENCE, assigned).await;
    let runtime = known_runtime(&survey)?;
    if runtime.depends_on_handler() {
        let obstacle = runtime.handler_obstacle(handler(agent, &pod).await?.as_deref());
        obstacle.map_or(Ok(()), |why| Err(anyhow!(why)))?;
    }

    let _alone = agent.handover_lock.lock().await;
    let files = Files::new(&agent.config.host, runtime);
    // Others may have been admitted while this one waited.
    let tenants = agent.tenants()?;
    holders.iter().try_for_each(|entry| prepare(&files, entry, &tenants, &survey))
}

/// The kubelet's watch can be ahead of ours.
async fn until_watched(agent: &Agent, is_meant: impl Fn(&Pod) -> bool) -> anyhow::Result<Arc<Pod>> {
    let seen = async {
        loop {
            match live(agent.pods.state()).into_values().find(|pod| is_meant(pod)) {
                Some(pod) => return pod,
                None => sleep(WATCH_POLL).await,
            }
        }
    };
    let seen = timeout(WATCH_PATIENCE, seen).await;
    seen.context("the API server does not show the pod; a static pod cannot have GPUs")
}

fn known_runtime(survey: &Survey) -> anyhow::Result<&Runtime> {
    survey.runtime.as_ref().context("the container runtime is unknown; see the Node's events")
}

async fn handler(agent: &Agent, pod: &Pod) -> anyhow::Result<Option<String>> {
    let Some(name) = pod.spec.as_ref().and_then(|spec| spec.runtime_class_name.as_ref()) else {
        return Ok(None);
    };
    let class = Api::<RuntimeClass>::all(agent.client.clone()).get(name).await;
    Ok(Some(class.with_context(|| format!("reading the RuntimeClass {name}"))?.handler))
}

fn prepared_entries<'a>(files: &Files, tenants: &'a Tenants) -> Vec<(&'a Entry, Limits)> {
    tenants.checkpoint.own.iter().filter_map(|it| Some((it, files.limits(&it.token)?))).collect()
}

fn prepare(files: &Files, entry: &Entry, tenants: &Tenants, survey: &Survey) -> anyhow::Result<()> {
    let delivery = decide::delivery(entry, tenants, &prepared_entries(files, tenants), survey)?;
    files.write(&entry.token, delivery).context("writing the container's CDI spec")
}
