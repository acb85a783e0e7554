//! Takes the pods one by one, as the scheduler would.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use aliquot_core::assignment::{Assignment, Grant};
use aliquot_core::books::{Books, PodUid};
use aliquot_core::ledger::Stray;
use aliquot_core::placement::{Placer, Policy};
use aliquot_core::request::Request;

use super::host::{Host, Objection};
use super::input::Input;
use super::neighbours::{Neighbours, Outlook};
use super::preferences::favourites;
use super::workload::{Copies, Standing, Workload};
use super::{CardPlan, Plan, PodPlan};

/// A reason tells of this many kinds of node, the commonest first.
const CAUSES_SHOWN: usize = 3;

type Outcome = Result<(String, Assignment), String>;

struct Planner<'a> {
    hosts: BTreeMap<String, Host>,
    books: Books,
    policy: Policy,
    arrivals: i64,
    neighbours: Neighbours<'a>,
    /// Pods with no GPU go round these, as kube-scheduler spreads them.
    turns: VecDeque<String>,
    /// Room only shrinks, so a pod like one that was refused is refused too.
    refused: VecDeque<(&'a Workload, String)>,
}

/// One pod's turn.
struct Attempt<'a> {
    workload: &'a Workload,
    request: &'a Request,
    outlook: Outlook<'a>,
    /// The node to which it is tied.
    only: Option<&'a str>,
}

impl Attempt<'_> {
    fn objection<'a>(&'a self, host: &'a Host) -> Option<Objection<'a>> {
        host.objection(&self.workload.needs).or_else(|| self.outlook.objection(host))
    }
}

