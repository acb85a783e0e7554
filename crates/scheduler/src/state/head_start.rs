//! Names their nodes to the pods that queue in kube-scheduler.
//!
//! kube-scheduler must filter every node for a pod, as any may be the only one with room. But it
//! tries a nominated node first, and alone. It still judges that node, so a wrong guess costs only a write.

use std::time::Instant;

use aliquot_cluster::pod_state::{PendingPod, PodRef};
use aliquot_model::{NodeAccount, Uid};
use aliquot_placement::Placement;

use super::find_room::is_crowded;
use super::queue::Lookahead;
use super::reservation::{RESERVATION_LIFE, Reservation, Stage, Waiter};
use super::store::SchedulerState;

/// A node to write into a pod's `nominatedNodeName`.
#[derive(Debug, PartialEq, Eq)]
pub struct HeadStart {
    pub pod: PodRef,
    /// The only version of the pod that it may be written to.
    pub version: String,
    pub node: String,
}

impl SchedulerState {
    /// Reserves room for the queued pods in their order, up to the next that is worth a write.
    pub fn next_head_start(&mut self, now: Instant) -> Option<HeadStart> {
        let Lookahead { fewest_nodes, lead, reach } = self.queue.lookahead;
        if self.node_traits.len() < fewest_nodes || !self.queue.is_moving(now) {
            return None;
        }
        let queued: Vec<_> = self.queued().take(reach).cloned().collect();
        if queued.len() <= lead {
            return None;
        }
        for (position, uid) in queued.iter().enumerate() {
            // None is passed over, as a later pod could take its room.
            self.reserve_ahead(uid, now)?;
            let waiter = self.waiters.get_mut(uid)?;
            if position >= lead && waiter.head_start.is_none() {
                let node = waiter.reservation.as_ref()?.placement.node.clone();
                waiter.head_start = Some(node.clone());
                let PendingPod { meta, version, .. } = &waiter.pending;
                return Some(HeadStart { pod: meta.pod.clone(), version: version.clone(), node });
            }
        }
        None
    }

    fn queued(&self) -> impl Iterator<Item = &Uid> {
        self.queue.pods().filter(|uid| self.waiters.get(*uid).is_some_and(Waiter::is_queued))
    }

    fn reserve_ahead(&mut self, uid: &Uid, now: Instant) -> Option<()> {
        let waiter = self.waiters.get(uid).filter(|it| self.is_foreseeable(&it.pending))?;
        if let Some(stage) = waiter.stage() {
            return (*stage == Stage::Reserved).then_some(());
        }
        self.cluster.learn();
        let (placement, due) = (self.foresee(self.waiters.get(uid)?)?, now + RESERVATION_LIFE);
        self.book(uid, Reservation { placement, stage: Stage::Reserved, due });
        Some(())
    }

    /// Whether filter would choose its node by itself, and from what the state knows.
    fn is_foreseeable(&self, pod: &PendingPod) -> bool {
        let uid = &pod.meta.pod.uid;
        !pod.has_preferences
            && !pod.depends_on_neighbours
            && pod.meta.gang.is_none()
            && self.claims.claimant(uid).is_none()
            && self.moves_replaced_by(uid).is_empty()
            // Their volumes may tie them to a zone, or other pods keep them away.
            && self.queue.guesses.get(&pod.meta.controller).is_none_or(|it| *it >= 0)
    }

    fn foresee(&self, Waiter { pending, head_start, .. }: &Waiter) -> Option<Placement> {
        let (selection, mut placer) = (pending.selection.as_ref()?, self.placer(&pending.request));
        let is_open = |node: &str| {
            let has_room = |it: &NodeAccount| !is_crowded(it, &pending.request);
            self.why_blocked(node, pending).is_none()
                && self.is_selected(selection, node)
                && self.cluster.node(node).is_some_and(has_room)
        };
        match head_start {
            Some(node) => placer.on(node, self.cluster.node(node).filter(|_| is_open(node))?),
            None => placer.best(is_open),
        }
    }

    /// Follows a waiting pod into kube-scheduler's queue and out of it. `is_new` if it has just joined.
    pub(super) fn observe_turn(&mut self, uid: &Uid, is_new: bool) {
        let Some(waiter) = self.waiters.get_mut(uid) else { return };
        let PendingPod { meta, nomination, is_foreign, is_gated, parked, .. } = &waiter.pending;
        if is_new && !(*is_foreign || *is_gated || *parked) && nomination.condition.is_none() {
            waiter.turn = Some(self.queue.join(uid, meta.priority));
            // Nobody is evicted for a pod that was never refused, so an earlier leader gave it this.
            waiter.head_start.clone_from(&nomination.field);
        } else if waiter.is_seen_parked {
            waiter.lose_head_start();
            if waiter.turn.take().is_some() && waiter.stage() == Some(&Stage::Reserved) {
                self.withdraw(uid);
            }
        }
    }

    /// kube-scheduler has come to the pod. In a probe, it has passed the pod's nominated node.
    pub(super) fn take_turn(&mut self, pod: &PendingPod, is_probe: bool, now: Instant) {
        let waiter = self.waiters.get_mut(&pod.meta.pod.uid);
        let Some(turn) = waiter.and_then(|it| it.turn.take()) else { return };
        self.queue.advance_past(turn, now);
        if pod.nomination.field.is_some() {
            let guesses = self.queue.guesses.entry(pod.meta.controller.clone()).or_default();
            *guesses += if is_probe { 1 } else { -1 };
        }
    }

    /// Returns whether any room was reserved to pods whose turn has not come.
    pub(super) fn withdraw_from_the_queued(&mut self) -> bool {
        let is_reserved = |uid: &&Uid| {
            self.waiters.get(*uid).and_then(Waiter::stage) == Some(&Stage::Reserved)
                && self.gangs.of(uid).is_none()
        };
        let reserved: Vec<_> = self.queued().filter(is_reserved).cloned().collect();
        reserved.iter().for_each(|uid| self.withdraw(uid));
        !reserved.is_empty()
    }
}
