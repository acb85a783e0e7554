//! Books claims in the same account as limits, whoever has allocated them.
//!
//! A claim that one pod has to itself is booked as that pod's, so quota, preemption and gangs need
//! to know nothing of it. Any other is a holder of its own, which nobody evicts.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Instant;

use aliquot_cluster::claim::{self, Claimant, Entry, Unready};
use aliquot_cluster::pod_state::{PendingPod, PodState};
use aliquot_model::{Assignment, Claim, Device, Uid};
use k8s_openapi::api::resource::v1::ResourceClaim;
use serde_json::Value;

use super::claim::{Allocated, ClaimKey, keys, uid};
use super::observe::unlisted;
use super::reservation::{Stage, Waiter};
use super::store::SchedulerState;

/// What one claim of a pod must have before the pod is bound.
#[derive(Debug, PartialEq, Eq)]
pub struct ClaimWrite {
    pub name: String,
    /// Empty for one that is gone or going.
    pub uid: Uid,
    /// `None` for one that has its devices already.
    pub allocation: Option<Value>,
}

impl SchedulerState {
    /// `None` for one that is gone.
    pub fn observe_claim(&mut self, key: &ClaimKey, new: Option<Arc<ResourceClaim>>, now: Instant) {
        let old = self.claims.set(key, new.clone());
        if let Some(old) = old.as_deref().filter(|old| new.as_deref().map(uid) != Some(uid(old))) {
            self.roomier.add(self.cluster.release(&uid(old)));
        }
        let is_anothers = |it: &ResourceClaim| {
            claim::node(it).is_some() && !self.claims.users(key).any(|it| self.is_sent(it))
        };
        let allocated = match &old {
            Some(old) => (!claim::is_allocated(old)).then_some(Allocated::JustNow),
            None => new.as_deref().filter(|it| !claim::is_own_work(it)).map(|_| Allocated::Earlier),
        };
        let allocated = allocated.filter(|_| new.as_deref().is_some_and(is_anothers));
        self.claims.unchecked.extend(allocated.map(|it| (key.clone(), it)));
        let version = |it: Option<Arc<ResourceClaim>>| it?.metadata.resource_version.clone();
        if version(old) != version(new.clone()) || !new.as_deref().is_some_and(claim::is_allocated)
        {
            self.claims.deallocating.remove(key);
        }
        self.rebook([key.clone()], None, now);
    }

    /// Ends a full list of claims: whichever it lacked is gone.
    pub fn retain_claims(&mut self, listed: &HashSet<ClaimKey>, now: Instant) {
        for key in unlisted(self.claims.all.keys().cloned(), listed) {
            self.observe_claim(&key, None, now);
        }
    }

    /// `state` is the pod's but for its claims.
    pub fn observe_claimant(
        &mut self,
        pod: &Uid,
        claimant: Claimant,
        state: PodState,
        now: Instant,
    ) {
        // A node is given once, so news of a pod without one is old.
        if claimant.node.is_some() || self.claims.claimant(pod).is_none_or(|it| it.node.is_none()) {
            let claims = self.claims.set_claimant(pod, Some((claimant, state)));
            self.rebook(claims, Some(pod), now);
        }
    }

    /// For a pod that is gone.
    pub(super) fn forget_claimant(&mut self, pod: &Uid, now: Instant) {
        self.claims.turned_away.remove(pod);
        let claims = self.claims.set_claimant(pod, None);
        self.rebook(claims, None, now);
    }

    /// For a pod whose reservation has lapsed.
    pub(super) fn rebook_claims_of(&mut self, pod: &Uid, now: Instant) {
        let claims = Vec::from_iter(self.claims.claimant(pod).into_iter().flat_map(keys));
        self.rebook(claims, None, now);
    }

