//! One node: the real agent's decisions, between a model of the kubelet and a model of the disk.

use std::collections::BTreeMap;
use std::sync::Arc;

use aliquot_agent::container::Token;
use aliquot_agent::container::running::Cgroups;
use aliquot_agent::container::usage::Held;
use aliquot_agent::discovery::hardware::Hardware;
use aliquot_agent::discovery::runtime::Runtime;
use aliquot_agent::kubelet::checkpoint::{Checkpoint, Entry, Foreign};
use aliquot_agent::node_pods::{NodePods, Pods};
use aliquot_agent::reconcile::action::{Action, FileAction, Job};
use aliquot_agent::reconcile::call::{Call, OpenCall, Verdict};
use aliquot_agent::reconcile::reconcile;
use aliquot_agent::reconcile::state::{Inspection, Observed, State};
use aliquot_devices::scan::Gpu;
use aliquot_model::{Grant, Inventory, LiveUsage, Mib, NodeReport, Record, Uid};
use aliquot_usage::Limits;
use fastrand::Rng;
use serde_json::json;
use std::time::Instant;
use tokio::sync::oneshot;

const RESOURCE: &str = "nvidia.com/gpu";

/// `None` while the world is calm.
pub struct Faults<'a>(pub Option<&'a mut Rng>);

impl Faults<'_> {
    pub fn one_in(&mut self, count: u8) -> bool {
        self.0.as_mut().is_some_and(|random| random.u8(..count) == 0)
    }
}

pub struct Node {
    /// As the API server has them.
    pub inventory: Inventory,
    pub report: NodeReport,
    object: Arc<k8s_openapi::api::core::v1::Node>,
    pub hardware: Hardware,
    /// `None` while it is down.
    agent: Option<State>,
    /// What the agent's watch shows.
    pub watched: Pods,
    pub has_listed: bool,
    entries: Vec<Entry>,
    foreign: Vec<Foreign>,
    calls: BTreeMap<Token, oneshot::Receiver<Verdict>>,
    /// The containers that the agent has let start.
    cleared: Vec<Token>,
    is_registered: bool,
    /// Each token's limits file, which stands for its spec too.
    pub files: BTreeMap<Token, Limits>,
    /// What each container has allocated, on each of its cards.
    pub used: BTreeMap<Token, u64>,
    /// The containers of pods that were deleted by force.
    pub terminating: Vec<(Token, Vec<Grant>)>,
    pub failed_writes: usize,
    tokens_made: u128,
}

impl Node {
    pub fn new(inventory: Inventory, agent: Uid) -> Self {
        let gpus = inventory.devices.iter().map(|it| Gpu::new(it.clone(), Vec::new())).collect();
        let runtime = Runtime::from_answers("containerd", "2.0", &json!({})).ok();
        let (
            object,
            watched,
            entries,
            foreign,
            calls,
            cleared,
            files,
            terminating,
            failed_writes,
            tokens_made,
        ) = Default::default();
        let (hardware, report) = (
            Hardware { gpus, runtime, ..Hardware::default() },
            NodeReport { pod: Some(agent), ..NodeReport::default() },
        );
        let mut node = Self {
            inventory,
            report,
            object,
            hardware,
            agent: None,
            watched,
            has_listed: false,
            entries,
            foreign,
            calls,
            cleared,
            is_registered: true,
            used: BTreeMap::new(),
            files,
            terminating,
            failed_writes,
            tokens_made,
        };
        node.store_object();
        node.set_agent(true);
        node
    }

    pub fn has_agent(&self) -> bool {
        self.agent.is_some()
    }

    /// One that comes back knows nothing.
    pub fn set_agent(&mut self, is_up: bool) {
        if !is_up {
            self.agent = None;
        } else if self.agent.is_none() {
            self.agent.insert(State::new(self.report.pod.clone())).hardware = self.hardware.clone();
        }
    }

    /// It forgets its calls, and the device plugin must register again.
    pub fn restart_kubelet(&mut self) {
        (self.calls, self.cleared, self.is_registered) = Default::default();
    }

    /// Another plugin has given the pod this card.
    pub fn inherit(&mut self, pod: Uid, card: usize) {
        let id = self.inventory.devices[card].id.clone();
        self.report.inherited.insert(pod.clone(), [("c0".into(), vec![id.clone()])].into());
        let (ids, (visible, nodes)) = ([id.0].into(), Default::default());
        self.foreign.push(Foreign {
            pod,
            container: "c0".into(),
            resource: RESOURCE.into(),
            ids,
            visible,
            nodes,
        });
        self.store_object();
    }

