//! The truth: an API server, and the nodes' kubelets and agents.

use std::collections::BTreeMap;

use super::super::*;
use crate::fixtures::quota;
use crate::inventory::{DeviceId, Inventory};
use crate::load::Footprint;
use crate::quota::Dimension;
use crate::request::Role;
use crate::requirement::Requirement;

pub const NODES: [(&str, &[u64]); 3] =
    [("ash", &[10, 10, 12]), ("birch", &[16, 8]), ("cedar", &[24])];

/// Of the namespace `capped`, and less than the cards have.
pub const QUOTA: u64 = 30;

pub struct Pod {
    pub applicant: Applicant,
    pub node: Option<String>,
    pub assignment: Option<Assignment>,
    /// Whether another plugin gave it the cards of `assignment`, so that the API server shows none.
    pub is_inherited: bool,
    pub has_started: bool,
    pub version: usize,
}

impl Pod {
    pub fn new(applicant: Applicant, node: Option<String>) -> Self {
        let (assignment, is_inherited, has_started, version) = Default::default();
        Self { applicant, node, assignment, is_inherited, has_started, version }
    }

    fn footprint(&self) -> Option<Footprint> {
        Some(Footprint::new(self.assignment.as_ref()?, self.applicant.request.containers()))
    }

    /// Those of its app containers, which all run at once.
    fn grants(&self) -> impl Iterator<Item = &Grant> {
        let apps = self.applicant.request.containers().filter(|(_, role)| *role == Role::App);
        apps.filter_map(|(name, _)| self.assignment.as_ref()?.containers.get(name)).flatten()
    }
}

pub struct Node {
    pub inventory: Inventory,
    pub report: Report,
    pub has_agent: bool,
}

/// Each kind has a watch of its own, so no order holds between them.
#[derive(Clone, Debug)]
pub enum Event {
    Pod(PodUid, PodState),
    Node(&'static str, Inventory, Report),
    Budget(Budget),
}

pub struct Cluster {
    pub pods: BTreeMap<PodUid, Pod>,
    pub nodes: BTreeMap<&'static str, Node>,
    /// It covers the pods labelled `guarded`.
    budget: Budget,
    /// The events of pods, of nodes and of the budget.
    pub logs: [Vec<Event>; 3],
}

fn agent(node: &str) -> PodUid {
    uid(&format!("agent-{node}"))
}

impl Cluster {
    pub fn new() -> Self {
        let node = |(name, sizes)| {
            let report = Report { pod: Some(agent(name)), ..Report::default() };
            (name, Node { inventory: cards(sizes), report, has_agent: true })
        };
        let budget =
            Budget { selector: vec![Requirement::new("guarded", "Exists", None)], allowed: 1 };
        let (pods, logs) = Default::default();
        let mut cluster = Self { pods, nodes: NODES.map(node).into(), budget, logs };

        // A predecessor has left a pod that is still pulling its image.
        let (old, ash) = (ranked("old", 5, whole(1)), cluster.nodes.get_mut("ash").unwrap());
        let device = &ash.inventory.devices[1];
        let grants = vec![Grant { id: device.id.clone(), share: Share::whole(device) }];
        ash.report.inherited.insert(uid("old"), [("c0".into(), vec![device.id.clone()])].into());
        let assignment = Some(Assignment { containers: [("c0".into(), grants)].into() });
        cluster.create(Pod { assignment, is_inherited: true, ..Pod::new(old, Some("ash".into())) });
        cluster
    }

    pub fn state(&self, uid: &PodUid) -> PodState {
        let Some(pod) = self.pods.get(uid) else { return PodState::Absent };
        match (&pod.node, pod.assignment.clone().filter(|_| !pod.is_inherited)) {
            (None, _) => PodState::Unbound(pod.applicant.clone()),
            (Some(node), None) => stray(pod.applicant.clone(), node, pod.has_started),
            (Some(node), Some(assignment)) => assigned(&pod.applicant, node, assignment),
        }
    }

    /// A full list of one kind.
    pub fn list(&self, kind: usize, ledger: &mut Ledger, now: Instant) {
        match kind {
            0 => {
                let agents = self.nodes.iter().filter(|(_, node)| node.has_agent);
                let agents =
                    agents.map(|(it, _)| (agent(it), PodState::Agent { node: (*it).into() }));
                let pods = self.pods.keys().map(|uid| (uid.clone(), self.state(uid))).chain(agents);
                let observe = |(uid, state)| {
                    ledger.observe_pod(&uid, state, now);
                    uid
                };
                let listed = pods.map(observe).collect();
                ledger.retain_pods(&listed, now);
            }
            1 => self.nodes.iter().for_each(|(name, node)| {
                ledger.observe_node(name, Ok(node.inventory.clone()), node.report.clone(), now);
            }),
            _ => ledger.observe_budget("free", "guard", Some(self.budget.clone())),
        }
    }

    pub fn rebuilt(&self, now: Instant) -> Ledger {
        let mut ledger = Ledger::default();
        ledger.observe_quota("capped", "cap", quota(Dimension::Memory, QUOTA.into()));
        (0..self.logs.len()).for_each(|kind| self.list(kind, &mut ledger, now));
        ledger
    }

