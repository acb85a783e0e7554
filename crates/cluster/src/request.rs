//! Reads the GPU request of a pod.

use aliquot_model::request::constraints::BadAnnotation;
use aliquot_model::{Constraints, ContainerAsk, Quantity, Request};
use k8s_openapi::api::core::v1::{Container, EnvVar, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::dialect::set::Dialects;
use crate::dialect::{Circumstances, Refusal};
use crate::names::UTILIZATION_POLICY;
use crate::pod_spec::{self, BlockedMount, Member, host, members};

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
    Annotation(#[from] BadAnnotation),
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
    let constraints =
        Constraints::read(annotations.map(|(key, text)| (&**key, &**text)), &mut warnings);
    let mut pod = read_limits(dialects, metadata, spec, constraints.clone().unwrap_or_default())?;
    crate::gang::read(metadata)?;
    // The other annotations of a pod with no GPU are none of our business.
    if !pod.request.is_empty() {
        constraints?;
        pod.warnings
            .extend(warnings.into_iter().chain(crate::elastic::check(metadata, &pod.request)?));
    }
    let has_gpus = |it: &Member| pod.request.vendor_of(&it.container.name).is_some();
    members(spec).filter(has_gpus).try_for_each(|it| it.check_mounts(spec))?;
    Ok(pod)
}

/// With `constraints` in place of the pod's own, which its owner can change at any time.
pub(crate) fn read_limits<'a>(
    dialects: &Dialects,
    metadata: &ObjectMeta,
    spec: &'a PodSpec,
    constraints: Constraints,
) -> Result<PodReading<'a>, Refused> {
    let mut pod = PodReading::default();
    pod.request.host = host(spec);
    if crate::gang::is_member(metadata) {
        pod.request.scope = pod_spec::scope(metadata, spec);
    }
    for member in members(spec) {
        let Container { name, resources: Some(resources), env, .. } = member.container else {
            continue;
        };
        let policy = env.iter().flatten().rfind(|it| it.name == UTILIZATION_POLICY);
        let circumstances = Circumstances {
            is_privileged: member.is_privileged(),
            utilization_policy: policy.and_then(|it| it.value.as_deref()),
            ceiling: constraints.ceiling,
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
        (pod.request.constraints, pod.request.scope) =
            (constraints, pod_spec::scope(metadata, spec));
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
