//! What a Node's metadata says about its GPUs.

use aliquot_model::{Host, Inventory, NodeReport, Problem, Record, RecordError};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

/// Empty for a node with no agent.
pub fn inventory(node: &ObjectMeta) -> Result<Inventory, RecordError> {
    crate::object::record(node).unwrap_or_else(|| Ok(Inventory::default()))
}

pub fn has_inventory(node: &ObjectMeta) -> bool {
    node.annotations.as_ref().is_some_and(|all| all.contains_key(Inventory::NAME))
}

pub fn report(node: &ObjectMeta) -> Result<NodeReport, RecordError> {
    crate::object::record(node).unwrap_or_else(|| Ok(NodeReport::default()))
}

/// The inventory as placement sees it: a cordoned card takes no new pods, and nor does a node
/// whose report cannot be read.
pub fn offer(node: &ObjectMeta) -> Result<Inventory, RecordError> {
    report(node)?;
    let mut inventory = inventory(node)?;
    for device in inventory.devices.iter_mut().filter(|it| crate::cordon::holds(node, it)) {
        device.fail(Problem::new("it is cordoned", "see `aliquot uncordon`"));
    }
    Ok(inventory)
}

/// The CPU and memory that it has for pods.
pub fn allocatable(node: &Node) -> Option<Host> {
    let listed = node.status.as_ref()?.allocatable.as_ref()?;
    Some(crate::object::host(|resource| listed.get(resource).map_or(0, crate::object::thousandths)))
}

/// The label by which NVIDIA's GPU Operator asks the driver's clients to let go of it.
pub fn operator_pause(node: &ObjectMeta) -> Option<String> {
    let mut labels = node.labels.iter().flatten();
    let (key, value) = labels.find(|(key, value)| {
        key.starts_with("nvidia.com/gpu.deploy.") && value.contains("paused")
    })?;
    Some(format!("{key}={value}"))
}

pub fn capacity(node: &Node) -> impl Iterator<Item = (&str, &str)> {
    let listed = node.status.iter().flat_map(|status| status.capacity.iter().flatten());
    listed.map(|(name, amount)| (name.as_str(), amount.0.as_str()))
}
