//! The topology that the `amdgpu` driver shows in sysfs.

use std::collections::{BTreeMap, HashMap};
use std::{fs, io};

use aliquot_model::Mib;
use aliquot_model::hardware::compute_units::Layout;

use super::description::Unit;
use crate::host::HostRoot;

pub const TOPOLOGY: &str = "/sys/class/kfd/kfd/topology/nodes";

const PROCESSES: &str = "/sys/class/kfd/kfd/proc";

const XGMI: u64 = 11;

/// gfx10.
const FIRST_RDNA: u64 = 100_000;

/// What the driver can run a kernel on: a card, or one partition of it.
pub struct Node {
    pub number: u64,
    /// The driver's id for it.
    pub gpu_id: Option<u32>,
    pub render_minor: u32,
    /// The card's, also for a partition.
    pub pci: String,
    pub unique_id: Option<u64>,
    pub partition: u64,
    pub unit: Unit,
    pub layout: Option<Layout>,
}

/// The nodes in the driver's order, and why any could not be read.
pub fn nodes(host: &HostRoot) -> (Vec<Node>, Vec<String>) {
    let mut numbers: Vec<u64> =
        host.names(TOPOLOGY).iter().filter_map(|name| name.parse().ok()).collect();
    numbers.sort_unstable();
    let (mut nodes, mut problems) = (Vec::new(), Vec::new());
    for number in numbers {
        match Node::read(host, number) {
            Ok(node) => nodes.extend(node),
            Err(cause) => problems.push(format!("{TOPOLOGY}/{number} is unreadable: {cause}")),
        }
    }
    (nodes, problems)
}

fn properties(host: &HostRoot, directory: &str) -> io::Result<HashMap<String, u64>> {
    let text = fs::read_to_string(host.locate(format!("{TOPOLOGY}/{directory}/properties")))?;
    let pairs = text.lines().filter_map(|line| line.split_once(' '));
    Ok(pairs
        .filter_map(|(key, value)| Some((key.to_owned(), value.trim().parse().ok()?)))
        .collect())
}

pub fn drm_device(render_minor: u32) -> String {
    format!("/sys/class/drm/renderD{render_minor}/device")
}

impl Node {
    /// `None` for a CPU.
    fn read(host: &HostRoot, number: u64) -> io::Result<Option<Self>> {
        let node = properties(host, &number.to_string())?;
        let get = |key: &str| node.get(key).copied();
        let need = |key: &str| get(key).ok_or_else(|| io::Error::other(format!("no {key}")));
        let simds = need("simd_count")?;
        if simds == 0 {
            return Ok(None);
        }
        let render_minor = u32::try_from(need("drm_render_minor")?).map_err(io::Error::other)?;
        // A partition is a platform device, and has its number where a PCI function would be.
        let location = need("location_id")?;
        let is_pci = host.has(format!("{}/vendor", drm_device(render_minor)));
        let (function, partition) = if is_pci { (location & 7, 0) } else { (0, location & 7) };
        let (domain, bus, slot) = (get("domain").unwrap_or(0), location >> 8, (location >> 3) & 31);

        let bank = properties(host, &format!("{number}/mem_banks/0")).unwrap_or_default();
        let memory = bank.get("size_in_bytes").copied().map(Mib::within_bytes);
        let units =
            get("simd_per_cu").and_then(|each| u32::try_from(simds.checked_div(each)?).ok());
        let layout = units.map(|units| Layout {
            order: number,
            units,
            are_paired: get("gfx_target_version") >= Some(FIRST_RDNA),
            dies: get("num_xcc").and_then(|dies| dies.try_into().ok()).unwrap_or(1),
        });
        Ok(Some(Self {
            layout,
            number,
            gpu_id: host
                .attribute(format!("{TOPOLOGY}/{number}/gpu_id"))
                .and_then(|it| it.parse().ok()),
            render_minor,
            pci: format!("{domain:04x}:{bus:02x}:{slot:02x}.{function}"),
            unique_id: get("unique_id").filter(|id| *id != 0),
            partition,
            unit: Unit { memory, simds, simds_per_cu: get("simd_per_cu").unwrap_or(0) },
        }))
    }

    /// The memory that each compute process has on it.
    pub fn processes(&self, host: &HostRoot) -> BTreeMap<u32, Mib> {
        let bytes = self.of_processes(host, |id| format!("vram_{id}"));
        bytes.map(|(pid, bytes)| (pid, Mib::within_bytes(bytes))).collect()
    }

    /// The percentage of its compute units that each process fills just now. `None` if it has
    /// processes, and the driver counts this for none.
    pub fn occupancy(&self, host: &HostRoot) -> Option<BTreeMap<u32, u32>> {
        let all = u64::from(self.layout?.units.max(1));
        let percent = |units: u64| u32::try_from(units.min(all) * 100 / all).unwrap_or(100);
        let filled = self.of_processes(host, |id| format!("stats_{id}/cu_occupancy"));
        let filled: BTreeMap<_, _> = filled.map(|(pid, units)| (pid, percent(units))).collect();
        (!filled.is_empty() || self.processes(host).is_empty()).then_some(filled)
    }

    /// The number in one file of each process. `file` names it from the driver's id for this node.
    fn of_processes(
        &self,
        host: &HostRoot,
        file: fn(u32) -> String,
    ) -> impl Iterator<Item = (u32, u64)> {
        let file = file(self.gpu_id.unwrap_or_default());
        host.names(PROCESSES).into_iter().filter_map(move |pid| {
            let figure = host.attribute(format!("{PROCESSES}/{pid}/{file}"))?.parse().ok()?;
            Some((pid.parse().ok()?, figure))
        })
    }

    /// The numbers of the nodes that it reaches over XGMI.
    pub fn xgmi_peers(&self, host: &HostRoot) -> Vec<u64> {
        let links = format!("{}/io_links", self.number);
        let peer = |name: String| {
            let link = properties(host, &format!("{links}/{name}")).ok()?;
            link.get("node_to").copied().filter(|_| link.get("type") == Some(&XGMI))
        };
        host.names(format!("{TOPOLOGY}/{links}")).into_iter().filter_map(peer).collect()
    }
}
