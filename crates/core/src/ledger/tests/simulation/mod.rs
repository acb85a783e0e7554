//! The real ledger in a seeded world of lost, late and repeated watch events, writes that fail or
//! whose outcome is unknown, and changes of leader. Now and then the faults stop, and all must settle.

mod cluster;
mod replica;

use cluster::{Cluster, NODES, Pod, QUOTA};
use fastrand::Rng;
use replica::{Replica, Write};

use super::*;
use crate::fixtures::pod;
use crate::inventory::Health;
use crate::request::Role;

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
}

/// What a run has been through.
#[derive(Debug, Default)]
struct Tally {
    started: usize,
    assigned_late: usize,
    preempted: usize,
    overbooked: usize,
    unknown_writes: usize,
    leaders: usize,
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
        request.tenant.namespace = namespace.into();
        let mut applicant = applicant(&self.cluster.logs[0].len().to_string(), request);
        (applicant.has_preferences, applicant.may_preempt) =
            (random.u8(..4) == 0, random.u8(..5) > 0);
        let standing = &mut applicant.standing;
        (standing.priority, standing.pod.namespace) = (random.i32(0..4), namespace.into());
        if namespace == "free" && random.bool() {
            standing.labels = crate::requirement::Labels::new([("guarded", "")]);
        }
        let node = random.choice(NODES).filter(|_| random.u8(..6) == 0);
        Pod::new(applicant, node.map(|(name, _)| name.into()))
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
            0..90 if cluster.pods.len() < MOST_PODS => {
                let pod = self.any_pod();
                let uid = &pod.applicant.standing.pod.uid;
                self.leader.active.insert(uid.clone());
                if let Some((deposed, _)) = &mut self.deposed {
                    deposed.active.insert(uid.clone());
                }
                self.cluster.create(pod);
            }
            0..140 => {
                let doomed = random.choice(cluster.pods.keys()).cloned();
                doomed.iter().for_each(|uid| cluster.delete(uid));
            }
            140..420 => drop((0..random.u8(1..6)).all(|_| replica.deliver(kind, cluster, now))),
            420..430 => {
                replica.cursors[kind] = replica.cursors[kind].saturating_sub(random.usize(..20))
            }
            430..445 => {
                replica.cursors[kind] = cluster.logs[kind].len();
                cluster.list(kind, &mut replica.ledger, now);
            }
            445..630 => {
                let uid = random.choice(&replica.active).cloned();
                uid.iter().for_each(|uid| replica.filter(uid, cluster, now));
            }
            630..750 => {
                let Some(uid) = random.choice(replica.chosen.keys()).cloned() else { return };
                let Some(write) = replica.bind(&uid, now) else { return };
                if !self.send(write) && !is_deposed && self.random.bool() {
                    self.leader.read_back(&uid, &self.cluster, now);
                }
            }
            750..850 => self.upkeep(is_deposed, true),
            850..940 => self.sync(node),
            940..965 if !self.in_flight.is_empty() => {
                let (write, _) = self.in_flight.swap_remove(random.usize(..self.in_flight.len()));
                if random.bool() {
                    write.land(cluster);
                }
            }
            965..972 => cluster.set_budget(random.usize(..3)),
            972..979 => cluster.edit_node(node, |node| node.has_agent = random.u8(..4) > 0),
            979..986 => cluster.edit_node(node, |node| match random.bool() {
                true => node.inventory.devices[0].fail(String::new()),
                false => node.inventory.devices[0].health = Health::Healthy,
            }),
            986..993 => self.now += Duration::from_secs(random.u64(..100)),
            993.. if self.has_failover => {
                let old = std::mem::replace(&mut self.leader, Replica::take_over(cluster, now));
                self.deposed = random.bool().then_some((old, now + DEPOSED_LIFE));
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
        self.in_flight.retain(|(_, until)| *until > self.now);
        self.deposed.take_if(|(_, until)| *until <= self.now);
    }

    fn sync(&mut self, node: &'static str) {
        let started = |cluster: &Cluster| cluster.pods.values().filter(|it| it.has_started).count();
        let before = started(&self.cluster);
        self.cluster.sync(node, self.omitted != Some(Omitted::TheNodesCheck));
        self.tally.started += started(&self.cluster).saturating_sub(before);
    }

