//! What keeps a pod with claims from ever starting, though Kubernetes accepts it.

use aliquot_model::{Compute, Mib};
use k8s_openapi::api::resource::v1::ResourceClaimSpec;

use super::claimant::Claimant;
use super::wanted::{MIG_CLASS, Wanted, wanted};

/// `claims` are by the names of the pod's entries in `resourceClaims`.
pub fn mistakes(pod: &Claimant, claims: &[(&str, &ResourceClaimSpec)]) -> Vec<String> {
    let ours = claims.iter().map(|(entry, spec)| (*entry, wanted(spec)));
    let (ours, mut all) = (Vec::from_iter(ours.filter(|it| !it.1.is_empty())), Vec::new());
    if pod.has_limits && !ours.is_empty() {
        all.push("the pod has GPUs both by a claim and by limits; use only one of the two".into());
    }
    for (entry, requests) in &ours {
        if requests.iter().any(|it| it.memory.is_some_and(|it| it <= Mib(1))) {
            all.push(format!(
                "the claim {entry:?} asks for at most 1 MiB, as its memory counts bytes; write a unit, as in 8Gi"
            ));
        }
        if requests.iter().any(|it| it.compute > Some(Compute::WHOLE)) {
            all.push(format!(
                "the claim {entry:?} asks for more than all of a card's compute; write at most 100, and a count for several cards"
            ));
        }
        if !pod.containers.iter().flat_map(|it| &it.1).any(|it| it == entry) {
            all.push(format!(
                "no container gets the claim {entry:?}; name it in a container's resources.claims"
            ));
        }
    }
    let is_share = |it: &Wanted| it.class != MIG_CLASS && it.memory.is_some();
    for (container, entries) in &pod.containers {
        let own = Vec::from_iter(ours.iter().filter(|own| entries.iter().any(|it| it == own.0)));
        if own.len() > 1 && own.iter().flat_map(|it| &it.1).any(is_share) {
            all.push(several_claims(container));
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
    use crate::dialect::set::Dialects;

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
        let with_limits = |limits: Value, claims: &[_]| {
            let entries = json!([{"name": "a"}, {"name": "b"}]);
            let main = json!({"name": "main", "resources": {"claims": entries, "limits": limits}});
            let pod = json!({"metadata": {}, "spec": {"containers": [main], "resourceClaims": [{"name": "a", "resourceClaimName": "it"}]}});
            let pod = Claimant::read(&Dialects::default(), &from_value(pod).unwrap());
            mistakes(&pod.unwrap(), claims).concat()
        };
        let (found, gpu) =
            (|claims: &[_]| with_limits(json!({}), claims), json!({"nvidia.com/gpu": "1"}));
        assert_eq!(with_limits(gpu.clone(), &[("a", &nic)]), "");
        assert!(with_limits(gpu, &[("a", &share)]).contains("both by a claim and by limits"));
        assert_eq!(found(&[("a", &share), ("b", &nic), ("c", &nic)]), "");
        assert_eq!(found(&[("a", &whole), ("b", &whole)]), "");
        assert_eq!(found(&[("a", &share), ("b", &whole)]), several_claims("main"));
        assert!(found(&[("c", &share)]).starts_with("no container gets"));
        let [in_bytes, all, too_much] =
            [json!({"memory": "8000"}), json!({"compute": "100"}), json!({"compute": "101"})]
                .map(of);
        assert!(found(&[("a", &in_bytes)]).contains("counts bytes"));
        assert_eq!(found(&[("a", &all)]), "");
        assert!(found(&[("a", &too_much)]).contains("write at most 100"));
    }
}
