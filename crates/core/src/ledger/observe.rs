//! What the watches tell the ledger. Any of it may come late, twice, or only with the next full list.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use itertools::Itertools;

use super::{Gate, Ledger, PodState, Stage, Standing, Stray, Waiter, unlisted};
use crate::books::{Holding, NodeBook, PodUid};
use crate::inventory::Inventory;
use crate::preemption::Budget;
use crate::quota::Quota;
use crate::record::RecordError;
use crate::report::Report;
use crate::units::Host;

/// Far longer than a watch or kube-scheduler can lag.
const TOMBSTONE_LIFE: Duration = Duration::from_secs(3600);

impl Ledger {
    /// A node that is gone has an empty inventory and report.
    pub fn observe_node(
        &mut self,
        name: &str,
        inventory: Result<Inventory, RecordError>,
        report: Report,
        now: Instant,
    ) {
        let has_other_cards = self.books.set_inventory(name, inventory);
        let is_news = self.reports.remove(name).unwrap_or_default() != report;
        if report != Report::default() {
            self.reports.insert(name.to_owned(), report);
        }
        if has_other_cards {
            self.roomier.nodes.insert(name.to_owned());
            // A card may have failed, so these are picked again at bind.
            let holders = self.books.node(name).into_iter().flat_map(NodeBook::holdings);
            let is_reserved = |uid: &PodUid| {
                self.waiters.get(uid).and_then(Waiter::stage) == Some(&Stage::Reserved)
            };
            let reserved: Vec<_> =
                holders.map(|(uid, _)| uid.clone()).filter(is_reserved).collect();
            reserved.iter().for_each(|uid| self.withdraw(uid));
        }
        if has_other_cards || is_news {
            self.set_gate(name);
            for uid in self.strays_on.get(name).cloned().unwrap_or_default() {
                self.judge_stray(&uid, now);
            }
        }
    }

    /// Ends a full list of nodes: whichever it lacked is gone.
    pub fn retain_nodes(&mut self, listed: &HashSet<String>, now: Instant) {
        let known = self.books.nodes().map(|(name, _)| name.to_owned());
        for name in unlisted(known.chain(self.reports.keys().cloned()), listed) {
            self.observe_node(&name, Ok(Inventory::default()), Report::default(), now);
            self.observe_allocatable(&name, None);
        }
    }

    pub fn observe_allocatable(&mut self, node: &str, allocatable: Option<Host>) {
        self.books.set_allocatable(node, allocatable);
    }

    pub fn observe_quota(&mut self, namespace: &str, name: &str, quota: Quota) {
        if self.books.set_quota(namespace, name, quota) {
            self.roomier.quotas.insert(namespace.to_owned());
        }
    }

    /// Ends a full list of quotas, by namespace and name: whichever it lacked is gone.
    pub fn retain_quotas(&mut self, listed: &HashSet<(String, String)>) {
        let known = self.books.quotas().map(|(namespace, name)| (namespace.into(), name.into()));
        for (namespace, name) in unlisted(known, listed) {
            self.observe_quota(&namespace, &name, Quota::default());
        }
    }

    /// `None` for one that is gone.
    pub fn observe_budget(&mut self, namespace: &str, name: &str, budget: Option<Budget>) {
        let budgets = self.budgets.entry(namespace.to_owned()).or_default();
        let before = budgets.remove(name);
        let is_stricter =
            |new: &Budget, old: &Budget| new.selector == old.selector && new.allowed <= old.allowed;
        let is_laxer = before.is_some_and(|old| !budget.iter().any(|new| is_stricter(new, &old)));
        budgets.extend(budget.map(|budget| (name.to_owned(), budget)));
        if budgets.is_empty() {
            self.budgets.remove(namespace);
        }
        self.roomier.has_more_victims |= is_laxer && self.books.has_account(namespace);
    }

    /// Ends a full list of budgets, by namespace and name: whichever it lacked is gone.
    pub fn retain_budgets(&mut self, listed: &HashSet<(String, String)>) {
        let known = self.budgets.iter().flat_map(|(namespace, budgets)| {
            budgets.keys().map(|name| (namespace.clone(), name.clone()))
        });
        for (namespace, name) in unlisted(known, listed) {
            self.observe_budget(&namespace, &name, None);
        }
    }

    pub fn observe_pod(&mut self, uid: &PodUid, state: PodState, now: Instant) {
        let is_stray = self.strays.contains_key(uid);
        let is_assigned = self.holders.contains_key(uid) && !is_stray;
        match state {
            _ if self.tombstones.contains_key(uid) => {}
            // A node and an assignment are given once, so news of a pod without them is old.
            PodState::Unbound(_) if is_stray || is_assigned => {}
            PodState::Unassigned(_) if is_assigned => {}
            PodState::Unbound(applicant) => {
                let (request, nominated) = (applicant.request.clone(), applicant.nominated.clone());
                self.nominees.extend(nominated.as_ref().map(|_| uid.clone()));
                let waiter = self.admit(applicant, now);
                (waiter.seen, waiter.applicant.nominated) = (now, nominated);
                // Our own scheduler's pods bring their latest annotations to filter.
                if waiter.applicant.is_foreign && waiter.applicant.request != request {
                    waiter.applicant.request = request;
                    self.withdraw(uid);
                }
            }
            PodState::Unassigned(stray) => {
                self.strays_on.entry(stray.node.clone()).or_default().insert(uid.clone());
                self.strays.insert(uid.clone(), *stray);
                self.judge_stray(uid, now);
            }
            PodState::Guest { node, host } => {
                self.steered.remove(uid);
                self.forget_agent(uid);
                self.books.set_guest(uid, Some((node, host)));
            }
            PodState::Assigned { node, holding, standing, request } => {
                self.books.note((standing.created, uid.clone()), &request);
                let is_anothers =
                    self.waiters.get(uid).is_some_and(|it| it.stage() != Some(&Stage::Sent));
                self.forget_stray(uid);
                self.hold(&node, holding, standing);
                if is_anothers && self.books.overdraft(uid).is_some() {
                    self.note_latecomer(uid, &request.tenant.namespace);
                }
            }
            PodState::Agent { node } => {
                self.books.set_guest(uid, None);
                self.agents.insert(uid.clone(), node.clone());
                self.set_gate(&node);
            }
            // One with no GPU is absent until it has a node.
            PodState::Absent if self.steered.contains_key(uid) => {}
            PodState::Absent => {
                if self.waiters.contains_key(uid) {
                    self.tombstones.insert(uid.clone(), now + TOMBSTONE_LIFE);
                }
                self.forget(uid);
            }
        }
    }

