//! The admission webhook's HTTPS server.

mod claims;
mod driver_upgrades;
mod review;
mod verdict;
mod visibility;

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use aliquot_cluster::kubelet::{self, OutOfSlots};
use aliquot_cluster::{gang, mistakes};
use anyhow::Context;
use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Json, Router};
use k8s_openapi::api::core::v1::{Node, Pod, PodSpec};
use k8s_openapi::api::node::v1::RuntimeClass;
use kube::Api;
use kube::api::ListParams;
use kube::core::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};
use serde::Deserialize;
use tokio::time::timeout;
use verdict::Verdict;

use crate::context::{MAX_BODY_BYTES, Scheduler};
use crate::{certificates, probes};

/// For the calls that are under way at a stop. Cutting one off would refuse its pod.
const DRAIN: Duration = Duration::from_secs(3);

/// The API server goes on without us after two seconds.
const NODE_PATIENCE: Duration = Duration::from_secs(1);

type Call = AdmissionRequest<DynamicObject>;
type Review = Json<AdmissionReview<DynamicObject>>;

pub async fn serve(
    scheduler: Arc<Scheduler>,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let (address, mut stop) = (scheduler.options.webhook_address, pin!(stop));
    let tls = tokio::select! {
        tls = certificates::establish(&scheduler) => tls?,
        () = &mut stop => return Ok(()),
    };
    let routes = Router::new()
        .route(
            "/admit",
            post(async |it: State<Arc<Scheduler>>, call| {
                answer(call, async |call| admit(&it, &call).await).await
            }),
        )
        .route(
            "/route-claims",
            post(async |it: State<Arc<Scheduler>>, call| {
                answer(call, async |call| route_claims(&it, &call).await).await
            }),
        )
        .route(
            "/hide-cards",
            post(async |it: State<Arc<Scheduler>>, call| {
                answer(call, async |call| Ok(hide_cards(&it, &call).await)).await
            }),
        )
        .route(
            "/mark-driver-users",
            post(async |it: State<Arc<Scheduler>>, call| {
                answer(call, async |call| Ok(mark_driver_users(&it, &call))).await
            }),
        )
        .merge(probes::routes())
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(scheduler.clone());
    let handle = axum_server::Handle::new();
    let server = axum_server::from_tcp_rustls(aliquot_daemon::listen(address)?, tls.clone())?;
    let server = server.handle(handle.clone()).serve(routes.into_make_service());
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

async fn answer(
    Json(review): Review,
    judge: impl AsyncFnOnce(Call) -> Result<Verdict, String>,
) -> Review {
    let call: Call = match review.try_into() {
        Ok(call) => call,
        Err(error) => return Json(AdmissionResponse::invalid(error).into_review()),
    };
    let mut response = AdmissionResponse::from(&call);
    response = match judge(call).await {
        Err(refusal) => response.deny(refusal),
        Ok(Verdict { patch, warnings }) => {
            response.warnings = Some(warnings);
            match patch.is_empty() {
                true => response,
                false => response
                    .clone()
                    .with_patch(json_patch::Patch(patch))
                    .unwrap_or_else(|error| response.deny(error)),
            }
        }
    };
    Json(response.into_review())
}

async fn admit(scheduler: &Scheduler, call: &Call) -> Result<Verdict, String> {
    let class = if call.kind.kind == "Pod" { runtime_class(scheduler).await } else { None };
    let mut verdict = review::review(call, &scheduler.options.rules, class)?;
    if let Some(pod) = pod_of(call).filter(|_| call.kind.kind == "Pod") {
        let warnings = timeout(NODE_PATIENCE, claims::warnings(scheduler, &pod)).await;
        verdict.warnings.extend(warnings.unwrap_or_default());
    }
    kubelets_refusal(scheduler, call, &verdict.patch)
        .await
        .map_or(Ok(verdict), |it| Err(it.to_string()))
}

async fn route_claims(scheduler: &Scheduler, call: &Call) -> Result<Verdict, String> {
    let Some(pod) = pod_of(call) else { return Ok(Verdict::default()) };
    claims::review(scheduler, &pod, review::review(call, &scheduler.options.rules, None)?).await
}

/// With its namespace, and its gang's annotation.
fn pod_of(call: &Call) -> Option<Pod> {
    let object = call.object.as_ref()?;
    let mut pod = Pod { metadata: object.metadata.clone(), spec: spec_of(object), status: None };
    pod.metadata.namespace.clone_from(&call.namespace);
    let native = gang::native(&object.data["spec"]).map(|it| (gang::NATIVE.to_owned(), it));
    pod.metadata.annotations.get_or_insert_default().extend(native);
    Some(pod)
}

/// The chart's, unless it is known to be missing. The GPU Operator removes its own when it turns
/// NRI on, and the API server refuses every pod that names a missing class.
async fn runtime_class(scheduler: &Scheduler) -> Option<&str> {
    let name = scheduler.options.rules.config.runtime_class_name.as_deref()?;
    let classes = Api::<RuntimeClass>::all(scheduler.client.clone());
    let found = timeout(NODE_PATIENCE, classes.get_metadata_opt(name)).await;
    (!matches!(found, Ok(Ok(None)))).then_some(name)
}

fn spec_of(pod: &DynamicObject) -> Option<PodSpec> {
    PodSpec::deserialize(&pod.data["spec"]).ok()
}

fn mark_driver_users(scheduler: &Scheduler, call: &Call) -> Verdict {
    let dialects = &scheduler.options.rules.dialects;
    let mark = |pod: &DynamicObject| driver_upgrades::mark(dialects, &pod.metadata, &spec_of(pod)?);
    call.object.as_ref().and_then(mark).unwrap_or_default()
}

/// It sees every pod, and refuses none.
async fn hide_cards(scheduler: &Scheduler, call: &Call) -> Verdict {
    let Some((pod, spec)) = call.object.as_ref().and_then(|it| Some((it, spec_of(it)?))) else {
        return Verdict::default();
    };
    let (nodes, dialects) =
        (Api::<Node>::all(scheduler.client.clone()), &scheduler.options.rules.dialects);
    let node = match visibility::pinned_node(&spec) {
        Some(name) => timeout(NODE_PATIENCE, nodes.get(name)).await.ok().and_then(Result::ok),
        None => None,
    };
    let earlier = call.old_object.as_ref().and_then(spec_of);
    let debuggers = earlier.map(|it| it.ephemeral_containers.unwrap_or_default().len());
    let mut verdict = visibility::hide_cards(dialects, &spec, node.as_ref(), debuggers);
    // A mistake can be why the pod asks for no GPU, and then no other webhook sees it.
    let reading = mistakes::review(dialects, &pod.metadata, &spec).ok();
    let unseen = reading.filter(|it| it.request.is_empty() && debuggers.is_none());
    verdict.warnings.extend(unseen.into_iter().flat_map(|it| it.warnings));
    verdict
}

/// For a pod that names its node. If the cluster cannot be read, the kubelet has the last word.
async fn kubelets_refusal(
    scheduler: &Scheduler,
    request: &Call,
    patch: &[json_patch::PatchOperation],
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
    kubelet::admits(&scheduler.options.rules.dialects, &spec, &node, &pods.items).err()
}
