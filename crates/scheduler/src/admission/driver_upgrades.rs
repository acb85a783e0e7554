//! Shows NVIDIA's GPU Operator every pod that it must evict before it replaces the driver.
//!
//! It looks only at the names of the app containers' resources, so a limit of 0 is enough. The
//! eviction is then its own, and follows the administrator's upgrade policy.

use aliquot_cluster::dialect::set::Dialects;
use aliquot_cluster::request;
use aliquot_model::Vendor;
use k8s_openapi::api::core::v1::PodSpec;
use kube::core::ObjectMeta;
use serde_json::json;

use super::verdict::Verdict;

const SEEN_PREFIXES: [&str; 2] = ["nvidia.com/gpu", "nvidia.com/mig-"];
const MARK: &str = "nvidia.com/gpu.aliquot";

/// `None` if the pod needs no mark. Any claim counts, as its template may not exist yet.
pub fn mark(dialects: &Dialects, pod: &ObjectMeta, spec: &PodSpec) -> Option<Verdict> {
    let resources = spec.containers.iter().filter_map(|it| it.resources.as_ref());
    let mut names = resources.flat_map(|it| it.limits.iter().chain(&it.requests).flatten());
    let is_seen = names.any(|(name, _)| SEEN_PREFIXES.iter().any(|it| name.starts_with(it)));
    let may_use_driver = spec.resource_claims.iter().any(|all| !all.is_empty())
        || request::read(dialects, pod, spec).is_ok_and(|it| it.request.wants(Vendor::Nvidia));
    let first = spec.containers.first().filter(|_| may_use_driver && !is_seen)?;
    let mut verdict = Verdict::default();
    match first.resources.as_ref().map(|it| &it.limits) {
        Some(Some(_)) => verdict.set("/spec/containers/0/resources/limits", MARK, "0"),
        Some(None) => verdict.set("/spec/containers/0/resources", "limits", json!({MARK: "0"})),
        None => verdict.set("/spec/containers/0", "resources", json!({"limits": {MARK: "0"}})),
    }
    Some(verdict)
}

#[cfg(test)]
mod tests {
    use aliquot_cluster::mistakes;
    use serde_json::{Value, from_value};

    use super::*;

    #[test]
    fn only_a_user_of_the_driver_that_the_operator_would_miss_is_marked_and_only_once() {
        let asking =
            |resource: &str| json!([{"name": "it", "resources": {"limits": {resource: "1"}}}]);
        let (plain, claims) = (json!([{"name": "it"}]), json!([{"name": "gpu"}]));
        let claiming = json!([{"name": "it", "resources": {"claims": claims}}]);
        let cases = [
            (json!({"containers": asking("volcano.sh/vgpu-number")}), true),
            (json!({"containers": plain, "initContainers": asking("nvidia.com/gpu")}), true),
            (json!({"containers": claiming, "resourceClaims": claims}), true),
            (json!({"containers": asking("nvidia.com/gpu")}), false),
            (json!({"containers": asking("amd.com/gpu")}), false),
            (json!({"containers": plain}), false),
        ];
        let (dialects, metadata) = (Dialects::default(), ObjectMeta::default());
        for (spec, is_marked) in cases {
            let read = |pod: &Value| from_value::<PodSpec>(pod["spec"].clone()).unwrap();
            let mut pod = json!({"spec": spec});
            let verdict = mark(&dialects, &metadata, &read(&pod)).unwrap_or_default();
            json_patch::patch(&mut pod, &verdict.patch).unwrap();
            let limits = &pod["spec"]["containers"][0]["resources"]["limits"];
            assert_eq!(limits[MARK] == "0", is_marked, "{pod}");
            assert!(mark(&dialects, &metadata, &read(&pod)).is_none(), "{pod}");
            assert_eq!(mistakes::of_pod(&dialects, &metadata, &read(&pod)), [""; 0]);
        }
    }
}
