//! Which waiting pods are worth another try. kube-scheduler cannot see room appear on our cards.

use std::cmp::Reverse;

use aliquot_cluster::pod_state::{PodMeta, PodRef};
use aliquot_model::Uid;

use super::reservation::{Stage, Waiter};
use super::room::Room;
use super::store::SchedulerState;

/// The pods to offer the room that has appeared, most deserving first.
#[derive(Debug, Default)]
pub struct RetryRound {
    pub room: Room,
    pub pods: Vec<PodRef>,
}

/// The least is the most deserving.
pub(super) fn deserts(pod: &PodMeta) -> impl Ord {
    (Reverse(pod.priority), pod.created, &pod.pod.name)
}

pub(super) fn most_deserving_first(mut pods: Vec<&PodMeta>) -> Vec<PodRef> {
    pods.sort_by_key(|each| deserts(each));
    pods.into_iter().map(|each| each.pod.clone()).collect()
}

impl SchedulerState {
    /// Takes the room that has appeared since the last round.
    pub fn retry_round(&mut self) -> RetryRound {
        let room = std::mem::take(&mut self.roomier);
        if room == Room::default() {
            return RetryRound::default();
        }
        let parked = self.waiters.iter().filter(|(uid, Waiter { pending, .. })| {
            pending.parked && !pending.is_foreign && !self.unassigned_pods.contains_key(uid)
        });
        let pods = most_deserving_first(parked.map(|(_, it)| &it.pending.meta).collect());
        RetryRound { room, pods }
    }

    /// Whether the pod still waits, and fits in `room` now or can make room there.
    pub fn would_fit(&self, uid: &Uid, room: &Room) -> bool {
        let Some(Waiter { pending, reservation, .. }) = self.waiters.get(uid) else { return false };
        if room.disappointed.contains(uid) {
            return true;
        }
        if let Some(reservation) = reservation {
            return matches!(reservation.stage, Stage::Nominated(_))
                && room.nodes.contains(&reservation.placement.node)
                && self.awaited_by(uid).is_empty();
        }
        let nodes = |is_anywhere: bool| -> Vec<&str> {
            match is_anywhere || room.quotas.contains(&pending.request.scope.namespace) {
                true => self.cluster.nodes().map(|(name, _)| name).collect(),
                false => room.nodes.iter().map(String::as_str).collect(),
            }
        };
        let mut placer = self.placer(&pending.request);
        self.open_nodes(nodes(false), pending).any(|(_, account)| placer.fits(account))
            || self.can_preempt(pending)
                && self
                    .cheapest(pending, self.open_nodes(nodes(room.has_more_victims), pending), 0)
                    .is_some()
    }
}
