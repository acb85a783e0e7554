//! The nodes, the pods that are on them so far, and the placing of one more in free room.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use aliquot_cluster::pod_state::UnassignedPod;
use aliquot_model::{Assignment, Blocked, Config, Policy, Request, Uid};
use aliquot_placement::room::{Resident, Residents};
use aliquot_placement::{Access, ClusterState, Placer, Unfit};

use crate::input::Input;
use crate::neighbours::{AffinityCheck, PlacedPods, Strictness};
use crate::node_filters::{FailedFilter, Nodes, PlannedNode};
use crate::output::{CardPlan, Refusal};
use crate::pod_affinity::Namespaces;
use crate::preferences::{favourites, spread};
use crate::workload::{Phase, Workload};

/// A reason tells of this many kinds of node, the commonest first.
const CAUSES_SHOWN: usize = 3;

const UNDESCRIBED: &str = "node offers GPUs, but has no Aliquot inventory of them; run Aliquot's agent there, or describe it in a Fleet";

/// The nodes and quotas, before any pod.
pub struct Stage {
    nodes: Nodes,
    namespaces: Namespaces,
    cluster: ClusterState,
    pub notes: BTreeSet<String>,
}

pub struct Planner<'a> {
    pub nodes: Nodes,
    /// The nodes that the policy is not offering, as the last pods' neighbours rule them out.
    barred: (Strictness<'a>, Vec<String>),
    /// Whether a refusal may name a pod of any namespace.
    pub names_pods: bool,
    pub cluster: ClusterState,
    pub policy: Policy,
    arrivals: i64,
    placed_pods: PlacedPods<'a>,
    pub settled: Settled<'a>,
}

struct SettledPod<'a> {
    workload: &'a Workload,
    node: String,
    /// Among the placed pods, and so also its age.
    number: usize,
    is_lent: bool,
}

/// The pods that have a node.
#[derive(Default)]
pub struct Settled<'a> {
    pods: HashMap<Uid, SettledPod<'a>>,
    /// By namespace and name.
    gangs: HashMap<(&'a str, &'a str), BTreeSet<Uid>>,
    pub lowest_priority: Option<i32>,
}

impl<'a> Settled<'a> {
    pub fn workload(&self, uid: &Uid) -> Option<&'a Workload> {
        Some(self.pods.get(uid)?.workload)
    }

    /// The node of each member of the workload's gang.
    pub fn gang_nodes(&self, workload: &'a Workload) -> Vec<&str> {
        let members = workload.gang().and_then(|key| self.gangs.get(&key));
        members
            .into_iter()
            .flatten()
            .filter_map(|uid| Some(self.pods.get(uid)?.node.as_str()))
            .collect()
    }
}

impl Residents for Settled<'_> {
    fn resident(&self, uid: &Uid) -> Option<Resident> {
        let SettledPod { workload, number, .. } = self.pods.get(uid)?;
        Some(Resident {
            priority: workload.standing.priority,
            created: (*number).try_into().ok()?,
            ..Resident::default()
        })
    }

    fn gang(&self, pod: &Uid) -> Option<usize> {
        Some(std::ptr::from_ref(self.gangs.get(&self.pods.get(pod)?.workload.gang()?)?).addr())
    }

    fn members(&self, pod: &Uid) -> Option<(Vec<&Uid>, usize)> {
        let workload = self.pods.get(pod)?.workload;
        Some((
            self.gangs.get(&workload.gang()?)?.iter().collect(),
            workload.standing.gang.as_ref()?.1,
        ))
    }
}

/// One pod's turn.
pub struct Attempt<'a> {
    pub workload: &'a Workload,
    pub request: &'a Request,
    affinity: AffinityCheck<'a>,
    /// The node to which it is tied.
    pub only: Option<String>,
}

