//! What a ResourceQuota caps and guarantees.

use aliquot_model::request::selector::Requirement;
use aliquot_model::{Cap, Dimension, Quantity, Quota};
use aliquot_placement::Allowance;
use k8s_openapi::api::core::v1::ResourceQuotaSpec;

use crate::dialect::set::Dialects;
use crate::mistakes;

/// No cluster has this many MiB. Below it, only a suffix such as `Mi` shows that bytes are meant.
const MEANT_AS_BYTES: u128 = 1_000_000_000;

/// In MiB. No program starts in less, so it was meant as GiB.
const LEAST_USEFUL: u128 = 100;

const GUARANTEED: &str = "guaranteed.";

/// Kubernetes makes a pod's request and limit of a GPU equal, so a cap's three spellings mean the same.
fn resource_of(key: &str) -> &str {
    ["limits.", "requests.", GUARANTEED]
        .iter()
        .find_map(|prefix| key.strip_prefix(prefix))
        .unwrap_or(key)
}

/// For a key that does nothing, the one that its author was after.
pub fn meant_key(dialects: &Dialects, key: &str) -> Option<String> {
    let slips = ["limit.", "request.", "limits/", "requests/", "count/", "limits.", "requests."];
    let is_guarantee = |word: &str| strsim::osa_distance(&word.to_lowercase(), "guaranteed") <= 3;
    let guaranteed =
        key.split_once(['.', '/']).filter(|(word, _)| is_guarantee(word)).map(|it| it.1);
    let rest = guaranteed.unwrap_or(key);
    let written = slips.iter().find_map(|prefix| rest.strip_prefix(prefix)).unwrap_or(rest);
    let known = dialects.has(written).then(|| written.to_owned());
    let resource = known.or_else(|| mistakes::meant_resource(dialects, written))?;
    // Percentages of unlike cards add up to nothing.
    let metered =
        dialects.meter(&resource).map(|_| &*resource).or(dialects.memory_beside(&resource))?;
    Some(format!("{}{metered}", if guaranteed.is_some() { GUARANTEED } else { "limits." }))
}

/// Whether a memory key's value counts bytes, and not the resource's own unit.
fn is_bytes(written: &str) -> bool {
    let quantity: Quantity = written.parse().unwrap_or_default();
    quantity.thousandths() / 1000 >= MEANT_AS_BYTES || written.ends_with("Mi")
}

/// The entry of `status.used` for a key whose value is `written`, in the same unit. Kubernetes
/// keeps the entries of `requests.` keys itself.
pub fn used(
    dialects: &Dialects,
    Allowance { cap, spent, .. }: &Allowance,
    written: &str,
) -> Option<String> {
    let (_, unit) =
        dialects.meter(resource_of(&cap.key)).filter(|_| !cap.key.starts_with("requests."))?;
    Some(match cap.meter.dimension {
        Dimension::Memory if is_bytes(written) => format!("{spent}Mi"),
        _ => spent.div_ceil(unit.into()).to_string(),
    })
}

/// The caps and guarantees that are ours to enforce. Adds to `warnings` what looks mistaken.
pub fn read(dialects: &Dialects, spec: &ResourceQuotaSpec, warnings: &mut Vec<String>) -> Quota {
    let mut caps = Vec::new();
    for (key, written) in spec.hard.iter().flatten() {
        // The cap is on what was meant, as one on the profile that was written would hold nothing.
        let profile = mistakes::meant_profile(resource_of(key));
        warnings.extend(profile.iter().map(|it| {
            let prefix = if key.starts_with(GUARANTEED) { GUARANTEED } else { "limits." };
            format!("{key}: it is read as {it}; write {prefix}{it}")
        }));
        let Some((meter, unit)) = dialects.meter(profile.as_deref().unwrap_or(resource_of(key)))
        else {
            let advice = meant_key(dialects, key);
            warnings.extend(advice.map(|proper| {
                let verb = if proper.starts_with(GUARANTEED) { "guarantees" } else { "caps" };
                format!("{key}: it {verb} no GPU; write {proper}")
            }));
            continue;
        };
        // The API server takes no malformed quantity, and none may mean "no cap".
        let quantity: Quantity = written.0.parse().unwrap_or_default();
        let mut limit = quantity.thousandths().saturating_mul(unit.into()) / 1000;
        match meter.dimension {
            Dimension::Memory if is_bytes(&written.0) => {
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
    let (guarantees, caps): (Vec<_>, Vec<_>) =
        caps.into_iter().partition(|it| it.key.starts_with(GUARANTEED));
    for Cap { key, meter, limit } in &guarantees {
        let lower = caps.iter().find(|cap| cap.meter == *meter && cap.limit < *limit);
        warnings
            .extend(lower.map(|cap| {
                format!("{key}: it is above {}, which still caps; raise that", cap.key)
            }));
    }
    Quota { caps, guarantees, rules: named.chain(selected).collect() }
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
    fn a_misspelt_guarantee_is_told_the_right_key() {
        for prefix in ["guarantee.", "Guaranteed/", "guaranteed.limits."] {
            let (_, warning) = read_key(&format!("{prefix}nvidia.com/gpumem"));
            assert!(
                warning.ends_with("guarantees no GPU; write guaranteed.nvidia.com/gpumem"),
                "{prefix}: {warning}"
            );
        }
    }

    #[test]
    fn a_key_caps_the_same_in_every_spelling() {
        let (_, profile) = aliquot_model::Profile::of_resource("nvidia.com/mig-1g.5gb").unwrap();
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
