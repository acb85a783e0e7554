//! What a Node's metadata says about its GPUs.

use aliquot_core::inventory::Inventory;
use aliquot_core::record::{Record, RecordError};
use aliquot_core::report::Report;
use aliquot_core::units::Host;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

/// Empty for a node with no agent.
pub fn inventory(node: &ObjectMeta) -> Result<Inventory, RecordError> {
    crate::record(node).unwrap_or_else(|| Ok(Inventory::default()))
}

pub fn has_inventory(node: &ObjectMeta) -> bool {
    node.annotations.as_ref().is_some_and(|all| all.contains_key(Inventory::NAME))
}

pub fn report(node: &ObjectMeta) -> Result<Report, RecordError> {
    crate::record(node).unwrap_or_else(|| Ok(Report::default()))
}

/// The inventory as placement sees it: a cordoned card takes no new pods, and nor does a node
/// whose report cannot be read.
pub fn offer(node: &ObjectMeta) -> Result<Inventory, RecordError> {
    report(node)?;
    let mut inventory = inventory(node)?;
    for device in inventory.devices.iter_mut().filter(|it| crate::cordon::holds(node, it)) {
        device.fail("it is cordoned; see `aliquot uncordon`".to_owned());
    }
    Ok(inventory)
}

/// The CPU and memory that it has for pods.
pub fn allocatable(node: &Node) -> Option<Host> {
    let listed = node.status.as_ref()?.allocatable.as_ref()?;
    Some(crate::host(|resource| listed.get(resource).map_or(0, crate::thousandths)))
}

/// The label by which NVIDIA's GPU Operator asks the driver's clients to let go of it.
pub fn operator_pause(node: &ObjectMeta) -> Option<String> {
    let mut labels = node.labels.iter().flatten();
    let (key, value) = labels.find(|(key, value)| {
        key.starts_with("nvidia.com/gpu.deploy.") && value.contains("paused")
    })?;
    Some(format!("{key}={value}"))
}
