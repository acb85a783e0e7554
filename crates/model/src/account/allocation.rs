//! How much of a card is taken, and how much of it a pod takes.

use std::collections::BTreeMap;

use crate::request::ask::stages;
use crate::{Assignment, Compute, Device, DeviceId, Mib, Role, Share};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Load {
    pub memory: Mib,
    pub compute: Compute,
    /// One for each container.
    pub slots: u32,
    /// Whether someone has the card to themselves.
    pub exclusive: bool,
}

impl Load {
    #[inline]
    pub fn is_idle(self) -> bool {
        self.slots == 0
    }

    /// Both at the same time.
    #[inline]
    pub fn plus(self, other: Self) -> Self {
        Self {
            memory: self.memory.saturating_add(other.memory),
            compute: self.compute.saturating_add(other.compute),
            slots: self.slots.saturating_add(other.slots),
            exclusive: self.exclusive || other.exclusive,
        }
    }

    /// One after the other.
    pub fn peak(self, other: Self) -> Self {
        Self {
            memory: self.memory.max(other.memory),
            compute: self.compute.max(other.compute),
            slots: self.slots.max(other.slots),
            exclusive: self.exclusive || other.exclusive,
        }
    }

    /// Whether `device` can carry this pod's load beside `others`, whoever came first.
    ///
    /// Slots are left out: lowering their number must not stop a pod that has one.
    #[inline]
    pub fn fits_beside(self, others: Self, device: &Device) -> bool {
        let total = self.plus(others);
        total.memory <= device.bookable()
            && total.compute <= Compute::WHOLE
            && (others.is_idle() || !total.exclusive)
    }
}

impl From<Share> for Load {
    fn from(share: Share) -> Self {
        let Share { memory, compute, .. } = share;
        Self { memory, compute, slots: 1, exclusive: share.is_exclusive() }
    }
}

/// A holder's peak load on each of its cards.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allocation(Box<[(DeviceId, Load)]>);

impl Allocation {
    /// `containers` are the pod's, in start order.
    pub fn new<'a>(
        assignment: &Assignment,
        containers: impl Iterator<Item = (&'a str, Role)> + Clone,
    ) -> Self {
        let mut by_stage = BTreeMap::<_, BTreeMap<usize, Load>>::new();
        let spans = stages(containers.clone().map(|(_, role)| role));
        for ((name, _), span) in containers.zip(spans) {
            for grant in assignment.containers.get(name).into_iter().flatten() {
                for stage in span.clone() {
                    let load = by_stage.entry(&grant.id).or_default().entry(stage).or_default();
                    *load = load.plus(grant.share.into());
                }
            }
        }
        let peak = |loads: BTreeMap<_, _>| loads.into_values().fold(Load::default(), Load::peak);
        Self(by_stage.into_iter().map(|(id, loads)| (id.clone(), peak(loads))).collect())
    }

    /// A card that both are on.
    pub fn meets(&self, other: &Self) -> Option<&DeviceId> {
        self.iter().map(|(id, _)| id).find(|id| !other.on(id).is_idle())
    }

    pub fn on(&self, device: &DeviceId) -> Load {
        self.iter().find(|(id, _)| *id == device).map(|(_, load)| load).unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&DeviceId, Load)> {
        self.0.iter().map(|(id, load)| (id, *load))
    }
}

impl FromIterator<(DeviceId, Load)> for Allocation {
    fn from_iter<T: IntoIterator<Item = (DeviceId, Load)>>(loads: T) -> Self {
        Self(loads.into_iter().collect())
    }
}
