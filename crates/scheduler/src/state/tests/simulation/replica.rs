//! One term of one leader: the real state, its watches, and the kube-scheduler beside it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use aliquot_cluster::elastic::ResizeStatus;
use aliquot_cluster::pod_state::{Nomination, PodMeta, PodRef, PodState};
use aliquot_model::Uid;

use super::super::*;
use super::cluster::{Cluster, Event, NODES};
use super::teams::GUARANTEES;
use crate::state::rejection::Rejection;
use crate::state::store::{ResizeWrite, SchedulerState};

/// A Binding, or a late assignment or a resize with the version of the pod that it may replace.
pub struct Write {
    uid: Uid,
    node: String,
    assignment: Assignment,
    version: Option<usize>,
    status: Option<ResizeStatus>,
}

impl Write {
    pub fn land(self, cluster: &mut Cluster) -> bool {
        let pod = cluster.pods.get(&self.uid);
        let lands =
            pod.is_some_and(|pod| self.version.map_or(pod.node.is_none(), |it| it == pod.version));
        if lands {
            cluster.edit(&self.uid, |pod| {
                assert!(!pod.is_inherited, "a predecessor's pod was assigned anew");
                (pod.node, pod.assignment) = (Some(self.node), Some(self.assignment));
                pod.status = self.status;
            });
            cluster.audit_binding(&self.uid);
        }
        lands
    }
}

pub struct Replica {
    pub scheduler: SchedulerState,
    /// How far each watch has come.
    pub cursors: [usize; 3],
    /// kube-scheduler tries these. Any other waits until it is woken, which a real one also does by itself.
    pub active: BTreeSet<Uid>,
    /// Between filter and bind.
    pub chosen: BTreeMap<Uid, String>,
}

impl Replica {
    pub fn take_over(cluster: &Cluster, now: Instant) -> Self {
        let (scheduler, cursors) = (cluster.rebuilt(now), cluster.logs.each_ref().map(Vec::len));
        let unbound = cluster.pods.iter().filter(|(_, pod)| pod.node.is_none());
        let active = unbound.map(|(uid, _)| uid.clone()).collect();
        Self { scheduler, cursors, active, chosen: BTreeMap::new() }
    }

    pub fn deliver(&mut self, kind: usize, cluster: &Cluster, now: Instant) -> bool {
        let Some(event) = cluster.logs[kind].get(self.cursors[kind]).cloned() else { return false };
        self.cursors[kind] += 1;
        match event {
            Event::Pod(uid, state) => self.scheduler.observe_pod(&uid, *state, now),
            Event::Node(name, cards, report) => {
                self.scheduler.observe_node(name, Ok(cards), report, now)
            }
            Event::Moves(moves) => self.scheduler.observe_moves(moves, now),
            Event::Budget(budget) => self.scheduler.observe_budget(
                "free",
                "guard",
                Some((super::cluster::guarded(), budget)),
            ),
        }
        true
    }

    pub fn filter(&mut self, uid: &Uid, cluster: &mut Cluster, now: Instant) {
        self.active.remove(uid);
        let is_free = |pod: &&super::cluster::Pod| {
            pod.node.is_none()
                && (pod.pending.meta.gang.is_none() || !self.chosen.contains_key(uid))
        };
        let Some(pod) = cluster.pods.get(uid).filter(is_free) else { return };
        let pending = pod.pending.clone();
        let mut ask = |nodes: &[&str]| self.scheduler.filter(pending.clone(), nodes, now);
        let on_nominated = pending.nomination.field.clone().and_then(|node| ask(&[&node]).ok());
        match on_nominated.map_or_else(|| ask(&NODES.map(|(name, _)| name)), Ok) {
            Ok(mut nodes) => {
                cluster.audit_acceptance(uid);
                self.chosen.insert(uid.clone(), nodes.pop().unwrap());
            }
            Err(refusals) => cluster.edit(uid, |pod| {
                pod.pending.parked = true;
                // Whether kube-scheduler clears the field depends on its version.
                let is_kept = refusals.contains(&Rejection::Nominated);
                let clears = [true, false, !is_kept][pod.version % 3];
                pod.pending.nomination.field.take_if(|_| clears);
            }),
        }
    }

    /// Returns how many have landed.
    pub fn give_head_starts(&mut self, cluster: &mut Cluster, now: Instant) -> usize {
        let mut landed = 0;
        while let Some(HeadStart { pod, version, node }) = self.scheduler.next_head_start(now) {
            if cluster.pods.get(&pod.uid).is_some_and(|it| it.pending.version == version) {
                cluster.edit(&pod.uid, |it| it.pending.nomination.field = Some(node));
                landed += 1;
            }
        }
        landed
    }

    /// The pod is tried again, unless it is bound by then.
    pub fn bind(&mut self, uid: &Uid, now: Instant) -> Option<Write> {
        if self.scheduler.arrive(uid, self.chosen.get(uid)?, now) == Err(Rejection::Held) {
            return None;
        }
        let node = self.chosen.remove(uid)?;
        self.active.insert(uid.clone());
        let assignment = self.scheduler.bind(uid, &node, now).ok()?;
        Some(Write { uid: uid.clone(), node, assignment, version: None, status: None })
    }

