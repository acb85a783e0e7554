//! Stands in for kube-scheduler's own checks: resources, ports, selectors, node affinity and taints.

use std::collections::{BTreeMap, HashMap};

use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::node_selection::{self, NodeSelection, SOFT_TAINT};
use aliquot_cluster::pod_spec::HostPort;
use aliquot_cluster::{node, pod_spec};
use aliquot_model::{Blocked, Host, Inventory, Mib, NodeReport, RecordError};
use k8s_openapi::api::core::v1::{Node, PodSpec, PreferredSchedulingTerm, Taint};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::yaml::Flaw;

/// In thousandths, by resource name.
type Amounts = BTreeMap<String, u128>;

/// What a node does not list is without limit.
fn host_of(amounts: &Amounts) -> Host {
    aliquot_cluster::object::host(|resource| amounts.get(resource).copied().unwrap_or(u128::MAX))
        .bounded()
}

/// In order of name.
#[derive(Default)]
pub struct Nodes {
    all: Vec<PlannedNode>,
    numbers: HashMap<String, usize>,
}

impl Nodes {
    pub fn new(by_name: BTreeMap<String, PlannedNode>) -> Self {
        let all =
            by_name.into_values().enumerate().map(|(number, it)| PlannedNode { number, ..it });
        let all: Vec<_> = all.collect();
        Self { numbers: all.iter().map(|it| (it.name.clone(), it.number)).collect(), all }
    }

    pub fn number(&self, name: &str) -> Option<usize> {
        self.numbers.get(name).copied()
    }

    pub fn at(&self, number: usize) -> &PlannedNode {
        &self.all[number]
    }

