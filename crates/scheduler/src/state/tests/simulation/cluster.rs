//! The truth: an API server, and the nodes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use aliquot_cluster::defrag::Moves;
use aliquot_cluster::elastic::{RESIZE, Resize, ResizeStatus};
use aliquot_cluster::pod_state::{PendingPod, PodState};
use aliquot_model::Config;
use aliquot_model::fixtures::{guarantee, quota};
use aliquot_model::{ContainerAsk, DeviceId, Dimension, Inventory, NodeReport, Record, Role, Uid};
use aliquot_placement::room::Budget;
use kube::core::Selector;
use serde_json::json;

use super::super::*;
use super::node::{Faults, Node};
use super::teams::{Audit, GUARANTEES};
use crate::state::queue::Lookahead;
use crate::state::store::SchedulerState;

pub const NODES: [(&str, &[u64]); 3] =
    [("ash", &[10, 10, 12]), ("birch", &[16, 8]), ("cedar", &[24])];

/// Of the namespace `capped`, and less than the cards have.
pub const QUOTA: u64 = 30;

pub struct Pod {
    pub pending: PendingPod,
    pub node: Option<String>,
    pub assignment: Option<Assignment>,
    /// Whether another plugin gave it the cards of `assignment`, so that the API server shows none.
    pub is_inherited: bool,
    pub has_started: bool,
    pub wish: Option<String>,
    pub status: Option<ResizeStatus>,
    pub version: usize,
    /// As the agent's watch gives it, once it has been asked for.
    object: Option<Arc<k8s_openapi::api::core::v1::Pod>>,
}

impl Pod {
    pub fn new(pending: PendingPod, node: Option<String>) -> Self {
        let (assignment, is_inherited, has_started, wish, status, version, object) =
            Default::default();
        Self { pending, node, assignment, is_inherited, has_started, wish, status, version, object }
    }

    fn object(&mut self) -> Arc<k8s_openapi::api::core::v1::Pod> {
        let containers = |role| {
            let asks = self.pending.request.asks.iter().filter(|it| it.role == role);
            let container = |it: &ContainerAsk| json!({"name": it.container, "resources": {"limits": {"nvidia.com/gpu": it.ask.count}}});
            asks.map(container).collect::<Vec<_>>()
        };
        let make = || {
            let record = self
                .assignment
                .as_ref()
                .filter(|_| !self.is_inherited)
                .map(|it| json!({Assignment::NAME: it.encode(), RESIZE: self.wish.as_deref().unwrap_or("")}));
            let statuses = self
                .pending
                .request
                .containers()
                .map(|(name, _)| json!({"name": name, "state": {"running": {}}}));
            let pod = json!({"metadata": {"uid": self.pending.meta.pod.uid, "annotations": record},
                "spec": {"nodeName": self.node, "initContainers": containers(Role::Init), "containers": containers(Role::App)},
                "status": {"containerStatuses": Vec::from_iter(statuses.filter(|_| self.has_started))}});
            Arc::new(serde_json::from_value(pod).unwrap())
        };
        let object = self.object.clone().unwrap_or_else(make);
        self.object.insert(object).clone()
    }

    fn resize(&self) -> Option<Resize> {
        let (assignment, request) = (self.assignment.clone()?, self.pending.request.clone());
        Some(Resize {
            asked: self.wish.clone().or((assignment.revision() > 0).then(String::new))?,
            status: self.status.clone(),
            containers: request.containers().map(|(name, role)| (name.into(), role)).collect(),
            version: self.version as u64,
            assignment,
            request,
        })
    }

    /// Those of its app containers, which all run at once.
    pub fn grants(&self) -> impl Iterator<Item = &Grant> {
        let apps = self.pending.request.containers().filter(|(_, role)| *role == Role::App);
        apps.filter_map(|(name, _)| self.assignment.as_ref()?.containers.get(name)).flatten()
    }
}

pub fn guarded() -> Selector {
    Selector::from_iter([("guarded", "")])
}

