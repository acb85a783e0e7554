//! Finds cards on one node for all of a pod's containers.
//!
//! Each container takes its best set of cards. When a later one finds no room, the search backs
//! up, so the first container's choice cannot shut out the second.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::iter::repeat_n;
use std::ops::Range;

use aliquot_model::request::ask::stages;
use aliquot_model::request::quota::Kind;
use aliquot_model::{
    Ask, Assignment, Card, ContainerAsk, Grant, Load, Mib, NodeAccount, Packing, Place, Policy,
    Profile, Request, Share,
};

use super::cost::{Cost, Ties};
use super::fit::{fit, share};
use super::instances::{self, Size};
use super::linked::{Candidate, best_set};
use crate::quota::{Allowance, OverQuota};
use crate::search::cost::{card_cost, node_cost};

/// Packing is NP-hard, and one odd pod must not stall the scheduler.
pub(super) const MAX_DEAD_ENDS: u32 = 1_000;

/// Bounds the depth of the search. No node runs a pod with more.
pub const MAX_CONTAINERS: usize = 256;

/// How long to look for a better-linked set.
#[derive(Clone, Copy)]
pub enum Effort {
    /// For comparing many nodes.
    Quick = 100,
    /// For the node that was chosen. Sixteen cards never need more.
    Thorough = 20_000,
}

pub(super) struct Step<'a> {
    pub owner: &'a ContainerAsk,
    pub stages: Range<usize>,
    /// Where its cards start in `chosen`.
    pub first: usize,
}

/// An entry of `chosen` that is an instance to be cut from its card.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub position: usize,
    pub depth: usize,
    pub at: usize,
    pub share: Share,
    /// Whether an earlier entry has the same instance.
    pub is_borrowed: bool,
    pub cost: Cost,
}

impl Step<'_> {
    pub fn cards(&self) -> Range<usize> {
        self.first..self.first + self.owner.ask.count as usize
    }
}

/// Made once per request, and run on node after node.
pub struct Search<'a> {
    pub(super) request: &'a Request,
    pub(super) policy: Policy,
    allowances: Vec<Allowance>,
    /// The instances that pods have lately asked for, and how often.
    pub(super) recent: Vec<(Size, u32)>,
    pub(super) steps: Vec<Step<'a>>,
    stage_count: usize,
    /// The pod's own load so far, but for its cuts: a row of stages for each card.
    own: Vec<Load>,
    /// The cards of each step so far, one run after another.
    pub(super) chosen: Vec<usize>,
    pub(super) cuts: Vec<Cut>,
    pub(super) dead_ends: u32,
    link_steps: u32,
    /// What the pod's load on a card destroys of its node's worth, once the node is chosen.
    pub losses: Option<Box<Losses<'a>>>,
}

type Losses<'a> = dyn Fn(&Card, Load) -> Option<f32> + 'a;

impl<'a> Search<'a> {
    pub fn new(
        request: &'a Request,
        policy: Policy,
        allowances: Vec<Allowance>,
        recent: Vec<(Size, u32)>,
    ) -> Self {
        let spans = stages(request.containers().map(|(_, role)| role));
        let mut owners: Vec<_> = request.asks.iter().zip(spans).collect();
        // Init containers go last, to borrow the room of the others. The large have first pick.
        let size =
            |ask: &Ask| (ask.profile.and_then(Profile::nominal_memory), ask.count, ask.memory);
        owners.sort_by_key(|(it, _)| (it.role.is_init(), Reverse(size(&it.ask))));
        let stage_count = owners.iter().map(|(_, span)| span.end).max().unwrap_or(1);
        let steps = owners.into_iter().scan(0, |next, (owner, stages)| {
            let step = Step { owner, stages, first: *next };
            *next = step.cards().end;
            Some(step)
        });
        let (steps, (own, chosen, dead_ends, link_steps)) = (steps.collect(), Default::default());
        Self {
            request,
            policy,
            allowances,
            recent,
            cuts: Vec::new(),
            steps,
            stage_count,
            own,
            chosen,
            dead_ends,
            link_steps,
            losses: None,
        }
    }

