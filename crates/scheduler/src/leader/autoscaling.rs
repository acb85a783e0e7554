//! Keeps the Nodes' annotations, and the stand-in pods, as the state would have them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aliquot_cluster::autoscaling::stand_in;
use aliquot_cluster::pod;
use anyhow::Context;
use k8s_openapi::api::core::v1::{Node, Pod, Secret};
use kube::api::{Patch, PatchParams, PostParams};
use kube::runtime::reflector::store;
use kube::{Api, Resource, ResourceExt};
use serde_json::json;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::removal;
use crate::context::{Options, Scheduler};

/// Karpenter looks at a node again 15 seconds after it has chosen to remove it.
const PERIOD: Duration = Duration::from_secs(2);

pub async fn protect_nodes(scheduler: &Scheduler) -> anyhow::Result<()> {
    let protects = scheduler.options.rules.config.autoscaling.protect_nodes;
    let nodes = Api::<Node>::all(scheduler.client.clone());
    loop {
        sleep(PERIOD).await;
        let names = scheduler.state().wrongly_protected(protects);
        for node in names {
            // A long round takes a while, in which a node may get its first pod.
            let changes = scheduler.state().protection(&node, protects);
            let patch = Patch::Merge(json!({"metadata": {"annotations": changes}}));
            if let Err(error) = nodes.patch_metadata(&node, &PatchParams::default(), &patch).await {
                tracing::warn!(node, %error, "marking a node for the autoscalers failed");
            }
        }
    }
}

/// With no pool it only clears away those of earlier settings.
pub async fn keep_stand_ins(scheduler: &Scheduler) -> anyhow::Result<()> {
    let ((existing, writer), ours) =
        (store(), format!("spec.schedulerName={}", stand_in::SCHEDULER));
    let passes = async {
        existing.wait_until_ready().await?;
        loop {
            if let Err(error) = reconcile(scheduler, existing.state()).await {
                tracing::warn!("{error:#}; trying again");
            }
            sleep(PERIOD).await;
        }
    };
    tokio::select! {
        ended = aliquot_daemon::mirror(own_pods(scheduler), &ours, writer, || ()) => ended,
        ended = passes => ended,
    }
}

fn own_pods(scheduler: &Scheduler) -> Api<Pod> {
    Api::namespaced(scheduler.client.clone(), &scheduler.options.namespace)
}

async fn reconcile(scheduler: &Scheduler, existing: Vec<Arc<Pod>>) -> anyhow::Result<()> {
    let Options { name, namespace, rules, .. } = &scheduler.options;
    let mut wanted = Default::default();
    if !rules.pools.is_empty() {
        let demand = scheduler.state().demand(Instant::now());
        let (name, pools) = (name.clone(), rules.pools.clone());
        let pack = move || stand_in::manifests(&name, &demand.stand_ins(&pools));
        wanted = spawn_blocking(pack).await?;
    }
    // The old go first, so that an autoscaler never sees both.
    let (kept, old): (Vec<_>, Vec<_>) =
        existing.iter().partition(|it| wanted.remove(&it.name_any()).is_some());
    for it in old {
        removal::delete(scheduler, &pod::reference(it)).await?;
    }
    let mut unmarked: Vec<_> =
        kept.into_iter().filter(|it| !pod::is_unschedulable(it)).map(|it| it.name_any()).collect();
    if !wanted.is_empty() {
        // An uninstall removes the chart's Secret, and these go with it.
        let secrets = Api::<Secret>::namespaced(scheduler.client.clone(), namespace);
        let owner = secrets.get(name).await.context("reading the chart's Secret")?.owner_ref(&());
        for (name, mut manifest) in wanted {
            manifest["metadata"]["ownerReferences"] = json!([owner]);
            let manifest = serde_json::from_value(manifest)?;
            match own_pods(scheduler).create(&PostParams::default(), &manifest).await {
                Err(kube::Error::Api(status)) if status.is_already_exists() => {}
                made => drop(made.context("making a stand-in pod")?),
            }
            tracing::info!(pod = name, "asked the autoscaler for a node");
            unmarked.push(name);
        }
    }
    let mark = Patch::Strategic(json!({"status": {"conditions": [stand_in::condition()]}}));
    for name in unmarked {
        let marked = own_pods(scheduler).patch_status(&name, &PatchParams::default(), &mark).await;
        marked.context("marking a stand-in pod as unschedulable")?;
    }
    Ok(())
}
