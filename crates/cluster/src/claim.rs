//! What a ResourceClaim asks for and was given, and which containers use it.

use aliquot_model::account::claim;
use aliquot_model::{Claim, ClaimDevice, Compute, DeviceId, Grant, Inventory, Mib};
use k8s_openapi::api::core::v1::{Pod, PodResourceClaim};
use k8s_openapi::api::resource::v1::{
    CapacityRequirements, DeviceRequest, DeviceRequestAllocationResult, ResourceClaim,
};

use crate::object::thousandths;
use crate::pod_spec;
use crate::slice::{COMPUTE, DRIVER, MEMORY, device_name};

/// That of the chart's DeviceClasses.
const CLASS_SUFFIX: &str = ".aliquot.dev";

type Amounts = std::collections::BTreeMap<String, crate::Written>;

fn amounts(written: &Amounts) -> (Option<Mib>, Option<Compute>) {
    let whole = |name| written.get(name).map(|it| thousandths(it).div_ceil(1000));
    let memory = |bytes: u128| bytes.div_ceil(Mib::BYTES.into()).try_into().unwrap_or(u64::MAX);
    let compute = |percent: u128| Compute::from_percent(percent.try_into().unwrap_or(u8::MAX));
    (whole(MEMORY).map(memory).map(Mib), whole(COMPUTE).map(compute))
}

fn results(claim: &ResourceClaim) -> impl Iterator<Item = &DeviceRequestAllocationResult> {
    let all = || claim.status.as_ref()?.allocation.as_ref()?.devices.as_ref()?.results.as_ref();
    all().into_iter().flatten().filter(|result| result.driver == DRIVER)
}

/// Where it was given cards of ours. Each node is a pool.
pub fn node(claim: &ResourceClaim) -> Option<&str> {
    results(claim).next().map(|result| result.pool.as_str())
}

/// `inventory` is that of its [`node`]. A device that has left it keeps its name as its id.
pub fn read(claim: &ResourceClaim, inventory: &Inventory) -> Claim {
    let part = |result: &DeviceRequestAllocationResult| {
        let device = inventory.devices.iter().find(|it| device_name(&it.id) == result.device);
        let id = device.map_or(DeviceId(result.device.clone()), |it| it.id.clone());
        let is_admin = result.admin_access == Some(true);
        let (memory, compute) = result.consumed_capacity.as_ref().map(amounts).unwrap_or_default();
        let consumed = memory.filter(|_| !is_admin).map(|it| (it, compute.unwrap_or_default()));
        let share = claim::share(device.map_or(Mib(0), |it| it.memory), consumed);
        // A container names the request, and not which of its alternatives was met.
        let request = result.request.split('/').next().unwrap_or_default().to_owned();
        ClaimDevice { request, grant: Grant { id, share }, is_admin }
    };
    Claim {
        namespace: crate::object::namespace(&claim.metadata),
        name: claim.metadata.name.clone().unwrap_or_default(),
        parts: results(claim).map(part).collect(),
    }
}

/// A request for one of the chart's classes. Of alternatives it is the last, which asks the least.
#[derive(Debug, PartialEq, Eq)]
pub struct Wanted<'a> {
    pub class: &'a str,
    pub count: i64,
    pub memory: Option<Mib>,
    pub compute: Option<Compute>,
}

pub fn wanted(claim: &ResourceClaim) -> Vec<Wanted<'_>> {
    fn read<'a>(request: &'a DeviceRequest) -> Option<Wanted<'a>> {
        let of = |class: &'a str, count: Option<i64>, capacity: &Option<CapacityRequirements>| {
            let written = capacity.as_ref().and_then(|it| it.requests.as_ref());
            let ((memory, compute), count) = (written.map(amounts).unwrap_or_default(), count);
            let wanted = Wanted { class, count: count.unwrap_or(1), memory, compute };
            class.ends_with(CLASS_SUFFIX).then_some(wanted)
        };
        let mut alternatives = request.first_available.iter().flatten().rev();
        match &request.exactly {
            Some(it) => of(&it.device_class_name, it.count, &it.capacity),
            None => alternatives.find_map(|it| of(&it.device_class_name, it.count, &it.capacity)),
        }
    }
    claim.spec.devices.iter().flat_map(|it| it.requests.iter().flatten()).filter_map(read).collect()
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
    let claim_of = |entry: &str| {
        let PodResourceClaim { resource_claim_name, .. } =
            spec.resource_claims.as_ref()?.iter().find(|it| it.name == entry)?;
        let made = || pod.status.as_ref()?.resource_claim_statuses.as_ref();
        let made = || made()?.iter().find(|it| it.name == entry)?.resource_claim_name.as_deref();
        resource_claim_name.as_deref().or_else(made)
    };
    let mut uses = Vec::new();
    for pod_spec::Member { container, .. } in pod_spec::members(spec) {
        for entry in container.resources.iter().flat_map(|it| it.claims.iter().flatten()) {
            let (container, request) = (&*container.name, entry.request.as_deref());
            uses.extend(claim_of(&entry.name).map(|claim| Use { container, claim, request }));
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
    use aliquot_model::Device;
    use aliquot_model::Index;
    use aliquot_model::Minor;
    use aliquot_model::Vendor;
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn each_result_of_ours_is_a_part_and_no_other_drivers_is() {
        let id = DeviceId("GPU-A".into());
        let device = Device::new(id, Vendor::Nvidia, Index(0), Minor(0), "".into(), Mib(24000));
        let consumed = json!({"memory": "4Gi", "compute": "30", "slots": "1"});
        let results = json!([
            {"driver": "net.example.com", "pool": "all", "device": "eth0", "request": "net"},
            {"driver": DRIVER, "pool": "ash", "device": "gpu-a", "request": "gpu/small", "consumedCapacity": consumed},
            {"driver": DRIVER, "pool": "ash", "device": "gpu-a", "request": "see", "consumedCapacity": consumed, "adminAccess": true},
            {"driver": DRIVER, "pool": "ash", "device": "gpu-b", "request": "gone"},
        ]);
        let status = json!({"allocation": {"devices": {"results": results}}});
        let claim = from_value(json!({"spec": {}, "status": status})).unwrap();
        let spell =
            |ClaimDevice { request, grant: Grant { id, share }, is_admin }: &ClaimDevice| {
                format!("{request} {id} {} {} {is_admin}", share.memory, share.compute)
            };
        let parts = read(&claim, &Inventory { devices: vec![device] }).parts;
        assert_eq!(node(&claim), Some("ash"));
        assert_eq!(
            parts.iter().map(spell).collect::<Vec<_>>(),
            [
                "gpu GPU-A 4096 MiB 30% false",
                "see GPU-A 24000 MiB 100% true",
                "gone gpu-b 0 MiB 100% false"
            ]
        );
    }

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
