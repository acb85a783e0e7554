//! Who may leave for a group, and what each would cost.
//!
//! A guarantee holds against every other namespace, also against a higher priority. Otherwise one
//! namespace would preempt what the other then reclaimed, in turn and for ever.

use std::cell::{OnceCell, RefCell};
use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use aliquot_model::{Holder, NodeAccount, Uid};
use itertools::Itertools;

use super::group::{Means, Resident, Residents};
use super::loans::Loans;
use super::node::{self, Budget, Candidate, Occupancy, Rank};
use crate::state::ClusterState;

pub struct Judge<'a> {
    residents: &'a dyn Residents,
    means: Means,
    priority: i32,
    namespace: &'a str,
    /// The victims so far.
    gone: HashSet<Uid>,
    /// The group's own members that are seated so far.
    pub(super) seated: HashSet<Uid>,
    spoken_for: Vec<&'a Budget>,
    passing: Vec<Uid>,
    loans: OnceCell<Loans>,
    /// A gang is weighed once, and not on each of its nodes.
    gangs: RefCell<HashMap<usize, Rc<Gang<'a>>>>,
}

#[derive(Default)]
struct Gang<'a> {
    /// The members that it cannot do without.
    needed: HashSet<&'a Uid>,
    /// All that stay, in order. It is on no node, and is `None` if the gang may not be evicted.
    whole: Option<Candidate<'a>>,
}

impl<'a> Judge<'a> {
    /// `priority` and `namespace` are those of the pods that need room.
    pub fn new(
        residents: &'a dyn Residents,
        means: Means,
        priority: i32,
        namespace: &'a str,
    ) -> Self {
        let passing = if means == Means::Free { Vec::new() } else { residents.passing() };
        let is_due =
            |uid: &&Uid| residents.resident(uid).is_some_and(|it| it.is_doomed && !it.is_leaving);
        let spoken_for =
            passing.iter().filter(is_due).flat_map(|it| residents.budgets(it)).collect();
        let (gone, seated, loans, gangs) = Default::default();
        Self {
            residents,
            means,
            priority,
            namespace,
            gone,
            seated,
            spoken_for,
            passing,
            loans,
            gangs,
        }
    }

