//! The real decisions of the scheduler and of three agents, in a seeded world of lost, late and
//! repeated watch events, writes that fail or whose outcome is unknown, changes of leader, and
//! restarts of agents and kubelets. Now and then the faults stop, and all must settle.

mod checks;
mod cluster;
mod node;
mod replica;
mod resizes;
mod teams;

use std::time::{Duration, Instant};

use aliquot_cluster::defrag::Goal;
use aliquot_cluster::elastic::ResizeState;
use aliquot_model::fixtures::pod;
use aliquot_model::{Health, Problem, Role};
use cluster::{Cluster, NODES, Pod, QUOTA};
use fastrand::Rng;
use replica::{Replica, Write};

use super::*;
use crate::state::rejection::Rejection;
use crate::state::reservation::WRITE_SETTLED;

const EVENTS: usize = 100_000;
const EVENTS_BETWEEN_CALMS: usize = 400;
const MOST_PODS: usize = 36;

/// No request outlives the API server's timeout, and no deposed leader its lease by much.
const WRITE_LIFE: Duration = Duration::from_secs(60);
const DEPOSED_LIFE: Duration = Duration::from_secs(10);

/// A part of the product that the world leaves undone, to show that the checks notice.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Omitted {
    TheNodesCheck,
    ReadingBack,
    Waking,
    EvictingHalfGangs,
    WaitingForTheAgent,
}

/// What a run has been through.
#[derive(Debug, Default)]
struct Tally {
    started: usize,
    head_starts: usize,
    assigned_late: usize,
    preempted: usize,
    overbooked: usize,
    unknown_writes: usize,
    leaders: usize,
    kubelet_restarts: usize,
    failed_on_nodes: usize,
    reclaimed: usize,
    moved: usize,
    of_half_gangs: usize,
    resized: usize,
    deferred: usize,
    refused: usize,
}

struct World {
    random: Rng,
    now: Instant,
    cluster: Cluster,
    leader: Replica,
    deposed: Option<(Replica, Instant)>,
    in_flight: Vec<(Write, Instant)>,
    has_failover: bool,
    omitted: Option<Omitted>,
    tally: Tally,
}

impl World {
    fn any_pod(&mut self) -> Pod {
        let random = &mut self.random;
        let mut ask = |role| {
            let compute = *random.choice(&[0, 0, 10, 30, 60, 100]).unwrap();
            (
                role,
                Ask {
                    count: 1 + u32::from(random.u8(..8) == 0),
                    ..share(random.u64(1..=9), compute)
                },
            )
        };
        let containers = [ask(Role::Init), ask(Role::App), ask(Role::App)];
        let mut request = pod(&containers[*random.choice(&[0, 1, 2, 2, 2, 2]).unwrap()..]);
        let namespace = *random.choice(&["capped", "free"]).unwrap();
        request.scope.namespace = namespace.into();
        let mut pending = pending(&self.cluster.logs[0].len().to_string(), request);
        (pending.has_preferences, pending.may_preempt) = (random.u8(..4) == 0, random.u8(..5) > 0);
        let meta = &mut pending.meta;
        (meta.priority, meta.pod.namespace) = (random.i32(0..4), namespace.into());
        if namespace == "free" && random.bool() {
            meta.labels = aliquot_cluster::labels::Labels::new([("guarded", "")]);
        }
        let node = random.choice(NODES).filter(|_| random.u8(..6) == 0);
        Pod::new(pending, node.map(|(name, _)| name.into()))
    }

