//! The admission webhook's HTTPS server.

mod review;

use std::sync::Arc;

use anyhow::Context;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use kube::core::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};

use crate::{Scheduler, certificates};

/// An update carries two objects, of up to 3 MiB each.
const MAX_BODY_BYTES: usize = 8 << 20;

pub async fn serve(scheduler: Arc<Scheduler>) -> anyhow::Result<()> {
    let address = scheduler.config.webhook_address;
    let tls = certificates::establish(&scheduler).await?;
    let routes = Router::new()
        .route("/admit", post(admit))
        .route("/healthz", get(|| async { "ok" }))
        .route("/readyz", get(readiness))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(scheduler.clone());
    let server = axum_server::bind_rustls(address, tls.clone()).serve(routes.into_make_service());
    tokio::select! {
        ended = server => ended.with_context(|| format!("serving the webhook on {address}")),
        ended = certificates::maintain(&scheduler, &tls) => ended,
    }
}

async fn readiness(State(scheduler): State<Arc<Scheduler>>) -> StatusCode {
    if scheduler.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

async fn admit(
    State(scheduler): State<Arc<Scheduler>>,
    Json(call): Json<AdmissionReview<DynamicObject>>,
) -> Json<AdmissionReview<DynamicObject>> {
    let respond = |request: AdmissionRequest<DynamicObject>| {
        let mut response = AdmissionResponse::from(&request);
        match review::review(&request, &scheduler.config) {
            Err(refusal) => response.deny(refusal),
            Ok(verdict) => {
                response.warnings = Some(verdict.warnings);
                if verdict.patch.is_empty() {
                    return response;
                }
                let patched = response.clone().with_patch(json_patch::Patch(verdict.patch));
                patched.unwrap_or_else(|error| response.deny(error))
            }
        }
    };
    Json(call.try_into().map_or_else(AdmissionResponse::invalid, respond).into_review())
}
