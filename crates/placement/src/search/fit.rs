//! Decides whether a card can take one more share, and what the share comes to there.

use aliquot_model::account::claim::is_shareable;
use aliquot_model::{
    Ask, Card, Compute, Constraints, Device, Health, Instances, Load, Memory, Mib, Mode,
    NodeAccount, Request, Share, Vendor,
};

/// The first rule that a share breaks. A later one is nearer to fitting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    Kind,
    Unselected,
    Mode,
    Health,
    /// No MIG profile is that large.
    Profile,
    Size,
    /// It needs MIG on, and others need it off, or the other way round.
    Uncut,
    Cut,
    Slices,
    Memory,
    Compute,
    InUse,
    Slots,
    Sibling,
}

/// `beside` is what the pod itself runs on the card at the same time as `ask`.
pub fn fit(
    request: &Request,
    ask: &Ask,
    account: &NodeAccount,
    card: &Card,
    beside: Load,
) -> Result<Share, Obstacle> {
    let (constraints, device) = (&request.constraints, &card.device);
    if !is_of_kind(constraints, ask, device) {
        return Err(Obstacle::Kind);
    }
    if constraints.list_against(device).is_some() {
        return Err(Obstacle::Unselected);
    }
    let (share, load) = (share(constraints, ask, card), card.load.plus(beside));
    let (after, foreign) = (load.plus(share.into()), device.taken_by_others());
    let is_offered = match device.mode {
        Mode::Shared | Mode::Auto => true,
        Mode::Whole => share.is_exclusive(),
        Mode::Dra => constraints.by_claim,
        Mode::Mig | Mode::Host | Mode::Draining | Mode::Unknown => false,
    };
    Err(if !is_offered {
        Obstacle::Mode
    } else if device.health != Health::Healthy {
        Obstacle::Health
    } else if need(ask, card) > device.most_asked() {
        Obstacle::Size
    } else if load.cuts > 0 {
        Obstacle::Cut
    } else if share.memory > card.free_memory(load) {
        Obstacle::Memory
    // A share that reserves no compute lives on what is left, so something must be left.
    } else if after.compute > Compute::WHOLE || load.compute >= Compute::WHOLE {
        Obstacle::Compute
    } else if after.exclusive && !(load.is_idle() && foreign.is_zero()) {
        Obstacle::InUse
    } else if after.slots > device.most_holders(constraints.by_claim) {
        Obstacle::Slots
    } else if constraints.apart && account.has_sibling_on(&device.id, &request.scope) {
        Obstacle::Sibling
    } else {
        return Ok(share);
    })
}

fn is_of_kind(constraints: &Constraints, ask: &Ask, device: &Device) -> bool {
    let is_offered_so = device.offered_profile() == ask.profile;
    device.vendor == ask.vendor
        && match constraints.instances {
            // A DeviceClass knows nothing of the resource names of instances and partitions.
            wanted if constraints.by_claim => {
                device.is_instance() == (wanted == Instances::Only && ask.vendor == Vendor::Nvidia)
            }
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
pub fn need(ask: &Ask, card: &Card) -> Mib {
    ask.memory.of(if ask.memory == Memory::ALL { card.device.memory } else { card.uncut })
}

pub fn share(constraints: &Constraints, ask: &Ask, card: &Card) -> Share {
    let Card { device, .. } = card;
    let goes_whole =
        || !is_shareable(device) && (device.profile().is_some() || device.mode == Mode::Dra);
    if device.is_instance() || constraints.by_claim && goes_whole() {
        return Share::whole(&card.device);
    }
    let alone = constraints.exclusive && ask.compute < Compute::WHOLE;
    let (memory, profile) = (need(ask, card), card.device.profile());
    Share { ceiling: ask.ceiling, alone, profile, ..Share::new(memory, ask.compute) }
}
