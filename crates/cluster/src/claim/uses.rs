//! Which claims a pod and its containers use.

use aliquot_model::Claim;
use itertools::Itertools;
use k8s_openapi::api::core::v1::{Pod, PodResourceClaim};

use crate::pod_spec;

/// One of a pod's `resourceClaims`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    /// `None` until one has been made from the template.
    pub claim: Option<String>,
    pub template: Option<String>,
}

pub fn entries(pod: &Pod) -> Vec<Entry> {
    let entry = |it: &PodResourceClaim| Entry {
        name: it.name.clone(),
        claim: claim_of(pod, &it.name).map(String::from),
        template: it.resource_claim_template_name.clone(),
    };
    let written = pod.spec.iter().flat_map(|it| it.resource_claims.iter().flatten()).map(entry);
    let made = pod.status.iter().flat_map(|it| &it.extended_resource_claim_status);
    let made = made.map(|it| it.resource_claim_name.clone());
    let all =
        written.chain(made.map(|it| Entry { name: it.clone(), claim: Some(it), template: None }));
    all.unique_by(|it| it.claim.clone().ok_or(it.name.clone())).collect()
}

fn claim_of<'a>(pod: &'a Pod, entry: &str) -> Option<&'a str> {
    let PodResourceClaim { resource_claim_name, .. } =
        pod.spec.as_ref()?.resource_claims.as_ref()?.iter().find(|it| it.name == entry)?;
    let made = || pod.status.as_ref()?.resource_claim_statuses.as_ref();
    let made = || made()?.iter().find(|it| it.name == entry)?.resource_claim_name.as_deref();
    resource_claim_name.as_deref().or_else(made)
}

/// A container's use of a claim of its pod's namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Use<'a> {
    pub container: &'a str,
    pub claim: &'a str,
    /// `None` for all of them.
    pub request: Option<&'a str>,
}

pub fn uses(pod: &Pod) -> Vec<Use<'_>> {
    let Some(spec) = &pod.spec else { return Vec::new() };
    let mut uses = Vec::new();
    for pod_spec::Member { container, .. } in pod_spec::members(spec) {
        for entry in container.resources.iter().flat_map(|it| it.claims.iter().flatten()) {
            let (container, request) = (&*container.name, entry.request.as_deref());
            uses.extend(claim_of(pod, &entry.name).map(|claim| Use { container, claim, request }));
        }
    }
    // kube-scheduler makes a claim for limits that a DeviceClass has the name of.
    for made in pod.status.iter().flat_map(|it| &it.extended_resource_claim_status) {
        uses.extend(made.request_mappings.iter().map(|it| Use {
            container: &it.container_name,
            claim: &made.resource_claim_name,
            request: Some(&it.request_name),
        }));
    }
    uses
}

/// Those of one claim.
pub fn uses_of<'a>(pod: &'a Pod, claim: &Claim) -> Vec<Use<'a>> {
    let mut uses = uses(pod);
    uses.retain(|it| {
        it.claim == claim.name && crate::object::namespace(&pod.metadata) == claim.namespace
    });
    uses
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_claim_is_found_by_its_name_its_template_or_its_extended_resource() {
        let claims =
            json!([{"name": "named", "request": "one"}, {"name": "made"}, {"name": "not-yet"}]);
        let mapping = json!({"containerName": "side", "resourceName": "a/b", "requestName": "two"});
        let pod = json!({
            "spec": {"containers": [{"name": "main", "resources": {"claims": claims}}], "resourceClaims": [
                {"name": "named", "resourceClaimName": "oak"},
                {"name": "made", "resourceClaimTemplateName": "it"},
                {"name": "not-yet", "resourceClaimTemplateName": "it"},
            ]},
            "status": {"resourceClaimStatuses": [{"name": "made", "resourceClaimName": "fir"}],
                "extendedResourceClaimStatus": {"resourceClaimName": "elm", "requestMappings": [mapping]}},
        });
        let pod = from_value(pod).unwrap();
        let found: Vec<_> =
            uses(&pod).iter().map(|it| (it.container, it.claim, it.request)).collect();
        assert_eq!(
            found,
            [("main", "oak", Some("one")), ("main", "fir", None), ("side", "elm", Some("two"))]
        );
    }
}
