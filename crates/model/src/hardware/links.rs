//! How two cards of a node reach each other.

use std::fmt;

use serde::{Deserialize, Serialize};

/// From the slowest to the fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LinkKind {
    AcrossCpus,
    SameCpu,
    HostBridge,
    PcieSwitches,
    PcieSwitch,
    Xgmi,
    Nvlink,
    Nvswitch,
}

/// The best path to another card.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    /// The other card's PCI address, which all its partitions share.
    pub to: String,
    pub kind: LinkKind,
    /// How many NVLinks carry it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<u32>,
}

/// Where a card hangs in the PCIe tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PciePlace {
    /// The root complex, then each bridge above the card.
    pub ancestors: Vec<String>,
    pub numa: Option<u32>,
}

impl PciePlace {
    pub fn link_to(&self, other: &Self) -> LinkKind {
        let common =
            self.ancestors.iter().zip(&other.ancestors).take_while(|(a, b)| a == b).count();
        let apart = self.ancestors.len().max(other.ancestors.len()) - common;
        match common {
            0 if self.numa != other.numa => LinkKind::AcrossCpus,
            0 => LinkKind::SameCpu,
            1 => LinkKind::HostBridge,
            // One switch shows as a shared bridge, and one more for each of its ports.
            _ if apart <= 1 => LinkKind::PcieSwitch,
            _ => LinkKind::PcieSwitches,
        }
    }
}

/// The codes of `nvidia-smi topo -m`, with two more.
impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.kind {
            LinkKind::AcrossCpus => "SYS",
            LinkKind::SameCpu => "NODE",
            LinkKind::HostBridge => "PHB",
            LinkKind::PcieSwitches => "PXB",
            LinkKind::PcieSwitch => "PIX",
            LinkKind::Xgmi => "XGMI",
            LinkKind::Nvlink => "NV",
            LinkKind::Nvswitch => "NVS",
        })?;
        self.count.map_or(Ok(()), |count| write!(f, "{count}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_common_ancestor_names_the_link() {
        let place = |path: &str, numa| PciePlace {
            ancestors: path.split('/').map(String::from).collect(),
            numa,
        };
        let card = place("root/port/switch/a", Some(0));
        let cases = [
            ("root/port/switch/b", 0, LinkKind::PcieSwitch),
            ("root/port/switch/b/inner/c", 0, LinkKind::PcieSwitches),
            ("root/other", 0, LinkKind::HostBridge),
            ("second/port", 0, LinkKind::SameCpu),
            ("second/port", 1, LinkKind::AcrossCpus),
        ];
        for (path, numa, kind) in cases {
            let other = place(path, Some(numa));
            assert_eq!((card.link_to(&other), other.link_to(&card)), (kind, kind), "{path}");
        }
    }
}
