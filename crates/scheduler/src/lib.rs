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
mod state;
mod upkeep;
mod volcano;
mod watch;

use std::net::SocketAddr;
use std::sync::{Arc, MutexGuard};

use aliquot_core::dialect::Dialects;
use aliquot_core::ledger::Ledger;
use aliquot_core::placement::Policy;
use kube::Client;
pub use metrics::Metrics;
use state::State;

/// Two of the largest objects that the API server takes, or the names of a very large fleet.
const MAX_BODY_BYTES: usize = 16 << 20;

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
    state: State,
    metrics: Metrics,
}

impl Scheduler {
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.state.ledger()
    }
}

/// Runs until `stop`, or until it fails. It keeps nothing that the API server lacks, so it may
/// also be killed at any time.
pub async fn run(
    config: Config,
    stop: impl Future<Output = ()> + Send + 'static,
) -> anyhow::Result<()> {
    let (client, state) = (aliquot_daemon::connect().await?, State::new(config.policy));
    let scheduler = Arc::new(Scheduler { config, client, state, metrics: Metrics::default() });
    // In tasks of their own, so that no work on the books keeps a call from being accepted.
    tokio::select! {
        ended = tokio::spawn(extender::serve(scheduler.clone())) => ended?,
        ended = tokio::spawn(admission::serve(scheduler.clone(), stop)) => ended?,
        ended = tokio::spawn(volcano::serve(scheduler.clone())) => ended?,
        ended = tokio::spawn(metrics::serve(scheduler.clone())) => ended?,
        ended = leadership::serve_terms(&scheduler) => ended,
    }
}
