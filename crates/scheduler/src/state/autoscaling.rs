//! Which nodes an autoscaler must keep, and which it should add.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use aliquot_cluster::autoscaling::identity::Identity;
use aliquot_cluster::autoscaling::pool::{self, Pool};
use aliquot_cluster::autoscaling::protection::Changes;
use aliquot_cluster::autoscaling::stand_in::StandIn;
use aliquot_cluster::pod_state::PendingPod;
use aliquot_model::Policy;
use aliquot_placement::{ClusterState, Placer};
use itertools::Itertools;

use super::reservation::Stage;
use super::room::deserts;
use super::store::SchedulerState;

/// How long a node still counts as new after its first pod, while the others that wait move in.
pub(super) const FILLING: Duration = Duration::from_secs(30);

/// Both autoscalers add no node for a pod below it, by default.
const LOWEST_PRIORITY: i32 = -10;

/// Any further pods get theirs once these nodes have come.
const MOST_STAND_INS: usize = 100;

/// All that it takes to work out the stand-ins, so that the state is not locked meanwhile.
pub struct Demand {
    pods: Vec<PendingPod>,
    quotas: ClusterState,
    /// Each node that is in use, with its pool.
    used_nodes: Vec<(String, Identity)>,
}

impl SchedulerState {
    /// Whether a pod of ours would have to go elsewhere if the node went.
    fn is_in_use(&self, node: &str) -> bool {
        let account = self.cluster.node(node).filter(|account| account.has_inventory());
        let mut holders = account.iter().flat_map(|account| account.holders());
        holders.any(|(uid, it)| {
            it.kind == aliquot_model::HolderKind::Claim
                || self.meta(uid).is_some_and(|meta| !meta.is_daemon)
        })
    }

    /// What must change in a Node's annotations. `protects` is the administrator's setting.
    pub fn protection(&self, name: &str, protects: bool) -> Changes {
        let node = self.scaled_nodes.get(name);
        node.map(|it| it.protection.changes(protects && self.is_in_use(name))).unwrap_or_default()
    }

    /// The nodes for which that is not empty.
    pub fn wrongly_protected(&self, protects: bool) -> Vec<String> {
        let names = self.scaled_nodes.keys();
        names.filter(|name| !self.protection(name, protects).is_empty()).cloned().collect()
    }

    pub fn demand(&mut self, now: Instant) -> Demand {
        let used = self.scaled_nodes.iter();
        let used = used.filter(|(name, node)| !node.pools.is_empty() && self.is_in_use(name));
        let (mut in_use, mut used_nodes) = (HashMap::new(), Vec::new());
        for (name, node) in used {
            // A new leader cannot tell which nodes are new, and takes none for that.
            let since =
                self.in_use.as_ref().and_then(|it| it.get(name).copied().unwrap_or(Some(now)));
            let since = since.filter(|since| now < *since + FILLING);
            in_use.insert(name.clone(), since);
            let pools = node.pools.iter().filter(|_| since.is_none());
            used_nodes.extend(pools.map(|pool| (pool.clone(), node.identity.clone())));
        }
        self.in_use = Some(in_use);
        // A gang needs nodes only for the members that find no room, and none until it is complete.
        let has_room_of_its_own = |uid: &aliquot_model::Uid| {
            let gang = self.gang_awaited_by(uid).and_then(|key| self.gangs.all.get(&key));
            gang.is_some_and(|it| !it.unplaced.contains(uid))
        };
        let waiting = self.waiters.iter().filter(|(uid, it)| {
            it.pending.parked
                && matches!(it.stage(), None | Some(Stage::Kept))
                && !it.pending.request.is_empty()
                && it.pending.tied_to.is_none()
                && !has_room_of_its_own(uid)
                && it.pending.meta.priority >= LOWEST_PRIORITY
                && !self.unassigned_pods.contains_key(uid)
        });
        let pods = waiting.map(|(_, it)| it.pending.clone()).collect();
        Demand { pods, quotas: self.cluster.quotas_alone(), used_nodes }
    }
}

impl Demand {
    /// Packs the pods onto imagined nodes, in the order in which they would be placed.
    pub fn stand_ins(self, pools: &[Pool]) -> Vec<StandIn<'_>> {
        let (mut imagined, mut stand_ins) = (self.quotas, Vec::<StandIn>::new());
        for pod in self.pods.iter().sorted_by_key(|it| deserts(&it.meta)) {
            let Some(selection) = &pod.selection else { continue };
            let choices = pool::choices(pools, selection);
            let begun = stand_ins.iter().positions(|it| {
                choices
                    .iter()
                    .any(|(pool, open)| pool.name == it.pool.name && *open == it.undecided)
            });
            let mut at = place(&mut imagined, pod, begun);
            for (pool, undecided) in choices {
                if at.is_some() || stand_ins.len() == MOST_STAND_INS {
                    break;
                }
                let name = stand_ins.len().to_string();
                imagined.set_inventory(&name, Ok(pool.inventory.clone()));
                imagined.set_allocatable(&name, Some(pool.allocatable));
                at = place(&mut imagined, pod, [stand_ins.len()]);
                let used = self.used_nodes.iter().filter(|(own, _)| *own == pool.name);
                stand_ins.extend(at.map(|_| {
                    let used_nodes = used.map(|(_, node)| node.clone()).collect();
                    StandIn { pool, undecided, tolerations: Vec::new(), used_nodes }
                }));
            }
            if let Some(StandIn { tolerations, .. }) = at.and_then(|at| stand_ins.get_mut(at)) {
                let more = selection.tolerations.iter().filter(|it| !tolerations.contains(it));
                tolerations.extend(more.cloned().collect_vec());
            }
        }
        stand_ins
    }
}

/// Books the pod on the first of these imagined nodes that has room, within its quota.
fn place(
    imagined: &mut ClusterState,
    PendingPod { meta, request, .. }: &PendingPod,
    nodes: impl IntoIterator<Item = usize>,
) -> Option<usize> {
    let mut placer = Placer::new(request, Policy::default(), imagined);
    let (at, placement) = nodes.into_iter().find_map(|at| {
        let name = at.to_string();
        let account = imagined.node(&name)?;
        (account.has_host_for(request.host) && placer.fits(account)).then_some(())?;
        Some((at, placer.on(&name, account)?))
    })?;
    drop(placer);
    imagined.hold(&meta.pod.uid, &placement.node, placement.holder(request));
    Some(at)
}
