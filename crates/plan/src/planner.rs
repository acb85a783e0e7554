//! Takes the pods one by one, as the scheduler would.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};

use aliquot_cluster::pod_state::UnassignedPod;
use aliquot_model::{Assignment, Blocked, Policy, Request, Uid};
use aliquot_placement::{ClusterState, Placer};

use crate::input::Input;
use crate::node_filters::{FailedFilter, PlannedNode};
use crate::output::{CardPlan, Plan, PodPlan, Refusal};
use crate::pod_affinity::{AffinityCheck, PlacedPods};
use crate::preferences::{favourites, spread};
use crate::workload::{Copies, Phase, Workload};

/// A reason tells of this many kinds of node, the commonest first.
const CAUSES_SHOWN: usize = 3;

type Outcome = Result<(String, Assignment), String>;

/// The nodes and quotas, before any pod.
pub struct Stage {
    nodes: BTreeMap<String, PlannedNode>,
    cluster: ClusterState,
    notes: BTreeSet<String>,
}

pub struct Planner<'a> {
    pub nodes: BTreeMap<String, PlannedNode>,
    pub cluster: ClusterState,
    policy: Policy,
    arrivals: i64,
    placed_pods: PlacedPods<'a>,
    /// Room only shrinks, so a pod like one that was refused is refused too.
    refused: VecDeque<(&'a Workload, String)>,
}

/// One pod's turn.
pub struct Attempt<'a> {
    workload: &'a Workload,
    request: &'a Request,
    affinity: AffinityCheck<'a>,
    /// The node to which it is tied.
    pub only: Option<&'a str>,
}

impl Attempt<'_> {
    pub fn failed_filters<'a>(
        &'a self,
        host: &'a PlannedNode,
    ) -> impl Iterator<Item = FailedFilter<'a>> {
        let of_placed_pods = std::iter::once_with(|| self.affinity.failed_filter(host)).flatten();
        let all = host.failed_filters(&self.workload.needs).chain(of_placed_pods);
        all.take(if self.workload.has_arrived { 0 } else { usize::MAX })
    }

    pub fn blocked(&self, host: &PlannedNode) -> Option<Blocked> {
        let resources = if self.workload.has_arrived { &[][..] } else { &self.workload.resources };
        host.blocked.as_ref().filter(|_| !self.request.is_empty())?.against(resources)
    }

    pub fn is_open(&self, host: &PlannedNode) -> bool {
        self.failed_filters(host).next().is_none() && self.blocked(host).is_none()
    }
}

/// The uid in the cluster state of the running pod at this place among the workloads.
pub fn resident(at: usize) -> Uid {
    Uid(format!("running-{at}").into())
}

/// `policy` is for the pods that name none.
pub fn plan(input: Input, policy: Policy) -> Plan {
    let residents = input.residents;
    let (workloads, mut stage) = Planner::prepare(input);
    let notes = std::mem::take(&mut stage.notes).into_iter().collect();
    let (mut planner, mut pods) = (Planner::new(stage, policy, &workloads), Vec::new());
    for workload in &workloads {
        for (name, node) in planner.copies(workload) {
            let outcome =
                planner.outcome(workload, node.as_deref(), Uid(pods.len().to_string().into()));
            pods.push(planner.report(workload, name, outcome));
        }
    }
    Plan { pods: pods.into_iter().skip(residents).collect(), notes }
}

/// A manifest has no status to show that it has run, so here a peer's record is enough.
fn adopt(unassigned: &UnassignedPod, host: Option<&PlannedNode>) -> Phase {
    let (pending, mut adoption) = (&unassigned.pending, unassigned.adoption.clone());
    adoption.presume_started();
    let checkpointed = host.and_then(|host| host.report.inherited.get(&pending.meta.pod.uid));
    let devices = host.iter().flat_map(|host| &host.inventory).flat_map(|it| &it.devices);
    adoption.holder(checkpointed, devices.clone()).map_or(Phase::New, |holder| Phase::Running {
        holder: Some(holder),
        assignment: adoption.assignment(checkpointed, devices).unwrap_or_default(),
    })
}

