//! Turns the driver's facts into devices, with their nodes and their links.

use std::collections::HashMap;

use aliquot_model::hardware::faults::InstanceIds;
use aliquot_model::{Device, Health, LinkKind, Mib, Mode, Part, Problem, Vendor};
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};

use super::capabilities::NODE_PREFIX;
use super::description::Card;
use super::driver::Driver;
use super::facts::{Reading, sysfs_address};
use super::{ffi, usage};
use crate::host::HostRoot;
use crate::links;
use crate::scan::{DeviceNode, Gpu, Scan, uncorrectable};

/// CUDA fails without these, and the driver creates the second only on first use.
const CONTROL_NODES: [&str; 2] = ["/dev/nvidiactl", "/dev/nvidia-uvm"];
const OPTIONAL_CONTROL_NODES: [&str; 2] = ["/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"];

/// Lines such as `gpu2/gi1/ci0/access 283`, where 2 is the card's minor number.
const MIG_MINORS: &str = "/proc/driver/nvidia-caps/mig-minors";

const MAX_NVLINKS: u32 = 36;

impl Driver {
    pub fn scan(&self, host: &HostRoot, reading: &Reading) -> Scan {
        let dev_root = self.dev_root(host);
        let node = |path: &str| DeviceNode {
            path: path.into(),
            host_path: dev_root.join(path.trim_start_matches('/')),
        };
        let exists = |node: &DeviceNode| host.has(&node.host_path);
        let cards = &reading.facts.cards;
        let is_any_cut = cards.iter().any(|card| card.instances.is_some());
        let minors = is_any_cut.then(|| host.attribute(MIG_MINORS)).flatten().unwrap_or_default();
        let minors: HashMap<_, _> =
            minors.lines().filter_map(|line| line.split_once(' ')).collect();

        let mut gpus = Vec::new();
        for card in cards {
            let (whole, own) =
                (self.device(host, card), node(&format!("/dev/nvidia{}", card.minor.0)));
            let drm = card
                .pci
                .iter()
                .flat_map(|pci| host.drm_nodes(&format!("/sys/bus/pci/devices/{pci}")));
            let nodes = [own.clone()]
                .into_iter()
                .chain(drm.map(|path| node(&path)).filter(exists))
                .collect();
            gpus.push(Gpu::new(whole.clone(), nodes));

            for instance in card.instances.iter().flatten() {
                let mut device = Device {
                    id: instance.id.clone(),
                    memory: instance.memory,
                    part: Part::Instance { card: card.id.clone(), profile: instance.profile },
                    driver_memory: Mib(0),
                    mode: Mode::Whole,
                    // The count of ECC errors does not say whose they were. The events do.
                    health: Health::Healthy,
                    ..whole.clone()
                };
                let (InstanceIds { gpu, compute }, mut nodes) = (instance.ids, vec![own.clone()]);
                let parent = format!("gpu{}/gi{gpu}", card.minor.0);
                for capability in
                    [format!("{parent}/access"), format!("{parent}/ci{compute}/access")]
                {
                    match minors.get(capability.as_str()) {
                        Some(minor) => nodes.push(node(&format!("{NODE_PREFIX}{minor}"))),
                        None => device.fail(Problem::without_remedy(format!(
                            "the host's {MIG_MINORS} has no {capability}"
                        ))),
                    }
                }
                gpus.push(Gpu { instance: Some(instance.ids), ..Gpu::new(device, nodes) });
            }
        }

        let ends: HashMap<_, _> = cards
            .iter()
            .filter_map(|card| Some((card.pci.as_deref()?, self.nvlink_ends(card))))
            .collect();
        let count = |from: &str, to: Option<&str>| {
            let links = ends.get(from).into_iter().flatten().filter(|end| end.as_deref() == to);
            u32::try_from(links.count()).unwrap_or(0)
        };
        links::connect(host, &mut gpus, |one, other| {
            // A link that only one end reports is not trusted.
            let switched = (LinkKind::Nvswitch, count(one, None).min(count(other, None)));
            let direct = (LinkKind::Nvlink, count(one, Some(other)).min(count(other, Some(one))));
            [switched, direct]
                .into_iter()
                .find(|(_, count)| *count > 0)
                .map(|(kind, count)| (kind, Some(count)))
        });

        let optional = OPTIONAL_CONTROL_NODES.map(node).into_iter().filter(exists);
        let control_nodes = CONTROL_NODES.map(node).into_iter().chain(optional).collect();
        Scan {
            gpus,
            usage: usage::read(&self.nvml, cards),
            control_nodes,
            problems: reading.problems.clone(),
            has_silent_card: reading.has_silent_card,
            unoffered: None,
        }
    }

    fn device(&self, host: &HostRoot, card: &Card) -> Device {
        let mut device = Device {
            pci: card.pci.clone(),
            numa: card.pci.as_deref().and_then(|address| host.numa_node(address)),
            driver_memory: self.driver_memory(card),
            mode: if card.instances.is_some() { Mode::Mig } else { Mode::Shared },
            ..Device::new(
                card.id.clone(),
                Vendor::Nvidia,
                card.index,
                card.minor,
                card.name.clone(),
                card.memory,
            )
        };
        // The count lasts until a reset, so it also tells of errors from before we started.
        let handle = self.nvml.device_by_index(card.index.0);
        if handle
            .and_then(|it| it.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile))
            .is_ok_and(|count| count > 0)
        {
            device.fail(uncorrectable());
        }
        device
    }

    /// Drivers before 510 do not tell it apart, and count it as in use.
    fn driver_memory(&self, card: &Card) -> Mib {
        let memory = self.nvml.device_by_index(card.index.0).and_then(|it| it.memory_info());
        Mib(memory.map_or(0, |it| it.reserved.div_ceil(Mib::BYTES)))
    }

    /// The far end of each active NVLink: a card's PCI address, or `None` for a switch.
    fn nvlink_ends(&self, card: &Card) -> Vec<Option<String>> {
        let Ok(device) = self.nvml.device_by_index(card.index.0) else { return Vec::new() };
        let end = |number| {
            let link = device.link_wrapper_for(number);
            link.is_active().ok().filter(|is_active| *is_active)?;
            if ffi::link_ends_in_switch(&device, number) {
                return Some(None);
            }
            sysfs_address(&link.remote_pci_info().ok()?.bus_id).map(Some)
        };
        (0..MAX_NVLINKS).filter_map(end).collect()
    }
}
