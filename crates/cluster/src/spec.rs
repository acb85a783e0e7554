//! Reads the GPU request of a pod.

use std::path::Path;

use aliquot_core::dialect::{Circumstances, Dialects, Refusal};
use aliquot_core::quantity::Quantity;
use aliquot_core::request::{ContainerAsk, Request, Role, stages};
use aliquot_core::units::Host;
use aliquot_core::wishes::{BadWish, Wishes};
use aliquot_usage::LIMITS_DIRECTORY;
use k8s_openapi::api::core::v1::{
    Container, EnvVar, PodAffinityTerm, PodSpec, ResourceRequirements, TopologySpreadConstraint,
    Volume,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::{mistakes, quota, thousandths};

pub(crate) const UTILIZATION_POLICY: &str = "GPU_CORE_UTILIZATION_POLICY";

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
    let peak = own.map(thousandths).or(by_stage.into_iter().max()).unwrap_or(0);
    peak.saturating_add(
        spec.overhead.as_ref().and_then(|it| it.get(resource)).map_or(0, thousandths),
    )
}

pub fn host(spec: &PodSpec) -> Host {
    crate::host(|resource| requested(spec, resource))
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "container {container:?}: its volume at {path} leaves no place for {LIMITS_DIRECTORY}, which holds its GPU limits; mount the volume elsewhere, or its files one by one with subPath"
)]
pub struct BlockedMount {
    container: String,
    path: String,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    #[error(transparent)]
    Mount(#[from] BlockedMount),
    #[error("container {container:?}: {refusal}")]
    Limits { container: String, refusal: Refusal },
    #[error(
        "container {container:?}: {resource}: Kubernetes needs it in limits, and any request equal to that; write it in limits only"
    )]
    Requests { container: String, resource: String },
    #[error(transparent)]
    Annotation(#[from] BadWish),
}

#[derive(Debug, Default)]
pub struct PodReading<'a> {
    pub request: Request,
    /// The count resources to add, with the value 1.
    pub missing_counts: Vec<(Member<'a>, String)>,
    /// By container name.
    pub priorities: Vec<(&'a str, u128)>,
    pub warnings: Vec<String>,
}

impl PodReading<'_> {
    /// Without the containers that lack a count: the kubelet calls no plugin for those.
    pub fn as_the_kubelet_sees_it(&self) -> Request {
        let lacks_count =
            |name: &str| self.missing_counts.iter().any(|(it, _)| it.container.name == name);
        let mut request = self.request.clone();
        request.asks.retain(|each| !lacks_count(&each.container));
        request
    }
}

pub fn read<'a>(
    dialects: &Dialects,
    metadata: &ObjectMeta,
    spec: &'a PodSpec,
) -> Result<PodReading<'a>, Refused> {
    let (annotations, mut warnings) = (metadata.annotations.iter().flatten(), Vec::new());
    let wishes = Wishes::read(annotations.map(|(key, text)| (&**key, &**text)), &mut warnings);
    let mut pod = read_limits(dialects, metadata, spec, wishes.clone().unwrap_or_default())?;
    // The annotations of a pod with no GPU are none of our business.
    if !pod.request.is_empty() {
        wishes?;
        pod.warnings.extend(warnings);
    }
    let has_gpus = |it: &Member| pod.request.vendor_of(&it.container.name).is_some();
    members(spec).filter(has_gpus).try_for_each(|it| it.check_mounts(spec))?;
    Ok(pod)
}

/// The same, for whoever shows the warnings to the pod's author.
pub fn review<'a>(
    dialects: &Dialects,
    metadata: &ObjectMeta,
    spec: &'a PodSpec,
) -> Result<PodReading<'a>, Refused> {
    let mut pod = read(dialects, metadata, spec)?;
    pod.warnings.extend(mistakes::of_pod(dialects, metadata, spec));
    Ok(pod)
}

