//! Feeds the state from the API server.

mod follow;

use std::time::{Duration, Instant};

use aliquot_cluster::elastic::GaveWay;
use aliquot_cluster::object::namespace;
use aliquot_cluster::{budget, defrag, pod};
use follow::{consistent, follow};
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod, ResourceQuota};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::ListParams;
use kube::runtime::watcher::Config;
use kube::{Api, Resource, ResourceExt};
use tokio::sync::Semaphore;
use tokio::time::sleep;

use crate::context::Scheduler;
use crate::state::objects::{NodeFacts, PodFacts, read_quota};

pub const KINDS: u32 = 6;

/// How often a cluster that has no DRA is asked again.
const API_POLL: Duration = Duration::from_secs(10);

/// Adds a permit to `lists` for each kind, when its first list is in.
pub async fn all(scheduler: &Scheduler, lists: &Semaphore) -> anyhow::Result<()> {
    tokio::select! {
        ended = pods(scheduler, lists) => ended,
        ended = nodes(scheduler, lists) => ended,
        ended = claims(scheduler, lists) => ended,
        ended = quotas(scheduler, lists) => ended,
        ended = budgets(scheduler, lists) => ended,
        ended = moves(scheduler, lists) => ended,
    }
}

async fn pods(scheduler: &Scheduler, lists: &Semaphore) -> anyhow::Result<()> {
    let live = Config::default().fields(pod::NOT_ENDED);
    let observe = |uid: &_, pod: Option<&Pod>| {
        let read =
            |it| PodFacts::read(&scheduler.options.rules, it, jiff::Timestamp::now().as_second());
        pod.map_or(PodFacts::GONE, read).tell(uid, &mut scheduler.state(), Instant::now());
    };
    let retain = |listed: &_, began| scheduler.state().retain_pods(listed, began);
    follow((Api::all(consistent(&scheduler.client)), live, lists), pod::uid, observe, retain).await
}

async fn nodes(scheduler: &Scheduler, lists: &Semaphore) -> anyhow::Result<()> {
    let observe = |name: &String, node: Option<&Node>| {
        NodeFacts::read(&scheduler.options.rules, node).tell(
            name,
            &mut scheduler.state(),
            Instant::now(),
        );
    };
    let retain = |listed: &_, _| scheduler.state().retain_nodes(listed, Instant::now());
    follow(every(scheduler, lists), ResourceExt::name_any, observe, retain).await
}

async fn claims(scheduler: &Scheduler, lists: &Semaphore) -> anyhow::Result<()> {
    let (api, mut lists, unheeded) =
        (Api::all(consistent(&scheduler.client)), lists, Semaphore::new(0));
    loop {
        match api.list_metadata(&ListParams::default().limit(1)).await {
            Ok(_) => break,
            Err(kube::Error::Api(status)) if status.is_not_found() => {
                std::mem::replace(&mut lists, &unheeded).add_permits(1);
                sleep(API_POLL).await;
            }
            Err(error) => {
                tracing::warn!(%error, "listing resourceclaims failed, and is tried again");
                sleep(API_POLL / 10).await;
            }
        }
    }
    let observe = |key: &_, claim: Option<&ResourceClaim>| {
        let mut claim = claim.cloned();
        claim.iter_mut().for_each(|it| it.metadata.managed_fields = None);
        scheduler.state().observe_claim(key, claim.map(Into::into), Instant::now());
    };
    let retain = |listed: &_, _| scheduler.state().retain_claims(listed, Instant::now());
    follow((api, Config::default(), lists), qualified_name, observe, retain).await
}

async fn quotas(scheduler: &Scheduler, lists: &Semaphore) -> anyhow::Result<()> {
    let observe = |(namespace, name): &(String, String), object: Option<&ResourceQuota>| {
        let quota = read_quota(&scheduler.options.rules, object);
        scheduler.state().observe_quota(namespace, name, quota);
    };
    let retain = |listed: &_, _| scheduler.state().retain_quotas(listed);
    follow(every(scheduler, lists), qualified_name, observe, retain).await
}

async fn budgets(scheduler: &Scheduler, lists: &Semaphore) -> anyhow::Result<()> {
    let observe = |(namespace, name): &(String, String), object: Option<&PodDisruptionBudget>| {
        scheduler.state().observe_budget(namespace, name, object.and_then(budget::read));
    };
    let retain = |listed: &_, _| scheduler.state().retain_budgets(listed);
    follow(every(scheduler, lists), qualified_name, observe, retain).await
}

async fn moves(scheduler: &Scheduler, lists: &Semaphore) -> anyhow::Result<()> {
    let api = Api::namespaced(consistent(&scheduler.client), &scheduler.options.namespace);
    let own = Config::default()
        .fields(&format!("metadata.name={}", defrag::config_map(&scheduler.options.name)));
    let observe = |(): &(), object: Option<&ConfigMap>| {
        let GaveWay { workloads } = object.and_then(defrag::record).unwrap_or_default();
        let until = |(workload, second): (String, i64)| {
            let left = second.saturating_sub(jiff::Timestamp::now().as_second()).try_into().ok()?;
            Some((workload, Instant::now().checked_add(Duration::from_secs(left))?))
        };
        scheduler.state().gave_way().extend(workloads.into_iter().filter_map(until));
        scheduler
            .state()
            .observe_moves(object.and_then(defrag::record).unwrap_or_default(), Instant::now());
    };
    follow((api, own, lists), |_| (), observe, |_, _| ()).await
}

/// All the objects of a kind, in all namespaces.
fn every<'a, K: Resource<DynamicType = ()>>(
    scheduler: &Scheduler,
    lists: &'a Semaphore,
) -> (Api<K>, Config, &'a Semaphore) {
    (Api::all(consistent(&scheduler.client)), Config::default(), lists)
}

fn qualified_name(object: &impl Resource) -> (String, String) {
    (namespace(object.meta()), object.name_any())
}
