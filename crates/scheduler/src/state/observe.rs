//! What the watches tell the state. Any of it may come late, twice, or only with the next full list.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use aliquot_cluster::node_selection::NodeTraits;
use aliquot_cluster::pod_state::{PendingPod, PodMeta, PodState, UnassignedPod};
use aliquot_model::{
    Blocked, Holder, Host, Inventory, NodeAccount, NodeReport, Quota, RecordError, Uid,
};
use aliquot_placement::room::Budget;
use itertools::Itertools;
use kube::core::Selector;

use super::moves::Movable;
use super::reservation::{Stage, Waiter};
use super::store::{ScaledNode, SchedulerState};

/// Far longer than a watch or kube-scheduler can lag.
const TOMBSTONE_LIFE: Duration = Duration::from_secs(3600);

impl SchedulerState {
    /// A node that is gone has an empty inventory and report.
    pub fn observe_node(
        &mut self,
        name: &str,
        inventory: Result<Inventory, RecordError>,
        report: NodeReport,
        now: Instant,
    ) {
        let has_other_cards = self.cluster.set_inventory(name, inventory);
        let before = self.reports.remove(name).unwrap_or_default();
        let is_news = before != report;
        if report.serves_claims && !before.serves_claims {
            self.roomier.nodes.insert(name.to_owned());
        }
        before.idle.iter().for_each(|uid| _ = self.idle.remove(uid));
        self.idle.extend(report.idle.iter().cloned());
        self.roomier.has_more_victims |= !report.idle.is_subset(&before.idle);
        if report != NodeReport::default() {
            self.reports.insert(name.to_owned(), report);
        }
        if has_other_cards {
            self.roomier.nodes.insert(name.to_owned());
            // A card may have failed, so these are picked again at bind.
            let holders = self.cluster.node(name).into_iter().flat_map(NodeAccount::holders);
            let is_reserved =
                |uid: &Uid| self.waiters.get(uid).and_then(Waiter::stage) == Some(&Stage::Reserved);
            let reserved: Vec<_> =
                holders.map(|(uid, _)| uid.clone()).filter(is_reserved).collect();
            reserved.iter().for_each(|uid| self.withdraw(uid));
            self.rebook(self.claims.on(name), None, now);
        }
        if has_other_cards || is_news {
            self.update_blocked(name);
            for uid in self.unassigned_pods_on.get(name).cloned().unwrap_or_default() {
                self.judge_unassigned(&uid, now);
            }
        }
    }

    /// Ends a full list of nodes: whichever it lacked is gone.
    pub fn retain_nodes(&mut self, listed: &HashSet<String>, now: Instant) {
        let known = self.cluster.nodes().map(|(name, _)| name.to_owned());
        self.scaled_nodes.retain(|name, _| listed.contains(name));
        self.node_traits.retain(|name, _| listed.contains(name));
        for name in unlisted(known.chain(self.reports.keys().cloned()), listed) {
            self.observe_node(&name, Ok(Inventory::default()), NodeReport::default(), now);
            self.observe_allocatable(&name, None);
        }
    }

    pub fn observe_allocatable(&mut self, node: &str, allocatable: Option<Host>) {
        self.cluster.set_allocatable(node, allocatable);
    }

    /// `None` for one that is gone.
    pub fn observe_scaled_node(&mut self, name: &str, node: Option<ScaledNode>) {
        self.scaled_nodes.remove(name);
        self.scaled_nodes.extend(node.map(|node| (name.to_owned(), node)));
    }

    /// `None` for one that is gone.
    pub fn observe_traits(&mut self, name: &str, traits: Option<NodeTraits>) {
        self.node_traits.remove(name);
        self.node_traits.extend(traits.map(|it| (name.to_owned(), it)));
    }

    pub fn observe_quota(&mut self, namespace: &str, name: &str, quota: Quota) {
        let had_guarantees = self.cluster.has_guarantees();
        if self.cluster.set_quota(namespace, name, quota) {
            self.roomier.has_more_victims |= had_guarantees || self.cluster.has_guarantees();
            self.roomier.quotas.insert(namespace.to_owned());
        }
    }

    /// Ends a full list of quotas, by namespace and name: whichever it lacked is gone.
    pub fn retain_quotas(&mut self, listed: &HashSet<(String, String)>) {
        let known = self.cluster.quotas().map(|(namespace, name)| (namespace.into(), name.into()));
        for (namespace, name) in unlisted(known, listed) {
            self.observe_quota(&namespace, &name, Quota::default());
        }
    }

