//! The cards that the scheduler gave a pod. It is written with the Binding, and again only in a resize.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Compute, Device, DeviceId, Mib, MigProfile, Place, Profile, Record};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amounts {
    #[serde(rename = "memoryMiB")]
    pub memory: Mib,
    #[serde(rename = "computeThousandths")]
    pub compute: Compute,
}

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
    /// While it is being resized: what the container is to be held to. The larger of this and its
    /// earlier size stays booked until its agent says that it is.
    #[serde(rename = "resizeTo", default, skip_serializing_if = "Option::is_none")]
    pub resize_to: Option<Amounts>,
    /// How often the scheduler has rewritten it, so that no old word of the agent's passes for new.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub revision: u32,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

impl Share {
    pub fn new(memory: Mib, compute: Compute) -> Self {
        let (ceiling, alone, profile, start, slices, resize_to, revision) = Default::default();
        Self { memory, compute, ceiling, alone, profile, start, slices, resize_to, revision }
    }

    /// What its container is to be held to.
    pub fn cap(self) -> Amounts {
        self.resize_to.unwrap_or(Amounts { memory: self.memory, compute: self.compute })
    }

    /// As it will be once its resize is over.
    pub fn resized(self) -> Self {
        let Amounts { memory, compute } = self.cap();
        Self { memory, compute, resize_to: None, ..self }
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
    pub fn shares(&self) -> impl Iterator<Item = Share> {
        self.containers.values().flatten().map(|grant| grant.share)
    }

    pub fn revision(&self) -> u32 {
        self.shares().map(|it| it.revision).max().unwrap_or(0)
    }

    pub fn is_being_resized(&self) -> bool {
        self.shares().any(|it| it.resize_to.is_some())
    }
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
        if self.shares().any(|it| it.cap().memory > it.memory || it.cap().compute > it.compute) {
            return Some("a share is to be resized to more than is booked".to_owned());
        }
        if self.shares().any(|it| it.start.is_some() && it.place().is_none_or(|it| it.mask() == 0))
        {
            return Some("a MIG instance has a start, and no profile or no slices".to_owned());
        }
        let empty = |grants: &[Grant]| {
            grants.is_empty() || grants.iter().any(|grant| grant.share.memory == Mib(0))
        };
        let (name, _) = self.containers.iter().find(|(_, grants)| empty(grants))?;
        Some(format!("container {name:?} is given no card, or no memory"))
    }
}
