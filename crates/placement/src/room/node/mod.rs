//! Which pods of one node must go, so that another fits on real cards.
//!
//! As in kube-scheduler, a disruption budget is broken only as the last resort. After that the
//! lowest rank comes first, then the fewest pods, and then the youngest. For a pod that asks
//! for one card the choice is the best there is. For more cards, no victim is ever spare.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

use aliquot_model::{DeviceId, Holder, Host, NodeAccount, Uid};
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

/// The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// It has offered its room, as it does not use it.
    Idle,
    /// `over` is how far its namespace is past its guarantee, in thousandths of a card.
    Borrower {
        over: Reverse<u128>,
        priority: i32,
        created: Reverse<i64>,
    },
    Priority(i32),
}

/// What a victim takes off one guarantee, and the most that may be taken off it.
#[derive(Clone, Copy, Debug)]
pub struct Repayment {
    pub loan: usize,
    pub amount: u128,
    pub borrowed: u128,
}

/// A pod that may be evicted, or a gang that may be evicted as one.
#[derive(Clone, Debug)]
pub struct Candidate<'a> {
    /// Those on this node.
    pub pods: Vec<&'a Uid>,
    /// For a gang: those on all nodes.
    pub gang: Option<Rc<[Uid]>>,
    pub cards: Vec<&'a DeviceId>,
    pub rank: Rank,
    /// How much it counts for, before the number of pods does.
    pub bulk: u64,
    pub created: i64,
    /// Each with the number of its pods that this is.
    pub budgets: Vec<(&'a Budget, usize)>,
    /// Whether its eviction counts as a breach, whatever its budgets allow.
    pub is_guarded: bool,
    /// One of these must be within what is borrowed, if there are any.
    pub repayments: Vec<Repayment>,
}

impl<'a> Candidate<'a> {
    pub fn new(uid: &'a Uid, holder: &'a Holder, rank: Rank, created: i64) -> Self {
        let cards = holder.allocation.iter().map(|(id, _)| id).collect();
        Self { pods: vec![uid], cards, rank, created, ..Self::nowhere() }
    }

    pub(super) fn nowhere() -> Self {
        let (pods, gang, cards, bulk, created, budgets, is_guarded, repayments) =
            Default::default();
        Self {
            pods,
            gang,
            cards,
            rank: Rank::Priority(0),
            bulk,
            created,
            budgets,
            is_guarded,
            repayments,
        }
    }

    fn count(&self) -> usize {
        self.gang.as_ref().map_or(self.pods.len(), |all| all.len())
    }
}

/// What a set of evictions costs. Lower is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EvictionCost {
    /// How many victims go against a disruption budget.
    pub breaches: usize,
    highest: Option<Rank>,
    bulk: u64,
    count: usize,
    priorities: i64,
    age: Reverse<i64>,
}

impl EvictionCost {
    /// Whether victims of `rank` would be cheaper, however many they are.
    pub fn is_above(self, rank: Rank) -> bool {
        self.highest > Some(rank)
    }

    fn of(victims: &[&Candidate], occupancy: &Occupancy) -> Self {
        let priority = |it: &&Candidate| match it.rank {
            Rank::Idle => 0,
            Rank::Borrower { priority, .. } | Rank::Priority(priority) => i64::from(priority),
        };
        Self {
            breaches: occupancy.breaches(victims),
            highest: victims.iter().map(|it| it.rank).max(),
            bulk: victims.iter().map(|it| it.bulk).sum(),
            count: victims.iter().map(|it| it.count()).sum(),
            priorities: victims.iter().map(priority).sum(),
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

/// One node, as a pod that may have room made for it sees it.
#[derive(Clone)]
pub struct Occupancy<'a> {
    pub node: &'a str,
    pub account: &'a NodeAccount,
    /// The CPU and memory that must be free too. It is none where kube-scheduler has seen to that.
    pub host: Host,
    /// Those whose room costs nothing, as they are leaving anyway.
    pub leaving: Vec<&'a Uid>,
    pub candidates: Vec<Candidate<'a>>,
    /// A budget for each eviction under it that is decided, and not yet made.
    pub spoken_for: &'a [&'a Budget],
}

impl<'a> Occupancy<'a> {
    /// With nobody who may leave.
    pub fn new(node: &'a str, account: &'a NodeAccount) -> Self {
        let (host, leaving, candidates, spoken_for) = Default::default();
        Self { node, account, host, leaving, candidates, spoken_for }
    }