/// Each kind has a watch of its own, so no order holds between them.
#[derive(Clone, Debug)]
pub enum Event {
    Pod(Uid, Box<PodState>),
    Node(&'static str, Inventory, NodeReport),
    Budget(Budget),
    Moves(Moves),
}

pub struct Cluster {
    pub pods: BTreeMap<Uid, Pod>,
    pub nodes: BTreeMap<&'static str, Node>,
    /// It covers the pods labelled `guarded`.
    budget: Budget,
    moves: Moves,
    /// The events of pods, of nodes, and of the budget and the moves.
    pub logs: [Vec<Event>; 3],
    pub has_teams: bool,
    pub has_resizes: bool,
    /// The pods that controllers have made, and that kube-scheduler is yet to be told of.
    pub remade: Vec<Uid>,
    pub audit: Option<Audit>,
}

fn agent(node: &str) -> Uid {
    uid(&format!("agent-{node}"))
}

impl Cluster {
    pub fn new(has_teams: bool) -> Self {
        let node = |(name, sizes)| (name, Node::new(cards(sizes), agent(name)));
        let budget = Budget { allowed: 1 };
        let (pods, logs, moves, remade, audit) = Default::default();
        let mut cluster = Self {
            pods,
            nodes: NODES.map(node).into(),
            budget,
            moves,
            logs,
            has_teams,
            has_resizes: false,
            remade,
            audit,
        };

        // A predecessor has left a pod that is still pulling its image.
        let (old, ash) = (ranked("old", 5, whole(1)), cluster.nodes.get_mut("ash").unwrap());
        let device = &ash.inventory.devices[1];
        let grants = vec![Grant { id: device.id.clone(), share: Share::whole(device) }];
        ash.inherit(uid("old"), 1);
        let assignment = Some(Assignment { containers: [("c0".into(), grants)].into() });
        cluster.create(Pod { assignment, is_inherited: true, ..Pod::new(old, Some("ash".into())) });
        cluster
    }

    pub fn state(&self, uid: &Uid) -> PodState {
        let Some(pod) = self.pods.get(uid) else { return PodState::Absent };
        match (&pod.node, pod.assignment.clone().filter(|_| !pod.is_inherited)) {
            (None, _) => PodState::Unbound(pod.pending.clone()),
            (Some(node), None) => unassigned(pod.pending.clone(), node, pod.has_started),
            (Some(node), Some(assignment)) => {
                let mut state = assigned(&pod.pending, node, assignment);
                if let PodState::Assigned { meta, .. } = &mut state {
                    meta.resize = pod.resize().map(Box::new);
                }
                state
            }
        }
    }

    /// A full list of one kind.
    pub fn list(&self, kind: usize, scheduler: &mut SchedulerState, now: Instant) {
        match kind {
            0 => {
                let agents = self.nodes.iter().filter(|(_, node)| node.has_agent());
                let agents =
                    agents.map(|(it, _)| (agent(it), PodState::Agent { node: (*it).into() }));
                let pods = self.pods.keys().map(|uid| (uid.clone(), self.state(uid))).chain(agents);
                let observe = |(uid, state)| {
                    scheduler.observe_pod(&uid, state, now);
                    uid
                };
                let listed = pods.map(observe).collect();
                scheduler.retain_pods(&listed, now);
            }
            1 => self.nodes.iter().for_each(|(name, node)| {
                scheduler.observe_node(name, Ok(node.inventory.clone()), node.report.clone(), now);
            }),
            _ => {
                scheduler.observe_budget("free", "guard", Some((guarded(), self.budget.clone())));
                scheduler.observe_moves(self.moves.clone(), now);
            }
        }
    }

    pub fn rebuilt(&self, now: Instant) -> SchedulerState {
        let mut config = Config::default();
        (config.teams.keep_room_after_seconds, config.teams.moves_per_hour) =
            if self.has_teams { (20, 1000) } else { (0, 0) };
        let mut scheduler = SchedulerState::new(&config);
        scheduler.queue.lookahead = Lookahead { fewest_nodes: 0, lead: 1, reach: 4 };
        for (namespace, amount) in GUARANTEES.iter().filter(|_| self.has_teams) {
            scheduler.observe_quota(
                namespace,
                "owed",
                guarantee(Dimension::Memory, (*amount).into()),
            );
        }
        scheduler.observe_quota("capped", "cap", quota(Dimension::Memory, QUOTA.into()));
        (0..self.logs.len()).for_each(|kind| self.list(kind, &mut scheduler, now));
        scheduler
    }

