//! The cards that the scheduler gave a pod. It is written once, with the Binding.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Compute, Device, DeviceId, Mib, MigProfile, Place, Profile, Record};

/// An amount of one card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    #[serde(rename = "memoryMiB")]
    pub memory: Mib,
    #[serde(rename = "computeThousandths")]
    pub compute: Compute,
    /// The most compute that it may use of an otherwise idle card, if that is not all.
    #[serde(rename = "ceilingThousandths", default, skip_serializing_if = "Option::is_none")]
    pub ceiling: Option<Compute>,
    /// Whether it keeps everyone else off the card, though it takes only a part.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub alone: bool,
    /// That of its MIG instance or partition, which a quota can cap.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
    /// For an instance that is cut for the pod: its first memory slice, and how many it has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slices: Option<u8>,
}

impl Share {
    pub fn new(memory: Mib, compute: Compute) -> Self {
        Self {
            memory,
            compute,
            ceiling: None,
            alone: false,
            profile: None,
            start: None,
            slices: None,
        }
    }

    /// An instance that is cut for the pod.
    pub fn cut(MigProfile { name, memory, compute, slices, .. }: &MigProfile, start: u8) -> Self {
        let (profile, start, slices) = (Some(*name), Some(start), Some(*slices));
        Self { profile, start, slices, ..Self::new(*memory, *compute) }
    }

    #[inline]
    pub fn place(self) -> Option<Place> {
        Some(Place { start: self.start?, slices: self.slices?, profile: self.profile? })
    }

    pub fn whole(device: &Device) -> Self {
        Self { profile: device.profile(), ..Self::new(device.memory, Compute::WHOLE) }
    }

    /// Whether it keeps everyone else off the card.
    pub fn is_exclusive(self) -> bool {
        self.alone || self.compute >= Compute::WHOLE
    }

    /// A whole card has nothing to hold, and a MIG instance or a partition holds itself.
    pub fn needs_limiter(self, device: &Device) -> bool {
        let is_part = self.memory < device.memory || self.compute < Compute::WHOLE;
        !device.is_instance() && self.start.is_none() && is_part
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub id: DeviceId,
    #[serde(flatten)]
    pub share: Share,
}

/// Keyed by name, because an injected sidecar shifts every position.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub containers: BTreeMap<String, Vec<Grant>>,
}

impl Assignment {
    /// The instances that are cut for the pod. One that several containers have in turn comes once.
    pub fn cuts(&self) -> impl Iterator<Item = (&Grant, Place)> {
        let grants = self.containers.values().flatten();
        let cuts = grants.filter_map(|grant| Some((grant, grant.share.place()?)));
        cuts.unique_by(|(grant, place)| (&grant.id, *place))
    }
}

impl Record for Assignment {
    const NAME: &'static str = "aliquot.dev/assignment";
    const VERSION: u32 = 1;

    fn flaw(&self) -> Option<String> {
        let mut shares = self.containers.values().flatten().map(|grant| grant.share);
        if shares.any(|it| it.start.is_some() && it.place().is_none_or(|it| it.mask() == 0)) {
            return Some("a MIG instance has a start, and no profile or no slices".to_owned());
        }
        let empty = |grants: &[Grant]| {
            grants.is_empty() || grants.iter().any(|grant| grant.share.memory == Mib(0))
        };
        let (name, _) = self.containers.iter().find(|(_, grants)| empty(grants))?;
        Some(format!("container {name:?} is given no card, or no memory"))
    }
}
