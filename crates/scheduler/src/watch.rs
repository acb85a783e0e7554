//! Feeds the ledger from the API server.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Instant;

use aliquot_cluster::{node, pod};
use aliquot_core::inventory::Inventory;
use aliquot_core::ledger::PodState;
use anyhow::bail;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::core::PartialObjectMeta;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, ResourceExt};

use crate::Scheduler;

pub async fn pods(scheduler: &Scheduler) -> anyhow::Result<()> {
    // A pod that ends leaves this selection, which the watch shows as a deletion.
    let live = Config::default().fields("status.phase!=Succeeded,status.phase!=Failed");
    let mut events =
        pin!(watcher(Api::<Pod>::all(scheduler.client.clone()), live).default_backoff());
    let (mut listed, mut began) = (HashSet::new(), Instant::now());
    let observe = |pod: &Pod| {
        let profile = pod.spec.as_ref().and_then(|spec| spec.scheduler_name.as_ref());
        let is_ours = profile.is_some_and(|name| scheduler.config.profiles.contains(name));
        match pod::state(pod) {
            PodState::Unbound(_) if !is_ours => {}
            state => scheduler.ledger().observe_pod(&pod::uid(pod), state, Instant::now()),
        }
    };
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => (listed, began) = (HashSet::new(), Instant::now()),
            Ok(Event::InitApply(pod)) => {
                listed.insert(pod::uid(&pod));
                observe(&pod);
            }
            Ok(Event::InitDone) => {
                scheduler.ledger().retain_pods(&std::mem::take(&mut listed), began);
                scheduler.pods_listed.store(true, Ordering::Release);
            }
            Ok(Event::Apply(pod)) => observe(&pod),
            Ok(Event::Delete(pod)) => {
                scheduler.ledger().observe_pod(&pod::uid(&pod), PodState::Absent, Instant::now());
            }
            Err(error) => tracing::warn!(%error, "watching pods failed, and is tried again"),
        }
    }
    bail!("the watch of pods ended")
}

pub async fn nodes(scheduler: &Scheduler) -> anyhow::Result<()> {
    let api = Api::<PartialObjectMeta<Node>>::all(scheduler.client.clone());
    let mut events = pin!(watcher(api, Config::default()).default_backoff());
    let mut listed = HashSet::new();
    let observe = |node: &PartialObjectMeta<Node>| {
        let inventory = node::inventory(&node.metadata);
        scheduler.ledger().observe_node(&node.name_any(), inventory);
    };
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(node)) => {
                listed.insert(node.name_any());
                observe(&node);
            }
            Ok(Event::InitDone) => {
                scheduler.ledger().retain_nodes(&std::mem::take(&mut listed));
                scheduler.nodes_listed.store(true, Ordering::Release);
            }
            Ok(Event::Apply(node)) => observe(&node),
            Ok(Event::Delete(node)) => {
                scheduler.ledger().observe_node(&node.name_any(), Ok(Inventory::default()));
            }
            Err(error) => tracing::warn!(%error, "watching nodes failed, and is tried again"),
        }
    }
    bail!("the watch of nodes ended")
}
