//! How well each two devices of a node are linked, as one number. More is better.

use std::collections::HashMap;

use crate::{Device, Link, LinkKind};

/// Two parts of one card, which beat any number of NVLinks that a card can have.
const SAME_CARD: u16 = 4000;
const MAX_NVLINKS: u16 = 36;

/// HAMi's scale, so that its users get the sets that they know.
fn score(kind: LinkKind, count: Option<u32>) -> u16 {
    let lanes = count.map_or(1, |count| count.try_into().unwrap_or(MAX_NVLINKS));
    match kind {
        LinkKind::AcrossCpus => 10,
        LinkKind::SameCpu => 20,
        LinkKind::HostBridge => 30,
        LinkKind::PcieSwitches => 40,
        LinkKind::PcieSwitch => 50,
        LinkKind::Xgmi | LinkKind::Nvlink | LinkKind::Nvswitch => 100 * lanes.min(MAX_NVLINKS),
    }
}

/// Devices go by their position in the inventory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Topology {
    /// The physical card of each device.
    card_of: Vec<usize>,
    /// A row for each physical card.
    scores: Vec<Vec<u16>>,
}

impl Topology {
    pub fn new(devices: &[Device]) -> Self {
        let (mut cards, mut by_address) = (Vec::new(), HashMap::new());
        let card_of = devices.iter().map(|device| {
            let next = cards.len();
            let card = device.pci.as_ref().map_or(next, |it| *by_address.entry(it).or_insert(next));
            cards.extend((card == next).then_some(device));
            card
        });
        let card_of = card_of.collect();
        let seen_from = |here: &Device, there: &Device| {
            let unknown =
                if here.numa == there.numa { LinkKind::SameCpu } else { LinkKind::AcrossCpus };
            let link = here.links.iter().find(|link| Some(&link.to) == there.pci.as_ref());
            link.map_or(score(unknown, None), |Link { kind, count, .. }| score(*kind, *count))
        };
        // A link counts only as far as both ends agree.
        let row = |one: &&Device| {
            cards.iter().map(|other| seen_from(one, other).min(seen_from(other, one))).collect()
        };
        Self { card_of, scores: cards.iter().map(row).collect() }
    }

    #[inline]
    pub fn are_one_card(&self, one: usize, other: usize) -> bool {
        self.card_of[one] == self.card_of[other]
    }

    #[inline]
    pub fn between(&self, one: usize, other: usize) -> u64 {
        let (one, other) = (self.card_of[one], self.card_of[other]);
        u64::from(if one == other { SAME_CARD } else { self.scores[one][other] })
    }

    /// The sum over every pair.
    #[inline]
    pub fn within(&self, set: &[usize]) -> u64 {
        let to_earlier = |at: usize| set[..at].iter().map(move |it| self.between(*it, set[at]));
        (0..set.len()).flat_map(to_earlier).sum()
    }

    /// What taking `device` would cost the sets that `idle` could still form: its strongest
    /// link to them, and then the sum of its links.
    pub fn ties(&self, device: usize, idle: &[usize]) -> u64 {
        let links = idle.iter().filter(|it| **it != device).map(|it| self.between(device, *it));
        (links.clone().max().unwrap_or(0) << 32) + links.sum::<u64>()
    }
}