    pub fn create(&mut self, pod: Pod) {
        let uid = pod.pending.meta.pod.uid.clone();
        self.pods.insert(uid.clone(), pod);
        self.edit(&uid, |_| {});
    }

    pub fn edit(&mut self, uid: &Uid, change: impl FnOnce(&mut Pod)) {
        if let Some(pod) = self.pods.get_mut(uid) {
            change(pod);
            (pod.version, pod.object) = (pod.version + 1, None);
            pod.pending.version = pod.version.to_string();
            let event = Event::Pod(uid.clone(), self.state(uid).into());
            self.logs[0].push(event);
        }
    }

    pub fn remove(&mut self, uid: &Uid) {
        if self.pods.remove(uid).is_some() {
            self.logs[0].push(Event::Pod(uid.clone(), PodState::Absent.into()));
        }
    }

    /// One that has started keeps its cards until its kubelet has stopped it.
    pub fn delete(&mut self, uid: &Uid) {
        match self.pods.get(uid) {
            Some(pod) if pod.has_started => self.edit(uid, |it| it.pending.meta.is_leaving = true),
            _ => self.remove(uid),
        }
    }

    /// The API server forgets it at once, and its containers run on for a while.
    pub fn delete_by_force(&mut self, uid: &Uid) {
        let Some(pod) = self.pods.get(uid).filter(|it| it.has_started && !it.is_inherited) else {
            return;
        };
        let node = self.nodes.get_mut(pod.node.as_deref().unwrap()).unwrap();
        for (name, _) in pod.pending.request.containers().filter(|it| it.1 == Role::App) {
            let grants = pod.assignment.as_ref().unwrap().containers[name].clone();
            node.terminating.push((node.token(uid, name).unwrap().clone(), grants));
        }
        self.remove(uid);
    }

    fn is_guarded(&self, uid: &Uid) -> bool {
        self.pods.get(uid).is_some_and(
            |Pod { pending: PendingPod { meta, .. }, has_started, .. }| {
                *has_started && !meta.is_leaving && meta.labels.meet(&guarded())
            },
        )
    }

    pub fn may_evict(&self, uid: &Uid) -> bool {
        !self.is_guarded(uid) || self.budget.allowed > 0
    }

    pub fn record_moves(&mut self, moves: Moves) {
        self.moves = moves.clone();
        self.logs[2].push(Event::Moves(moves));
    }

    /// Returns its replacement.
    pub fn evict(&mut self, uid: &Uid) -> Option<Uid> {
        let replacement = self.remake(uid);
        if self.is_guarded(uid) {
            self.set_budget(self.budget.allowed.saturating_sub(1));
        }
        self.delete(uid);
        replacement
    }

    pub fn set_budget(&mut self, allowed: usize) {
        self.budget.allowed = allowed;
        self.logs[2].push(Event::Budget(self.budget.clone()));
    }

    pub fn edit_node(&mut self, name: &'static str, change: impl FnOnce(&mut Node)) {
        let node = self.nodes.get_mut(name).unwrap();
        let before = (node.inventory.clone(), node.report.clone(), node.has_agent());
        change(node);
        if (&before.0, &before.1) != (&node.inventory, &node.report) {
            self.logs[1].push(Event::Node(name, node.inventory.clone(), node.report.clone()));
        }
        if before.2 != node.has_agent() {
            let up = node.has_agent().then(|| PodState::Agent { node: name.into() });
            self.logs[0].push(Event::Pod(agent(name), up.unwrap_or(PodState::Absent).into()));
        }
    }

