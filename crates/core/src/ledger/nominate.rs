//! Room that is made for a pod by evicting others, and kept for it while they end.
//!
//! The pod's share is booked at once, on top of its victims'. So nobody else can take the room.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use super::{Applicant, Ledger, Promise, RESERVATION_LIFE, Stage, Standing, Waiter};
use crate::books::{Holding, NodeBook, PodUid};
use crate::placement::Placement;
use crate::preemption::{self, Budget, Candidate, Clearance, Scene};
use crate::requirement::Requirement;

/// How long a pod is left alone after the API server has refused to evict it.
pub(super) const REPRIEVE: Duration = Duration::from_secs(30);

/// How many more nodes are searched, once one will do, for fewer or younger victims.
const MORE_NODES: usize = 100;

/// Pods that kube-scheduler would evict from one node.
#[derive(Debug, PartialEq, Eq)]
pub struct Offer {
    pub node: String,
    pub victims: Vec<PodUid>,
    /// How many of them a disruption budget protects. It takes the node with the fewest.
    pub breaches: usize,
}

impl Ledger {
    /// Of the nodes on which kube-scheduler would evict pods, those where the pod then gets its
    /// cards, each with the victims that this takes.
    pub fn amend_victims(&mut self, applicant: &Applicant, offers: Vec<Offer>) -> Vec<Offer> {
        let uid = &applicant.standing.pod.uid;
        if !self.may_be_unbound(uid) || !self.awaited_by(uid).is_empty() {
            return Vec::new();
        }
        self.without_own_promise(uid, |ledger| {
            let mut placer = ledger.placer(&applicant.request);
            let amend = |Offer { node, mut victims, mut breaches }| {
                let (_, book) = ledger.books_of([&node], applicant).next()?;
                let mut scene = ledger.scene(&node, book, applicant);
                let leaving = scene.leaving.iter().copied().chain(&victims).collect();
                let as_offered = Scene { leaving, candidates: Vec::new(), ..scene.clone() };
                if preemption::clear(&mut placer, &as_offered, None).is_none() {
                    // Its GPU victims are on the wrong cards. If it needs them too, it asks again.
                    victims.retain(|victim| !ledger.holders.contains_key(victim));
                    // It evicts only pods that it has seen on the node.
                    scene.candidates.retain(|it| ledger.holders.contains_key(it.uid));
                    // Those that it has chosen may have used up any budget.
                    for it in scene.candidates.iter_mut().filter(|_| !victims.is_empty()) {
                        it.is_guarded |= !it.budgets.is_empty();
                    }
                    let clearance = preemption::clear(&mut placer, &scene, None)?;
                    breaches = breaches.min(victims.len()) + clearance.toll.breaches;
                    victims.extend(clearance.victims);
                }
                Some(Offer { node, victims, breaches })
            };
            offers.into_iter().filter_map(amend).collect()
        })
    }

    /// The API server would not evict `victim`, so it is taken only if no other will do.
    pub fn eviction_refused(&mut self, victim: &PodUid, now: Instant) {
        self.guarded.insert(victim.clone(), now + REPRIEVE);
        self.give_up_on(victim);
    }

    /// `victim` could be neither evicted nor deleted, and is left alone for a while.
    pub fn removal_failed(&mut self, victim: &PodUid, now: Instant) {
        self.spared.insert(victim.clone(), now + REPRIEVE);
        self.give_up_on(victim);
    }

    /// Whoever waits for `victim` must choose again.
    fn give_up_on(&mut self, victim: &PodUid) {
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
        uid: &PodUid,
        candidates: &[&str],
        now: Instant,
    ) -> Option<String> {
        let kept = match &self.waiters.get(uid)?.promise {
            Some(Promise { stage: Stage::Nominated(_), placement, .. }) => Some(&placement.node),
            Some(_) => return None,
            None => None,
        };
        // Nobody is evicted on a second node while the first may still come good.
        let kept = kept.cloned();
        if kept.as_ref().is_some_and(|node| !candidates.contains(&node.as_str())) {
            return kept;
        }
        let clearance = self.without_own_promise(uid, |ledger| {
            let applicant = &ledger.waiters.get(uid)?.applicant;
            let there = ledger.cheapest(applicant, ledger.books_of(&kept, applicant), 0);
            there.filter(|it| it.toll.breaches == 0).or_else(|| {
                ledger.cheapest(applicant, ledger.books_of(candidates, applicant), MORE_NODES)
            })
        });
        let Some(clearance) = clearance else {
            self.withdraw(uid);
            return None;
        };
        let node = clearance.placement.node.clone();
        self.keep(uid, clearance, now);
        Some(node)
    }

