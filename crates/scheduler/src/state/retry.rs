//! Which waiting pods are worth another try. kube-scheduler cannot see room appear on our cards.

use std::time::Instant;

use aliquot_cluster::pod_state::PodRef;
use aliquot_model::Uid;
use itertools::Itertools;

use super::find_room::Reach;
use super::gang::Phase;
use super::reservation::{Reservation, Stage};
use super::room::{Room, most_deserving_first};
use super::store::SchedulerState;

/// The pods to offer the room that has appeared, most deserving first. One stands for each gang.
#[derive(Debug, Default)]
pub struct RetryRound {
    pub room: Room,
    pub pods: Vec<PodRef>,
}

impl SchedulerState {
    /// Takes the room that has appeared since the last round. Half gangs have the first pick, and then the longest waits.
    pub fn retry_round(&mut self, now: Instant) -> RetryRound {
        let halves = self
            .gangs
            .all
            .iter()
            .filter(|(_, it)| it.half_since.is_some() && !self.roomier.nodes.is_empty());
        for gang in halves.map(|(key, _)| key.clone()).collect_vec() {
            self.start_gang(&gang, true, now);
        }
        self.keep_room_for_the_longest_waits(now);
        let mut room = std::mem::take(&mut self.roomier);
        if room == Room::default() {
            return RetryRound::default();
        }
        let parked = self.waiters.iter().filter(|(uid, it)| self.is_parked(uid, it));
        let mut pods = most_deserving_first(parked.map(|(_, it)| &it.pending.meta).collect());
        let mut firsts = std::collections::HashMap::new();
        pods.retain(|pod| {
            let Some(key) = self.gangs.of.get(&pod.uid) else { return true };
            let first = firsts
                .entry(key)
                .or_insert_with(|| self.gang_awaited_by(&pod.uid).map(|_| pod.uid.clone()));
            let Some(first) = first.as_ref().filter(|first| **first != pod.uid) else {
                return true;
            };
            if room.newcomers.contains(&pod.uid) {
                room.newcomers.insert(first.clone());
                let is_late = |it: &super::gang::Round| {
                    it.phase != Phase::MakingRoom && !it.arrived.contains(&pod.uid)
                };
                room.disappointed.extend(
                    self.gangs.round_of(&pod.uid).is_some_and(is_late).then(|| pod.uid.clone()),
                );
            }
            self.gangs.of(&pod.uid).is_some_and(|gang| gang.round.is_some())
                && (self.gang_awaited_by(&pod.uid).is_none()
                    || room.disappointed.contains(&pod.uid))
        });
        RetryRound { room, pods }
    }

    /// The pods whose room is reserved, and that wait to be tried again.
    pub fn take_called(&mut self) -> Vec<PodRef> {
        let called = std::mem::take(&mut self.called).into_iter();
        called.filter_map(|uid| Some(self.waiters.get(&uid)?.pending.meta.pod.clone())).collect()
    }

    /// Returns whether kube-scheduler should try the pod again, as it fits in `room` now or can make room there.
    pub fn offer(&mut self, uid: &Uid, room: &Room, now: Instant) -> bool {
        let Some(waiter) = self.waiters.get(uid) else { return false };
        let is_new = room.newcomers.contains(uid);
        let has_more_quota = room.quotas.contains(&waiter.pending.request.scope.namespace);
        if let Some(gang) = self.gang_awaited_by(uid) {
            if let Some(round) = self.gangs.round_of(uid) {
                return is_new && round.phase != Phase::MakingRoom && !round.arrived.contains(uid);
            }
            if is_new || has_more_quota || room.has_more_victims || !room.nodes.is_empty() {
                self.start_gang(&gang, true, now);
            }
            return false;
        }
        let is_disappointed = room.disappointed.contains(uid);
        let own = match &waiter.reservation {
            _ if is_disappointed && !self.has_teams() => return true,
            Some(Reservation { stage: Stage::Nominated(_), placement, .. }) => {
                return room.nodes.contains(&placement.node) && self.awaited_by(uid).is_empty();
            }
            Some(Reservation { stage: Stage::Kept, placement, .. }) => Some(placement.node.clone()),
            Some(_) => return false,
            None => None,
        };
        // A member that may now start by itself has let all other room pass.
        let is_freed = is_new && self.gangs.of.contains_key(uid);
        let has_place =
            !self.moves_replaced_by(uid).is_empty() && (has_more_quota || !room.nodes.is_empty());
        let is_unasked =
            self.has_teams() && !waiter.is_unheard && waiter.nominated_node().is_none();
        let freed = room.nodes.iter().chain(&own).map(String::as_str).collect_vec();
        let nodes = |is_anywhere: bool| {
            (!is_anywhere && !has_more_quota && !is_freed).then_some(&freed[..])
        };
        let lifted = Vec::from_iter(own.as_ref().map(|_| uid.clone()));
        if has_place || self.without_reservations(&lifted, |state| state.fits_on(uid, nodes(false)))
        {
            return true;
        }
        let (members, nodes) = ([uid.clone()], nodes(room.has_more_victims));
        if is_unasked {
            self.nominate_unasked(uid, nodes.filter(|_| !is_new && !is_disappointed), now);
            return is_disappointed;
        }
        if is_disappointed || self.means_of(&members).is_empty() {
            return is_disappointed;
        }
        let all = nodes
            .is_none()
            .then(|| self.cluster.nodes().map(|(name, _)| name.to_owned()).collect_vec());
        let all = all.iter().flatten().map(String::as_str).collect_vec();
        self.find_victims(&members, Reach::Offered(nodes.unwrap_or(&all))).is_some()
    }

    fn fits_on(&self, uid: &Uid, nodes: Option<&[&str]>) -> bool {
        let Some(pending) = self.waiters.get(uid).map(|it| &it.pending) else { return false };
        let all = self.cluster.nodes().map(|(name, _)| name).take_while(|_| nodes.is_none());
        let (mut placer, nodes) =
            (self.placer(&pending.request), nodes.into_iter().flatten().copied().chain(all));
        self.open_nodes(nodes, pending).any(|(_, account)| {
            placer.fits(account)
                && (!self.has_teams() || account.has_host_for(pending.request.host))
        })
    }
}