    /// Stops the pods that are leaving, runs the agent, and starts the pods that it admits. Returns how many.
    pub fn sync(
        &mut self,
        name: &'static str,
        obeys_agent: bool,
        now: Instant,
        mut faults: Faults,
    ) -> usize {
        let is_on_node = |pod: &Pod| pod.node.as_deref() == Some(name);
        let leaving =
            self.pods.iter().filter(|(_, it)| is_on_node(it) && it.pending.meta.is_leaving);
        Vec::from_iter(leaving.map(|it| it.0.clone())).iter().for_each(|uid| self.remove(uid));
        let node = self.nodes.get_mut(name).unwrap();
        node.forget_ended(|uid| self.pods.contains_key(uid));
        node.terminating.retain(|_| faults.one_in(2));
        if self.has_resizes {
            node.use_memory(&mut faults);
        }
        // Its watch lags, but it does nothing before its first list.
        if !faults.one_in(4) || !node.has_listed {
            node.has_listed = true;
            node.watched = self
                .pods
                .iter_mut()
                .filter(|it| is_on_node(it.1))
                .map(|(uid, it)| (uid.clone(), it.object()))
                .collect();
        }
        let waiting = self.pods.iter().filter(|(_, it)| is_on_node(it) && !it.has_started);
        let waiting: Vec<_> = waiting.map(|it| it.0.clone()).collect();
        for (uid, pod) in
            waiting.iter().map(|uid| (uid, &self.pods[uid])).filter(|it| !it.1.is_inherited)
        {
            node.admit(uid, pod.pending.request.containers().map(|it| it.0));
            node.ask_to_start(uid, now);
        }
        self.edit_node(name, |node| node.run_agent(now, &mut faults));

        let node = &self.nodes[name];
        let starts = |uid: &&Uid| {
            self.pods[*uid].assignment.is_some() && (node.may_start(uid) || !obeys_agent)
        };
        let starting: Vec<_> = waiting.iter().filter(starts).collect();
        starting.iter().for_each(|uid| self.edit(uid, |pod| pod.has_started = true));
        starting.len()
    }

    /// A running container whose limits file is not that of its assignment.
    pub fn uncapped(&self, name: &str) -> Option<&Uid> {
        let node = &self.nodes[name];
        let is_capped = |uid, (container, grants): (&String, &Vec<Grant>)| {
            let limits = node.token(uid, container).and_then(|token| node.files.get(token));
            let given = limits.iter().flat_map(|it| &it.cards).map(|it| (&it.id, it.memory_mib));
            given.eq(grants.iter().map(|it| (&it.id.0, it.share.memory.0)))
        };
        let mut running = self.pods.iter().filter(|(_, it)| {
            it.has_started && !it.is_inherited && it.node.as_deref() == Some(name)
        });
        running
            .find(|(uid, it)| {
                !it.assignment.iter().flat_map(|it| &it.containers).all(|each| is_capped(uid, each))
            })
            .map(|it| it.0)
    }

    /// A card that the pods of `counts` overbook, added up with none of the product's code.
    pub fn overbooked(
        &self,
        counts: impl Fn(&Pod) -> bool,
        with_terminating: bool,
    ) -> Option<(&str, &DeviceId)> {
        let of_pods = self
            .pods
            .values()
            .filter(|pod| counts(pod))
            .flat_map(|pod| pod.grants().map(|it| (pod.node.as_deref().unwrap(), it)));
        let terminating = self.nodes.iter().flat_map(|(name, node)| {
            node.terminating.iter().flat_map(|it| &it.1).map(|it| (*name, it))
        });
        let mut sums = BTreeMap::<_, (u64, u32)>::new();
        for (node, Grant { id, share }) in of_pods.chain(terminating.filter(|_| with_terminating)) {
            let sum = sums.entry((node, id)).or_default();
            *sum = (sum.0 + share.memory.0, sum.1 + share.compute.0);
        }
        let size = |node, id| self.nodes[node].inventory.device(id).unwrap().memory.0;
        let mut over =
            sums.into_iter().filter(|((node, id), it)| it.0 > size(*node, id) || it.1 > 1000);
        over.next().map(|(card, _)| card)
    }

    pub fn spent_of_quota(&self) -> u64 {
        let capped = self.pods.values().filter(|it| it.pending.request.scope.namespace == "capped");
        capped.flat_map(Pod::grants).map(|grant| grant.share.memory.0).sum()
    }
}
