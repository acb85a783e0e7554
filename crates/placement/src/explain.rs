//! Finds the cause that is most worth telling, for a pod that does not fit a node.

use std::cmp::Reverse;

use aliquot_model::{
    Ask, Card, Compute, ContainerAsk, Health, Instances, MigProfile, Mode, NodeAccount, Request,
    Slicing, Vendor,
};

use crate::search::cards::{MAX_CONTAINERS, Search};
use crate::search::fit::{Obstacle, need};
use crate::search::instances::{self, offer};
use crate::unfit::{CardUnfit, Unfit};

pub fn unfit(search: &mut Search, account: &NodeAccount) -> Unfit {
    if let Some(why_blocked) = account.why_blocked() {
        return Unfit::Blocked(why_blocked);
    }
    let request = search.request();
    if request.asks.len() > MAX_CONTAINERS {
        return Unfit::Crowd;
    }
    let alone = request.asks.iter().find_map(|each| unfit_alone(request, each, account));
    let known = alone.or_else(|| search.quota_in_the_way(account).map(Unfit::Quota));
    known.unwrap_or_else(|| if search.gives_up(account) { Unfit::GaveUp } else { Unfit::Together })
}

/// What keeps a container off the node even if it is tried alone.
fn unfit_alone(request: &Request, each: &ContainerAsk, account: &NodeAccount) -> Option<Unfit> {
    let (ask, container) = (&each.ask, each.container.clone());
    // A card that is cut stands for as many devices as it could have of the profile.
    let devices = |card| {
        let (verdict, profile) = (offer(request, ask, account, card), profile(request, ask, card));
        let fitting = verdict.map_or(0, |(_, times)| times);
        let is_cut = verdict.is_err() || verdict.is_ok_and(|(share, _)| share.start.is_some());
        let all = profile.filter(|_| is_cut).map_or(1, |(_, it)| it.room(&[]).max(1));
        let obstacle = verdict.err().unwrap_or(Obstacle::Slices);
        (0..all).map(move |rank| ((rank >= fitting).then_some(obstacle), card))
    };
    let verdicts: Vec<_> = account.cards().iter().flat_map(devices).collect();
    let past = |obstacle| verdicts.iter().filter(move |(it, _)| it.is_none_or(|it| it > obstacle));
    let (want, have) = (ask.count as usize, past(Obstacle::Kind).count());
    if have == 0 {
        return Some(Unfit::NoCards { kind: kind(request, ask) });
    }
    if have < want {
        let is_cut = account.cards().iter().any(|card| profile(request, ask, card).is_some());
        return Some(match is_cut {
            true => Unfit::TooFewInstances { container, want, have },
            false => Unfit::TooFewCards { container, want, have },
        });
    }
    let left = past(Obstacle::Unselected).count();
    if left < want {
        let against =
            past(Obstacle::Kind).filter_map(|it| request.constraints.list_against(&it.1.device));
        let mut lists: Vec<_> = against.map(|list| list.annotation).collect();
        lists.sort_unstable();
        lists.dedup();
        return Some(Unfit::Unselected {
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
        return (request.constraints.numa_bound && most < want).then_some(Unfit::Numa {
            container,
            want,
            most,
        });
    }
    let refusing = verdicts.iter().filter_map(|(obstacle, card)| Some(((*obstacle)?, *card)));
    let (obstacle, card) = refusing.max_by_key(|(obstacle, card @ Card { load, .. })| {
        let compute_in_the_way = (*obstacle == Obstacle::Compute).then_some(load.compute);
        (*obstacle, Reverse(compute_in_the_way), card.free_memory(*load))
    })?;
    let (need, nearest) = match profile(request, ask, card) {
        Some((slicing, profile)) if matches!(obstacle, Obstacle::Slices | Obstacle::Uncut) => {
            let (free, all) = (slicing.free_slices(&card.places), slicing.slices());
            let is_further = profile.room(&card.places) > 0;
            let slices = CardUnfit::Slices { free, all, profile: profile.name, is_further };
            let is_limited = profile.left_of_limit(&card.places) == 0
                && usize::from(profile.limit) < profile.starts.len();
            let nearest = match obstacle {
                Obstacle::Slices if is_limited => {
                    CardUnfit::Limit { limit: profile.limit, profile: profile.name }
                }
                Obstacle::Slices => slices,
                _ => describe(obstacle, card),
            };
            (format!("{} × {}", ask.count, profile.name), nearest)
        }
        _ => (spell_need(ask, card), describe(obstacle, card)),
    };
    Some(Unfit::NoRoom { container, need, fitting: fitting().count(), nearest })
}

/// The one that `ask` would have cut from the card.
fn profile<'a>(
    request: &Request,
    ask: &Ask,
    card: &'a Card,
) -> Option<(&'a Slicing, &'a MigProfile)> {
    let slicing = instances::slicing(request, ask, card)?;
    Some((slicing, instances::choice(request, ask, card, slicing).ok()?))
}

fn kind(request: &Request, ask: &Ask) -> String {
    match (ask.profile, ask.vendor, request.constraints.instances) {
        (Some(profile), ..) => profile.resource(ask.vendor),
        (None, Vendor::Nvidia, Instances::Only) if request.constraints.by_claim => {
            "MIG instance".to_owned()
        }
        (None, Vendor::Nvidia, Instances::Only) => {
            "MIG instance, which vgpu-mode asks for".to_owned()
        }
        (None, vendor, _) => format!("{vendor} GPU"),
    }
}

fn spell_need(ask: &Ask, card: &Card) -> String {
    if let Some(profile) = ask.profile.filter(|_| card.slicing().is_some()) {
        return format!("{} × {profile}", ask.count);
    }
    let memory = need(ask, card);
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

fn describe(obstacle: Obstacle, card @ Card { device, load, .. }: &Card) -> CardUnfit {
    let foreign = device.taken_by_others();
    match (obstacle, &device.health) {
        (Obstacle::Health, Health::Unhealthy { reason, .. }) => {
            CardUnfit::Unhealthy { reason: reason.clone() }
        }
        (Obstacle::Mode, _) if device.mode == Mode::Mig => CardUnfit::Cut,
        (Obstacle::Mode, _) if device.mode == Mode::Draining => CardUnfit::Draining,
        (Obstacle::Kind | Obstacle::Unselected | Obstacle::Mode | Obstacle::Health, _) => {
            CardUnfit::Mode { mode: device.mode }
        }
        (Obstacle::Profile, _) => CardUnfit::Profile,
        (Obstacle::Uncut, _) => CardUnfit::Uncut,
        (Obstacle::Cut | Obstacle::Slices, _) => CardUnfit::CutForNow,
        (Obstacle::Size | Obstacle::Memory | Obstacle::InUse, _) if !foreign.is_zero() => {
            CardUnfit::Foreign { free: card.free_memory(*load), size: device.memory, foreign }
        }
        (Obstacle::Size | Obstacle::Memory, _) => {
            CardUnfit::Memory { free: card.free_memory(*load), size: device.memory }
        }
        (Obstacle::Compute, _) => {
            CardUnfit::Compute { free: Compute::WHOLE.saturating_sub(load.compute) }
        }
        (Obstacle::InUse, _) if load.exclusive => CardUnfit::Kept,
        (Obstacle::InUse, _) => CardUnfit::InUse,
        (Obstacle::Slots, _) => CardUnfit::Slots { slots: device.most_holders(true) },
        (Obstacle::Sibling, _) => CardUnfit::Sibling,
    }
}
