//! What keeps a pod with claims from ever starting, though Kubernetes accepts it.

use aliquot_model::Mib;
use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::api::resource::v1::ResourceClaimSpec;

use super::wanted::{MIG_CLASS, Wanted, wanted};
use crate::pod_spec;

/// `claims` are by the names of the pod's entries in `resourceClaims`.
pub fn mistakes(pod: &PodSpec, claims: &[(&str, &ResourceClaimSpec)]) -> Vec<String> {
    let ours = claims.iter().map(|(entry, spec)| (*entry, wanted(spec)));
    let (ours, mut all) = (Vec::from_iter(ours.filter(|it| !it.1.is_empty())), Vec::new());
    let names = |member: &pod_spec::Member, entry: &str| {
        let resources = member.container.resources.iter();
        resources.flat_map(|it| it.claims.iter().flatten()).any(|it| it.name == entry)
    };
    for (entry, requests) in &ours {
        if requests.iter().any(|it| it.memory.is_some_and(|it| it <= Mib(1))) {
            all.push(format!(
                "the claim {entry:?} asks for at most 1 MiB, as its memory counts bytes; write a unit, as in 8Gi"
            ));
        }
        if !pod_spec::members(pod).any(|it| names(&it, entry)) {
            all.push(format!(
                "no container gets the claim {entry:?}; name it in a container's resources.claims"
            ));
        }
    }
    let is_share = |it: &Wanted| it.class != MIG_CLASS && it.memory.is_some();
    for member in pod_spec::members(pod) {
        let own = Vec::from_iter(ours.iter().filter(|(entry, _)| names(&member, entry)));
        if own.len() > 1 && own.iter().flat_map(|it| &it.1).any(is_share) {
            all.push(several_claims(&member.container.name));
        }
    }
    all
}

/// A container has one limits file.
pub fn several_claims(container: &str) -> String {
    format!(
        "container {container:?} has a share of a GPU and several claims; put all its requests in one claim"
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn each_is_named_and_a_sound_pod_has_none() {
        let claim = |class: &str, amounts: Value| -> ResourceClaimSpec {
            let exactly = json!({"deviceClassName": class, "capacity": {"requests": amounts}});
            from_value(json!({"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}}))
                .unwrap()
        };
        let of = |amounts| claim("nvidia.aliquot.dev", amounts);
        let (share, whole, nic) =
            (of(json!({"memory": "8Gi"})), of(json!({})), claim("nic", json!({})));
        let pod = json!({"containers": [{"name": "main", "resources": {"claims": [{"name": "a"}, {"name": "b"}]}}]});
        let found = |claims: &[_]| mistakes(&from_value(pod.clone()).unwrap(), claims).concat();
        assert_eq!(found(&[("a", &share), ("b", &nic), ("c", &nic)]), "");
        assert_eq!(found(&[("a", &whole), ("b", &whole)]), "");
        assert_eq!(found(&[("a", &share), ("b", &whole)]), several_claims("main"));
        assert!(found(&[("c", &share)]).starts_with("no container gets"));
        assert!(found(&[("a", &of(json!({"memory": "8000"})))]).contains("counts bytes"));
    }
}
