//! Room that is made for a pod by evicting others, and kept for it while they end.
//!
//! The pod's share is booked at once, on top of its victims'. So nobody else can take the room.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use aliquot_cluster::pod_state::{PendingPod, PodMeta};
use aliquot_model::{Holder, NodeAccount, Uid};
use aliquot_placement::Placement;
use aliquot_placement::preemption::{self, Budget, Candidate, Evictions, Occupancy};

use super::reservation::{RESERVATION_LIFE, Reservation, Stage, Waiter};
use super::store::SchedulerState;

/// How long a pod is left alone after the API server has refused to evict it.
pub(super) const REPRIEVE: Duration = Duration::from_secs(30);

/// How many more nodes are searched, once one will do, for fewer or younger victims.
const MORE_NODES: usize = 100;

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
    pub fn amend_victims(&mut self, pending: &PendingPod, offers: Vec<Offer>) -> Vec<Offer> {
        let uid = &pending.meta.pod.uid;
        if !self.may_be_unbound(uid) || !self.awaited_by(uid).is_empty() {
            return Vec::new();
        }
        self.without_own_reservation(uid, |scheduler| {
            let mut placer = scheduler.placer(&pending.request);
            let amend = |Offer { node, mut victims, mut breaches }| {
                let (_, account) = scheduler.open_nodes([&node], pending).next()?;
                let mut occupancy = scheduler.occupancy(&node, account, pending);
                let leaving = occupancy.leaving.iter().copied().chain(&victims).collect();
                let as_offered = Occupancy { leaving, candidates: Vec::new(), ..occupancy.clone() };
                if preemption::make_room(&mut placer, &as_offered, None).is_none() {
                    // Its GPU victims are on the wrong cards. If it needs them too, it asks again.
                    victims.retain(|victim| !scheduler.holders.contains_key(victim));
                    // It evicts only pods that it has seen on the node.
                    occupancy.candidates.retain(|it| scheduler.holders.contains_key(it.uid));
                    // Those that it has chosen may have used up any budget.
                    for it in occupancy.candidates.iter_mut().filter(|_| !victims.is_empty()) {
                        it.is_guarded |= !it.budgets.is_empty();
                    }
                    let evictions = preemption::make_room(&mut placer, &occupancy, None)?;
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
        for uid in self.nominees.clone() {
            if self.awaited_by(&uid).contains(&victim) {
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
                Some(&placement.node)
            }
            Some(_) => return None,
            None => None,
        };
        // Nobody is evicted on a second node while the first may still come good.
        let kept = kept.cloned();
        if kept.as_ref().is_some_and(|node| !candidates.contains(&node.as_str())) {
            return kept;
        }
        let evictions = self.without_own_reservation(uid, |scheduler| {
            let pending = &scheduler.waiters.get(uid)?.pending;
            let there = scheduler.cheapest(pending, scheduler.open_nodes(&kept, pending), 0);
            there.filter(|it| it.cost.breaches == 0).or_else(|| {
                scheduler.cheapest(pending, scheduler.open_nodes(candidates, pending), MORE_NODES)
            })
        });
        let Some(evictions) = evictions else {
            self.withdraw(uid);
            return None;
        };
        let node = evictions.placement.node.clone();
        self.keep(uid, evictions, now);
        Some(node)
    }

    /// Keeps the room that kube-scheduler, or an earlier leader, has evicted pods for.
    pub(super) fn keep_nominated_room(&mut self, now: Instant) {
        let is_nominee = |it: &Waiter| it.is_nominated() || it.nominated_node().is_some();
        self.nominees.retain(|uid| self.waiters.get(uid).is_some_and(is_nominee));
        for uid in self.nominees.clone() {
            let Some(waiter @ Waiter { pending, reservation: None, .. }) = self.waiters.get(&uid)
            else {
                continue;
            };
            let open = self.open_nodes(waiter.nominated_node(), pending).next();
            let Some((node, account)) = open.filter(|_| self.can_preempt(pending)) else {
                continue;
            };
            let occupancy =
                Occupancy { candidates: Vec::new(), ..self.occupancy(node, account, pending) };
            let evictions =
                preemption::make_room(&mut self.placer(&pending.request), &occupancy, None);
            if let Some(evictions) = evictions {
                self.roomier.nodes.insert(evictions.placement.node.clone());
                self.keep(&uid, evictions, now);
            }
        }
    }

    /// The pods that still hold the room that is kept for `uid`.
    pub(super) fn awaited_by(&self, uid: &Uid) -> Vec<&Uid> {
        match self.waiters.get(uid).and_then(Waiter::stage) {
            Some(Stage::Nominated(pods)) => {
                pods.iter().filter(|it| self.cluster.holds(it)).collect()
            }
            _ => Vec::new(),
        }
    }

    pub(super) fn meta(&self, uid: &Uid) -> Option<&PodMeta> {
        self.holders.get(uid).or_else(|| Some(&self.waiters.get(uid)?.pending.meta))
    }

    /// Past `more` nodes after the first that will do, only lower victims are looked for. With 0,
    /// the first is taken.
    pub(super) fn cheapest<'a>(
        &self,
        pending: &PendingPod,
        nodes: impl Iterator<Item = (&'a str, &'a NodeAccount)>,
        more: usize,
    ) -> Option<Evictions> {
        let (mut placer, mut best, mut searched) = (self.placer(&pending.request), None, 0);
        for (node, account) in nodes.take_while(|_| self.can_preempt(pending)) {
            let to_beat = best.as_ref().map(|it: &Evictions| it.cost);
            let mut occupancy = self.occupancy(node, account, pending);
            searched += usize::from(to_beat.is_some());
            if let Some(cost) = to_beat.filter(|it| searched > more && it.breaches == 0) {
                occupancy.candidates.retain(|it| cost.is_above(it.priority));
            }
            if !occupancy.leaving.is_empty() || !occupancy.candidates.is_empty() {
                best = preemption::make_room(&mut placer, &occupancy, to_beat).or(best);
            }
            if more == 0 && best.is_some() {
                break;
            }
        }
        best
    }

    pub(super) fn can_preempt(&self, pending: &PendingPod) -> bool {
        pending.may_preempt
            && !pending.is_foreign
            && !self.unassigned_pods.contains_key(&pending.meta.pod.uid)
            && pending.meta.priority > self.lowest_priority
    }

    fn occupancy<'a>(
        &'a self,
        node: &'a str,
        account: &'a NodeAccount,
        pending: &PendingPod,
    ) -> Occupancy<'a> {
        let nominated = account.holders().filter(|(uid, _)| self.nominees.contains(uid));
        let doomed: HashSet<_> = nominated.flat_map(|(uid, _)| self.awaited_by(uid)).collect();
        let others = self.nominees.iter().filter(|uid| **uid != pending.meta.pod.uid);
        let victims: HashSet<_> = others.flat_map(|uid| self.awaited_by(uid)).collect();
        let victims =
            victims.into_iter().filter_map(|uid| self.meta(uid)).filter(|it| !it.is_leaving);
        let spoken_for = victims.flat_map(|it| self.budgets_of(it)).collect();
        let mut occupancy =
            Occupancy { node, account, leaving: Vec::new(), candidates: Vec::new(), spoken_for };
        for (uid, holder) in account.holders() {
            let (None, Some(meta)) = (&holder.unaccounted, self.meta(uid)) else {
                continue;
            };
            let PodMeta { priority, created, is_leaving, .. } = meta;
            let is_lower = *priority < pending.meta.priority;
            let is_free = if doomed.contains(uid) {
                is_lower || *is_leaving
            } else {
                is_lower && (*is_leaving || self.is_only_reserved(uid))
            };
            if is_free {
                occupancy.leaving.push(uid);
            } else if is_lower && !self.spared.contains_key(uid) {
                let (allocation, priority, created) = (&holder.allocation, *priority, *created);
                let budgets = self.budgets_of(meta).collect();
                let is_guarded = self.guarded.contains_key(uid);
                occupancy.candidates.push(Candidate {
                    uid,
                    allocation,
                    priority,
                    created,
                    budgets,
                    is_guarded,
                });
            }
        }
        occupancy
    }

    fn budgets_of<'a>(&'a self, meta: &'a PodMeta) -> impl Iterator<Item = &'a Budget> {
        let budgets = self.budgets.get(&meta.pod.namespace).into_iter().flat_map(BTreeMap::values);
        budgets.filter(|(selector, _)| meta.labels.meet(selector)).map(|(_, budget)| budget)
    }

    pub(super) fn is_only_reserved(&self, uid: &Uid) -> bool {
        self.waiters.get(uid).and_then(Waiter::stage).is_some_and(|stage| *stage != Stage::Sent)
    }

    /// A pod does not compete with itself.
    fn without_own_reservation<T>(&mut self, uid: &Uid, look: impl FnOnce(&Self) -> T) -> T {
        let waiter = self.waiters.get(uid);
        let own =
            waiter.and_then(|it| Some((&it.reservation.as_ref()?.placement, &it.pending.request)));
        let own =
            own.map(|(placement, request)| (placement.node.clone(), placement.holder(request)));
        let Some((node, holder)) = own else { return look(self) };
        self.cluster.release(uid);
        let seen = look(self);
        self.cluster.hold(uid, &node, holder);
        seen
    }

    fn keep(&mut self, uid: &Uid, evictions: Evictions, now: Instant) {
        let Evictions { victims: mut awaited, placement, cost } = evictions;
        let in_the_way =
            self.without_own_reservation(uid, |scheduler| scheduler.in_the_way(uid, &placement));
        let (reserved, leaving): (Vec<_>, Vec<_>) =
            in_the_way.into_iter().partition(|it| self.is_only_reserved(it));
        awaited.extend(leaving);
        let Some(waiter) = self.waiters.get_mut(uid) else { return };
        let is_new =
            waiter.reservation.as_ref().is_none_or(|earlier| earlier.placement != placement);
        let holder = placement.holder(&waiter.pending.request);
        self.roomier.add(self.cluster.hold(uid, &placement.node, holder));
        let (stage, due) = (Stage::Nominated(awaited), now + RESERVATION_LIFE);
        waiter.reservation = Some(Reservation { placement, stage, due });
        (waiter.breaks_budgets, waiter.abandoned) = (cost.breaches > 0, None);
        self.nominees.insert(uid.clone());
        // Reservations made since then have allowed for this one.
        if is_new {
            waiter.rests_until = now;
            reserved.iter().for_each(|lower| self.withdraw(lower));
        }
    }

    /// Those on the placement's cards whose room it counts on without evicting them.
    fn in_the_way(&self, uid: &Uid, placement: &Placement) -> Vec<Uid> {
        let (Some(waiter), Some(account)) =
            (self.waiters.get(uid), self.cluster.node(&placement.node))
        else {
            return Vec::new();
        };
        let leaving = self.occupancy(&placement.node, account, &waiter.pending).leaving;
        let grants = || placement.assignment.containers.values().flatten();
        let is_on_its_cards = |holder: &Holder| grants().any(|grant| holder.is_on(&grant.id));
        let found =
            account.holders().filter(|(it, own)| leaving.contains(it) && is_on_its_cards(own));
        found.map(|(it, _)| it.clone()).collect()
    }
}
