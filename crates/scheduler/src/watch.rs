//! Feeds the state from the API server.

use std::collections::HashSet;
use std::fmt::Debug;
use std::hash::Hash;
use std::pin::pin;
use std::time::Instant;

use aliquot_cluster::autoscaling::identity::Identity;
use aliquot_cluster::autoscaling::protection::Protection;
use aliquot_cluster::object::namespace;
use aliquot_cluster::pod_state::PodState;
use aliquot_cluster::{budget, node, pod, quota};
use anyhow::bail;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::core::ObjectMeta;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use crate::context::Scheduler;
use crate::state::store::ScaledNode;

pub const KINDS: u32 = 4;

/// Gives `observe` each object by its key, or `None` once it is gone. At the end of each full
/// list, `retain` gets the keys in it and when it began.
async fn follow<K, Key: Eq + Hash>(
    (scheduler, config, lists): (&Scheduler, Config, &Semaphore),
    key: impl Fn(&K) -> Key,
    observe: impl Fn(&Key, Option<&K>),
    retain: impl Fn(&HashSet<Key>, Instant),
) -> anyhow::Result<()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let (api, mut is_first) = (Api::<K>::all(scheduler.client.clone()), true);
    let (mut events, kind) =
        (pin!(watcher(api, config).backoff(aliquot_daemon::backoff())), K::plural(&()));
    let (mut listed, mut began) = (HashSet::new(), Instant::now());
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => (listed, began) = (HashSet::new(), Instant::now()),
            Ok(Event::InitApply(object)) => {
                let key = key(&object);
                observe(&key, Some(&object));
                listed.insert(key);
            }
            Ok(Event::InitDone) => {
                retain(&std::mem::take(&mut listed), began);
                lists.add_permits(std::mem::take(&mut is_first).into());
            }
            Ok(Event::Apply(object)) => observe(&key(&object), Some(&object)),
            Ok(Event::Delete(object)) => observe(&key(&object), None),
            Err(error) => tracing::warn!(%error, "watching {kind} failed, and is tried again"),
        }
    }
    bail!("the watch of {kind} ended")
}

/// Adds a permit to `lists` for each kind, when its first list is in.
pub async fn all(scheduler: &Scheduler, lists: &Semaphore) -> anyhow::Result<()> {
    tokio::select! {
        ended = pods(scheduler, lists) => ended,
        ended = nodes(scheduler, lists) => ended,
        ended = quotas(scheduler, lists) => ended,
        ended = budgets(scheduler, lists) => ended,
    }
}

async fn pods(scheduler: &Scheduler, lists: &Semaphore) -> anyhow::Result<()> {
    let live = Config::default().fields(pod::NOT_ENDED);
    let observe = |uid: &_, pod: Option<&Pod>| {
        let mut state =
            pod.map_or(PodState::Absent, |it| pod::state(&scheduler.options.rules.dialects, it));
        if let PodState::Unbound(pending) = &mut state {
            let profile = pod.and_then(|pod| pod.spec.as_ref()?.scheduler_name.as_ref());
            pending.is_foreign =
                !profile.is_some_and(|it| scheduler.options.rules.config.profiles.contains(it));
        }
        scheduler.state().observe_pod(uid, state, Instant::now());
    };
    let retain = |listed: &_, began| scheduler.state().retain_pods(listed, began);
    follow((scheduler, live, lists), pod::uid, observe, retain).await
}

async fn nodes(scheduler: &Scheduler, lists: &Semaphore) -> anyhow::Result<()> {
    let scaled = |node: &Node| {
        let pools = scheduler.options.rules.pools.iter().filter(|pool| pool.has(node.labels()));
        ScaledNode {
            identity: Identity::of(&node.metadata),
            pools: pools.map(|pool| pool.name.clone()).collect(),
            protection: Protection::read(&node.metadata),
        }
    };
    let observe = |name: &String, node: Option<&Node>| {
        let scaled = node.map(scaled);
        let (gone, allocatable) = (ObjectMeta::default(), node.and_then(node::allocatable));
        let node = node.map_or(&gone, |node| &node.metadata);
        let (inventory, report) = (node::offer(node), node::report(node).unwrap_or_default());
        let mut state = scheduler.state();
        state.observe_node(name, inventory, report, Instant::now());
        state.observe_allocatable(name, allocatable);
        state.observe_scaled_node(name, scaled);
    };
    let retain = |listed: &_, _| scheduler.state().retain_nodes(listed, Instant::now());
    follow((scheduler, Config::default(), lists), ResourceExt::name_any, observe, retain).await
}

async fn quotas(scheduler: &Scheduler, lists: &Semaphore) -> anyhow::Result<()> {
    let observe = |(namespace, name): &(String, String), object: Option<&ResourceQuota>| {
        let read = |spec| quota::read(&scheduler.options.rules.dialects, spec, &mut Vec::new());
        let quota = object.and_then(|it| it.spec.as_ref()).map(read).unwrap_or_default();
        scheduler.state().observe_quota(namespace, name, quota);
    };
    let retain = |listed: &_, _| scheduler.state().retain_quotas(listed);
    follow((scheduler, Config::default(), lists), qualified_name, observe, retain).await
}

async fn budgets(scheduler: &Scheduler, lists: &Semaphore) -> anyhow::Result<()> {
    let observe = |(namespace, name): &(String, String), object: Option<&PodDisruptionBudget>| {
        scheduler.state().observe_budget(namespace, name, object.and_then(budget::read));
    };
    let retain = |listed: &_, _| scheduler.state().retain_budgets(listed);
    follow((scheduler, Config::default(), lists), qualified_name, observe, retain).await
}

fn qualified_name(object: &impl Resource) -> (String, String) {
    (namespace(object.meta()), object.name_any())
}
