//! What the agent and the scheduler share: their way to the API server, and their guarded ports.

mod guard;
mod listen;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum_server::tls_rustls::RustlsConfig;
use futures::StreamExt;
pub use guard::guarded;
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::ExponentialBackoff;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource};
pub use listen::listen;
use serde::de::DeserializeOwned;
use std::fmt::Debug;

/// A call that fails is not sent again. The client's own retries last minutes, by when a daemon
/// has taken a write for settled, and to them a disruption budget's refusal is a reason to go on.
pub async fn connect() -> anyhow::Result<Client> {
    let mut config = kube::Config::infer().await.context("connecting to Kubernetes")?;
    config.default_retry = false;
    Ok(Client::try_from(config)?)
}

/// For a watch that has failed. Pods wait for it after an outage, so it never pauses for long:
/// two seconds, and up to as much again at random, so that a fleet does not return as one.
pub fn backoff() -> ExponentialBackoff {
    let pauses = backon::ExponentialBuilder::new().with_min_delay(Duration::from_millis(500));
    pauses.with_max_delay(Duration::from_secs(2)).with_jitter().without_max_times().into()
}

/// With a self-signed certificate, as kube-scheduler serves its own metrics.
pub async fn serve_https(address: SocketAddr, routes: Router) -> anyhow::Result<()> {
    let made = rcgen::generate_simple_self_signed(["aliquot".to_owned()])?;
    let (certificate, key) = (made.cert.pem(), made.signing_key.serialize_pem());
    let tls = RustlsConfig::from_pem(certificate.into(), key.into()).await?;
    let server = axum_server::from_tcp_rustls(listen(address)?, tls)?;
    Ok(server.serve(routes.into_make_service()).await?)
}

pub async fn serve_http(address: SocketAddr, routes: Router) -> anyhow::Result<()> {
    Ok(axum::serve(tokio::net::TcpListener::from_std(listen(address)?)?, routes).await?)
}

/// Keeps a store equal to the API server's objects that have `fields`, and calls `changed` after each change.
pub async fn mirror<K>(
    api: Api<K>,
    fields: &str,
    writer: Writer<K>,
    changed: impl Fn(),
) -> anyhow::Result<()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let events = watcher(api, watcher::Config::default().fields(fields)).backoff(backoff());
    let mut events = std::pin::pin!(events.reflect(writer));
    while let Some(event) = events.next().await {
        match event {
            Ok(_) => changed(),
            Err(error) => tracing::warn!(%error, fields, "a watch failed, and is tried again"),
        }
    }
    anyhow::bail!("the watch of {fields} ended")
}
