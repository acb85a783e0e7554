//! What a Node's metadata says about its GPUs.

use aliquot_core::inventory::Inventory;
use aliquot_core::record::RecordError;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

/// Empty for a node with no agent.
pub fn inventory(node: &ObjectMeta) -> Result<Inventory, RecordError> {
    crate::record(node).unwrap_or_else(|| Ok(Inventory::default()))
}

/// The label by which NVIDIA's GPU Operator asks the driver's clients to let go of it.
pub fn operator_pause(node: &ObjectMeta) -> Option<String> {
    let mut labels = node.labels.iter().flatten();
    let (key, value) = labels.find(|(key, value)| {
        key.starts_with("nvidia.com/gpu.deploy.") && value.contains("paused")
    })?;
    Some(format!("{key}={value}"))
}
