//! Labels a node, publishes its GPUs, and hands each container the cards that the scheduler recorded.
//!
//! The agent checks and obeys; it never picks a card. All that it writes follows from the
//! kubelet's checkpoint, the node's pods and claims, and the hardware, so it may be killed at any time.

mod cdi;
mod containers;
mod dra;
mod events;
mod examine;
mod handover;
mod http;
mod kubelet;
pub mod labeller;
pub mod metrics;
pub mod plugin;
mod publish;
mod runtime;
mod state;
mod step;
mod survey;
mod tenants;

use std::collections::HashMap;
use std::fmt::Debug;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aliquot_cluster::{SETTINGS_KEY, node};
use aliquot_core::books::PodUid;
use aliquot_core::dialect::Dialects;
use aliquot_core::dra::Allocation;
use aliquot_core::load::Footprint;
use aliquot_core::settings::Settings;
use aliquot_core::status::Status;
use aliquot_devices::HostRoot;
use anyhow::{Context, bail};
pub use examine::examine;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube::runtime::events::EventType;
use kube::runtime::reflector::{self, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
pub use publish::withdraw;
use serde::de::DeserializeOwned;
use survey::{Circumstances, Survey, Surveyor};
use tenants::Tenants;
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::timeout;

const SURVEY_PERIOD: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Config {
    pub node_name: String,
    /// The agent's own, if it runs in one.
    pub pod: Option<PodUid>,
    /// The ConfigMap in our own namespace that holds the settings.
    pub settings_name: String,
    pub dialects: Dialects,
    pub host: HostRoot,
    /// This and the next are paths on the host, for what is not in a usual place.
    pub nvidia_driver_root: Option<PathBuf>,
    pub runtime_socket: Option<PathBuf>,
    pub metrics_address: SocketAddr,
    /// Whether the metrics also go by HAMi's names.
    pub hami_metrics: bool,
    /// Those whose pods may open every card unasked.
    pub monitor_namespaces: Vec<String>,
}

struct Agent {
    config: Config,
    client: Client,
    node: Store<Node>,
    pods: Store<Pod>,
    settings: Store<ConfigMap>,
    surveyor: Arc<Mutex<Surveyor>>,
    survey: watch::Sender<Arc<Survey>>,
    /// Apart from the survey, as its changes call for no handover.
    status: watch::Sender<Status>,
    enforcement: watch::Sender<handover::enforcement::Enforcement>,
    /// What the adopted pods hold, kept for those whose containers outlive them.
    adopted: watch::Sender<Vec<(PodUid, Footprint)>>,
    facts: watch::Sender<Option<step::KubeletFacts>>,
    slices: watch::Sender<dra::Published>,
    /// The claims that the kubelet has asked for and not given up, prepared or not.
    awaited: watch::Sender<HashMap<handover::Token, Allocation>>,
    /// Held while specs are written, so that two pods are not both admitted to the same room.
    handover_lock: Mutex<()>,
    /// Rung when the pods, the kubelet's checkpoint or the survey have changed.
    handover_due: Notify,
    inspection_due: Notify,
    survey_due: Notify,
    publication_due: Notify,
}

impl Agent {
    fn node(&self) -> Option<Arc<Node>> {
        self.node.state().pop()
    }

    fn tenants(&self) -> anyhow::Result<Tenants> {
        let checkpoint = kubelet::checkpoint::read(&self.config.host)?;
        Ok(Tenants { checkpoint, ..self.tenants_but_for_checkpoint() })
    }

    fn tenants_but_for_checkpoint(&self) -> Tenants {
        let (claims, damaged_claims) = handover::claims::prepared(&self.config.host);
        let (dialects, pods) = (self.config.dialects.clone(), tenants::live(self.pods.state()));
        let (mut due_to_claims, awaited) = (dra::offered(self), self.awaited.borrow());
        let parts = awaited.values().flat_map(|claim| &claim.parts).filter(|part| !part.is_admin);
        due_to_claims.extend(parts.map(|part| part.grant.id.clone()));
        Tenants { dialects, pods, claims, damaged_claims, due_to_claims, ..Tenants::default() }
    }

    fn settings(&self) -> Result<Settings, String> {
        let name = &self.config.settings_name;
        let (map, node) = (self.settings.state().pop(), self.node().unwrap_or_default());
        let text = map.as_ref().and_then(|map| map.data.as_ref()?.get(SETTINGS_KEY));
        let text = text.ok_or_else(|| {
            format!("the ConfigMap {name} has no {SETTINGS_KEY}; install the chart again")
        })?;
        let settings: Settings = serde_saphyr::from_str(text).map_err(|error| {
            format!(
                "{SETTINGS_KEY} in the ConfigMap {name} is not applied: {}",
                error.without_snippet()
            )
        })?;
        Ok(settings.for_node(&self.config.node_name, node.labels()))
    }

    /// Looks at the hardware, the driver's files and the container runtime afresh.
    async fn resurvey(&self) -> anyhow::Result<Arc<Survey>> {
        let runtime =
            runtime::probe(&self.config.host, self.config.runtime_socket.as_deref()).await;
        let pause = self.node().and_then(|node| node::operator_pause(&node.metadata));
        let mut surveyor = self.surveyor.clone().lock_owned().await;
        // The handover reports a checkpoint that cannot be read, and the cards are looked at all the same.
        let tenants = self.tenants().unwrap_or_else(|_| self.tenants_but_for_checkpoint());
        let circumstances = Circumstances { runtime, pause, settings: self.settings(), tenants };
        // The guard comes back, so that no older survey is sent after a newer one.
        let look = move || (surveyor.survey(circumstances), surveyor);
        let ((survey, status), _guard) = tokio::task::spawn_blocking(look).await?;
        let survey = Arc::new(survey);
        self.status.send_replace(status);
        if self.survey.send_replace(survey.clone()) != survey {
            self.handover_due.notify_one();
        }
        self.publication_due.notify_one();
        Ok(survey)
    }

    /// A container's start waits for a look at the hardware only if the last one no longer holds.
    async fn current_survey(&self) -> anyhow::Result<Arc<Survey>> {
        let last = self.survey.borrow().clone();
        if last.is_current(&self.config.host) { Ok(last) } else { self.resurvey().await }
    }

    async fn keep_surveying(&self) -> anyhow::Result<()> {
        loop {
            // A change to the Node and the passing of time call for the same look.
            let _ = timeout(SURVEY_PERIOD, self.survey_due.notified()).await;
            self.resurvey().await?;
        }
    }

    /// Apart from the survey, which an API server that hangs must not stop.
    async fn keep_publishing(&self) -> anyhow::Result<()> {
        let (mut published, mut reported) = (None, None);
        loop {
            self.publication_due.notified().await;
            let survey = self.survey.borrow().clone();
            let publish = async {
                publish::node(self, &survey, &mut published).await?;
                if let Some(complaint) =
                    survey.complaint.as_ref().filter(|_| survey.complaint != reported)
                {
                    events::about_node(self, EventType::Warning, "GPUSettingsRefused", complaint)
                        .await?;
                }
                reported.clone_from(&survey.complaint);
                anyhow::Ok(())
            };
            if let Err(error) = publish.await {
                tracing::warn!("{error:#}; trying again");
            }
        }
    }
}

/// Keeps a store equal to the API server's objects, and rings `bell` at each change.
async fn mirror<K>(
    api: Api<K>,
    fields: String,
    writer: reflector::store::Writer<K>,
    bell: &Notify,
) -> anyhow::Result<()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let events =
        watcher(api, watcher::Config::default().fields(&fields)).backoff(aliquot_daemon::backoff());
    let mut events = std::pin::pin!(events.reflect(writer));
    while let Some(event) = events.next().await {
        match event {
            Ok(_) => bell.notify_one(),
            Err(error) => tracing::warn!(%error, fields, "a watch failed, and is tried again"),
        }
    }
    bail!("the watch of {fields} ended")
}