    pub fn create(&mut self, pod: Pod) {
        let uid = pod.applicant.standing.pod.uid.clone();
        self.pods.insert(uid.clone(), pod);
        self.edit(&uid, |_| {});
    }

    pub fn edit(&mut self, uid: &PodUid, change: impl FnOnce(&mut Pod)) {
        if let Some(pod) = self.pods.get_mut(uid) {
            change(pod);
            pod.version += 1;
            let event = Event::Pod(uid.clone(), self.state(uid));
            self.logs[0].push(event);
        }
    }

    pub fn remove(&mut self, uid: &PodUid) {
        if self.pods.remove(uid).is_some() {
            self.logs[0].push(Event::Pod(uid.clone(), PodState::Absent));
        }
    }

    /// One that has started keeps its cards until its kubelet has stopped it.
    pub fn delete(&mut self, uid: &PodUid) {
        match self.pods.get(uid) {
            Some(pod) if pod.has_started => {
                self.edit(uid, |it| it.applicant.standing.is_leaving = true)
            }
            _ => self.remove(uid),
        }
    }

    fn is_guarded(&self, uid: &PodUid) -> bool {
        self.pods.get(uid).is_some_and(
            |Pod { applicant: Applicant { standing, .. }, has_started, .. }| {
                *has_started && !standing.is_leaving && standing.labels.get("guarded").is_some()
            },
        )
    }

    pub fn may_evict(&self, uid: &PodUid) -> bool {
        !self.is_guarded(uid) || self.budget.allowed > 0
    }

    pub fn evict(&mut self, uid: &PodUid) {
        if self.is_guarded(uid) {
            self.set_budget(self.budget.allowed.saturating_sub(1));
        }
        self.delete(uid);
    }

    pub fn set_budget(&mut self, allowed: usize) {
        self.budget.allowed = allowed;
        self.logs[2].push(Event::Budget(self.budget.clone()));
    }

    pub fn edit_node(&mut self, name: &'static str, change: impl FnOnce(&mut Node)) {
        let node = self.nodes.get_mut(name).unwrap();
        let before = (node.inventory.clone(), node.report.clone(), node.has_agent);
        change(node);
        if (&before.0, &before.1) != (&node.inventory, &node.report) {
            self.logs[1].push(Event::Node(name, node.inventory.clone(), node.report.clone()));
        }
        if before.2 != node.has_agent {
            let up = node.has_agent.then(|| PodState::Agent { node: name.into() });
            self.logs[0].push(Event::Pod(agent(name), up.unwrap_or(PodState::Absent)));
        }
    }

    /// Stops the pods that are leaving, and starts those that the agent admits.
    pub fn sync(&mut self, name: &'static str, checks_room: bool) {
        let on_node = self.pods.iter().filter(|(_, pod)| pod.node.as_deref() == Some(name));
        let on_node: Vec<_> = on_node.map(|(uid, _)| uid.clone()).collect();
        let mut overbooked = BTreeSet::new();
        for uid in &on_node {
            let (pod, node) = (&self.pods[uid], &self.nodes[name]);
            if pod.applicant.standing.is_leaving {
                self.remove(uid);
            } else if let Some(own) = pod.footprint().filter(|_| !pod.has_started && node.has_agent)
            {
                let others =
                    on_node.iter().filter(|it| *it != uid).filter_map(|it| self.pods.get(it));
                let others = others.filter(|other| other.has_started || other.is_inherited);
                let others: Vec<_> = others.filter_map(Pod::footprint).collect();
                let is_over = own.overbooks(others.iter(), node.inventory.devices.iter()).is_some();
                if is_over && checks_room {
                    overbooked.insert(uid.clone());
                } else {
                    self.edit(uid, |pod| pod.has_started = true);
                }
            }
        }
        self.edit_node(name, |node| node.report.overbooked = overbooked);
    }

    /// A card that the pods of `counts` overbook, added up with none of the product's code.
    pub fn overbooked(&self, counts: impl Fn(&Pod) -> bool) -> Option<(&str, &DeviceId)> {
        let mut sums = BTreeMap::<_, (u64, u32)>::new();
        for pod in self.pods.values().filter(|pod| counts(pod)) {
            for Grant { id, share } in pod.grants() {
                let sum = sums.entry((pod.node.as_deref()?, id)).or_default();
                *sum = (sum.0 + share.memory.0, sum.1 + share.compute.0);
            }
        }
        let size = |node, id| self.nodes[node].inventory.device(id).unwrap().memory.0;
        let mut over =
            sums.into_iter().filter(|((node, id), it)| it.0 > size(*node, id) || it.1 > 1000);
        over.next().map(|(card, _)| card)
    }

    pub fn spent_of_quota(&self) -> u64 {
        let capped =
            self.pods.values().filter(|it| it.applicant.request.tenant.namespace == "capped");
        capped.flat_map(Pod::grants).map(|grant| grant.share.memory.0).sum()
    }
}
