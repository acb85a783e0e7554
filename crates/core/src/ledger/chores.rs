//! What the leader must ask of the API server. A chore that fails or is lost comes up again.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::nominate::REPRIEVE;
use super::retry::most_deserving_first;
use super::{Ledger, PodRef, Promise, Stage, Stray, Waiter};
use crate::assignment::Assignment;
use crate::books::PodUid;

/// Time for the watch to show what a chore did.
const REST: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq, Eq)]
pub enum Chore {
    /// Read the pod, and report to [`Ledger::settle`].
    ReadBack(PodRef),
    /// Write the assignment, if a consistent read shows that the pod still has none and never ran.
    Assign { pod: PodRef, assignment: Assignment },
    /// Tell a pod that has a node why it has no cards.
    Explain { pod: PodRef, reason: String },
    /// Evict all the victims or none, and report to [`Ledger::eviction_refused`]. As the last
    /// resort it `breaks_budgets`: a victim that cannot be evicted is then deleted.
    Preempt { pod: PodRef, node: String, victims: Vec<PodRef>, breaks_budgets: bool },
    /// Evict a pod that its node keeps from starting, so that its controller makes another.
    EvictOverbooked(PodRef),
    /// Delete a pod that a deposed leader placed past a quota. No budget of its own may keep it.
    UndoOverQuota { pod: PodRef, reason: String },
}

impl Ledger {
    /// Drops the promises that have expired, and returns the pods whose write the watch has not shown.
    pub fn sweep(&mut self, now: Instant) -> Vec<PodRef> {
        self.tombstones.retain(|_, until| *until > now);
        self.sweep_guests(now);
        self.guarded.retain(|_, until| *until > now);
        let spared = self.spared.len();
        self.spared.retain(|_, until| *until > now);
        self.roomier.has_more_victims |= self.spared.len() < spared;

        let is_overdue = |(_, waiter): &(&PodUid, &Waiter)| {
            waiter.promise.as_ref().is_some_and(|promise| promise.due <= now)
        };
        let overdue: BTreeSet<_> =
            self.waiters.iter().filter(is_overdue).map(|it| it.0.clone()).collect();
        let mut unsettled = Vec::new();
        for uid in overdue {
            let Some(waiter) = self.waiters.get_mut(&uid) else { continue };
            let Some(Promise { stage, .. }) = &waiter.promise else { continue };
            match stage {
                // A nomination is kept again at once if the pod's status still has it. The pod is
                // woken, so kube-scheduler clears that if the node has become unfit.
                Stage::Nominated(_) | Stage::Reserved => self.withdraw(&uid),
                Stage::Sent if waiter.rests_until <= now => {
                    waiter.rests_until = now + REST;
                    unsettled.push(waiter.applicant.standing.pod.clone());
                }
                Stage::Sent => {}
            }
        }
        unsettled
    }

    pub fn chores(&mut self, now: Instant) -> Vec<Chore> {
        let mut chores: Vec<_> = self.sweep(now).into_iter().map(Chore::ReadBack).collect();
        self.keep_nominated_room(now);
        let due = self.waiters.iter().filter(|(uid, waiter)| {
            waiter.rests_until <= now && (waiter.is_nominated() || self.strays.contains_key(uid))
        });
        for pod in most_deserving_first(due.map(|(_, it)| &it.applicant.standing).collect()) {
            let uid = pod.uid.clone();
            let chore = self.preempt(pod.clone()).or_else(|| self.assign_late(pod, now));
            if let (Some(_), Some(waiter)) = (&chore, self.waiters.get_mut(&uid)) {
                waiter.rests_until = now + REST;
            }
            chores.extend(chore);
        }
        for pod in self.overbooked() {
            self.spared.insert(pod.uid.clone(), now + REPRIEVE);
            chores.push(Chore::EvictOverbooked(pod));
        }
        for uid in std::mem::take(&mut self.latecomers) {
            let staying = self.holders.get(&uid).filter(|standing| !standing.is_leaving);
            let Some((standing, excess)) = staying.zip(self.books.overdraft(&uid)) else {
                continue;
            };
            if !self.spared.contains_key(&uid) {
                let (pod, reason) = (standing.pod.clone(), excess.to_string());
                chores.push(Chore::UndoOverQuota { pod, reason });
                self.spared.insert(uid.clone(), now + REPRIEVE);
            }
            self.latecomers.insert(uid);
        }
        chores
    }

    /// Has a pod's chore done again with the next, as it failed for a passing reason.
    pub fn hurry(&mut self, uid: &PodUid, now: Instant) {
        if let Some(waiter) = self.waiters.get_mut(uid) {
            waiter.rests_until = now;
        }
    }

    fn preempt(&self, pod: PodRef) -> Option<Chore> {
        let waiter = self.waiters.get(&pod.uid).filter(|waiter| waiter.is_nominated())?;
        let node = waiter.promise.as_ref()?.placement.node.clone();
        let awaited = self.awaited_by(&pod.uid).into_iter().filter_map(|uid| self.standing(uid));
        let victims: Vec<_> =
            awaited.filter(|it| !it.is_leaving).map(|it| it.pod.clone()).collect();
        let is_on_record = waiter.applicant.nominated.as_ref() == Some(&node);
        // It may have taken over the victims of a lower pod that had no other choice.
        let breaks_budgets =
            waiter.breaks_budgets || victims.iter().any(|it| self.guarded.contains_key(&it.uid));
        let is_due = !victims.is_empty() || !is_on_record;
        is_due.then_some(Chore::Preempt { pod, node, victims, breaks_budgets })
    }

    fn assign_late(&mut self, pod: PodRef, now: Instant) -> Option<Chore> {
        let Stray { node, applicant, refusal, .. } = self.strays.get(&pod.uid)?;
        let book = self.books.node(node).filter(|book| book.has_inventory());
        // The pods of a node that no agent of ours serves are another program's.
        if book.is_none() || self.gate(node, applicant).is_some() || applicant.standing.is_leaving {
            return None;
        }
        let reason = match refusal.clone() {
            Some(refusal) => refusal,
            None if applicant.request.is_empty() => return None,
            None => match self.send(&pod.uid, &node.clone(), now) {
                Ok(assignment) => return Some(Chore::Assign { pod, assignment }),
                Err(rejection) => rejection.to_string(),
            },
        };
        let told = self.waiters.get_mut(&pod.uid)?.told.replace(reason.clone());
        (told.as_ref() != Some(&reason)).then_some(Chore::Explain { pod, reason })
    }

    /// Those that their node refuses, unless the books know that their cards have room.
    fn overbooked(&self) -> Vec<PodRef> {
        let refused = self.reports.iter().flat_map(|(node, report)| {
            report.overbooked.iter().filter(|uid| {
                self.books.node(node).is_some_and(|it| {
                    it.is_overbooked_by(uid, |_| false) || it.may_meet_claims(uid)
                })
            })
        });
        let refused = refused.filter(|uid| !self.spared.contains_key(uid));
        let refused = refused.filter_map(|uid| self.holders.get(uid));
        most_deserving_first(refused.filter(|standing| !standing.is_leaving).collect())
    }
}
