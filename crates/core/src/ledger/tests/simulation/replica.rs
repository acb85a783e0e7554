//! One term of one leader: the real ledger, its watches, and the kube-scheduler beside it.

use super::super::*;
use super::cluster::{Cluster, Event, NODES};

/// A Binding, or a late assignment with the version of the pod that it may replace.
pub struct Write {
    uid: PodUid,
    node: String,
    assignment: Assignment,
    version: Option<usize>,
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
            });
        }
        lands
    }
}

pub struct Replica {
    pub ledger: Ledger,
    /// How far each watch has come.
    pub cursors: [usize; 3],
    /// kube-scheduler tries these. Any other waits until it is woken, which a real one also does by itself.
    pub active: BTreeSet<PodUid>,
    /// Between filter and bind.
    pub chosen: BTreeMap<PodUid, String>,
}

impl Replica {
    pub fn take_over(cluster: &Cluster, now: Instant) -> Self {
        let (ledger, cursors) = (cluster.rebuilt(now), cluster.logs.each_ref().map(Vec::len));
        let unbound = cluster.pods.iter().filter(|(_, pod)| pod.node.is_none());
        let active = unbound.map(|(uid, _)| uid.clone()).collect();
        Self { ledger, cursors, active, chosen: BTreeMap::new() }
    }

    pub fn deliver(&mut self, kind: usize, cluster: &Cluster, now: Instant) -> bool {
        let Some(event) = cluster.logs[kind].get(self.cursors[kind]).cloned() else { return false };
        self.cursors[kind] += 1;
        match event {
            Event::Pod(uid, state) => self.ledger.observe_pod(&uid, state, now),
            Event::Node(name, cards, report) => {
                self.ledger.observe_node(name, Ok(cards), report, now)
            }
            Event::Budget(budget) => self.ledger.observe_budget("free", "guard", Some(budget)),
        }
        true
    }

    pub fn filter(&mut self, uid: &PodUid, cluster: &mut Cluster, now: Instant) {
        self.active.remove(uid);
        let Some(pod) = cluster.pods.get(uid).filter(|pod| pod.node.is_none()) else { return };
        let applicant = pod.applicant.clone();
        let mut ask = |nodes: &[&str]| self.ledger.filter(applicant.clone(), nodes, now);
        let on_nominated = applicant.nominated.clone().and_then(|node| ask(&[&node]).ok());
        match on_nominated.map_or_else(|| ask(&NODES.map(|(name, _)| name)), Ok) {
            Ok(mut nodes) => drop(self.chosen.insert(uid.clone(), nodes.pop().unwrap())),
            Err(refusals) => cluster.edit(uid, |pod| {
                pod.applicant.parked = true;
                pod.applicant.nominated.take_if(|_| !refusals.contains(&Rejection::Nominated));
            }),
        }
    }

    /// The pod is tried again, unless it is bound by then.
    pub fn bind(&mut self, uid: &PodUid, now: Instant) -> Option<Write> {
        let node = self.chosen.remove(uid)?;
        self.active.insert(uid.clone());
        let assignment = self.ledger.bind(uid, &node, now).ok()?;
        Some(Write { uid: uid.clone(), node, assignment, version: None })
    }

    pub fn read_back(&mut self, uid: &PodUid, cluster: &Cluster, now: Instant) -> PodState {
        let state = cluster.state(uid);
        self.ledger.settle(uid, &state, now);
        state
    }

    pub fn perform(&mut self, chore: Chore, cluster: &mut Cluster, now: Instant) -> Option<Write> {
        match chore {
            Chore::Explain { .. } => {}
            Chore::ReadBack(pod) => drop(self.read_back(&pod.uid, cluster, now)),
            Chore::Assign { pod: PodRef { uid, .. }, assignment } => {
                let PodState::Unassigned(stray) = self.read_back(&uid, cluster, now) else {
                    return None;
                };
                let version = Some(cluster.pods[&uid].version);
                return (!stray.legacy.has_run()).then_some(Write {
                    uid,
                    node: stray.node,
                    assignment,
                    version,
                });
            }
            Chore::Preempt { pod, node, victims, breaks_budgets } => {
                let PodState::Unbound(own) = self.read_back(&pod.uid, cluster, now) else {
                    return None;
                };
                let mut may_go = |victim, cluster: &Cluster| match breaks_budgets {
                    true => Some(()),
                    false => self.may_evict(victim, cluster, now),
                };
                victims.iter().try_for_each(|victim| may_go(victim, cluster))?;
                cluster.edit(&pod.uid, |pod| pod.applicant.nominated = Some(node));
                for victim in &victims {
                    may_go(victim, cluster)?;
                    let standing = cluster.pods.get(&victim.uid).map(|it| &it.applicant.standing);
                    let is_fair =
                        |it: &Standing| it.is_leaving || it.priority < own.standing.priority;
                    assert!(
                        own.may_preempt && standing.is_none_or(is_fair),
                        "{pod:?} evicts {standing:?}"
                    );
                    cluster.evict(&victim.uid);
                }
            }
            Chore::UndoOverQuota { pod, .. } => cluster.evict(&pod.uid),
            Chore::EvictOverbooked(pod) => {
                self.may_evict(&pod, cluster, now)?;
                cluster.evict(&pod.uid);
            }
        }
        None
    }

    fn may_evict(&mut self, pod: &PodRef, cluster: &Cluster, now: Instant) -> Option<()> {
        if !cluster.may_evict(&pod.uid) {
            self.ledger.eviction_refused(&pod.uid, now);
            return None;
        }
        Some(())
    }

    pub fn offer_room(&mut self, cluster: &Cluster, now: Instant) {
        let RetryRound { room, pods } = self.ledger.retry_round();
        for PodRef { uid, .. } in pods {
            if self.ledger.would_fit(&uid, &room)
                && self.read_back(&uid, cluster, now) != PodState::Absent
            {
                self.active.insert(uid);
            }
        }
    }
}