    /// Keeps the room that kube-scheduler, or an earlier leader, has evicted pods for.
    pub(super) fn keep_nominated_room(&mut self, now: Instant) {
        let is_nominee = |it: &Waiter| it.is_nominated() || it.applicant.nominated.is_some();
        self.nominees.retain(|uid| self.waiters.get(uid).is_some_and(is_nominee));
        for uid in self.nominees.clone() {
            let Some(Waiter { applicant, promise: None, .. }) = self.waiters.get(&uid) else {
                continue;
            };
            let open = self.books_of(&applicant.nominated, applicant).next();
            let Some((node, book)) = open.filter(|_| self.can_preempt(applicant)) else { continue };
            let scene = Scene { candidates: Vec::new(), ..self.scene(node, book, applicant) };
            let clearance = preemption::clear(&mut self.placer(&applicant.request), &scene, None);
            if let Some(clearance) = clearance {
                self.roomier.nodes.insert(clearance.placement.node.clone());
                self.keep(&uid, clearance, now);
            }
        }
    }

    /// The pods that still hold the room that is kept for `uid`.
    pub(super) fn awaited_by(&self, uid: &PodUid) -> Vec<&PodUid> {
        match self.waiters.get(uid).and_then(Waiter::stage) {
            Some(Stage::Nominated(pods)) => pods.iter().filter(|it| self.books.holds(it)).collect(),
            _ => Vec::new(),
        }
    }

    pub(super) fn standing(&self, uid: &PodUid) -> Option<&Standing> {
        self.holders.get(uid).or_else(|| Some(&self.waiters.get(uid)?.applicant.standing))
    }