    /// All at once, so that no claim is ever booked twice or not at all.
    pub(super) fn rebook(
        &mut self,
        claims: impl IntoIterator<Item = ClaimKey>,
        pod: Option<&Uid>,
        now: Instant,
    ) {
        let claims = Vec::from_iter(claims);
        let users = claims.iter().flat_map(|key| self.claims.users(key)).chain(pod);
        let users: BTreeSet<_> = users.cloned().collect();
        users.iter().for_each(|it| self.book_claimant(it, now));
        claims.iter().for_each(|key| self.book_claim(key, now));
    }

    fn devices_of(&self, node: &str) -> Vec<&Device> {
        self.cluster.node(node).into_iter().flat_map(|it| it.devices()).collect()
    }

    fn is_sent(&self, pod: &Uid) -> bool {
        self.waiters.get(pod).and_then(Waiter::stage) == Some(&Stage::Sent)
    }

    fn book_claimant(&mut self, pod: &Uid, now: Instant) {
        let Some((claimant, bare)) = self.claims.claimants.get(pod) else { return };
        let find = |name: &str| self.claims.find(claimant, name);
        let is_seen_served =
            || claimant.claims().all(|it| find(it).is_some_and(claim::is_allocated));
        let state = match &claimant.node {
            _ if claimant.has_limits => bare.clone(),
            // The reservation stands for the claims until both watches have shown the outcome.
            node if self.is_sent(pod) && !(node.is_some() && is_seen_served()) => return,
            Some(node) => match claimant.holding(find, &self.devices_of(node)) {
                Some((holder, request)) => {
                    let (node, meta) = (node.clone(), claimant.pending.meta.clone());
                    self.cluster.set_non_gpu_pod(pod, None);
                    PodState::Assigned { node, holder, meta, request, mobility: None }
                }
                None => {
                    let bare = bare.clone();
                    self.forget(pod);
                    bare
                }
            },
            None if !claimant.waits() => bare.clone(),
            None => match self.with_claims(claimant) {
                Ok(pending) => return self.await_node(pending, now),
                Err(_) => return self.forget(pod),
            },
        };
        self.observe_pod(pod, state, now);
    }

    fn await_node(&mut self, pending: PendingPod, now: Instant) {
        let pod = pending.meta.pod.uid.clone();
        let wants = (pending.request.clone(), pending.tied_to.clone());
        self.observe_pod(&pod, PodState::Unbound(pending), now);
        let Some(Waiter { pending, .. }) = self.waiters.get_mut(&pod) else { return };
        let is_changed = (&pending.request, &pending.tied_to) != (&wants.0, &wants.1);
        if is_changed {
            (pending.request, pending.tied_to) = wants;
            self.withdraw(&pod);
        }
        // kube-scheduler does not watch the claims of these pods.
        if self.claims.turned_away.remove(&pod) || is_changed {
            self.called.insert(pod);
        }
    }

    fn with_claims(&self, claimant: &Claimant) -> Result<PendingPod, Unready> {
        let pending = claimant.with_claims(|name| self.claims.find(claimant, name))?;
        // Its room may have gone to another pod already.
        let is_left = |key: &ClaimKey| {
            let claim = self.claims.all.get(key).filter(|it| claim::is_allocated(it));
            claim.is_some_and(|it| self.holder_of(it).is_none())
                || self.claims.deallocating.contains(key)
        };
        keys(claimant).find(is_left).map_or(Ok(pending), |(_, name)| Err(Unready::Released(name)))
    }

    /// The pod or the claim as which it is booked. `None` once its one pod is gone.
    pub(super) fn holder_of(&self, claim: &ResourceClaim) -> Option<Uid> {
        claim::node(claim)?;
        let Some(user) = claim::sole_user(claim).map(|it| Uid(it.into())) else {
            return Some(uid(claim));
        };
        let (pod, sent) =
            (self.claims.claimant(&user)?, self.waiters.get(&user).filter(|_| self.is_sent(&user)));
        // The reservation of a pod that has found the claim allocated does not have it.
        let is_reserved = |entry: &Entry| {
            let mut all = sent.iter().flat_map(|it| &it.reservation);
            entry.claim == claim.metadata.name
                && all.any(|it| !claim::parts(&it.placement.assignment, &entry.name).is_empty())
        };
        let is_carried = pod.carries(claim) || pod.entries.iter().any(is_reserved);
        Some(if is_carried { user } else { uid(claim) })
    }

