//! What any pod's spec says: its containers in start order, their resources, and its affinities.

use std::path::Path;

use aliquot_model::request::ask::stages;
use aliquot_model::request::constraints::GROUP_POLICY;
use aliquot_model::request::quota::Scopes;
use aliquot_model::{Host, QuotaScope, Role};
use aliquot_usage::LIMITS_DIRECTORY;
use k8s_openapi::api::core::v1::{
    Container, PodAffinityTerm, PodSpec, ResourceRequirements, TopologySpreadConstraint, Volume,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::labels::Labels;
use crate::node_selection::HOSTNAME;
use crate::object::thousandths;

/// A container, and where the spec has it.
#[derive(Clone, Copy, Debug)]
pub struct Member<'a> {
    pub container: &'a Container,
    pub role: Role,
    pub position: usize,
}

impl<'a> Member<'a> {
    /// Those that its limits ask more than 0 of. A device plugin may serve any of them.
    pub fn extended_resources(self) -> impl Iterator<Item = &'a str> {
        let limits = self.container.resources.iter().flat_map(|it| it.limits.iter().flatten());
        let asked = limits.filter(|(name, amount)| name.contains('/') && amount.0 != "0");
        asked.map(|(name, _)| name.as_str())
    }

    /// For a container that gets GPUs: whether its volumes leave room for the limits' mounts.
    pub fn check_mounts(&self, spec: &PodSpec) -> Result<(), BlockedMount> {
        let is_read_only = |it: &Volume| {
            it.config_map.is_some()
                || it.secret.is_some()
                || it.downward_api.is_some()
                || it.projected.is_some()
                || it.image.is_some()
                || it.persistent_volume_claim.as_ref().is_some_and(|it| it.read_only == Some(true))
        };
        let blocking = self.container.volume_mounts.iter().flatten().find(|mount| {
            let path = Path::new("/").join(&mount.mount_path);
            let mut volumes = spec.volumes.iter().flatten().filter(|it| it.name == mount.name);
            let is_sealed = mount.read_only == Some(true) || volumes.any(is_read_only);
            path.starts_with(LIMITS_DIRECTORY)
                || is_sealed && Path::new(LIMITS_DIRECTORY).starts_with(path)
        });
        blocking.map_or(Ok(()), |it| {
            Err(BlockedMount {
                container: self.container.name.clone(),
                path: it.mount_path.clone(),
            })
        })
    }

    pub fn is_privileged(&self) -> bool {
        self.container.security_context.as_ref().and_then(|it| it.privileged) == Some(true)
    }

    /// Its JSON pointer in a Pod.
    pub fn pointer(&self) -> String {
        let list = if self.role == Role::App { "containers" } else { "initContainers" };
        format!("/spec/{list}/{}", self.position)
    }
}

/// In the order in which they start.
pub fn members(spec: &PodSpec) -> impl Iterator<Item = Member<'_>> + Clone {
    let inits = spec.init_containers.iter().flatten().enumerate().map(|(position, container)| {
        let is_sidecar = container.restart_policy.as_deref() == Some("Always");
        Member { container, role: if is_sidecar { Role::Sidecar } else { Role::Init }, position }
    });
    let apps = spec.containers.iter().enumerate();
    inits.chain(apps.map(|(position, container)| Member { container, role: Role::App, position }))
}

/// The thousandths of `resource` that Kubernetes counts for the pod: its busiest stage's, or the
/// pod's own figure, and its overhead.
pub fn requested(spec: &PodSpec, resource: &str) -> u128 {
    let of = |resources: &ResourceRequirements| {
        let mut lists = [&resources.requests, &resources.limits].into_iter().flatten();
        lists.find_map(|list| list.get(resource)).map(thousandths)
    };
    let mut by_stage = Vec::<u128>::new();
    for (member, span) in members(spec).zip(stages(members(spec).map(|it| it.role))) {
        let amount = member.container.resources.as_ref().and_then(of).unwrap_or(0);
        by_stage.resize(by_stage.len().max(span.end), 0);
        by_stage[span].iter_mut().for_each(|sum| *sum = sum.saturating_add(amount));
    }
    let own = spec.resources.as_ref().and_then(|it| it.requests.as_ref()?.get(resource));
    let limit = spec.resources.as_ref().and_then(|it| it.limits.as_ref()?.get(resource));
    let of_containers = by_stage.into_iter().max().filter(|it| *it > 0);
    let peak = own.map(thousandths).or(of_containers).or(limit.map(thousandths)).unwrap_or(0);
    peak.saturating_add(
        spec.overhead.as_ref().and_then(|it| it.get(resource)).map_or(0, thousandths),
    )
}

pub fn host(spec: &PodSpec) -> Host {
    crate::object::host(|resource| requested(spec, resource))
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "container {container:?}: its volume at {path} leaves no place for {LIMITS_DIRECTORY}, which holds its GPU limits; mount the volume elsewhere, or its files one by one with subPath"
)]
pub struct BlockedMount {
    container: String,
    path: String,
}

/// One term of a pod's affinity or anti-affinity to other pods.
pub struct PodTerm<'a> {
    pub term: &'a PodAffinityTerm,
    pub repels: bool,
    /// `None` if it is required.
    pub weight: Option<i32>,
}

