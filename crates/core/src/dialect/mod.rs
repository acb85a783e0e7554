//! The resource names that users already write, and what a container means by them.
//!
//! A dialect is a row of data. Each keeps its own units and precedence, and all become an
//! [`Ask`](crate::request::Ask).

mod read;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::num::NonZeroU32;

pub use read::{Cause, Circumstances, Reading, Refusal};
use table::Dialect;
pub use table::Peer;

use crate::inventory::{Device, Vendor};
use crate::profile::Profile;
use crate::quota::{Dimension, Kind, Meter};
use crate::units::{Compute, Mib};

/// How an operator had set up the peers.
#[derive(Clone, Debug, Default)]
pub struct Customs {
    /// Whose resources are left to another program.
    pub left_out: Vec<Peer>,
    /// From a stock name to the one in use.
    pub renames: Vec<(String, String)>,
    /// The MiB in one unit of a memory resource, by its stock name.
    pub memory_factors: Vec<(String, NonZeroU32)>,
    /// HAMi's `defaultMemory`: what `nvidia.com/gpu` alone means, if not the whole card.
    pub default_memory: Option<Mib>,
    /// HAMi's `defaultCores`: what a share of an NVIDIA card reserves, if it names no compute.
    pub default_compute: Compute,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadCustom {
    #[error("{0:?} cannot be renamed; name one of the resources in docs/requests.md")]
    Unknown(String),
    #[error("{0:?} takes no factor; name a memory resource, as it is called before any renaming")]
    NotMemory(String),
    #[error("{0:?} is not a resource name; write it as in example.com/gpumem")]
    Malformed(String),
    #[error("{0:?} would have two meanings; give each resource a name of its own")]
    Twice(String),
}

#[derive(Clone, Debug)]
pub struct Dialects(Vec<Dialect>);

impl Default for Dialects {
    fn default() -> Self {
        Self(table::stock())
    }
}

/// What one device adds to a resource that the kubelet counts.
#[derive(Debug, PartialEq, Eq)]
pub struct Counted {
    pub resource: String,
    /// `None` for one unit for each container that the device can take.
    pub units: Option<u32>,
}

impl Dialects {
    pub fn new(customs: &Customs) -> Result<Self, BadCustom> {
        let mut rows = table::stock();
        for row in rows.iter_mut().filter(|it| (it.peer, it.vendor) == (Peer::Hami, Vendor::Nvidia))
        {
            row.default_memory = customs.default_memory.filter(|it| !it.is_zero());
            row.default_compute = customs.default_compute;
        }
        for (resource, factor) in &customs.memory_factors {
            let row = rows.iter_mut().find(|row| row.memory == *resource);
            row.ok_or_else(|| BadCustom::NotMemory(resource.clone()))?.memory_unit = *factor;
        }
        for (stock, name) in &customs.renames {
            if !rows.iter().flat_map(Dialect::resources).any(|known| known == stock) {
                return Err(BadCustom::Unknown(stock.clone()));
            }
            if !is_extended_resource(name) {
                return Err(BadCustom::Malformed(name.clone()));
            }
        }
        rows.retain(|row| !customs.left_out.contains(&row.peer));
        let mut seen = BTreeSet::new();
        for name in rows.iter_mut().flat_map(Dialect::resources_mut) {
            if let Some((_, new)) = customs.renames.iter().rfind(|(stock, _)| stock == name) {
                name.clone_from(new);
            }
            if !seen.insert(name.clone()) || Profile::of_resource(name).is_some() {
                return Err(BadCustom::Twice(name.clone()));
            }
        }
        Ok(Self(rows))
    }

    /// For a pod that another plugin served, which knew no default of ours.
    pub fn without_default_memory(&self) -> Self {
        Self(self.0.iter().map(|row| Dialect { default_memory: None, ..row.clone() }).collect())
    }

    /// All that Aliquot reads, but for the profiles'.
    pub fn resources(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.iter().flat_map(Dialect::resources)
    }

