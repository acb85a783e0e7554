//! Takes the pods in order, as if each were applied once those before it had settled. A gang takes
//! its turn with its first member.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use aliquot_model::{Assignment, Config, NodeAccount, Request, Uid};
use aliquot_placement::room::{self, Group, Means, Member, Room, Shortfall};

use crate::input::Input;
use crate::output::{Plan, PodPlan, Without};
use crate::planner::{Planner, resident};
use crate::totals;
use crate::workload::{Copies, Phase, Workload};

const REFUSALS_KEPT: usize = 256;

type Outcome = Result<(String, Assignment), String>;

struct Pod<'a> {
    workload: &'a Workload,
    name: String,
    uid: Uid,
    /// The node to which it is tied.
    only: Option<String>,
    /// `None` until its turn.
    outcome: Option<Outcome>,
    evicts: Vec<String>,
}

struct Turns<'a> {
    planner: Planner<'a>,
    topology: &'a [String],
    pods: Vec<Pod<'a>>,
    positions: HashMap<Uid, usize>,
    /// The members that are ours to place.
    gangs: HashMap<(&'a str, &'a str), Vec<usize>>,
    queue: VecDeque<usize>,
    /// Room only shrinks between evictions, so a pod like one that was refused is refused too.
    refused: VecDeque<(&'a Workload, String)>,
    /// Of the last turn. It changed nothing, so the next replica is refused too, whatever its rules.
    last_refusal: Option<(&'a Workload, String)>,
    /// How many pods have been refused or evicted for good, of those that need a node.
    left: usize,
    gives_reasons: bool,
}

pub fn plan(mut input: Input, config: &Config) -> Plan {
    let (residents, skipped) = (input.residents, std::mem::take(&mut input.skipped));
    let nodes = std::mem::take(&mut input.without);
    let (workloads, mut stage) = Planner::prepare(input);
    let notes = std::mem::take(&mut stage.notes).into_iter().collect();
    let mut turns = Turns::new(Planner::new(stage, config, &workloads), &workloads, config);
    turns.take_all(usize::MAX);
    let Turns { planner, pods, left, .. } = turns;
    let report = |Pod { workload, name, outcome, evicts, uid, .. }: Pod| {
        let (node, containers, reason) = match outcome.unwrap_or(Err(String::new())) {
            Ok((node, assignment)) => (Some(node.clone()), planner.cards(&node, assignment), None),
            Err(reason) => (None, Default::default(), Some(reason)),
        };
        let held = planner.cluster.holder(&uid);
        let gpus = held.and_then(|(node, it)| Some(totals::gpus(it, planner.cluster.node(node)?)));
        let (namespace, workload, gpus) =
            (workload.namespace.clone(), workload.name.clone(), gpus.unwrap_or(0.0));
        PodPlan { workload, gpus, namespace, name, node, containers, reason, evicts }
    };
    let pods: Vec<_> = pods.into_iter().skip(residents).map(report).collect();
    let without = (!nodes.is_empty()).then_some(Without { nodes, fits: left == 0 });
    Plan { totals: totals::of(&planner.cluster, &pods), pods, skipped, add: None, without, notes }
}

/// How many pods are left with no node, and the nodes that the others need. `None` as soon as more
/// than `most_left` are.
pub fn rehearse(
    input: Input,
    config: &Config,
    most_left: usize,
) -> Option<(usize, HashSet<String>)> {
    let (workloads, stage) = Planner::prepare(input);
    let mut turns = Turns::new(Planner::new(stage, config, &workloads), &workloads, config);
    turns.gives_reasons = false;
    turns.take_all(most_left);
    let lasting = turns.pods.into_iter().filter(|it| !it.workload.is_transient);
    let nodes = lasting.filter_map(|it| Some(it.outcome?.ok()?.0));
    (turns.left <= most_left).then(|| (turns.left, nodes.collect()))
}

/// Each pod's name, and the node to which it is tied.
fn copies(planner: &Planner, workload: &Workload) -> Vec<(String, Option<String>)> {
    let Workload { name, node_name, needs, .. } = workload;
    match workload.copies {
        Copies::Itself => vec![(name.clone(), node_name.clone())],
        Copies::Numbered(count) => {
            (0..count).map(|at| (format!("{name}-{at}"), node_name.clone())).collect()
        }
        Copies::OnEachNode => {
            let matching =
                planner.nodes.iter().filter(|host| host.mismatches(needs).next().is_none());
            matching
                .map(|host| (format!("{name}-{}", host.name), Some(host.name.clone())))
                .collect()
        }
    }
}

impl<'a> Turns<'a> {
    fn new(planner: Planner<'a>, workloads: &'a [Arc<Workload>], config: &'a Config) -> Self {
        let (mut pods, mut gangs) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        for (at, workload) in workloads.iter().enumerate() {
            for (name, only) in copies(&planner, workload) {
                let new = Uid(pods.len().to_string().into());
                let (uid, outcome) = match (&workload.phase, &only, &workload.request) {
                    (Phase::Ended, ..) => (new, Some(Err("the pod has ended".to_owned()))),
                    (Phase::Running { assignment, .. }, Some(node), _) => {
                        (resident(at), Some(Ok((node.clone(), assignment.clone()))))
                    }
                    (.., Err(refused)) => (new, Some(Err(refused.clone()))),
                    _ => (new, None),
                };
                if let Some(gang) = workload.gang().filter(|_| outcome.is_none() && only.is_none())
                {
                    gangs.entry(gang).or_default().push(pods.len());
                }
                pods.push(Pod { workload, name, uid, only, outcome, evicts: Vec::new() });
            }
        }
        let positions = pods.iter().enumerate().map(|(at, pod)| (pod.uid.clone(), at)).collect();
        let (topology, queue) = (&config.teams.gang_topology[..], (0..pods.len()).collect());
        let is_refused =
            |it: &&Pod| matches!((&it.outcome, &it.workload.phase), (Some(Err(_)), Phase::New));
        let (left, refused) = (pods.iter().filter(is_refused).count(), VecDeque::new());
        Self {
            planner,
            topology,
            pods,
            positions,
            gangs,
            queue,
            refused,
            last_refusal: None,
            left,
            gives_reasons: true,
        }
    }

    fn take_all(&mut self, most_left: usize) {
        while let Some(at) = self.queue.pop_front().filter(|_| self.left <= most_left) {
            self.take(at);
        }
    }

    fn leave(&mut self, at: usize, reason: String) {
        self.left += usize::from(!self.pods[at].workload.is_transient);
        self.pods[at].outcome = Some(Err(reason));
    }

    fn request(&self, at: usize) -> Option<&'a Request> {
        self.pods[at].workload.request.as_ref().ok()
    }

    fn take(&mut self, at: usize) {
        let Pod { workload, outcome: None, ref only, .. } = self.pods[at] else { return };
        let gang = workload.gang().filter(|_| only.is_none()).and_then(|key| self.gangs.get(&key));
        let size = gang.and(workload.standing.gang.as_ref()).map_or(0, |it| it.1);
        let needed = size.saturating_sub(self.planner.settled.gang_nodes(workload).len());
        let waiting = gang.filter(|_| needed > 0).into_iter().flatten().copied();
        let waiting: Vec<_> = waiting.filter(|it| self.pods[*it].outcome.is_none()).collect();
        for member in if needed > 0 { &waiting[..] } else { std::slice::from_ref(&at) } {
            let uid = &self.pods[*member].uid;
            self.request(*member).into_iter().for_each(|request| self.planner.note(uid, request));
        }
        self.planner.cluster.learn();
        let is_free = only.is_none();
        let repeated =
            self.last_refusal.take().filter(|(other, _)| is_free && std::ptr::eq(*other, workload));
        let (members, result) = match &workload.standing.gang {
            Some((name, _)) if needed > 0 => {
                let result = self.seat_gang(&waiting, needed, size);
                (
                    waiting,
                    result.map_err(|reason| format!("the gang {name} does not start: {reason}")),
                )
            }
            _ => {
                let result = repeated.map_or_else(|| self.seat_alone(at), |(_, it)| Err(it));
                self.last_refusal =
                    result.clone().err().filter(|_| is_free).map(|it| (workload, it));
                (vec![at], result)
            }
        };
        if let Err(reason) = result {
            members.into_iter().for_each(|at| self.leave(at, reason.clone()));
        }
    }

    fn seat_alone(&mut self, at: usize) -> Result<(), String> {
        let (workload, uid, only) =
            (self.pods[at].workload, self.pods[at].uid.clone(), self.pods[at].only.clone());
        let request = workload.request.as_ref().map_err(ToString::to_string)?;
        let attempt = self.planner.attempt(workload, request, only);
        // What is borrowed grows as pods come, so one with a guarantee may yet get room.
        let is_plain = attempt.is_plain() && !self.planner.cluster.is_guaranteed(request);
        let is_alike = |other: &Workload| {
            (&other.request, &other.needs, &other.resources, &other.standing)
                == (&workload.request, &workload.needs, &workload.resources, &workload.standing)
        };
        if let Some((_, reason)) =
            self.refused.iter().find(|(other, _)| is_plain && is_alike(other))
        {
            return Err(reason.clone());
        }
        if let Some((node, assignment)) = self.planner.place(&attempt, &uid) {
            // Or the counts that it shares would have to be copied.
            drop(attempt);
            self.planner.settle(&uid, workload, &node);
            self.pods[at].outcome = Some(Ok((node, assignment)));
            return Ok(());
        }
        let may_evict = attempt.only.is_none() && !request.is_empty();
        if may_evict
            && self.find_victims(&[at]).is_some_and(|room| self.occupy(&[at], room).is_ok())
        {
            return Ok(());
        }
        let reason = if self.gives_reasons { self.planner.reason(&attempt) } else { String::new() };
        if is_plain {
            self.refused.push_front((workload, reason.clone()));
            self.refused.truncate(REFUSALS_KEPT);
        }
        Err(reason)
    }

    /// The members beyond those that are `needed` take their own turns, unless all fit at once.
    fn seat_gang(&mut self, waiting: &[usize], needed: usize, size: usize) -> Result<(), String> {
        let Some(members) = waiting.get(..needed) else {
            return Err(format!(
                "the input has only {} of its {size} members",
                size - needed + waiting.len()
            ));
        };
        if waiting.len() > needed
            && self.find(waiting, Means::Free).is_ok_and(|room| self.occupy(waiting, room).is_ok())
        {
            return Ok(());
        }
        let room = self.find(members, Means::Free).or_else(|shortfall| {
            self.find_victims(members)
                .ok_or_else(|| Shortfall { members: size, ..shortfall }.to_string())
        })?;
        self.occupy(members, room)
    }

    fn find_victims(&mut self, members: &[usize]) -> Option<Room> {
        let standings = || members.iter().map(|at| &self.pods[*at].workload.standing);
        let outranks = standings().all(|it| {
            self.planner.settled.lowest_priority.is_some_and(|lowest| it.priority > lowest)
        });
        let means = Means::of(
            &self.planner.cluster,
            members.iter().filter_map(|at| self.request(*at)),
            outranks,
        );
        let may_evict = standings().all(|it| !it.never_preempts);
        means.into_iter().filter(|_| may_evict).find_map(|means| self.find(members, means).ok())
    }

    fn find(&mut self, members: &[usize], means: Means) -> Result<Room, Shortfall> {
        self.planner.offer_all_nodes();
        let (mut shapes, mut seats) = (Vec::<(&Workload, _)>::new(), Vec::new());
        for Pod { workload, uid, .. } in members.iter().map(|at| &self.pods[*at]) {
            let Ok(request) = &workload.request else { continue };
            let is_alike = |other: &Workload| {
                std::ptr::eq(other, *workload)
                    || (&other.request, &other.needs, other.is_solitary)
                        == (&workload.request, &workload.needs, workload.is_solitary)
            };
            let shape =
                shapes.iter().position(|(other, _)| is_alike(other)).unwrap_or(shapes.len());
            if shape == shapes.len() {
                shapes.push((workload, self.planner.attempt(workload, request, None)));
            }
            seats.push(Member { uid, request, shape, is_solitary: workload.is_solitary });
        }
        let shape_of: Vec<_> = seats.iter().map(|it| it.shape).collect();
        let Planner { nodes, cluster, settled, policy, .. } = &mut self.planner;
        let (nodes, workloads) = (&*nodes, || members.iter().map(|at| self.pods[*at].workload));
        let is_open = |at: usize, name: &str, _: &NodeAccount| {
            nodes.get(name).is_some_and(|host| shapes[shape_of[at]].1.may_open(host))
        };
        let domains =
            |name: &str| self.topology.iter().map(|key| nodes.get(name)?.label(key)).collect();
        let group = Group {
            members: seats,
            priority: workloads().map(|it| it.standing.priority).min().unwrap_or(0),
            policy: *policy,
            is_open: &is_open,
            nodes: None,
            counts_host: true,
            anchors: workloads().take(1).flat_map(|it| settled.gang_nodes(it)).collect(),
            domains: &domains,
        };
        room::find(cluster, &group, settled, means)
    }

    /// As kube-scheduler then checks each member against those before it. Nobody is evicted unless all pass.
    fn occupy(
        &mut self,
        members: &[usize],
        Room { seats, victims, .. }: Room,
    ) -> Result<(), String> {
        let pods: Vec<_> = members
            .iter()
            .filter_map(|at| Some((*at, self.pods[*at].uid.clone(), self.request(*at)?)))
            .collect();
        for ((_, uid, request), seat) in pods.iter().zip(&seats) {
            self.planner.cluster.hold(uid, &seat.placement.node, seat.placement.holder(request));
        }
        // A node's free amounts stop at zero, so the victims' part must be back before it is taken.
        victims.iter().for_each(|uid| self.planner.lend(uid, true));
        let mut outcomes = Vec::new();
        for ((at, uid, request), seat) in pods.iter().zip(seats) {
            let (workload, planned) = (self.pods[*at].workload, seat.placement);
            let attempt = self.planner.attempt(workload, request, None);
            let stands =
                self.planner.nodes.get(&planned.node).is_some_and(|host| attempt.may_open(host));
            if !stands || request.is_empty() {
                self.planner.cluster.release(uid);
            }
            let placed = if stands {
                Some((planned.node, planned.assignment))
            } else {
                self.planner.place(&attempt, uid)
            };
            let Some((node, assignment)) = placed else {
                let reason = format!(
                    "{} of {} fit; for the next, {}",
                    outcomes.len(),
                    pods.len(),
                    self.planner.reason(&attempt)
                );
                pods.iter().for_each(|(_, uid, _)| self.planner.remove(uid));
                victims.iter().for_each(|uid| self.planner.lend(uid, false));
                return Err(reason);
            };
            self.planner.settle(uid, workload, &node);
            outcomes.push((*at, (node, assignment)));
        }
        outcomes.into_iter().for_each(|(at, outcome)| self.pods[at].outcome = Some(Ok(outcome)));
        members.first().into_iter().for_each(|first| self.evict(&victims, *first));
        Ok(())
    }

    /// A workload's pod is made again, and takes the next turn.
    fn evict(&mut self, victims: &[Uid], beneficiary: usize) {
        let name = |pod: &Pod| format!("{}/{}", pod.workload.namespace, pod.name);
        let reason = format!("evicted to make room for {}", name(&self.pods[beneficiary]));
        for uid in victims {
            let Some(&at) = self.positions.get(uid) else { continue };
            self.planner.remove(uid);
            let victim = name(&self.pods[at]);
            self.pods[beneficiary].evicts.push(victim);
            match self.pods[at].workload.copies {
                Copies::Itself => self.leave(at, reason.clone()),
                _ => self.pods[at].outcome = None,
            }
            self.queue.push_front(at);
            self.refused.clear();
        }
    }
}
