//! AMD cards and their partitions, from the topology that the `amdgpu` driver shows in sysfs.

use std::collections::HashMap;
use std::{fs, io};

use aliquot_core::inventory::{
    DEFAULT_SLOTS, Device, DeviceId, Health, Index, Minor, Mode, Vendor,
};
use aliquot_core::units::Mib;

use crate::{DeviceNode, Gpu, HostRoot, Scan};

const TOPOLOGY: &str = "/sys/class/kfd/kfd/topology/nodes";

/// The heap types of a card's own memory, with and without a window for the CPU.
const FRAME_BUFFER_HEAPS: [u64; 2] = [1, 2];

#[derive(Debug, thiserror::Error)]
#[error("no {topology}; load the amdgpu driver")]
pub struct NoDriver {
    topology: String,
}

/// What the driver can run a kernel on: a card, or one partition of it.
struct KfdNode {
    render_minor: u32,
    /// The card's, also for a partition.
    pci: String,
    unique_id: Option<u64>,
    partition: u64,
    memory: Mib,
}

pub fn scan(host: &HostRoot) -> Result<Scan, NoDriver> {
    if !host.has(TOPOLOGY) {
        return Err(NoDriver { topology: host.locate(TOPOLOGY).display().to_string() });
    }
    let mut numbers: Vec<u32> =
        host.names(TOPOLOGY).iter().filter_map(|name| name.parse().ok()).collect();
    numbers.sort_unstable();
    let (mut nodes, mut problems) = (Vec::new(), Vec::new());
    for number in numbers {
        match read_node(host, &format!("{TOPOLOGY}/{number}")) {
            Ok(node) => nodes.extend(node),
            Err(cause) => problems.push(format!("{TOPOLOGY}/{number} is unreadable: {cause}")),
        }
    }
    let gpus =
        (0..).zip(&nodes).map(|(index, node)| gpu(host, Index(index), node, &nodes)).collect();
    Ok(Scan { gpus, control_nodes: vec![device_node("/dev/kfd".into())], problems })
}

fn properties(host: &HostRoot, directory: &str) -> io::Result<HashMap<String, u64>> {
    let text = fs::read_to_string(host.locate(format!("{directory}/properties")))?;
    let pairs = text.lines().filter_map(|line| line.split_once(' '));
    Ok(pairs
        .filter_map(|(key, value)| Some((key.to_owned(), value.trim().parse().ok()?)))
        .collect())
}

/// `None` for a CPU.
fn read_node(host: &HostRoot, directory: &str) -> io::Result<Option<KfdNode>> {
    let node = properties(host, directory)?;
    let need =
        |key: &str| node.get(key).copied().ok_or_else(|| io::Error::other(format!("no {key}")));
    if need("simd_count")? == 0 {
        return Ok(None);
    }
    let render_minor = u32::try_from(need("drm_render_minor")?).map_err(io::Error::other)?;
    // A partition is a platform device, and has its number where a PCI function would be.
    let location = need("location_id")?;
    let is_pci = host.has(format!("{}/vendor", sysfs_device(render_minor)));
    let (function, partition) = if is_pci { (location & 7, 0) } else { (0, location & 7) };
    let domain = node.get("domain").copied().unwrap_or(0);
    let pci = format!("{domain:04x}:{:02x}:{:02x}.{function}", location >> 8, (location >> 3) & 31);

    let mut bytes = 0u64;
    for bank in host.names(format!("{directory}/mem_banks")) {
        let bank = properties(host, &format!("{directory}/mem_banks/{bank}"))?;
        if bank.get("heap_type").is_some_and(|heap| FRAME_BUFFER_HEAPS.contains(heap)) {
            bytes = bytes.saturating_add(bank.get("size_in_bytes").copied().unwrap_or(0));
        }
    }
    let unique_id = node.get("unique_id").copied().filter(|id| *id != 0);
    Ok(Some(KfdNode { render_minor, pci, unique_id, partition, memory: Mib::within_bytes(bytes) }))
}

fn sysfs_device(render_minor: u32) -> String {
    format!("/sys/class/drm/renderD{render_minor}/device")
}

fn device_node(path: String) -> DeviceNode {
    DeviceNode { host_path: path.clone().into(), path: path.into() }
}

fn gpu(host: &HostRoot, index: Index, node: &KfdNode, all: &[KfdNode]) -> Gpu {
    let is_partition = all.iter().filter(|other| other.pci == node.pci).count() > 1;
    // The virtual functions of one card can share its serial number.
    let is_unique =
        |id: &u64| all.iter().all(|other| other.pci == node.pci || other.unique_id != Some(*id));
    let card_id =
        node.unique_id.filter(is_unique).map_or(node.pci.clone(), |id| format!("GPU-{id:016x}"));
    let device = Device {
        id: DeviceId(if is_partition { format!("{card_id}-{}", node.partition) } else { card_id }),
        vendor: Vendor::Amd,
        index,
        minor: Minor(node.render_minor),
        product: product(host, &node.pci),
        memory: node.memory,
        pci: Some(node.pci.clone()),
        numa: host.numa_node(&node.pci),
        // Partitions can report the same memory, so shares of them could not be added up.
        slots: if is_partition { 1 } else { DEFAULT_SLOTS },
        mode: if is_partition { Mode::Whole } else { Mode::Shared },
        health: match node.memory {
            Mib(0) => Health::Unhealthy { reason: "the driver reports no memory size".into() },
            _ => Health::Healthy,
        },
    };
    Gpu {
        device,
        nodes: host.drm_nodes(&sysfs_device(node.render_minor)).map(device_node).collect(),
    }
}

fn product(host: &HostRoot, pci: &str) -> String {
    host.pci_attribute(pci, "product_name").unwrap_or_else(|| {
        let id = host.pci_attribute(pci, "device").unwrap_or_default();
        format!("AMD GPU {}", id.trim_start_matches("0x")).trim_end().to_owned()
    })
}
