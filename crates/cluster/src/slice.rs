//! A node's devices, as a ResourceSlice lists them. The names here are a contract with users' claims.

use aliquot_model::account::claim;
use aliquot_model::{Device, DeviceId, Inventory, Mib};
use k8s_openapi::api::resource::v1 as resource;
use k8s_openapi::api::resource::v1::{
    CapacityRequestPolicy, CapacityRequestPolicyRange, DeviceAttribute, DeviceCapacity,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

pub const DRIVER: &str = "gpu.aliquot.dev";
pub(crate) const MEMORY: &str = "memory";
pub(crate) const COMPUTE: &str = "compute";
pub(crate) const SLOTS: &str = "slots";

/// The API server's limits on a device's name and on an attribute.
const MAX_NAME_BYTES: usize = 63;
const MAX_TEXT_BYTES: usize = 64;

/// Its limits on the devices of a slice, and of a claim.
const DEVICES_A_SLICE: usize = 128;
pub const DEVICES_A_CLAIM: usize = 32;

/// It must be a DNS label.
pub fn device_name(id: &DeviceId) -> String {
    let plain = |it: char| if it.is_ascii_alphanumeric() { it.to_ascii_lowercase() } else { '-' };
    id.0.chars().map(plain).take(MAX_NAME_BYTES).collect::<String>().trim_matches('-').to_owned()
}

/// Those that kube-scheduler may give to new claims. `can_share` is whether the cluster has consumable capacity.
pub fn devices(inventory: &Inventory, can_share: bool) -> Vec<resource::Device> {
    let offered = |device: &Device| Some(describe(device, claim::capacity(device, can_share)?));
    inventory.devices.iter().filter_map(offered).collect()
}

/// The devices of each slice.
///
/// With consumable capacity, kube-scheduler 1.34 gives a request its n-th device only if the n-th
/// of the slice has room too, so one full card would close the node. `with_placeholders` puts
/// devices there that always have room, and that no class selects.
pub fn divide(devices: &[resource::Device], with_placeholders: bool) -> Vec<Vec<resource::Device>> {
    let slice = |(at, devices): (usize, &[resource::Device])| {
        let is_needed = with_placeholders && devices.len() > 1;
        let count = if is_needed { devices.len().min(DEVICES_A_CLAIM) } else { 0 };
        let placeholders = (0..count).map(|n| placeholder(at * DEVICES_A_CLAIM + n));
        placeholders.chain(devices.iter().cloned()).collect()
    };
    devices.chunks(DEVICES_A_SLICE - DEVICES_A_CLAIM).enumerate().map(slice).collect()
}

fn placeholder(number: usize) -> resource::Device {
    let none = DeviceAttribute::default;
    let attributes = [
        ("vendor".to_owned(), DeviceAttribute { string: Some("none".into()), ..none() }),
        ("mig".to_owned(), DeviceAttribute { bool: Some(false), ..none() }),
    ];
    let plenty = DeviceCapacity { value: Quantity("1Pi".into()), request_policy: None };
    resource::Device {
        name: format!("placeholder-{number}"),
        attributes: Some(attributes.into()),
        capacity: Some([MEMORY, COMPUTE, SLOTS].map(|it| (it.to_owned(), plenty.clone())).into()),
        ..resource::Device::default()
    }
}

pub(crate) fn describe(device: &Device, memory: Mib) -> resource::Device {
    let text = |it: &str| DeviceAttribute {
        string: Some(it[..it.floor_char_boundary(MAX_TEXT_BYTES)].to_owned()),
        ..DeviceAttribute::default()
    };
    let number = |it: u32| DeviceAttribute { int: Some(it.into()), ..DeviceAttribute::default() };
    let flag = |it| DeviceAttribute { bool: Some(it), ..DeviceAttribute::default() };
    let attributes = [
        ("vendor", Some(text(&device.vendor.name().to_lowercase()))),
        ("product", Some(text(&device.product))),
        ("uuid", Some(text(&device.id.0))),
        ("index", Some(number(device.index.0))),
        ("mig", Some(flag(device.is_instance()))),
        // A selector that reads an absent attribute stops the pod from being placed anywhere.
        ("profile", Some(text(&device.profile().map(|it| it.to_string()).unwrap_or_default()))),
        ("numa", device.numa.map(number)),
        ("resource.kubernetes.io/pciBusID", device.pci.as_deref().map(text)),
        ("resource.kubernetes.io/pcieRoot", device.pcie_root.as_deref().map(text)),
    ];

    let is_shared = claim::is_shareable(device);
    let amount = |all: &str, default: &str, least: &str, step: &str| {
        let [all, default, min, step] = [all, default, least, step].map(|it| Quantity(it.into()));
        let policy = CapacityRequestPolicy {
            default: Some(default),
            valid_range: Some(CapacityRequestPolicyRange { min, step: Some(step), max: None }),
            valid_values: None,
        };
        DeviceCapacity { value: all, request_policy: is_shared.then_some(policy) }
    };
    // Beside foreign use the default does not fit, so a claim for a whole card goes elsewhere.
    let [memory, whole] = [memory, device.memory].map(|it| format!("{}Mi", it.0));
    let [usual, least] = [claim::default_compute(device.vendor), claim::LEAST_COMPUTE]
        .map(|it| it.as_percent().to_string());
    let capacity = [
        (MEMORY, amount(&memory, &whole, "1Mi", "1Mi")),
        (COMPUTE, amount("100", &usual, &least, "1")),
        (SLOTS, amount(&device.most_holders(true).to_string(), "1", "1", "1")),
    ];
    let attributes = attributes.into_iter().filter_map(|(name, it)| Some((name.to_owned(), it?)));
    resource::Device {
        name: device_name(&device.id),
        attributes: Some(attributes.collect()),
        capacity: Some(capacity.map(|(name, it)| (name.to_owned(), it)).into()),
        allow_multiple_allocations: is_shared.then_some(true),
        ..resource::Device::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_keep_to_the_limit_and_begin_with_a_placeholder_for_each_device_of_a_claim() {
        let named = |n| resource::Device { name: format!("gpu-{n}"), ..Default::default() };
        let shape = |count, with_placeholders| {
            let slices = divide(&(0..count).map(named).collect::<Vec<_>>(), with_placeholders);
            let names: Vec<_> = slices.iter().flatten().map(|it| &it.name).collect();
            assert_eq!(std::collections::BTreeSet::from_iter(&names).len(), names.len());
            let first = |all: &[resource::Device]| all.iter().position(|it| it.capacity.is_none());
            slices.iter().map(|all| (first(all).unwrap(), all.len())).collect::<Vec<_>>()
        };
        assert_eq!(shape(0, true), []);
        assert_eq!(shape(1, true), [(0, 1)]);
        assert_eq!(shape(8, false), [(0, 8)]);
        assert_eq!(shape(100, true), [(32, 128), (4, 8)]);
    }

    #[test]
    fn every_kind_of_id_makes_a_dns_label() {
        let name = |id: &str| device_name(&DeviceId(id.into()));
        assert_eq!(name("GPU-5D1c-0b"), "gpu-5d1c-0b");
        assert_eq!(name("MIG-GPU-5d1c/1/0"), "mig-gpu-5d1c-1-0");
        assert_eq!(name("0000:1a:00.0-3"), "0000-1a-00-0-3");
        assert_eq!(name(&format!("{}-b", "a".repeat(62))), "a".repeat(62));
    }
}
