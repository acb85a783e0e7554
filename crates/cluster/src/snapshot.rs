//! A cluster at one moment, as the operator's commands read it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use aliquot_model::{Blocked, Config, LiveUsage, Record, RecordError, Uid};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, ResourceQuota};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;

use crate::claim::{self, Use};
use crate::{node, pod};

/// By node: what its agent said, or why it did not.
pub type Statuses = BTreeMap<String, Result<LiveUsage, String>>;

#[derive(Default)]
pub struct Snapshot {
    /// In order of name.
    pub nodes: Vec<Arc<Node>>,
    /// Those that have not ended, the oldest first.
    pub pods: Vec<Arc<Pod>>,
    pub quotas: Vec<Arc<ResourceQuota>>,
    /// Empty for whoever may not list them. Only their labels matter, to pod affinity.
    pub namespaces: Vec<Arc<Namespace>>,
    /// By namespace and name: those that have cards of ours, or ask for them.
    claims: HashMap<(String, String), Arc<ResourceClaim>>,
    agents: HashMap<Uid, Arc<Pod>>,
}

impl Snapshot {
    pub fn new(
        mut nodes: Vec<Arc<Node>>,
        mut pods: Vec<Arc<Pod>>,
        quotas: Vec<Arc<ResourceQuota>>,
        mut claims: Vec<Arc<ResourceClaim>>,
    ) -> Self {
        nodes.sort_by(|one, other| one.metadata.name.cmp(&other.metadata.name));
        let age = |it: &Pod| it.metadata.creation_timestamp.as_ref().map(|it| it.0.as_second());
        let mut aged: Vec<_> = pods.drain(..).map(|it| (age(&it), it)).collect();
        aged.sort_unstable_by(|one, other| {
            (one.0, &one.1.metadata.name).cmp(&(other.0, &other.1.metadata.name))
        });
        pods.extend(aged.into_iter().map(|(_, pod)| pod));
        let agents = pods.iter().filter(|it| pod::component(it) == Some("agent"));
        let agents = agents.map(|it| (pod::uid(it), it.clone())).collect();
        claims.retain(|it| claim::node(it).is_some() || !claim::wanted(&it.spec).is_empty());
        let key = |it: &ResourceClaim| (crate::object::namespace(&it.metadata), it.name_any());
        let claims = claims.into_iter().map(|it| (key(&it), it)).collect();
        Self { nodes, pods, quotas, namespaces: Vec::new(), claims, agents }
    }

    pub fn namespace_labels(&self) -> BTreeMap<String, BTreeMap<String, String>> {
        self.namespaces.iter().map(|it| (it.name_any(), it.labels().clone())).collect()
    }

    pub fn claims_of<'a>(&'a self, pod: &'a Pod) -> Vec<(Use<'a>, &'a ResourceClaim)> {
        claim::uses(pod)
            .into_iter()
            .filter_map(|it| Some((it, self.claim(pod, it.claim)?)))
            .collect()
    }

    pub fn claim(&self, pod: &Pod, name: &str) -> Option<&ResourceClaim> {
        Some(self.claims.get(&(crate::object::namespace(&pod.metadata), name.to_owned()))?)
    }

    /// By namespace and name.
    pub fn claims(&self) -> &HashMap<(String, String), Arc<ResourceClaim>> {
        &self.claims
    }

    pub fn claims_by_node(&self) -> HashMap<&str, Vec<&ResourceClaim>> {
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

    /// That of the scheduler's newest replica, or the default where there is none.
    pub fn config(&self) -> Result<Config, RecordError> {
        let Some(replica) = self.component("scheduler").last() else {
            return Ok(Config::default());
        };
        let containers = replica.spec.iter().flat_map(|it| &it.containers);
        let variable =
            containers.flat_map(|it| it.env.iter().flatten()).find(|it| it.name == Config::NAME);
        let absent =
            || RecordError::Malformed { name: Config::NAME, cause: "its pod has none".into() };
        Config::decode(variable.and_then(|it| it.value.as_deref()).ok_or_else(absent)?)
    }

    pub fn blocked(&self, node: &Node) -> Option<Blocked> {
        let is_up = |uid: &Uid| self.agents.get(uid).is_some_and(|it| pod::is_ready(it));
        Blocked::by_report(&node::report(&node.metadata).ok()?, is_up)
    }

    pub fn pods_by_node(&self) -> HashMap<&str, Vec<&Arc<Pod>>> {
        let mut all = HashMap::<_, Vec<_>>::new();
        for pod in &self.pods {
            pod::node_name(pod).into_iter().for_each(|node| all.entry(node).or_default().push(pod));
        }
        all
    }
}
