//! The peers' manifests in `pods`, and what each must get.

use std::fs;

use aliquot_sim::Machine;

/// What the comment in each of the peers' manifests expects, on an idle [`machine`]. A pod is its
/// containers' cards, each as `index:memory:compute`.
pub const EXPECTED: [(&str, &[&str]); 15] = [
    ("hami-amd", &["0:16384:25"]),
    ("hami-init-and-sidecar", &["0:1000:0 0:6000:0 0:8000:0"]),
    ("hami-memory-cores", &["0:3000:30"]),
    ("hami-mig", &["5:9984:100"]),
    ("hami-no-count", &["0:3000:0"]),
    ("hami-percentage-deployment", &["0:10240:20"; 4]),
    ("hami-priority", &["0:4096:40"]),
    ("hami-select-cards", &["2:8192:0"]),
    ("hami-topology-job", &["3:20000:50 4:20000:50"]),
    ("hami-whole-card", &["3:40960:100 4:40960:100"]),
    ("tkestack-share", &["0:4096:25"; 3]),
    ("tkestack-two-cards", &["3:40960:100 4:40960:100"]),
    ("volcano-gpu-memory", &["0:1024:0 0:2048:0"]),
    ("volcano-vgpu", &["0:3000:50"]),
    ("volcano-vgpu-job", &["0:20480:0", "1:20480:0"]),
];

/// Six A100s and an MI300X. Card 0 is a PCIe one, card 1 is the one that a manifest bans, 3 and 4
/// are bridged, and 5 is cut into three sizes.
pub fn machine() -> Machine {
    let mut machine = Machine::default()
        .with_nvidia("NVIDIA A100-SXM4-40GB", 40960, &[0, 1, 2, 3, 4, 5])
        .with_amd("AMD Instinct MI300X", 196_608, 1);
    machine.gpus[0].set("name", "NVIDIA A100-PCIE-40GB");
    machine.gpus[1].uuid = "GPU-11111111-2222-3333-4444-555555555555".into();
    machine.bridge(3, 4);
    machine.gpus[5].cut(&[3, 2, 1]);
    machine
}

pub fn manifest(name: &str) -> String {
    fs::read_to_string(aliquot_sim::fixture("pods").join(format!("{name}.yaml"))).unwrap()
}
