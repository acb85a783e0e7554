//! What the leader must ask of the API server. An action that fails or is lost comes up again.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use aliquot_cluster::defrag::Moves;
use aliquot_cluster::pod_state::{Nomination, PodRef, UnassignedPod};
use aliquot_model::{Assignment, Uid};

use super::claim::{ClaimKey, keys};
use super::gangs::GangQuery;
use super::reservation::{REPRIEVE, REST, Reservation, Stage, Waiter};
use super::room::most_deserving_first;
use super::store::{ResizeWrite, SchedulerState};

/// For how long the controller of a pod that was evicted as idle has nobody evicted for its own.
const HUMILITY: Duration = Duration::from_secs(3600);

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Read the pod, and report to [`SchedulerState::settle`].
    ReadBack(PodRef),
    /// Write the assignment, if a consistent read shows that the pod still has none and never ran.
    Assign { pod: PodRef, assignment: Assignment },
    /// Tell a pod that has a node why it has no cards.
    Explain { pod: PodRef, reason: String },
    /// Evict all the victims or none, and report to [`SchedulerState::eviction_refused`]. As the last
    /// resort it `breaks_budgets`: a victim that cannot be evicted is then deleted.
    Preempt {
        pod: PodRef,
        node: String,
        victims: Vec<PodRef>,
        breaks_budgets: bool,
        reclaims: bool,
    },
    /// Write the record. Then evict all the pods or none, and report as for a preemption.
    Move { record: Moves, pods: Vec<PodRef> },
    /// Read, and report to [`SchedulerState::observe_gangs`].
    ReadGangs(GangQuery),
    /// Evict a member of a gang whose other members find no room.
    EvictFromHalfGang(PodRef),
    /// Take a node that keeps no room for the pod out of its status, where it would hold the
    /// node's CPU and memory, and hide the pod from autoscalers.
    ClearNomination(PodRef),
    /// Evict a pod that its node keeps from starting, so that its controller makes another.
    EvictOverbooked(PodRef),
    /// Write it to the pod, and tell the pod unless it is only applying.
    Resize(ResizeWrite),
    /// Delete a pod that has borrowed memory that its owner waits for. No budget may keep it.
    EvictBorrower(PodRef),
    /// Take the devices of this version of a claim away, so that its pod is placed anew.
    Deallocate { claim: ClaimKey, version: String },
    /// Delete a pod that a deposed leader or kube-scheduler placed past a quota. No budget of its own may keep it.
    UndoOverQuota { pod: PodRef, reason: String },
}

impl SchedulerState {
    /// Drops the reservations that have expired, and returns the pods whose write the watch has not shown.
    pub fn sweep(&mut self, now: Instant) -> Vec<PodRef> {
        self.tombstones.retain(|_, until| *until > now);
        self.sweep_non_gpu_pods(now);
        self.queue.retain(|uid| self.waiters.get(uid).is_some_and(Waiter::is_queued));
        self.guarded.retain(|_, until| *until > now);
        self.reclaimed.retain(|_, until| *until > now);
        let spared = self.spared.len();
        self.spared.retain(|_, until| *until > now);
        self.roomier.has_more_victims |= self.spared.len() < spared;

        let is_overdue = |(_, waiter): &(&Uid, &Waiter)| {
            waiter.reservation.as_ref().is_some_and(|reservation| reservation.due <= now)
        };
        let overdue: BTreeSet<_> =
            self.waiters.iter().filter(is_overdue).map(|it| it.0.clone()).collect();
        let mut unsettled = Vec::new();
        for uid in overdue {
            let Some(waiter) = self.waiters.get_mut(&uid) else { continue };
            let Some(Reservation { stage, placement, .. }) = &waiter.reservation else { continue };
            match stage {
                // Its gang, or the longest wait, has a time of its own.
                Stage::Kept => {}
                Stage::Nominated(_) | Stage::Reserved if self.gangs.round_of(&uid).is_some() => {}
                // The room has been free all this while, so the node is unfit in some other way.
                Stage::Nominated(awaited) if awaited.is_empty() => {
                    waiter.abandoned = Some(placement.node.clone());
                    waiter.doubt(true);
                    self.withdraw(&uid);
                }
                // A nomination is kept again at once if the pod's status still has it.
                Stage::Nominated(_) => self.withdraw(&uid),
                Stage::Reserved if waiter.is_queued() => self.withdraw(&uid),
                Stage::Reserved => {
                    waiter.doubt(false);
                    self.withdraw(&uid);
                }
                Stage::Sent if waiter.rests_until <= now => {
                    waiter.rests_until = now + REST;
                    unsettled.push(waiter.pending.meta.pod.clone());
                }
                Stage::Sent => {}
            }
        }
        unsettled
    }

