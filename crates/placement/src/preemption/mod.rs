//! Which pods of one node must go, so that another fits on real cards.
//!
//! As in kube-scheduler, a disruption budget is broken only as the last resort. After that the
//! lowest priority comes first, then the fewest pods, and then the youngest. For a pod that asks
//! for one card the choice is the best there is. For more cards, no victim is ever spare.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use aliquot_model::{Allocation, NodeAccount, Uid};
use itertools::Itertools;

use crate::placer::{Placement, Placer};

/// Every set of the ten pods that a card takes by default.
const MAX_SETS: usize = 1024;

/// What a PodDisruptionBudget allows. Two are told apart by their address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Budget {
    /// How many of its pods may be evicted now.
    pub allowed: usize,
}

/// A pod that may be evicted.
#[derive(Clone, Debug)]
pub struct Candidate<'a> {
    pub uid: &'a Uid,
    pub allocation: &'a Allocation,
    pub priority: i32,
    pub created: i64,
    pub budgets: Vec<&'a Budget>,
    /// Whether its eviction counts as a breach, whatever its budgets allow.
    pub is_guarded: bool,
}

/// What a set of evictions costs. Lower is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EvictionCost {
    /// How many victims go against a disruption budget.
    pub breaches: usize,
    highest: Option<i32>,
    count: usize,
    priorities: i64,
    age: Reverse<i64>,
}

impl EvictionCost {
    /// Whether victims of `priority` would be cheaper, however many they are.
    pub fn is_above(self, priority: i32) -> bool {
        self.highest > Some(priority)
    }

    fn of(victims: &[&Candidate], occupancy: &Occupancy) -> Self {
        Self {
            breaches: occupancy.breaches(victims),
            highest: victims.iter().map(|it| it.priority).max(),
            count: victims.len(),
            priorities: victims.iter().map(|it| i64::from(it.priority)).sum(),
            age: Reverse(victims.iter().map(|it| it.created).min().unwrap_or(0)),
        }
    }
}

#[derive(Debug)]
pub struct Evictions {
    pub cost: EvictionCost,
    pub victims: Vec<Uid>,
    pub placement: Placement,
}

/// One node, as a pod that may preempt sees it.
#[derive(Clone)]
pub struct Occupancy<'a> {
    pub node: &'a str,
    pub account: &'a NodeAccount,
    /// Those whose room costs nothing, as they are leaving anyway.
    pub leaving: Vec<&'a Uid>,
    pub candidates: Vec<Candidate<'a>>,
    /// A budget for each eviction under it that is decided, and not yet made.
    pub spoken_for: Vec<&'a Budget>,
}

impl Occupancy<'_> {
    fn breaches(&self, victims: &[&Candidate]) -> usize {
        let is_breach = |(at, victim): &(usize, &&Candidate)| {
            let earlier =
                || victims[..*at].iter().flat_map(|it| &it.budgets).chain(&self.spoken_for);
            let is_spent = |one: &&Budget| {
                earlier().filter(|it| std::ptr::eq(*one, **it)).count() >= one.allowed
            };
            victim.is_guarded || victim.budgets.iter().any(is_spent)
        };
        victims.iter().enumerate().filter(is_breach).count()
    }
}

type Victims<'a> = Vec<&'a Candidate<'a>>;