    pub fn occupancy<'b>(
        &'b self,
        cluster: &ClusterState,
        node: &'b str,
        account: &'b NodeAccount,
    ) -> Occupancy<'b> {
        let mut occupancy =
            Occupancy { spoken_for: &self.spoken_for, ..Occupancy::new(node, account) };
        for (uid, holder) in account.holders().filter(|(_, it)| it.unaccounted.is_none()) {
            let Some(resident) =
                self.residents.resident(uid).filter(|_| !self.seated.contains(uid))
            else {
                continue;
            };
            if self.gone.contains(uid) || self.is_free(cluster, holder, resident) {
                occupancy.leaving.push(uid);
            } else if resident.is_staying() || self.means == Means::Wait {
                let candidate = self.candidate(cluster, account, (uid, holder), resident);
                // Each member of a gang stands for all of it.
                let is_new = |new: &Candidate| {
                    new.gang.is_none() || occupancy.candidates.iter().all(|it| it.pods != new.pods)
                };
                let candidate = candidate.filter(is_new);
                occupancy.candidates.extend(candidate);
            }
        }
        occupancy
    }

    /// From here on these count as gone.
    pub(super) fn condemn(&mut self, cluster: &ClusterState, victims: &[Uid]) {
        self.gangs.get_mut().clear();
        for uid in victims.iter().filter(|uid| self.gone.insert((*uid).clone())) {
            self.spoken_for.extend(self.residents.budgets(uid));
            self.passing.push(uid.clone());
            if let Some((loans, (_, holder))) = self.loans.get_mut().zip(cluster.holder(uid)) {
                loans.repay(holder);
            }
        }
    }

    /// Whether victims that were chosen a while ago are still all borrowed, where they must be.
    pub fn keeps_guarantees(&self, cluster: &ClusterState, victims: &[Uid]) -> bool {
        let busy =
            victims.iter().filter(|uid| self.residents.resident(uid).is_none_or(|it| !it.is_idle));
        let holders = busy.filter_map(|uid| Some((uid, cluster.holder(uid)?.1)));
        let candidate = |(uid, holder)| Candidate {
            repayments: self.loans(cluster).repayments(&[holder]),
            ..Candidate::new(uid, holder, Rank::Priority(0), 0)
        };
        let shielded =
            holders.filter(|(_, it)| self.is_shielded(cluster, it)).map(candidate).collect_vec();
        node::keeps_guarantees(&shielded.iter().collect_vec())
    }

    /// Whether a guarantee has a say in the eviction of `holder`.
    pub fn is_shielded(&self, cluster: &ClusterState, holder: &Holder) -> bool {
        cluster.has_guarantees()
            && holder.scope.namespace != self.namespace
            && !self.loans(cluster).repayments(&[holder]).is_empty()
    }

    fn loans(&self, cluster: &ClusterState) -> &Loans {
        self.loans.get_or_init(|| Loans::new(cluster, &self.passing))
    }

    /// Whether its room can be counted on, at no cost.
    fn is_free(&self, cluster: &ClusterState, holder: &Holder, resident: Resident) -> bool {
        let Resident { priority, is_leaving, is_reserved, is_kept, is_doomed, .. } = resident;
        let (is_lower, reclaims) = (priority < self.priority, self.means == Means::Reclaim);
        let may_be_displaced = || match self.is_shielded(cluster, holder) {
            true => (is_lower || reclaims) && self.loans(cluster).is_beyond(holder),
            false => is_lower,
        };
        match self.means {
            _ if resident.is_staying() => false,
            Means::Free => false,
            Means::Overtake => is_kept && is_lower,
            // A long wait is no claim on what another pod is owed, or has had room made for.
            Means::Leaving | Means::Reclaim if is_kept => true,
            Means::Preempt if is_kept => is_lower,
            Means::Wait | Means::Move => !is_reserved,
            _ if is_reserved => may_be_displaced(),
            Means::Preempt => is_lower || (is_doomed || resident.is_idle) && is_leaving,
            Means::Leaving | Means::Reclaim => true,
        }
    }

    fn candidate<'b>(
        &'b self,
        cluster: &ClusterState,
        account: &'b NodeAccount,
        (uid, holder): (&'b Uid, &'b Holder),
        resident: Resident,
    ) -> Option<Candidate<'b>> {
        let Resident { priority, created, ends, .. } = resident;
        let alone = |rank, created| Candidate::new(uid, holder, Rank::Priority(rank), created);
        match self.means {
            Means::Free | Means::Overtake | Means::Leaving => None,
            // Nobody knows when a pod will end, but one that has run for long is likely to run on for long.
            Means::Wait => (!resident.is_kept).then(|| Candidate {
                bulk: u64::from(resident.has_run_for) + 1,
                ..alone((!ends).into(), created)
            }),
            Means::Move => {
                self.residents.mover(uid).filter(|_| priority <= self.priority)?;
                self.charge(alone(0, created), &[(uid, resident)])
            }
            Means::Preempt | Means::Reclaim => {
                self.victim(cluster, account, (uid, holder), resident)
            }
        }
    }

    fn victim<'b>(
        &'b self,
        cluster: &ClusterState,
        account: &'b NodeAccount,
        (uid, holder): (&'b Uid, &'b Holder),
        resident: Resident,
    ) -> Option<Candidate<'b>> {
        let gang = self.residents.gang(uid).map(|number| self.gang(cluster, number, uid));
        let Some(gang) = gang.filter(|it| it.needed.contains(uid)) else {
            let alone = Candidate::new(uid, holder, Rank::Priority(0), 0);
            return self.weigh(cluster, alone, &[(uid, resident)]);
        };
        let whole: Candidate<'b> = gang.whole.clone()?;
        let all = whole.gang.as_deref()?;
        let here = account.holders().filter(|(it, _)| all.binary_search(it).is_ok()).collect_vec();
        let cards =
            here.iter().flat_map(|it| it.1.allocation.iter()).map(|it| it.0).unique().collect();
        Some(Candidate { pods: here.iter().map(|it| it.0).collect(), cards, ..whole })
    }

    fn gang(&self, cluster: &ClusterState, number: usize, member: &Uid) -> Rc<Gang<'a>> {
        let weigh = || {
            let Some((members, size)) = self.residents.members(member) else {
                return Rc::default();
            };
            let present = members.into_iter().filter(|it| !self.gone.contains(it));
            let present = present.filter_map(|it| Some((it, self.residents.resident(it)?)));
            let mut staying = present.filter(|(_, it)| it.is_staying()).collect_vec();
            staying.sort_by_key(|(uid, it)| (it.created, *uid));
            let gang = Some(staying.iter().map(|it| it.0.clone()).sorted().collect());
            let whole = self.weigh(cluster, Candidate { gang, ..Candidate::nowhere() }, &staying);
            Rc::new(Gang { needed: staying.iter().take(size).map(|it| it.0).collect(), whole })
        };
        self.gangs.borrow_mut().entry(number).or_insert_with(weigh).clone()
    }

    /// Fills in what the eviction of `all` costs, if they may be evicted.
    fn weigh<'b>(
        &self,
        cluster: &ClusterState,
        mut candidate: Candidate<'b>,
        all: &[(&Uid, Resident)],
    ) -> Option<Candidate<'b>>
    where
        'a: 'b,
    {
        // One member of high priority must not shield a whole gang.
        let priority = all.iter().map(|(_, it)| it.priority).min()?;
        let created = all.iter().map(|(_, it)| it.created).min()?;
        let is_lower = priority < self.priority;
        (candidate.rank, candidate.created) = (Rank::Priority(priority), created);
        let mut with_gpus = all.iter().filter(|(uid, _)| cluster.holds(uid)).peekable();
        if with_gpus.peek().is_some() && with_gpus.all(|(_, it)| it.is_idle) {
            return self.charge(Candidate { rank: Rank::Idle, ..candidate }, all);
        }
        let holders = all
            .iter()
            .filter(|_| cluster.has_guarantees())
            .filter_map(|(it, _)| Some(cluster.holder(it)?.1))
            .collect_vec();
        if let Some(holder) = holders.iter().find(|it| self.is_shielded(cluster, it)) {
            let loans = self.loans(cluster);
            candidate.repayments = loans.repayments(&holders);
            candidate.repayments.iter().find(|it| it.amount <= it.borrowed)?;
            if self.means == Means::Reclaim {
                let over = Reverse(loans.excess(&holder.scope.namespace));
                candidate.rank = Rank::Borrower { over, priority, created: Reverse(created) };
            }
        }
        if !is_lower && matches!(candidate.rank, Rank::Priority(_)) {
            return None;
        }
        self.charge(candidate, all)
    }

    /// Adds the disruption budgets of its pods.
    fn charge<'b>(
        &self,
        mut candidate: Candidate<'b>,
        all: &[(&Uid, Resident)],
    ) -> Option<Candidate<'b>>
    where
        'a: 'b,
    {
        for (uid, resident) in all {
            if resident.is_spared {
                return None;
            }
            candidate.is_guarded |= resident.is_guarded;
            for budget in self.residents.budgets(uid) {
                match candidate.budgets.iter_mut().find(|(it, _)| std::ptr::eq(*it, budget)) {
                    Some((_, count)) => *count += 1,
                    None => candidate.budgets.push((budget, 1)),
                }
            }
        }
        Some(candidate)
    }
}