impl<'a> Planner<'a> {
    pub fn prepare(input: Input) -> (Vec<Workload>, Stage) {
        let Input { nodes, mut workloads, quotas, mut notes, residents, .. } = input;
        // A controller whose pods are in the input must not be counted again.
        let owners: HashSet<_> =
            workloads[residents..].iter().flat_map(|it| it.owners.clone()).collect();
        let is_counted = |it: &mut Workload| it.aliases.iter().any(|alias| owners.contains(alias));
        workloads.extract_if(residents.., is_counted).for_each(drop);
        if nodes.is_empty() {
            notes.insert(
                "the input has no nodes; add a Fleet, or --live for the cluster's own".into(),
            );
        }
        let mut cluster = ClusterState::default();
        for host in nodes.values() {
            cluster.set_inventory(&host.name, host.inventory.clone());
            cluster.set_allocatable(&host.name, Some(host.allocatable));
        }
        for ((namespace, name), quota) in quotas {
            cluster.set_quota(&namespace, &name, quota);
        }
        for workload in &mut workloads {
            if let Phase::Unassigned(unassigned) = &workload.phase {
                workload.phase = adopt(unassigned, nodes.get(&unassigned.node));
            }
        }
        (workloads, Stage { nodes, cluster, notes })
    }

    /// Running pods are facts, so they are booked at once, wherever they stand in the input.
    pub fn new(
        Stage { nodes, cluster, .. }: Stage,
        policy: Policy,
        workloads: &'a [Workload],
    ) -> Self {
        let (arrivals, placed_pods, refused) = Default::default();
        let mut planner = Self { nodes, cluster, policy, arrivals, placed_pods, refused };
        for (at, workload) in workloads.iter().enumerate() {
            if let (Phase::Running { holder, .. }, Some(node)) =
                (&workload.phase, &workload.node_name)
            {
                let uid = resident(at);
                workload.request.iter().for_each(|request| planner.note(&uid, request));
                match holder {
                    Some(holder) => drop(planner.cluster.hold(&uid, node, holder.clone())),
                    None => planner.add_non_gpu_pod(&uid, workload, node),
                }
                planner.settle(workload, node);
            }
        }
        planner.cluster.learn();
        planner
    }

