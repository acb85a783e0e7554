//! Decides whether a card can take one more share, and what the share comes to there.

use crate::assignment::Share;
use crate::books::{Card, NodeBook};
use crate::inventory::{Device, Health, Mode, Vendor};
use crate::load::Load;
use crate::request::{Ask, Memory, Request};
use crate::units::{Compute, Mib};
use crate::wishes::{Instances, Wishes};

/// The first rule that a share breaks. A later one is nearer to fitting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Obstacle {
    Kind,
    Unselected,
    Mode,
    Health,
    Size,
    Memory,
    Compute,
    InUse,
    Slots,
    Sibling,
}

/// `beside` is what the pod itself runs on the card at the same time as `ask`.
pub(super) fn fit(
    request: &Request,
    ask: &Ask,
    book: &NodeBook,
    card: &Card,
    beside: Load,
) -> Result<Share, Obstacle> {
    let (wishes, device) = (&request.wishes, &card.device);
    if !is_of_kind(wishes, ask, device) {
        return Err(Obstacle::Kind);
    }
    if wishes.list_against(device).is_some() {
        return Err(Obstacle::Unselected);
    }
    let (share, load) = (share(wishes, ask, card), card.load.plus(beside));
    let (after, foreign) = (load.plus(share.into()), device.taken_by_others());
    let is_offered = match device.mode {
        Mode::Shared => true,
        Mode::Whole => share.is_exclusive(),
        Mode::Mig | Mode::Host | Mode::Dra | Mode::Draining | Mode::Unknown => false,
    };
    Err(if !is_offered {
        Obstacle::Mode
    } else if device.health != Health::Healthy {
        Obstacle::Health
    } else if need(ask, card) > device.memory {
        Obstacle::Size
    } else if share.memory > free(device, load) {
        Obstacle::Memory
    // A share that reserves no compute lives on what is left, so something must be left.
    } else if after.compute > Compute::WHOLE || load.compute >= Compute::WHOLE {
        Obstacle::Compute
    } else if after.exclusive && !(load.is_idle() && foreign.is_zero()) {
        Obstacle::InUse
    } else if after.slots > device.slots {
        Obstacle::Slots
    } else if wishes.apart && book.has_sibling_on(&device.id, &request.tenant) {
        Obstacle::Sibling
    } else {
        return Ok(share);
    })
}

fn is_of_kind(wishes: &Wishes, ask: &Ask, device: &Device) -> bool {
    let is_offered_so = device.offered_profile() == ask.profile;
    device.vendor == ask.vendor
        && match wishes.instances {
            _ if ask.profile.is_some() || ask.vendor != Vendor::Nvidia => is_offered_so,
            Instances::Only => device.is_instance(),
            Instances::Never => !device.is_instance(),
            _ if ask.memory == Memory::ALL || !device.is_instance() => is_offered_so,
            // Under the strategy `single` a count means an instance.
            Instances::WhereAllowed => device.takes_shares || ask.is_by_default && is_offered_so,
            Instances::AsLastResort => true,
        }
}

/// The least memory that will do. A percentage is of a whole card, also where that is cut.
pub(super) fn need(ask: &Ask, card: &Card) -> Mib {
    ask.memory.of(if ask.memory == Memory::ALL { card.device.memory } else { card.uncut })
}

/// The largest share that the card has room for. Overcommit never makes one share exceed what is there.
pub(super) fn free(device: &Device, load: Load) -> Mib {
    let unbooked = device.bookable().saturating_sub(load.memory);
    unbooked.min(device.memory).saturating_sub(device.taken_by_others())
}

/// The largest share that a new pod could get of the card. `None` if it can get nothing.
pub fn room(Card { device, load, .. }: &Card) -> Option<(Mib, Compute)> {
    let is_offered = match device.mode {
        Mode::Shared => true,
        Mode::Whole => device.taken_by_others().is_zero(),
        Mode::Mig | Mode::Host | Mode::Dra | Mode::Draining | Mode::Unknown => false,
    };
    let is_open = device.health == Health::Healthy && load.slots < device.slots && !load.exclusive;
    let (memory, compute) = (free(device, *load), Compute::WHOLE.saturating_sub(load.compute));
    (is_offered && is_open && !memory.is_zero() && compute > Compute::NONE)
        .then_some((memory, compute))
}

pub(super) fn share(wishes: &Wishes, ask: &Ask, card: &Card) -> Share {
    if card.device.is_instance() {
        return Share::whole(&card.device);
    }
    let alone = wishes.exclusive && ask.compute < Compute::WHOLE;
    let (memory, profile) = (need(ask, card), card.device.profile);
    Share { memory, compute: ask.compute, ceiling: ask.ceiling, alone, profile }
}
