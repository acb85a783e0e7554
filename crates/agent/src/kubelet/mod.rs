//! The kubelet's side: its device plugin API, its checkpoint, and the slots that it counts.

pub mod checkpoint;
pub mod plugin;
pub mod slots;

use std::path::Path;

use tonic::transport::{Channel, Endpoint};

#[allow(clippy::all, dead_code)]
pub mod proto {
    tonic::include_proto!("v1beta1");
}

/// The kubelet uses it whatever its root directory is.
const PLUGIN_DIRECTORY: &str = "/var/lib/kubelet/device-plugins";

pub async fn connect(socket: &Path) -> Result<Channel, tonic::transport::Error> {
    Endpoint::from_shared(format!("unix://{}", socket.display()))?.connect().await
}
