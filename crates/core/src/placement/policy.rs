//! Policies only rank. What fits is decided elsewhere, so no policy can overbook a card.

use std::iter::Sum;
use std::ops::Add;
use std::str::FromStr;

use crate::books::Card;
use crate::load::Load;
use crate::selection::items;
use crate::units::Compute;

/// The whole, in the fractions that policies compare.
const ONE: u64 = 1 << 24;

/// What is subtracted from, where more is better. Sums of it cannot overflow.
const TOP: u64 = 1 << 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// The fullest first.
    Binpack,
    /// The emptiest first.
    Spread,
}

impl FromStr for Packing {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "binpack" => Ok(Self::Binpack),
            "spread" => Ok(Self::Spread),
            _ => Err(format!("{text:?} is not a policy; write binpack or spread")),
        }
    }
}

impl Packing {
    fn cost(self, fullness: u64) -> u64 {
        match self {
            Self::Binpack => TOP.saturating_sub(fullness),
            Self::Spread => fullness,
        }
    }
}

/// How much slots, compute and memory count in how full a card is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Weights([u16; 3]);

impl Default for Weights {
    fn default() -> Self {
        Self([1; 3])
    }
}

impl FromStr for Weights {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let weight = |name: &str| {
            let mut pairs = items(text).filter_map(|item| item.split_once('='));
            pairs.find(|(key, _)| key.trim() == name)?.1.trim().parse().ok()
        };
        match ["slot", "core", "memory"].map(weight) {
            [Some(slot), Some(core), Some(memory)]
                if items(text).count() == 3 && [slot, core, memory] != [0; 3] =>
            {
                Ok(Self([slot, core, memory]))
            }
            _ => Err(format!(
                "{text:?} is not three weights; write whole numbers up to 65535, not all 0, as in \"slot=1,core=1,memory=3\""
            )),
        }
    }
}

impl Weights {
    /// Of some cards taken as one, each with a load.
    fn fullness<'a>(self, cards: impl Iterator<Item = (&'a Card, Load)>) -> u64 {
        let mut sums = [(0u128, 0u128); 3];
        for (Card { device, .. }, load) in cards {
            let memory = load.memory.saturating_add(device.taken_by_others());
            let parts = [
                (load.slots.into(), device.slots.into()),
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
        sums.into_iter().zip(self.0).map(part).sum()
    }
}

/// With nothing set it is headroom. Its ties go to the least memory left over, and then the least compute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub node: Option<Packing>,
    pub card: Option<Packing>,
    pub weights: Weights,
    /// Links come before packing also for one card, and between nodes.
    pub links_first: bool,
    /// The highest NUMA node comes before packing, or breaks its ties.
    pub numa_first: bool,
    pub numa_second: bool,
}

/// Compared term by term; lower is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost([u64; 9]);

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
pub(super) struct Ties(Vec<f32>);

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

impl Policy {
    /// A pod's own, completed by its cluster's.
    pub fn or(self, cluster: Self) -> Self {
        Self { node: self.node.or(cluster.node), card: self.card.or(cluster.card), ..self }
    }

    /// The cost of raising the pod's load on `card` from `before` to `after`. `loss` is headroom's.
    pub(super) fn card_cost(
        self,
        card: &Card,
        before: Load,
        after: Load,
        loss: Option<f32>,
    ) -> Cost {
        let numa = u64::from(u32::MAX - card.device.numa.unwrap_or(0));
        let only_if = |is_asked: bool, term: u64| if is_asked { term } else { 0 };
        let [first, second, third] = self.card.map_or_else(
            || leftover(card, after),
            |packing| {
                let fullness = self.weights.fullness([(card, card.load.plus(after))].into_iter());
                [packing.cost(fullness), only_if(self.numa_second, numa), 0]
            },
        );
        Cost([
            // An init container borrows the room that its pod has anyway.
            (after.slots > before.slots).into(),
            cut(card),
            only_if(self.links_first, card.ties),
            only_if(self.numa_first, numa),
            only_if(self.card.is_none(), loss.map_or(0, in_steps)),
            first,
            second,
            third,
            card.ties,
        ])
    }

    /// The cost of a node, from what the pod adds to each card, and from how well the cards of
    /// each container are linked.
    pub(super) fn node_cost<'a>(
        self,
        cards: impl Iterator<Item = (&'a Card, Load)> + Clone,
        links: u64,
    ) -> Cost {
        let offered = cards.clone().filter(|(card, _)| card.device.slots > 0);
        let packing = self.node.map_or(0, |packing| {
            packing.cost(Weights::default().fullness(offered.map(|(card, _)| (card, card.load))))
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
        let leading = if self.links_first { unlinked } else { 0 };
        cards.map(of_card).sum::<Cost>() + Cost([0, leading, packing, 0, 0, 0, 0, unlinked, 0])
    }
}