    fn book_claim(&mut self, key: &ClaimKey, now: Instant) {
        let since = self.claims.stranded.remove(key);
        let Some(claim) = self.claims.all.get(key).cloned() else { return };
        let own = uid(&claim);
        let Some(node) =
            claim::node(&claim).filter(|_| self.holder_of(&claim).as_ref() == Some(&own))
        else {
            return self.roomier.add(self.cluster.release(&own));
        };
        let first = self.claims.users(key).find_map(|it| self.claims.claimant(it));
        let holder = claim::own_holder(&claim, first, &self.devices_of(node));
        self.roomier.add(self.cluster.hold(&own, node, holder));
        let user = claim::sole_user(&claim).and_then(|it| self.claims.claimant(&Uid(it.into())));
        if user.is_some_and(Claimant::waits) {
            self.claims.stranded.insert(key.clone(), since.unwrap_or(now));
        }
    }

    /// `pod` is as kube-scheduler has it, and gets what its claims ask for. If they are not ready,
    /// it is tried again once they are.
    pub fn complete(&mut self, pod: PendingPod) -> Result<PendingPod, Unready> {
        let (uid, outcome) = (pod.meta.pod.uid.clone(), self.completed(pod));
        match outcome {
            Ok(_) | Err(Unready::Contested(_)) => self.claims.turned_away.remove(&uid),
            Err(_) => self.claims.turned_away.insert(uid),
        };
        outcome
    }

    fn completed(&self, pod: PendingPod) -> Result<PendingPod, Unready> {
        let uid = &pod.meta.pod.uid;
        let known = match self.waiters.get(uid).filter(|_| self.is_sent(uid)) {
            Some(waiter) => waiter.pending.clone(),
            None => {
                let claimant = self.claims.claimant(uid).ok_or(Unready::Unseen)?;
                // Each would get room for the one claim, or have pods evicted for it.
                let is_placed = |it: &Uid| {
                    self.waiters
                        .get(it)
                        .and_then(Waiter::stage)
                        .is_some_and(|it| *it != Stage::Kept)
                };
                let is_contested = |key: &ClaimKey| {
                    self.claims.all.get(key).is_some_and(|it| !claim::is_allocated(it))
                        && !is_placed(uid)
                        && self.claims.users(key).any(is_placed)
                };
                if let Some((_, name)) = keys(claimant).find(is_contested) {
                    return Err(Unready::Contested(name));
                }
                self.with_claims(claimant)?
            }
        };
        Ok(PendingPod { request: known.request, tied_to: known.tied_to, ..pod })
    }

    /// `None` for a pod whose claims are not ours to write. Its assignment then goes into its Binding.
    pub fn claim_writes(
        &self,
        pod: &Uid,
        node: &str,
        assignment: &Assignment,
    ) -> Option<Vec<ClaimWrite>> {
        let waiter = self.waiters.get(pod).filter(|it| it.pending.request.constraints.by_claim)?;
        let (namespace, devices) = (&waiter.pending.meta.pod.namespace, self.devices_of(node));
        let claimant = self.claims.claimant(pod);
        let write = |Entry { name: entry, claim, .. }: &Entry| {
            let name = claim.clone().unwrap_or_default();
            let is_kept = !self.claims.deallocating.contains(&(namespace.clone(), name.clone()));
            let found = claimant.and_then(|it| self.claims.find(it, &name)).filter(|_| is_kept);
            let (uid, parts) = (found.map_or(Uid("".into()), uid), claim::parts(assignment, entry));
            let given = Claim { namespace: namespace.clone(), name: name.clone(), parts };
            let allocation = (!given.parts.is_empty())
                .then(|| claim::allocation(&given, &uid.0, node, &devices));
            ClaimWrite { name, uid, allocation }
        };
        Some(claimant.into_iter().flat_map(|it| &it.entries).map(write).collect())
    }
}
