//! All that the scheduler knows. The other files here add its methods, by what they are for.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Instant;

use aliquot_cluster::autoscaling::identity::Identity;
use aliquot_cluster::autoscaling::protection::Protection;
use aliquot_cluster::elastic::ResizeStatus;
use aliquot_cluster::node_selection::{NodeSelection, NodeTraits};
use aliquot_cluster::pod_state::{PendingPod, PodMeta, PodRef, UnassignedPod};
use aliquot_model::config::teams::Teams;
use aliquot_model::{Assignment, Blocked, Config, NodeAccount, NodeReport, Policy, Request, Uid};
use aliquot_placement::room::Budget;
use aliquot_placement::room::moves::place_of;
use aliquot_placement::{Allowance, ClusterState, Placer, Unfit};
use kube::core::Selector;

use super::claim::Claims;
use super::gang::{GangKey, Gangs, Phase};
use super::moves::Moves;
use super::queue::Queue;
use super::rejection::Rejection;
use super::reservation::{Stage, Waiter};
use super::room::Room;

#[derive(Debug, Default)]
pub struct SchedulerState {
    pub(super) cluster: ClusterState,
    pub(super) policy: Policy,
    pub(super) teams: Teams,
    /// The pods that have no cards yet.
    pub(super) waiters: HashMap<Uid, Waiter>,
    pub(super) queue: Queue,
    /// The pods that have, and the gangs' bound members that need none.
    pub(super) holders: HashMap<Uid, PodMeta>,
    /// Those of them whose deletion has begun.
    pub(super) leaving: BTreeSet<Uid>,
    pub(super) gangs: Gangs,
    pub(super) claims: Claims,
    pub(super) moves: Moves,
    /// In order of deserts, and until when no search is made for any other.
    pub(super) long_waits: Vec<LongWait>,
    pub(super) waits_rest_until: Option<Instant>,
    /// When the latest pod was bound, in seconds since the epoch by the API server's clock.
    pub(super) latest_start: i64,
    pub(super) node_traits: HashMap<String, NodeTraits>,
    /// The waiters and holders that have a node and no assignment, and those of each node.
    pub(super) unassigned_pods: HashMap<Uid, UnassignedPod>,
    pub(super) unassigned_pods_on: BTreeMap<String, BTreeSet<Uid>>,
    /// The waiters that have a nomination, here or in their status.
    pub(super) nominees: BTreeSet<Uid>,
    /// The pods that were about to be evicted, at the last look.
    pub(super) were_doomed: Vec<Uid>,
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
    /// The holders that ask for other sizes or have had some. Each has the write that is yet to be
    /// seen, if any, and when that is sent again.
    pub(super) resizes: BTreeMap<Uid, Option<(ResizeWrite, Instant)>>,
    /// The holders that give way to any pod, as their agents say.
    pub(super) idle: HashSet<Uid>,
    /// The controllers whose pods were evicted as idle, and until when their next ones evict nobody.
    pub(super) reclaimed: HashMap<String, Instant>,
    /// Pods with no GPU that were sent to a node, and until when they are counted there unseen.
    pub(super) steered: HashMap<Uid, Instant>,
    pub(super) reports: HashMap<String, NodeReport>,
    /// The node of each agent that is up.
    pub(super) agents: HashMap<Uid, String>,
    pub(super) blocked_nodes: HashMap<String, Blocked>,
    pub(super) roomier: Room,
    /// The pods that kube-scheduler must try again, as their room is reserved.
    pub(super) called: BTreeSet<Uid>,
    /// Pods that ended while waiting. Older news of one must not book its share again.
    pub(super) tombstones: HashMap<Uid, Instant>,
    /// Every Node that exists.
    pub(super) scaled_nodes: BTreeMap<String, ScaledNode>,
    /// The pools' nodes that were in use at the last look, if there was one. Those that got their
    /// first GPU pod a moment ago have the time.
    pub(super) in_use: Option<HashMap<String, Option<Instant>>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResizeWrite {
    pub pod: PodRef,
    /// The only version of the pod that it may replace.
    pub version: u64,
    pub assignment: Option<Assignment>,
    pub status: ResizeStatus,
}

/// A pod or gang for which freed room is kept.
#[derive(Debug)]
pub(super) struct LongWait {
    pub members: Vec<Uid>,
    /// The fewest pods that have yet been in its way.
    pub in_the_way: usize,
    /// When the room is given up, unless it has come nearer.
    pub due: Instant,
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
    pub fn new(config: &Config) -> Self {
        let (policy, teams) = (config.placement, config.teams.clone());
        Self { policy, teams, cluster: ClusterState::new(policy), ..Self::default() }
    }

    /// Each namespace's caps and guarantees, with what its bound pods have spent of them.
    pub fn quota_use(&self) -> BTreeMap<String, [Vec<Allowance>; 2]> {
        let reserved = self.waiters.keys().filter(|uid| self.is_only_reserved(uid)).cloned();
        let absent: Vec<_> = reserved.chain(self.moves.under_way.keys().map(place_of)).collect();
        let namespaces: BTreeSet<_> =
            self.cluster.quotas().map(|(namespace, _)| namespace).collect();
        namespaces
            .into_iter()
            .map(|it| (it.to_owned(), self.cluster.standing(it, &absent)))
            .collect()
    }

