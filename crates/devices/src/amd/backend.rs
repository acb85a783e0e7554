//! AMD's back end, and the facts that its labels are made from.

use std::collections::HashMap;
use std::path::Path;

use aliquot_model::{Device, Problem, Vendor};

use super::description::{Card, Facts, Firmware};
use super::product::product;
use super::scan::{MODULE, addresses, device_id, profile, require, scan};
use super::{drm, kfd};
use crate::backend::{Backend, Change, Conditions, Discovery};
use crate::cdi::Edits;
use crate::host::HostRoot;
use crate::scan::Scan;

#[derive(Default)]
pub struct Amd {
    /// Asking wakes a sleeping card, and the answer changes only when the driver is reloaded.
    asked: HashMap<String, (Option<u32>, Vec<Firmware>)>,
}

impl Amd {
    /// The facts, and what could not be read. Family and firmware are read only if `with_drm`.
    pub fn read(
        &mut self,
        host: &HostRoot,
        with_drm: bool,
    ) -> Result<(Facts, Vec<String>), Problem> {
        require(host, &format!("{MODULE}/drivers")).inspect_err(|_| self.asked.clear())?;
        let addresses = addresses(host);
        let (nodes, mut problems) = kfd::nodes(host);
        let driver_source_version = host.attribute(format!("{MODULE}/srcversion"));

        let mut cards = Vec::new();
        for pci in &addresses {
            let key = format!("{pci} {driver_source_version:?}");
            let render_node = host.drm_nodes(&format!("/sys/bus/pci/devices/{pci}")).pop();
            if let Some(node) = render_node.filter(|_| with_drm && !self.asked.contains_key(&key)) {
                match drm::query(&host.locate(&node)) {
                    Ok(answer) => _ = self.asked.insert(key.clone(), answer),
                    Err(cause) => problems.push(format!(
                        "card {pci} gets no family or firmware label: {node}: {cause}"
                    )),
                }
            }
            let (family, firmware) = self.asked.get(&key).cloned().unwrap_or_default();
            let offers =
                |kind| host.has(format!("/sys/bus/pci/devices/{pci}/available_{kind}_partition"));
            cards.push(Card {
                device_id: device_id(host, pci),
                // It is what libdrm calls a card that its table lacks.
                product: product(host, pci).or_else(|| Some("AMD Radeon Graphics".to_owned())),
                profile: profile(host, pci),
                has_compute_partitioning: offers("compute"),
                has_memory_partitioning: offers("memory"),
                family,
                firmware,
            });
        }
        let units = nodes
            .into_iter()
            .filter(|node| addresses.contains(&node.pci))
            .map(|node| node.unit)
            .collect();
        let driver_version = host.attribute(format!("{MODULE}/version"));
        Ok((Facts { driver_version, driver_source_version, cards, units }, problems))
    }
}

impl Backend for Amd {
    fn vendor(&self) -> Vendor {
        Vendor::Amd
    }

    fn discover(
        &mut self,
        host: &HostRoot,
        Conditions { settings, .. }: &Conditions,
    ) -> Result<Discovery, Problem> {
        let facts = self.read(host, settings.vendor_labels);
        let scan = scan(host)?.under(settings);
        let (facts, problems) = facts?;
        Ok(Discovery {
            scan: Scan { problems, ..scan },
            driver_files: Ok(Edits::default()),
            facts: crate::backend::Facts::Amd(facts),
        })
    }

    fn cap(&self, cgroup: &Path, device: &Device, bytes: u64) -> anyhow::Result<()> {
        Ok(crate::amd::dmem::cap(cgroup, device.pci.as_deref().unwrap_or_default(), bytes)?)
    }

    fn change(&mut self, host: &HostRoot, card: &Device, change: Change) -> Result<(), Problem> {
        let (Some(pci), Change::Partitions(mode)) = (&card.pci, change) else {
            return Err(Problem::without_remedy("the driver cannot do that"));
        };
        let file = host.locate(format!("/sys/bus/pci/devices/{pci}/current_compute_partition"));
        std::fs::write(file, format!("{mode}\n")).map_err(|cause| {
            Problem::new(
                format!(
                    "the driver does not put AMD card {} in {mode} mode: {cause}",
                    card.index.0
                ),
                "end the programs that have it open, and check that its memory mode allows that",
            )
        })
    }
}
