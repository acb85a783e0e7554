//! Reads the GPU request of a pod's spec.

use aliquot_core::dialect::{self, Refusal};
use aliquot_core::quantity::Quantity;
use aliquot_core::request::{ContainerAsk, Request, Role};
use k8s_openapi::api::core::v1::{Container, PodSpec};

/// A container, and where the spec has it.
#[derive(Clone, Copy, Debug)]
pub struct Member<'a> {
    pub container: &'a Container,
    pub role: Role,
    position: usize,
}

impl Member<'_> {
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

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    #[error("container {container:?}: {refusal}")]
    Limits { container: String, refusal: Refusal },
    #[error(
        "container {container:?}: {resource}: Kubernetes needs it in limits, and any request equal to that; write it in limits only"
    )]
    Requests { container: String, resource: String },
}

#[derive(Debug, Default)]
pub struct PodReading<'a> {
    pub request: Request,
    /// The count resources to add, with the value 1.
    pub missing_counts: Vec<(Member<'a>, &'static str)>,
    pub warnings: Vec<String>,
}

impl PodReading<'_> {
    /// Without the containers that lack a count: the kubelet calls no plugin for those.
    pub fn as_the_kubelet_sees_it(mut self) -> Request {
        let lacks_count =
            |name: &str| self.missing_counts.iter().any(|(it, _)| it.container.name == name);
        self.request.asks.retain(|each| !lacks_count(&each.container));
        self.request
    }
}

pub fn read(spec: &PodSpec) -> Result<PodReading<'_>, Refused> {
    let mut pod = PodReading::default();
    for member in members(spec) {
        let Some(resources) = &member.container.resources else { continue };
        let name = &member.container.name;
        let limits =
            resources.limits.iter().flatten().map(|(name, it)| (name.as_str(), it.0.as_str()));
        let reading = dialect::read(limits)
            .map_err(|refusal| Refused::Limits { container: name.clone(), refusal })?;
        for (resource, request) in resources.requests.iter().flatten() {
            let limit = resources.limits.as_ref().and_then(|limits| limits.get(resource));
            if dialect::is_ours(resource)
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
        pod.request.asks.extend(ask);
        pod.missing_counts.extend(reading.missing_count.map(|resource| (member, resource)));
        pod.warnings
            .extend(reading.warnings.iter().map(|text| format!("container {name:?}: {text}")));
    }
    Ok(pod)
}
