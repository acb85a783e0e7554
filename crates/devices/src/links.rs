//! Gives each card its place in the PCIe tree, and its best path to every other.

use aliquot_model::hardware::links::PciePlace;
use aliquot_model::{Link, LinkKind};

use crate::host::HostRoot;
use crate::scan::Gpu;

/// `fabric` answers for two PCI addresses that have something faster than PCIe between them.
pub fn connect(
    host: &HostRoot,
    gpus: &mut [Gpu],
    fabric: impl Fn(&str, &str) -> Option<(LinkKind, Option<u32>)>,
) {
    let mut cards = Vec::<(usize, String, PciePlace)>::new();
    for (at, gpu) in gpus.iter().enumerate() {
        let Some(address) = &gpu.device.pci else { continue };
        if cards.iter().all(|(_, known, _)| known != address) {
            let path = host.locate(format!("/sys/bus/pci/devices/{address}"));
            let tree =
                path.parent().and_then(|it| it.strip_prefix(host.locate("/sys/devices")).ok());
            let parts = tree.into_iter().flatten().map(|part| part.to_string_lossy().into_owned());
            let ancestors = parts.skip_while(|part| !part.starts_with("pci")).collect();
            cards.push((at, address.clone(), PciePlace { ancestors, numa: gpu.device.numa }));
        }
    }
    for (at, address, place) in &cards {
        for gpu in gpus.iter_mut().filter(|gpu| gpu.device.pci.as_ref() == Some(address)) {
            gpu.device.pcie_root = place.ancestors.first().cloned();
        }
        let others = cards.iter().filter(|(other, ..)| other != at);
        let link = |(_, to, there): &(usize, String, PciePlace)| {
            let (kind, count) = fabric(address, to).unwrap_or((place.link_to(there), None));
            Link { to: to.clone(), kind, count }
        };
        gpus[*at].device.links = others.map(link).collect();
    }
}
