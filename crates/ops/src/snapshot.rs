//! A cluster at one moment, as the operator's commands read it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use aliquot_cluster::claim::{self, Use};
use aliquot_cluster::{node, pod};
use aliquot_core::books::PodUid;
use aliquot_core::dialect::Dialects;
use aliquot_core::ledger::Gate;
use aliquot_core::placement::Policy;
use aliquot_core::status::Status;
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;

/// What the installed scheduler was told.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub dialects: Dialects,
    pub policy: Policy,
    /// The scheduler names that it serves.
    pub profiles: Vec<String>,
    pub has_runtime_class: bool,
    pub answers_volcano: bool,
}

/// By node: what its agent said, or why it did not.
pub type Statuses = BTreeMap<String, Result<Status, String>>;

#[derive(Default)]
pub struct Snapshot {
    /// In order of name.
    pub nodes: Vec<Arc<Node>>,
    /// Those that have not ended, the oldest first.
    pub pods: Vec<Arc<Pod>>,
    pub quotas: Vec<Arc<ResourceQuota>>,
    /// By namespace and name: those that have cards of ours, or ask for them.
    claims: HashMap<(String, String), Arc<ResourceClaim>>,
    agents: HashMap<PodUid, Arc<Pod>>,
}

impl Snapshot {
    pub fn new(
        mut nodes: Vec<Arc<Node>>,
        mut pods: Vec<Arc<Pod>>,
        quotas: Vec<Arc<ResourceQuota>>,
        mut claims: Vec<Arc<ResourceClaim>>,
    ) -> Self {
        nodes.sort_by(|one, other| one.metadata.name.cmp(&other.metadata.name));
        pods.sort_by_cached_key(|it| {
            (it.metadata.creation_timestamp.clone(), it.metadata.name.clone())
        });
        let agents = pods.iter().filter(|it| pod::component(it) == Some("agent"));
        let agents = agents.map(|it| (pod::uid(it), it.clone())).collect();
        claims.retain(|it| claim::node(it).is_some() || !claim::wanted(it).is_empty());
        let key = |it: &ResourceClaim| (aliquot_cluster::namespace(&it.metadata), it.name_any());
        let claims = claims.into_iter().map(|it| (key(&it), it)).collect();
        Self { nodes, pods, quotas, claims, agents }
    }

    pub(crate) fn claims_of<'a>(&'a self, pod: &'a Pod) -> Vec<(Use<'a>, &'a ResourceClaim)> {
        let key = |it: &Use| (aliquot_cluster::namespace(&pod.metadata), it.claim.to_owned());
        let uses = claim::uses(pod).into_iter();
        uses.filter_map(|it| Some((it, &**self.claims.get(&key(&it))?))).collect()
    }

    pub(crate) fn claims_by_node(&self) -> HashMap<&str, Vec<&ResourceClaim>> {
        let mut all = HashMap::<_, Vec<_>>::new();
        for (node, claim) in self.claims.values().filter_map(|it| Some((claim::node(it)?, &**it))) {
            all.entry(node).or_default().push(claim);
        }
        all
    }

    /// The pods of one of the chart's components. Anyone can copy their labels, so only the
    /// namespace of an agent that a Node names counts, once there is one.
    pub fn component<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Pod> {
        let named = |node: &Arc<Node>| self.agents.get(&node::report(&node.metadata).ok()?.pod?);
        let home = self.nodes.iter().find_map(named).map(|agent| &agent.metadata.namespace);
        let pods = self.pods.iter().filter(move |it| pod::component(it) == Some(name));
        pods.filter(move |it| home.is_none_or(|home| *home == it.metadata.namespace))
            .map(Arc::as_ref)
    }

    /// Those of the newest replica.
    pub fn scheduler_arguments(&self) -> Option<&[String]> {
        self.component("scheduler").last()?.spec.as_ref()?.containers.first()?.args.as_deref()
    }

    pub fn gate(&self, node: &Node) -> Option<Gate> {
        let is_up = |uid: &PodUid| self.agents.get(uid).is_some_and(|it| pod::is_ready(it));
        Gate::of(&node::report(&node.metadata).ok()?, is_up)
    }

    pub(crate) fn pods_by_node(&self) -> HashMap<&str, Vec<&Pod>> {
        let mut all = HashMap::<_, Vec<_>>::new();
        for pod in &self.pods {
            pod::node_name(pod)
                .into_iter()
                .for_each(|node| all.entry(node).or_default().push(&**pod));
        }
        all
    }
}