/// `policy` is for the pods that name none.
pub fn plan(input: Input, policy: Policy) -> Plan {
    let Input { hosts, mut workloads, quotas, mut notes, .. } = input;
    // A controller whose pods are in the input must not be counted again.
    let owners: HashSet<_> =
        workloads.iter().flat_map(|workload| workload.owners.clone()).collect();
    workloads.retain(|workload| !workload.aliases.iter().any(|alias| owners.contains(alias)));
    if hosts.is_empty() {
        notes.insert(
            "the input has no nodes; add a Fleet, or the output of `kubectl get nodes -o yaml`"
                .into(),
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
    let turns = hosts.keys().cloned().collect();
    let mut planner = Planner {
        hosts,
        books,
        policy,
        arrivals: 0,
        neighbours: Neighbours::default(),
        turns,
        refused: VecDeque::new(),
    };

    // Running pods are facts, wherever they stand in the input.
    for (at, workload) in workloads.iter().enumerate() {
        if let (Standing::Running { holding, .. }, Some(node)) =
            (&workload.standing, &workload.node_name)
        {
            let uid = PodUid(format!("running-{at}").into());
            workload.request.iter().for_each(|request| planner.note(&uid, request));
            match holding {
                Some(holding) => drop(planner.books.hold(&uid, node, holding.clone())),
                None => planner.add_guest(&uid, workload, node),
            }
            planner.settle(workload, node);
        }
    }
    let mut pods = Vec::new();
    for workload in &workloads {
        for (name, node) in planner.copies(workload) {
            let outcome =
                planner.outcome(workload, node.as_deref(), PodUid(pods.len().to_string().into()));
            pods.push(planner.report(workload, name, outcome));
        }
    }
    Plan { pods, notes: notes.into_iter().collect() }
}

/// A manifest has no status to show that it has run, so here a peer's record is enough.
fn adopt(stray: &Stray, host: Option<&Host>) -> Standing {
    let Stray { applicant, has_run, legacy, .. } = stray;
    let sighting = host.and_then(|host| host.report.inherited.get(&applicant.standing.pod.uid));
    if !has_run && sighting.is_none() && !legacy.has_record() {
        return Standing::New;
    }
    let devices = host.iter().flat_map(|host| &host.inventory).flat_map(|it| &it.devices);
    Standing::Running {
        holding: Some(legacy.holding(sighting, devices.clone())),
        assignment: legacy.assignment(sighting, devices).unwrap_or_default(),
    }
}

impl<'a> Planner<'a> {
    /// Each pod's name, and the node to which it is tied.
    fn copies(&self, workload: &Workload) -> Vec<(String, Option<String>)> {
        let Workload { name, node_name, needs, .. } = workload;
        match workload.copies {
            Copies::Itself => vec![(name.clone(), node_name.clone())],
            Copies::Numbered(count) => {
                (0..count).map(|at| (format!("{name}-{at}"), node_name.clone())).collect()
            }
            Copies::OnEachNode => {
                let matching = self.hosts.values().filter(|host| host.mismatch(needs).is_none());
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
        let outlook = self.neighbours.outlook(&workload.company, &workload.needs, &self.hosts);
        let is_plain = only.is_none() && outlook.is_indifferent();
        let is_alike =
            |other: &Workload| other.request == workload.request && other.needs == workload.needs;
        if let Some((_, reason)) =
            self.refused.iter().find(|(other, _)| is_plain && is_alike(other))
        {
            return Err(reason.clone());
        }
        let attempt = Attempt { workload, request, outlook, only };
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
        let open =
            |name: &str| self.hosts.get(name).filter(|host| attempt.objection(host).is_none());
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

    fn reason(&self, attempt: &Attempt) -> String {
        let (only, mut placer) =
            (attempt.only, Placer::new(attempt.request, self.policy, &self.books));
        let hosts: Vec<_> = match only {
            Some(node) => self.hosts.get(node).into_iter().collect(),
            None => self.hosts.values().collect(),
        };
        let mut nodes_by_cause = HashMap::<String, (usize, &str)>::new();
        for host in &hosts {
            let misfit = || placer.explain(self.books.node(&host.name)).to_string();
            let cause =
                attempt.objection(host).map_or_else(misfit, |objection| objection.to_string());
            nodes_by_cause.entry(cause).or_insert((0, &host.name)).0 += 1;
        }
        let mut causes: Vec<_> = nodes_by_cause.into_iter().collect();
        causes.sort_by_key(|(_, (count, first))| (Reverse(*count), *first));
        let mut parts: Vec<_> = causes
            .iter()
            .take(CAUSES_SHOWN)
            .map(|(cause, (count, first))| match count {
                1 => format!("{first}: {cause}"),
                _ => format!("{first} and {} more: {cause}", count - 1),
            })
            .collect();
        let others: usize = causes.iter().skip(CAUSES_SHOWN).map(|(_, (count, _))| count).sum();
        if others > 0 {
            parts.push(format!("{others} more for other causes"));
        }
        match only {
            Some(node) if hosts.is_empty() => format!("the input has no node {node:?}"),
            None if hosts.is_empty() => "the input has no nodes".to_owned(),
            _ => parts.join("; "),
        }
    }

    fn report(&self, workload: &Workload, name: String, outcome: Outcome) -> PodPlan {
        let namespace = workload.namespace.clone();
        let (node, assignment) = match outcome {
            Ok(placed) => placed,
            Err(reason) => {
                return PodPlan {
                    namespace,
                    name,
                    node: None,
                    containers: BTreeMap::new(),
                    reason: Some(reason),
                };
            }
        };
        let cards = self.books.node(&node).map_or(&[][..], |book| book.cards());
        let describe = |Grant { id, share }| CardPlan {
            index: cards.iter().find(|card| card.device.id == id).map(|card| card.device.index),
            uuid: id,
            memory: share.memory,
            compute: share.compute,
        };
        let containers = assignment.containers.into_iter();
        let containers = containers
            .map(|(name, grants)| (name, grants.into_iter().map(describe).collect()))
            .collect();
        PodPlan { namespace, name, node: Some(node), containers, reason: None }
    }
}
