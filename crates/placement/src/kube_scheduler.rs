//! Where kube-scheduler puts the pods that Aliquot does not place.

use aliquot_model::Host;

/// Its two default scores, for the least allocated node and for CPU and memory in balance. The
/// highest wins. `left` is what the node would have free with the pod on it.
pub fn score(allocatable: Host, left: Host) -> f64 {
    let part = |left: u64, all: u64| left as f64 / all.max(1) as f64;
    let cpu = part(left.millicores, allocatable.millicores);
    let memory = part(left.memory.0, allocatable.memory.0);
    (cpu + memory - (cpu - memory).abs()) / 2.0
}
