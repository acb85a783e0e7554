//! Decides whether a card can take one more share.

use std::cmp::Reverse;

use super::misfit::{CardMisfit, Misfit};
use crate::assignment::Share;
use crate::books::{Card, NodeBook};
use crate::inventory::{Device, Health, Mode};
use crate::load::Load;
use crate::request::{Ask, ContainerAsk, Memory, Request};
use crate::units::Compute;

/// The first rule that a share breaks. A later one is nearer to fitting.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Obstacle {
    Mode,
    Health,
    Size,
    Memory,
    Compute,
    InUse,
    Slots,
}

/// `load` is everything that runs on `device` at the same time as `share` would.
pub(super) fn obstacle(device: &Device, load: Load, share: Share) -> Option<Obstacle> {
    let offered = match device.mode {
        Mode::Shared => true,
        Mode::Whole => share.is_exclusive(),
        Mode::Mig | Mode::Host | Mode::Unknown => false,
    };
    let after = load.plus(share.into());
    Some(if !offered {
        Obstacle::Mode
    } else if device.health != Health::Healthy {
        Obstacle::Health
    } else if share.memory > device.memory {
        Obstacle::Size
    } else if after.memory > device.memory {
        Obstacle::Memory
    // A share that reserves no compute lives on what is left, so something must be left.
    } else if after.compute > Compute::WHOLE || load.compute >= Compute::WHOLE {
        Obstacle::Compute
    } else if share.is_exclusive() && !load.is_idle() {
        Obstacle::InUse
    } else if after.slots > device.slots {
        Obstacle::Slots
    } else {
        return None;
    })
}

/// What keeps the pod off the node even if each container is tried alone.
pub(super) fn first_obstacle(request: &Request, book: &NodeBook) -> Option<Misfit> {
    if let Some(error) = book.unreadable() {
        return Some(Misfit::Unreadable(error.clone()));
    }
    if let Some(pod) = book.unaccounted() {
        return Some(Misfit::Unaccounted { pod: pod.to_owned() });
    }
    request.asks.iter().find_map(|each| misfit_alone(each, book.cards()))
}

fn misfit_alone(each: &ContainerAsk, cards: &[Card]) -> Option<Misfit> {
    let ContainerAsk { container, ask, .. } = each;
    let cards = cards.iter().filter(|card| ask.is_for(&card.device));
    let (have, want) = (cards.clone().count(), ask.count as usize);
    if have == 0 {
        let kind = ask.profile.map_or(format!("{} GPU", ask.vendor), |it| it.resource(ask.vendor));
        return Some(Misfit::NoCards { kind });
    }
    if have < want {
        return Some(Misfit::TooFewCards { container: container.clone(), want: ask.count, have });
    }
    let refusing = cards.filter_map(|card| {
        Some((obstacle(&card.device, card.load, ask.share_of(&card.device))?, card))
    });
    let fitting = have - refusing.clone().count();
    if fitting >= want {
        return None;
    }
    let (obstacle, card) = refusing.max_by_key(|(obstacle, Card { device, load })| {
        let compute_in_the_way = (*obstacle == Obstacle::Compute).then_some(load.compute);
        (*obstacle, Reverse(compute_in_the_way), device.memory.saturating_sub(load.memory))
    })?;
    let (need, nearest) = (need(ask, &card.device), describe(obstacle, card));
    Some(Misfit::NoRoom { container: container.clone(), need, fitting, nearest })
}

fn need(ask: &Ask, device: &Device) -> String {
    let share = ask.share_of(device);
    let amounts = match share.compute {
        Compute::WHOLE if ask.memory == Memory::ALL => "the whole".to_owned(),
        Compute::NONE => share.memory.to_string(),
        compute => format!("{} and {compute}", share.memory),
    };
    match ask.count {
        1 => format!("{amounts} of one card"),
        count => format!("{amounts} of each of {count} cards"),
    }
}

fn describe(obstacle: Obstacle, Card { device, load }: &Card) -> CardMisfit {
    match (obstacle, &device.health) {
        (Obstacle::Health, Health::Unhealthy { reason }) => {
            CardMisfit::Unhealthy { reason: reason.clone() }
        }
        (Obstacle::Mode | Obstacle::Health, _) => CardMisfit::Mode { mode: device.mode },
        (Obstacle::Size | Obstacle::Memory, _) => CardMisfit::Memory {
            free: device.memory.saturating_sub(load.memory),
            size: device.memory,
        },
        (Obstacle::Compute, _) => {
            CardMisfit::Compute { free: Compute::WHOLE.saturating_sub(load.compute) }
        }
        (Obstacle::InUse, _) => CardMisfit::InUse,
        (Obstacle::Slots, _) => CardMisfit::Slots { slots: device.slots },
    }
}