    fn upkeep(&mut self, is_deposed: bool, is_faulty: bool) {
        let deposed = self.deposed.as_mut().filter(|_| is_deposed);
        let replica = deposed.map_or(&mut self.leader, |(replica, _)| replica);
        let mut writes = Vec::new();
        for chore in replica.ledger.chores(self.now) {
            match &chore {
                _ if is_faulty && self.random.u8(..8) == 0 => continue,
                Chore::ReadBack(_) if self.omitted == Some(Omitted::ReadingBack) => continue,
                Chore::Assign { .. } => self.tally.assigned_late += 1,
                Chore::Preempt { victims, .. } => self.tally.preempted += victims.len(),
                Chore::EvictOverbooked(_) => self.tally.overbooked += 1,
                Chore::ReadBack(_) | Chore::Explain { .. } | Chore::UndoOverQuota { .. } => {}
            }
            writes.extend(replica.perform(chore, &mut self.cluster, self.now));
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

    /// Runs with no faults, and with no pods coming or going, until nothing has changed for long.
    fn calm(&mut self) -> Result<(), String> {
        self.pass(WRITE_LIFE);
        NODES.iter().for_each(|(name, _)| self.cluster.edit_node(name, |it| it.has_agent = true));
        let (began, mut changed) = (self.now, self.now);
        while self.now < changed + 2 * WRITE_SETTLED {
            if self.now > began + 40 * WRITE_SETTLED {
                return Err(format!("it never settles: {:?}", self.check_rest()));
            }
            let (now, events) = (self.now, self.cluster.logs.each_ref().map(Vec::len));
            (0..3).for_each(|kind| while self.leader.deliver(kind, &self.cluster, now) {});
            self.upkeep(false, false);
            for uid in self.leader.active.clone() {
                self.leader.filter(&uid, &mut self.cluster, now);
            }
            for uid in self.leader.chosen.clone().keys() {
                self.leader.bind(uid, now).map(|write| write.land(&mut self.cluster));
            }
            NODES.iter().for_each(|(name, _)| self.sync(name));
            self.check_cards()?;
            let is_quiet = events == self.cluster.logs.each_ref().map(Vec::len);
            changed = if is_quiet { changed } else { now };
            self.pass(Duration::from_secs(if is_quiet { 11 } else { 1 }));
        }
        self.check_rest()
    }

    fn check_cards(&self) -> Result<(), String> {
        // With one leader there is no excuse even for a pod that never starts.
        if let Some(card) = self.cluster.overbooked(|pod| pod.has_started || !self.has_failover) {
            return Err(format!("{card:?} is overbooked"));
        }
        if !self.has_failover && self.cluster.spent_of_quota() > QUOTA {
            return Err("the quota is exceeded".into());
        }
        Ok(())
    }

    fn check_rest(&self) -> Result<(), String> {
        let mut fresh = self.cluster.rebuilt(self.now);
        let leak =
            (self.leader.ledger.books() != fresh.books()).then(|| "a share has leaked".to_owned());
        let is_work = |chore: &Chore| !matches!(chore, Chore::Explain { .. });
        let mut undone =
            fresh.chores(self.now).into_iter().find(is_work).map(|it| format!("{it:?}"));
        for (uid, pod) in self.cluster.pods.iter().filter(|(_, pod)| !pod.has_started) {
            let nodes = NODES.map(|(name, _)| name);
            let verdict = fresh.filter(pod.applicant.clone(), &nodes, self.now);
            let has_room = verdict.map_or_else(|all| all.contains(&Rejection::Nominated), |_| true);
            if has_room || pod.assignment.is_some() {
                undone = undone.or(Some(format!("{:?}", self.leader.ledger.waiters.get(uid))));
            }
        }
        let undone = undone.map(|what| format!("a pod that fits still waits: {what}"));
        leak.into_iter().chain(undone).reduce(|one, other| one + "; " + &other).map_or(Ok(()), Err)
    }
}

fn run(seed: u64, has_failover: bool, omitted: Option<Omitted>) -> Result<Tally, String> {
    let (now, cluster) = (Instant::now(), Cluster::new());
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
    Ok(world.tally)
}

#[test]
fn through_changes_of_leader_no_overbooked_pod_starts_no_share_leaks_and_all_that_fit_are_placed() {
    let tally = run(1, true, None).unwrap();
    let Tally { started, assigned_late, preempted, overbooked, unknown_writes, leaders } = tally;
    let counts = [started, assigned_late, preempted, overbooked, unknown_writes, leaders];
    assert!(counts.iter().all(|count| *count >= 10), "the run shows too little: {tally:?}");
}

#[test]
fn one_leader_never_overbooks_a_card_or_a_quota_at_all() {
    let tally = run(2, false, None).unwrap();
    assert!(tally.started > 1000 && tally.overbooked == 0, "{tally:?}");
}

#[test]
fn each_check_can_fail() {
    let cases = [
        (Omitted::TheNodesCheck, "is overbooked"),
        (Omitted::ReadingBack, "a share has leaked"),
        (Omitted::Waking, "a pod that fits still waits"),
    ];
    for (omitted, flaw) in cases {
        let found = run(1, true, Some(omitted)).unwrap_err();
        assert!(found.contains(flaw), "{flaw}: {found}");
    }
}

#[test]
#[ignore = "it takes minutes"]
fn many_seeds() {
    for seed in 0..300 {
        run(seed, seed % 2 == 0, None).unwrap();
    }
}
