//! Plays jobs that arrive, wait and end through the scheduler's state, beside a model of kube-scheduler.
//!
//! A job of more GPUs than a node has is a gang. The scheduler never learns how long a job will run.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use aliquot_cluster::gang::{Membership, Size};
use aliquot_cluster::pod_state::{PendingPod, PodMeta, PodRef, PodState};
use aliquot_model::{Config, NodeReport, Uid};
use aliquot_placement::Placement;
use aliquot_scheduler::state::rejection::Rejection;
use aliquot_scheduler::state::store::SchedulerState;

use crate::own::{self, Models};
use crate::run::inert;
use crate::trace::{Job, Node, Pod, WHOLE};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Discipline {
    /// The scheduler's own.
    Aliquot,
    /// No job is shown to the scheduler until all before it have started.
    InOrder,
}

/// When a job started, and the node of each of its pods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Start {
    pub time: u64,
    pub nodes: Vec<String>,
}

/// In hours.
#[derive(Debug, Default)]
pub struct Waits {
    pub jobs: usize,
    pub mean: f64,
    pub longest: f64,
}

/// The GPUs of the largest node, and so of a gang's pods.
pub fn pod_size(nodes: &[Node]) -> u32 {
    nodes.iter().map(|it| it.cards).max().unwrap_or(0).max(1)
}

/// Of the jobs that started, and whose GPUs `is_meant` accepts.
pub fn waits(jobs: &[Job], starts: &[Option<Start>], is_meant: impl Fn(u32) -> bool) -> Waits {
    let started = jobs.iter().zip(starts).filter(|(job, _)| is_meant(job.cards));
    let hours: Vec<_> = started
        .filter_map(|(job, it)| Some((it.as_ref()?.time - job.submitted) as f64 / 3600.0))
        .collect();
    let (jobs, longest) = (hours.len(), hours.iter().copied().fold(0.0, f64::max));
    Waits { jobs, mean: hours.iter().fold(0.0, |sum, it| sum + it) / jobs.max(1) as f64, longest }
}

/// One row for each job: `job_id,start_time,nodes`.
pub fn write_schedule(
    jobs: &[Job],
    starts: &[Option<Start>],
    file: impl io::Write,
) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(file);
    writer.write_record(["job_id", "start_time", "nodes"])?;
    for (job, start) in jobs.iter().zip(starts) {
        let (time, nodes) =
            start.as_ref().map(|it| (it.time.to_string(), it.nodes.join("|"))).unwrap_or_default();
        writer.write_record([inert(&job.id), time, inert(&nodes)])?;
    }
    writer.flush()
}

/// For each job, in the file's order. It is `None` for one that the nodes could never hold.
pub fn play(
    nodes: &[Node],
    jobs: &[Job],
    config: &Config,
    discipline: Discipline,
) -> Vec<Option<Start>> {
    let mut world = World::new(nodes, jobs, config);
    let mut by_time: Vec<_> =
        (0..jobs.len()).filter(|at| world.could_ever_hold(&jobs[*at])).collect();
    by_time.sort_by_key(|at| jobs[*at].submitted);
    let (mut coming, mut last) = (by_time.into_iter().enumerate().peekable(), None);
    loop {
        let may_come = |world: &World, last: Option<usize>| {
            discipline == Discipline::Aliquot || last.is_none_or(|at| world.starts[at].is_some())
        };
        while let Some((turn, at)) =
            coming.next_if(|(_, at)| jobs[*at].submitted <= world.time && may_come(&world, last))
        {
            world.submit(at, turn);
            last = Some(at);
        }
        let arrival =
            coming.peek().filter(|_| may_come(&world, last)).map(|(_, at)| jobs[*at].submitted);
        let others = [world.ends.first().map(|it| it.0), world.alarms.first().copied()];
        let Some(time) = others.into_iter().chain([arrival]).flatten().min() else {
            return world.starts;
        };
        world.pass_to(time);
    }
}

struct World<'a> {
    nodes: &'a [Node],
    names: Vec<&'a str>,
    models: Models,
    jobs: &'a [Job],
    scheduler: SchedulerState,
    patience: Option<Duration>,
    began: Instant,
    time: u64,
    /// The pods that wait, each with its job.
    pending: HashMap<Uid, (usize, PendingPod)>,
    /// Those whose bind is held until the rest of their gang has come.
    held: Vec<(Uid, String)>,
    /// By the time and the job.
    ends: BTreeSet<(u64, usize)>,
    /// When a job will have waited long enough for room to be kept.
    alarms: BTreeSet<u64>,
    starts: Vec<Option<Start>>,
}

impl<'a> World<'a> {
    fn new(nodes: &'a [Node], jobs: &'a [Job], config: &Config) -> Self {
        let (mut scheduler, models, began) =
            (SchedulerState::new(config), Models::of(nodes), Instant::now());
        for node in nodes {
            scheduler.observe_node(
                &node.name,
                Ok(models.inventory(node)),
                NodeReport::default(),
                began,
            );
            scheduler.observe_allocatable(&node.name, Some(own::allocatable(node)));
        }
        let (names, starts) =
            (nodes.iter().map(|it| it.name.as_str()).collect(), vec![None; jobs.len()]);
        let (patience, (time, pending, held, ends, alarms)) =
            (config.teams.patience(), Default::default());
        Self {
            nodes,
            names,
            models,
            jobs,
            scheduler,
            patience,
            began,
            time,
            pending,
            held,
            ends,
            alarms,
            starts,
        }
    }

