//! The scheduler extender and the admission webhook.
//!
//! Watch events feed the core's synchronous ledger. Filter answers from it with no API call, and
//! bind makes one write. Every replica admits pods, and only the leader places them.

mod admission;
mod certificates;
mod extender;
mod http;
mod leadership;
mod metrics;
mod probes;
mod upkeep;
mod volcano;
mod watch;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use aliquot_core::dialect::Dialects;
use aliquot_core::ledger::Ledger;
use aliquot_core::placement::Policy;
use anyhow::{Context, ensure};
use kube::Client;
use leadership::Role;
pub use metrics::Metrics;
use tokio::time::timeout;

/// Two of the largest objects that the API server takes, or the names of a very large fleet.
const MAX_BODY_BYTES: usize = 16 << 20;

/// kube-scheduler knows that it leads a moment before we do, and our books then take a while.
const TAKEOVER_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct Config {
    /// Of the webhook's Service, its Secret and its MutatingWebhookConfiguration.
    pub name: String,
    pub namespace: String,
    /// The kube-scheduler profiles that call this extender. GPU pods are routed to the first.
    pub profiles: Vec<String>,
    /// For NVIDIA pods that name none.
    pub runtime_class: Option<String>,
    pub dialects: Dialects,
    /// For the pods that name none.
    pub policy: Policy,
    /// On loopback, because whoever reaches it can bind pods.
    pub extender_port: u16,
    pub webhook_address: SocketAddr,
    pub metrics_address: SocketAddr,
    /// That of the kube-scheduler in the same pod. With none, this is the only replica.
    pub lease: Option<String>,
    pub volcano_address: Option<SocketAddr>,
}

struct Scheduler {
    config: Config,
    client: Client,
    ledger: Mutex<Ledger>,
    role: tokio::sync::watch::Sender<Role>,
    metrics: Metrics,
}

impl Scheduler {
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Decides on whole books, as the leader, or not at all.
    async fn as_leader<T>(&self, decide: impl FnOnce(&mut Ledger) -> T) -> anyhow::Result<T> {
        let mut role = self.role.subscribe();
        let _ = timeout(TAKEOVER_PATIENCE, role.wait_for(|it| *it == Role::Leader)).await;
        let mut ledger = self.ledger();
        ensure!(
            *role.borrow() == Role::Leader,
            "this replica of Aliquot does not lead, or is still reading the cluster"
        );
        Ok(decide(&mut ledger))
    }
}

/// Runs until `stop`, or until it fails. It keeps nothing that the API server lacks, so it may
/// also be killed at any time.
pub async fn run(
    config: Config,
    stop: impl Future<Output = ()> + Send + 'static,
) -> anyhow::Result<()> {
    let mut connection = kube::Config::infer().await.context("connecting to Kubernetes")?;
    // Its retries last minutes, by when the ledger has taken a write for settled. And to it, a
    // disruption budget's refusal is only a reason to try again.
    connection.default_retry = false;
    let (client, (ledger, role, metrics)) = (Client::try_from(connection)?, Default::default());
    let scheduler = Arc::new(Scheduler { config, client, ledger, role, metrics });
    // In tasks of their own, so that no work on the books keeps a call from being accepted.
    tokio::select! {
        ended = tokio::spawn(extender::serve(scheduler.clone())) => ended?,
        ended = tokio::spawn(admission::serve(scheduler.clone(), stop)) => ended?,
        ended = tokio::spawn(volcano::serve(scheduler.clone())) => ended?,
        ended = tokio::spawn(metrics::serve(scheduler.clone())) => ended?,
        ended = leadership::serve_terms(&scheduler) => ended,
    }
}
