//! What the agent tells Prometheus, the operator's commands and the kubelet's probes.

use std::sync::Arc;

use aliquot_model::{LiveUsage, Record};
use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus_client::encoding::prometheus_text;

use super::metrics;
use crate::context::Agent;
use crate::kubelet::other_plugins;
use crate::reconcile::inbox::Inbox;

type Shared = State<(Arc<Agent>, Inbox)>;

pub async fn serve(agent: Arc<Agent>, inbox: Inbox) -> anyhow::Result<()> {
    // Only a call into the driver that hangs keeps the lock. An API server that is away does not.
    let is_not_stuck = async |State((agent, _)): Shared| drop(agent.discoverer.lock().await);
    let private = Router::new().route("/metrics", get(scrape)).route(LiveUsage::NAME, get(status));
    let routes =
        aliquot_daemon::guarded(private, &agent.client).route("/healthz", get(is_not_stuck));
    aliquot_daemon::serve_https(agent.options.metrics_address, routes.with_state((agent, inbox)))
        .await
}

async fn scrape(State((agent, inbox)): Shared) -> Result<impl IntoResponse, StatusCode> {
    let latest =
        inbox.ask(|it| (it.observed.node.clone(), it.observed.node_pods.clone(), it.live_usage()));
    let (node, node_pods, usage) = latest.await.ok_or(StatusCode::SERVICE_UNAVAILABLE)?;
    let view = node_pods.view(&node, Some(&usage));
    Ok((
        [(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)],
        metrics::text(&view, agent.options.rules.config.hami_metrics),
    ))
}

async fn status(State((agent, inbox)): Shared) -> Result<String, StatusCode> {
    let latest = inbox.ask(|it| (it.observed.node_pods.clone(), it.live_usage()));
    let (node_pods, mut usage) = latest.await.ok_or(StatusCode::SERVICE_UNAVAILABLE)?;
    usage.findings.extend(
        other_plugins::find(&agent.options.host, &node_pods.dialects, &node_pods.pods).await,
    );
    Ok(usage.encode())
}
