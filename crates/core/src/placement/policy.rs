//! Policies only rank. What fits is decided elsewhere, so no policy can overbook a card.

use crate::books::Card;
use crate::load::Load;
use crate::units::Compute;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// The card that is left with the least free memory, then the least free compute.
    #[default]
    BestFit,
}

/// Compared term by term; lower is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost([u64; 4]);

impl Cost {
    fn plus(self, other: Self) -> Self {
        Self(std::array::from_fn(|term| self.0[term].saturating_add(other.0[term])))
    }
}

impl Policy {
    /// The cost of putting `added` on `card`.
    pub(super) fn card_cost(self, card: &Card, added: Load) -> Cost {
        let after = card.load.plus(added);
        match self {
            Self::BestFit => Cost([
                card.device.memory.saturating_sub(after.memory).0,
                Compute::WHOLE.saturating_sub(after.compute).0.into(),
                card.device.memory.0,
                0,
            ]),
        }
    }

    /// The cost of a node, from each of its cards and what the pod adds to it.
    pub(super) fn node_cost<'a>(self, cards: impl Iterator<Item = (&'a Card, Load)>) -> Cost {
        let costs = cards.map(|(card, added)| match self {
            Self::BestFit if !added.is_idle() => self.card_cost(card, added),
            // Among equals, the node with the fewest idle cards: large pods need the others.
            Self::BestFit => Cost([0, 0, 0, card.load.is_idle().into()]),
        });
        costs.fold(Cost::default(), Cost::plus)
    }
}
