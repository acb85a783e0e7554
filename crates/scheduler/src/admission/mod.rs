//! The admission webhook's HTTPS server.

mod review;

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use aliquot_cluster::kubelet::{self, OutOfSlots};
use anyhow::Context;
use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Json, Router};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Api;
use kube::api::ListParams;
use kube::core::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};
use review::Verdict;

use crate::{MAX_BODY_BYTES, Scheduler, certificates, probes};

/// For the calls that are under way at a stop. Cutting one off would refuse its pod.
const DRAIN: Duration = Duration::from_secs(3);

pub async fn serve(
    scheduler: Arc<Scheduler>,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let (address, mut stop) = (scheduler.config.webhook_address, pin!(stop));
    let tls = tokio::select! {
        tls = certificates::establish(&scheduler) => tls?,
        () = &mut stop => return Ok(()),
    };
    let routes = Router::new()
        .route("/admit", post(admit))
        .merge(probes::routes())
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(scheduler.clone());
    let handle = axum_server::Handle::new();
    let server = axum_server::bind_rustls(address, tls.clone()).handle(handle.clone());
    let server = server.serve(routes.into_make_service());
    let drain = async {
        stop.await;
        handle.graceful_shutdown(Some(DRAIN));
        pending().await
    };
    tokio::select! {
        ended = drain => ended,
        ended = server => ended.with_context(|| format!("serving the webhook on {address}")),
        ended = certificates::maintain(&scheduler, &tls) => ended,
    }
}

async fn admit(
    State(scheduler): State<Arc<Scheduler>>,
    Json(call): Json<AdmissionReview<DynamicObject>>,
) -> Json<AdmissionReview<DynamicObject>> {
    let response = match call.try_into() {
        Ok(request) => respond(&scheduler, &request).await,
        Err(error) => AdmissionResponse::invalid(error),
    };
    Json(response.into_review())
}

async fn respond(
    scheduler: &Scheduler,
    request: &AdmissionRequest<DynamicObject>,
) -> AdmissionResponse {
    let mut response = AdmissionResponse::from(request);
    let Verdict { patch, warnings } = match review::review(request, &scheduler.config) {
        Ok(verdict) => verdict,
        Err(refusal) => return response.deny(refusal),
    };
    let patch = json_patch::Patch(patch);
    if let Some(refusal) = kubelets_refusal(scheduler, request, &patch).await {
        return response.deny(refusal);
    }
    response.warnings = Some(warnings);
    if patch.is_empty() {
        return response;
    }
    response.clone().with_patch(patch).unwrap_or_else(|error| response.deny(error))
}

/// For a pod that names its node. If the cluster cannot be read, the kubelet has the last word.
async fn kubelets_refusal(
    scheduler: &Scheduler,
    request: &AdmissionRequest<DynamicObject>,
    patch: &json_patch::Patch,
) -> Option<OutOfSlots> {
    let object = request.object.as_ref().filter(|_| request.kind.kind == "Pod")?;
    let name = object.data["spec"]["nodeName"].as_str()?;
    let mut patched = serde_json::to_value(object).ok()?;
    json_patch::patch(&mut patched, patch).ok()?;
    let spec = serde_json::from_value(patched["spec"].take()).ok()?;
    let client = &scheduler.client;
    let node = Api::<Node>::all(client.clone()).get(name).await.ok()?;
    let on_node = ListParams::default().fields(&format!("spec.nodeName={name}"));
    let pods = Api::<Pod>::all(client.clone()).list(&on_node).await.ok()?;
    kubelet::admits(&scheduler.config.dialects, &spec, &node, &pods.items).err()
}
