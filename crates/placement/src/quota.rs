//! What is left of a namespace's quotas.

use std::collections::BTreeMap;
use std::fmt;

use aliquot_model::account::holder::Charge;
use aliquot_model::request::quota::{Kind, Scopes};
use aliquot_model::{Ask, Cap, Compute, Dimension, Load, Meter, Profile, Quota};

/// Sums of loads, which are wide enough to be undone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sums {
    memory: u128,
    compute: u128,
    count: u128,
}

impl From<Load> for Sums {
    fn from(Load { memory, compute, slots, .. }: Load) -> Self {
        Self { memory: memory.0.into(), compute: compute.0.into(), count: slots.into() }
    }
}

/// What is left of one cap, or of one guarantee.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allowance {
    /// The name of its ResourceQuota.
    pub quota: String,
    pub cap: Cap,
    pub spent: u128,
    /// The profiles that have caps of their own, and so are not counted as GPUs too.
    apart: Vec<Profile>,
}

impl Allowance {
    pub fn meter(&self) -> Meter {
        self.cap.meter
    }

    /// What `load` on a device of this kind runs up.
    pub(crate) fn read(&self, kind: Kind, load: Load) -> u128 {
        self.read_sums(kind, load.into())
    }

    /// What a holder runs up.
    pub(crate) fn read_charge(&self, charge: &Charge) -> u128 {
        charge.0.iter().map(|(kind, load)| self.read(*kind, *load)).sum()
    }

    /// Whether `ask` runs up anything, whichever card it gets.
    pub(crate) fn measures(&self, ask: &Ask) -> bool {
        let compute = if ask.compute == Compute::NONE { 0 } else { 1 };
        self.read_sums((ask.vendor, ask.profile), Sums { memory: 1, compute, count: 1 }) > 0
    }

    fn read_sums(&self, (vendor, profile): Kind, sums: Sums) -> u128 {
        match self.cap.meter.dimension {
            _ if vendor != self.cap.meter.vendor => 0,
            Dimension::Memory => sums.memory,
            Dimension::Compute => sums.compute,
            Dimension::Count if profile.is_some_and(|it| self.apart.contains(&it)) => 0,
            Dimension::CountOf(capped) if profile != Some(capped) => 0,
            Dimension::Count | Dimension::CountOf(_) => sums.count,
        }
    }

    fn left(&self) -> u128 {
        self.cap.limit.saturating_sub(self.spent)
    }

    /// No compute also keeps out the pods that reserve none, as they would use some all the same.
    pub fn admits(&self, need: u128) -> bool {
        let Cap { meter, limit, .. } = self.cap;
        need <= self.left() && (limit > 0 || meter.dimension != Dimension::Compute)
    }

    /// Why a pod that is booked already, with `charge`, should not have been.
    pub(crate) fn overdraft(mut self, charge: &Charge) -> Option<OverQuota> {
        let need = self.read_charge(charge);
        self.spent = self.spent.saturating_sub(need);
        (need > self.left()).then(|| self.refusal(Some(need)))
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
        let Allowance { quota, cap: Cap { key, meter, limit }, .. } = &self.allowance;
        if *limit == 0 {
            let what = match meter.dimension {
                Dimension::CountOf(profile) => profile.resource(meter.vendor),
                _ => format!("{} GPU", meter.vendor),
            };
            return write!(f, "quota {quota:?} allows no {what}, as its {key} is 0");
        }
        let need = self.need.map_or("more".to_owned(), |need| meter.spell(need));
        let (left, limit) = (meter.spell(self.allowance.left()), meter.spell(*limit));
        write!(f, "quota {quota:?} has {left} left, of {limit} ({key}), and the pod needs {need}")
    }
}

/// Picks a quota's caps or its guarantees.
pub(crate) type Side = fn(&Quota) -> &[Cap];
pub(crate) const CAPS: Side = |quota| &quota.caps;
pub(crate) const GUARANTEES: Side = |quota| &quota.guarantees;

/// One namespace's quotas and what its pods hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct QuotaUsage {
    pub quotas: BTreeMap<String, Quota>,
    /// With no zeroes, so that equal allocations give equal accounts.
    spent: BTreeMap<Scopes, BTreeMap<Kind, Sums>>,
}

impl QuotaUsage {
    pub fn is_blank(&self) -> bool {
        self.quotas.is_empty() && self.spent.is_empty()
    }

    /// `operation` adds the charge or takes it away.
    pub fn post(&mut self, scopes: &Scopes, charge: &Charge, operation: fn(u128, u128) -> u128) {
        if !self.spent.contains_key(scopes) {
            self.spent.insert(scopes.clone(), Default::default());
        }
        let Some(by_kind) = self.spent.get_mut(scopes) else { return };
        for (kind, load) in &charge.0 {
            let (sums, more) = (by_kind.entry(*kind).or_default(), Sums::from(*load));
            sums.memory = operation(sums.memory, more.memory);
            sums.compute = operation(sums.compute, more.compute);
            sums.count = operation(sums.count, more.count);
        }
        by_kind.retain(|_, sums| *sums != Sums::default());
        self.spent.retain(|_, by_kind| !by_kind.is_empty());
    }

    /// Those of the quotas that cover a pod in `scopes`, or with `None` those of them all.
    pub fn allowances(&self, scopes: Option<&Scopes>, side: Side) -> Vec<Allowance> {
        let quotas =
            || self.quotas.iter().filter(|(_, quota)| scopes.is_none_or(|it| quota.covers(it)));
        let profile = |cap: &Cap| match cap.meter.dimension {
            Dimension::CountOf(profile) => Some(profile),
            _ => None,
        };
        let apart: Vec<_> = quotas().flat_map(|it| side(it.1)).filter_map(profile).collect();
        let mut allowances = Vec::new();
        for (name, quota) in quotas() {
            for cap in side(quota) {
                let (quota_name, cap, apart) = (name.clone(), cap.clone(), apart.clone());
                let blank = Allowance { quota: quota_name, cap, spent: 0, apart };
                let covered = self.spent.iter().filter(|(scopes, _)| quota.covers(scopes));
                let held = covered.flat_map(|(_, by_kind)| by_kind);
                let spent = held.map(|(kind, sums)| blank.read_sums(*kind, *sums)).sum();
                allowances.push(Allowance { spent, ..blank });
            }
        }
        allowances
    }
}
