//! What the agent and the device plugin share on the host.

use std::path::{Path, PathBuf};
use std::{fs, io};

use aliquot_devices::{HostRoot, files};
use aliquot_model::Record;
use anyhow::Context;
use futures::StreamExt;
use tokio::net::UnixStream;

use crate::kubelet::slots::Offer;
use crate::kubelet::sockets::{PLUGIN_DIRECTORY, SOCKET_PREFIX};

/// The host's directory that the two processes share. It outlasts a reboot.
pub const SHARED_DIRECTORY: &str = "/var/lib/aliquot/plugin";

pub fn shared(host: &HostRoot, name: &str) -> PathBuf {
    host.locate(SHARED_DIRECTORY).join(name)
}

pub(crate) fn agent_socket(host: &HostRoot) -> io::Result<PathBuf> {
    fs::create_dir_all(host.locate(SHARED_DIRECTORY)).map(|()| shared(host, "agent.sock"))
}

pub(crate) fn store(host: &HostRoot, offer: &Offer) -> anyhow::Result<()> {
    let stored = files::replace(&shared(host, Offer::NAME), offer.encode().as_bytes());
    stored.with_context(|| format!("writing {SHARED_DIRECTORY}/{}", Offer::NAME))
}

pub fn sockets(host: &HostRoot) -> impl Iterator<Item = PathBuf> {
    let names = host.names(PLUGIN_DIRECTORY).into_iter().filter(|it| it.starts_with(SOCKET_PREFIX));
    names.map(|name| host.locate(Path::new(PLUGIN_DIRECTORY).join(name)))
}

/// A starting kubelet removes the sockets, so one that answers belongs to this kubelet's plugin.
pub(crate) async fn is_registered(host: &HostRoot) -> bool {
    futures::stream::iter(sockets(host)).any(async |it| UnixStream::connect(it).await.is_ok()).await
}
