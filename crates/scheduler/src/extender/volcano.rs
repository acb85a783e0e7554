//! Volcano's extender protocol, so that it picks only nodes with room.
//!
//! Nothing here writes to the cluster. Volcano binds the pod, and late assignment gives it cards.
//! Of a caller's word only a pod's UID counts, and the watch says the rest.

use std::future::pending;
use std::sync::Arc;
use std::time::Instant;

use aliquot_cluster::pod;
use aliquot_model::Uid;
use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;
use serde_json::{Value, json};

use super::http;
use crate::context::Scheduler;
use crate::lock::Role;
use crate::state::rejection::Rejection;
use crate::state::store::SchedulerState;

/// Volcano sees no shares, so it must not evict pods to make room for one.
const UNSCHEDULABLE_AND_UNRESOLVABLE: u8 = 3;

pub async fn serve(scheduler: Arc<Scheduler>) -> anyhow::Result<()> {
    let Some(address) = scheduler.options.rules.config.volcano_address else {
        return pending().await;
    };
    let purpose = "answering Volcano";
    let routes = Router::new()
        .route("/predicate", post(predicate))
        .route("/allocate", post(allocate))
        .route("/deallocate", post(deallocate));
    // Volcano can be told of no certificate to trust, so this is plain HTTP.
    http::serve(address, purpose, aliquot_daemon::guarded(routes, &scheduler.client), scheduler)
        .await
}

#[derive(Deserialize)]
struct Call {
    task: Task,
    node: Option<Node>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Task {
    pod: Pod,
    #[serde(default)]
    node_name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Node {
    name: String,
}

/// Why the pod must not go to `node`. Other programs' nodes and pods are none of our business.
fn objection(
    scheduler: &Scheduler,
    pod: &Pod,
    node: &str,
    ask: impl FnOnce(&mut SchedulerState, &Uid) -> Result<(), Rejection>,
) -> Option<String> {
    let (dialects, spec) = (&scheduler.options.rules.dialects, pod.spec.as_ref()?);
    let reading = aliquot_cluster::request::read(dialects, &pod.metadata, spec);
    if reading.as_ref().is_ok_and(|it| it.as_the_kubelet_sees_it().is_empty()) {
        return None;
    }
    let mut state = scheduler.state();
    if *scheduler.lock.role.borrow() == Role::Reading {
        return Some("Aliquot is still reading the cluster".to_owned());
    }
    state.cluster().node(node).filter(|account| account.has_inventory())?;
    match reading {
        Ok(_) => ask(&mut state, &pod::uid(pod)).err().map(|why| why.to_string()),
        Err(refused) => Some(refused.to_string()),
    }
}

async fn predicate(State(scheduler): State<Arc<Scheduler>>, Json(call): Json<Call>) -> Json<Value> {
    let node = call.node.map(|node| node.name).unwrap_or_default();
    let why = objection(&scheduler, &call.task.pod, &node, |state, uid| state.check(uid, &node));
    Json(
        why.map_or(json!({}), |why| json!({"status": why, "code": UNSCHEDULABLE_AND_UNRESOLVABLE})),
    )
}

/// Volcano places many pods before it binds any, so each must take its room from the next.
async fn allocate(State(scheduler): State<Arc<Scheduler>>, Json(call): Json<Call>) -> Json<Value> {
    let Task { pod, node_name } = &call.task;
    let expect = |state: &mut SchedulerState, uid: &_| state.expect(uid, node_name, Instant::now());
    Json(json!({"errorMessage": objection(&scheduler, pod, node_name, expect).unwrap_or_default()}))
}

async fn deallocate(
    State(scheduler): State<Arc<Scheduler>>,
    Json(call): Json<Call>,
) -> Json<Value> {
    scheduler.state().unexpect(&pod::uid(&call.task.pod));
    Json(json!({}))
}
