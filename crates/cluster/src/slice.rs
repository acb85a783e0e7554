//! A node's devices, as a ResourceSlice lists them. The names here are a contract with users' claims.

use aliquot_core::dra;
use aliquot_core::inventory::{Device, DeviceId, Inventory};
use aliquot_core::units::Mib;
use k8s_openapi::api::resource::v1::{
    self as resource, CapacityRequestPolicy, CapacityRequestPolicyRange, DeviceAttribute,
    DeviceCapacity,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

pub const DRIVER: &str = "gpu.aliquot.dev";
pub(crate) const MEMORY: &str = "memory";
pub(crate) const COMPUTE: &str = "compute";

/// The API server's limits on a device's name and on an attribute.
const MAX_NAME_BYTES: usize = 63;
const MAX_TEXT_BYTES: usize = 64;

/// It must be a DNS label.
pub fn device_name(id: &DeviceId) -> String {
    let plain = |it: char| if it.is_ascii_alphanumeric() { it.to_ascii_lowercase() } else { '-' };
    id.0.chars().map(plain).take(MAX_NAME_BYTES).collect::<String>().trim_matches('-').to_owned()
}

/// Those that take new claims. `can_share` is whether the cluster has consumable capacity.
pub fn devices(inventory: &Inventory, can_share: bool) -> Vec<resource::Device> {
    let offered = |device: &Device| Some(describe(device, dra::capacity(device, can_share)?));
    inventory.devices.iter().filter_map(offered).collect()
}

fn describe(device: &Device, memory: Mib) -> resource::Device {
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
        ("profile", Some(text(&device.profile.map(|it| it.to_string()).unwrap_or_default()))),
        ("numa", device.numa.map(number)),
        ("resource.kubernetes.io/pciBusID", device.pci.as_deref().map(text)),
        ("resource.kubernetes.io/pcieRoot", device.pcie_root.as_deref().map(text)),
    ];

    let is_shared = device.claims > 1;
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
    let capacity = [
        (MEMORY, amount(&memory, &whole, "1Mi", "1Mi")),
        (COMPUTE, amount("100", "0", "0", "1")),
        ("slots", amount(&device.claims.to_string(), "1", "1", "1")),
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
    fn every_kind_of_id_makes_a_dns_label() {
        let name = |id: &str| device_name(&DeviceId(id.into()));
        assert_eq!(name("GPU-5D1c-0b"), "gpu-5d1c-0b");
        assert_eq!(name("MIG-GPU-5d1c/1/0"), "mig-gpu-5d1c-1-0");
        assert_eq!(name("0000:1a:00.0-3"), "0000-1a-00-0-3");
        assert_eq!(name(&format!("{}-b", "a".repeat(62))), "a".repeat(62));
    }
}
