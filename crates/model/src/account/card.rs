//! One device in a node's account, and the room that is left on it.

use super::claim;
use crate::{Compute, Device, Health, Load, Mib, MigProfile, Mode, Place, Slicing};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    pub device: Device,
    pub load: Load,
    /// The instances that it has or is to have, whether they are pods' or not.
    pub places: Vec<Place>,
    /// The memory of the card that a MIG instance is cut from, and else the device's own.
    pub uncut: Mib,
    /// See [`Topology::ties`]. A card that is in use has none left to break.
    pub ties: u64,
}

impl Card {
    /// The largest share that there is memory for beside `load`. Overcommit never makes one share
    /// exceed what is there.
    #[inline]
    pub fn free_memory(&self, load: Load) -> Mib {
        let unbooked = self.device.bookable().saturating_sub(load.memory);
        unbooked.min(self.device.memory).saturating_sub(self.device.taken_by_others())
    }

    /// The largest share that a new pod or claim could get. `None` if it can get nothing.
    #[inline]
    pub fn room(&self) -> Option<(Mib, Compute)> {
        let Self { device, load, .. } = self;
        let (memory, most_holders) = match device.mode {
            Mode::Dra => {
                (claim::capacity(device, true)?.saturating_sub(load.memory), device.claims)
            }
            Mode::Whole if !device.taken_by_others().is_zero() => return None,
            Mode::Auto if load.cuts > 0 => return None,
            Mode::Shared | Mode::Whole | Mode::Auto => (self.free_memory(*load), device.slots),
            Mode::Mig | Mode::Host | Mode::Draining | Mode::Unknown => return None,
        };
        let is_open =
            device.health == Health::Healthy && load.slots < most_holders && !load.exclusive;
        let compute = Compute::WHOLE.saturating_sub(load.compute);
        (is_open && !memory.is_zero() && compute > Compute::NONE).then_some((memory, compute))
    }

    /// How it can be cut, if Aliquot cuts it.
    #[inline]
    pub fn slicing(&self) -> Option<&Slicing> {
        self.device
            .slicing
            .as_deref()
            .filter(|_| matches!(self.device.mode, Mode::Mig | Mode::Auto))
    }

    /// The profiles that could be cut now, the smallest first, each with how many of it.
    pub fn room_for_instances(&self) -> impl Iterator<Item = (&MigProfile, usize)> {
        let Self { device, load, places, .. } = self;
        let is_open = device.health == Health::Healthy
            && !load.has_shares()
            && device.taken_by_others().is_zero();
        let slots = if is_open { device.slots.saturating_sub(load.slots) as usize } else { 0 };
        let profiles = self.slicing().into_iter().flat_map(|it| &it.profiles);
        profiles.map(move |it| (it, it.room(places).min(slots))).filter(|(_, room)| *room > 0)
    }
}
