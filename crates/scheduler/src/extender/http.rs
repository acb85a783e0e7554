//! A listener with no TLS.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use axum::Router;
use axum::extract::DefaultBodyLimit;

use crate::context::{MAX_BODY_BYTES, Scheduler};

/// `purpose` says which listener it is, should `address` be taken.
pub async fn serve(
    address: SocketAddr,
    purpose: &'static str,
    routes: Router<Arc<Scheduler>>,
    scheduler: Arc<Scheduler>,
) -> anyhow::Result<()> {
    let routes = routes.layer(DefaultBodyLimit::max(MAX_BODY_BYTES)).with_state(scheduler);
    aliquot_daemon::serve_http(address, routes).await.context(purpose)
}
