//! Builders for this crate's tests.

use std::sync::Arc;

use aliquot_devices::scan::{DeviceNode, Gpu};
use aliquot_model::hardware::compute_units::Layout;
use aliquot_model::{
    Claim, ClaimDevice, Compute, Device, DeviceId, Grant, Index, Mib, Minor, Vendor,
};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use crate::discovery::hardware::Hardware;
use crate::discovery::runtime::Runtime;

pub fn gpu(id: &str, minor: u32) -> Gpu {
    let path = format!("/dev/nvidia{minor}");
    let device = Device::new(
        DeviceId(id.into()),
        Vendor::Nvidia,
        Index(0),
        Minor(minor),
        String::new(),
        Mib(24000),
    );
    Gpu::new(device, vec![DeviceNode { path: path.clone().into(), host_path: path.into() }])
}

/// NVIDIA's cards `a` and `b`, and the card `amd`.
pub fn hardware() -> Hardware {
    let mut amd = gpu("amd", 1);
    amd.device.vendor = Vendor::Amd;
    amd.compute_units = Some(Layout { order: 0, units: 100, are_paired: false, dies: 1 });
    let runtime = Runtime::from_answers("containerd", "2.0", &json!({})).ok();
    Hardware { gpus: vec![gpu("a", 2), gpu("b", 0), amd], runtime, ..Hardware::default() }
}

pub fn pod(uid: &str, card: &str, memory: u64, has_run: bool) -> Arc<Pod> {
    let grant = json!({"id": card, "memoryMiB": memory, "computeThousandths": 0});
    let record = json!({"version": 1, "containers": {"main": [grant]}}).to_string();
    let pod = json!({
        "metadata": {"uid": uid, "annotations": {"aliquot.dev/assignment": record}},
        "spec": {"nodeName": "ash", "containers": [{"name": "main", "resources": {"limits": {"nvidia.com/gpu": 1}}}]},
        "status": {"containerStatuses": [{"name": "main", "restartCount": i32::from(has_run)}]},
    });
    Arc::new(serde_json::from_value(pod).unwrap())
}

/// Each part is a request, a card, its MiB and its percent.
pub fn claim(name: &str, parts: &[(&str, &str, u64, u8)]) -> Claim {
    let part = |&(request, card, memory, percent): &(&str, &str, u64, u8)| {
        let share = aliquot_model::account::claim::share(
            Mib(24000),
            Some((Mib(memory), Compute::from_percent(percent))),
        );
        ClaimDevice {
            request: request.into(),
            grant: Grant { id: DeviceId(card.into()), share },
            is_admin: false,
        }
    };
    Claim {
        namespace: "default".into(),
        name: name.into(),
        parts: parts.iter().map(part).collect(),
    }
}
