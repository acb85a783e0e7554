//! All that the scheduler knows. The other files here add its methods, by what they are for.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Instant;

use aliquot_cluster::autoscaling::identity::Identity;
use aliquot_cluster::autoscaling::protection::Protection;
use aliquot_cluster::pod_state::{PendingPod, PodMeta, UnassignedPod};
use aliquot_model::{Blocked, NodeAccount, NodeReport, Policy, Request, Uid};
use aliquot_placement::preemption::Budget;
use aliquot_placement::{ClusterState, Placer, Unfit};
use kube::core::Selector;

use super::rejection::Rejection;
use super::reservation::{Stage, Waiter};
use super::room::Room;

#[derive(Debug, Default)]
pub struct SchedulerState {
    pub(super) cluster: ClusterState,
    pub(super) policy: Policy,
    /// The pods that have no cards yet.
    pub(super) waiters: HashMap<Uid, Waiter>,
    /// The pods that have.
    pub(super) holders: HashMap<Uid, PodMeta>,
    /// The waiters and holders that have a node and no assignment, and those of each node.
    pub(super) unassigned_pods: HashMap<Uid, UnassignedPod>,
    pub(super) unassigned_pods_on: BTreeMap<String, BTreeSet<Uid>>,
    /// The waiters that have a nomination, here or in their status.
    pub(super) nominees: BTreeSet<Uid>,
    /// No pod so far had a lower priority, so most pods need no search for victims.
    pub(super) lowest_priority: i32,
    /// By namespace and name.
    pub(super) budgets: BTreeMap<String, BTreeMap<String, (Selector, Budget)>>,
    /// Pods whose eviction is not tried again for a while.
    pub(super) spared: HashMap<Uid, Instant>,
    /// Pods that the API server has lately refused to evict, whatever the budgets here say.
    pub(super) guarded: HashMap<Uid, Instant>,
    /// Pods that a deposed leader placed past a quota.
    pub(super) latecomers: BTreeSet<Uid>,
    /// Pods with no GPU that were sent to a node, and until when they are counted there unseen.
    pub(super) steered: HashMap<Uid, Instant>,
    pub(super) reports: HashMap<String, NodeReport>,
    /// The node of each agent that is up.
    pub(super) agents: HashMap<Uid, String>,
    pub(super) blocked_nodes: HashMap<String, Blocked>,
    pub(super) roomier: Room,
    /// Pods that ended while waiting. Older news of one must not book its share again.
    pub(super) tombstones: HashMap<Uid, Instant>,
    /// Every Node that exists.
    pub(super) scaled_nodes: BTreeMap<String, ScaledNode>,
    /// The pools' nodes that were in use at the last look, if there was one. Those that got their
    /// first GPU pod a moment ago have the time.
    pub(super) in_use: Option<HashMap<String, Option<Instant>>>,
}

/// A Node as the autoscalers know it.
#[derive(Clone, Debug, Default)]
pub struct ScaledNode {
    pub identity: Identity,
    /// The names of the pools that it is of.
    pub pools: Vec<String>,
    pub protection: Protection,
}

impl SchedulerState {
    /// `policy` is for the pods that name none.
    pub fn new(policy: Policy) -> Self {
        Self { policy, cluster: ClusterState::new(policy), ..Self::default() }
    }

    pub fn cluster(&self) -> &ClusterState {
        &self.cluster
    }

    /// How many GPU pods have no cards, and no reservation of any.
    pub fn waiting(&self) -> usize {
        self.waiters.values().filter(|it| it.reservation.is_none() || it.is_nominated()).count()
    }

    pub(super) fn placer<'a>(&'a self, request: &'a Request) -> Placer<'a> {
        Placer::new(request, self.policy, &self.cluster)
    }

    pub(super) fn why_blocked(&self, node: &str, pending: &PendingPod) -> Option<Rejection> {
        let blocked = self.blocked_nodes.get(node)?;
        // A pod that is on the node already has met its kubelet.
        let has_arrived = self.unassigned_pods.contains_key(&pending.meta.pod.uid);
        let blocked = blocked.against(if has_arrived { &[] } else { &pending.resources })?;
        Some(Rejection::Unfit(Unfit::Blocked(blocked)))
    }

    /// Those of `nodes` that have an account, and are open to the pod.
    pub(super) fn open_nodes<'a>(
        &'a self,
        nodes: impl IntoIterator<Item = &'a (impl AsRef<str> + ?Sized + 'a)>,
        pending: &'a PendingPod,
    ) -> impl Iterator<Item = (&'a str, &'a NodeAccount)> {
        let open = nodes.into_iter().map(AsRef::as_ref);
        let open = open.filter(|name| self.why_blocked(name, pending).is_none());
        open.filter_map(|name| Some((name, self.cluster.node(name)?)))
    }

    pub(super) fn admit(&mut self, pending: PendingPod, now: Instant) -> &mut Waiter {
        let (uid, parked) = (pending.meta.pod.uid.clone(), pending.parked);
        self.lowest_priority = self.lowest_priority.min(pending.meta.priority);
        self.cluster.note((pending.meta.created, uid.clone()), &pending.request);
        let waiter = Waiter {
            pending,
            reservation: None,
            seen: now,
            rests_until: now,
            told: None,
            nearest: None,
            breaks_budgets: false,
            abandoned: None,
        };
        let waiter = self.waiters.entry(uid).or_insert(waiter);
        waiter.pending.parked |= parked;
        waiter
    }

    pub(super) fn withdraw(&mut self, uid: &Uid) {
        let Some(reservation) = self.waiters.get_mut(uid).and_then(|it| it.reservation.take())
        else {
            return;
        };
        self.roomier.add(self.cluster.release(uid));
        if let Stage::Nominated(_) = reservation.stage {
            self.roomier.disappointed.insert(uid.clone());
            // Its victims no longer count against their budgets.
            self.roomier.has_more_victims |= !self.budgets.is_empty();
        }
    }
}