    /// Past `more` nodes after the first that will do, only lower victims are looked for. With 0,
    /// the first is taken.
    pub(super) fn cheapest<'a>(
        &self,
        applicant: &Applicant,
        nodes: impl Iterator<Item = (&'a str, &'a NodeBook)>,
        more: usize,
    ) -> Option<Clearance> {
        let (mut placer, mut best, mut searched) = (self.placer(&applicant.request), None, 0);
        for (node, book) in nodes.take_while(|_| self.can_preempt(applicant)) {
            let to_beat = best.as_ref().map(|it: &Clearance| it.toll);
            let mut scene = self.scene(node, book, applicant);
            searched += usize::from(to_beat.is_some());
            if let Some(toll) = to_beat.filter(|it| searched > more && it.breaches == 0) {
                scene.candidates.retain(|it| toll.is_above(it.priority));
            }
            if !scene.leaving.is_empty() || !scene.candidates.is_empty() {
                best = preemption::clear(&mut placer, &scene, to_beat).or(best);
            }
            if more == 0 && best.is_some() {
                break;
            }
        }
        best
    }

    pub(super) fn can_preempt(&self, applicant: &Applicant) -> bool {
        applicant.may_preempt
            && !applicant.is_foreign
            && !self.strays.contains_key(&applicant.standing.pod.uid)
            && applicant.standing.priority > self.lowest_priority
    }

    fn scene<'a>(&'a self, node: &'a str, book: &'a NodeBook, applicant: &Applicant) -> Scene<'a> {
        let nominated = book.holdings().filter(|(uid, _)| self.nominees.contains(uid));
        let doomed: HashSet<_> = nominated.flat_map(|(uid, _)| self.awaited_by(uid)).collect();
        let others = self.nominees.iter().filter(|uid| **uid != applicant.standing.pod.uid);
        let pending: HashSet<_> = others.flat_map(|uid| self.awaited_by(uid)).collect();
        let pending =
            pending.into_iter().filter_map(|uid| self.standing(uid)).filter(|it| !it.is_leaving);
        let spoken_for = pending.flat_map(|it| self.budgets_of(it)).collect();
        let mut scene =
            Scene { node, book, leaving: Vec::new(), candidates: Vec::new(), spoken_for };
        for (uid, holding) in book.holdings() {
            let (Holding::Cards(claim), Some(standing)) = (holding, self.standing(uid)) else {
                continue;
            };
            let Standing { priority, created, is_leaving, .. } = standing;
            let is_lower = *priority < applicant.standing.priority;
            let is_free = if doomed.contains(uid) {
                is_lower || *is_leaving
            } else {
                is_lower && (*is_leaving || self.is_only_promised(uid))
            };
            if is_free {
                scene.leaving.push(uid);
            } else if is_lower && !self.spared.contains_key(uid) {
                let (footprint, priority, created) = (&claim.footprint, *priority, *created);
                let budgets = self.budgets_of(standing).collect();
                let is_guarded = self.guarded.contains_key(uid);
                scene.candidates.push(Candidate {
                    uid,
                    footprint,
                    priority,
                    created,
                    budgets,
                    is_guarded,
                });
            }
        }
        scene
    }

    fn budgets_of<'a>(&'a self, standing: &'a Standing) -> impl Iterator<Item = &'a Budget> {
        let budgets =
            self.budgets.get(&standing.pod.namespace).into_iter().flat_map(BTreeMap::values);
        budgets.filter(|it| Requirement::all_hold(&it.selector, |key| standing.labels.get(key)))
    }

    pub(super) fn is_only_promised(&self, uid: &PodUid) -> bool {
        self.waiters.get(uid).and_then(Waiter::stage).is_some_and(|stage| *stage != Stage::Sent)
    }

    /// A pod does not compete with itself.
    fn without_own_promise<T>(&mut self, uid: &PodUid, look: impl FnOnce(&Self) -> T) -> T {
        let waiter = self.waiters.get(uid);
        let own =
            waiter.and_then(|it| Some((&it.promise.as_ref()?.placement, &it.applicant.request)));
        let own =
            own.map(|(placement, request)| (placement.node.clone(), placement.holding(request)));
        let Some((node, holding)) = own else { return look(self) };
        self.books.release(uid);
        let seen = look(self);
        self.books.hold(uid, &node, holding);
        seen
    }

    fn keep(&mut self, uid: &PodUid, clearance: Clearance, now: Instant) {
        let Clearance { victims: mut awaited, placement, toll } = clearance;
        let in_the_way = self.without_own_promise(uid, |ledger| ledger.in_the_way(uid, &placement));
        let (promised, leaving): (Vec<_>, Vec<_>) =
            in_the_way.into_iter().partition(|it| self.is_only_promised(it));
        awaited.extend(leaving);
        let Some(waiter) = self.waiters.get_mut(uid) else { return };
        let is_new = waiter.promise.as_ref().is_none_or(|earlier| earlier.placement != placement);
        let holding = placement.holding(&waiter.applicant.request);
        self.roomier.add(self.books.hold(uid, &placement.node, holding));
        let (stage, due) = (Stage::Nominated(awaited), now + RESERVATION_LIFE);
        waiter.promise = Some(Promise { placement, stage, due });
        waiter.breaks_budgets = toll.breaches > 0;
        self.nominees.insert(uid.clone());
        // Promises made since then have allowed for this one.
        if is_new {
            waiter.rests_until = now;
            promised.iter().for_each(|lower| self.withdraw(lower));
        }
    }

    /// Those on the placement's cards whose room it counts on without evicting them.
    fn in_the_way(&self, uid: &PodUid, placement: &Placement) -> Vec<PodUid> {
        let (Some(waiter), Some(book)) = (self.waiters.get(uid), self.books.node(&placement.node))
        else {
            return Vec::new();
        };
        let leaving = self.scene(&placement.node, book, &waiter.applicant).leaving;
        let grants = || placement.assignment.containers.values().flatten();
        let is_on_its_cards = |holding: &Holding| {
            matches!(holding, Holding::Cards(claim)
                if grants().any(|grant| !claim.footprint.on(&grant.id).is_idle()))
        };
        let found =
            book.holdings().filter(|(it, own)| leaving.contains(it) && is_on_its_cards(own));
        found.map(|(it, _)| it.clone()).collect()
    }
}