    /// The memory resource of the dialect that has `resource`.
    pub fn memory_beside(&self, resource: &str) -> Option<&str> {
        let row = self.0.iter().find(|row| row.resources().any(|it| it == resource))?;
        Some(&row.memory)
    }

    /// The devices that the agent offers under this name.
    pub(crate) fn kind_counted_by(&self, resource: &str) -> Option<Kind> {
        let by_profile = Profile::of_resource(resource).map(|(vendor, it)| (vendor, Some(it)));
        self.0.iter().find(|row| row.count == resource).map(|row| (row.vendor, None)).or(by_profile)
    }

    /// Whether Aliquot reads this resource.
    pub fn has(&self, resource: &str) -> bool {
        self.resources().any(|name| name == resource) || Profile::of_resource(resource).is_some()
    }

    /// Whether pods get cards by this resource, from Aliquot or from a plugin that it replaces.
    pub fn covers(&self, resource: &str) -> bool {
        self.has(unshared(resource))
    }

    /// Whether a container that asks for this resource cannot start without a card.
    pub fn is_count(&self, resource: &str) -> bool {
        self.kind_counted_by(unshared(resource)).is_some()
    }

    /// Whether it is one of [`Self::amounts`], for either vendor.
    pub fn is_amount(&self, resource: &str) -> bool {
        self.has(resource) && !self.is_count(resource)
    }

    /// The MiB in a unit of memory, if `resource` asks for cards in a dialect of this peer's.
    pub(crate) fn unit_in(&self, peer: Peer, vendor: Vendor, resource: &str) -> Option<u32> {
        let mut rows = self.of(vendor).filter(|row| row.peer == peer);
        let row = rows.find(|row| row.count == resource || row.memory == resource)?;
        Some(row.memory_unit.get())
    }

    /// The resources that the agent serves as a device plugin, but for the profiles'.
    pub fn counts(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|row| row.count.as_str())
    }

    /// The resources that only the books can count, and that kube-scheduler must leave to us.
    pub fn amounts(&self, vendor: Vendor) -> impl Iterator<Item = &str> {
        self.of(vendor).flat_map(|row| row.resources().skip(1))
    }

    /// Every resource by which a pod can come to hold `device`.
    pub fn counted(&self, device: &Device) -> Vec<Counted> {
        let profile = device.offered_profile();
        let by_profile =
            profile.map(|it| Counted { resource: it.resource(device.vendor), units: None });
        let rows = self.0.iter().filter(|row| device.is_counted_as(row.vendor, None));
        let by_dialect = rows.map(|row| Counted {
            resource: row.count.clone(),
            units: row.counts_hundredths.then_some(100),
        });
        by_profile.into_iter().chain(by_dialect).collect()
    }

    /// What a quota on `resource` caps, and how much of that one unit is.
    pub fn meter(&self, resource: &str) -> Option<(Meter, u32)> {
        if let Some((vendor, profile)) = Profile::of_resource(resource) {
            return Some((Meter { vendor, dimension: Dimension::CountOf(profile) }, 1));
        }
        self.0.iter().find_map(|row| {
            let (dimension, unit) = if row.memory == resource {
                (Dimension::Memory, row.memory_unit.get())
            } else if row.percent_of_compute() == Some(resource) {
                (Dimension::Compute, 10)
            } else if row.count == resource {
                (Dimension::Count, 1)
            } else {
                return None;
            };
            Some((Meter { vendor: row.vendor, dimension }, unit))
        })
    }

    fn of(&self, vendor: Vendor) -> impl Iterator<Item = &Dialect> {
        self.0.iter().filter(move |row| row.vendor == vendor)
    }
}

/// NVIDIA's plugin can rename the cards that it time-slices.
fn unshared(resource: &str) -> &str {
    resource.strip_suffix(".shared").unwrap_or(resource)
}

fn is_extended_resource(name: &str) -> bool {
    let is_plain = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
    };
    name.split_once('/').is_some_and(|(domain, name)| is_plain(domain) && is_plain(name))
}
