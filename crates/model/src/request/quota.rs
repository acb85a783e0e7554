//! Caps on what a namespace holds, summed over cards, whichever resources its pods asked by.

use std::collections::BTreeMap;

use super::selector::Requirement;
use crate::{Profile, Vendor};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dimension {
    /// In MiB.
    Memory,
    /// In thousandths of a card.
    Compute,
    /// One for each container on each device, as Kubernetes counts a request.
    Count,
    /// The same, of one kind of MIG instance or partition.
    CountOf(Profile),
}

/// What a quota can cap. All the dialects of a vendor run up the same meters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Meter {
    pub vendor: Vendor,
    pub dimension: Dimension,
}

impl Meter {
    pub fn spell(self, amount: u128) -> String {
        match self.dimension {
            Dimension::Memory => format!("{amount} MiB"),
            Dimension::Compute => format!("{}% of a card", amount as f64 / 10.0),
            Dimension::Count if amount == 1 => "1 GPU".to_owned(),
            Dimension::Count => format!("{amount} GPUs"),
            Dimension::CountOf(profile) => format!("{amount} × {profile}"),
        }
    }
}

/// The devices that quotas tell apart.
pub type Kind = (Vendor, Option<Profile>);

/// The quota scopes that a pod is in, each with its value if it has one.
pub type Scopes = BTreeMap<String, String>;

/// Whose a pod is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct QuotaScope {
    pub namespace: String,
    pub scopes: Scopes,
    /// Its Volcano PodGroup.
    pub group: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cap {
    /// As the ResourceQuota has it.
    pub key: String,
    pub meter: Meter,
    pub limit: u128,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quota {
    pub caps: Vec<Cap>,
    /// What the namespace can always have. All that it holds beyond these is borrowed.
    pub guarantees: Vec<Cap>,
    /// It covers the pods that meet them all.
    pub rules: Vec<Requirement>,
}

impl Quota {
    pub fn is_blank(&self) -> bool {
        self.caps.is_empty() && self.guarantees.is_empty()
    }
    pub fn covers(&self, scopes: &Scopes) -> bool {
        Requirement::all_hold(&self.rules, |key| scopes.get(key).map(String::as_str))
    }
}