pub fn pod_terms(spec: &PodSpec) -> impl Iterator<Item = PodTerm<'_>> {
    let affinity = spec.affinity.as_ref();
    let towards = affinity.and_then(|it| it.pod_affinity.as_ref()).map(|it| {
        let required = &it.required_during_scheduling_ignored_during_execution;
        (false, required, &it.preferred_during_scheduling_ignored_during_execution)
    });
    let away = affinity.and_then(|it| it.pod_anti_affinity.as_ref()).map(|it| {
        let required = &it.required_during_scheduling_ignored_during_execution;
        (true, required, &it.preferred_during_scheduling_ignored_during_execution)
    });
    towards.into_iter().chain(away).flat_map(|(repels, required, preferred)| {
        let required = required.iter().flatten().map(|term| (term, None));
        let preferred =
            preferred.iter().flatten().map(|it| (&it.pod_affinity_term, Some(it.weight)));
        required.chain(preferred).map(move |(term, weight)| PodTerm { term, repels, weight })
    })
}

/// One that a pod takes of its node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    /// `None` for all of the node's.
    address: Option<String>,
    protocol: String,
    pub number: i32,
}

impl HostPort {
    pub fn collides_with(&self, other: &Self) -> bool {
        (&self.protocol, self.number) == (&other.protocol, other.number)
            && self
                .address
                .as_ref()
                .zip(other.address.as_ref())
                .is_none_or(|(one, other)| one == other)
    }
}

pub fn host_ports(spec: &PodSpec) -> impl Iterator<Item = HostPort> {
    let lasting = members(spec).filter(|it| it.role != Role::Init);
    lasting.flat_map(|it| it.container.ports.iter().flatten()).filter_map(|port| {
        let implied = (spec.host_network == Some(true)).then_some(port.container_port);
        Some(HostPort {
            address: port.host_ip.clone().filter(|it| !it.is_empty() && it != "0.0.0.0"),
            protocol: port.protocol.clone().unwrap_or_else(|| "TCP".to_owned()),
            number: port.host_port.filter(|it| *it > 0).or(implied)?,
        })
    })
}

/// Whether a node can have only one pod like it, by its host ports or its anti-affinity.
pub fn is_solitary(pod: &ObjectMeta, spec: &PodSpec) -> bool {
    let repels_itself = |PodTerm { term, repels, weight }: PodTerm| {
        let selector = term.label_selector.clone().and_then(|it| it.try_into().ok());
        repels
            && weight.is_none()
            && term.topology_key == HOSTNAME
            && selector.is_some_and(|it| Labels::of(pod.labels.as_ref()).meet(&it))
    };
    host_ports(spec).next().is_some() || pod_terms(spec).any(repels_itself)
}

/// Whether the other pods on a node or in its zone can keep this one away.
pub fn depends_on_neighbours(spec: &PodSpec) -> bool {
    pod_terms(spec).any(|it| it.weight.is_none())
        || spec.topology_spread_constraints.iter().flatten().any(|it| !is_soft(it))
        || host_ports(spec).next().is_some()
}

/// Whether the pod itself says which nodes it would rather have.
pub fn has_preferences(spec: &PodSpec) -> bool {
    let of_nodes = spec.affinity.as_ref().and_then(|it| it.node_affinity.as_ref());
    let of_nodes =
        of_nodes.and_then(|it| it.preferred_during_scheduling_ignored_during_execution.as_ref());
    let mut spreads = spec.topology_spread_constraints.iter().flatten();
    of_nodes.is_some_and(|terms| !terms.is_empty())
        || pod_terms(spec).any(|it| it.weight.is_some())
        || spreads.any(is_soft)
}

pub fn is_soft(spread: &TopologySpreadConstraint) -> bool {
    spread.when_unsatisfiable == "ScheduleAnyway"
}

/// Volcano's controllers put it on the pods of a PodGroup.
pub const GROUP_NAME: &str = "scheduling.k8s.io/group-name";

pub fn scope(pod: &ObjectMeta, spec: &PodSpec) -> QuotaScope {
    let annotation = |key| pod.annotations.as_ref()?.get(key);
    // Volcano makes one group of the pods of one controller.
    let owner = crate::object::controller(pod);
    let group = annotation(GROUP_NAME).or(annotation(GROUP_POLICY).and(owner).map(|it| &it.uid));
    QuotaScope {
        namespace: crate::object::namespace(pod),
        scopes: scopes(spec),
        group: group.cloned(),
    }
}

pub fn scopes(spec: &PodSpec) -> Scopes {
    let names_cpu_or_memory = |resources: &ResourceRequirements| {
        let mut names = resources.requests.iter().chain(&resources.limits).flatten();
        names.any(|(name, amount)| ["cpu", "memory"].contains(&name.as_str()) && amount.0 != "0")
    };
    let resources = members(spec).filter_map(|it| it.container.resources.as_ref());
    let is_best_effort = !resources.chain(&spec.resources).any(names_cpu_or_memory);
    let crosses = pod_terms(spec).any(|it| {
        it.term.namespace_selector.is_some() || it.term.namespaces.iter().any(|it| !it.is_empty())
    });
    let plain = [
        Some(if spec.active_deadline_seconds.is_some() { "Terminating" } else { "NotTerminating" }),
        Some(if is_best_effort { "BestEffort" } else { "NotBestEffort" }),
        crosses.then_some("CrossNamespacePodAffinity"),
    ];
    let class = spec.priority_class_name.clone().filter(|name| !name.is_empty());
    let plain = plain.into_iter().flatten().map(|scope| (scope.to_owned(), String::new()));
    plain.chain(class.map(|name| ("PriorityClass".to_owned(), name))).collect()
}
