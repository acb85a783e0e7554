//! kube-scheduler's extender protocol: `filter`, `prioritize`, `preempt` and `bind`.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aliquot_cluster::pod_state::PodRef;
use aliquot_cluster::{pod, pod_spec};
use aliquot_model::{Assignment, Record, Uid};
use aliquot_placement::Cause;
use anyhow::Context;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use k8s_openapi::api::core::v1::{Binding, ObjectReference, Pod};
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::demand::{Demand, demand};
use super::http;
use crate::context::Scheduler;
use crate::leader::{claims, pods};
use crate::metrics::Stopwatch;
use crate::state::Offer;
use crate::state::rejection::Rejection;
use crate::state::store::SchedulerState;

const TOP_SCORE: u32 = 10;

/// kube-scheduler gives up on a call after 30 seconds. A member that is let go still counts as arrived.
const LONGEST_HOLD: Duration = Duration::from_secs(25);
const HOLD_PERIOD: Duration = Duration::from_millis(50);

pub async fn serve(scheduler: Arc<Scheduler>) -> anyhow::Result<()> {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, scheduler.options.extender_port));
    let purpose = "answering kube-scheduler";
    let routes = Router::new()
        .route("/filter", post(filter))
        .route("/prioritize", post(prioritize))
        .route("/preempt", post(preempt))
        .route("/bind", post(bind));
    http::serve(address, purpose, routes, scheduler).await
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NodesCall<'a> {
    pod: Pod,
    /// Copying thousands of names would take longer than the decision.
    #[serde(borrow)]
    node_names: Vec<&'a str>,
}

impl<'a> NodesCall<'a> {
    fn read(body: &'a str) -> Result<Self, BadCall> {
        serde_json::from_str(body).map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))
    }
}

type BadCall = (StatusCode, String);

/// kube-scheduler passes a reason to its event recorder as a format, which garbles a `%`.
fn for_event(reason: impl ToString) -> String {
    reason.to_string().replace('%', " percent")
}

#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
struct FilterReply {
    node_names: Vec<String>,
    /// Only the node on which room is being made: kube-scheduler then keeps the pod's nomination.
    failed_nodes: BTreeMap<String, String>,
    /// kube-scheduler's own preemption, which sees no shares, is of no use on these.
    failed_and_unresolvable_nodes: BTreeMap<String, String>,
    error: String,
}

async fn filter(
    State(scheduler): State<Arc<Scheduler>>,
    body: String,
) -> Result<Json<FilterReply>, BadCall> {
    // Or in a burst pods would be given nodes faster than they are bound, until their calls time out.
    drop(scheduler.bindings.acquire().await);
    let _timed = Stopwatch::start(&scheduler.metrics.filter);
    let NodesCall { pod, node_names } = NodesCall::read(&body)?;
    let mut reply = FilterReply::default();
    let refused = &mut reply.failed_and_unresolvable_nodes;
    let mut refuse_everywhere = |why: &str| {
        scheduler.metrics.refuse([Cause::Request]);
        refused.extend(node_names.iter().map(|node| (node.to_string(), for_event(why))));
    };
    match demand(&scheduler, &pod).await {
        Err(why) => refuse_everywhere(&why),
        Ok(Demand::Nothing(request)) => {
            let is_ours_to_choose = !pod.spec.as_ref().is_some_and(pod_spec::has_preferences);
            let steer = |state: &mut SchedulerState| {
                state.steer(&pod::uid(&pod), &request, &node_names, Instant::now())
            };
            let steered =
                if is_ours_to_choose { scheduler.lock.as_leader(steer).await.ok() } else { None };
            reply.node_names =
                steered.unwrap_or_else(|| node_names.into_iter().map(String::from).collect());
        }
        Ok(Demand::Room(pending)) => {
            let filter = |state: &mut SchedulerState| {
                state.filter(*pending, &node_names, Instant::now()).map_err(|mut rejections| {
                    scheduler.metrics.refuse(rejections.iter().filter_map(Rejection::cause));
                    state.steady(&pod::uid(&pod), &mut rejections, Instant::now());
                    rejections
                })
            };
            match scheduler.lock.as_leader(filter).await {
                Ok(Ok(nodes)) => reply.node_names = nodes,
                Ok(Err(rejections)) => {
                    for (node, why) in node_names.into_iter().zip(rejections) {
                        let is_kept = why == Rejection::Nominated;
                        if is_kept { &mut reply.failed_nodes } else { &mut *refused }
                            .insert(node.to_owned(), for_event(why));
                    }
                }
                Err(error) => reply.error = error.to_string(),
            }
        }
    }
    Ok(Json(reply))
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
    body: String,
) -> Result<Json<Vec<Priority>>, BadCall> {
    let call = NodesCall::read(&body)?;
    let rank = |state: &mut SchedulerState| state.rank(&pod::uid(&call.pod), &call.node_names);
    let ranked = scheduler.lock.as_leader(rank).await.unwrap_or_default();
    // The protocol has only eleven scores, so each covers twice the nodes of the one above it.
    let score = |rank: usize| TOP_SCORE.saturating_sub(usize::BITS - rank.leading_zeros());
    let priority = |(rank, host)| Priority { host, score: score(rank) };
    Ok(Json(ranked.into_iter().enumerate().map(priority).collect()))
}

