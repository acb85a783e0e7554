//! What a ResourceQuota caps, and whom a pod is charged to.

use aliquot_core::dialect::Dialects;
use aliquot_core::quantity::Quantity;
use aliquot_core::quota::{Cap, Dimension, Quota, Scopes, Tenant};
use aliquot_core::requirement::Requirement;
use aliquot_core::wishes::GROUP_POLICY;
use k8s_openapi::api::core::v1::{PodSpec, ResourceQuotaSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::{mistakes, spec};

/// Volcano's controllers put it on the pods of a PodGroup.
pub const GROUP_NAME: &str = "scheduling.k8s.io/group-name";

/// No cluster has this many MiB. Below it, only a suffix such as `Mi` shows that bytes are meant.
const MEANT_AS_BYTES: u128 = 1_000_000_000;

/// In MiB. No program starts in less, so it was meant as GiB.
const LEAST_USEFUL: u128 = 100;

/// Kubernetes makes a pod's request and limit of a GPU equal, so all three spellings mean the same.
fn resource_of(key: &str) -> &str {
    ["limits.", "requests."].iter().find_map(|prefix| key.strip_prefix(prefix)).unwrap_or(key)
}

/// For a key that caps nothing, the one that its author was after.
pub fn meant_key(dialects: &Dialects, key: &str) -> Option<String> {
    let slips = ["limit.", "request.", "limits/", "requests/", "count/", "limits.", "requests."];
    let written = slips.iter().find_map(|prefix| key.strip_prefix(prefix)).unwrap_or(key);
    let known = dialects.has(written).then(|| written.to_owned());
    let resource = known.or_else(|| mistakes::meant_resource(dialects, written))?;
    // Percentages of unlike cards add up to nothing.
    let metered =
        dialects.meter(&resource).map(|_| &*resource).or(dialects.memory_beside(&resource))?;
    Some(format!("limits.{metered}"))
}

/// The caps that are ours to enforce. Adds to `warnings` what looks mistaken.
pub fn read(dialects: &Dialects, spec: &ResourceQuotaSpec, warnings: &mut Vec<String>) -> Quota {
    let mut caps = Vec::new();
    for (key, written) in spec.hard.iter().flatten() {
        // The cap is on what was meant, as one on the profile that was written would hold nothing.
        let profile = mistakes::meant_profile(resource_of(key));
        warnings.extend(
            profile.iter().map(|it| format!("{key}: it is read as {it}; write limits.{it}")),
        );
        let Some((meter, unit)) = dialects.meter(profile.as_deref().unwrap_or(resource_of(key)))
        else {
            let advice = meant_key(dialects, key);
            warnings.extend(advice.map(|proper| format!("{key}: it caps no GPU; write {proper}")));
            continue;
        };
        // The API server takes no malformed quantity, and none may mean "no cap".
        let quantity: Quantity = written.0.parse().unwrap_or_default();
        let mut limit = quantity.thousandths().saturating_mul(unit.into()) / 1000;
        let is_bytes = quantity.thousandths() / 1000 >= MEANT_AS_BYTES || written.0.ends_with("Mi");
        match meter.dimension {
            Dimension::Memory if is_bytes => {
                let meant = quantity.bytes_in_units(unit);
                limit = meant.saturating_mul(unit.into());
                warnings.push(format!(
                    "{key}: {} is read as bytes, and so as {limit} MiB; write {meant}",
                    written.0
                ));
            }
            Dimension::Memory if (1..LEAST_USEFUL).contains(&limit) => {
                warnings
                    .push(format!("{key}: it counts MiB; for {limit} GiB write {}", limit * 1024));
            }
            _ => {}
        }
        caps.push(Cap { key: key.clone(), meter, limit });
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

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn read_key(key: &str) -> (Option<Dimension>, String) {
        let (spec, mut warnings) = (from_value(json!({"hard": {key: "200"}})).unwrap(), Vec::new());
        let quota = read(&Dialects::default(), &spec, &mut warnings);
        (quota.caps.first().map(|it| it.meter.dimension), warnings.concat())
    }

    #[test]
    fn a_key_caps_the_same_in_every_spelling() {
        let (_, profile) =
            aliquot_core::profile::Profile::of_resource("nvidia.com/mig-1g.5gb").unwrap();
        let cases = [
            ("nvidia.com/gpu", Dimension::Count),
            ("volcano.sh/vgpu-number", Dimension::Count),
            ("amd.com/gpu", Dimension::Count),
            ("nvidia.com/gpumem", Dimension::Memory),
            ("tencent.com/vcuda-core", Dimension::Compute),
            ("nvidia.com/mig-1g.5gb", Dimension::CountOf(profile)),
        ];
        for (resource, dimension) in cases {
            for prefix in ["", "limits.", "requests."] {
                assert_eq!(
                    read_key(&format!("{prefix}{resource}")),
                    (Some(dimension), String::new())
                );
            }
        }
    }

    #[test]
    fn bytes_and_a_misspelt_profile_cap_what_was_meant() {
        let cases = [
            ("limits.nvidia.com/gpumem", "4Gi", 4096, "write 4096"),
            ("limits.nvidia.com/gpumem", "512Mi", 512, "write 512"),
            ("limits.tencent.com/vcuda-memory", "1Gi", 1024, "write 4"),
            ("limits.nvidia.com/gpumem", "32", 32, "for 32 GiB write 32768"),
            ("requests.nvidia.com/mig-1g.10g", "1", 1, "write limits.nvidia.com/mig-1g.10gb"),
        ];
        for (key, value, limit, advice) in cases {
            let (spec, mut warnings) =
                (from_value(json!({"hard": {key: value}})).unwrap(), Vec::new());
            let caps = read(&Dialects::default(), &spec, &mut warnings).caps;
            assert!(
                caps[0].limit == limit && warnings.concat().ends_with(advice),
                "{caps:?} {warnings:?}"
            );
        }
        assert_eq!(read_key("nvidia.com/mig-1g-10gb").0, read_key("nvidia.com/mig-1g.10gb").0);
    }

    #[test]
    fn a_key_that_caps_nothing_is_told_the_right_one() {
        let cases = [
            ("limits.nvidia.com/gpumemory", "limits.nvidia.com/gpumem"),
            ("requests.nvidia.com/gpumem-percentage", "limits.nvidia.com/gpumem"),
            ("limit.nvidia.com/gpu", "limits.nvidia.com/gpu"),
            ("count/nvidia.com/gpu", "limits.nvidia.com/gpu"),
            ("nvidia.com/gpus", "limits.nvidia.com/gpu"),
        ];
        for (key, proper) in cases {
            assert_eq!(read_key(key), (None, format!("{key}: it caps no GPU; write {proper}")));
        }
        for key in ["limits.memory", "pods", "count/jobs.batch", "requests.example.com/gpu"] {
            assert_eq!(read_key(key), (None, String::new()));
        }
    }
}
