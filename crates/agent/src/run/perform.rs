//! Does what a pass has decided. Files are written at once, and all else in the background.

use std::fs;
use std::sync::Arc;
use std::time::Instant;

use aliquot_devices::files::{if_present, replace};
use aliquot_model::Record;
use anyhow::Context;
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use k8s_openapi::api::core::v1::{Namespace, Node};
use kube::runtime::reflector::Store;
use tokio::sync::Mutex;

use crate::container::claim_records::record;
use crate::container::files::Files;
use crate::container::running::running;
use crate::context::Agent;
use crate::discovery::discoverer::Circumstances;
use crate::discovery::hardware::Hardware;
use crate::discovery::runtime;
use crate::enforcement::Inspector;
use crate::enforcement::idle::Warnings;
use crate::kubelet::device_plugin::shared;
use crate::kubelet::{dra, sockets};
use crate::node_pods::NodePods;
use crate::publish::{node, slices};
use crate::reconcile::action::{Action, FileAction, Job};
use crate::reconcile::inbox::{Inbox, Update};
use crate::reconcile::state::State;

pub struct Performer<'a> {
    agent: &'a Arc<Agent>,
    inbox: &'a Inbox,
    inspector: Mutex<(Inspector, Warnings)>,
    namespaces: Store<Namespace>,
}

fn logged<T>(outcome: anyhow::Result<T>) -> Option<T> {
    outcome.inspect_err(|error| tracing::warn!("{error:#}; trying again")).ok()
}

impl<'a> Performer<'a> {
    pub fn new(agent: &'a Arc<Agent>, inbox: &'a Inbox, namespaces: Store<Namespace>) -> Self {
        Self { agent, inbox, namespaces, inspector: Mutex::default() }
    }

    /// Returns the job that it has begun, if any. A job's error ends the agent.
    pub fn perform(
        &self,
        action: Action,
        state: &mut State,
    ) -> Option<LocalBoxFuture<'_, anyhow::Result<Update>>> {
        match action {
            Action::StoreSlots(offer) => {
                state.slots_error = shared::store(&self.agent.options.host, &offer)
                    .err()
                    .map(|it| format!("{it:#}"));
            }
            Action::File(action) => _ = logged(self.write(action, state)),
            Action::Answer { caller, first, verdict } => {
                _ = caller
                    .send(first.into_iter().try_for_each(|it| self.write(it, state)).and(verdict));
            }
            Action::Kill(token) => {
                let all = running(&self.agent.options.host);
                all.iter()
                    .filter(|it| it.mounts.token.as_ref() == Some(&token))
                    .for_each(|it| it.kill());
                let node_pods = &state.observed.node_pods;
                let pod =
                    node_pods.pods.get(&node_pods.own().find(|it| it.token == token)?.pod)?.clone();
                let tell = async move {
                    let note = "its processes are killed, as it uses more GPU memory than its share, and a pod that booked that memory needs it";
                    crate::publish::events::warn(self.agent, &pod, "GPUMemoryReclaimed", note)
                        .await;
                    Ok(Box::new(|_: &mut State| ()) as Update)
                };
                return Some(tell.boxed_local());
            }
            Action::Start(job) => {
                let (node, node_pods) =
                    (state.observed.node.clone(), state.observed.node_pods.clone());
                return Some(self.run(job, node, node_pods, state.offered.clone()).boxed_local());
            }
        }
        None
    }

    fn write(&self, action: FileAction, state: &State) -> anyhow::Result<()> {
        let host = &self.agent.options.host;
        let files = Files::new(
            host,
            state.hardware.runtime.as_ref().context("the container runtime is unknown")?,
        );
        match action {
            FileAction::WriteSpec(token, spec) => {
                files.write(&token, spec).context("writing the container's CDI spec")
            }
            FileAction::RemoveFiles(token) => {
                files.remove(&token).context("removing a container's files")
            }
            FileAction::RecordClaim(token, claim) => {
                replace(&record(host, &token), claim.encode().as_bytes())
                    .context("recording the claim")
            }
            FileAction::ForgetClaim(token) => if_present(fs::remove_file(record(host, &token)))
                .map(drop)
                .context("removing the claim's record"),
        }
    }

    async fn run(
        &self,
        job: Job,
        node: Arc<Node>,
        node_pods: Arc<NodePods>,
        hardware: Arc<Hardware>,
    ) -> anyhow::Result<Update> {
        let agent = self.agent;
        Ok(match job {
            Job::Discover(circumstances) => self.discover(circumstances).await?,
            Job::Inspect(idle) => {
                let (inspector, warnings) = &mut *self.inspector.lock().await;
                let mut found = inspector.inspect(agent, &node_pods, &hardware).await;
                found.idle = warnings.tend(agent, (&node_pods.pods, &self.namespaces), &idle).await;
                Box::new(|state| state.inspected(found, Instant::now()))
            }
            Job::PublishNode(update) => {
                let is_written = logged(node::write(agent, &node, update).await).is_some();
                Box::new(move |state| state.publication.end(is_written, Instant::now()))
            }
            Job::DropEndedEntries => {
                let has_dropped =
                    sockets::drop_ended_entries(&agent.options.kubelet()).await.is_ok();
                Box::new(move |state| state.clearing.end(has_dropped, Instant::now()))
            }
            Job::ServeDra => {
                slices::await_api(agent, self.inbox).await;
                tokio::try_join!(
                    dra::serve(agent.clone(), self.inbox.clone()),
                    slices::watch(agent, self.inbox)
                )?;
                anyhow::bail!("the DRA driver has stopped")
            }
            Job::PublishSlices(wanted) => {
                let stored = logged(
                    slices::write(agent, &node, &wanted)
                        .await
                        .context("publishing the ResourceSlices"),
                );
                Box::new(|state| state.slices.end(wanted, stored, Instant::now()))
            }
        })
    }

    pub async fn discover(&self, circumstances: Circumstances) -> anyhow::Result<Update> {
        let (began, options) = (Instant::now(), &self.agent.options);
        let runtime =
            runtime::probe(&options.host, options.rules.config.runtime_socket.as_deref()).await;
        let mut discoverer = self.agent.discoverer.clone().lock_owned().await;
        let found =
            tokio::task::spawn_blocking(move || discoverer.discover(runtime, circumstances))
                .await?;
        Ok(Box::new(move |state| state.discovered(found, began, Instant::now())))
    }
}