    pub fn get(&self, name: &str) -> Option<&PlannedNode> {
        self.all.get(self.number(name)?)
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut PlannedNode> {
        self.all.get_mut(*self.numbers.get(name)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = &PlannedNode> + Clone {
        self.all.iter()
    }
}

#[derive(Clone)]
pub struct PlannedNode {
    /// Its position in `Nodes`.
    pub number: usize,
    pub ports: Vec<HostPort>,
    /// The inventory as it would be with no card cordoned, if any is.
    pub uncordoned: Option<Inventory>,
    /// Whether it offers GPUs, and has no inventory of Aliquot's.
    pub is_undescribed: bool,
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub free: Amounts,
    pub allocatable: Host,
    /// What its pods request, as kube-scheduler's scores count it.
    pub scored: Host,
    pub inventory: Result<Inventory, RecordError>,
    pub report: NodeReport,
    /// Only a live cluster shows whether a node's agent runs.
    pub blocked: Option<Blocked>,
}

/// What a pod needs of a node, GPUs aside.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Needs {
    ports: Vec<HostPort>,
    amounts: Amounts,
    selection: NodeSelection,
    preferred: Vec<PreferredSchedulingTerm>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum FailedFilter<'a> {
    #[error("node has the taint {0}, which the pod does not tolerate")]
    Taint(&'a str),
    #[error("node does not match the pod's selector or affinity")]
    Selector,
    #[error("node has insufficient {0}")]
    Insufficient(&'a str),
    #[error("node's port {0} is taken")]
    Port(i32),
    #[error("node does not meet the pod's {0}")]
    Neighbours(&'static str),
    #[error("another pod's anti-affinity keeps the pod off the node")]
    Repelled,
}

pub fn amount(key: &str, quantity: &Quantity) -> Result<aliquot_model::Quantity, Flaw> {
    quantity.0.parse().map_err(|error| Flaw::at_key(key, error))
}

pub fn amounts(
    quantities: Option<&BTreeMap<String, Quantity>>,
    path: &str,
) -> Result<Amounts, Flaw> {
    let parse = |(name, it): (&String, _)| Ok((name.clone(), amount(name, it)?.thousandths()));
    quantities
        .into_iter()
        .flatten()
        .map(parse)
        .collect::<Result<_, Flaw>>()
        .map_err(|flaw| flaw.inside(path))
}

impl Needs {
    /// A pod that requests nothing counts as 100m and 200 MiB, and so such pods are spread too.
    fn scored(&self) -> Host {
        let amount = |resource: &str| self.amounts.get(resource).copied().unwrap_or(0);
        let Host { millicores, memory } = aliquot_cluster::object::host(amount);
        let or = |amount: u64, default: u64| if amount == 0 { default } else { amount };
        Host { millicores: or(millicores, 100), memory: Mib(or(memory.0, 200)) }
    }
    /// A flaw's path starts inside the spec.
    pub fn of(dialects: &Dialects, spec: &PodSpec) -> Result<Self, Flaw> {
        let own = spec.resources.as_ref();
        let mut named = amounts(own.and_then(|it| it.requests.as_ref()), "resources/requests")?;
        named.extend(amounts(own.and_then(|it| it.limits.as_ref()), "resources/limits")?);
        named.extend(amounts(spec.overhead.as_ref(), "overhead")?);
        for member in pod_spec::members(spec) {
            let Some(resources) = &member.container.resources else { continue };
            let path = format!("{}/resources", member.pointer().trim_start_matches("/spec"));
            named.extend(amounts(resources.limits.as_ref(), &format!("{path}/limits"))?);
            named.extend(amounts(resources.requests.as_ref(), &format!("{path}/requests"))?);
        }
        named.retain(|name, size| {
            *size = if dialects.has(name) { 0 } else { pod_spec::requested(spec, name) };
            *size > 0
        });
        named.insert("pods".to_owned(), 1000);
        let affinity = spec.affinity.as_ref().and_then(|it| it.node_affinity.as_ref());
        Ok(Self {
            amounts: named,
            ports: pod_spec::host_ports(spec).collect(),
            selection: NodeSelection::of(spec),
            preferred: affinity
                .and_then(|it| it.preferred_during_scheduling_ignored_during_execution.clone())
                .unwrap_or_default(),
        })
    }
}

impl PlannedNode {
    pub fn new(name: String, free: Amounts, inventory: Result<Inventory, RecordError>) -> Self {
        let (number, ports, uncordoned, is_undescribed, labels, taints, scored, report, blocked) =
            Default::default();
        let allocatable = host_of(&free);
        Self {
            number,
            ports,
            uncordoned,
            is_undescribed,
            name,
            labels,
            taints,
            free,
            allocatable,
            scored,
            inventory,
            report,
            blocked,
        }
    }

    pub fn from_node(dialects: &Dialects, node: &Node) -> Result<Self, Flaw> {
        let allocatable = node.status.as_ref().and_then(|status| status.allocatable.as_ref());
        let mut free = amounts(allocatable, "status/allocatable")?;
        if allocatable.is_none() {
            free.extend(["cpu", "memory"].map(|name| (name.to_owned(), u128::MAX)));
        }
        let name = node
            .metadata
            .name
            .clone()
            .ok_or_else(|| Flaw::new("metadata", "a Node needs a name"))?;
        let (offer, has_gpus) = (
            node::offer(&node.metadata),
            free.iter().any(|(name, it)| *it > 0 && dialects.is_count(name)),
        );
        let has_cordon = offer
            .iter()
            .flat_map(|it| &it.devices)
            .any(|it| aliquot_cluster::cordon::holds(&node.metadata, it));
        Ok(Self {
            uncordoned: has_cordon.then(|| node::inventory(&node.metadata).ok()).flatten(),
            is_undescribed: has_gpus && !node::has_inventory(&node.metadata),
            report: node::report(&node.metadata).unwrap_or_default(),
            labels: node.metadata.labels.clone().unwrap_or_default(),
            taints: node_selection::taints(node),
            ..Self::new(name, free, offer)
        })
    }

    /// What keeps the pod off this node for good, however empty it is.
    pub fn mismatches<'a>(&'a self, needs: &'a Needs) -> impl Iterator<Item = FailedFilter<'a>> {
        let selector = (!self.is_selected(needs)).then_some(FailedFilter::Selector);
        self.repelling(needs).map(FailedFilter::Taint).chain(selector)
    }

    /// The keys of the taints that keep the pod off.
    pub fn repelling<'a>(&'a self, needs: &'a Needs) -> impl Iterator<Item = &'a str> {
        let taints = self.taints.iter().filter(|it| needs.selection.is_repelled_by(it));
        taints.map(|taint| taint.key.as_str())
    }

    pub fn free_host(&self) -> Host {
        host_of(&self.free)
    }

    pub fn is_selected(&self, needs: &Needs) -> bool {
        needs.selection.selects(&self.name, |key| self.label(key))
    }

    /// The weights of the pod's preferred terms that the node meets.
    pub fn liking(&self, needs: &Needs) -> i64 {
        let met = needs.preferred.iter().filter(|term| {
            node_selection::satisfies(&term.preference, &self.name, |key| self.label(key))
        });
        met.map(|term| i64::from(term.weight)).sum()
    }

    /// How many taints would rather that the pod stayed away.
    pub fn reluctance(&self, needs: &Needs) -> i64 {
        self.taints
            .iter()
            .map(|it| i64::from(it.effect == SOFT_TAINT && !needs.selection.tolerates(it)))
            .sum()
    }

    pub fn failed_filters<'a>(
        &'a self,
        needs: &'a Needs,
    ) -> impl Iterator<Item = FailedFilter<'a>> {
        let lacks = |(name, size): &(&String, &u128)| match self.free.get(*name) {
            Some(free) => free < *size,
            // Every real node lists the others, so one that is described without them is taken to have enough.
            None => name.contains('/') || name.starts_with("hugepages-"),
        };
        let lacking =
            needs.amounts.iter().filter(lacks).map(|(name, _)| FailedFilter::Insufficient(name));
        let taken =
            needs.ports.iter().filter(|own| self.ports.iter().any(|it| it.collides_with(own)));
        self.mismatches(needs).chain(taken.map(|it| FailedFilter::Port(it.number))).chain(lacking)
    }

    pub fn take(&mut self, needs: &Needs) {
        self.scored = self.scored.saturating_add(needs.scored());
        self.ports.extend(needs.ports.iter().cloned());
        self.change_free(needs, u128::saturating_sub);
    }

    pub fn give_back(&mut self, needs: &Needs) {
        self.scored = self.scored.saturating_sub(needs.scored());
        self.ports.retain(|it| !needs.ports.contains(it));
        self.change_free(needs, u128::saturating_add);
    }

    fn change_free(&mut self, needs: &Needs, operation: fn(u128, u128) -> u128) {
        for (name, size) in &needs.amounts {
            if let Some(free) = self.free.get_mut(name) {
                *free = operation(*free, *size);
            }
        }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }
}