impl Attempt<'_> {
    pub fn failed_filters<'a>(
        &'a self,
        host: &'a PlannedNode,
    ) -> impl Iterator<Item = FailedFilter<'a>> {
        let of_placed_pods =
            std::iter::once_with(|| self.affinity.failed_filter(host.number)).flatten();
        let all = host.failed_filters(&self.workload.needs).chain(of_placed_pods);
        all.take(if self.workload.has_arrived { 0 } else { usize::MAX })
    }

    /// Whether only the room that is left decides where it can go.
    pub fn is_plain(&self) -> bool {
        self.only.is_none() && self.affinity.is_indifferent()
    }

    pub fn blocked(&self, host: &PlannedNode) -> Option<Blocked> {
        let resources = if self.workload.has_arrived { &[][..] } else { &self.workload.resources };
        let blocked = host.blocked.as_ref().filter(|_| !self.request.is_empty());
        let of_claims =
            || Blocked::to_claims(&host.report).filter(|_| self.request.constraints.by_claim);
        blocked.and_then(|it| it.against(resources)).or_else(of_claims)
    }

    /// The search for room counts CPU and memory itself, as evictions free them.
    pub fn may_open(&self, host: &PlannedNode) -> bool {
        self.failed_filters(host)
            .all(|it| matches!(it, FailedFilter::Insufficient("cpu" | "memory")))
            && self.blocked(host).is_none()
    }

    pub fn reaches(&self, node: &str) -> bool {
        self.only.as_ref().is_none_or(|it| it == node)
    }

    pub fn is_open(&self, host: &PlannedNode) -> bool {
        self.failed_filters(host).next().is_none() && self.blocked(host).is_none()
    }
}

