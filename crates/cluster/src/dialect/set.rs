//! The dialects in use, as the administrator has named them.

use std::collections::BTreeSet;

use aliquot_model::config::Requests;
use aliquot_model::request::quota::Kind;
use aliquot_model::{Compute, Device, Dimension, Meter, Profile, Vendor};

use super::table::{self, Dialect, Peer};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadRequests {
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
pub struct Dialects(pub(super) Vec<Dialect>);

impl Default for Dialects {
    fn default() -> Self {
        Self(table::stock())
    }
}

impl Dialects {
    pub fn new(requests: &Requests) -> Result<Self, BadRequests> {
        let mut rows = table::stock();
        for row in rows.iter_mut().filter(|it| (it.peer, it.vendor) == (Peer::Hami, Vendor::Nvidia))
        {
            row.default_memory = Some(requests.default_memory).filter(|it| !it.is_zero());
            row.default_compute = Compute::from_percent(requests.default_cores.min(100));
        }
        for (resource, factor) in &requests.memory_factors {
            let row = rows.iter_mut().find(|row| row.memory == *resource);
            row.ok_or_else(|| BadRequests::NotMemory(resource.clone()))?.memory_unit = *factor;
        }
        for (stock, name) in &requests.rename {
            if !rows.iter().flat_map(Dialect::resources).any(|known| known == stock) {
                return Err(BadRequests::Unknown(stock.clone()));
            }
            if !is_extended_resource(name) {
                return Err(BadRequests::Malformed(name.clone()));
            }
        }
        rows.retain(|row| match row.peer {
            Peer::Hami => true,
            Peer::Volcano => requests.volcano,
            Peer::Tkestack => requests.tkestack,
        });
        let mut seen = BTreeSet::new();
        for name in rows.iter_mut().flat_map(Dialect::resources_mut) {
            if let Some(new) = requests.rename.get(name) {
                name.clone_from(new);
            }
            if !seen.insert(name.clone()) || Profile::of_resource(name).is_some() {
                return Err(BadRequests::Twice(name.clone()));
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

    /// The resources that only Aliquot can count, and that kube-scheduler must leave to us.
    pub fn amounts(&self, vendor: Vendor) -> impl Iterator<Item = &str> {
        self.of(vendor).flat_map(|row| row.resources().skip(1))
    }

    /// Every resource by which a pod can come to hold `device`.
    pub fn counted(&self, device: &Device) -> Vec<Counted> {
        let profile = device.offered_profile();
        let of_profile = |name: Profile, most| Counted {
            resource: name.resource(device.vendor),
            units: None,
            most,
        };
        let to_cut = device.slicing.iter().flat_map(|it| &it.profiles);
        let by_profile = profile.map(|it| of_profile(it, u32::MAX));
        let by_profile =
            by_profile.into_iter().chain(to_cut.map(|it| of_profile(it.name, it.limit.into())));
        let rows = self.0.iter().filter(|row| device.is_counted_as(row.vendor, None));
        let by_dialect = rows.map(|row| Counted {
            resource: row.count.clone(),
            units: row.counts_hundredths.then_some(100),
            most: u32::MAX,
        });
        by_profile.chain(by_dialect).collect()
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

    pub(super) fn of(&self, vendor: Vendor) -> impl Iterator<Item = &Dialect> {
        self.0.iter().filter(move |row| row.vendor == vendor)
    }
}

/// What one device adds to a resource that the kubelet counts.
#[derive(Debug, PartialEq, Eq)]
pub struct Counted {
    pub resource: String,
    /// `None` for one unit for each container that the device can take.
    pub units: Option<u32>,
    /// The most containers that can have the device by this resource, however many slots it has.
    pub most: u32,
}

/// NVIDIA's plugin can rename the cards that it time-slices.
pub fn unshared(resource: &str) -> &str {
    resource.strip_suffix(".shared").unwrap_or(resource)
}

pub fn is_extended_resource(name: &str) -> bool {
    let is_plain = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
    };
    name.split_once('/').is_some_and(|(domain, name)| is_plain(domain) && is_plain(name))
}
