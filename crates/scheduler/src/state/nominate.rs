//! Room that is made for one pod by evicting others, and kept for it while they end.

use std::time::Instant;

use aliquot_cluster::pod_state::PendingPod;
use aliquot_model::Uid;
use aliquot_placement::room::Means;
use aliquot_placement::room::judge::Judge;
use aliquot_placement::room::node::{self, Occupancy};

use super::find_room::Reach;
use super::reservation::{REPRIEVE, RESERVATION_LIFE, Reservation, Stage, Waiter};
use super::store::SchedulerState;

/// Pods that kube-scheduler would evict from one node.
#[derive(Debug, PartialEq, Eq)]
pub struct Offer {
    pub node: String,
    pub victims: Vec<Uid>,
    /// How many of them a disruption budget protects. It takes the node with the fewest.
    pub breaches: usize,
}

impl SchedulerState {
    /// Of the nodes on which kube-scheduler would evict pods, those where the pod then gets its
    /// cards, each with the victims that this takes.
    ///
    /// It knows neither gangs nor guarantees, so whatever touches those is left to the leader's own search.
    pub fn amend_victims(&mut self, pending: &PendingPod, offers: Vec<Offer>) -> Vec<Offer> {
        let uid = &pending.meta.pod.uid;
        let has_gpus = |it: &Uid| {
            self.waiters.get(it).map_or(self.cluster.holds(it), |it| !it.pending.request.is_empty())
        };
        let mut members =
            self.gangs.of(uid).into_iter().flat_map(|it| it.bound.keys().chain(it.unbound.keys()));
        // Only kube-scheduler can evict for a gang that needs nothing but CPU and memory.
        if pending.request.is_empty() && !members.any(has_gpus) {
            return offers;
        }
        let is_member = match self.waiters.contains_key(uid) {
            true => self.gang_awaited_by(uid).is_some(),
            false => pending.meta.gang.is_some(),
        };
        let has_given_way = self.has_given_way(&pending.meta);
        if !self.may_be_unbound(uid)
            || !self.awaited_by(uid).is_empty()
            || is_member
            || has_given_way
        {
            return Vec::new();
        }
        let own = std::slice::from_ref(uid);
        self.without_reservations(own, |state| {
            let (cluster, mut placer) = (&state.cluster, state.placer(&pending.request));
            let view = state.view(own, cluster.has_guarantees());
            let judge = Judge::new(
                &view,
                Means::Preempt,
                pending.meta.priority,
                &pending.request.scope.namespace,
            );
            let is_plain = |victim: &Uid| {
                state.gangs.of(victim).is_none_or(|it| it.is_trivial())
                    && !state.is_idle(victim)
                    && cluster.holder(victim).is_none_or(|(_, it)| !judge.is_shielded(cluster, it))
            };
            let amend = |Offer { node, mut victims, mut breaches }| {
                let (_, account) = state
                    .open_nodes([&node], pending)
                    .next()
                    .filter(|_| victims.iter().all(is_plain))?;
                let mut occupancy = judge.occupancy(cluster, &node, account);
                let leaving = occupancy.leaving.iter().copied().chain(&victims).collect();
                let as_offered = Occupancy { leaving, ..Occupancy::new(&node, account) };
                if node::make_room(&mut placer, &as_offered, None).is_none() {
                    // Its GPU victims are on the wrong cards. If it needs them too, it asks again.
                    victims.retain(|victim| !state.holders.contains_key(victim));
                    // It evicts only pods that it has seen on the node.
                    occupancy.candidates.retain(|it| {
                        it.pods.iter().all(|it| state.holders.contains_key(it) && is_plain(it))
                    });
                    // Those that it has chosen may have used up any budget.
                    for it in occupancy.candidates.iter_mut().filter(|_| !victims.is_empty()) {
                        it.is_guarded |= !it.budgets.is_empty();
                    }
                    let evictions = node::make_room(&mut placer, &occupancy, None)?;
                    breaches = breaches.min(victims.len()) + evictions.cost.breaches;
                    victims.extend(evictions.victims);
                }
                Some(Offer { node, victims, breaches })
            };
            offers.into_iter().filter_map(amend).collect()
        })
    }

    /// The API server would not evict `victim`, so it is taken only if no other will do.
    pub fn eviction_refused(&mut self, victim: &Uid, now: Instant) {
        self.guarded.insert(victim.clone(), now + REPRIEVE);
        self.give_up_on(victim);
    }

    /// `victim` could be neither evicted nor deleted, and is left alone for a while.
    pub fn removal_failed(&mut self, victim: &Uid, now: Instant) {
        self.spared.insert(victim.clone(), now + REPRIEVE);
        self.give_up_on(victim);
    }

    /// Whoever waits for `victim` must choose again.
    fn give_up_on(&mut self, victim: &Uid) {
        self.call_off_moves_with(victim);
        for uid in self.nominees.clone() {
            let is_its_victim = self
                .waiters
                .get(&uid)
                .is_some_and(|it| it.is_nominated() && it.victims.contains(victim));
            if is_its_victim || self.awaited_by(&uid).contains(&victim) {
                self.withdraw(&uid);
            }
        }
        self.roomier.has_more_victims = true;
    }

