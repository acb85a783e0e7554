//! What every part of the running scheduler shares.

use std::net::SocketAddr;
use std::sync::MutexGuard;

use aliquot_cluster::rules::Rules;
use kube::Client;
use tokio::sync::Semaphore;

use crate::lock::StateLock;
use crate::metrics::Metrics;
use crate::state::store::SchedulerState;

#[derive(Clone, Debug)]
pub struct Options {
    /// Of the webhook's Service, its Secret and its MutatingWebhookConfiguration.
    pub name: String,
    pub namespace: String,
    pub rules: Rules,
    /// On loopback, because whoever reaches it can bind pods.
    pub extender_port: u16,
    pub webhook_address: SocketAddr,
    pub metrics_address: SocketAddr,
    /// That of the kube-scheduler in the same pod. With none, this is the only replica.
    pub lease: Option<String>,
    /// For a pod on the host's network, where other pods could reach an extender on loopback.
    pub webhook_only: bool,
}

pub struct Scheduler {
    pub options: Options,
    pub client: Client,
    pub lock: StateLock,
    pub metrics: Metrics,
    /// A permit for each Binding that is on its way.
    pub bindings: Semaphore,
}

impl Scheduler {
    pub fn state(&self) -> MutexGuard<'_, SchedulerState> {
        self.lock.state()
    }
}

/// Two of the largest objects that the API server takes, or the names of a very large fleet.
pub const MAX_BODY_BYTES: usize = 16 << 20;

/// How many Bindings are on their way at once, and as many head starts. Each takes a connection of its own.
pub const WRITES_IN_A_BURST: usize = 32;