    pub fn request(&self) -> &'a Request {
        self.request
    }

    /// The cost of the node, if the pod fits.
    pub fn run(&mut self, account: &NodeAccount, effort: Effort) -> Option<Cost> {
        // Most nodes of a busy fleet fail here, before anything is set up.
        let fits_alone = |step: &Step| {
            self.shares(account, &step.owner.ask)
                .nth(step.cards().len().saturating_sub(1))
                .is_some()
        };
        if account.unaccounted().is_some()
            || self.steps.len() > MAX_CONTAINERS
            || !self.steps.iter().all(fits_alone)
            || !self.allowances.iter().all(|it| it.admits(self.least_charge(account, it)))
        {
            return None;
        }
        (self.attempt(account, effort)
            || self.dead_ends > MAX_DEAD_ENDS && self.attempt_evenly(account, effort))
        .then(|| {
            let sets = self.steps.iter().map(|step| &self.chosen[step.cards()]);
            let links = sets.map(|set| account.topology().within(set)).sum();
            let wanted =
                self.added(account).filter(|(card, _)| self.request.wants(card.device.vendor));
            node_cost(self.policy, wanted, links)
                + self.cuts.iter().map(|it| it.cost.of_its_node()).sum()
        })
    }

    fn attempt(&mut self, account: &NodeAccount, effort: Effort) -> bool {
        self.own.clear();
        self.own.resize(account.cards().len() * self.stage_count, Load::default());
        self.chosen.clear();
        self.cuts.clear();
        (self.dead_ends, self.link_steps) = (0, effort as u32);
        self.descend(account, 0)
    }

    /// Filling one card first can leave the next more containers than it has slots.
    fn attempt_evenly(&mut self, account: &NodeAccount, effort: Effort) -> bool {
        let even = Policy { card: Some(Packing::Spread), ..Policy::default() };
        let own = (std::mem::replace(&mut self.policy, even), self.losses.take());
        let fits = self.attempt(account, effort);
        (self.policy, self.losses) = own;
        fits
    }

    /// For a node that was refused: whether there may be a way all the same.
    pub fn gives_up(&mut self, account: &NodeAccount) -> bool {
        let left =
            |amount: fn(&Card) -> u64| account.cards().iter().map(amount).map(u128::from).sum();
        let memory = |it: &Card| it.device.bookable().saturating_sub(it.load.memory).0;
        let slots = |it: &Card| it.device.most_holders(true).saturating_sub(it.load.slots).into();
        let adds_up = self.least(account, |_, Load { memory: Mib(it), .. }| it.into())
            <= left(memory)
            && self.least(account, |_, load| load.slots.into()) <= left(slots);
        self.dead_ends = 0;
        adds_up && self.run(account, Effort::Quick).is_none() && self.dead_ends > MAX_DEAD_ENDS
    }

    /// What the last successful run on `account` chose.
    pub fn assignment(&self, account: &NodeAccount) -> Assignment {
        let grants = |step: &Step| {
            let entry = |position: usize| {
                let (at, cut) =
                    (self.chosen[position], self.cuts.iter().find(|it| it.position == position));
                let own =
                    || share(&self.request.constraints, &step.owner.ask, &account.cards()[at]);
                (at, cut.map_or_else(own, |it| it.share))
            };
            let mut set: Vec<_> = step.cards().map(entry).collect();
            set.sort_unstable_by_key(|(at, share)| (*at, share.start));
            let grant = |(at, share): (usize, _)| Grant {
                id: account.cards()[at].device.id.clone(),
                share,
            };
            (step.owner.container.clone(), set.into_iter().map(grant).collect())
        };
        Assignment { containers: self.steps.iter().map(grants).collect() }
    }

    /// For a node that was refused, though each container fits alone.
    pub fn quota_in_the_way(&mut self, account: &NodeAccount) -> Option<OverQuota> {
        let needs = self.allowances.iter().map(|it| (it, self.least_charge(account, it)));
        if let Some((allowance, need)) = needs.into_iter().find(|(it, need)| !it.admits(*need)) {
            return Some(allowance.refusal(Some(need)));
        }
        let allowances = std::mem::take(&mut self.allowances);
        let fits_without = !allowances.is_empty() && self.run(account, Effort::Quick).is_some();
        self.allowances = allowances;
        fits_without.then(|| self.exceeded(account))?.map(|allowance| allowance.refusal(None))
    }

    /// What `ask` comes to on each card that has room for it alone.
    fn shares<'b>(
        &'b self,
        account: &'b NodeAccount,
        ask: &'b Ask,
    ) -> impl Iterator<Item = (Kind, Load)> {
        let share = move |card| {
            let (share, times) = instances::offer(self.request, ask, account, card).ok()?;
            Some(repeat_n(((ask.vendor, share.profile), share.into()), times))
        };
        account.cards().iter().filter_map(share).flatten()
    }

    fn least_charge(&self, account: &NodeAccount, allowance: &Allowance) -> u128 {
        self.least(account, |kind, load| allowance.read(kind, load))
    }

    /// No choice of cards comes to less of `measure`.
    fn least(&self, account: &NodeAccount, measure: impl Fn(Kind, Load) -> u128) -> u128 {
        let mut by_stage = vec![0; self.stage_count];
        for step in &self.steps {
            let shares = self.shares(account, &step.owner.ask);
            let mut charges: Vec<_> = shares.map(|(kind, load)| measure(kind, load)).collect();
            charges.sort_unstable();
            let least: u128 = charges.iter().take(step.cards().len()).sum();
            by_stage[step.stages.clone()].iter_mut().for_each(|sum| *sum += least);
        }
        by_stage.into_iter().max().unwrap_or(0)
    }

    /// A quota that the cards chosen so far would break.
    pub(super) fn exceeded(&self, account: &NodeAccount) -> Option<&Allowance> {
        self.allowances.iter().find(|allowance| {
            let charges = self.added(account).map(|(card, load)| allowance.read(kind(card), load));
            let of_cut = |Cut { at, share, .. }: &Cut| {
                allowance.read((account.cards()[*at].device.vendor, share.profile), (*share).into())
            };
            let cuts = self.cuts.iter().filter(|it| !it.is_borrowed).map(of_cut);
            !allowance.admits(charges.chain(cuts).sum())
        })
    }

    pub(super) fn descend(&mut self, account: &NodeAccount, depth: usize) -> bool {
        let Some(step) = self.steps.get(depth) else { return true };
        let (ask, pinned) = (&step.owner.ask, self.pods_card(depth));
        let mut ties = Ties::default();
        let candidate = |(at, card)| {
            let (row, is_pinned_elsewhere) = (self.row(at), pinned.is_some_and(|it| it != at));
            let beside = peak(&row[step.stages.clone()]).plus(self.cut_load(at));
            let share = fit(self.request, ask, account, card, beside).ok();
            let share = share.filter(|_| !(ask.on_pods_card && is_pinned_elsewhere))?;
            let after = peak(row).peak(beside.plus(share.into()));
            let loss = self.losses.as_ref().and_then(|losses| {
                let so_far = if peak(row).is_idle() { 0.0 } else { losses(card, peak(row))? };
                Some(ties.settle(losses(card, after)? - so_far))
            });
            Some(Candidate { cost: card_cost(self.policy, card, peak(row), after, loss), at })
        };
        let open: Vec<_> = account.cards().iter().enumerate().filter_map(candidate).collect();
        if account.cards().iter().all(|it| instances::slicing(self.request, ask, it).is_none()) {
            return self.complete(account, depth, open);
        }
        // An instance is the last resort of a container that can do without one.
        let cards = open.iter().filter(|it| !account.cards()[it.at].device.is_instance());
        self.complete(account, depth, cards.copied().collect())
            || self.pick_one_by_one(account, depth, &open, Vec::new())
    }

    /// Completes a container's set with cards of `open`, in every way if it must, the best first.
    fn complete(&mut self, account: &NodeAccount, depth: usize, mut open: Vec<Candidate>) -> bool {
        let before = self.chosen.len();
        let Some(best) = self.best_completion(account, depth, &mut open) else { return false };
        self.chosen.extend(&best);
        self.load(account, depth, self.steps[depth].cards(), Load::plus);
        if self.exceeded(account).is_none() && self.descend(account, depth + 1) {
            return true;
        }
        self.load(account, depth, self.steps[depth].cards(), without);
        self.chosen.truncate(before);
        self.dead_ends += 1;

        // Every other set lacks the first of these cards, or has it and lacks the second, and so on.
        for card in best {
            let unlike = open.iter().filter(|it| !self.are_twins(account, depth, it.at, card));
            let unlike = unlike.copied().collect();
            if self.dead_ends <= MAX_DEAD_ENDS && self.complete(account, depth, unlike) {
                return true;
            }
            open.retain(|it| it.at != card);
            self.chosen.push(card);
        }
        self.chosen.truncate(before);
        false
    }

    fn best_completion(
        &mut self,
        account: &NodeAccount,
        depth: usize,
        open: &mut [Candidate],
    ) -> Option<Vec<usize>> {
        let cards = self.steps[depth].cards();
        if cards.len() == 1 {
            return open.iter().min().map(|card| vec![card.at]);
        }
        open.sort_unstable();
        let (kept, want) = (&self.chosen[cards.start..], cards.end - self.chosen.len());
        let zone = |at: usize| {
            account.cards()[at].device.numa.filter(|_| self.request.constraints.numa_bound)
        };
        let mut zones: BTreeSet<_> = open.iter().map(|card| zone(card.at)).collect();
        zones.retain(|it| kept.iter().all(|at| zone(*at) == *it));
        let best_in = |wanted| {
            let open: Vec<_> =
                open.iter().filter(|card| zone(card.at) == wanted).copied().collect();
            best_set(account.topology(), kept, &open, want, &mut self.link_steps)
        };
        zones.into_iter().filter_map(best_in).min().map(|(_, set)| set)
    }

    /// Adds a container's shares to the cards at these positions of `chosen`, or takes them away.
    pub(super) fn load(
        &mut self,
        account: &NodeAccount,
        depth: usize,
        positions: Range<usize>,
        operation: fn(Load, Load) -> Load,
    ) {
        let step = &self.steps[depth];
        for at in &self.chosen[positions] {
            let share = share(&self.request.constraints, &step.owner.ask, &account.cards()[*at]);
            let cells = &mut self.own[at * self.stage_count..][step.stages.clone()];
            cells.iter_mut().for_each(|load| *load = operation(*load, share.into()));
        }
    }

    /// The card that an earlier container chose for all that go on one.
    pub(super) fn pods_card(&self, depth: usize) -> Option<usize> {
        let step = self.steps[..depth].iter().find(|step| step.owner.ask.on_pods_card)?;
        Some(self.chosen[step.first])
    }

    /// The instances that the pod is to have of a card.
    pub(super) fn own_cuts(&self, card: usize) -> impl Iterator<Item = Share> {
        self.cuts.iter().filter(move |it| it.at == card && !it.is_borrowed).map(|it| it.share)
    }

    pub(super) fn cut_load(&self, card: usize) -> Load {
        self.own_cuts(card).map(Load::from).fold(Load::default(), Load::plus)
    }

    /// The same, and everyone else's.
    pub(super) fn taken(&self, at: usize, card: &Card) -> Vec<Place> {
        card.places.iter().copied().chain(self.own_cuts(at).filter_map(Share::place)).collect()
    }

    pub(super) fn row(&self, card: usize) -> &[Load] {
        &self.own[card * self.stage_count..][..self.stage_count]
    }

    fn added<'b>(
        &'b self,
        account: &'b NodeAccount,
    ) -> impl Iterator<Item = (&'b Card, Load)> + Clone {
        account.cards().iter().enumerate().map(|(at, card)| (card, peak(self.row(at))))
    }

    /// Whether two candidates are interchangeable, so that what failed on one fails on both.
    pub(super) fn are_twins(
        &self,
        account: &NodeAccount,
        depth: usize,
        one: usize,
        other: usize,
    ) -> bool {
        let state = |at: usize| {
            let card @ Card { device, load, uncut, .. } = &account.cards()[at];
            let size = (device.memory, uncut, device.bookable(), device.taken_by_others());
            let kind = (
                device.mode,
                device.most_holders(true),
                device.profile(),
                device.offered_by_profile,
                device.is_instance(),
                device.takes_shares,
            );
            let numa = device.numa.filter(|_| self.request.constraints.numa_bound);
            let cuts = (&device.slicing, self.taken(at, card));
            (size, kind, numa, load, cuts, self.row(at), self.pods_card(depth) == Some(at))
        };
        state(one) == state(other)
    }
}

fn kind(card: &Card) -> Kind {
    (card.device.vendor, card.device.profile())
}

pub(super) fn peak(loads: &[Load]) -> Load {
    loads.iter().copied().fold(Load::default(), Load::peak)
}

/// Undoes a share that fitted. An exclusive one had its stages to itself.
pub(super) fn without(load: Load, added: Load) -> Load {
    Load {
        memory: load.memory.saturating_sub(added.memory),
        compute: load.compute.saturating_sub(added.compute),
        slots: load.slots - 1,
        ..Load::default()
    }
}