    /// Returns the node on which room is kept for a pod that fits none of `candidates` now.
    pub(super) fn nominate(
        &mut self,
        uid: &Uid,
        candidates: &[&str],
        now: Instant,
    ) -> Option<String> {
        let kept = match &self.waiters.get(uid)?.reservation {
            Some(Reservation { stage: Stage::Nominated(_), placement, .. }) => {
                Some(placement.node.clone())
            }
            Some(Reservation { stage: Stage::Kept, .. }) | None => None,
            Some(_) => return None,
        };
        let (own, mut found) = (std::slice::from_ref(uid), None);
        if let Some(node) = kept.as_deref() {
            // Nobody is evicted on a second node while the first may still come good.
            if !candidates.contains(&node) {
                return kept;
            }
            if !self.awaited_by(uid).is_empty() && !self.blocked_nodes.contains_key(node) {
                self.waiters.get_mut(uid)?.reservation.as_mut()?.due = now + RESERVATION_LIFE;
                return kept;
            }
            found =
                self.find_victims(own, Reach::Offered(&[node])).filter(|(it, _)| it.breaches == 0);
        }
        let Some(found) = found.or_else(|| self.find_victims(own, Reach::Offered(candidates)))
        else {
            kept.iter().for_each(|_| self.withdraw(uid));
            return None;
        };
        let node = found.0.seats.first()?.placement.node.clone();
        self.keep(own, found, now);
        Some(node)
    }

    /// The same with no call from kube-scheduler, which makes none if every node is crowded.
    pub(super) fn nominate_unasked(&mut self, uid: &Uid, nodes: Option<&[&str]>, now: Instant) {
        let own = std::slice::from_ref(uid);
        if let Some(found) =
            self.find_victims(own, Reach::Known(nodes)).filter(|(it, _)| !it.is_free())
        {
            self.roomier.nodes.extend(found.0.seats.iter().map(|it| it.placement.node.clone()));
            self.keep(own, found, now);
        }
    }

    /// Keeps the room that kube-scheduler, or an earlier leader, has evicted pods for.
    pub(super) fn keep_nominated_room(&mut self, now: Instant) {
        let is_nominee = |it: &Waiter| it.is_nominated() || it.nominated_node().is_some();
        self.nominees.retain(|uid| self.waiters.get(uid).is_some_and(is_nominee));
        let has_lost_it = |uid: &&Uid| {
            let waiter = self.waiters.get(*uid).filter(|it| !it.pending.is_foreign);
            waiter.is_some_and(|it| matches!(it.stage(), None | Some(Stage::Kept)))
                && self.may_be_unbound(uid)
        };
        for uid in Vec::from_iter(self.nominees.iter().filter(has_lost_it).cloned()) {
            let node = self.waiters.get(&uid).and_then(Waiter::nominated_node).cloned();
            let Some(node) = node.filter(|_| self.gang_awaited_by(&uid).is_none()) else {
                continue;
            };
            let own = [uid];
            if let Ok(room) = self.find_room(&own, Reach::Offered(&[&node]), Means::Leaving) {
                self.roomier.nodes.insert(node);
                self.keep(&own, (room, Means::Leaving), now);
            }
        }
    }

    /// A victim's namespace may have lost other pods, between the choice and the eviction.
    fn breaks_a_guarantee(&self, uid: &Uid) -> bool {
        let Some(waiter @ Waiter { pending, victims, .. }) = self.waiters.get(uid) else {
            return false;
        };
        let is_to_come = |it: &Uid| self.meta(it).is_some_and(|it| !it.is_leaving);
        self.cluster.has_guarantees()
            && waiter.is_nominated()
            && !victims.is_empty()
            && victims.iter().all(is_to_come)
            && {
                let view = self.view(std::slice::from_ref(uid), true);
                !Judge::new(&view, Means::Preempt, 0, &pending.request.scope.namespace)
                    .keeps_guarantees(&self.cluster, victims)
            }
    }

    /// For that, and where a pod counts on the victims of another that has since had no need of them.
    pub(super) fn choose_again_where_stale(&mut self, now: Instant) {
        let doomed = self.doomed(&[]);
        let stays =
            |uid: &&Uid| !doomed.contains(*uid) && self.meta(uid).is_some_and(|it| !it.is_leaving);
        let waits_in_vain =
            |uid: &&Uid| self.awaited_by(uid).iter().any(stays) || self.breaks_a_guarantee(uid);
        let stale = Vec::from_iter(self.nominees.iter().filter(waits_in_vain).cloned());
        // One that is let off counts towards what its namespace has borrowed again.
        let (is_any_let_off, doomed) = (
            self.were_doomed.iter().any(|it| stays(&it)),
            doomed.iter().copied().cloned().collect(),
        );
        (self.roomier.has_more_victims, self.were_doomed) =
            (self.roomier.has_more_victims || is_any_let_off, doomed);
        for uid in stale {
            let node = self.cluster.holder(&uid).map(|(node, _)| node.to_owned());
            self.withdraw(&uid);
            match (self.gang_awaited_by(&uid), node) {
                (Some(gang), Some(_)) => self.start_gang(&gang, true, now),
                (None, Some(node)) => self.nominate_unasked(&uid, Some(&[&node]), now),
                (_, None) => {}
            }
        }
    }
}