    fn any_event(&mut self) {
        self.now += Duration::from_millis(self.random.u64(..40));
        let (now, (node, _)) = (self.now, self.random.choice(NODES).unwrap());
        let kind = *self.random.choice(&[0, 0, 0, 0, 1, 2]).unwrap();
        let is_deposed = self.deposed.is_some() && self.random.bool();
        let deposed = self.deposed.as_mut().filter(|_| is_deposed);
        let replica = deposed.map_or(&mut self.leader, |(replica, _)| replica);
        let (cluster, random) = (&mut self.cluster, &mut self.random);
        match random.u16(..1000) {
            60..120 if cluster.has_resizes => cluster.ask_for_any_size(random),
            0..90 if cluster.pods.len() < MOST_PODS => {
                let is_of_a_team = cluster.has_teams && random.u8(..4) > 0;
                let number = cluster.logs[0].len();
                let pods = if is_of_a_team {
                    teams::any_pods(random, number)
                } else {
                    vec![self.any_pod()]
                };
                for pod in pods {
                    self.cluster.remade.push(pod.pending.meta.pod.uid.clone());
                    self.cluster.create(pod);
                }
            }
            0..140 => {
                let doomed = random.choice(cluster.pods.keys()).cloned();
                // A gang is deleted whole, or has one member fail and be made again.
                let gang =
                    doomed.as_ref().and_then(|uid| cluster.pods[uid].pending.meta.gang.clone());
                if gang.is_some() && random.bool() {
                    let members =
                        cluster.pods.iter().filter(|(_, it)| it.pending.meta.gang == gang);
                    Vec::from_iter(members.map(|it| it.0.clone()))
                        .iter()
                        .for_each(|uid| cluster.delete(uid));
                } else if gang.is_some() {
                    doomed.iter().for_each(|uid| drop(cluster.remake(uid)));
                }
                let delete =
                    if random.u8(..4) == 0 { Cluster::delete_by_force } else { Cluster::delete };
                doomed.iter().for_each(|uid| delete(cluster, uid));
            }
            140..420 => drop((0..random.u8(1..6)).all(|_| replica.deliver(kind, cluster, now))),
            420..430 => {
                replica.cursors[kind] = replica.cursors[kind].saturating_sub(random.usize(..20))
            }
            430..445 => {
                replica.cursors[kind] = cluster.logs[kind].len();
                cluster.list(kind, &mut replica.scheduler, now);
            }
            445..630 => {
                let uid = random.choice(&replica.active).cloned();
                uid.iter().for_each(|uid| replica.filter(uid, cluster, now));
                self.tally.head_starts += replica.give_head_starts(cluster, now);
            }
            630..750 => {
                let Some(uid) = random.choice(replica.chosen.keys()).cloned() else { return };
                let Some(write) = replica.bind(&uid, now) else { return };
                if !self.send(write) && !is_deposed && self.random.bool() {
                    self.leader.read_back(&uid, &self.cluster, now);
                }
            }
            750 if cluster.has_teams => {
                let empty = Goal::Empty {
                    node: node.into(),
                    cards: vec![aliquot_model::DeviceId("0".into())],
                };
                replica
                    .scheduler
                    .defrag(if random.bool() { &empty } else { &Goal::StartWaitingPods }, now);
            }
            750..850 => self.upkeep(is_deposed, true),
            850..935 => self.sync(node, true),
            935..940 => {
                cluster.edit_node(node, node::Node::restart_kubelet);
                self.tally.kubelet_restarts += 1;
            }
            940..965 if !self.in_flight.is_empty() => {
                let (write, _) = self.in_flight.swap_remove(random.usize(..self.in_flight.len()));
                if random.bool() {
                    write.land(cluster);
                }
            }
            965..972 => cluster.set_budget(random.usize(..3)),
            972..979 => cluster.edit_node(node, |node| node.set_agent(random.u8(..4) > 0)),
            979..986 => cluster.edit_node(node, |node| match random.bool() {
                true => node.hardware.gpus[0].device.fail(Problem::without_remedy("")),
                false => node.hardware.gpus[0].device.health = Health::Healthy,
            }),
            986..993 => self.now += Duration::from_secs(random.u64(..100)),
            993.. if self.has_failover => {
                let old = std::mem::replace(&mut self.leader, Replica::take_over(cluster, now));
                self.deposed = (random.u8(..4) > 0).then_some((old, now + DEPOSED_LIFE));
                self.tally.leaders += 1;
            }
            _ => {}
        }
        self.pass(Duration::ZERO);
    }

