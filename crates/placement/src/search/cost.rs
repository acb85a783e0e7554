//! Policies only rank. What fits is decided elsewhere, so no policy can overbook a card.

use std::iter::Sum;
use std::ops::Add;

use aliquot_model::{Card, Compute, Load, Mode, Packing, Policy, Profile, Share, Weights};

/// The whole, in the fractions that policies compare.
const ONE: u64 = 1 << 24;

/// What is subtracted from, where more is better. Sums of it cannot overflow.
const TOP: u64 = 1 << 48;

/// Compared term by term; lower is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost([u64; 9]);

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|term| self.0[term].saturating_add(other.0[term])))
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), Add::add)
    }
}

/// The size of a MIG instance, so that cards come first and then the smallest instance.
fn cut(card: &Card) -> u64 {
    if card.device.is_instance() { card.device.memory.0 } else { 0 }
}

/// Losses that differ by less are a tie.
const LOSS_STEP: f32 = 0.0001;

/// The losses so far. Rounding alone would part two that lie either side of a step.
#[derive(Default)]
pub struct Ties(Vec<f32>);

impl Ties {
    pub fn settle(&mut self, loss: f32) -> f32 {
        let earlier = self.0.iter().copied().find(|it| (it - loss).abs() < LOSS_STEP);
        self.0.extend(earlier.is_none().then_some(loss));
        earlier.unwrap_or(loss)
    }
}

#[expect(clippy::cast_possible_truncation, reason = "it counts whole steps")]
fn in_steps(loss: f32) -> u64 {
    ONE.saturating_add_signed((loss / LOSS_STEP) as i64)
}

fn leftover(Card { device, load, .. }: &Card, added: Load) -> [u64; 3] {
    let after = load.plus(added);
    let taken = after.memory.saturating_add(device.taken_by_others());
    let compute = Compute::WHOLE.saturating_sub(after.compute);
    [device.bookable().saturating_sub(taken).0, compute.0.into(), device.memory.0]
}

fn packing_cost(packing: Packing, fullness: u64) -> u64 {
    match packing {
        Packing::Binpack => TOP.saturating_sub(fullness),
        Packing::Spread => fullness,
    }
}

/// Of some cards taken as one, each with a load.
fn fullness<'a>(weights: Weights, cards: impl Iterator<Item = (&'a Card, Load)>) -> u64 {
    let mut sums = [(0u128, 0u128); 3];
    for (Card { device, .. }, load) in cards {
        let memory = load.memory.saturating_add(device.taken_by_others());
        let parts = [
            (load.slots.into(), device.most_holders(true).into()),
            (load.compute.0.into(), Compute::WHOLE.0.into()),
            (memory.0, device.bookable().0),
        ];
        for (sum, (used, size)) in sums.iter_mut().zip(parts) {
            *sum = (sum.0 + u128::from(used.min(size)), sum.1 + u128::from(size));
        }
    }
    let part = |((used, size), weight): ((u128, u128), u16)| {
        let fraction = (used * u128::from(ONE)).checked_div(size).unwrap_or(0);
        u64::try_from(fraction).unwrap_or(ONE) * u64::from(weight)
    };
    sums.into_iter().zip(weights.0).map(part).sum()
}

/// The cost of raising the pod's load on `card` from `before` to `after`. `loss` is headroom's.
pub fn card_cost(
    policy: Policy,
    card: &Card,
    before: Load,
    after: Load,
    loss: Option<f32>,
) -> Cost {
    let numa = u64::from(u32::MAX - card.device.numa.unwrap_or(0));
    let only_if = |is_asked: bool, term: u64| if is_asked { term } else { 0 };
    let [first, second, third] = policy.card.map_or_else(
        || leftover(card, after),
        |packing| {
            let full = fullness(policy.weights, [(card, card.load.plus(after))].into_iter());
            [packing_cost(packing, full), only_if(policy.numa_second, numa), 0]
        },
    );
    Cost([
        // An init container borrows the room that its pod has anyway.
        (after.slots > before.slots).into(),
        cut(card),
        only_if(policy.links_first, card.ties),
        only_if(policy.numa_first, numa),
        only_if(policy.card.is_none(), loss.map_or(0, in_steps)),
        first,
        second,
        third,
        card.ties,
    ])
}

/// The cost of cutting an instance, in the terms of a card's. `beside` is what the pod has of the
/// card already, and `loss` is the room that the place takes from later pods.
pub fn place_cost(policy: Policy, card: &Card, beside: Load, share: Share, loss: f32) -> Cost {
    let (load, loss) = (card.load.plus(beside), in_steps(loss));
    let full = fullness(policy.weights, [(card, load.plus(share.into()))].into_iter());
    let order = packing_cost(policy.card.unwrap_or(Packing::Binpack), full);
    // An idle card that could also be shared is of use to more pods.
    let opens_auto = card.device.mode == Mode::Auto && load.is_idle();
    let first = if policy.card.is_none() { loss } else { 0 };
    let start = share.start.unwrap_or(0).into();
    // By its nominal size, so that an instance of the profile that exists already comes first.
    let size = share.profile.and_then(Profile::nominal_memory).unwrap_or(share.memory);
    Cost([1, size.0, 0, 0, first, order, opens_auto.into(), loss, start])
}

impl Cost {
    /// What the cost of a place adds to that of its node.
    pub fn of_its_node(self) -> Self {
        let [is_new, size, _, _, _, order, opens_auto, loss, _] = self.0;
        Self([is_new * size, 0, 0, loss, opens_auto, order, 0, 0, 0])
    }
}

/// The cost of a node, from what the pod adds to each card, and from how well the cards of
/// each container are linked.
pub fn node_cost<'a>(
    policy: Policy,
    cards: impl Iterator<Item = (&'a Card, Load)> + Clone,
    links: u64,
) -> Cost {
    let offered = cards.clone().filter(|(card, _)| card.device.most_holders(true) > 0);
    let packing = policy.node.map_or(0, |packing| {
        packing_cost(
            packing,
            fullness(Weights::default(), offered.map(|(card, _)| (card, card.load))),
        )
    });
    let unlinked = TOP.saturating_sub(links);
    let of_card = |(card, added): (&Card, Load)| {
        if added.is_idle() {
            // Among equals, the node with the fewest idle cards: large pods need the others.
            return Cost([0, 0, 0, 0, 0, 0, 0, 0, card.load.is_idle().into()]);
        }
        let [memory, compute, size] = leftover(card, added);
        Cost([cut(card), 0, 0, 0, memory, compute, size, 0, 0])
    };
    let leading = if policy.links_first { unlinked } else { 0 };
    cards.map(of_card).sum::<Cost>() + Cost([0, leading, packing, 0, 0, 0, 0, unlinked, 0])
}
