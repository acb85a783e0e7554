//! What the agent tells Prometheus, the operator's commands and the kubelet's probes.

use std::path::Path;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use aliquot_cluster::view::NodeView;
use aliquot_devices::files::{STATE_DIRECTORY, replace};
use aliquot_model::{LiveUsage, Record};
use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus_client::encoding::prometheus_text;

use tokio::sync::watch;
use tokio::time::sleep;

use super::meter::Meter;
use super::metrics;
use crate::context::Agent;
use crate::kubelet::other_plugins;
use crate::node_pods::NodePods;
use crate::reconcile::inbox::Inbox;
use crate::reconcile::pace::PERIOD;

type Shared = State<(Arc<Agent>, Inbox, watch::Receiver<Meter>)>;

pub async fn serve(agent: Arc<Agent>, inbox: Inbox) -> anyhow::Result<()> {
    // Only a call into the driver that hangs keeps the lock. An API server that is away does not.
    let is_not_stuck = async |State((agent, ..)): Shared| drop(agent.discoverer.lock().await);
    let private = Router::new().route("/metrics", get(scrape)).route(LiveUsage::NAME, get(status));
    let routes =
        aliquot_daemon::guarded(private, &agent.client).route("/healthz", get(is_not_stuck));
    let file = Path::new(STATE_DIRECTORY).join(Meter::NAME);
    let stored = agent.options.host.attribute(&file).and_then(|it| Meter::decode(&it).ok());
    let ((meter, latest), file) =
        (watch::channel(stored.unwrap_or_default()), agent.options.host.locate(file));
    let (address, routes) =
        (agent.options.metrics_address, routes.with_state((agent, inbox.clone(), latest)));
    tokio::select! {
        ended = aliquot_daemon::serve_https(address, routes) => ended,
        () = count(&inbox, &meter, &file) => Ok(()),
    }
}

async fn view(inbox: &Inbox) -> Option<(NodeView, Arc<NodePods>)> {
    let latest =
        inbox.ask(|it| (it.observed.node.clone(), it.observed.node_pods.clone(), it.live_usage()));
    let (node, node_pods, usage) = latest.await?;
    Some((node_pods.view(&node, &usage), node_pods))
}

/// A count is stored before it can be scraped, so that the next agent never shows a lower one.
async fn count(inbox: &Inbox, meter: &watch::Sender<Meter>, file: &Path) {
    while let Some((view, node_pods)) = view(inbox).await {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        meter.send_modify(|meter| {
            meter.advance(now.as_secs_f64(), &view, &node_pods.pods);
            // Without it a restart only begins new series.
            if !view.cards.is_empty() && replace(file, meter.encode().as_bytes()).is_err() {
                _ = std::fs::remove_file(file);
            }
        });
        sleep(PERIOD).await;
    }
}

async fn scrape(State((agent, inbox, meter)): Shared) -> Result<impl IntoResponse, StatusCode> {
    let (view, _) = view(&inbox).await.ok_or(StatusCode::SERVICE_UNAVAILABLE)?;
    let text = metrics::text(&view, &meter.borrow(), agent.options.rules.config.hami_metrics);
    Ok(([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text))
}

async fn status(State((agent, inbox, _)): Shared) -> Result<String, StatusCode> {
    let latest = inbox.ask(|it| (it.observed.node_pods.clone(), it.live_usage()));
    let (node_pods, mut usage) = latest.await.ok_or(StatusCode::SERVICE_UNAVAILABLE)?;
    usage.findings.extend(
        other_plugins::find(&agent.options.host, &node_pods.dialects, &node_pods.pods).await,
    );
    Ok(usage.encode())
}
