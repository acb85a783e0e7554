//! The scheduler extender and the admission webhook.
//!
//! Watch events feed the core's synchronous ledger. Filter answers from it with no API call, and
//! bind makes one write.

mod admission;
mod certificates;
mod extender;
mod upkeep;
mod watch;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use aliquot_core::dialect::Dialects;
use aliquot_core::ledger::Ledger;
use aliquot_core::placement::Policy;
use anyhow::Context;
use kube::Client;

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
}

struct Scheduler {
    config: Config,
    client: Client,
    ledger: Mutex<Ledger>,
    pods_listed: AtomicBool,
    nodes_listed: AtomicBool,
    quotas_listed: AtomicBool,
}

impl Scheduler {
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Until all the lists are in, a full card would look free.
    fn is_ready(&self) -> bool {
        let lists = [&self.pods_listed, &self.nodes_listed, &self.quotas_listed];
        lists.iter().all(|listed| listed.load(Ordering::Acquire))
    }
}

/// Runs until it fails. It keeps nothing that the API server lacks, so it may be killed at any time.
pub async fn run(config: Config) -> anyhow::Result<()> {
    let client = Client::try_default().await.context("connecting to Kubernetes")?;
    let (pods_listed, nodes_listed, quotas_listed) = Default::default();
    let ledger = Mutex::new(Ledger::new(config.policy));
    let scheduler =
        Arc::new(Scheduler { config, client, ledger, pods_listed, nodes_listed, quotas_listed });
    tokio::select! {
        ended = extender::serve(scheduler.clone()) => ended,
        ended = admission::serve(scheduler.clone()) => ended,
        ended = watch::pods(&scheduler) => ended,
        ended = watch::nodes(&scheduler) => ended,
        ended = watch::quotas(&scheduler) => ended,
        ended = upkeep::settle_promises(&scheduler) => ended,
        ended = upkeep::offer_room(&scheduler) => ended,
    }
}
