//! The fields that bear on where a pod may go, and that only a cluster can judge.

use k8s_openapi::api::core::v1::{PodSpec, Volume};

/// A note for each that the pod has.
pub fn notes(spec: &PodSpec) -> impl Iterator<Item = String> {
    let is_attached = |it: &Volume| {
        it.persistent_volume_claim.is_some()
            || it.ephemeral.is_some()
            || it.gce_persistent_disk.is_some()
            || it.aws_elastic_block_store.is_some()
            || it.azure_disk.is_some()
            || it.iscsi.is_some()
            || it.rbd.is_some()
    };
    let fields = [
        ("Persistent volumes", spec.volumes.iter().flatten().any(is_attached)),
        ("Scheduling gates", spec.scheduling_gates.iter().flatten().next().is_some()),
        ("A RuntimeClass's selector, tolerations and overhead", spec.runtime_class_name.is_some()),
    ];
    let present = fields.into_iter().filter(|(_, is_there)| *is_there);
    present.map(|(what, _)| {
        format!("{what} are not planned, so their pods are placed as if they had none")
    })
}
