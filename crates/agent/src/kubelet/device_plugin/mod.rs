//! The device plugin, which is a process apart from the agent.
//!
//! The kubelet fails for good any pod that it meets while no plugin is registered. So this part
//! needs no driver and no API server, and little that could make it crash: it lists the slots that
//! the agent last stored, answers `Allocate` with a token, and passes `PreStartContainer` on.

pub mod reply;
mod service;
pub mod shared;
mod succession;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use aliquot_devices::HostRoot;
use anyhow::Context;
use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use service::Plugin;
use shared::{SHARED_DIRECTORY, agent_socket, shared, sockets};
use tokio::net::UnixStream;

/// A successor is ready before this process is told to stop, so only old calls are waited for.
const DRAIN: Duration = Duration::from_secs(25);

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
    let is_ready = async |plugin: State<Arc<Plugin>>| match plugin.is_ready() {
        true => StatusCode::OK,
        false => StatusCode::SERVICE_UNAVAILABLE,
    };
    let routes = Router::new().route("/healthz", get(async || ())).route("/readyz", get(is_ready));
    aliquot_daemon::serve_http(address, routes.with_state(plugin.clone())).await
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
