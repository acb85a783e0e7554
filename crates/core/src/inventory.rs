//! A node's devices, as its agent publishes them.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::record::Record;
use crate::units::Mib;

/// How many containers may share one card unless the operator says otherwise.
pub const DEFAULT_SLOTS: u32 = 10;

/// The only name by which a device is booked or handed over.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct DeviceId(pub String);

/// The number that the vendor's tool shows. It can change at a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Index(pub u32);

/// The N of `/dev/nvidiaN` or `/dev/dri/renderDN`. It is often not the index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Minor(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    Nvidia,
    Amd,
}

impl Vendor {
    pub const ALL: [Self; 2] = [Self::Nvidia, Self::Amd];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Up to `slots` containers share it.
    Shared,
    /// One container has all of it.
    Whole,
    /// It is cut into MIG instances, so the card itself runs nothing.
    Mig,
    /// A mode from a later release, which this one must not hand out.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "health", rename_all = "lowercase")]
pub enum Health {
    Healthy,
    /// It takes no new pods. Those that it has keep their shares.
    Unhealthy {
        reason: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    pub id: DeviceId,
    pub vendor: Vendor,
    pub index: Index,
    pub minor: Minor,
    pub product: String,
    #[serde(rename = "memoryMiB")]
    pub memory: Mib,
    /// Its PCI address, such as `0000:1a:00.0`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pci: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub numa: Option<u32>,
    pub slots: u32,
    pub mode: Mode,
    #[serde(flatten)]
    pub health: Health,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    pub devices: Vec<Device>,
}

impl Inventory {
    /// Keeps a record well inside the size of an annotation, and a placement quick.
    pub const MAX_DEVICES: usize = 512;

    pub fn device(&self, id: &DeviceId) -> Option<&Device> {
        self.devices.iter().find(|device| device.id == *id)
    }

    pub fn of(&self, vendor: Vendor) -> impl Iterator<Item = &Device> {
        self.devices.iter().filter(move |device| device.vendor == vendor)
    }
}

impl Record for Inventory {
    const ANNOTATION: &'static str = "aliquot.dev/inventory";
    const VERSION: u32 = 1;

    fn flaw(&self) -> Option<String> {
        if self.devices.len() > Self::MAX_DEVICES {
            return Some(format!("a node can have at most {} devices", Self::MAX_DEVICES));
        }
        let mut seen = BTreeSet::new();
        let repeated = self.devices.iter().find(|device| !seen.insert(&device.id))?;
        Some(format!("two devices have the id {}", repeated.id))
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nvidia => "NVIDIA",
            Self::Amd => "AMD",
        })
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Shared => "shared",
            Self::Whole => "whole",
            Self::Mig => "MIG",
            Self::Unknown => "unknown",
        })
    }
}
