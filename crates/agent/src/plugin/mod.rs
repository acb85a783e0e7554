//! The device plugin, which is a process apart from the agent.
//!
//! The kubelet fails for good any pod that it meets while no plugin is registered. So this part
//! needs no driver and no API server, and little that could make it crash: it lists the slots that
//! the agent last stored, answers `Allocate` with a token, and passes `PreStartContainer` on.

mod service;
mod succession;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use aliquot_core::record::Record;
use aliquot_devices::HostRoot;
use anyhow::Context;
use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use inotify::{Inotify, WatchMask};
use tokio::net::{TcpListener, UnixStream};
use tokio::sync::{RwLock, watch};

use crate::kubelet::slots::Offer;
use crate::kubelet::{PLUGIN_DIRECTORY, SOCKET_PREFIX};
use crate::state;

#[allow(clippy::all, dead_code)]
pub(crate) mod proto {
    tonic::include_proto!("aliquot.v1");
}

/// The host's directory that the two processes share. It outlasts a reboot.
const SHARED_DIRECTORY: &str = "/var/lib/aliquot/plugin";
/// A successor is ready before this process is told to stop, so only old calls are waited for.
const DRAIN: Duration = Duration::from_secs(25);

fn shared(host: &HostRoot, name: &str) -> PathBuf {
    host.locate(SHARED_DIRECTORY).join(name)
}

pub(crate) fn agent_socket(host: &HostRoot) -> io::Result<PathBuf> {
    fs::create_dir_all(host.locate(SHARED_DIRECTORY)).map(|()| shared(host, "agent.sock"))
}

pub(crate) fn store(host: &HostRoot, offer: &Offer) -> anyhow::Result<()> {
    let stored = state::replace(&shared(host, Offer::NAME), offer.encode().as_bytes());
    stored.with_context(|| format!("writing {SHARED_DIRECTORY}/{}", Offer::NAME))
}

fn sockets(host: &HostRoot) -> impl Iterator<Item = PathBuf> {
    let names = host.names(PLUGIN_DIRECTORY).into_iter().filter(|it| it.starts_with(SOCKET_PREFIX));
    names.map(|name| host.locate(Path::new(PLUGIN_DIRECTORY).join(name)))
}

/// A starting kubelet removes the sockets, so one that answers belongs to this kubelet's plugin.
pub(crate) async fn is_registered(host: &HostRoot) -> bool {
    futures::stream::iter(sockets(host)).any(async |it| UnixStream::connect(it).await.is_ok()).await
}

struct Plugin {
    host: HostRoot,
    offer: watch::Sender<Offer>,
    /// The resources whose slots the kubelet has asked for.
    registered: watch::Sender<BTreeSet<String>>,
    line: succession::Line,
    /// Each call that is under way has it for reading.
    calls: RwLock<()>,
}

impl Plugin {
    /// What is missing or damaged changes nothing, as the agent writes it again.
    fn read_offer(&self) {
        let Ok(text) = fs::read_to_string(shared(&self.host, Offer::NAME)) else { return };
        match Offer::decode(&text) {
            Ok(offer) => _ = self.offer.send_if_modified(|it| std::mem::replace(it, offer) != *it),
            Err(error) => tracing::warn!("{error}"),
        }
    }

    async fn follow_offer(&self) -> anyhow::Result<()> {
        let inotify =
            Inotify::init().context("watching files; raise fs.inotify.max_user_instances")?;
        let watched = inotify
            .watches()
            .add(self.host.locate(SHARED_DIRECTORY), WatchMask::MOVED_TO | WatchMask::DELETE_SELF);
        watched.with_context(|| format!("watching the host's {SHARED_DIRECTORY}"))?;
        let mut events = inotify.into_event_stream([0; 1024])?;
        loop {
            self.read_offer();
            events.next().await.context("the watch ended")??;
        }
    }

    fn is_ready(&self) -> bool {
        self.offer.borrow().resources.keys().all(|it| self.registered.borrow().contains(it))
    }
}

/// Runs a server for each resource, for as long as it is offered.
async fn serve_all(plugin: &Arc<Plugin>) -> anyhow::Result<()> {
    let (mut offers, mut served) = (plugin.offer.subscribe(), BTreeSet::new());
    let mut servers = FuturesUnordered::new();
    loop {
        for resource in offers.borrow_and_update().resources.keys() {
            if served.insert(resource.clone()) {
                servers.push(service::serve_while_offered(plugin, resource.clone()));
            }
        }
        tokio::select! {
            changed = offers.changed() => changed?,
            Some(resource) = servers.next() => drop(served.remove(&resource)),
        }
    }
}

async fn answer_probes(plugin: &Arc<Plugin>, address: SocketAddr) -> anyhow::Result<()> {
    let listener = TcpListener::bind(address).await.context(format!("listening on {address}"))?;
    let is_ready = async |plugin: State<Arc<Plugin>>| match plugin.is_ready() {
        true => StatusCode::OK,
        false => StatusCode::SERVICE_UNAVAILABLE,
    };
    let routes = Router::new().route("/healthz", get(async || ())).route("/readyz", get(is_ready));
    Ok(axum::serve(listener, routes.with_state(plugin.clone())).await?)
}

/// Runs until `stop`, or until it fails. The caller must then exit with no more ado, as a word
/// on any of its connections would make the kubelet drop the successor.
pub async fn run(
    host: HostRoot,
    probe_address: SocketAddr,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    agent_socket(&host).with_context(|| format!("making the host's {SHARED_DIRECTORY}"))?;
    for socket in sockets(&host) {
        if UnixStream::connect(&socket).await.is_err() {
            _ = fs::remove_file(socket);
        }
    }
    let line = succession::Line::join(shared(&host, "successor.sock")).await;
    let (offer, registered, calls) = Default::default();
    let plugin = Arc::new(Plugin { host, offer, registered, line, calls });
    plugin.read_offer();
    let drain = async {
        stop.await;
        drop(tokio::time::timeout(DRAIN, plugin.calls.write()).await);
    };
    tokio::select! {
        ended = serve_all(&plugin) => ended,
        ended = plugin.follow_offer() => ended,
        ended = plugin.line.await_successors() => ended,
        ended = answer_probes(&plugin, probe_address) => ended,
        () = drain => Ok(()),
    }
}