/// The cheapest way to make room, if there is one, and it is cheaper than `to_beat`.
pub fn make_room(
    placer: &mut Placer,
    occupancy: &Occupancy,
    to_beat: Option<EvictionCost>,
) -> Option<Evictions> {
    let (account, unbroken) = (occupancy.account.clone(), to_beat.filter(|it| it.breaches == 0));
    let mut trial =
        Trial { placer, occupancy, account, to_beat: unbroken, may_breach: false, best: None };
    let all: Victims = occupancy
        .candidates
        .iter()
        .sorted_by_key(|it| EvictionCost::of(&[it], occupancy))
        .collect();
    if !trial.fits(&all) {
        return None;
    }
    trial.consider(&[]);
    let evictable: Victims =
        all.iter().copied().filter(|it| occupancy.breaches(&[it]) == 0).collect();
    for (ceiling, _) in &evictable.iter().chunk_by(|it| it.priority) {
        if trial.best.is_some() || unbroken.is_some_and(|it| it.highest < Some(ceiling)) {
            break;
        }
        trial.search(evictable.iter().copied().filter(|it| it.priority <= ceiling).collect());
    }
    if trial.best.is_none() && unbroken.is_none() {
        (trial.to_beat, trial.may_breach) = (to_beat, true);
        trial.search(all);
    }
    let victims = trial.best.take()?;
    trial.vacate(&victims);
    Some(Evictions {
        placement: trial.placer.on(occupancy.node, &trial.account)?,
        cost: EvictionCost::of(&victims, occupancy),
        victims: victims.iter().map(|it| it.uid.clone()).collect(),
    })
}

struct Trial<'a, 'b, 'c> {
    placer: &'b mut Placer<'c>,
    occupancy: &'a Occupancy<'a>,
    account: NodeAccount,
    to_beat: Option<EvictionCost>,
    may_breach: bool,
    best: Option<Victims<'a>>,
}

impl<'a> Trial<'a, '_, '_> {
    fn vacate(&mut self, victims: &[&Candidate]) {
        let leaving = &self.occupancy.leaving;
        self.account.recount_without(|uid| {
            leaving.contains(&uid) || victims.iter().any(|it| it.uid == uid)
        });
    }

    fn fits(&mut self, victims: &[&Candidate]) -> bool {
        self.vacate(victims);
        self.placer.fits(&self.account)
    }

    fn consider(&mut self, victims: &[&'a Candidate<'a>]) {
        let cost = EvictionCost::of(victims, self.occupancy);
        if self.to_beat.is_none_or(|it| cost < it)
            && (self.may_breach || cost.breaches == 0)
            && self.fits(victims)
        {
            (self.to_beat, self.best) = (Some(cost), Some(victims.to_vec()));
        }
    }

    /// `all` are in rising order of their own tolls.
    fn search(&mut self, all: Victims<'a>) {
        if !self.fits(&all) {
            return;
        }
        let mut by_card = BTreeMap::<_, Victims>::new();
        for victim in &all {
            victim
                .allocation
                .iter()
                .for_each(|(id, _)| by_card.entry(id).or_default().push(victim));
        }
        by_card.values().for_each(|of_one_card| self.narrow(of_one_card));

        // For several cards, whole cards are spared, the dearest first.
        let dearest =
            by_card.values().sorted_by_key(|pods| Reverse(EvictionCost::of(pods, self.occupancy)));
        let needed = self.spare(all, dearest.map(Vec::as_slice));
        self.narrow(&needed);
    }

    /// Considers the subsets of `all`, from the smallest up.
    fn narrow(&mut self, all: &Victims<'a>) {
        if !self.fits(all) {
            return;
        }
        let enough = self.spare(all.clone(), all.chunks(1).rev());
        self.consider(&enough);
        let is_no_lower = |best: &EvictionCost| {
            best.breaches == 0 && all.iter().all(|it| !best.is_above(it.priority))
        };
        let most = self.to_beat.filter(is_no_lower).map_or(all.len(), |best| best.count);
        let subsets =
            all.iter().copied().powerset().take(MAX_SETS).take_while(|it| it.len() <= most);
        subsets.for_each(|victims| self.consider(&victims));
    }

    /// Takes each group out of `victims`, if the rest still make room.
    fn spare<'g>(
        &mut self,
        victims: Victims<'a>,
        groups: impl Iterator<Item = &'g [&'a Candidate<'a>]>,
    ) -> Victims<'a>
    where
        'a: 'g,
    {
        groups.fold(victims, |victims, group| {
            let is_outside = |it: &&Candidate| group.iter().all(|spared| spared.uid != it.uid);
            let rest: Victims = victims.iter().copied().filter(is_outside).collect();
            if self.fits(&rest) { rest } else { victims }
        })
    }
}
