//! From the API server's objects to the state. The commands rehearse the leader's decisions with it too.

use std::time::{Duration, Instant};

use aliquot_cluster::autoscaling::identity::Identity;
use aliquot_cluster::autoscaling::protection::Protection;
use aliquot_cluster::claim::Claimant;
use aliquot_cluster::node_selection::NodeTraits;
use aliquot_cluster::object::namespace;
use aliquot_cluster::pod_state::{PendingPod, PodState};
use aliquot_cluster::rules::Rules;
use aliquot_cluster::snapshot::Snapshot;
use aliquot_cluster::{budget, node, pod, quota};
use aliquot_model::{Host, Inventory, NodeReport, Quota, RecordError, Uid};
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::ResourceExt;
use kube::core::ObjectMeta;

use super::store::{ScaledNode, SchedulerState};

/// All that the state keeps of a Pod. It is read before the state is locked.
pub struct PodFacts {
    state: PodState,
    claimant: Option<Claimant>,
}

impl PodFacts {
    pub const GONE: Self = Self { state: PodState::Absent, claimant: None };

    /// `now` is in seconds since the epoch.
    pub fn read(rules: &Rules, pod: &Pod, now: i64) -> Self {
        let (mut state, mut claimant) =
            (pod::state(&rules.dialects, pod), Claimant::read(&rules.dialects, pod));
        let profile = pod.spec.as_ref().and_then(|spec| spec.scheduler_name.as_ref());
        let is_foreign = !profile.is_some_and(|it| rules.config.profiles.contains(it));
        let complete = |pending: &mut PendingPod| {
            let age = now.saturating_sub(pending.meta.created).try_into().unwrap_or(0);
            (pending.is_foreign, pending.waited) = (is_foreign, Duration::from_secs(age));
        };
        match &mut state {
            PodState::Unbound(pending) => complete(pending),
            // Its replacement would not ask for the place that is kept for it.
            PodState::Assigned { mobility, .. } if is_foreign => *mobility = None,
            _ => {}
        }
        claimant.iter_mut().for_each(|it| complete(&mut it.pending));
        Self { state, claimant }
    }

    /// For a reader that only asks whether the pod waits, is bound or is gone.
    pub fn into_state(self) -> PodState {
        self.claimant.filter(Claimant::waits).map_or(self.state, |it| PodState::Unbound(it.pending))
    }

    pub fn tell(self, pod: &Uid, state: &mut SchedulerState, now: Instant) {
        if let Some(claimant) = self.claimant {
            return state.observe_claimant(pod, claimant, self.state, now);
        }
        state.observe_pod(pod, self.state, now);
        state.forget_claimant(pod, now);
    }
}

pub fn read_quota(rules: &Rules, quota: Option<&ResourceQuota>) -> Quota {
    let read = |spec| quota::read(&rules.dialects, spec, &mut Vec::new());
    quota.and_then(|it| it.spec.as_ref()).map(read).unwrap_or_default()
}

/// All that the state keeps of a Node. It is read before the state is locked.
pub struct NodeFacts {
    inventory: Result<Inventory, RecordError>,
    report: NodeReport,
    allocatable: Option<Host>,
    scaled: Option<ScaledNode>,
    traits: Option<NodeTraits>,
}

impl NodeFacts {
    /// `None` for one that is gone.
    pub fn read(rules: &Rules, node: Option<&Node>) -> Self {
        let scaled = |node: &Node| {
            let pools = rules.pools.iter().filter(|pool| pool.has(node.labels()));
            ScaledNode {
                identity: Identity::of(&node.metadata),
                pools: pools.map(|pool| pool.name.clone()).collect(),
                protection: Protection::read(&node.metadata),
            }
        };
        let gone = ObjectMeta::default();
        let metadata = node.map_or(&gone, |node| &node.metadata);
        Self {
            inventory: node::offer(metadata),
            report: node::report(metadata).unwrap_or_default(),
            allocatable: node.and_then(node::allocatable),
            scaled: node.map(scaled),
            traits: node.map(NodeTraits::of),
        }
    }

    pub fn tell(self, name: &str, state: &mut SchedulerState, now: Instant) {
        state.observe_node(name, self.inventory, self.report, now);
        state.observe_allocatable(name, self.allocatable);
        state.observe_scaled_node(name, self.scaled);
        state.observe_traits(name, self.traits);
    }
}

/// As a new leader would have it.
pub fn of_snapshot(
    rules: &Rules,
    snapshot: &Snapshot,
    budgets: &[PodDisruptionBudget],
    now: Instant,
) -> SchedulerState {
    let mut state = SchedulerState::new(&rules.config);
    for node in &snapshot.nodes {
        NodeFacts::read(rules, Some(node)).tell(&node.name_any(), &mut state, now);
    }
    for it in &snapshot.quotas {
        state.observe_quota(&namespace(&it.metadata), &it.name_any(), read_quota(rules, Some(it)));
    }
    for it in budgets {
        state.observe_budget(&namespace(&it.metadata), &it.name_any(), budget::read(it));
    }
    for it in &snapshot.pods {
        PodFacts::read(rules, it, 0).tell(&pod::uid(it), &mut state, now);
    }
    for (key, it) in snapshot.claims() {
        state.observe_claim(key, Some(it.clone()), now);
    }
    // Only the leader knows which nodes kube-scheduler has refused.
    state.waiters.values_mut().for_each(|it| it.ruled_out = Some(Default::default()));
    state
}
