//! AMD cards and their partitions, with their health and their use, from sysfs.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Read;

use aliquot_model::{
    Device, DeviceId, Index, LinkKind, Mib, Minor, Mode, Part, Problem, Profile, Vendor,
};

use super::kfd;
use super::product::product;
use crate::host::HostRoot;
use crate::links;
use crate::scan::{DeviceNode, Gpu, Scan, Usage, lost, uncorrectable};

pub(super) const MODULE: &str = "/sys/module/amdgpu";
/// Where the driver counts a card's memory errors. From the MI300 on it is the second.
const MEMORY_ERRORS: [&str; 2] = ["ras/umc_err_count", "ras/aca_umc"];

pub(super) fn require(host: &HostRoot, path: &str) -> Result<(), Problem> {
    let missing =
        || Problem::new(format!("no {}", host.locate(path).display()), "load the amdgpu driver");
    host.has(path).then_some(()).ok_or_else(missing)
}

pub fn scan(host: &HostRoot) -> Result<Scan, Problem> {
    require(host, kfd::TOPOLOGY)?;
    let (nodes, problems) = kfd::nodes(host);
    // By address, and counting the unreadable, so that one card's fault does not renumber the others.
    let cards: BTreeSet<_> =
        addresses(host).into_iter().chain(nodes.iter().map(|node| node.pci.clone())).collect();
    let index = |node: &kfd::Node| {
        (0..).zip(&cards).find(|(_, pci)| **pci == node.pci).map_or(0, |(at, _)| at)
    };
    let mut gpus: Vec<_> =
        nodes.iter().map(|node| gpu(host, Index(index(node)), node, &nodes)).collect();
    let usage =
        gpus.iter().zip(&nodes).map(|(gpu, node)| (gpu.device.id.clone(), usage(host, gpu, node)));
    let usage = usage.collect();
    gpus.sort_by_key(|gpu| gpu.device.index);

    let firsts = nodes.iter().filter(|node| node.partition == 0);
    let peers: HashMap<_, _> =
        firsts.map(|node| (node.pci.as_str(), node.xgmi_peers(host))).collect();
    let reaches = |from: &str, to: &str| {
        nodes.iter().any(|node| {
            node.pci == to && peers.get(from).is_some_and(|it| it.contains(&node.number))
        })
    };
    links::connect(host, &mut gpus, |one, other| {
        (reaches(one, other) && reaches(other, one)).then_some((LinkKind::Xgmi, None))
    });
    let (control_nodes, has_silent_card) =
        (vec![device_node("/dev/kfd".into())], !problems.is_empty());
    Ok(Scan { gpus, usage, control_nodes, problems, has_silent_card, unoffered: None })
}

/// Of the cards that the driver has taken, in order.
pub(super) fn addresses(host: &HostRoot) -> Vec<String> {
    let directory = format!("{MODULE}/drivers/pci:amdgpu");
    let mut names = host.names(&directory);
    names.retain(|name| host.has(format!("{directory}/{name}/numa_node")));
    names
}

/// A card that is gone keeps its sysfs entries, but reads as all ones. A sleeping one is not woken.
fn is_off_the_bus(host: &HostRoot, pci: &str) -> bool {
    let mut vendor = [0; 2];
    let config = host.locate(format!("/sys/bus/pci/devices/{pci}/config"));
    !is_asleep(host, pci)
        && File::open(config).and_then(|mut file| file.read_exact(&mut vendor)).is_ok()
        && vendor == [0xff; 2]
        // So does a healthy virtual function.
        && !host.has(format!("/sys/bus/pci/devices/{pci}/physfn"))
}

fn is_asleep(host: &HostRoot, pci: &str) -> bool {
    host.pci_attribute(pci, "power/runtime_status").is_some_and(|status| status == "suspended")
}

fn device_node(path: String) -> DeviceNode {
    DeviceNode { host_path: path.clone().into(), path: path.into() }
}

fn gpu(host: &HostRoot, index: Index, node: &kfd::Node, all: &[kfd::Node]) -> Gpu {
    let pci = &node.pci;
    let profile = profile(host, pci);
    // By its mode too, so that a partition keeps its id while its siblings are unreadable.
    let is_partition = all.iter().filter(|other| other.pci == *pci).count() > 1
        || profile.is_some_and(|it| !it.to_string().starts_with("spx"));
    // The virtual functions of one card can share its serial number.
    let is_unique =
        |id: &u64| all.iter().all(|other| other.pci == *pci || other.unique_id != Some(*id));
    let card_id =
        node.unique_id.filter(is_unique).map_or(pci.clone(), |id| format!("GPU-{id:016x}"));
    let id = DeviceId(if is_partition { format!("{card_id}-{}", node.partition) } else { card_id });
    let product = product(host, pci)
        .unwrap_or_else(|| format!("AMD GPU {}", device_id(host, pci).as_ref().unwrap_or(pci)));
    let mut device = Device {
        pci: Some(pci.clone()),
        numa: host.numa_node(pci),
        part: profile.map_or(Part::Whole, Part::Partition),
        // Partitions can report the same memory, so shares of them could not be added up.
        mode: if is_partition { Mode::Whole } else { Mode::Shared },
        ..Device::new(
            id,
            Vendor::Amd,
            index,
            Minor(node.render_minor),
            product,
            node.unit.memory.unwrap_or_default(),
        )
    };

    let nodes: Vec<_> =
        host.drm_nodes(&kfd::drm_device(node.render_minor)).into_iter().map(device_node).collect();
    let memory_errors =
        MEMORY_ERRORS.map(|it| host.pci_attribute(pci, it).unwrap_or_default()).join("\n");
    if nodes.is_empty() || is_off_the_bus(host, pci) {
        device.fail(lost());
    } else if memory_errors
        .lines()
        .any(|line| line.strip_prefix("ue: ").is_some_and(|count| count != "0"))
    {
        device.fail(uncorrectable());
    }
    let modes = host.pci_attribute(pci, "available_compute_partition").unwrap_or_default();
    let compute_partitions =
        modes.split([',', ' ']).filter(|it| !it.is_empty()).map(String::from).collect();
    Gpu {
        compute_partitions,
        compute_units: node.layout,
        kfd_id: node.gpu_id,
        ..Gpu::new(device, nodes)
    }
}

fn usage(host: &HostRoot, gpu: &Gpu, node: &kfd::Node) -> Usage {
    // These figures are the whole card's, and say nothing of one partition.
    let is_uncut = gpu.device.mode == Mode::Shared;
    let figure = |name| host.pci_attribute(&node.pci, name)?.parse::<u64>().ok();
    let used = figure("mem_info_vram_used").filter(|_| is_uncut);
    // Asking could wake it.
    let busy = match is_asleep(host, &node.pci) {
        true => Some(0),
        false => figure("gpu_busy_percent").filter(|_| is_uncut).and_then(|it| it.try_into().ok()),
    };
    Usage {
        used: Mib::within_bytes(used.unwrap_or(0)),
        processes: node.processes(host),
        busy,
        busy_processes: node.occupancy(host),
    }
}

pub(super) fn profile(host: &HostRoot, pci: &str) -> Option<Profile> {
    let mode = |kind| host.pci_attribute(pci, &format!("current_{kind}_partition"));
    Profile::amd(&mode("compute")?, &mode("memory")?)
}

pub(super) fn device_id(host: &HostRoot, pci: &str) -> Option<String> {
    Some(host.pci_attribute(pci, "device")?.trim_start_matches("0x").to_owned())
}