    pub(super) fn breaches(&self, victims: &[&Candidate]) -> usize {
        let is_breach = |(at, victim): &(usize, &&Candidate)| {
            let is_spent = |(one, _): &(&Budget, usize)| {
                let so_far = victims[..=*at].iter().flat_map(|it| it.budgets.iter().copied());
                let taken = so_far.chain(self.spoken_for.iter().map(|it| (*it, 1)));
                let taken = taken.filter(|(it, _)| std::ptr::eq(*one, *it));
                taken.map(|(_, count)| count).sum::<usize>() > one.allowed
            };
            victim.is_guarded || victim.budgets.iter().any(is_spent)
        };
        victims.iter().enumerate().filter(is_breach).count()
    }
}

/// Whether no namespace falls below its guarantee.
pub(super) fn keeps_guarantees(victims: &[&Candidate]) -> bool {
    let is_borrowed = |one: &Repayment| {
        let all = victims.iter().flat_map(|it| &it.repayments).filter(|it| it.loan == one.loan);
        all.map(|it| it.amount).sum::<u128>() <= one.borrowed
    };
    victims.iter().all(|it| it.repayments.is_empty() || it.repayments.iter().any(is_borrowed))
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
    for (ceiling, _) in &evictable.iter().chunk_by(|it| it.rank) {
        if trial.best.is_some() || unbroken.is_some_and(|it| it.highest < Some(ceiling)) {
            break;
        }
        trial.search(evictable.iter().copied().filter(|it| it.rank <= ceiling).collect());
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
        victims: victims
            .iter()
            .flat_map(|it| it.pods.iter().copied().chain(it.gang.as_deref().unwrap_or_default()))
            .unique()
            .cloned()
            .collect(),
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
            leaving.contains(&uid) || victims.iter().any(|it| it.pods.contains(&uid))
        });
    }

    fn fits(&mut self, victims: &[&Candidate]) -> bool {
        self.vacate(victims);
        self.account.has_host_for(self.occupancy.host) && self.placer.fits(&self.account)
    }

    fn consider(&mut self, victims: &[&'a Candidate<'a>]) {
        let cost = EvictionCost::of(victims, self.occupancy);
        if self.to_beat.is_none_or(|it| cost < it)
            && (self.may_breach || cost.breaches == 0)
            && keeps_guarantees(victims)
            && self.fits(victims)
        {
            (self.to_beat, self.best) = (Some(cost), Some(victims.to_vec()));
        }
    }

    /// `all` are in rising order of their own tolls.
    fn search(&mut self, all: Victims<'a>) {
        // The greedy choice below could take too many of one namespace, and miss those of another.
        if !keeps_guarantees(&all) {
            let mut borrowed = Victims::new();
            for victim in &all {
                borrowed.push(victim);
                if !keeps_guarantees(&borrowed) {
                    borrowed.pop();
                }
            }
            self.search(borrowed);
        }
        if !self.fits(&all) {
            return;
        }
        let mut by_card = BTreeMap::<_, Victims>::new();
        for victim in &all {
            victim.cards.iter().for_each(|id| by_card.entry(id).or_default().push(victim));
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
        // If none can be spared, no smaller set will do.
        if enough.len() == all.len() {
            return;
        }
        let is_no_lower = |best: &EvictionCost| {
            best.breaches == 0 && all.iter().all(|it| !best.is_above(it.rank))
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
            let is_outside =
                |it: &&Candidate| group.iter().all(|spared| !std::ptr::eq(*spared, *it));
            let rest: Victims = victims.iter().copied().filter(is_outside).collect();
            if self.fits(&rest) { rest } else { victims }
        })
    }
}