#[derive(Deserialize)]
struct PreemptCall {
    #[serde(rename = "Pod")]
    pod: Pod,
    #[serde(flatten)]
    offers: Offers,
}

#[derive(Deserialize, Serialize)]
struct Offers {
    #[serde(rename = "NodeNameToMetaVictims")]
    victims: BTreeMap<String, Victims>,
}

#[derive(Deserialize, Serialize)]
struct Victims {
    #[serde(rename = "Pods")]
    pods: Vec<Victim>,
    #[serde(rename = "NumPDBViolations")]
    breaches: usize,
}

#[derive(Deserialize, Serialize)]
struct Victim {
    #[serde(rename = "UID")]
    uid: Uid,
}

/// kube-scheduler preempts for what it counts itself: CPU, memory and slots. It does not ask
/// filter first, so without this a pod could die for one that then finds no card.
async fn preempt(
    State(scheduler): State<Arc<Scheduler>>,
    Json(call): Json<PreemptCall>,
) -> Json<Offers> {
    let PreemptCall { pod, offers } = call;
    let pending = match demand(&scheduler, &pod).await {
        Ok(Demand::Nothing(_)) => return Json(offers),
        Ok(Demand::Room(pending)) => pending,
        Err(_) => return Json(Offers { victims: BTreeMap::new() }),
    };
    let offers = offers.victims.into_iter().map(|(node, Victims { pods, breaches })| Offer {
        node,
        victims: pods.into_iter().map(|it| it.uid).collect(),
        breaches,
    });
    let amend = |state: &mut SchedulerState| state.amend_victims(&pending, offers.collect());
    let amended = scheduler.lock.as_leader(amend).await.unwrap_or_default();
    // kube-scheduler's own event, on each victim, says nothing of budgets.
    if amended.iter().map(|it| it.breaches).min() > Some(0) {
        let note = "pods are preempted for it against their disruption budget, as no others would make room";
        tokio::spawn(async move {
            pods::tell(&scheduler, &pod::reference(&pod), "PreemptionBreaksBudget", note).await
        });
    }
    let spell = |Offer { node, victims, breaches }| {
        (node, Victims { pods: victims.into_iter().map(|uid| Victim { uid }).collect(), breaches })
    };
    Json(Offers { victims: amended.into_iter().map(spell).collect() })
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct BindCall {
    pod_name: String,
    pod_namespace: String,
    #[serde(rename = "PodUID")]
    pod_uid: Uid,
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
    let pod = PodRef { uid: call.pod_uid, namespace: call.pod_namespace, name: call.pod_name };
    let (began, arrive) = (Instant::now(), |state: &mut SchedulerState| {
        state.arrive(&pod.uid, &call.node, Instant::now())
    });
    while matches!(scheduler.lock.as_leader(arrive).await, Ok(Err(Rejection::Held)))
        && began.elapsed() < LONGEST_HOLD
    {
        tokio::time::sleep(HOLD_PERIOD).await;
    }
    let _timed = Stopwatch::start(&scheduler.metrics.bind);
    let _permit = scheduler.bindings.acquire().await;
    let error = bind_pod(&scheduler, &pod, &call.node)
        .await
        .err()
        .map(|error| for_event(format!("{error:#}")));
    if let Some(error) = &error {
        tracing::warn!(pod.namespace, pod.name, call.node, error, "not bound");
    }
    Json(BindReply { error: error.unwrap_or_default() })
}

async fn bind_pod(scheduler: &Scheduler, pod: &PodRef, node: &str) -> anyhow::Result<()> {
    let pods = Api::<Pod>::namespaced(scheduler.client.clone(), &pod.namespace);
    let bind = |state: &mut SchedulerState| {
        let assignment = state.bind(&pod.uid, node, Instant::now())?;
        Ok((state.claim_writes(&pod.uid, node, &assignment), assignment))
    };
    let record = match scheduler.lock.as_leader(bind).await? {
        Ok((Some(writes), _)) => {
            for write in &writes {
                claims::serve(scheduler, pod, node, write).await?;
            }
            None
        }
        Ok((None, assignment)) => (!assignment.containers.is_empty()).then(|| assignment.encode()),
        // kube-scheduler also sends us the pods that ask for no GPU.
        Err(Rejection::NotWaiting) if scheduler.state().is_steered(&pod.uid) => None,
        Err(Rejection::NotWaiting)
            if matches!(
                demand(scheduler, &pods.get(&pod.name).await?).await,
                Ok(Demand::Nothing(_))
            ) =>
        {
            None
        }
        Err(rejection) => return Err(rejection.into()),
    };
    let binding = Binding {
        metadata: ObjectMeta {
            name: Some(pod.name.clone()),
            uid: Some(pod.uid.to_string()),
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
        let _ = pods::read_back(scheduler, pod).await;
    }
    let _: IgnoredAny = sent.context("sending the Binding")?;
    tracing::info!(pod.namespace, pod.name, node, assignment = record, "bound");
    Ok(())
}