    /// The workloads that have lately lost an idle pod, and until when they have nobody evicted.
    pub fn gave_way(&mut self) -> &mut HashMap<String, Instant> {
        &mut self.reclaimed
    }

    pub(super) fn has_given_way(&self, pod: &PodMeta) -> bool {
        !self.reclaimed.is_empty()
            && pod.lineage().is_some_and(|it| self.reclaimed.contains_key(&it))
    }

    pub fn is_idle(&self, pod: &Uid) -> bool {
        self.idle.contains(pod)
    }

    /// Whether there are gangs, guarantees or idle pods, which kube-scheduler's own preemption would not heed.
    pub(super) fn has_teams(&self) -> bool {
        self.cluster.has_guarantees() || !self.gangs.all.is_empty() || !self.idle.is_empty()
    }

    pub(super) fn meta(&self, uid: &Uid) -> Option<&PodMeta> {
        self.holders.get(uid).or_else(|| Some(&self.waiters.get(uid)?.pending.meta))
    }

    /// Whether our kube-scheduler has put the pod aside.
    pub(super) fn is_parked(&self, uid: &Uid, Waiter { pending, .. }: &Waiter) -> bool {
        pending.parked && !pending.is_foreign && !self.unassigned_pods.contains_key(uid)
    }

    /// Whether its room can be taken from it with no eviction.
    pub(super) fn is_only_reserved(&self, uid: &Uid) -> bool {
        self.waiters.get(uid).and_then(Waiter::stage).is_some_and(|stage| *stage != Stage::Sent)
            && !self.is_about_to_be_bound(uid)
    }

    /// Whether other members of its gang may be bound already, and it is next.
    pub(super) fn is_about_to_be_bound(&self, uid: &Uid) -> bool {
        self.gangs.round_of(uid).is_some_and(|round| round.phase == Phase::Binding)
            && self.waiters.get(uid).and_then(Waiter::stage) == Some(&Stage::Reserved)
    }

    /// The pods that still hold the room that is being made for `uid`.
    pub(super) fn awaited_by(&self, uid: &Uid) -> Vec<&Uid> {
        match self.waiters.get(uid).and_then(Waiter::stage) {
            Some(Stage::Nominated(pods)) => {
                pods.iter().filter(|it| self.cluster.holds(it)).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The pods for which freed room is kept, as they have waited longest.
    pub(super) fn kept_for(&self) -> Vec<Uid> {
        let is_kept =
            |uid: &&Uid| self.waiters.get(*uid).and_then(Waiter::stage) == Some(&Stage::Kept);
        self.long_waits.iter().flat_map(|it| &it.members).filter(is_kept).cloned().collect()
    }

    pub(super) fn is_selected(&self, selection: &NodeSelection, node: &str) -> bool {
        selection.allows(node, self.node_traits.get(node).unwrap_or(&NodeTraits::default()))
    }

    pub fn cluster(&self) -> &ClusterState {
        &self.cluster
    }

    /// How many GPU pods have no cards, and no reservation of any.
    pub fn waiting(&self) -> usize {
        self.waiters.values().filter(|it| it.reservation.is_none() || it.awaits_others()).count()
    }

    pub(super) fn placer<'a>(&'a self, request: &'a Request) -> Placer<'a> {
        Placer::new(request, self.policy, &self.cluster)
    }

    pub(super) fn why_blocked(&self, node: &str, pending: &PendingPod) -> Option<Rejection> {
        if let Some(own) = pending.tied_to.as_ref().filter(|it| *it != node) {
            return Some(Rejection::Tied { node: own.clone() });
        }
        // A pod that is on the node already has met its kubelet.
        let has_arrived = || self.unassigned_pods.contains_key(&pending.meta.pod.uid);
        let blocked =
            self.blocked_nodes.get(node).filter(|_| !pending.request.is_empty() || has_arrived());
        let blocked =
            blocked.and_then(|it| it.against(if has_arrived() { &[] } else { &pending.resources }));
        let report = pending.request.constraints.by_claim.then(|| self.reports.get(node)).flatten();
        Some(Rejection::Unfit(Unfit::Blocked(blocked.or(report.and_then(Blocked::to_claims))?)))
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
        let waiter = self.waiters.entry(uid).or_insert_with(|| Waiter::new(pending, now));
        waiter.pending.parked |= parked;
        waiter
    }

    /// Gives up a gang's round, and the room of every member that is not on its way to a node.
    pub(super) fn dissolve(&mut self, key: &GangKey) {
        let Some(gang) = self.gangs.all.get_mut(key) else { return };
        let members = gang.round.take().map(|round| round.members).unwrap_or_default();
        (gang.is_due, gang.searched_at) = (true, None);
        for uid in members {
            if self.is_only_reserved(&uid) {
                self.withdraw(&uid);
            }
        }
    }

    /// A member's gang gives up its room with it.
    pub(super) fn withdraw(&mut self, uid: &Uid) {
        let is_gathering =
            self.gangs.round_of(uid).is_some_and(|round| round.phase != Phase::Binding);
        if let Some(gang) = self.gangs.of.get(uid).filter(|_| is_gathering).cloned() {
            self.dissolve(&gang);
        }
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