    pub fn read_back(&mut self, uid: &Uid, cluster: &Cluster, now: Instant) -> PodState {
        let state = cluster.state(uid);
        self.scheduler.settle(uid, &state, now);
        state
    }

    pub fn perform(
        &mut self,
        action: Action,
        cluster: &mut Cluster,
        now: Instant,
    ) -> Option<Write> {
        match action {
            Action::Explain { .. } => {}
            Action::ReadBack(pod) => drop(self.read_back(&pod.uid, cluster, now)),
            Action::Assign { pod: PodRef { uid, .. }, assignment } => {
                let PodState::Unassigned(unassigned) = self.read_back(&uid, cluster, now) else {
                    return None;
                };
                let version = Some(cluster.pods[&uid].version);
                return (!unassigned.adoption.has_run()).then_some(Write {
                    uid,
                    node: unassigned.node,
                    assignment,
                    version,
                    status: None,
                });
            }
            Action::Resize(ResizeWrite {
                pod: PodRef { uid, .. },
                version,
                assignment,
                status,
            }) => {
                let pod = cluster.pods.get(&uid)?;
                let (node, assignment) =
                    (pod.node.clone()?, assignment.or(pod.assignment.clone())?);
                let (version, status) = (version.try_into().ok(), Some(status));
                return Some(Write { uid, node, assignment, version, status });
            }
            Action::EvictBorrower(_) => unreachable!("no pod borrows memory"),
            Action::ReadGangs(query) => self.scheduler.observe_gangs(&query, &GangFacts::default()),
            Action::Move { record, pods } => {
                for entry in record.moves.iter().filter(|it| pods.contains(&it.pod)) {
                    let moved = std::slice::from_ref(&entry.pod);
                    entry
                        .beneficiary
                        .iter()
                        .for_each(|it| cluster.audit_evictions(moved, it, None));
                }
                cluster.record_moves(record);
                for pod in pods {
                    let replacement = cluster.evict(&pod.uid);
                    cluster.audit.iter_mut().for_each(|it| it.homeless.extend(replacement.clone()));
                }
            }
            Action::Preempt { pod, node, victims, breaks_budgets, reclaims } => {
                let PodState::Unbound(own) = self.read_back(&pod.uid, cluster, now) else {
                    return None;
                };
                let mut may_go = |victim, cluster: &Cluster| match breaks_budgets {
                    true => Some(()),
                    false => self.may_evict(victim, cluster, now),
                };
                victims.iter().try_for_each(|victim| may_go(victim, cluster))?;
                cluster.edit(&pod.uid, |pod| pod.pending.nomination = Nomination::of(&node));
                let name = own.meta.gang.as_ref().map_or(&pod.name, |it| &it.name);
                cluster
                    .audit
                    .iter_mut()
                    .for_each(|it| _ = it.nominated.insert((name.clone(), node.clone())));
                cluster.audit_evictions(&victims, &pod.uid, Some(&pod.namespace));
                for victim in &victims {
                    may_go(victim, cluster)?;
                    let meta = cluster.pods.get(&victim.uid).map(|it| &it.pending.meta);
                    let is_borrower = |namespace: &str| {
                        namespace != pod.namespace && GUARANTEES.iter().any(|it| it.0 == namespace)
                    };
                    let is_fair = |it: &PodMeta| {
                        it.is_leaving
                            || it.priority < own.meta.priority
                            || reclaims && is_borrower(&it.pod.namespace)
                    };
                    assert!(own.may_preempt && meta.is_none_or(is_fair), "{pod:?} evicts {meta:?}");
                    cluster.evict(&victim.uid);
                }
            }
            Action::ClearNomination(pod) => {
                cluster.edit(&pod.uid, |pod| pod.pending.nomination = Nomination::default())
            }
            Action::Deallocate { .. } => unreachable!("no pod has a claim"),
            Action::UndoOverQuota { pod, .. } => drop(cluster.evict(&pod.uid)),
            Action::EvictOverbooked(pod) | Action::EvictFromHalfGang(pod) => {
                self.may_evict(&pod, cluster, now)?;
                cluster.evict(&pod.uid);
            }
        }
        None
    }

    fn may_evict(&mut self, pod: &PodRef, cluster: &Cluster, now: Instant) -> Option<()> {
        if !cluster.may_evict(&pod.uid) {
            self.scheduler.eviction_refused(&pod.uid, now);
            return None;
        }
        Some(())
    }

    pub fn offer_room(&mut self, cluster: &Cluster, now: Instant) {
        for uid in woken(&mut self.scheduler, now).iter().map(|it| uid(it)) {
            if self.read_back(&uid, cluster, now) != PodState::Absent {
                self.active.insert(uid);
            }
        }
    }
}