/// Runs until it fails.
pub async fn run(config: Config) -> anyhow::Result<()> {
    let client = aliquot_daemon::connect().await?;
    let ((node, node_writer), (pods, pods_writer)) = (reflector::store(), reflector::store());
    let (settings, settings_writer) = reflector::store();
    let agent = Arc::new(Agent {
        surveyor: Arc::new(Mutex::new(Surveyor::new(
            &config.host,
            config.nvidia_driver_root.clone(),
        ))),
        survey: watch::Sender::default(),
        status: watch::Sender::default(),
        enforcement: watch::Sender::default(),
        adopted: watch::Sender::default(),
        facts: watch::Sender::default(),
        slices: watch::Sender::default(),
        awaited: watch::Sender::default(),
        handover_lock: Mutex::default(),
        handover_due: Notify::new(),
        inspection_due: Notify::new(),
        survey_due: Notify::new(),
        publication_due: Notify::new(),
        config,
        client: client.clone(),
        node,
        pods,
        settings,
    });
    let name = &agent.config.node_name;
    let serve = async {
        tokio::try_join!(
            agent.node.wait_until_ready(),
            agent.pods.wait_until_ready(),
            agent.settings.wait_until_ready()
        )?;
        let node = agent
            .node()
            .with_context(|| format!("the cluster has no node {name:?}; check --node-name"))?;
        agent.surveyor.lock().await.recall(node::inventory(&node.metadata).unwrap_or_default());
        agent.resurvey().await?;
        tokio::try_join!(
            agent.keep_surveying(),
            kubelet::checkpoint::watch(&agent.config.host, &agent.handover_due),
            step::keep_in_step(&agent),
            agent.keep_publishing(),
            handover::serve(&agent),
            handover::enforcement::keep_watch(&agent),
            dra::serve(&agent),
            http::serve(&agent),
        )
    };
    tokio::try_join!(
        mirror(
            Api::all(client.clone()),
            format!("metadata.name={name}"),
            node_writer,
            &agent.survey_due
        ),
        mirror(
            Api::default_namespaced(client.clone()),
            format!("metadata.name={}", agent.config.settings_name),
            settings_writer,
            &agent.survey_due
        ),
        mirror(Api::all(client), format!("spec.nodeName={name}"), pods_writer, &agent.handover_due),
        serve,
    )?;
    Ok(())
}
