//! How much of a card is taken, and how much of it a pod takes.

use std::collections::BTreeMap;

use crate::request::ask::stages;
use crate::{Assignment, Compute, Device, DeviceId, Mib, Place, Role, Share};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Load {
    pub memory: Mib,
    pub compute: Compute,
    /// One for each container, or for each instance that is cut.
    pub slots: u32,
    /// How many of those are instances.
    pub cuts: u16,
    /// Whether someone has the card to themselves.
    pub exclusive: bool,
}

impl Load {
    #[inline]
    pub fn is_idle(self) -> bool {
        self.slots == 0
    }

    /// Whether anyone needs the card with MIG off.
    #[inline]
    pub fn has_shares(self) -> bool {
        self.slots > self.cuts.into()
    }

    /// Both at the same time.
    #[inline]
    pub fn plus(self, other: Self) -> Self {
        Self {
            memory: self.memory.saturating_add(other.memory),
            compute: self.compute.saturating_add(other.compute),
            slots: self.slots.saturating_add(other.slots),
            cuts: self.cuts.saturating_add(other.cuts),
            exclusive: self.exclusive || other.exclusive,
        }
    }

    /// One after the other.
    pub fn peak(self, other: Self) -> Self {
        Self {
            memory: self.memory.max(other.memory),
            compute: self.compute.max(other.compute),
            slots: self.slots.max(other.slots),
            cuts: self.cuts.max(other.cuts),
            exclusive: self.exclusive || other.exclusive,
        }
    }

    /// Whether `device` can carry this pod's load beside `others`, whoever came first.
    ///
    /// Slots are left out: lowering their number must not stop a pod that has one. So are the
    /// places of instances, which [`Allocation`] has.
    #[inline]
    pub fn fits_beside(self, others: Self, device: &Device) -> bool {
        let total = self.plus(others);
        if total.cuts > 0 {
            return !total.has_shares();
        }
        total.memory <= device.bookable()
            && total.compute <= Compute::WHOLE
            && (others.is_idle() || !total.exclusive)
    }
}

impl From<Share> for Load {
    fn from(share: Share) -> Self {
        let Share { memory, compute, .. } = share;
        let cuts = share.start.is_some().into();
        Self { memory, compute, slots: 1, cuts, exclusive: share.is_exclusive() }
    }
}

/// A holder's peak load on each of its cards.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allocation {
    loads: Box<[(DeviceId, Load)]>,
    /// The instances that are cut for it. It has them all for as long as it lasts.
    places: Box<[(DeviceId, Place)]>,
}

impl Allocation {
    /// `containers` are the pod's, in start order.
    pub fn new<'a>(
        assignment: &Assignment,
        containers: impl Iterator<Item = (&'a str, Role)> + Clone,
    ) -> Self {
        let mut by_stage = BTreeMap::<_, BTreeMap<usize, Load>>::new();
        let spans = stages(containers.clone().map(|(_, role)| role));
        for ((name, _), span) in containers.zip(spans) {
            let grants = assignment.containers.get(name).into_iter().flatten();
            for grant in grants.filter(|it| it.share.start.is_none()) {
                for stage in span.clone() {
                    let load = by_stage.entry(&grant.id).or_default().entry(stage).or_default();
                    *load = load.plus(grant.share.into());
                }
            }
        }
        let peak = |loads: BTreeMap<_, _>| loads.into_values().fold(Load::default(), Load::peak);
        let mut loads: BTreeMap<_, _> =
            by_stage.into_iter().map(|(id, it)| (id, peak(it))).collect();
        let mut places = Vec::new();
        for (grant, place) in assignment.cuts() {
            let load = loads.entry(&grant.id).or_default();
            *load = load.plus(grant.share.into());
            places.push((grant.id.clone(), place));
        }
        let loads = loads.into_iter().map(|(id, load)| (id.clone(), load)).collect();
        Self { loads, places: places.into() }
    }

    pub fn places(&self) -> impl Iterator<Item = (&DeviceId, Place)> {
        self.places.iter().map(|(id, place)| (id, *place))
    }

    pub fn places_on(&self, card: &DeviceId) -> impl Iterator<Item = Place> {
        self.places().filter(move |(id, _)| *id == card).map(|(_, place)| place)
    }

    /// Whether its instances on `card` can be there beside `others`.
    pub fn has_places_beside(&self, card: &Device, others: impl Iterator<Item = Place>) -> bool {
        let mut own = self.places_on(&card.id).peekable();
        let mut taken: Vec<_> = own.peek().map(|_| others.collect()).unwrap_or_default();
        own.all(|place| {
            // A card that Aliquot no longer cuts keeps the instances that it has.
            let is_free = match card.slicing.as_ref().filter(|it| it.admits(place, &[])) {
                Some(slicing) => slicing.admits(place, &taken),
                None => taken.iter().all(|it| !it.overlaps(place)),
            };
            taken.push(place);
            is_free
        })
    }

    /// A card that both are on.
    pub fn meets(&self, other: &Self) -> Option<&DeviceId> {
        self.iter().map(|(id, _)| id).find(|id| !other.on(id).is_idle())
    }

    pub fn on(&self, device: &DeviceId) -> Load {
        self.iter().find(|(id, _)| *id == device).map(|(_, load)| load).unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&DeviceId, Load)> {
        self.loads.iter().map(|(id, load)| (id, *load))
    }
}

impl FromIterator<(DeviceId, Load)> for Allocation {
    fn from_iter<T: IntoIterator<Item = (DeviceId, Load)>>(loads: T) -> Self {
        Self { loads: loads.into_iter().collect(), places: Box::default() }
    }
}
