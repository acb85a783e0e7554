//! Feeds the ledger from the API server.

use std::collections::HashSet;
use std::fmt::Debug;
use std::hash::Hash;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use aliquot_cluster::{namespace, node, pod, quota};
use aliquot_core::inventory::Inventory;
use aliquot_core::ledger::PodState;
use anyhow::bail;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota};
use kube::core::PartialObjectMeta;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use crate::Scheduler;

/// Gives `observe` each object by its key, or `None` once it is gone. At the end of each full
/// list, `retain` gets the keys in it and when it began.
async fn follow<K, Key: Eq + Hash>(
    (api, config, is_listed): (Api<K>, Config, &AtomicBool),
    key: impl Fn(&K) -> Key,
    observe: impl Fn(&Key, Option<&K>),
    retain: impl Fn(&HashSet<Key>, Instant),
) -> anyhow::Result<()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let (mut events, kind) = (pin!(watcher(api, config).default_backoff()), K::plural(&()));
    let (mut listed, mut began) = (HashSet::new(), Instant::now());
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => (listed, began) = (HashSet::new(), Instant::now()),
            Ok(Event::InitApply(object)) => {
                observe(&key(&object), Some(&object));
                listed.insert(key(&object));
            }
            Ok(Event::InitDone) => {
                retain(&std::mem::take(&mut listed), began);
                is_listed.store(true, Ordering::Release);
            }
            Ok(Event::Apply(object)) => observe(&key(&object), Some(&object)),
            Ok(Event::Delete(object)) => observe(&key(&object), None),
            Err(error) => tracing::warn!(%error, "watching {kind} failed, and is tried again"),
        }
    }
    bail!("the watch of {kind} ended")
}

pub async fn pods(scheduler: &Scheduler) -> anyhow::Result<()> {
    // A pod that ends leaves this selection, which the watch shows as a deletion.
    let live = Config::default().fields("status.phase!=Succeeded,status.phase!=Failed");
    let observe = |uid: &_, pod: Option<&Pod>| {
        let profile = pod.and_then(|pod| pod.spec.as_ref()?.scheduler_name.as_ref());
        let is_ours = profile.is_some_and(|name| scheduler.config.profiles.contains(name));
        match pod.map_or(PodState::Absent, |pod| pod::state(&scheduler.config.dialects, pod)) {
            PodState::Unbound(_) if !is_ours => {}
            state => scheduler.ledger().observe_pod(uid, state, Instant::now()),
        }
    };
    let source = (Api::all(scheduler.client.clone()), live, &scheduler.pods_listed);
    follow(source, pod::uid, observe, |listed, began| scheduler.ledger().retain_pods(listed, began))
        .await
}

pub async fn nodes(scheduler: &Scheduler) -> anyhow::Result<()> {
    let observe = |name: &String, node: Option<&PartialObjectMeta<Node>>| {
        let inventory = node.map_or(Ok(Inventory::default()), |node| node::offer(&node.metadata));
        scheduler.ledger().observe_node(name, inventory);
    };
    let source = (Api::all(scheduler.client.clone()), Config::default(), &scheduler.nodes_listed);
    follow(source, ResourceExt::name_any, observe, |listed, _| {
        scheduler.ledger().retain_nodes(listed)
    })
    .await
}

pub async fn quotas(scheduler: &Scheduler) -> anyhow::Result<()> {
    let key = |quota: &ResourceQuota| (namespace(&quota.metadata), quota.name_any());
    let observe = |(namespace, name): &(String, String), object: Option<&ResourceQuota>| {
        let read = |spec| quota::read(&scheduler.config.dialects, spec, &mut Vec::new());
        let quota = object.and_then(|it| it.spec.as_ref()).map(read).unwrap_or_default();
        scheduler.ledger().observe_quota(namespace, name, quota);
    };
    let source = (Api::all(scheduler.client.clone()), Config::default(), &scheduler.quotas_listed);
    follow(source, key, observe, |listed, _| scheduler.ledger().retain_quotas(listed)).await
}
