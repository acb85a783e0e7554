//! Which MIG profile a container gets of a card that Aliquot cuts, and what a place costs there.

use aliquot_model::{
    Ask, Card, Compute, Health, Instances, Load, Memory, Mib, MigProfile, NodeAccount, Place,
    Profile, Request, Share, Slicing, Vendor,
};

use super::fit::{Obstacle, fit};

/// Each profile counts as asked for this often, so that room has worth before anyone has asked.
const PRIOR: f32 = 1.0;

/// What decides an ask's profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Size {
    Named(Profile),
    Amounts(Memory, Compute),
}

impl Size {
    pub fn of(ask: &Ask) -> Self {
        ask.profile.map_or(Self::Amounts(ask.memory, ask.compute), Self::Named)
    }

    /// The one that it names, or else the smallest that holds it.
    pub fn profile(self, slicing: &Slicing) -> Option<&MigProfile> {
        slicing.profiles.iter().find(|it| self.is_held_by(it, slicing))
    }

    pub fn is_held_by(self, profile: &MigProfile, slicing: &Slicing) -> bool {
        let (memory, compute) = match self {
            Self::Named(name) => return profile.name == name,
            Self::Amounts(memory, compute) => (memory, compute),
        };
        let has_memory = match memory {
            Memory::Amount(amount) => {
                amount <= profile.name.nominal_memory().unwrap_or(Mib(0)).max(profile.memory)
            }
            Memory::Percent(percent) => {
                u32::from(percent) * slicing.slices() <= u32::from(profile.slices) * 100
            }
        };
        profile.name.is_plain() && has_memory && compute <= profile.compute
    }

    /// The same, for an instance of `card`.
    pub fn is_held_at(self, place: Place, card: &Card) -> bool {
        let holds = |it: &Slicing| Some(self.is_held_by(it.profile(place.profile)?, it));
        card.slicing().and_then(holds) == Some(true)
    }
}

/// The card's slicing, if `ask` may have an instance cut from it.
#[inline]
pub fn slicing<'a>(request: &Request, ask: &Ask, card: &'a Card) -> Option<&'a Slicing> {
    let slicing = card.slicing().filter(|_| ask.vendor == Vendor::Nvidia)?;
    let is_wanted = match (ask.profile, request.constraints.instances) {
        (Some(name), _) => slicing.profile(name).is_some(),
        (None, Instances::Only) => true,
        (None, Instances::Never) => false,
        (None, _) if ask.memory == Memory::ALL => false,
        (None, Instances::WhereAllowed) => card.device.takes_shares,
        (None, Instances::AsLastResort) => true,
    };
    is_wanted.then_some(slicing)
}

/// The first profile that holds `ask`. A claim's selectors judge the instance, and not its card.
pub fn choice<'a>(
    request: &Request,
    ask: &Ask,
    card: &Card,
    slicing: &'a Slicing,
) -> Result<&'a MigProfile, Obstacle> {
    let constraints = &request.constraints;
    let is_selected = |it: &MigProfile| match constraints.by_claim && !constraints.lists.is_empty()
    {
        true => constraints.list_against(&card.device.as_instance(it)).is_none(),
        false => constraints.list_against(&card.device).is_none(),
    };
    let mut selected = slicing.profiles.iter().filter(|it| is_selected(it)).peekable();
    selected.peek().ok_or(Obstacle::Unselected)?;
    selected.find(|it| Size::of(ask).is_held_by(it, slicing)).ok_or(Obstacle::Profile)
}

/// The profile that `ask` gets, if only its place is left to find. `beside` is all that the pod
/// itself has of the card.
pub fn profile<'a>(
    request: &Request,
    ask: &Ask,
    account: &NodeAccount,
    card: &'a Card,
    beside: Load,
) -> Result<&'a MigProfile, Obstacle> {
    let slicing = slicing(request, ask, card).ok_or(Obstacle::Kind)?;
    let (constraints, device, load) = (&request.constraints, &card.device, card.load.plus(beside));
    let profile = choice(request, ask, card, slicing);
    if device.health != Health::Healthy && profile != Err(Obstacle::Unselected) {
        return Err(Obstacle::Health);
    }
    let profile = profile?;
    Err(if load.has_shares() || !device.taken_by_others().is_zero() {
        Obstacle::Uncut
    } else if profile.room(&card.places) == 0 {
        Obstacle::Slices
    } else if load.slots >= device.slots {
        Obstacle::Slots
    } else if constraints.apart && account.has_sibling_on(&device.id, &request.scope) {
        Obstacle::Sibling
    } else {
        return Ok(profile);
    })
}

/// What `ask` alone could have of a card: a share, or else an instance that is cut for it. With it
/// comes how many of its count the card could serve.
#[inline]
pub fn offer(
    request: &Request,
    ask: &Ask,
    account: &NodeAccount,
    card: &Card,
) -> Result<(Share, usize), Obstacle> {
    let obstacle = match fit(request, ask, account, card, Load::default()) {
        Ok(share) => return Ok((share, 1)),
        Err(obstacle) => obstacle,
    };
    let profile = profile(request, ask, account, card, Load::default());
    let profile = profile.map_err(|other| obstacle.max(other))?;
    let slots = card.device.slots.saturating_sub(card.load.slots) as usize;
    Ok((Share::cut(profile, 0), profile.room(&card.places).min(slots)))
}

/// What each of a card's profiles counts for: the slices that recent pods have asked for in it.
pub struct Worth<'a>(Vec<(&'a MigProfile, f32)>);

impl<'a> Worth<'a> {
    pub fn new(slicing: &'a Slicing, recent: &[(Size, u32)]) -> Self {
        let prior = |it: &'a MigProfile| (it, if it.name.is_plain() { PRIOR } else { 0.0 });
        let mut weights: Vec<_> = slicing.profiles.iter().map(prior).collect();
        for (profile, count) in
            recent.iter().filter_map(|(it, count)| Some((it.profile(slicing)?, count)))
        {
            let own = weights.iter_mut().filter(|(it, _)| std::ptr::eq(*it, profile));
            own.for_each(|(_, weight)| *weight += *count as f32);
        }
        weights.iter_mut().for_each(|(it, weight)| *weight *= f32::from(it.slices));
        let all =
            weights.iter().map(|(_, it)| it).sum::<f32>().max(1.0) * slicing.slices().max(1) as f32;
        Self(weights.into_iter().map(|(it, weight)| (it, weight / all)).collect())
    }

    /// The part of the card that such pods could still fill, on average.
    pub fn of(&self, taken: &[Place]) -> f32 {
        let fill = |(it, weight): &(&MigProfile, f32)| {
            weight * it.room(taken) as f32 * f32::from(it.slices)
        };
        self.0.iter().map(fill).sum()
    }
}
