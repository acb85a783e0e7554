//! Finds cards on one node for all of a pod's containers.
//!
//! It tries cards in the policy's order and backs up when a later container finds no room, so
//! the first container's choice cannot shut out the second.

use std::ops::Range;

use super::fit::obstacle;
use super::policy::{Cost, Policy};
use crate::assignment::{Assignment, Grant};
use crate::books::{Card, NodeBook};
use crate::load::Load;
use crate::request::{ContainerAsk, Request, stages};

/// Packing is NP-hard, and one odd pod must not stall the scheduler.
const MAX_DEAD_ENDS: u32 = 2_000;

/// Bounds the depth of the search. No node has the slots for more.
const MAX_PICKS: usize = 2_048;

/// One card to be found for one container.
struct Pick<'a> {
    owner: &'a ContainerAsk,
    stages: Range<usize>,
    /// How many of the owner's cards are picked before this one.
    earlier: usize,
}

/// Made once per request, and run on node after node.
pub(super) struct Search<'a> {
    policy: Policy,
    picks: Vec<Pick<'a>>,
    stage_count: usize,
    /// The pod's own load so far: a row of stages for each card.
    own: Vec<Load>,
    /// The card of each pick so far.
    chosen: Vec<usize>,
    /// The candidates of every open pick, best first, one run after another.
    candidates: Vec<(bool, Cost, usize)>,
    dead_ends: u32,
}

impl<'a> Search<'a> {
    pub(super) fn new(request: &'a Request, policy: Policy) -> Self {
        let spans = stages(request.containers().map(|(_, role)| role));
        let mut owners: Vec<_> = request.asks.iter().zip(spans).collect();
        // Init containers go last, so that they can borrow the room of the others.
        owners.sort_by_key(|(owner, _)| owner.role);
        let stage_count = owners.iter().map(|(_, span)| span.end).max().unwrap_or(1);
        let picks = owners.into_iter().flat_map(|(owner, span)| {
            let pick = move |earlier| Pick { owner, stages: span.clone(), earlier };
            (0..owner.ask.count as usize).map(pick)
        });
        let picks = picks.take(MAX_PICKS + 1).collect();
        let (own, chosen, candidates) = Default::default();
        Self { policy, picks, stage_count, own, chosen, candidates, dead_ends: 0 }
    }

    /// The cost of the node, if the pod fits.
    pub(super) fn run(&mut self, book: &NodeBook) -> Option<Cost> {
        if book.unaccounted().is_some() || self.picks.len() > MAX_PICKS {
            return None;
        }
        let cards = book.cards();
        // Most nodes of a busy fleet fail here, before anything is set up.
        let alone = |pick: &Pick| {
            let room = cards.iter().filter(|card| admits(pick, card, Load::default()));
            pick.earlier > 0 || room.count() >= pick.owner.ask.count as usize
        };
        if !self.picks.iter().all(alone) {
            return None;
        }
        self.own.clear();
        self.own.resize(cards.len() * self.stage_count, Load::default());
        self.chosen.clear();
        self.candidates.clear();
        self.dead_ends = 0;
        self.descend(cards, &mut Vec::new()).then(|| {
            let added = cards.iter().enumerate().map(|(at, card)| (card, peak(self.row(at))));
            self.policy.node_cost(added)
        })
    }

    /// What the last successful run on `book` chose.
    pub(super) fn assignment(&self, book: &NodeBook) -> Assignment {
        let mut picked: Vec<_> = self.picks.iter().zip(&self.chosen).collect();
        picked.sort_by_key(|(_, at)| **at);
        let mut assignment = Assignment::default();
        for (Pick { owner, .. }, at) in picked {
            let device = &book.cards()[*at].device;
            let grant = Grant { id: device.id.clone(), share: owner.ask.share_of(device) };
            assignment.containers.entry(owner.container.clone()).or_default().push(grant);
        }
        assignment
    }

    /// `ruled_out` holds the cards that already led nowhere for the current container.
    fn descend(&mut self, cards: &[Card], ruled_out: &mut Vec<usize>) -> bool {
        let depth = self.chosen.len();
        let Some(pick) = self.picks.get(depth) else { return true };
        let (ask, span) = (pick.owner.ask, pick.stages.clone());
        let is_last_of_owner = pick.earlier + 1 == ask.count as usize;
        let (first, ruled_out_before) = (self.candidates.len(), ruled_out.len());
        self.rank(cards, ruled_out);

        for position in first..self.candidates.len() {
            let (_, _, at) = self.candidates[position];
            let failed_here = &ruled_out[ruled_out_before..];
            if !failed_here.iter().any(|other| self.are_twins(cards, at, *other)) {
                let start = at * self.stage_count;
                let cells = start + span.start..start + span.end;
                let added = Load::from(ask.share_of(&cards[at].device));
                self.own[cells.clone()].iter_mut().for_each(|load| *load = load.plus(added));
                self.chosen.push(at);
                let mut afresh = Vec::new();
                if self.descend(cards, if is_last_of_owner { &mut afresh } else { ruled_out }) {
                    return true;
                }
                self.chosen.pop();
                self.own[cells].iter_mut().for_each(|load| *load = without(*load, added));
                self.dead_ends += 1;
                if self.dead_ends > MAX_DEAD_ENDS {
                    break;
                }
            }
            ruled_out.push(at);
        }
        self.candidates.truncate(first);
        ruled_out.truncate(ruled_out_before);
        false
    }

    /// Appends the cards that can take the next pick, best first.
    fn rank(&mut self, cards: &[Card], ruled_out: &[usize]) {
        let (depth, first) = (self.chosen.len(), self.candidates.len());
        let pick = &self.picks[depth];
        let taken = &self.chosen[depth - pick.earlier..];
        for (at, card) in cards.iter().enumerate() {
            let row = &self.own[at * self.stage_count..][..self.stage_count];
            let beside = peak(&row[pick.stages.clone()]);
            if !admits(pick, card, beside) || taken.contains(&at) || ruled_out.contains(&at) {
                continue;
            }
            let before = peak(row);
            let after = before.peak(beside.plus(pick.owner.ask.share_of(&card.device).into()));
            let needs_a_slot = after.slots > before.slots;
            self.candidates.push((needs_a_slot, self.policy.card_cost(card, after), at));
        }
        self.candidates[first..].sort_unstable();
    }

    fn row(&self, card: usize) -> &[Load] {
        &self.own[card * self.stage_count..][..self.stage_count]
    }

    /// Whether two candidates are interchangeable, so that what failed on one fails on both.
    fn are_twins(&self, cards: &[Card], one: usize, other: usize) -> bool {
        let state = |at: usize| {
            let Card { device, load } = &cards[at];
            (device.memory, device.slots, device.mode, load, self.row(at))
        };
        state(one) == state(other)
    }
}

fn admits(pick: &Pick, card: &Card, beside: Load) -> bool {
    let (ask, device) = (&pick.owner.ask, &card.device);
    ask.is_for(device) && obstacle(device, card.load.plus(beside), ask.share_of(device)).is_none()
}

fn peak(loads: &[Load]) -> Load {
    loads.iter().copied().fold(Load::default(), Load::peak)
}

/// Undoes a share that fitted. An exclusive one had its stages to itself.
fn without(load: Load, added: Load) -> Load {
    Load {
        memory: load.memory.saturating_sub(added.memory),
        compute: load.compute.saturating_sub(added.compute),
        slots: load.slots - 1,
        exclusive: false,
    }
}
