//! Takes the pods one by one, as the scheduler would.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};

use aliquot_core::assignment::Assignment;
use aliquot_core::books::{Books, PodUid};
use aliquot_core::ledger::{Rejection, Stray};
use aliquot_core::placement::{Placer, Policy};
use aliquot_core::request::Request;

use super::explain::Refusal;
use super::host::{Host, Objection};
use super::input::Input;
use super::neighbours::{Neighbours, Outlook};
use super::preferences::favourites;
use super::workload::{Copies, Standing, Workload};
use super::{CardPlan, Plan, PodPlan};

/// A reason tells of this many kinds of node, the commonest first.
const CAUSES_SHOWN: usize = 3;

type Outcome = Result<(String, Assignment), String>;

/// The nodes and quotas, before any pod.
pub struct Stage {
    hosts: BTreeMap<String, Host>,
    books: Books,
    notes: BTreeSet<String>,
}

pub struct Planner<'a> {
    pub hosts: BTreeMap<String, Host>,
    pub books: Books,
    policy: Policy,
    arrivals: i64,
    neighbours: Neighbours<'a>,
    /// Pods with no GPU go round these, as kube-scheduler spreads them.
    turns: VecDeque<String>,
    /// Room only shrinks, so a pod like one that was refused is refused too.
    refused: VecDeque<(&'a Workload, String)>,
}

/// One pod's turn.
pub struct Attempt<'a> {
    workload: &'a Workload,
    request: &'a Request,
    outlook: Outlook<'a>,
    /// The node to which it is tied.
    pub only: Option<&'a str>,
}

impl Attempt<'_> {
    pub fn objections<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = Objection<'a>> {
        let of_neighbours = std::iter::once_with(|| self.outlook.objection(host)).flatten();
        let all = host.objections(&self.workload.needs).chain(of_neighbours);
        all.take(if self.workload.has_arrived { 0 } else { usize::MAX })
    }

    pub fn gate(&self, host: &Host) -> Option<Rejection> {
        let resources = if self.workload.has_arrived { &[][..] } else { &self.workload.resources };
        host.gate.as_ref().filter(|_| !self.request.is_empty())?.against(resources)
    }

    pub fn is_open(&self, host: &Host) -> bool {
        self.objections(host).next().is_none() && self.gate(host).is_none()
    }
}

/// What the books call the running pod at this place among the workloads.
pub fn resident(at: usize) -> PodUid {
    PodUid(format!("running-{at}").into())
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
                planner.outcome(workload, node.as_deref(), PodUid(pods.len().to_string().into()));
            pods.push(planner.report(workload, name, outcome));
        }
    }
    Plan { pods: pods.into_iter().skip(residents).collect(), notes }
}

/// A manifest has no status to show that it has run, so here a peer's record is enough.
fn adopt(stray: &Stray, host: Option<&Host>) -> Standing {
    let (applicant, mut legacy) = (&stray.applicant, stray.legacy.clone());
    legacy.presume_started();
    let sighting = host.and_then(|host| host.report.inherited.get(&applicant.standing.pod.uid));
    if !legacy.has_run() && sighting.is_none() {
        return Standing::New;
    }
    let devices = host.iter().flat_map(|host| &host.inventory).flat_map(|it| &it.devices);
    Standing::Running {
        holding: Some(legacy.holding(sighting, devices.clone())),
        assignment: legacy.assignment(sighting, devices).unwrap_or_default(),
    }
}

impl<'a> Planner<'a> {
    pub fn prepare(input: Input) -> (Vec<Workload>, Stage) {
        let Input { hosts, mut workloads, quotas, mut notes, residents, .. } = input;
        // A controller whose pods are in the input must not be counted again.
        let owners: HashSet<_> =
            workloads[residents..].iter().flat_map(|it| it.owners.clone()).collect();
        let is_counted = |it: &mut Workload| it.aliases.iter().any(|alias| owners.contains(alias));
        workloads.extract_if(residents.., is_counted).for_each(drop);
        if hosts.is_empty() {
            notes.insert(
                "the input has no nodes; add a Fleet, or --live for the cluster's own".into(),
            );
        }
        let mut books = Books::default();
        for host in hosts.values() {
            books.set_inventory(&host.name, host.inventory.clone());
            books.set_allocatable(&host.name, Some(host.free_host()));
        }
        for ((namespace, name), quota) in quotas {
            books.set_quota(&namespace, &name, quota);
        }
        for workload in &mut workloads {
            if let Standing::Stray(stray) = &workload.standing {
                workload.standing = adopt(stray, hosts.get(&stray.node));
            }
        }
        (workloads, Stage { hosts, books, notes })
    }

