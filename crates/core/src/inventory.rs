//! A node's devices, as its agent publishes them.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::links::Link;
use crate::profile::Profile;
use crate::record::Record;
use crate::units::Mib;

/// How many containers may share one card unless the operator says otherwise.
pub(crate) const DEFAULT_SLOTS: u32 = 10;

/// The only name by which a device is booked or handed over.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct DeviceId(pub String);

/// The number that the vendor's tool shows. It can change at a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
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

    pub fn name(self) -> &'static str {
        match self {
            Self::Nvidia => "NVIDIA",
            Self::Amd => "AMD",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Mode {
    /// Up to `slots` containers share it.
    Shared,
    /// One container has all of it.
    Whole,
    /// It is cut into MIG instances, so the card itself runs nothing.
    #[strum(serialize = "MIG")]
    Mig,
    /// It is kept for the host, and takes no pods.
    Host,
    /// Up to `claims` ResourceClaims share it, and it has no slots.
    Dra,
    /// It is on its way to or from DRA, and takes nothing until it is empty.
    Draining,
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
    /// What all shares together may book, if that is more than it has.
    #[serde(rename = "overcommittedMiB", default, skip_serializing_if = "Option::is_none")]
    pub overcommitted: Option<Mib>,
    /// What is used by processes that Aliquot did not place.
    #[serde(rename = "foreignMiB", default, skip_serializing_if = "Mib::is_zero")]
    pub foreign: Mib,
    /// How much foreign use blocks nothing.
    #[serde(rename = "reserveMiB", default, skip_serializing_if = "Mib::is_zero")]
    pub reserve: Mib,
    /// Its PCI address, such as `0000:1a:00.0`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pci: Option<String>,
    /// Its root complex, such as `pci0000:16`.
    #[serde(rename = "pcieRoot", default, skip_serializing_if = "Option::is_none")]
    pub pcie_root: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub numa: Option<u32>,
    /// Only the first device of each card has them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<Link>,
    /// The card that a MIG instance is cut from. The instance has that card's index and minor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<DeviceId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
    /// Whether pods ask for it by its profile's resource name, and not by the vendor's.
    #[serde(rename = "offeredByProfile", default, skip_serializing_if = "std::ops::Not::not")]
    pub offered_by_profile: bool,
    pub slots: u32,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub claims: u32,
    pub mode: Mode,
    #[serde(flatten)]
    pub health: Health,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

impl Device {
    /// A healthy, shared card of which nothing else is known.
    pub fn new(
        id: DeviceId,
        vendor: Vendor,
        index: Index,
        minor: Minor,
        product: String,
        memory: Mib,
    ) -> Self {
        let (pci, numa, links, parent, profile, offered_by_profile) = Default::default();
        let (slots, mode, health) = (DEFAULT_SLOTS, Mode::Shared, Health::Healthy);
        Self {
            id,
            vendor,
            index,
            minor,
            product,
            memory,
            overcommitted: None,
            foreign: Mib(0),
            reserve: Mib(0),
            pci,
            pcie_root: None,
            numa,
            links,
            parent,
            profile,
            offered_by_profile,
            slots,
            claims: 0,
            mode,
            health,
        }
    }

    /// The profile that a pod must name to get it.
    pub(crate) fn offered_profile(&self) -> Option<Profile> {
        self.profile.filter(|_| self.offered_by_profile)
    }

    /// Whether it is a MIG instance.
    pub fn is_instance(&self) -> bool {
        self.parent.is_some()
    }

    /// Whether `id` is its own, or that of the card that it is a part of.
    pub fn answers_to(&self, id: &DeviceId) -> bool {
        let is_partition = self.vendor == Vendor::Amd && self.profile.is_some();
        let is_number = |part: &str| part.parse::<u8>().is_ok();
        let rest = self.id.0.strip_prefix(&id.0).and_then(|rest| rest.strip_prefix('-'));
        self.id == *id
            || self.parent.as_ref() == Some(id)
            || is_partition && rest.is_some_and(is_number)
    }

    /// What all shares together may book.
    pub fn bookable(&self) -> Mib {
        self.overcommitted.unwrap_or(self.memory)
    }

    /// The foreign use that counts: all of it, once it is above the reserve.
    pub fn taken_by_others(&self) -> Mib {
        if self.foreign > self.reserve { self.foreign } else { Mib(0) }
    }

    pub fn fail(&mut self, reason: String) {
        self.health = Health::Unhealthy { reason };
    }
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
    const NAME: &'static str = "aliquot.dev/inventory";
    const VERSION: u32 = 1;

    fn flaw(&self) -> Option<String> {
        if self.devices.len() > Self::MAX_DEVICES {
            return Some(format!("a node can have at most {} devices", Self::MAX_DEVICES));
        }
        let repeated = self.devices.iter().duplicates_by(|device| &device.id).next()?;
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
        f.write_str(self.name())
    }
}
