//! What a pod asks for, whichever dialect it was written in.

use std::ops::Range;

use crate::assignment::Share;
use crate::inventory::{Device, Vendor};
use crate::profile::Profile;
use crate::units::{Compute, Mib};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Amount(Mib),
    /// Of whichever card is chosen, from 1 to 100.
    Percent(u8),
}

impl Memory {
    pub const ALL: Self = Self::Percent(100);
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
}

impl Ask {
    pub fn whole(vendor: Vendor, profile: Option<Profile>, count: u32) -> Self {
        Self { vendor, profile, count, memory: Memory::ALL, compute: Compute::WHOLE }
    }

    /// Whether `device` is of the kind that is asked for.
    pub fn is_for(&self, device: &Device) -> bool {
        device.vendor == self.vendor && device.offered_profile() == self.profile
    }

    /// What it comes to on `device`.
    pub fn share_of(&self, device: &Device) -> Share {
        let memory = match self.memory {
            Memory::Amount(amount) => amount,
            Memory::Percent(percent) => device.memory.percent(percent),
        };
        Share { memory, compute: self.compute }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// An init container with `restartPolicy: Always`: it runs from its turn to the end.
    Sidecar,
    App,
    /// It runs to completion, beside only the sidecars before it.
    Init,
}

/// The stages of a pod's life in which each container runs, given the roles in start order.
///
/// Each plain init container is a stage, and the app containers together are the last. A pod
/// uses its busiest stage, which is Kubernetes' own rule for CPU and memory.
pub fn stages(roles: impl Iterator<Item = Role> + Clone) -> impl Iterator<Item = Range<usize>> {
    let last = roles.clone().filter(|role| *role == Role::Init).count();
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

/// A pod's asks, in the order in which its containers start.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    pub asks: Vec<ContainerAsk>,
}

impl Request {
    pub fn is_empty(&self) -> bool {
        self.asks.is_empty()
    }

    pub fn wants(&self, vendor: Vendor) -> bool {
        self.asks.iter().any(|each| each.ask.vendor == vendor)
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
