//! What the agent's I/O needs. All that it knows is in `reconcile::State`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use aliquot_cluster::rules::Rules;
use aliquot_devices::HostRoot;
use aliquot_model::Uid;
use kube::Client;
use tokio::sync::Mutex;

use crate::discovery::discoverer::Discoverer;

#[derive(Clone, Debug)]
pub struct Options {
    pub node_name: String,
    /// The agent's own, if it runs in one.
    pub pod: Option<Uid>,
    /// The ConfigMap in our own namespace that holds the settings.
    pub settings_name: String,
    pub rules: Rules,
    pub host: HostRoot,
    /// A path on the host.
    pub kubelet_root: PathBuf,
    pub metrics_address: SocketAddr,
}

impl Options {
    /// Where this process finds the kubelet's root.
    pub fn kubelet(&self) -> PathBuf {
        self.host.locate(&self.kubelet_root)
    }
}

pub struct Agent {
    pub options: Options,
    pub client: Client,
    /// Locked for as long as a call into a driver lasts.
    pub discoverer: Arc<Mutex<Discoverer>>,
}
