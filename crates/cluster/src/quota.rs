//! What a ResourceQuota caps, and whom a pod is charged to.

use aliquot_core::dialect::Dialects;
use aliquot_core::quantity::Quantity;
use aliquot_core::quota::{Cap, Quota, Scopes, Tenant};
use aliquot_core::requirement::Requirement;
use aliquot_core::wishes::GROUP_POLICY;
use k8s_openapi::api::core::v1::{PodSpec, ResourceQuotaSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::spec;

/// Volcano's controllers put it on the pods of a PodGroup.
pub const GROUP_NAME: &str = "scheduling.k8s.io/group-name";

/// No cluster has this many MiB, and `1G` is the least that anyone writes as bytes.
const MEANT_AS_BYTES: u128 = 1_000_000_000;

/// The caps that are ours to enforce. Adds to `warnings` what looks mistaken.
pub fn read(dialects: &Dialects, spec: &ResourceQuotaSpec, warnings: &mut Vec<String>) -> Quota {
    let mut caps = Vec::new();
    for (key, written) in spec.hard.iter().flatten() {
        let meter = key.strip_prefix("limits.").and_then(|resource| dialects.meter(resource));
        let Some((meter, unit)) = meter else { continue };
        // The API server takes no malformed quantity, and none may mean "no cap".
        let quantity: Quantity = written.0.parse().unwrap_or_default();
        let units = quantity.thousandths();
        if units / 1000 >= MEANT_AS_BYTES {
            let meant = quantity.bytes_in_units(unit);
            warnings.push(format!(
                "{key}: {} looks like bytes, and caps nothing; write {meant}",
                written.0
            ));
        }
        caps.push(Cap { key: key.clone(), meter, limit: units.saturating_mul(unit.into()) / 1000 });
    }
    let named = spec.scopes.iter().flatten().map(|scope| Requirement::new(scope, "Exists", None));
    let selected = spec.scope_selector.iter().flat_map(|it| it.match_expressions.iter().flatten());
    let selected =
        selected.map(|it| Requirement::new(&it.scope_name, &it.operator, it.values.as_deref()));
    Quota { caps, rules: named.chain(selected).collect() }
}

pub fn tenant(pod: &ObjectMeta, spec: &PodSpec) -> Tenant {
    let annotation = |key| pod.annotations.as_ref()?.get(key);
    // Volcano makes one group of the pods of one controller.
    let owner = pod.owner_references.iter().flatten().find(|it| it.controller == Some(true));
    let group = annotation(GROUP_NAME).or(annotation(GROUP_POLICY).and(owner).map(|it| &it.uid));
    Tenant { namespace: crate::namespace(pod), scopes: scopes(spec), group: group.cloned() }
}

fn scopes(spec: &PodSpec) -> Scopes {
    let names_cpu_or_memory = |resources: &ResourceRequirements| {
        let mut names = resources.requests.iter().chain(&resources.limits).flatten();
        names.any(|(name, amount)| ["cpu", "memory"].contains(&name.as_str()) && amount.0 != "0")
    };
    let resources = spec::members(spec).filter_map(|it| it.container.resources.as_ref());
    let is_best_effort = !resources.chain(&spec.resources).any(names_cpu_or_memory);
    let crosses = spec::pod_terms(spec).any(|it| {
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
