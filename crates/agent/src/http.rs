//! What the agent tells Prometheus, the operator's commands and the kubelet's probes.

use std::sync::Arc;

use aliquot_cluster::view::NodeView;
use aliquot_core::record::Record;
use aliquot_core::status::Status;
use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use prometheus_client::encoding::prometheus_text;

use crate::kubelet::rivals;
use crate::{Agent, handover, metrics, tenants};

type Shared = State<Arc<Agent>>;

pub async fn serve(agent: &Arc<Agent>) -> anyhow::Result<()> {
    // Only a call into the driver that hangs keeps the lock. An API server that is away does not.
    let is_not_stuck = async |agent: Shared| drop(agent.surveyor.lock().await);
    let private = Router::new().route("/metrics", get(scrape)).route(Status::NAME, get(status));
    let routes =
        aliquot_daemon::guarded(private, &agent.client).route("/healthz", get(is_not_stuck));
    aliquot_daemon::serve_https(agent.config.metrics_address, routes.with_state(agent.clone()))
        .await
}

fn latest(agent: &Agent) -> Status {
    let (mut status, found) = (agent.status.borrow().clone(), agent.enforcement.borrow().clone());
    status.findings.extend(found.findings);
    Status { unenforced: found.unenforced, held_by: found.held_by, ..status }
}

async fn scrape(agent: Shared) -> impl axum::response::IntoResponse {
    let (node, pods) = (agent.node().unwrap_or_default(), agent.pods.state());
    let (pods, status) = (pods.iter().map(Arc::as_ref), latest(&agent));
    let (claims, _) = handover::claims::prepared(&agent.config.host);
    let claims: Vec<_> = claims.into_iter().map(|(_, claim)| claim).collect();
    let view = NodeView::new(&agent.config.dialects, &node, pods, &claims, Some(&status));
    (
        [(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)],
        metrics::text(&view, agent.config.hami_metrics),
    )
}

async fn status(agent: Shared) -> String {
    let mut status = latest(&agent);
    let pods = tenants::live(agent.pods.state());
    status.findings.extend(rivals::find(&agent.config.host, &agent.config.dialects, &pods).await);
    status.findings.extend(agent.slices.borrow().finding(&agent.survey.borrow().inventory()));
    status.encode()
}
