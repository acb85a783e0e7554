//! Caps on what a namespace holds, summed over cards. Kubernetes stores them, and ignores them.

use std::collections::BTreeMap;
use std::fmt;

use crate::inventory::Vendor;
use crate::load::Load;
use crate::requirement::Requirement;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dimension {
    /// In MiB.
    Memory,
    /// In thousandths of a card.
    Compute,
}

/// What a quota can cap. All the dialects of a vendor run up the same meters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Meter {
    pub vendor: Vendor,
    pub dimension: Dimension,
}

impl Meter {
    const ALL: [Self; 4] = [
        Self { vendor: Vendor::Nvidia, dimension: Dimension::Memory },
        Self { vendor: Vendor::Nvidia, dimension: Dimension::Compute },
        Self { vendor: Vendor::Amd, dimension: Dimension::Memory },
        Self { vendor: Vendor::Amd, dimension: Dimension::Compute },
    ];

    pub fn read(self, load: Load) -> u128 {
        match self.dimension {
            Dimension::Memory => load.memory.0.into(),
            Dimension::Compute => load.compute.0.into(),
        }
    }

    fn spell(self, amount: u128) -> String {
        match self.dimension {
            Dimension::Memory => format!("{amount} MiB"),
            Dimension::Compute => format!("{}% of a card", amount / 10),
        }
    }
}

/// The quota scopes that a pod is in, each with its value if it has one.
pub type Scopes = BTreeMap<String, String>;

/// Whose a pod is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tenant {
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
    /// It covers the pods that meet them all.
    pub rules: Vec<Requirement>,
}

impl Quota {
    fn covers(&self, scopes: &Scopes) -> bool {
        Requirement::all_hold(&self.rules, |key| scopes.get(key).map(String::as_str))
    }
}

/// What is left of one cap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allowance {
    quota: String,
    cap: Cap,
    left: u128,
}

impl Allowance {
    pub fn meter(&self) -> Meter {
        self.cap.meter
    }

    /// A cap of 0 also keeps out the pods that reserve none, as they would use some all the same.
    pub fn admits(&self, need: u128) -> bool {
        need <= self.left && self.cap.limit > 0
    }

    pub fn refusal(&self, need: Option<u128>) -> OverQuota {
        OverQuota { allowance: self.clone(), need }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OverQuota {
    allowance: Allowance,
    /// `None` if it depends on how the containers are spread over cards.
    need: Option<u128>,
}

impl fmt::Display for OverQuota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Allowance { quota, cap: Cap { key, meter, limit }, left } = &self.allowance;
        if *limit == 0 {
            return write!(f, "quota {quota:?} allows no {} GPU, as its {key} is 0", meter.vendor);
        }
        let need = self.need.map_or("more".to_owned(), |need| meter.spell(need));
        let (left, limit) = (meter.spell(*left), meter.spell(*limit));
        write!(f, "quota {quota:?} has {left} left, of {limit} ({key}), and the pod needs {need}")
    }
}

/// What one pod runs up on each meter.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Charge([u64; Meter::ALL.len()]);

impl Charge {
    pub fn add(&mut self, vendor: Vendor, load: Load) {
        for (meter, sum) in Meter::ALL.iter().zip(&mut self.0).filter(|it| it.0.vendor == vendor) {
            *sum = sum.saturating_add(meter.read(load).try_into().unwrap_or(u64::MAX));
        }
    }
}

/// One namespace's quotas and what its pods hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Account {
    pub quotas: BTreeMap<String, Quota>,
    /// With no zeroes, so that equal holdings give equal accounts.
    spent: BTreeMap<Scopes, [u128; Meter::ALL.len()]>,
}

impl Account {
    pub fn is_blank(&self) -> bool {
        self.quotas.is_empty() && self.spent.is_empty()
    }

    /// `operation` adds the charge or takes it away.
    pub fn post(&mut self, scopes: &Scopes, charge: &Charge, operation: fn(u128, u128) -> u128) {
        if !self.spent.contains_key(scopes) {
            self.spent.insert(scopes.clone(), Default::default());
        }
        for (spent, amount) in self.spent.get_mut(scopes).into_iter().flatten().zip(charge.0) {
            *spent = operation(*spent, amount.into());
        }
        self.spent.retain(|_, spent| spent.iter().any(|it| *it > 0));
    }

    pub fn allowances(&self, scopes: &Scopes) -> Vec<Allowance> {
        let mut allowances = Vec::new();
        for (name, quota) in self.quotas.iter().filter(|(_, quota)| quota.covers(scopes)) {
            for cap in &quota.caps {
                let covered = self.spent.iter().filter(|(scopes, _)| quota.covers(scopes));
                let counted = covered.flat_map(|(_, spent)| Meter::ALL.iter().zip(spent));
                let counted = counted.filter(|(meter, _)| **meter == cap.meter);
                let left = cap.limit.saturating_sub(counted.map(|(_, spent)| spent).sum());
                allowances.push(Allowance { quota: name.clone(), cap: cap.clone(), left });
            }
        }
        allowances
    }
}