/// With `wishes` in place of the pod's own, which its owner can change at any time.
pub(crate) fn read_limits<'a>(
    dialects: &Dialects,
    metadata: &ObjectMeta,
    spec: &'a PodSpec,
    wishes: Wishes,
) -> Result<PodReading<'a>, Refused> {
    let mut pod = PodReading::default();
    pod.request.host = host(spec);
    for member in members(spec) {
        let Container { name, resources: Some(resources), env, .. } = member.container else {
            continue;
        };
        let policy = env.iter().flatten().rfind(|it| it.name == UTILIZATION_POLICY);
        let circumstances = Circumstances {
            is_privileged: member.is_privileged(),
            utilization_policy: policy.and_then(|it| it.value.as_deref()),
            ceiling: wishes.ceiling,
        };
        let limits =
            resources.limits.iter().flatten().map(|(name, it)| (name.as_str(), it.0.as_str()));
        let reading = (dialects.read(limits, circumstances))
            .map_err(|refusal| Refused::Limits { container: name.clone(), refusal })?;
        for (resource, request) in resources.requests.iter().flatten() {
            let limit = resources.limits.as_ref().and_then(|limits| limits.get(resource));
            if dialects.has(resource)
                && limit.map(|it| it.0.parse()) != Some(request.0.parse::<Quantity>())
            {
                return Err(Refused::Requests {
                    container: name.clone(),
                    resource: resource.clone(),
                });
            }
        }
        let ask =
            reading.ask.map(|ask| ContainerAsk { container: name.clone(), role: member.role, ask });
        if reading.ask.is_some_and(|it| !it.is_whole())
            && let Some(EnvVar { name: variable, .. }) =
                env.iter().flatten().find(|it| lifts_cap(it))
        {
            pod.warnings.push(format!(
                "container {name:?}: {variable} is ignored, as only an administrator can lift a cap"
            ));
        }
        pod.request.asks.extend(ask);
        pod.missing_counts.extend(reading.missing_count.map(|resource| (member, resource)));
        pod.priorities.extend(reading.priority.map(|priority| (name.as_str(), priority)));
        pod.warnings
            .extend(reading.warnings.iter().map(|text| format!("container {name:?}: {text}")));
    }
    if !pod.request.is_empty() {
        (pod.request.wishes, pod.request.tenant) = (wishes, quota::tenant(metadata, spec));
        pod.warnings.extend(members(spec).filter(Member::is_privileged).map(|it| {
            let name = &it.container.name;
            format!("container {name:?}: it is privileged, and so can open the cards of other pods")
        }));
    }
    Ok(pod)
}

/// Whether HAMi would take it as an opt-out.
fn lifts_cap(EnvVar { name, value, .. }: &EnvVar) -> bool {
    let disables = value.as_deref().is_some_and(|it| it.eq_ignore_ascii_case("disable"));
    name == "CUDA_DISABLE_CONTROL" || name == UTILIZATION_POLICY && disables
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

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_volume_that_would_stop_the_limits_from_being_mounted_is_refused() {
        let cases = [
            ("/etc", "configMap", false, true),
            ("/etc/", "emptyDir", true, true),
            ("/etc/aliquot/limits", "emptyDir", false, true),
            ("/etc", "emptyDir", false, false),
            ("/etc/app", "secret", true, false),
            ("/etc/aliquot-app", "secret", true, false),
        ];
        for (path, kind, read_only, is_refused) in cases {
            let mounts = json!([{"name": "it", "mountPath": path, "readOnly": read_only}]);
            let verdict = |limits| {
                let main = json!({"name": "main", "volumeMounts": mounts, "resources": {"limits": limits}});
                let spec = json!({"containers": [main], "volumes": [{"name": "it", kind: {}}]});
                read(&Dialects::default(), &ObjectMeta::default(), &from_value(spec).unwrap())
                    .is_err()
            };
            assert_eq!(
                [json!({"amd.com/gpu": 1}), json!({})].map(verdict),
                [is_refused, false],
                "{path}"
            );
        }
    }
}
