//! Whether a kubelet would fail a pod for lack of slots. Its controller would then make another
//! at once, and so on without end.

use aliquot_core::dialect::Dialects;
use aliquot_core::quantity::Quantity;
use aliquot_core::request::stages;
use k8s_openapi::api::core::v1::{Node, Pod, PodSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as Written;

use crate::{pod, spec};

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
    let named = spec::members(spec).flat_map(|member| member.extended_resources());
    for resource in named.filter(|resource| dialects.is_count(resource)) {
        let offered = node.status.as_ref().and_then(|it| it.allocatable.as_ref()?.get(resource));
        let taken = others().map(|other| peak(other, resource)).fold(0, u128::saturating_add);
        let (free, need) = (units(offered).saturating_sub(taken), peak(spec, resource));
        if free < need {
            let node = node.metadata.name.clone().unwrap_or_default();
            return Err(OutOfSlots { node, resource: resource.to_owned(), free, need });
        }
    }
    Ok(())
}

fn units(written: Option<&Written>) -> u128 {
    written.and_then(|it| it.0.parse::<Quantity>().ok()?.whole()).unwrap_or(0)
}

fn peak(spec: &PodSpec, resource: &str) -> u128 {
    let spans = || spec::members(spec).zip(stages(spec::members(spec).map(|it| it.role)));
    let in_stage = |stage| {
        let running = spans().filter(|(_, span)| span.contains(&stage));
        let limits = running.filter_map(|(it, _)| it.container.resources.as_ref()?.limits.as_ref());
        limits.map(|limits| units(limits.get(resource))).fold(0, u128::saturating_add)
    };
    spans().map(|(_, span)| in_stage(span.end - 1).max(in_stage(span.start))).max().unwrap_or(0)
}
