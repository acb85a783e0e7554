//! What a pod asks for, whichever dialect it was written in.

use std::ops::Range;

use crate::{Compute, Constraints, Host, Instances, Mib, Profile, QuotaScope, Vendor};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Memory {
    Amount(Mib),
    /// Of whichever card is chosen, from 1 to 100.
    Percent(u8),
}

impl Memory {
    pub const ALL: Self = Self::Percent(100);

    /// What it comes to on a card of this size.
    #[inline]
    pub fn of(self, card: Mib) -> Mib {
        match self {
            Self::Amount(amount) => amount,
            Self::Percent(percent) => card.percent(percent),
        }
    }
}

/// `count` distinct cards, and the same amounts of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ask {
    pub vendor: Vendor,
    /// For a MIG instance or a partition that is asked for by name.
    pub profile: Option<Profile>,
    pub count: u32,
    pub memory: Memory,
    pub compute: Compute,
    /// The most compute that it may use of an otherwise idle card, if that is not all.
    pub ceiling: Option<Compute>,
    /// Whether it takes the same card as the pod's other asks that have this set.
    pub on_pods_card: bool,
    /// Whether it is only a count, which the administrator's defaults have made a share.
    pub is_by_default: bool,
}

impl Ask {
    pub fn whole(vendor: Vendor, profile: Option<Profile>, count: u32) -> Self {
        let (memory, compute) = (Memory::ALL, Compute::WHOLE);
        Self {
            vendor,
            profile,
            count,
            memory,
            compute,
            ceiling: None,
            on_pods_card: false,
            is_by_default: false,
        }
    }

    pub fn is_whole(&self) -> bool {
        self.memory == Memory::ALL && self.compute == Compute::WHOLE
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// An init container with `restartPolicy: Always`: it runs from its turn to the end.
    Sidecar,
    App,
    /// It runs to completion, beside only the sidecars before it.
    Init,
}

impl Role {
    pub fn is_init(self) -> bool {
        self == Self::Init
    }
}

/// The stages of a pod's life in which each container runs, given the roles in start order.
///
/// Each plain init container is a stage, and the app containers together are the last. A pod
/// uses its busiest stage, which is Kubernetes' own rule for CPU and memory.
pub fn stages(roles: impl Iterator<Item = Role> + Clone) -> impl Iterator<Item = Range<usize>> {
    let last = roles.clone().filter(|role| role.is_init()).count();
    let mut next = 0;
    roles.map(move |role| match role {
        Role::Init => {
            next += 1;
            next - 1..next
        }
        Role::Sidecar => next..last + 1,
        Role::App => last..last + 1,
    })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContainerAsk {
    pub container: String,
    pub role: Role,
    pub ask: Ask,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    /// In the order in which their containers start.
    pub asks: Vec<ContainerAsk>,
    pub constraints: Constraints,
    pub scope: QuotaScope,
    /// What the whole pod requests.
    pub host: Host,
}

impl Request {
    pub fn is_empty(&self) -> bool {
        self.asks.is_empty()
    }

    pub fn wants(&self, vendor: Vendor) -> bool {
        self.asks.iter().any(|each| each.ask.vendor == vendor)
    }

    /// Whether only a MIG instance will do for `ask`, which is one of its own.
    pub fn needs_mig(&self, ask: &Ask) -> bool {
        ask.vendor == Vendor::Nvidia
            && (ask.profile.is_some() || self.constraints.instances == Instances::Only)
    }

    pub fn vendor_of(&self, container: &str) -> Option<Vendor> {
        self.asks.iter().find(|each| each.container == container).map(|each| each.ask.vendor)
    }

    pub fn containers(&self) -> impl Iterator<Item = (&str, Role)> + Clone {
        self.asks.iter().map(|each| (each.container.as_str(), each.role))
    }
}

#[cfg(test)]
mod tests {
    use super::Role::{App, Init, Sidecar};
    use super::*;

    #[test]
    fn a_sidecar_runs_beside_everything_that_starts_after_it() {
        let spans: Vec<_> = stages([Init, Sidecar, Init, Sidecar, App, App].into_iter()).collect();
        assert_eq!(spans, [0..1, 1..3, 1..2, 2..3, 2..3, 2..3]);
    }
}
