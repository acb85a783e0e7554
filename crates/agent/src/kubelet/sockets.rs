//! The kubelet's sockets, and ours beside them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aliquot_devices::files::if_present;
use anyhow::Context;
use tokio::net::UnixListener;
use tokio::time::timeout;
use tonic::transport::{Channel, Endpoint};

use super::proto::pod_resources;
use super::root::POD_RESOURCES_SOCKET;

/// The kubelet uses it whatever its root directory is.
pub const PLUGIN_DIRECTORY: &str = "/var/lib/kubelet/device-plugins";

pub const SOCKET_PREFIX: &str = "aliquot-";

pub type Reply<T> = Result<tonic::Response<T>, tonic::Status>;

/// The file of one of ours, which is removed with this. Others would dial one that is left for ever.
pub struct Socket(pub PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// In place of any socket that an earlier agent left.
pub fn listen(socket: &Path) -> anyhow::Result<UnixListener> {
    let listener = if_present(fs::remove_file(socket)).and_then(|_| UnixListener::bind(socket));
    listener.with_context(|| format!("listening on {}", socket.display()))
}

pub async fn connect(socket: &Path) -> Result<Channel, tonic::transport::Error> {
    Endpoint::from_shared(format!("unix://{}", socket.display()))?.connect().await
}

/// Has the kubelet drop the entries of pods that have ended, which it does before it lists the
/// others. While one is left, it takes that resource for a plugin's.
pub async fn drop_ended_entries(kubelet_root: &Path) -> anyhow::Result<()> {
    let list = async {
        let kubelet = connect(&kubelet_root.join(POD_RESOURCES_SOCKET)).await?;
        let mut client =
            pod_resources::pod_resources_lister_client::PodResourcesListerClient::new(kubelet);
        anyhow::Ok(client.list(pod_resources::Empty {}).await.map(drop)?)
    };
    timeout(Duration::from_secs(2), list).await?
}