    fn now(&self) -> Instant {
        self.began + Duration::from_secs(self.time)
    }

    /// The GPUs of each of its pods.
    fn pods_of(&self, job: &Job) -> impl Iterator<Item = u32> + use<> {
        let (size, cards) = (pod_size(self.nodes), job.cards);
        (0..cards.div_ceil(size)).map(move |at| size.min(cards - at * size))
    }

    fn could_ever_hold(&self, job: &Job) -> bool {
        let mut sizes: Vec<_> = self.nodes.iter().map(|it| it.cards).collect();
        sizes.sort_unstable_by_key(|it| std::cmp::Reverse(*it));
        self.pods_of(job)
            .enumerate()
            .all(|(at, cards)| sizes.get(at).is_some_and(|size| *size >= cards))
    }

    fn submit(&mut self, at: usize, turn: usize) {
        let (job, mut uids) = (&self.jobs[at], VecDeque::new());
        let size = self.pods_of(job).count();
        for (member, cards) in self.pods_of(job).enumerate() {
            let (name, models) = (format!("{at}-{member}"), Vec::new());
            let pod = Pod {
                name: name.clone(),
                millicores: 0,
                memory_mib: 0,
                cards,
                card_memory: None,
                compute: WHOLE,
                models,
            };
            let meta = PodMeta {
                created: turn.try_into().unwrap_or(i64::MAX),
                ends: true,
                gang: (size > 1)
                    .then(|| Membership { name: at.to_string(), size: Size::Given(size) }.into()),
                ..PodMeta::new(PodRef {
                    uid: Uid(name.as_str().into()),
                    namespace: String::new(),
                    name,
                })
            };
            let (uid, pending) =
                (meta.pod.uid.clone(), PendingPod::new(meta, self.models.request(&pod)));
            self.scheduler.observe_pod(&uid, PodState::Unbound(pending.clone()), self.now());
            self.pending.insert(uid.clone(), (at, pending));
            uids.push_back(uid);
        }
        self.try_pods(uids);
        let alarm =
            self.patience.filter(|_| self.starts[at].is_none()).map(|it| self.time + it.as_secs());
        self.alarms.extend(alarm);
    }

    fn pass_to(&mut self, time: u64) {
        self.time = time;
        self.alarms.remove(&time);
        while let Some((_, at)) = self.ends.first().copied().filter(|(end, _)| *end <= time) {
            self.ends.pop_first();
            for member in 0..self.starts[at].as_ref().map_or(0, |it| it.nodes.len()) {
                self.scheduler.observe_pod(
                    &Uid(format!("{at}-{member}").into()),
                    PodState::Absent,
                    self.now(),
                );
            }
        }
        // As the leader does, until nothing more comes of it. No pod here has the right to evict another.
        loop {
            self.scheduler.actions(self.now());
            let (round, waiting) = (self.scheduler.retry_round(self.now()), self.pending.len());
            self.try_pods(VecDeque::new());
            for pod in &round.pods {
                let is_woken = self.scheduler.offer(&pod.uid, &round.room, self.now());
                self.try_pods(is_woken.then(|| pod.uid.clone()).into_iter().collect());
            }
            if self.pending.len() == waiting && round.pods.is_empty() {
                return;
            }
        }
    }

    /// kube-scheduler's part, for these pods and for the members that are called meanwhile.
    fn try_pods(&mut self, mut queue: VecDeque<Uid>) {
        let now = self.now();
        queue.extend(self.scheduler.take_called().into_iter().map(|it| it.uid));
        while let Some(uid) = queue.pop_front() {
            let is_held = self.held.iter().any(|(held, _)| *held == uid);
            let Some((_, pod)) = self.pending.get(&uid).filter(|_| !is_held) else { continue };
            if let Some(node) = self
                .scheduler
                .filter(pod.clone(), &self.names, now)
                .ok()
                .and_then(|mut it| it.pop())
            {
                let has_all_come = self.scheduler.arrive(&uid, &node, now) != Err(Rejection::Held);
                self.held.push((uid, node));
                if has_all_come {
                    self.bind_held();
                }
            }
            queue.extend(self.scheduler.take_called().into_iter().map(|it| it.uid));
        }
    }

    fn bind_held(&mut self) {
        for (uid, node) in std::mem::take(&mut self.held) {
            let assignment = match self.scheduler.bind(&uid, &node, self.now()) {
                Ok(assignment) => assignment,
                Err(why) => {
                    self.held.extend((why == Rejection::Held).then_some((uid, node)));
                    continue;
                }
            };
            let Some((at, PendingPod { meta, request, .. })) = self.pending.remove(&uid) else {
                continue;
            };
            let meta = PodMeta { started: self.time.try_into().ok(), ..meta };
            let holder = Placement { node: node.clone(), assignment }.holder(&request);
            let start = self.starts[at].get_or_insert_default();
            start.time = self.time;
            start.nodes.push(node.clone());
            self.ends.insert((self.time + self.jobs[at].duration, at));
            self.scheduler.observe_pod(
                &uid,
                PodState::Assigned { node, holder, meta, request, mobility: None },
                self.now(),
            );
        }
    }
}