    pub fn attempt<'b>(
        &mut self,
        workload: &'a Workload,
        request: &'a Request,
        only: Option<&'b str>,
    ) -> Attempt<'b>
    where
        'a: 'b,
    {
        let affinity =
            self.placed_pods.affinity(&workload.affinity_terms, &workload.needs, &self.nodes);
        Attempt { workload, request, affinity, only }
    }

    /// Each pod's name, and the node to which it is tied.
    fn copies(&self, workload: &Workload) -> Vec<(String, Option<String>)> {
        let Workload { name, node_name, needs, .. } = workload;
        match workload.copies {
            Copies::Itself => vec![(name.clone(), node_name.clone())],
            Copies::Numbered(count) => {
                (0..count).map(|at| (format!("{name}-{at}"), node_name.clone())).collect()
            }
            Copies::OnEachNode => {
                let matching =
                    self.nodes.values().filter(|host| host.mismatches(needs).next().is_none());
                matching
                    .map(|host| (format!("{name}-{}", host.name), Some(host.name.clone())))
                    .collect()
            }
        }
    }

    fn outcome(&mut self, workload: &'a Workload, only: Option<&str>, uid: Uid) -> Outcome {
        match (&workload.phase, only) {
            (Phase::Ended, _) => return Err("the pod has ended".to_owned()),
            (Phase::Running { assignment, .. }, Some(node)) => {
                return Ok((node.to_owned(), assignment.clone()));
            }
            _ => {}
        }
        let request = workload.request.as_ref().map_err(ToString::to_string)?;
        self.note(&uid, request);
        self.cluster.learn();
        let attempt = self.attempt(workload, request, only);
        let is_plain = only.is_none() && attempt.affinity.is_indifferent();
        let is_alike = |other: &Workload| {
            (&other.request, &other.needs, &other.resources)
                == (&workload.request, &workload.needs, &workload.resources)
        };
        if let Some((_, reason)) =
            self.refused.iter().find(|(other, _)| is_plain && is_alike(other))
        {
            return Err(reason.clone());
        }
        let Some((node, assignment)) = self.place(&attempt, &uid) else {
            let reason = self.reason(&attempt);
            if is_plain {
                self.refused.push_front((workload, reason.clone()));
                self.refused.truncate(256);
            }
            return Err(reason);
        };
        if request.is_empty() {
            self.add_non_gpu_pod(&uid, workload, &node);
        }
        self.settle(workload, &node);
        Ok((node, assignment))
    }

    fn note(&mut self, uid: &Uid, request: &Request) {
        self.arrivals += 1;
        self.cluster.note((self.arrivals, uid.clone()), request);
    }

    fn add_non_gpu_pod(&mut self, uid: &Uid, workload: &Workload, node: &str) {
        let stay = workload.request.as_ref().ok().map(|request| (node.to_owned(), request.host));
        self.cluster.set_non_gpu_pod(uid, stay);
    }

    fn settle(&mut self, workload: &'a Workload, node: &str) {
        if let Some(host) = self.nodes.get_mut(node) {
            host.take(&workload.needs);
            self.placed_pods.add(&workload.affinity_terms, host);
        }
    }

    fn place(&mut self, attempt: &Attempt, uid: &Uid) -> Option<(String, Assignment)> {
        let Attempt { workload, request, affinity, only } = attempt;
        let mut placer = Placer::new(request, self.policy, &self.cluster);
        let open = |name: &str| self.nodes.get(name).filter(|host| attempt.is_open(host));
        let favourites = (workload.has_preferences && only.is_none()).then(|| {
            let roomy = if request.is_empty() {
                self.nodes.keys().map(String::as_str).collect()
            } else {
                placer.rank(self.cluster.nodes())
            };
            favourites(
                &roomy.into_iter().filter_map(open).collect::<Vec<_>>(),
                &workload.needs,
                affinity,
            )
        });
        let allowed = |name: &str| {
            favourites.as_ref().map_or_else(|| open(name).is_some(), |it| it.contains(name))
        };
        let placement = match *only {
            Some(node) if request.is_empty() => {
                return allowed(node).then(|| (node.to_owned(), Assignment::default()));
            }
            None if request.is_empty() => {
                let node = spread(self.nodes.values(), request.host, allowed)?;
                return Some((node.to_owned(), Assignment::default()));
            }
            Some(node) => self
                .cluster
                .node(node)
                .filter(|_| allowed(node))
                .and_then(|account| placer.on(node, account)),
            None => placer.best(allowed),
        }?;
        drop(placer);
        self.cluster.hold(uid, &placement.node, placement.holder(request));
        Some((placement.node, placement.assignment))
    }

    /// The nodes that cannot take the pod, by cause, the commonest first.
    pub fn refusals(&self, attempt: &Attempt) -> Vec<Refusal> {
        let mut placer = Placer::new(attempt.request, self.policy, &self.cluster);
        let mut nodes_by_cause = HashMap::<String, Vec<String>>::new();
        for host in self.nodes.values().filter(|host| attempt.only.is_none_or(|it| it == host.name))
        {
            let account = self.cluster.node(&host.name);
            let has_no_room =
                !attempt.request.is_empty() && !account.is_some_and(|it| placer.fits(it));
            let unfit = has_no_room.then(|| placer.explain(account));
            let cause = match (attempt.failed_filters(host).next(), attempt.blocked(host), unfit) {
                // All else about a node with no such cards is beside the point.
                (.., Some(unfit)) if unfit.cause().is_none() => unfit.to_string(),
                (Some(lack @ FailedFilter::Insufficient(_)), _, Some(unfit)) => {
                    format!("{unfit}, and {lack}")
                }
                (Some(failed_filter), ..) => failed_filter.to_string(),
                (_, Some(blocked), _) => blocked.to_string(),
                (.., Some(unfit)) => unfit.to_string(),
                _ => continue,
            };
            nodes_by_cause.entry(cause).or_default().push(host.name.clone());
        }
        Refusal::ranked(nodes_by_cause)
    }

    fn reason(&self, attempt: &Attempt) -> String {
        let refusals = self.refusals(attempt);
        let spell = |Refusal { cause, nodes }: &Refusal| {
            format!("{}: {cause}", aliquot_cluster::object::abridged(nodes, 1))
        };
        let mut parts: Vec<_> = refusals.iter().take(CAUSES_SHOWN).map(spell).collect();
        let others: usize = refusals.iter().skip(CAUSES_SHOWN).map(|it| it.nodes.len()).sum();
        if others > 0 {
            parts.push(format!("{others} more for other causes"));
        }
        match attempt.only {
            Some(node) if refusals.is_empty() => format!("the input has no node {node:?}"),
            None if refusals.is_empty() => "the input has no nodes".to_owned(),
            _ => parts.join("; "),
        }
    }

    fn report(&self, workload: &Workload, name: String, outcome: Outcome) -> PodPlan {
        let namespace = workload.namespace.clone();
        let (node, containers, reason) = match outcome {
            Ok((node, assignment)) => (Some(node.clone()), self.cards(&node, assignment), None),
            Err(reason) => (None, BTreeMap::new(), Some(reason)),
        };
        PodPlan { namespace, name, node, containers, reason }
    }

    pub fn cards(&self, node: &str, assignment: Assignment) -> BTreeMap<String, Vec<CardPlan>> {
        let cards = self.cluster.node(node).map_or(&[][..], |account| account.cards());
        let describe = |grant| CardPlan::new(grant, cards.iter().map(|card| &card.device));
        let containers = assignment.containers.into_iter();
        containers
            .map(|(name, grants)| (name, grants.into_iter().map(describe).collect()))
            .collect()
    }
}