    /// A follower decides nothing, and only lets go of what is stale.
    pub fn follow(&mut self, now: Instant) {
        self.sweep(now);
        (self.roomier, self.gangs.urgent, self.claims.unchecked) = Default::default();
        if let Some(record) = self.moves.on_record.clone().filter(|it| *it != self.moves.record()) {
            self.follow_moves(record, now);
        }
    }

    pub fn actions(&mut self, now: Instant) -> Vec<Action> {
        let unsettled = self.sweep(now);
        // First, as a program waits for it.
        let mut actions: Vec<_> =
            self.borrowers(now).into_iter().map(Action::EvictBorrower).collect();
        actions.extend(unsettled.into_iter().map(Action::ReadBack));
        actions.extend(self.tend_resizes(now).into_iter().map(Action::Resize));
        self.tend_rounds(now);
        self.resume(now);
        self.choose_again_where_stale(now);
        self.defrag_unasked(now);
        actions.extend(self.half_gangs(now).into_iter().map(Action::EvictFromHalfGang));
        actions.extend(self.gang_queries(now).into_iter().map(Action::ReadGangs));
        let due = self.waiters.iter().filter(|(uid, waiter)| {
            waiter.rests_until <= now
                && (waiter.is_nominated()
                    || waiter.has_stale_nomination()
                    || self.unassigned_pods.contains_key(uid))
        });
        for pod in most_deserving_first(due.map(|(_, it)| &it.pending.meta).collect()) {
            let uid = pod.uid.clone();
            let action = match self.unassigned_pods.contains_key(&uid) {
                true => self.assign_late(pod, now),
                false => self.preempt(pod),
            };
            if let Some(Action::Preempt { victims, .. }) = &action {
                let idle = victims.iter().filter(|it| self.idle.contains(&it.uid));
                let controllers = idle.filter_map(|it| self.holders.get(&it.uid)?.lineage());
                self.reclaimed.extend(controllers.map(|it| (it, now + HUMILITY)));
            }
            if let (Some(action), Some(waiter)) = (&action, self.waiters.get_mut(&uid)) {
                // kube-scheduler clears the field at each try, unless the victims have a lower priority.
                let only_renames = matches!(action, Action::Preempt { victims, .. } if victims.is_empty())
                    && waiter.is_on_record()
                    && waiter
                        .victims
                        .iter()
                        .all(|it| !self.holders.contains_key(it) || self.leaving.contains(it));
                waiter.rests_until = now + if only_renames { 5 * REST } else { REST };
            }
            actions.extend(action);
        }
        actions.extend(self.tend_moves(now).map(|(record, pods)| Action::Move { record, pods }));
        for pod in self.overbooked() {
            self.spared.insert(pod.uid.clone(), now + REPRIEVE);
            actions.push(Action::EvictOverbooked(pod));
        }
        let stranded = self.stranded_claims(now).into_iter();
        actions.extend(stranded.map(|(claim, version)| Action::Deallocate { claim, version }));
        for (pod, excess) in self.claimants_over_quota(now) {
            let reason = format!("another scheduler allocated its claim, and {excess}");
            actions.push(Action::UndoOverQuota { pod, reason });
        }
        for uid in std::mem::take(&mut self.latecomers) {
            let staying = self.holders.get(&uid).filter(|meta| !meta.is_leaving);
            let Some((meta, excess)) = staying.zip(self.cluster.overdraft(&uid)) else {
                continue;
            };
            if !self.spared.contains_key(&uid) {
                let pod = meta.pod.clone();
                let reason = format!("it was placed during a change of leader, and {excess}");
                actions.push(Action::UndoOverQuota { pod, reason });
                self.spared.insert(uid.clone(), now + REPRIEVE);
            }
            self.latecomers.insert(uid);
        }
        actions
    }

