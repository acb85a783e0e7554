//! Answers the orders of `aliquot defrag --apply`, and makes the moves.

use std::time::Instant;

use aliquot_cluster::defrag::{self, Answer, Moves, Order};
use aliquot_cluster::pod_state::PodRef;
use aliquot_model::Record;
use anyhow::Context;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::runtime::reflector::store;
use serde_json::json;
use tokio::sync::Notify;

use super::pods::tell;
use super::removal::{evict, for_each};
use crate::context::Scheduler;

fn config_maps(scheduler: &Scheduler) -> (Api<ConfigMap>, String) {
    let api = Api::namespaced(scheduler.client.clone(), &scheduler.options.namespace);
    (api, defrag::config_map(&scheduler.options.name))
}

async fn write<R: Record>(scheduler: &Scheduler, record: &R) -> anyhow::Result<()> {
    let ((api, name), patch) =
        (config_maps(scheduler), Patch::Merge(json!({"data": {R::NAME: record.encode()}})));
    let written = api.patch(&name, &PatchParams::default(), &patch).await;
    written.map(drop).with_context(|| format!("writing the {} into the ConfigMap {name}", R::NAME))
}

pub async fn answer_orders(scheduler: &Scheduler) -> anyhow::Result<()> {
    let ((api, name), (own, writer), changed) = (config_maps(scheduler), store(), Notify::new());
    let answers = async {
        let mut taken = None;
        loop {
            changed.notified().await;
            let Some(config_map) = own.state().pop() else { continue };
            let answered = defrag::record::<Answer>(&config_map).map(|it| it.id);
            let is_open = |it: &Order| {
                jiff::Timestamp::now().as_second() < it.expires
                    && ![&answered, &taken].contains(&&Some(it.id.clone()))
            };
            let Some(Order { id, goal, .. }) = defrag::record(&config_map).filter(is_open) else {
                continue;
            };
            let outcome = scheduler.state().defrag(&goal, Instant::now());
            taken = Some(id.clone());
            if let Err(error) = write(scheduler, &Answer { id, outcome }).await {
                tracing::warn!("{error:#}");
            }
        }
    };
    let fields = format!("metadata.name={name}");
    tokio::select! {
        ended = aliquot_daemon::mirror(api, &fields, writer, || changed.notify_one()) => ended,
        ended = answers => ended,
    }
}

/// For the next leader. It is written before the idle pods are evicted.
pub async fn record_who_gives_way(scheduler: &Scheduler) -> anyhow::Result<()> {
    let second = |(workload, until): (&String, &Instant)| {
        let left = until.saturating_duration_since(Instant::now());
        Some((workload.clone(), jiff::Timestamp::now().checked_add(left).ok()?.as_second()))
    };
    let workloads = scheduler.state().gave_way().iter().filter_map(second).collect();
    write(scheduler, &aliquot_cluster::elastic::GaveWay { workloads }).await
}

pub async fn make_moves(
    scheduler: &Scheduler,
    record: &Moves,
    pods: &[PodRef],
) -> anyhow::Result<()> {
    // One refusal would leave the others moved in vain, so all are tried out first.
    for_each(pods, |pod| evict(scheduler, pod, true)).await?;
    write(scheduler, record).await?;
    let due: Vec<_> = record.moves.iter().filter(|it| pods.contains(&it.pod)).collect();
    for_each(&due, |entry| async move {
        evict(scheduler, &entry.pod, false).await?;
        let purpose = if entry.beneficiary.is_some() {
            "make room for a waiting pod"
        } else {
            "empty its card"
        };
        let note =
            format!("evicted to {purpose}; a place on {} is kept for its replacement", entry.to);
        let _ = tell(scheduler, &entry.pod, "GPUPodMoved", &note).await;
        Ok(())
    })
    .await
}