/// The uid in the cluster state of the running pod at this place among the workloads.
pub fn resident(at: usize) -> Uid {
    Uid(format!("running-{at}").into())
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
    pub fn prepare(input: Input) -> (Vec<Arc<Workload>>, Stage) {
        let Input {
            nodes,
            mut workloads,
            quotas,
            mut notes,
            residents,
            definitions,
            claims,
            namespaces,
            ..
        } = input;
        // A controller whose pods are in the input must not be counted again.
        let owners: HashSet<_> =
            workloads[residents..].iter().flat_map(|it| it.owners.clone()).collect();
        let is_counted =
            |it: &mut Arc<Workload>| it.aliases.iter().any(|alias| owners.contains(alias));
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
        for (uid, node, holder) in claims.resolve((&mut workloads, residents), &nodes, &mut notes) {
            cluster.hold(&uid, &node, holder);
        }
        for (at, workload) in workloads.iter_mut().enumerate() {
            let notes = if at < residents { &mut BTreeSet::new() } else { &mut notes };
            let standing = definitions.resolve(&workload.namespace, &workload.claimed, notes);
            if standing != workload.standing {
                Arc::make_mut(workload).standing = standing;
            }
            if let Phase::Unassigned(unassigned) = &workload.phase {
                Arc::make_mut(workload).phase = adopt(unassigned, nodes.get(&unassigned.node));
            }
        }
        (workloads, Stage { nodes: Nodes::new(nodes), namespaces, cluster, notes })
    }

    /// Running pods are facts, so they are booked at once, wherever they stand in the input.
    pub fn new(
        Stage { nodes, cluster, namespaces, .. }: Stage,
        config: &Config,
        workloads: &'a [Arc<Workload>],
    ) -> Self {
        let (policy, placed_pods) = (config.placement, PlacedPods::new(namespaces));
        let (arrivals, settled, barred) = Default::default();
        let mut planner = Self {
            nodes,
            barred,
            names_pods: true,
            cluster,
            policy,
            arrivals,
            placed_pods,
            settled,
        };
        let running = workloads.iter().enumerate();
        let running = running.filter(|(_, it)| matches!(it.phase, Phase::Running { .. }));
        let running: Vec<_> = running.map(|(at, it)| (resident(at), &**it)).collect();
        let mut holders = BTreeMap::<&str, Vec<_>>::new();
        for (uid, workload) in &running {
            if let (Phase::Running { holder: Some(holder), .. }, Some(node)) =
                (&workload.phase, &workload.node_name)
            {
                holders.entry(node).or_default().push((uid.clone(), holder.clone()));
            }
        }
        holders.into_iter().for_each(|(node, all)| planner.cluster.hold_all(node, all));
        planner.settled.pods.reserve(running.len());
        for (uid, workload) in &running {
            workload.node_name.iter().for_each(|node| planner.settle(uid, workload, node));
        }
        // The policy keeps only the latest, and so can pass over most of these.
        for (at, (uid, workload)) in (1..running.len() + 1).zip(&running).rev() {
            let arrival = (at as i64, uid.clone());
            workload.request.iter().for_each(|it| planner.cluster.note(arrival.clone(), it));
        }
        planner.arrivals = running.len() as i64;
        planner.cluster.learn();
        planner
    }

    pub fn book_running(&mut self, uid: &Uid, workload: &'a Workload) {
        if let (Phase::Running { holder, .. }, Some(node)) = (&workload.phase, &workload.node_name)
        {
            holder.iter().for_each(|it| drop(self.cluster.hold(uid, node, it.clone())));
            self.settle(uid, workload, node);
        }
    }

    pub fn attempt(
        &mut self,
        workload: &'a Workload,
        request: &'a Request,
        only: Option<String>,
    ) -> Attempt<'a> {
        let affinity =
            self.placed_pods.affinity(&workload.affinity_terms, &workload.needs, &self.nodes);
        Attempt { workload, request, affinity, only }
    }

    pub fn note(&mut self, uid: &Uid, request: &Request) {
        self.arrivals += 1;
        self.cluster.note((self.arrivals, uid.clone()), request);
    }

    /// Counts a pod on its node. One with GPUs holds them already.
    pub fn settle(&mut self, uid: &Uid, workload: &'a Workload, node: &str) {
        if !self.cluster.holds(uid) {
            let stay =
                workload.request.as_ref().ok().map(|request| (node.to_owned(), request.host));
            self.cluster.set_non_gpu_pod(uid, stay);
        }
        let Some(host) = self.nodes.get_mut(node) else { return };
        host.take(&workload.needs);
        let (number, settled) = (
            self.placed_pods.add(&workload.affinity_terms, host.number, &self.nodes),
            &mut self.settled,
        );
        settled.pods.insert(
            uid.clone(),
            SettledPod { workload, node: node.to_owned(), number, is_lent: false },
        );
        workload
            .gang()
            .into_iter()
            .for_each(|key| _ = settled.gangs.entry(key).or_default().insert(uid.clone()));
        settled.lowest_priority =
            settled.lowest_priority.into_iter().chain([workload.standing.priority]).min();
    }

    /// Has a pod give what it takes of its node back, or take it again. It keeps its cards.
    pub fn lend(&mut self, uid: &Uid, is_lent: bool) {
        let Some(pod) = self.settled.pods.get_mut(uid).filter(|it| it.is_lent != is_lent) else {
            return;
        };
        pod.is_lent = is_lent;
        let change = if is_lent { PlannedNode::give_back } else { PlannedNode::take };
        self.nodes
            .get_mut(&pod.node)
            .into_iter()
            .for_each(|host| change(host, &pod.workload.needs));
    }

    pub fn remove(&mut self, uid: &Uid) {
        self.lend(uid, true);
        self.cluster.release(uid);
        self.cluster.set_non_gpu_pod(uid, None);
        let Some(SettledPod { workload, number, .. }) = self.settled.pods.remove(uid) else {
            return;
        };
        self.placed_pods.remove(number, &self.nodes);
        workload
            .gang()
            .into_iter()
            .for_each(|key| _ = self.settled.gangs.entry(key).or_default().remove(uid));
    }

    pub fn offer_all_nodes(&mut self) {
        std::mem::take(&mut self.barred).1.iter().for_each(|node| self.cluster.bar(node, false));
    }

    pub fn place(&mut self, attempt: &Attempt<'a>, uid: &Uid) -> Option<(String, Assignment)> {
        let Attempt { workload, request, affinity, only } = attempt;
        let strictness = affinity.strictness();
        if strictness != self.barred.0 {
            self.offer_all_nodes();
        }
        let (mut placer, barred) =
            (Placer::new(request, self.policy, &self.cluster), RefCell::new(Vec::new()));
        // Most refusals in a large fleet are the neighbours', and those take the least time to find.
        let access = |name: &str| {
            let Some(number) = self.nodes.number(name) else { return Access::Closed };
            match affinity.rules_out_through(number).filter(|_| !workload.has_arrived) {
                Some(last) => {
                    barred.borrow_mut().extend(affinity.bars(number).then(|| name.to_owned()));
                    Access::ClosedThrough(&self.nodes.at(last).name)
                }
                None if attempt.is_open(self.nodes.at(number)) => Access::Open,
                None => Access::Closed,
            }
        };
        let open = |name: &str| self.nodes.get(name).filter(|_| access(name) == Access::Open);
        let favourites = (workload.has_preferences && only.is_none()).then(|| {
            let roomy = if request.is_empty() {
                self.nodes.iter().map(|it| it.name.as_str()).collect()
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
        let placement = match only.as_deref() {
            Some(node) if request.is_empty() => {
                return allowed(node).then(|| (node.to_owned(), Assignment::default()));
            }
            None if request.is_empty() => {
                let node = spread(self.nodes.iter(), request.host, allowed)?;
                return Some((node.to_owned(), Assignment::default()));
            }
            Some(node) => self
                .cluster
                .node(node)
                .filter(|_| allowed(node))
                .and_then(|account| placer.on(node, account)),
            None if favourites.is_none() => placer.best_of(access),
            None => placer.best(allowed),
        }?;
        drop(placer);
        self.barred.0 = strictness;
        for node in barred.into_inner() {
            self.cluster.bar(&node, true);
            self.barred.1.push(node);
        }
        self.cluster.hold(uid, &placement.node, placement.holder(request));
        Some((placement.node, placement.assignment))
    }

    /// The nodes that cannot take the pod, by cause, the commonest first.
    pub fn refusals(&self, attempt: &Attempt) -> Vec<Refusal> {
        let mut placer = Placer::new(attempt.request, self.policy, &self.cluster);
        let mut nodes_by_cause = HashMap::<String, Vec<String>>::new();
        for host in self.nodes.iter().filter(|host| attempt.reaches(&host.name)) {
            let account = self.cluster.node(&host.name);
            let has_no_room =
                !attempt.request.is_empty() && !account.is_some_and(|it| placer.fits(it));
            let unfit = has_no_room.then(|| placer.explain(account));
            let cause = match (attempt.failed_filters(host).next(), attempt.blocked(host), unfit) {
                (.., Some(_)) if host.is_undescribed => UNDESCRIBED.to_owned(),
                // All else about a node with no such cards is beside the point.
                (.., Some(unfit)) if unfit.cause().is_none() => unfit.to_string(),
                (Some(lack @ FailedFilter::Insufficient(_)), _, Some(unfit)) => {
                    format!("{unfit}, and {lack}")
                }
                (Some(failed_filter), ..) => failed_filter.to_string(),
                (_, Some(blocked), _) => blocked.to_string(),
                (.., Some(Unfit::Blocked(why))) if self.names_pods => why.problem().to_string(),
                (.., Some(unfit)) => unfit.to_string(),
                _ => continue,
            };
            nodes_by_cause.entry(cause).or_default().push(host.name.clone());
        }
        Refusal::ranked(nodes_by_cause)
    }

    pub fn reason(&self, attempt: &Attempt) -> String {
        let refusals = self.refusals(attempt);
        let spell = |Refusal { cause, nodes }: &Refusal| {
            format!("{}: {cause}", aliquot_cluster::object::abridged(nodes, 1))
        };
        let mut parts: Vec<_> = refusals.iter().take(CAUSES_SHOWN).map(spell).collect();
        let others: usize = refusals.iter().skip(CAUSES_SHOWN).map(|it| it.nodes.len()).sum();
        if others > 0 {
            parts.push(format!("{others} more for other causes"));
        }
        match &attempt.only {
            Some(node) if refusals.is_empty() => format!("the input has no node {node:?}"),
            None if refusals.is_empty() => "the input has no nodes".to_owned(),
            _ => parts.join("; "),
        }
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