    /// Running pods are facts, so they are booked at once, wherever they stand in the input.
    pub fn new(
        Stage { hosts, books, .. }: Stage,
        policy: Policy,
        workloads: &'a [Workload],
    ) -> Self {
        let (turns, (arrivals, neighbours, refused)) =
            (hosts.keys().cloned().collect(), Default::default());
        let mut planner = Self { hosts, books, policy, arrivals, neighbours, turns, refused };
        for (at, workload) in workloads.iter().enumerate() {
            if let (Standing::Running { holding, .. }, Some(node)) =
                (&workload.standing, &workload.node_name)
            {
                let uid = resident(at);
                workload.request.iter().for_each(|request| planner.note(&uid, request));
                match holding {
                    Some(holding) => drop(planner.books.hold(&uid, node, holding.clone())),
                    None => planner.add_guest(&uid, workload, node),
                }
                planner.settle(workload, node);
            }
        }
        planner.books.learn();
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
        let outlook = self.neighbours.outlook(&workload.company, &workload.needs, &self.hosts);
        Attempt { workload, request, outlook, only }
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
                    self.hosts.values().filter(|host| host.mismatches(needs).next().is_none());
                matching
                    .map(|host| (format!("{name}-{}", host.name), Some(host.name.clone())))
                    .collect()
            }
        }
    }

    fn outcome(&mut self, workload: &'a Workload, only: Option<&str>, uid: PodUid) -> Outcome {
        match (&workload.standing, only) {
            (Standing::Ended, _) => return Err("the pod has ended".to_owned()),
            (Standing::Running { assignment, .. }, Some(node)) => {
                return Ok((node.to_owned(), assignment.clone()));
            }
            _ => {}
        }
        let request = workload.request.as_ref().map_err(ToString::to_string)?;
        self.note(&uid, request);
        self.books.learn();
        let attempt = self.attempt(workload, request, only);
        let is_plain = only.is_none() && attempt.outlook.is_indifferent();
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
            self.add_guest(&uid, workload, &node);
        }
        self.settle(workload, &node);
        Ok((node, assignment))
    }

    fn note(&mut self, uid: &PodUid, request: &Request) {
        self.arrivals += 1;
        self.books.note((self.arrivals, uid.clone()), request);
    }

    fn add_guest(&mut self, uid: &PodUid, workload: &Workload, node: &str) {
        let stay = workload.request.as_ref().ok().map(|request| (node.to_owned(), request.host));
        self.books.set_guest(uid, stay);
    }

    fn settle(&mut self, workload: &'a Workload, node: &str) {
        if let Some(host) = self.hosts.get_mut(node) {
            host.take(&workload.needs);
            self.neighbours.add(&workload.company, host);
        }
    }

    fn place(&mut self, attempt: &Attempt, uid: &PodUid) -> Option<(String, Assignment)> {
        let Attempt { workload, request, outlook, only } = attempt;
        let mut placer = Placer::new(request, self.policy, &self.books);
        let open = |name: &str| self.hosts.get(name).filter(|host| attempt.is_open(host));
        let favourites = (workload.has_preferences && only.is_none()).then(|| {
            let roomy = if request.is_empty() {
                self.hosts.keys().map(String::as_str).collect()
            } else {
                placer.rank(self.books.nodes())
            };
            favourites(
                &roomy.into_iter().filter_map(open).collect::<Vec<_>>(),
                &workload.needs,
                outlook,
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
                let turn = self.turns.iter().position(|name| allowed(name))?;
                self.turns.rotate_left(turn + 1);
                return Some((self.turns.back()?.clone(), Assignment::default()));
            }
            Some(node) => self
                .books
                .node(node)
                .filter(|_| allowed(node))
                .and_then(|book| placer.on(node, book)),
            None => placer.best(allowed),
        }?;
        drop(placer);
        self.books.hold(uid, &placement.node, placement.holding(request));
        Some((placement.node, placement.assignment))
    }

    /// The nodes that cannot take the pod, by cause, the commonest first.
    pub fn refusals(&self, attempt: &Attempt) -> Vec<Refusal> {
        let mut placer = Placer::new(attempt.request, self.policy, &self.books);
        let mut nodes_by_cause = HashMap::<String, Vec<String>>::new();
        for host in self.hosts.values().filter(|host| attempt.only.is_none_or(|it| it == host.name))
        {
            let book = self.books.node(&host.name);
            let has_no_room =
                !attempt.request.is_empty() && !book.is_some_and(|it| placer.fits(it));
            let misfit = has_no_room.then(|| placer.explain(book));
            let cause = match (attempt.objections(host).next(), attempt.gate(host), misfit) {
                // All else about a node with no such cards is beside the point.
                (.., Some(misfit)) if misfit.cause().is_none() => misfit.to_string(),
                (Some(lack @ Objection::Insufficient(_)), _, Some(misfit)) => {
                    format!("{misfit}, and {lack}")
                }
                (Some(objection), ..) => objection.to_string(),
                (_, Some(gate), _) => gate.to_string(),
                (.., Some(misfit)) => misfit.to_string(),
                _ => continue,
            };
            nodes_by_cause.entry(cause).or_default().push(host.name.clone());
        }
        Refusal::ranked(nodes_by_cause)
    }

    fn reason(&self, attempt: &Attempt) -> String {
        let refusals = self.refusals(attempt);
        let spell =
            |Refusal { cause, nodes }: &Refusal| format!("{}: {cause}", crate::abridged(nodes, 1));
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
        let cards = self.books.node(node).map_or(&[][..], |book| book.cards());
        let describe = |grant| CardPlan::new(grant, cards.iter().map(|card| &card.device));
        let containers = assignment.containers.into_iter();
        containers
            .map(|(name, grants)| (name, grants.into_iter().map(describe).collect()))
            .collect()
    }
}
