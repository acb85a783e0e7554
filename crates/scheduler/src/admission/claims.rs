//! Decides who allocates a new pod's ResourceClaims: Aliquot if it can, and else kube-scheduler.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aliquot_cluster::claim::{self, Claimant, Entry, LeftToKubernetes};
use aliquot_cluster::names::CLAIMS_PROFILE;
use aliquot_cluster::snapshot::Snapshot;
use aliquot_cluster::{gang, pod_spec};
use futures::future::join_all;
use itertools::Itertools;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::resource::v1::{
    DeviceClass, ResourceClaim, ResourceClaimSpec, ResourceClaimTemplate,
};
use kube::api::ListParams;
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::review::UNNAMED;
use super::verdict::Verdict;
use crate::context::Scheduler;
use crate::state::objects::{of_snapshot, read_quota};
use crate::state::store::SchedulerState;

/// Helm makes a template only after the workloads that name it.
const PATIENCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(100);

struct Found {
    entry: String,
    spec: ResourceClaimSpec,
    is_allocated: bool,
}

/// For a pod with GPU limits, which is routed by those. It is not held up for a claim that is missing.
pub async fn warnings(scheduler: &Scheduler, pod: &Pod) -> Vec<String> {
    let (entries, namespace) =
        (claim::entries(pod), aliquot_cluster::object::namespace(&pod.metadata));
    let found = join_all(entries.iter().map(|it| find(scheduler, &namespace, it))).await;
    mistakes(scheduler, pod, &Vec::from_iter(found.into_iter().flatten()))
}

fn mistakes(scheduler: &Scheduler, pod: &Pod, all: &[Found]) -> Vec<String> {
    let claimant = Claimant::read(&scheduler.options.rules.dialects, pod);
    claimant.map(|it| claim::mistakes(&it, &specs(all))).unwrap_or_default()
}

/// `routed` is the verdict on a pod of Aliquot's. The pod has its namespace, and its gang's annotation.
pub async fn review(
    scheduler: &Scheduler,
    pod: &Pod,
    mut routed: Verdict,
) -> Result<Verdict, String> {
    let (Some(spec), began) = (&pod.spec, Instant::now()) else { return Ok(Verdict::default()) };
    let (entries, mut all, mut warnings) = (claim::entries(pod), Vec::new(), Vec::new());
    let namespace = aliquot_cluster::object::namespace(&pod.metadata);
    for entry in &entries {
        let mut found = find(scheduler, &namespace, entry).await;
        while found.is_none() && began.elapsed() < PATIENCE {
            sleep(POLL).await;
            found = find(scheduler, &namespace, entry).await;
        }
        if found.is_none() {
            let name = entry.template.as_ref().or(entry.claim.as_ref()).unwrap_or(&entry.name);
            warnings.push(format!("the pod waits for the claim or template {name:?} to be made"));
        }
        all.extend(found);
    }
    let (own, mistake) = claim::unclaimed_request(&pod.metadata, spec);
    let request = claim::request(own, specs(&all));
    // Room is found for all members at once, and a claim that they share would be in each one's request.
    let may_share =
        gang::is_member(&pod.metadata) && entries.iter().any(|it| it.template.is_none());
    let request =
        request.and_then(|it| if may_share { Err(LeftToKubernetes::NamedInGang) } else { Ok(it) });
    let named = spec.scheduler_name.as_deref().unwrap_or(UNNAMED[0]);
    let is_ours = UNNAMED.contains(&named)
        || scheduler.options.rules.config.profiles.iter().any(|it| it == named);
    if request.is_ok() && all.len() == entries.len() && is_ours && spec.node_name.is_none() {
        routed.set("/spec", "schedulerName", CLAIMS_PROFILE);
        routed.warnings.extend(mistakes(scheduler, pod, &all));
        return mistake.map_or(Ok(routed), |it| Err(it.to_string()));
    }

    let classes = Api::<DeviceClass>::all(scheduler.client.clone());
    let others = all.iter_mut().flat_map(|it| claim::classes_mut(&mut it.spec));
    for class in others.filter(|it| !claim::is_charts(it)).collect_vec() {
        match classes.get_opt(class).await {
            Ok(Some(it)) => claim::least_like(&it.spec).into_iter().for_each(|it| *class = it.into()),
            Ok(None) => warnings.push(format!(
                "the pod waits for the DeviceClass {class:?} to be made; `kubectl get deviceclasses` lists those that exist"
            )),
            Err(_) => {}
        }
    }
    warnings.extend(mistakes(scheduler, pod, &all));

    // It could not wait for its quota, and would be deleted once placed.
    let unmet = all.iter().filter(|it| !it.is_allocated);
    let wanted: Vec<_> = unmet.flat_map(|it| claim::wanted(&it.spec)).collect();
    let own = if wanted.is_empty() { None } else { quota_state(scheduler, &namespace).await };
    let (scope, smallest) =
        (pod_spec::scope(&pod.metadata, spec), |vendor| scheduler.state().smallest_card(vendor));
    if let Some(excess) = own.and_then(|it| it.excess(&scope, &wanted, smallest)) {
        return Err(excess.to_string());
    }
    let warning =
        |why| format!("kube-scheduler allocates the pod's claims, by first fit, as {why}");
    let why = match spec.node_name {
        Some(_) => Some(
            "no scheduler allocates the claims of a pod with a nodeName; use a nodeSelector".into(),
        ),
        None => request.err().map(warning),
    };
    warnings.extend(why.filter(|_| !wanted.is_empty()));
    Ok(Verdict { warnings, ..Verdict::default() })
}