    /// Returns whether it is known to have landed.
    fn send(&mut self, write: Write) -> bool {
        match self.random.u8(..10) {
            0 => {}
            1 => drop(write.land(&mut self.cluster)),
            2 | 3 => self.in_flight.push((write, self.now + WRITE_LIFE)),
            _ => return write.land(&mut self.cluster),
        }
        self.tally.unknown_writes += 1;
        false
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        for uid in std::mem::take(&mut self.cluster.remade) {
            self.deposed.iter_mut().for_each(|(it, _)| _ = it.active.insert(uid.clone()));
            self.leader.active.insert(uid);
        }
        self.in_flight.retain(|(_, until)| *until > self.now);
        self.deposed.take_if(|(_, until)| *until <= self.now);
    }

    fn sync(&mut self, node: &'static str, is_faulty: bool) {
        let (obeys_agent, faults) = (
            self.omitted != Some(Omitted::TheNodesCheck),
            node::Faults(is_faulty.then_some(&mut self.random)),
        );
        self.tally.started += self.cluster.sync(node, obeys_agent, self.now, faults);
        assert_eq!(
            self.cluster.uncapped(node).filter(|_| obeys_agent && !self.cluster.has_resizes),
            None,
            "it runs without its limits"
        );
    }

    fn upkeep(&mut self, is_deposed: bool, is_faulty: bool) {
        let deposed = self.deposed.as_mut().filter(|_| is_deposed);
        let replica = deposed.map_or(&mut self.leader, |(replica, _)| replica);
        let mut writes = Vec::new();
        self.cluster.audit_namespaces();
        for mut action in replica.scheduler.actions(self.now) {
            match &mut action {
                _ if is_faulty && self.random.u8(..8) == 0 => continue,
                Action::ReadBack(_) if self.omitted == Some(Omitted::ReadingBack) => continue,
                Action::Assign { .. } => self.tally.assigned_late += 1,
                Action::EvictFromHalfGang(_)
                    if self.omitted == Some(Omitted::EvictingHalfGangs) =>
                {
                    continue;
                }
                Action::Preempt { victims, reclaims: true, .. } => {
                    self.tally.reclaimed += victims.len()
                }
                Action::Preempt { victims, .. } => self.tally.preempted += victims.len(),
                Action::Move { pods, .. } => self.tally.moved += pods.len(),
                Action::EvictFromHalfGang(_) => self.tally.of_half_gangs += 1,
                Action::EvictOverbooked(_) => self.tally.overbooked += 1,
                Action::Resize(write) if self.omitted == Some(Omitted::WaitingForTheAgent) => {
                    write.assignment =
                        write.assignment.as_ref().map(aliquot_placement::resize::finish);
                }
                Action::Resize(write) => match write.status.state {
                    ResizeState::Done => {
                        self.tally.resized += usize::from(write.assignment.is_some())
                    }
                    ResizeState::Deferred => self.tally.deferred += 1,
                    ResizeState::Refused => self.tally.refused += 1,
                    ResizeState::Applying => {}
                },
                Action::ReadBack(_)
                | Action::EvictBorrower(_)
                | Action::Deallocate { .. }
                | Action::ReadGangs(_)
                | Action::Explain { .. }
                | Action::ClearNomination(_)
                | Action::UndoOverQuota { .. } => {}
            }
            writes.extend(replica.perform(action, &mut self.cluster, self.now));
        }
        if self.omitted != Some(Omitted::Waking) {
            replica.offer_room(&self.cluster, self.now);
        }
        for write in writes {
            if is_faulty {
                self.send(write)
            } else {
                write.land(&mut self.cluster)
            };
        }
    }
}

fn run(seed: u64, has_failover: bool, omitted: Option<Omitted>) -> Result<Tally, String> {
    run_in(Cluster::new(false), seed, has_failover, omitted)
}

