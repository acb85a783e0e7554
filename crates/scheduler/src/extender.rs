//! kube-scheduler's extender protocol: `filter`, `prioritize` and `bind`.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Instant;

use aliquot_cluster::pod;
use aliquot_cluster::spec::{self, PodReading, Refused};
use aliquot_core::assignment::Assignment;
use aliquot_core::books::PodUid;
use aliquot_core::ledger::{PodRef, Rejection};
use aliquot_core::record::Record;
use anyhow::{Context, ensure};
use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Json, Router};
use k8s_openapi::api::core::v1::{Binding, ObjectReference, Pod};
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use crate::{Scheduler, upkeep};

const NOT_READY: &str = "Aliquot is still reading the cluster's pods, nodes and quotas";

const NO_COUNT: &str =
    "the pod has a GPU amount and no count, as it missed Aliquot's webhook; create it again";

const TOP_SCORE: u32 = 10;

/// The largest pod that the API server takes, and the names of a very large fleet.
const MAX_BODY_BYTES: usize = 16 << 20;

pub async fn serve(scheduler: Arc<Scheduler>) -> anyhow::Result<()> {
    let address = (Ipv4Addr::LOCALHOST, scheduler.config.extender_port);
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("listening on port {} for kube-scheduler", address.1))?;
    let routes = Router::new()
        .route("/filter", post(filter))
        .route("/prioritize", post(prioritize))
        .route("/bind", post(bind));
    let routes = routes.layer(DefaultBodyLimit::max(MAX_BODY_BYTES)).with_state(scheduler);
    Ok(axum::serve(listener, routes).await?)
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NodesCall {
    pod: Pod,
    node_names: Vec<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
struct FilterReply {
    node_names: Vec<String>,
    failed_nodes: BTreeMap<String, String>,
    error: String,
}

fn everywhere(nodes: &[String], reason: &str) -> BTreeMap<String, String> {
    nodes.iter().map(|node| (node.clone(), reason.to_owned())).collect()
}

async fn filter(
    State(scheduler): State<Arc<Scheduler>>,
    Json(call): Json<NodesCall>,
) -> Json<FilterReply> {
    let NodesCall { pod, node_names } = call;
    let mut reply = FilterReply::default();
    match read(&scheduler, &pod) {
        _ if !scheduler.is_ready() => NOT_READY.clone_into(&mut reply.error),
        Err(refused) => reply.failed_nodes = everywhere(&node_names, &refused.to_string()),
        Ok(reading) if !reading.missing_counts.is_empty() => {
            reply.failed_nodes = everywhere(&node_names, NO_COUNT)
        }
        Ok(reading) if reading.request.is_empty() => reply.node_names = node_names,
        Ok(reading) => {
            let unbound = pod::unbound(&pod, reading.request);
            let verdict = scheduler.ledger().filter(unbound, &node_names, Instant::now());
            match verdict {
                Ok(nodes) => reply.node_names = nodes,
                Err(rejections) => {
                    let reasons = rejections.iter().map(ToString::to_string);
                    reply.failed_nodes = node_names.into_iter().zip(reasons).collect();
                }
            }
        }
    }
    Json(reply)
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Priority {
    host: String,
    score: u32,
}

/// It is called only where filter left several nodes. The chart lets it decide only between
/// those that the pod likes equally.
async fn prioritize(
    State(scheduler): State<Arc<Scheduler>>,
    Json(call): Json<NodesCall>,
) -> Json<Vec<Priority>> {
    let ranked = scheduler.ledger().rank(&pod::uid(&call.pod), &call.node_names);
    // The protocol has only eleven scores, so each covers twice the nodes of the one above it.
    let score = |rank: usize| TOP_SCORE.saturating_sub(usize::BITS - rank.leading_zeros());
    Json(
        ranked
            .into_iter()
            .enumerate()
            .map(|(rank, host)| Priority { host, score: score(rank) })
            .collect(),
    )
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct BindCall {
    pod_name: String,
    pod_namespace: String,
    #[serde(rename = "PodUID")]
    pod_uid: String,
    node: String,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct BindReply {
    error: String,
}

async fn bind(
    State(scheduler): State<Arc<Scheduler>>,
    Json(call): Json<BindCall>,
) -> Json<BindReply> {
    let pod =
        PodRef { uid: PodUid(call.pod_uid), namespace: call.pod_namespace, name: call.pod_name };
    let error =
        bind_pod(&scheduler, &pod, &call.node).await.err().map(|error| format!("{error:#}"));
    if let Some(error) = &error {
        tracing::warn!(pod.namespace, pod.name, call.node, error, "not bound");
    }
    Json(BindReply { error: error.unwrap_or_default() })
}

async fn bind_pod(scheduler: &Scheduler, pod: &PodRef, node: &str) -> anyhow::Result<()> {
    ensure!(scheduler.is_ready(), NOT_READY);
    let pods = Api::<Pod>::namespaced(scheduler.client.clone(), &pod.namespace);
    let verdict = scheduler.ledger().bind(&pod.uid, node, Instant::now());
    let record = match verdict {
        Ok(assignment) => Some(assignment.encode()),
        // kube-scheduler also sends us the pods that ask for no GPU.
        Err(Rejection::NotWaiting) if asks_for_nothing(scheduler, &pods.get(&pod.name).await?) => {
            None
        }
        Err(rejection) => return Err(rejection.into()),
    };
    let binding = Binding {
        metadata: ObjectMeta {
            name: Some(pod.name.clone()),
            uid: Some(pod.uid.0.clone()),
            annotations: record.clone().map(|text| [(Assignment::NAME.to_owned(), text)].into()),
            ..ObjectMeta::default()
        },
        target: ObjectReference {
            kind: Some("Node".to_owned()),
            name: Some(node.to_owned()),
            ..ObjectReference::default()
        },
    };
    let sent =
        pods.create_subresource("binding", &pod.name, &PostParams::default(), &binding).await;
    if sent.is_err() {
        upkeep::read_back(scheduler, pod).await;
    }
    let _: IgnoredAny = sent.context("sending the Binding")?;
    tracing::info!(pod.namespace, pod.name, node, assignment = record, "bound");
    Ok(())
}

fn asks_for_nothing(scheduler: &Scheduler, pod: &Pod) -> bool {
    read(scheduler, pod).is_ok_and(|reading| reading.request.is_empty())
}

fn read<'a>(scheduler: &Scheduler, pod: &'a Pod) -> Result<PodReading<'a>, Refused> {
    let read = |spec| spec::read(&scheduler.config.dialects, &pod.metadata, spec);
    pod.spec.as_ref().map_or_else(|| Ok(PodReading::default()), read)
}