fn specs(all: &[Found]) -> Vec<(&str, &ResourceClaimSpec)> {
    all.iter().map(|it| (&*it.entry, &it.spec)).collect()
}

/// What one namespace holds, as only the leader has a state of its own. `None` with no GPU quota,
/// or if the API server does not say.
async fn quota_state(scheduler: &Scheduler, namespace: &str) -> Option<SchedulerState> {
    async fn list<K>(scheduler: &Scheduler, namespace: &str) -> Option<Vec<Arc<K>>>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
            + Clone
            + DeserializeOwned
            + Debug,
    {
        let all =
            Api::namespaced(scheduler.client.clone(), namespace).list(&ListParams::default()).await;
        Some(all.ok()?.items.into_iter().map(Arc::new).collect())
    }
    let (rules, quotas) = (&scheduler.options.rules, list(scheduler, namespace).await?);
    quotas.iter().find(|it| !read_quota(rules, Some(it)).caps.is_empty())?;
    let (pods, claims) =
        tokio::join!(list(scheduler, namespace), list::<ResourceClaim>(scheduler, namespace));
    let (claims, nodes) = (claims?, Api::<Node>::all(scheduler.client.clone()));
    // Only their nodes say what these claims' devices are.
    let homes = claims.iter().filter_map(|it| claim::node(it)).unique().map(|it| nodes.get(it));
    let homes = join_all(homes).await.into_iter().flatten().map(Arc::new).collect();
    Some(of_snapshot(rules, &Snapshot::new(homes, pods?, quotas, claims), &[], Instant::now()))
}

async fn find(scheduler: &Scheduler, namespace: &str, entry: &Entry) -> Option<Found> {
    let client = scheduler.client.clone();
    let (is_allocated, spec) = match (&entry.template, &entry.claim) {
        (Some(name), _) => {
            let templates = Api::<ResourceClaimTemplate>::namespaced(client, namespace);
            (false, templates.get(name).await.ok()?.spec.spec)
        }
        (None, name) => {
            let claim = Api::<ResourceClaim>::namespaced(client, namespace)
                .get(name.as_ref()?)
                .await
                .ok()?;
            (claim::is_allocated(&claim), claim.spec)
        }
    };
    Some(Found { entry: entry.name.clone(), spec, is_allocated })
}