    /// Ends a full list of pods, begun at `began`: whichever it lacked is gone. A pod with a
    /// promise, or first seen since then, may be newer than the list, and stays.
    pub fn retain_pods(&mut self, listed: &HashSet<PodUid>, began: Instant) {
        let known = self.waiters.iter().filter(|(_, it)| it.promise.is_none() && it.seen < began);
        let known = known
            .map(|(uid, _)| uid)
            .chain(self.holders.keys())
            .chain(self.agents.keys())
            .chain(self.books.guests());
        // No tombstone: a list served from a stale cache can lack a pod that lives.
        unlisted(known.cloned(), listed).iter().for_each(|uid| self.forget(uid));
    }

    /// What was only promised gives way first. The pod goes if its quota is exceeded even so.
    fn note_latecomer(&mut self, uid: &PodUid, namespace: &str) {
        let promised = self.waiters.iter().filter(|(uid, waiter)| {
            waiter.applicant.request.tenant.namespace == namespace && self.is_only_promised(uid)
        });
        let promised: Vec<_> = promised.map(|(uid, _)| uid.clone()).sorted().collect();
        promised.iter().for_each(|uid| self.withdraw(uid));
        self.latecomers.insert(uid.clone());
    }

    fn hold(&mut self, node: &str, holding: Holding, standing: Standing) {
        let uid = standing.pod.uid.clone();
        self.waiters.remove(&uid);
        self.roomier.add(self.books.hold(&uid, node, holding));
        self.lowest_priority = self.lowest_priority.min(standing.priority);
        let is_leaving = standing.is_leaving;
        // No budget protects it any more.
        if self.holders.insert(uid, standing).is_some_and(|was| is_leaving && !was.is_leaving) {
            self.roomier.nodes.insert(node.to_owned());
        }
    }

    fn forget(&mut self, uid: &PodUid) {
        self.waiters.remove(uid);
        self.holders.remove(uid);
        self.books.set_guest(uid, None);
        self.forget_stray(uid);
        self.roomier.add(self.books.release(uid));
        self.forget_agent(uid);
    }

    fn forget_agent(&mut self, uid: &PodUid) {
        if let Some(node) = self.agents.remove(uid) {
            self.set_gate(&node);
        }
    }

    fn forget_stray(&mut self, uid: &PodUid) {
        let Some(Stray { node, .. }) = self.strays.remove(uid) else { return };
        let others = self.strays_on.entry(node.clone()).or_default();
        others.remove(uid);
        if others.is_empty() {
            self.strays_on.remove(&node);
        }
    }

    /// A stray is adopted if another plugin has served it. Any other waits for cards of ours.
    fn judge_stray(&mut self, uid: &PodUid, now: Instant) {
        let Some(stray) = self.strays.get(uid) else { return };
        let (node, applicant) = (stray.node.clone(), stray.applicant.clone());
        let sighting = self.reports.get(&node).and_then(|report| report.inherited.get(uid));
        let cards = self.books.node(&node).map_or(&[][..], |book| book.cards());
        if let Some(holding) = stray.holding(sighting, cards.iter().map(|card| &card.device)) {
            self.books.note((applicant.standing.created, uid.clone()), &applicant.request);
            return self.hold(&node, holding, applicant.standing);
        }
        if self.holders.remove(uid).is_some() {
            self.roomier.add(self.books.release(uid));
        }
        let waiter = self.admit(applicant.clone(), now);
        let is_void = waiter.promise.as_ref().is_some_and(|promise| match promise.stage {
            _ if promise.placement.node != node => true,
            Stage::Nominated(_) => true,
            Stage::Reserved => waiter.applicant.request != applicant.request,
            Stage::Sent => false,
        });
        (waiter.seen, waiter.applicant) = (now, applicant);
        if is_void {
            self.withdraw(uid);
        }
    }

    fn set_gate(&mut self, node: &str) {
        let is_up = |agent: &PodUid| self.agents.contains_key(agent);
        let gate = self.reports.get(node).and_then(|report| Gate::of(report, is_up));
        if self.gates.remove(node).is_some_and(|before| Some(&before) != gate.as_ref()) {
            self.roomier.nodes.insert(node.to_owned());
        }
        self.gates.extend(gate.map(|gate| (node.to_owned(), gate)));
    }
}
