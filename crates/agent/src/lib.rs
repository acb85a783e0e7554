//! Labels a node, publishes its GPUs, and hands each container the cards that the scheduler recorded.
//!
//! The agent checks and obeys; it never picks a card. All that it writes follows from the
//! kubelet's checkpoint, the node's pods and claims, and the hardware, so it may be killed at any time.

mod cdi;
mod dra;
mod events;
mod examine;
mod handover;
mod http;
mod kubelet;
pub mod labeller;
pub mod metrics;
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

use aliquot_cluster::node;
use aliquot_core::books::PodUid;
use aliquot_core::dialect::Dialects;
use aliquot_core::dra::Allocation;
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

const SETTINGS_KEY: &str = "gpus.yaml";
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
    slots: watch::Sender<kubelet::slots::Offer>,
    facts: watch::Sender<Option<step::KubeletFacts>>,
    slices: watch::Sender<dra::Published>,
    /// The claims that the kubelet has asked for and not given up, prepared or not.
    awaited: watch::Sender<HashMap<handover::Token, Allocation>>,
    /// Held while specs are written, so that two pods are not both admitted to the same room.
    handover_lock: Mutex<()>,
    /// Rung when the pods, the kubelet's checkpoint or the survey have changed.
    handover_due: Notify,
    survey_due: Notify,
}

impl Agent {
    fn node(&self) -> Option<Arc<Node>> {
        self.node.state().pop()
    }

    fn tenants(&self) -> anyhow::Result<Tenants> {
        let host = &self.config.host;
        let (checkpoint, claims) =
            (kubelet::checkpoint::read(host)?, handover::claims::prepared(host)?);
        Ok(Tenants { checkpoint, claims, ..self.watched_tenants() })
    }

    /// Those that the API server alone shows.
    fn watched_tenants(&self) -> Tenants {
        let (dialects, pods) = (self.config.dialects.clone(), tenants::live(self.pods.state()));
        let (mut due_to_claims, awaited) = (dra::offered(self), self.awaited.borrow());
        let parts = awaited.values().flat_map(|claim| &claim.parts).filter(|part| !part.is_admin);
        due_to_claims.extend(parts.map(|part| part.grant.id.clone()));
        Tenants { dialects, pods, due_to_claims, ..Tenants::default() }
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
        let claims = || handover::claims::prepared(&self.config.host).unwrap_or_default();
        let unread = |_| Tenants { claims: claims(), ..self.watched_tenants() };
        let tenants = self.tenants().unwrap_or_else(unread);
        let circumstances = Circumstances { runtime, pause, settings: self.settings(), tenants };
        // The guard comes back, so that no older survey is sent after a newer one.
        let look = move || (surveyor.survey(circumstances), surveyor);
        let ((survey, status), _guard) = tokio::task::spawn_blocking(look).await?;
        let survey = Arc::new(survey);
        self.status.send_replace(status);
        if self.survey.send_replace(survey.clone()) != survey {
            self.handover_due.notify_one();
        }
        Ok(survey)
    }

    async fn keep_surveying(&self) -> anyhow::Result<()> {
        let (mut published, mut reported) = (None, None);
        loop {
            let survey = self.resurvey().await?;
            let publish = async {
                publish::node(self, &survey, &mut published).await?;
                if let Some(complaint) =
                    survey.complaint.as_ref().filter(|_| survey.complaint != reported)
                {
                    events::about_node(self, EventType::Warning, "GPUSettingsRefused", complaint)
                        .await?;
                }
                reported.clone_from(&survey.complaint);
                handover::inspect_limiters(self).await
            };
            if let Err(error) = publish.await {
                tracing::warn!("{error:#}; trying again");
            }
            // A change to the Node and the passing of time call for the same look.
            let _ = timeout(SURVEY_PERIOD, self.survey_due.notified()).await;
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
    let events = watcher(api, watcher::Config::default().fields(&fields)).default_backoff();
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
    let client = Client::try_default().await.context("connecting to Kubernetes")?;
    let ((node, node_writer), (pods, pods_writer)) = (reflector::store(), reflector::store());
    let (settings, settings_writer) = reflector::store();
    let agent = Arc::new(Agent {
        surveyor: Arc::new(Mutex::new(Surveyor::new(
            &config.host,
            config.nvidia_driver_root.clone(),
        ))),
        survey: watch::Sender::default(),
        status: watch::Sender::default(),
        slots: watch::Sender::default(),
        facts: watch::Sender::default(),
        slices: watch::Sender::default(),
        awaited: watch::Sender::default(),
        handover_lock: Mutex::default(),
        handover_due: Notify::new(),
        survey_due: Notify::new(),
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
            kubelet::plugin::serve_all(&agent),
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