fn run_in(
    cluster: Cluster,
    seed: u64,
    has_failover: bool,
    omitted: Option<Omitted>,
) -> Result<Tally, String> {
    let now = Instant::now();
    let leader = Replica::take_over(&cluster, now);
    let (random, (deposed, in_flight, tally)) = (Rng::with_seed(seed), Default::default());
    let mut world =
        World { random, now, cluster, leader, deposed, in_flight, has_failover, omitted, tally };
    for event in 1..=EVENTS {
        world.any_event();
        let is_calm = event % EVENTS_BETWEEN_CALMS == 0;
        let checked =
            world.check_cards().and_then(|()| if is_calm { world.calm() } else { Ok(()) });
        checked.map_err(|flaw| format!("seed {seed}, event {event}: {flaw}"))?;
    }
    Ok(Tally {
        failed_on_nodes: world.cluster.nodes.values().map(|it| it.failed_writes).sum(),
        ..world.tally
    })
}

#[test]
fn through_changes_of_leader_no_overbooked_pod_starts_no_share_leaks_and_all_that_fit_are_placed() {
    let tally = run(1, true, None).unwrap();
    let Tally { started, assigned_late, preempted, overbooked, unknown_writes, leaders, .. } =
        tally;
    let counts = [
        started,
        assigned_late,
        preempted,
        overbooked,
        unknown_writes,
        leaders,
        tally.kubelet_restarts,
        tally.failed_on_nodes,
        tally.head_starts,
    ];
    assert!(counts.iter().all(|count| *count >= 10), "the run shows too little: {tally:?}");
}

#[test]
fn one_leader_never_overbooks_a_card_or_a_quota_at_all() {
    let tally = run(2, false, None).unwrap();
    assert!(tally.started > 1000 && tally.overbooked == 0, "{tally:?}");
}

#[test]
fn no_half_gang_outlasts_recovery_nobody_is_evicted_in_vain_and_no_two_teams_evict_each_other_for_ever()
 {
    let tally = run_in(Cluster::new(true), 3, true, None).unwrap();
    let counts =
        [tally.reclaimed, tally.preempted, tally.moved, tally.of_half_gangs, tally.leaders];
    assert!(counts.iter().all(|count| *count >= 10), "the run shows too little: {tally:?}");
}

fn with_resizes() -> Cluster {
    let mut cluster = Cluster::new(false);
    cluster.has_resizes = true;
    cluster
}

#[test]
fn through_resizes_no_cap_is_above_its_booking_and_each_wish_gets_a_true_answer() {
    for (seed, has_failover) in [(4, true), (5, false)] {
        let tally = run_in(with_resizes(), seed, has_failover, None).unwrap();
        let counts = [tally.resized, tally.deferred, tally.refused];
        assert!(counts.iter().all(|count| *count >= 100), "the run shows too little: {tally:?}");
    }
}

#[test]
fn each_check_can_fail() {
    let found = run_in(with_resizes(), 4, true, Some(Omitted::WaitingForTheAgent)).unwrap_err();
    assert!(found.contains("a cap above its booking"), "{found}");
    let cases = [
        (Omitted::TheNodesCheck, "is overbooked"),
        (Omitted::ReadingBack, "a share has leaked"),
        (Omitted::Waking, "a pod that fits still waits"),
    ];
    for (omitted, flaw) in cases {
        let found = run(1, true, Some(omitted)).unwrap_err();
        assert!(found.contains(flaw), "{flaw}: {found}");
    }
    for (omitted, flaw) in
        [(Omitted::EvictingHalfGangs, "half a gang"), (Omitted::Waking, "in vain")]
    {
        // Which check fails first depends on where the policy happens to put the pods.
        let found = |seed| run_in(Cluster::new(true), seed, true, Some(omitted)).unwrap_err();
        assert!((0..30).map(found).any(|it| it.contains(flaw)), "{flaw}");
    }
}

#[test]
#[ignore = "it takes minutes"]
fn many_seeds() {
    for seed in 0..300 {
        run(seed, seed % 2 == 0, None).unwrap();
    }
}

#[test]
#[ignore = "it takes minutes"]
fn many_seeds_with_teams() {
    for seed in 0..40 {
        run_in(Cluster::new(true), seed, seed % 2 == 1, None).unwrap();
    }
}

#[test]
#[ignore = "it takes minutes"]
fn many_seeds_with_resizes() {
    for seed in 0..40 {
        run_in(with_resizes(), seed, seed % 2 == 1, None).unwrap();
    }
}
