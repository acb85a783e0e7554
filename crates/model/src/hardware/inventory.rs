//! A node's devices, as its agent publishes them.

use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    DeviceId, Index, Link, Mib, MigProfile, Minor, Part, Problem, Profile, Record, Slicing, Vendor,
};

/// How many containers may share one card unless the operator says otherwise.
pub const DEFAULT_SLOTS: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Mode {
    /// Up to `slots` containers and claims share it.
    Shared,
    /// One container has all of it.
    Whole,
    /// It is cut into MIG instances, so the card itself runs nothing. With a slicing, Aliquot cuts it.
    #[strum(serialize = "MIG")]
    Mig,
    /// While it is idle, the next pod decides whether it is shared or cut.
    Auto,
    /// It is kept for the host, and takes no pods.
    Host,
    /// Up to `claims` ResourceClaims share it, and it has no slots.
    Dra,
    /// It is on its way to other partitions, and takes nothing until it is empty.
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
        /// As users read it.
        reason: String,
        /// The same in its two parts, if it has a remedy.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        problem: Option<Box<Problem>>,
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
    /// The part of `memory` that the driver keeps, and no program can have.
    #[serde(rename = "driverMiB", default, skip_serializing_if = "Mib::is_zero")]
    pub driver_memory: Mib,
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
    #[serde(flatten)]
    pub part: Part,
    /// Whether pods ask for it by its profile's resource name, and not by the vendor's.
    #[serde(rename = "offeredByProfile", default, skip_serializing_if = "std::ops::Not::not")]
    pub offered_by_profile: bool,
    /// For a card that Aliquot cuts.
    #[serde(rename = "mig", default, skip_serializing_if = "Option::is_none")]
    pub slicing: Option<Arc<Slicing>>,
    /// Whether a MIG instance goes to a share that did not ask for one.
    #[serde(rename = "takesShares", default, skip_serializing_if = "std::ops::Not::not")]
    pub takes_shares: bool,
    /// Why it is in `host` mode, if no rule says so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unoffered: Option<String>,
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
        let (pci, numa, links, part, offered_by_profile) = Default::default();
        let (slots, mode, health) = (DEFAULT_SLOTS, Mode::Shared, Health::Healthy);
        Self {
            id,
            vendor,
            index,
            minor,
            product,
            memory,
            driver_memory: Mib(0),
            slicing: None,
            takes_shares: false,
            unoffered: None,
            overcommitted: None,
            foreign: Mib(0),
            reserve: Mib(0),
            pci,
            pcie_root: None,
            numa,
            links,
            part,
            offered_by_profile,
            slots,
            claims: 0,
            mode,
            health,
        }
    }

    /// Whether whoever names this card means the instances that an administrator has cut from it.
    pub fn stands_for_instances(&self) -> bool {
        self.mode == Mode::Mig && self.slicing.as_ref().is_none_or(|it| !it.taken.is_empty())
    }

    /// The same card, for Aliquot to cut. `mode` is `Mig` or `Auto`.
    pub fn cut_on_demand(&mut self, mode: Mode, slicing: Slicing) {
        self.mode = if slicing.taken.is_empty() { mode } else { Mode::Mig };
        if self.mode == Mode::Mig {
            (self.slots, self.overcommitted) = (self.slots.min(slicing.most_instances()), None);
        }
        self.slicing = Some(slicing.into());
    }

    /// How many holders it may have, once one more has come by a claim or by limits.
    #[inline]
    pub fn most_holders(&self, by_claim: bool) -> u32 {
        if by_claim { self.slots.max(self.claims) } else { self.slots }
    }

    /// As an instance would be that is cut from this card.
    pub fn as_instance(&self, MigProfile { name, memory, .. }: &MigProfile) -> Self {
        let part = Part::Instance { card: self.id.clone(), profile: *name };
        Self { part, memory: *memory, mode: Mode::Whole, slots: 1, slicing: None, ..self.clone() }
    }

    /// The most memory that a pod can ask for and get it. An instance's nominal size counts.
    #[inline]
    pub fn most_asked(&self) -> Mib {
        let nominal =
            self.profile().filter(|_| self.is_instance()).and_then(Profile::nominal_memory);
        nominal.unwrap_or_default().max(self.memory)
    }

    /// The card that a MIG instance is cut from.
    pub fn parent(&self) -> Option<&DeviceId> {
        if let Part::Instance { card, .. } = &self.part { Some(card) } else { None }
    }

    #[inline]
    pub fn profile(&self) -> Option<Profile> {
        match self.part {
            Part::Whole => None,
            Part::Instance { profile, .. } | Part::Partition(profile) => Some(profile),
        }
    }

    /// The profile that a pod must name to get it.
    #[inline]
    pub fn offered_profile(&self) -> Option<Profile> {
        self.profile().filter(|_| self.offered_by_profile)
    }

    /// Whether the kubelet counts it under the resource of this profile, or else of the vendor.
    #[inline]
    pub fn is_counted_as(&self, vendor: Vendor, profile: Option<Profile>) -> bool {
        // A MIG instance also goes to a pod that asks by `vgpu-mode`.
        self.vendor == vendor
            && (self.offered_profile() == profile || profile.is_none() && self.is_instance())
    }

    /// What programs can fill of `booked`. Each share bears its part of the driver's memory, so
    /// shares that add up to the card's nominal size fit, and can all be filled at once.
    pub fn usable(&self, booked: Mib) -> Mib {
        let left = u128::from(self.memory.saturating_sub(self.driver_memory).0);
        let usable = (u128::from(booked.0) * left).checked_div(self.memory.0.into());
        usable.and_then(|it| it.try_into().ok()).map_or(booked, |it: u64| Mib(it.max(1)))
    }

    /// The least that was booked, if `usable` came of it.
    pub fn booked_for(&self, usable: Mib) -> Mib {
        let left = self.memory.saturating_sub(self.driver_memory).0.max(1);
        Mib(usable.0.saturating_mul(self.memory.0).div_ceil(left)).min(self.memory)
    }

    /// Whether it is a MIG instance.
    #[inline]
    pub fn is_instance(&self) -> bool {
        self.parent().is_some()
    }

    /// Whether `id` is its own, or that of the card that it is a part of.
    pub fn answers_to(&self, id: &DeviceId) -> bool {
        let is_partition = matches!(self.part, Part::Partition(_));
        let is_number = |part: &str| part.parse::<u8>().is_ok();
        let rest = self.id.0.strip_prefix(&id.0).and_then(|rest| rest.strip_prefix('-'));
        self.id == *id || self.parent() == Some(id) || is_partition && rest.is_some_and(is_number)
    }

    /// What all shares together may book.
    #[inline]
    pub fn bookable(&self) -> Mib {
        self.overcommitted.unwrap_or(self.memory)
    }

    /// The foreign use that counts: all of it, once it is above the reserve.
    #[inline]
    pub fn taken_by_others(&self) -> Mib {
        if self.foreign > self.reserve { self.foreign } else { Mib(0) }
    }

    pub fn fail(&mut self, problem: Problem) {
        let reason = problem.to_string();
        let problem = problem.remedy.is_some().then(|| problem.into());
        self.health = Health::Unhealthy { reason, problem };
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::cards;

    #[test]
    fn shares_that_add_up_to_the_nominal_size_can_all_be_filled() {
        let card = Device { driver_memory: Mib(480), ..cards(&[81559]).devices.remove(0) };
        for shares in [&[81559][..], &[40000, 41559], &[8155; 10], &[100, 81459]] {
            let filled: u64 = shares.iter().map(|it| card.usable(Mib(*it)).0).sum();
            assert!((81079 - 20..=81079).contains(&filled), "{shares:?}: {filled}");
        }
        assert_eq!(card.booked_for(card.usable(Mib(40000))), Mib(40000));
        assert_eq!(cards(&[24000]).devices[0].usable(Mib(3000)), Mib(3000));
    }
}
