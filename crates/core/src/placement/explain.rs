//! Finds the cause that is most worth telling, for a pod that does not fit a node.

use std::cmp::Reverse;

use super::fit::{self, Obstacle, fit};
use super::misfit::{CardMisfit, Misfit};
use super::search::{MAX_CONTAINERS, Search};
use crate::books::{Card, NodeBook};
use crate::inventory::{Health, Mode, Vendor};
use crate::load::Load;
use crate::request::{Ask, ContainerAsk, Request};
use crate::units::Compute;
use crate::wishes::Instances;

pub(super) fn misfit(search: &mut Search, book: &NodeBook) -> Misfit {
    if let Some(doubt) = book.doubt() {
        return doubt;
    }
    let request = search.request();
    if request.asks.len() > MAX_CONTAINERS {
        return Misfit::Crowd;
    }
    let alone = request.asks.iter().find_map(|each| misfit_alone(request, each, book));
    let known = alone.or_else(|| search.quota_in_the_way(book).map(Misfit::Quota));
    known.unwrap_or_else(|| if search.gives_up(book) { Misfit::GaveUp } else { Misfit::Together })
}

/// What keeps a container off the node even if it is tried alone.
fn misfit_alone(request: &Request, each: &ContainerAsk, book: &NodeBook) -> Option<Misfit> {
    let (ask, container) = (&each.ask, each.container.clone());
    let verdicts = book.cards().iter().map(|it| (fit(request, ask, book, it, Load::default()), it));
    let verdicts: Vec<_> = verdicts.map(|(verdict, card)| (verdict.err(), card)).collect();
    let past = |obstacle| verdicts.iter().filter(move |(it, _)| it.is_none_or(|it| it > obstacle));
    let (want, have) = (ask.count as usize, past(Obstacle::Kind).count());
    if have == 0 {
        return Some(Misfit::NoCards { kind: kind(request, ask) });
    }
    if have < want {
        return Some(Misfit::TooFewCards { container, want, have });
    }
    let left = past(Obstacle::Unselected).count();
    if left < want {
        let against =
            past(Obstacle::Kind).filter_map(|it| request.wishes.list_against(&it.1.device));
        let mut lists: Vec<_> = against.map(|list| list.annotation).collect();
        lists.sort_unstable();
        lists.dedup();
        return Some(Misfit::Unselected {
            container,
            want,
            left,
            have,
            lists: lists.join(" with "),
        });
    }

    let fitting =
        || verdicts.iter().filter(|(it, _)| it.is_none()).map(|(_, card)| card.device.numa);
    if fitting().count() >= want {
        let most = fitting().map(|numa| fitting().filter(|other| *other == numa).count()).max()?;
        return (request.wishes.numa_bound && most < want).then_some(Misfit::Numa {
            container,
            want,
            most,
        });
    }
    let refusing = verdicts.iter().filter_map(|(obstacle, card)| Some(((*obstacle)?, *card)));
    let (obstacle, card) = refusing.max_by_key(|(obstacle, Card { device, load, .. })| {
        let compute_in_the_way = (*obstacle == Obstacle::Compute).then_some(load.compute);
        (*obstacle, Reverse(compute_in_the_way), fit::free(device, *load))
    })?;
    let (need, nearest) = (need(ask, card), describe(obstacle, card));
    Some(Misfit::NoRoom { container, need, fitting: fitting().count(), nearest })
}

fn kind(request: &Request, ask: &Ask) -> String {
    match (ask.profile, ask.vendor, request.wishes.instances) {
        (Some(profile), ..) => profile.resource(ask.vendor),
        (None, Vendor::Nvidia, Instances::Only) => {
            "MIG instance, which vgpu-mode asks for".to_owned()
        }
        (None, vendor, _) => format!("{vendor} GPU"),
    }
}

fn need(ask: &Ask, card: &Card) -> String {
    let memory = fit::need(ask, card);
    let amounts = match ask.compute {
        _ if ask.is_whole() => "the whole".to_owned(),
        Compute::NONE => memory.to_string(),
        compute => format!("{memory} and {compute}"),
    };
    match ask.count {
        1 => format!("{amounts} of one card"),
        count => format!("{amounts} of each of {count} cards"),
    }
}

fn describe(obstacle: Obstacle, Card { device, load, .. }: &Card) -> CardMisfit {
    let foreign = device.taken_by_others();
    match (obstacle, &device.health) {
        (Obstacle::Health, Health::Unhealthy { reason }) => {
            CardMisfit::Unhealthy { reason: reason.clone() }
        }
        (Obstacle::Mode, _) if device.mode == Mode::Mig => CardMisfit::Cut,
        (Obstacle::Kind | Obstacle::Unselected | Obstacle::Mode | Obstacle::Health, _) => {
            CardMisfit::Mode { mode: device.mode }
        }
        (Obstacle::Size | Obstacle::Memory | Obstacle::InUse, _) if !foreign.is_zero() => {
            CardMisfit::Foreign { free: fit::free(device, *load), size: device.memory, foreign }
        }
        (Obstacle::Size | Obstacle::Memory, _) => {
            CardMisfit::Memory { free: fit::free(device, *load), size: device.memory }
        }
        (Obstacle::Compute, _) => {
            CardMisfit::Compute { free: Compute::WHOLE.saturating_sub(load.compute) }
        }
        (Obstacle::InUse, _) if load.exclusive => CardMisfit::Kept,
        (Obstacle::InUse, _) => CardMisfit::InUse,
        (Obstacle::Slots, _) => CardMisfit::Slots { slots: device.slots },
        (Obstacle::Sibling, _) => CardMisfit::Sibling,
    }
}
