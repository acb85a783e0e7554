//! What the kubelet asks of the pod's two containers.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Request, StatusCode, Uri};
use axum::routing::get;
use kube::{Client, Config};
use prometheus_client::encoding::prometheus_text;

use crate::context::Scheduler;
use crate::lock::Role;
use crate::state::quota_use;

const KUBE_SCHEDULER: &str = "https://127.0.0.1:10259";

pub fn routes() -> Router<Arc<Scheduler>> {
    let takes_the_lock = async |scheduler: State<Arc<Scheduler>>| {
        drop(scheduler.state());
    };
    Router::new()
        .route("/readyz", get(async || "ok"))
        .route("/healthz", get(takes_the_lock))
        .route("/healthz/kube-scheduler", get(both_live))
}

/// kube-scheduler's probe comes through us, so that it gives up the lease when we are dead or stuck.
async fn both_live(State(scheduler): State<Arc<Scheduler>>) -> Result<(), (StatusCode, String)> {
    drop(scheduler.state());
    let ask = async {
        // Its certificate is self-signed, and the image has no roots to load.
        let mut config = Config::new(Uri::from_static(KUBE_SCHEDULER));
        (config.accept_invalid_certs, config.root_cert) = (true, Some(Vec::new()));
        Client::try_from(config)?.request_text(Request::get("/livez").body(Vec::new())?).await?;
        anyhow::Ok(())
    };
    ask.await.map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, format!("kube-scheduler: {error}")))
}

pub(crate) async fn serve(scheduler: Arc<Scheduler>) -> anyhow::Result<()> {
    let scrape = async |scheduler: State<Arc<Scheduler>>| {
        let (metrics, leads) = (&scheduler.metrics, *scheduler.lock.role.borrow() == Role::Leader);
        let waiting = if leads { scheduler.state().waiting() } else { 0 };
        metrics.waiting.set(waiting.try_into().unwrap_or(i64::MAX));
        metrics.leads.set(leads.into());
        metrics.set_quotas(&if leads { quota_use::views(&scheduler.state()) } else { Vec::new() });
        ([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], metrics.text())
    };
    let address = scheduler.options.metrics_address;
    let routes =
        aliquot_daemon::guarded(Router::new().route("/metrics", get(scrape)), &scheduler.client);
    aliquot_daemon::serve_https(address, routes.with_state(scheduler)).await
}
