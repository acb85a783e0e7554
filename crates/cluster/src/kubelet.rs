//! Whether a kubelet would fail a pod for lack of slots. Its controller would then make another
//! at once, and so on without end.

use k8s_openapi::api::core::v1::{Node, Pod, PodSpec};

use crate::dialect::set::Dialects;
use crate::object::thousandths;
use crate::{pod, pod_spec};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the kubelet of {node} would fail the pod, as it has {free} of {resource} free and the pod needs {need}; for the pod to wait instead, select the node by its kubernetes.io/hostname label and not by nodeName"
)]
pub struct OutOfSlots {
    node: String,
    resource: String,
    free: u128,
    need: u128,
}

/// `pods` are those of `node`.
pub fn admits(
    dialects: &Dialects,
    spec: &PodSpec,
    node: &Node,
    pods: &[Pod],
) -> Result<(), OutOfSlots> {
    let others = || pods.iter().filter(|it| !pod::has_ended(it)).filter_map(|it| it.spec.as_ref());
    let named = pod_spec::members(spec).flat_map(|member| member.extended_resources());
    for resource in named.filter(|resource| dialects.is_count(resource)) {
        let offered = node.status.as_ref().and_then(|it| it.allocatable.as_ref()?.get(resource));
        let taken =
            others().map(|it| pod_spec::requested(it, resource)).fold(0, u128::saturating_add);
        let free = offered.map_or(0, thousandths).saturating_sub(taken) / 1000;
        let need = pod_spec::requested(spec, resource) / 1000;
        if free < need {
            let node = node.metadata.name.clone().unwrap_or_default();
            return Err(OutOfSlots { node, resource: resource.to_owned(), free, need });
        }
    }
    Ok(())
}