    /// Has a pod's action done again with the next, as it failed for a passing reason.
    pub fn hurry(&mut self, uid: &Uid, now: Instant) {
        if let Some(waiter) = self.waiters.get_mut(uid) {
            waiter.rests_until = now;
        }
    }

    fn preempt(&self, pod: PodRef) -> Option<Action> {
        let waiter = self.waiters.get(&pod.uid)?;
        if !waiter.is_nominated() {
            return waiter.has_stale_nomination().then_some(Action::ClearNomination(pod));
        }
        let node = waiter.reservation.as_ref()?.placement.node.clone();
        let may_evict = !waiter.victims.is_empty() && self.may_evict_for(&pod.uid);
        let victims = waiter.victims.iter().filter(|_| may_evict).filter_map(|uid| self.meta(uid));
        let victims: Vec<_> =
            victims.filter(|it| !it.is_leaving).map(|it| it.pod.clone()).collect();
        let is_due = !victims.is_empty() || waiter.pending.nomination != Nomination::of(&node);
        let Waiter { breaks_budgets, reclaims, .. } = *waiter;
        is_due.then_some(Action::Preempt { pod, node, victims, breaks_budgets, reclaims })
    }

    fn assign_late(&mut self, pod: PodRef, now: Instant) -> Option<Action> {
        let UnassignedPod { node, pending, refusal, .. } = self.unassigned_pods.get(&pod.uid)?;
        let account = self.cluster.node(node).filter(|account| account.has_inventory());
        // The pods of a node that no agent of ours serves are another program's.
        if account.is_none() || self.why_blocked(node, pending).is_some() || pending.meta.is_leaving
        {
            return None;
        }
        let reason = match refusal.clone() {
            Some(refusal) => refusal,
            None if pending.request.is_empty() => return None,
            None => match self.send(&pod.uid, &node.clone(), now) {
                Ok(assignment) => return Some(Action::Assign { pod, assignment }),
                Err(rejection) => rejection.to_string(),
            },
        };
        let told = self.waiters.get_mut(&pod.uid)?.told.replace(reason.clone());
        (told.as_ref() != Some(&reason)).then_some(Action::Explain { pod, reason })
    }

    /// An agent can name only the pods of its own node.
    fn borrowers(&mut self, now: Instant) -> Vec<PodRef> {
        let named = self
            .reports
            .iter()
            .flat_map(|(node, it)| it.borrowers.iter().map(move |uid| (node, uid)));
        let named = named
            .filter(|(node, uid)| self.cluster.holder(uid).is_some_and(|(own, _)| own == *node));
        let due = named
            .filter(|(_, uid)| !self.spared.contains_key(uid))
            .filter_map(|(_, uid)| self.holders.get(uid));
        let due: Vec<_> = due.map(|it| it.pod.clone()).collect();
        self.spared.extend(due.iter().map(|it| (it.uid.clone(), now + REPRIEVE)));
        due
    }

    /// Those that their node refuses, unless the scheduler knows that their cards have room.
    fn overbooked(&self) -> Vec<PodRef> {
        let refused = self.reports.iter().flat_map(|(node, report)| {
            report.overbooked.iter().filter(|uid| {
                let claims = self.claims.claimant(uid).into_iter().flat_map(keys);
                let holders = claims.filter_map(|it| self.holder_of(self.claims.all.get(&it)?));
                let mut holders = holders.chain([(*uid).clone()]);
                self.cluster
                    .node(node)
                    .is_some_and(|it| holders.any(|own| it.is_overbooked_by(&own, |_| false)))
            })
        });
        let refused = refused.filter(|uid| !self.spared.contains_key(uid));
        let of_claimant =
            |uid| Some(&self.claims.claimant(uid).filter(|it| it.node.is_some())?.pending.meta);
        let refused = refused.filter_map(|uid| self.holders.get(uid).or_else(|| of_claimant(uid)));
        most_deserving_first(refused.filter(|meta| !meta.is_leaving).collect())
    }
}