    /// The kubelet's `Allocate`, once for each container.
    pub fn admit<'a>(&mut self, pod: &Uid, containers: impl Iterator<Item = &'a str>) {
        let is_new = self.entries.iter().all(|it| it.pod != *pod);
        for container in containers.filter(|_| is_new) {
            self.tokens_made += 1;
            let token = Token::parse(&format!("{:032x}", self.tokens_made)).unwrap();
            let (resource, slots) = (RESOURCE.into(), [token.as_str().to_owned()].into());
            self.entries.push(Entry {
                pod: pod.clone(),
                container: container.into(),
                resource,
                slots,
                token,
            });
        }
    }

    pub fn forget_ended(&mut self, is_live: impl Fn(&Uid) -> bool) {
        self.entries.retain(|it| is_live(&it.pod));
        self.calls.retain(|token, _| self.entries.iter().any(|it| it.token == *token));
        self.cleared.retain(|token| self.entries.iter().any(|it| it.token == *token));
    }

    pub fn token(&self, pod: &Uid, container: &str) -> Option<&Token> {
        self.entries
            .iter()
            .find(|it| it.pod == *pod && it.container == container)
            .map(|it| &it.token)
    }

    /// The kubelet's `PreStartContainer`, for each container that has had no leave yet.
    pub fn ask_to_start(&mut self, pod: &Uid, since: Instant) {
        for Entry { token, slots, .. } in self.entries.iter().filter(|it| it.pod == *pod) {
            let is_due = !self.cleared.contains(token) && !self.calls.contains_key(token);
            let Some(agent) = self.agent.as_mut().filter(|_| is_due) else { continue };
            let (call, (caller, answer)) = (
                Call::StartContainer { resource: RESOURCE.into(), slots: slots.clone() },
                oneshot::channel(),
            );
            agent.calls.push(OpenCall { call, since, caller });
            self.calls.insert(token.clone(), answer);
        }
    }

    pub fn may_start(&self, pod: &Uid) -> bool {
        self.entries.iter().filter(|it| it.pod == *pod).all(|it| self.cleared.contains(&it.token))
    }

    /// Now and then a container allocates or frees, within its cap.
    pub fn use_memory(&mut self, faults: &mut Faults) {
        self.used.retain(|token, _| self.files.contains_key(token));
        let Some(random) = faults.0.as_mut() else { return };
        if let Some((token, limits)) = random.choice(&self.files) {
            self.used.insert(token.clone(), random.u64(..=limits.cards[0].memory_mib));
        }
    }

    /// One pass of the agent's loop. Each of its writes may fail, also after it has been made.
    pub fn run_agent(&mut self, now: Instant, faults: &mut Faults) {
        self.is_registered |= !faults.one_in(2);
        let Some(mut agent) = self.agent.take() else { return };
        let checkpoint = Checkpoint {
            exists: true,
            own: self.entries.clone(),
            foreign: self.foreign.clone(),
            ..Checkpoint::default()
        };
        agent.observed = Observed {
            node: self.object.clone(),
            node_pods: NodePods { pods: self.watched.clone(), checkpoint, ..NodePods::default() }
                .into(),
            tokens: self.files.keys().cloned().collect(),
            specs: self.files.keys().cloned().collect(),
            limits: self.files.clone(),
            is_plugin_registered: self.is_registered,
            ..Observed::default()
        };
        for (token, limits) in &self.files {
            let held = Held { used: Mib(*self.used.get(token).unwrap_or(&0)), need: Mib(0) };
            let cards = limits.cards.iter().map(|it| ((token.clone(), it.id.clone()), held));
            agent.observed.held.extend(cards);
        }
        if agent.has_departures() {
            agent.observed.running =
                self.terminating.iter().map(|it| (Some(it.0.clone()), Cgroups::new(""))).collect();
        }
        for action in reconcile(&mut agent, now).0 {
            match action {
                Action::StoreSlots(_) => {
                    agent.slots_error = faults.one_in(40).then(|| "the disk is full".into())
                }
                Action::File(action) => _ = self.write(action, faults),
                Action::Answer { caller, first, verdict } => {
                    _ = caller.send(
                        first.into_iter().try_for_each(|it| self.write(it, faults)).and(verdict),
                    );
                }
                Action::Start(Job::Discover(_)) => {
                    agent.discovered((self.hardware.clone(), LiveUsage::default()), now, now)
                }
                Action::Start(Job::PublishNode(mut update)) => {
                    let has_failed = faults.one_in(5);
                    let mut record = |name| update.annotations.remove(name).flatten();
                    if let Some((inventory, report)) = record(Inventory::NAME)
                        .zip(record(NodeReport::NAME))
                        .filter(|_| !has_failed || faults.one_in(2))
                    {
                        (self.inventory, self.report) =
                            (Record::decode(&inventory).unwrap(), Record::decode(&report).unwrap());
                        self.store_object();
                    }
                    self.failed_writes += usize::from(has_failed);
                    agent.publication.end(!has_failed, now);
                }
                Action::Start(Job::Inspect(_)) => {
                    let has_live_limiter = self.files.keys().map(|it| (it.clone(), true)).collect();
                    agent.inspected(Inspection { has_live_limiter, ..Inspection::default() }, now);
                }
                Action::Start(_) => {}
                Action::Kill(_) => unreachable!("no pod borrows memory"),
            }
        }
        self.agent = Some(agent);
        self.calls.retain(|token, answer| match answer.try_recv() {
            Err(oneshot::error::TryRecvError::Empty) => true,
            outcome => {
                self.cleared.extend(matches!(outcome, Ok(Ok(_))).then(|| token.clone()));
                false
            }
        });
    }

    fn write(&mut self, action: FileAction, faults: &mut Faults) -> anyhow::Result<()> {
        let has_failed = faults.one_in(8);
        self.failed_writes += usize::from(has_failed);
        match action {
            _ if has_failed => anyhow::bail!("the disk is full"),
            FileAction::WriteSpec(token, spec) => _ = self.files.insert(token, spec.limits),
            FileAction::RemoveFiles(token) => _ = self.files.remove(&token),
            FileAction::RecordClaim(..) | FileAction::ForgetClaim(_) => {
                unreachable!("no pod has a claim")
            }
        }
        Ok(())
    }

    fn store_object(&mut self) {
        let metadata = &mut Arc::make_mut(&mut self.object).metadata;
        let version =
            metadata.resource_version.as_ref().map_or(0, |it| it.parse::<u64>().unwrap() + 1);
        let records = [
            (Inventory::NAME.into(), self.inventory.encode()),
            (NodeReport::NAME.into(), self.report.encode()),
        ];
        (metadata.name, metadata.resource_version, metadata.annotations) =
            (Some("own".into()), Some(version.to_string()), Some(records.into()));
    }
}
