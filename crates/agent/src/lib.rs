//! Publishes a node's GPUs, and hands each container the cards that the scheduler recorded.
//!
//! The agent checks and obeys; it never picks a card. All that it writes follows from the
//! kubelet's checkpoint, the node's pods and the hardware, so it may be killed at any time.

mod cdi;
mod chroot;
mod driver_files;
mod handover;
mod kubelet;
mod publish;
mod runtime;
mod survey;

use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aliquot_cluster::node;
use aliquot_core::dialect::DIALECTS;
use aliquot_devices::HostRoot;
use anyhow::{Context, bail};
use futures::future::try_join_all;
use futures::{StreamExt, TryFutureExt};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::runtime::reflector::{self, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use survey::{Survey, Surveyor};
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::timeout;

const SURVEY_PERIOD: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Config {
    pub node_name: String,
    pub host: HostRoot,
    /// This and the next are paths on the host, for what is not in a usual place.
    pub nvidia_driver_root: Option<PathBuf>,
    pub runtime_socket: Option<PathBuf>,
}

struct Agent {
    config: Config,
    client: Client,
    node: Store<Node>,
    pods: Store<Pod>,
    surveyor: Arc<Mutex<Surveyor>>,
    survey: watch::Sender<Arc<Survey>>,
    slots: watch::Sender<kubelet::slots::Offer>,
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

    /// Looks at the hardware, the driver's files and the container runtime afresh.
    async fn resurvey(&self) -> anyhow::Result<Arc<Survey>> {
        let runtime =
            runtime::probe(&self.config.host, self.config.runtime_socket.as_deref()).await;
        let pause = self.node().and_then(|node| node::operator_pause(&node.metadata));
        let mut surveyor = self.surveyor.clone().lock_owned().await;
        // The guard comes back, so that no older survey is sent after a newer one.
        let look = move || (Arc::new(surveyor.survey(runtime, pause)), surveyor);
        let (survey, _guard) = tokio::task::spawn_blocking(look).await?;
        if self.survey.send_replace(survey.clone()) != survey {
            self.handover_due.notify_one();
        }
        Ok(survey)
    }

    async fn keep_surveying(&self) -> anyhow::Result<()> {
        loop {
            let survey = self.resurvey().await?;
            if let Err(error) = publish::node(self, &survey.inventory()).await {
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
    let agent = Arc::new(Agent {
        surveyor: Arc::new(Mutex::new(Surveyor::new(&config))),
        survey: watch::Sender::default(),
        slots: watch::Sender::default(),
        handover_lock: Mutex::default(),
        handover_due: Notify::new(),
        survey_due: Notify::new(),
        config,
        client: client.clone(),
        node,
        pods,
    });
    let name = &agent.config.node_name;
    let serve = async {
        tokio::try_join!(agent.node.wait_until_ready(), agent.pods.wait_until_ready())?;
        let node = agent
            .node()
            .with_context(|| format!("the cluster has no node {name:?}; check --node-name"))?;
        agent.surveyor.lock().await.recall(node::inventory(&node.metadata).unwrap_or_default());
        agent.resurvey().await?;
        let plugins =
            try_join_all(DIALECTS.iter().map(|it| kubelet::plugin::serve(&agent, it.count)));
        tokio::try_join!(
            agent.keep_surveying(),
            kubelet::checkpoint::watch(&agent.config.host, &agent.handover_due),
            handover::keep_in_step(&agent),
            plugins.map_ok(drop),
        )
    };
    tokio::try_join!(
        mirror(
            Api::all(client.clone()),
            format!("metadata.name={name}"),
            node_writer,
            &agent.survey_due
        ),
        mirror(Api::all(client), format!("spec.nodeName={name}"), pods_writer, &agent.handover_due),
        serve,
    )?;
    Ok(())
}
