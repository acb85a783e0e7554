//! Gets each container the cards of its record, with no lock across the node.
//!
//! `Allocate` is not told which pod it is for, so it answers with a fresh token. The kubelet's
//! checkpoint then ties the token to a container, and the token's CDI spec is written from that
//! container's record. `PreStartContainer` is the barrier.

mod cgroup;
pub mod claims;
mod decide;
pub mod enforcement;
mod ffi;
mod files;
mod lapse;
mod limiter;
mod lingering;
mod masks;
mod selinux;
#[cfg(test)]
pub(crate) mod tests;
mod token;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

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
pub use limiter::{PRELOAD_PATH, executable_directory};
pub use lingering::Lingering;
pub use token::{Token, allocation};
use tokio::time::{sleep, timeout};

use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

use crate::Agent;
use crate::kubelet::checkpoint::{Checkpoint, Entry};
use crate::kubelet::{self, Reply};
use crate::plugin::proto::handover_server::{Handover, HandoverServer};
use crate::plugin::{self, proto};
use crate::runtime::Runtime;
use crate::survey::Survey;
use crate::tenants::{Tenants, live};

const WATCH_POLL: Duration = Duration::from_millis(50);
/// The kubelet gives PreStart 30 seconds, and tries again after an error.
const WATCH_PATIENCE: Duration = Duration::from_secs(10);
const ASSIGNMENT_PATIENCE: Duration = Duration::from_secs(5);

const LINGERING_POLL: Duration = Duration::from_millis(500);
const LINGERING_PATIENCE: Duration = Duration::from_secs(20);

/// With the containers that have outlived their pods. The caller holds the handover's lock.
fn with_lingering(agent: &Agent, files: &Files, tenants: Tenants, survey: &Survey) -> Tenants {
    let before = agent.adopted.borrow().clone();
    let lingering = Lingering::find(&agent.config.host, files, &tenants, before);
    agent.adopted.send_replace([tenants.adopted(&survey.gpus), lingering.adopted.clone()].concat());
    Tenants { lingering, ..tenants }
}

/// Writes specs as soon as their tokens are known, because containerd takes a moment to notice a
/// new file, and removes those of ended pods, because it slows down as they pile up. If it
/// `mends`, it also puts right the files of the others. Returns the pods that have no room.
pub fn prepare_all(
    agent: &Agent,
    tenants: Tenants,
    survey: &Survey,
    mends: bool,
) -> anyhow::Result<BTreeSet<PodUid>> {
    let mut overbooked = BTreeSet::new();
    let Some(runtime) = &survey.runtime else { return Ok(overbooked) };
    let files = Files::new(&agent.config.host, runtime);
    let tenants = with_lingering(agent, &files, tenants, survey);
    let mut prepared = prepared_entries(&files, &tenants);
    for entry in tenants.own().filter(|entry| mends || !files.has(&entry.token)) {
        // The same refusal reaches the pod's events at PreStart.
        if let Err(error) = prepare(&files, entry, &tenants, &mut prepared, survey) {
            tracing::debug!(%entry.pod, entry.container, "not prepared: {error:#}");
            if let Some(Withheld::Overbooked(_)) = error.downcast_ref() {
                overbooked.insert(entry.pod.clone());
            }
        }
    }
    claims::refresh(&agent.config.host, &files, &tenants, survey);
    for token in tenants.lingering.ended.iter().filter(|_| tenants.checkpoint.exists) {
        files
            .remove(token)
            .unwrap_or_else(|error| tracing::warn!(%error, "an ended pod's files stay"));
    }
    Ok(overbooked)
}

/// Answers the device plugin.
pub async fn serve(agent: &Arc<Agent>) -> anyhow::Result<()> {
    let socket =
        plugin::agent_socket(&agent.config.host).context("making the plugin's directory")?;
    let calls = UnixListenerStream::new(kubelet::listen(&socket)?);
    let served = tonic::transport::Server::builder()
        .serve_with_incoming(HandoverServer::new(Barrier(agent.clone())), calls);
    served.await.context("answering the device plugin")
}

struct Barrier(Arc<Agent>);

#[tonic::async_trait]
impl Handover for Barrier {
    async fn pre_start(&self, request: Request<proto::Slots>) -> Reply<proto::Ready> {
        let proto::Slots { resource, ids } = request.into_inner();
        before_start(&self.0, &resource, &ids.into_iter().collect()).await.map_err(|error| {
            tracing::warn!("a container is held back: {error:#}");
            Status::failed_precondition(format!("Aliquot: {error:#}"))
        })?;
        Ok(Response::new(proto::Ready {}))
    }
}

/// Succeeds once every container that holds exactly `slots` has a current spec.
async fn before_start(
    agent: &Agent,
    resource: &str,
    slots: &BTreeSet<String>,
) -> anyhow::Result<()> {
    let (began, tenants) = (Instant::now(), agent.tenants()?);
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

    let is_its_mirror = |it: &Pod| pod::mirrored(it) == Some(&uid.0);
    let pod = until_watched(agent, |it| pod::uid(it) == *uid || is_its_mirror(it)).await?;
    ensure!(pod::uid(&pod) == *uid, "a static pod cannot have GPUs; make it a DaemonSet");
    let assigned = async {
        while live(agent.pods.state()).get(uid).is_some_and(|it| pod::assignment(it).is_none()) {
            sleep(WATCH_POLL).await;
        }
    };
    // A pod that came by another way than our scheduler gets its assignment a moment later.
    let _ = timeout(ASSIGNMENT_PATIENCE, assigned).await;
    let survey = agent.current_survey().await?;
    let runtime = known_runtime(&survey)?;
    if runtime.depends_on_handler() {
        let obstacle = runtime.handler_obstacle(handler(agent, &pod).await?.as_deref());
        obstacle.map_or(Ok(()), |why| Err(anyhow!(why)))?;
    }

    let files = Files::new(&agent.config.host, runtime);
    loop {
        let alone = agent.handover_lock.lock().await;
        // Others may have been admitted while this one waited.
        let tenants = with_lingering(agent, &files, agent.tenants()?, &survey);
        let mut prepared = prepared_entries(&files, &tenants);
        let outcome =
            holders.iter().try_for_each(|it| prepare(&files, it, &tenants, &mut prepared, &survey));
        let waits =
            |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Withheld::Lingering(_)));
        if !outcome.as_ref().is_err_and(waits) || began.elapsed() > LINGERING_PATIENCE {
            return outcome;
        }
        drop(alone);
        sleep(LINGERING_POLL).await;
    }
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
    seen.context("the node's agent has not heard of the pod from the API server yet; the container starts once it has")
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

fn prepare<'a>(
    files: &Files,
    entry: &'a Entry,
    tenants: &Tenants,
    prepared: &mut Vec<(&'a Entry, Limits)>,
    survey: &Survey,
) -> anyhow::Result<()> {
    let delivery = decide::delivery(entry, tenants, prepared, survey)?;
    prepared.retain(|(other, _)| other.token != entry.token);
    prepared.push((entry, delivery.limits.clone()));
    files.write(&entry.token, delivery).context("writing the container's CDI spec")
}
