//! A listener with no TLS.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use axum::Router;
use axum::extract::DefaultBodyLimit;
use tokio::net::TcpListener;

use crate::context::{MAX_BODY_BYTES, Scheduler};

/// `purpose` says which listener it is, should `address` be taken.
pub async fn serve(
    address: SocketAddr,
    purpose: String,
    routes: Router<Arc<Scheduler>>,
    scheduler: Arc<Scheduler>,
) -> anyhow::Result<()> {
    let listener = TcpListener::bind(address).await.context(purpose)?;
    let routes = routes.layer(DefaultBodyLimit::max(MAX_BODY_BYTES)).with_state(scheduler);
    Ok(axum::serve(listener, routes).await?)
}
