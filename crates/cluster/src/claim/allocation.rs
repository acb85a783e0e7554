//! What a ResourceClaim was given, as its status says.

use aliquot_model::account::claim;
use aliquot_model::{Claim, ClaimDevice, Compute, Device, DeviceId, Grant, Mib, Record};
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};
use serde_json::{Value, json};

use super::wanted::amounts;
use crate::slice::{COMPUTE, DRIVER, MEMORY, SLOTS, device_name};

/// Kubernetes takes back the allocation of a claim that has this, once no pod uses it.
pub const FINALIZER: &str = "resource.kubernetes.io/delete-protection";

/// A claim's author can add configuration too, and that is marked as `FromClaim`.
const TRUSTED_SOURCE: &str = "FromClass";

pub fn is_allocated(claim: &ResourceClaim) -> bool {
    claim.status.as_ref().is_some_and(|it| it.allocation.is_some())
}

/// The UID of the one pod that it is reserved for.
pub fn sole_user(claim: &ResourceClaim) -> Option<&str> {
    match claim.status.as_ref()?.reserved_for.as_deref()? {
        [user] if user.resource == "pods" => Some(&user.uid),
        _ => None,
    }
}

/// It has what a result cannot say, such as the place of a MIG instance.
fn record(claim: &ResourceClaim) -> Option<Claim> {
    let all = claim.status.as_ref()?.allocation.as_ref()?.devices.as_ref()?.config.as_ref()?;
    let trusted = all.iter().filter(|it| it.source == TRUSTED_SOURCE);
    let mut own = trusted.filter_map(|it| it.opaque.as_ref()).filter(|it| it.driver == DRIVER);
    own.find_map(|it| Claim::decode(&it.parameters.0.to_string()).ok())
}

/// Whether Aliquot has allocated it, and not kube-scheduler.
pub fn is_own_work(claim: &ResourceClaim) -> bool {
    record(claim).is_some()
}

/// For the `status.allocation` of the claim with this UID. kube-scheduler counts what it consumes
/// when it allocates another, and reads a result with no share as the whole device.
pub fn allocation(given: &Claim, uid: &str, node: &str, devices: &[&Device]) -> Value {
    let result = |(at, ClaimDevice { request, grant: Grant { id, share }, .. }): (usize, &_)| {
        let mut result =
            json!({"request": request, "driver": DRIVER, "pool": node, "device": device_name(id)});
        if devices.iter().any(|it| it.id == *id && claim::is_shareable(it)) {
            let compute = if share.is_exclusive() { Compute::WHOLE } else { share.compute };
            let (memory, percent) = (format!("{}Mi", share.memory.0), compute.0.div_ceil(10));
            result["consumedCapacity"] =
                json!({MEMORY: memory, COMPUTE: percent.to_string(), SLOTS: "1"});
            result["shareID"] = format!("{uid:.32}{at:04x}").into();
        }
        result
    };
    let opaque = json!({"driver": DRIVER, "parameters": given.versioned()});
    let named = json!({"key": "metadata.name", "operator": "In", "values": [node]});
    json!({
        "devices": {
            "results": Vec::from_iter(given.parts.iter().enumerate().map(result)),
            "config": [{"source": TRUSTED_SOURCE, "opaque": opaque}],
        },
        "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [named]}]},
    })
}

fn results(claim: &ResourceClaim) -> impl Iterator<Item = &DeviceRequestAllocationResult> {
    let all = || claim.status.as_ref()?.allocation.as_ref()?.devices.as_ref()?.results.as_ref();
    all().into_iter().flatten().filter(|result| result.driver == DRIVER)
}

/// Where it was given cards of ours. Each node is a pool.
pub fn node(claim: &ResourceClaim) -> Option<&str> {
    results(claim).next().map(|result| result.pool.as_str())
}

/// `devices` are those of its [`node`]. One that has left them keeps its name as its id.
pub fn read<'a>(claim: &ResourceClaim, devices: impl IntoIterator<Item = &'a Device>) -> Claim {
    let devices = Vec::from_iter(devices);
    let part = |result: &DeviceRequestAllocationResult| {
        let device = devices.iter().find(|it| device_name(&it.id) == result.device);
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
        parts: record(claim).map_or_else(|| results(claim).map(part).collect(), |it| it.parts),
    }
}

#[cfg(test)]
mod tests {
    use aliquot_model::fixtures::cards;
    use aliquot_model::{Index, Minor, Share, Vendor};
    use serde_json::from_value;

    use super::*;

    #[test]
    fn an_allocation_reads_back_as_it_was_given_and_a_claims_author_cannot_forge_one() {
        let card = cards(&[24000]).devices.remove(0);
        let share = Share { ceiling: Some(Compute(400)), ..Share::new(Mib(4000), Compute(300)) };
        let grant = Grant { id: card.id.clone(), share };
        let parts = vec![ClaimDevice { request: "gpu".into(), grant, is_admin: false }];
        let given = Claim { namespace: "default".into(), name: String::new(), parts };
        let mut written =
            allocation(&given, "0a1b2c3d-0000-4000-8000-123456789abc", "ash", &[&card]);
        let claim =
            |it: &Value| from_value(json!({"spec": {}, "status": {"allocation": it}})).unwrap();
        assert_eq!(read(&claim(&written), []), given);
        assert_eq!(
            written["devices"]["results"][0]["shareID"],
            "0a1b2c3d-0000-4000-8000-123456780000"
        );

        written["devices"]["config"][0]["source"] = "FromClaim".into();
        assert!(!is_own_work(&claim(&written)));
        let by_results = read(&claim(&written), [&card]).parts[0].grant.share;
        assert_eq!(by_results, Share { ceiling: None, ..share });
    }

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
        let parts = read(&claim, [&device]).parts;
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
}