    /// `None` for one that is gone.
    pub fn observe_budget(
        &mut self,
        namespace: &str,
        name: &str,
        budget: Option<(Selector, Budget)>,
    ) {
        let budgets = self.budgets.entry(namespace.to_owned()).or_default();
        let before = budgets.remove(name);
        let is_stricter = |new: &(Selector, Budget), old: &(Selector, Budget)| {
            new.0 == old.0 && new.1.allowed <= old.1.allowed
        };
        let is_laxer = before.is_some_and(|old| !budget.iter().any(|new| is_stricter(new, &old)));
        budgets.extend(budget.map(|budget| (name.to_owned(), budget)));
        if budgets.is_empty() {
            self.budgets.remove(namespace);
        }
        self.roomier.has_more_victims |= is_laxer && self.cluster.has_usage(namespace);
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

    pub fn observe_pod(&mut self, uid: &Uid, state: PodState, now: Instant) {
        let is_unassigned = self.unassigned_pods.contains_key(uid);
        let is_assigned = self.holders.contains_key(uid) && !is_unassigned;
        match state {
            _ if self.tombstones.contains_key(uid) => {}
            // A node and an assignment are given once, so news of a pod without them is old.
            PodState::Unbound(_) if is_unassigned || is_assigned => {}
            PodState::Unassigned(_) if is_assigned => {}
            PodState::Assigned { meta, .. } if self.is_behind_a_resize(&meta) => {}
            PodState::Unbound(pending) => {
                let PendingPod {
                    request,
                    nomination,
                    selection,
                    meta,
                    is_gated,
                    waited,
                    version,
                    ..
                } = pending.clone();
                let is_new = self.waiters.get(uid).is_none_or(|it| it.pending.is_gated);
                let was_parked = self.waiters.get(uid).is_some_and(|it| it.is_seen_parked);
                if pending.parked && !was_parked && (self.has_teams() || meta.gang.is_some()) {
                    self.roomier.newcomers.insert(uid.clone());
                }
                let is_parked = pending.parked;
                self.nominees.extend(nomination.node().map(|_| uid.clone()));
                let waiter = self.admit(pending, now);
                waiter.pending.version = version;
                waiter.abandoned.take_if(|node| nomination.node() != Some(node));
                (waiter.pending.nomination, waiter.pending.selection) = (nomination, selection);
                (waiter.seen, waiter.is_seen_parked) = (now, is_parked);
                (waiter.pending.meta, waiter.pending.is_gated) = (meta, is_gated);
                waiter.waits_since = now
                    .checked_sub(waited)
                    .map_or(waiter.waits_since, |it| it.min(waiter.waits_since));
                // Our own scheduler's pods bring their latest annotations to filter.
                if waiter.pending.is_foreign && waiter.pending.request != request {
                    waiter.pending.request = request;
                    self.withdraw(uid);
                }
                self.observe_turn(uid, is_new);
            }
            PodState::Unassigned(unassigned) => {
                self.unassigned_pods_on
                    .entry(unassigned.node.clone())
                    .or_default()
                    .insert(uid.clone());
                self.unassigned_pods.insert(uid.clone(), *unassigned);
                self.judge_unassigned(uid, now);
            }
            PodState::NonGpu { node, host, meta } => {
                if self.waiters.remove(uid).is_some() {
                    self.cluster.release(uid);
                }
                self.holders.remove(uid);
                self.holders.extend(meta.map(|meta| (uid.clone(), *meta)));
                self.steered.remove(uid);
                self.forget_agent(uid);
                self.cluster.set_non_gpu_pod(uid, Some((node, host)));
            }
            PodState::Assigned { node, holder, meta, request, mobility } => {
                let movable =
                    mobility.map(|it| Movable { request: request.clone(), mobility: *it });
                self.moves.note(uid, meta.controller.as_ref(), movable);
                self.cluster.note((meta.created, uid.clone()), &request);
                let is_anothers =
                    self.waiters.get(uid).is_some_and(|it| it.stage() != Some(&Stage::Sent));
                self.forget_unassigned(uid);
                self.hold(&node, holder, meta);
                if is_anothers && self.cluster.overdraft(uid).is_some() {
                    self.note_latecomer(uid, &request.scope.namespace);
                }
            }
            PodState::Agent { node } => {
                self.cluster.set_non_gpu_pod(uid, None);
                self.agents.insert(uid.clone(), node.clone());
                self.update_blocked(&node);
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
        self.refile(uid);
    }

    /// Ends a full list of pods, begun at `began`: whichever it lacked is gone. A pod with a
    /// reservation, or first seen since then, may be newer than the list, and stays.
    pub fn retain_pods(&mut self, listed: &HashSet<Uid>, began: Instant) {
        let known =
            self.waiters.iter().filter(|(_, it)| it.reservation.is_none() && it.seen < began);
        let known = known
            .map(|(uid, _)| uid)
            .chain(self.holders.keys())
            .chain(self.agents.keys())
            .chain(self.cluster.non_gpu_pods());
        // No tombstone: a list served from a stale cache can lack a pod that lives.
        unlisted(known.cloned(), listed).iter().for_each(|uid| self.forget(uid));
        let claimants = self.claims.claimants.keys().filter(|uid| !self.waiters.contains_key(uid));
        unlisted(claimants.cloned(), listed)
            .iter()
            .for_each(|uid| self.forget_claimant(uid, began));
    }

    /// What was only reserved gives way first. The pod goes if its quota is exceeded even so.
    fn note_latecomer(&mut self, uid: &Uid, namespace: &str) {
        self.withdraw_reservations_in(namespace);
        self.latecomers.insert(uid.clone());
    }

    pub(super) fn withdraw_reservations_in(&mut self, namespace: &str) {
        let reserved = self.waiters.iter().filter(|(uid, waiter)| {
            waiter.pending.request.scope.namespace == namespace && self.is_only_reserved(uid)
        });
        let reserved: Vec<_> = reserved.map(|(uid, _)| uid.clone()).sorted().collect();
        reserved.iter().for_each(|uid| self.withdraw(uid));
    }

    fn hold(&mut self, node: &str, holder: Holder, meta: PodMeta) {
        let uid = meta.pod.uid.clone();
        let scope = holder.scope.clone();
        self.latest_start = self.latest_start.max(meta.started.unwrap_or(0));
        self.waiters.remove(&uid);
        self.resizes.remove(&uid);
        self.resizes.extend(meta.resize.as_ref().map(|_| (uid.clone(), None)));
        self.roomier.add(self.cluster.hold(&uid, node, holder));
        // Its namespace's older pods may be borrowed from now on.
        self.roomier.has_more_victims |=
            !self.holders.contains_key(&uid) && self.cluster.is_borrowing(&scope);
        self.leaving.extend(meta.is_leaving.then(|| uid.clone()));
        self.lowest_priority = self.lowest_priority.min(meta.priority);
        let is_leaving = meta.is_leaving;
        // No budget protects it any more.
        if self.holders.insert(uid, meta).is_some_and(|was| is_leaving && !was.is_leaving) {
            self.roomier.nodes.insert(node.to_owned());
        }
    }

    pub(super) fn forget(&mut self, uid: &Uid) {
        self.waiters.remove(uid);
        self.holders.remove(uid);
        self.leaving.remove(uid);
        self.resizes.remove(uid);
        self.moves.movable.remove(uid);
        self.cluster.set_non_gpu_pod(uid, None);
        self.forget_unassigned(uid);
        self.roomier.add(self.cluster.release(uid));
        self.forget_agent(uid);
        self.refile(uid);
    }

    fn forget_agent(&mut self, uid: &Uid) {
        if let Some(node) = self.agents.remove(uid) {
            self.update_blocked(&node);
        }
    }

    fn forget_unassigned(&mut self, uid: &Uid) {
        let Some(UnassignedPod { node, .. }) = self.unassigned_pods.remove(uid) else { return };
        let others = self.unassigned_pods_on.entry(node.clone()).or_default();
        others.remove(uid);
        if others.is_empty() {
            self.unassigned_pods_on.remove(&node);
        }
    }

    /// An unassigned pod is adopted if another plugin has served it. Any other waits for cards of ours.
    fn judge_unassigned(&mut self, uid: &Uid, now: Instant) {
        let Some(unassigned) = self.unassigned_pods.get(uid) else { return };
        let (node, pending) = (unassigned.node.clone(), unassigned.pending.clone());
        let checkpointed = self.reports.get(&node).and_then(|report| report.inherited.get(uid));
        let cards = self.cluster.node(&node).map_or(&[][..], |account| account.cards());
        if let Some(holder) =
            unassigned.adoption.holder(checkpointed, cards.iter().map(|card| &card.device))
        {
            self.cluster.note((pending.meta.created, uid.clone()), &pending.request);
            return self.hold(&node, holder, pending.meta);
        }
        if self.holders.remove(uid).is_some() {
            self.roomier.add(self.cluster.release(uid));
        }
        let waiter = self.admit(pending.clone(), now);
        let is_void =
            waiter.reservation.as_ref().is_some_and(|reservation| match reservation.stage {
                _ if reservation.placement.node != node => true,
                Stage::Nominated(_) | Stage::Kept => true,
                Stage::Reserved => waiter.pending.request != pending.request,
                Stage::Sent => false,
            });
        (waiter.seen, waiter.pending, waiter.turn) = (now, pending, None);
        if is_void {
            self.withdraw(uid);
        }
    }

    fn update_blocked(&mut self, node: &str) {
        let is_up = |agent: &Uid| self.agents.contains_key(agent);
        let blocked = self.reports.get(node).and_then(|report| Blocked::by_report(report, is_up));
        if self.blocked_nodes.remove(node).is_some_and(|before| Some(&before) != blocked.as_ref()) {
            self.roomier.nodes.insert(node.to_owned());
        }
        self.blocked_nodes.extend(blocked.map(|blocked| (node.to_owned(), blocked)));
    }
}

/// The keys of `known` that a full list lacked.
pub fn unlisted<K: Eq + std::hash::Hash>(
    known: impl Iterator<Item = K>,
    listed: &HashSet<K>,
) -> Vec<K> {
    known.filter(|key| !listed.contains(key)).collect()
}
