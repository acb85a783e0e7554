use aliquot_cluster::claim::{self, Claimant, Unready};
use aliquot_cluster::rules::Rules;
use aliquot_model::{Config, Inventory};
use serde_json::{Value, from_value, json};

use super::*;
use crate::state::claims::ClaimWrite;
use crate::state::objects::{PodFacts, read_quota};
use crate::state::reservation::WRITE_SETTLED;

/// The state, and what the API server has.
struct World {
    state: SchedulerState,
    now: Instant,
    objects: std::collections::BTreeMap<String, Value>,
}

fn rules() -> Rules {
    let profiles = vec!["aliquot".into(), "aliquot-claims".into()];
    Rules::new(Config { profiles, ..Config::default() }).unwrap()
}

fn claim(name: &str, memory: u64) -> Value {
    let exactly = json!({"deviceClassName": "nvidia.aliquot.dev", "capacity": {"requests": {"memory": format!("{memory}Mi")}}});
    json!({"kind": "ResourceClaim", "metadata": {"name": name, "uid": name, "resourceVersion": "7"},
        "spec": {"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}}})
}

fn user(name: &str, claim: &str, priority: i32) -> Value {
    json!({"kind": "Pod", "metadata": {"name": name, "uid": name}, "spec": {"schedulerName": "aliquot-claims",
        "priority": priority, "containers": [], "resourceClaims": [{"name": "own", "resourceClaimName": claim}]}})
}

impl World {
    fn new(sizes: &[u64]) -> Self {
        let (state, now) = ash(sizes);
        Self { state, now, objects: Default::default() }
    }

    /// As the watch would show it.
    fn put(&mut self, object: Value) {
        let name = object["metadata"]["name"].as_str().unwrap().to_owned();
        self.objects.insert(name.clone(), object);
        self.show(&name);
    }

    fn show(&mut self, name: &str) {
        let object = self.objects[name].clone();
        if object["kind"] == "Pod" {
            PodFacts::read(&rules(), &from_value(object).unwrap(), 0).tell(
                &uid(name),
                &mut self.state,
                self.now,
            );
        } else {
            let key = ("default".to_owned(), name.to_owned());
            self.state.observe_claim(&key, Some(from_value(object).unwrap()), self.now);
        }
    }

    fn end(&mut self, pod: &str) {
        PodFacts::GONE.tell(&uid(pod), &mut self.state, self.now);
    }

    fn filter(&mut self, pod: &str, nodes: &[&str]) -> Result<Vec<String>, String> {
        let claimant =
            Claimant::read(&rules().dialects, &from_value(self.objects[pod].clone()).unwrap());
        let pending =
            self.state.complete(claimant.unwrap().pending).map_err(|it| it.to_string())?;
        self.state.filter(pending, nodes, self.now).map_err(|all| all[0].to_string())
    }

    /// The writes land, and no watch has shown them yet.
    fn bind(&mut self, pod: &str) {
        let assignment = self.state.bind(&uid(pod), "ash", self.now).unwrap();
        for ClaimWrite { name, allocation, .. } in
            self.state.claim_writes(&uid(pod), "ash", &assignment).unwrap()
        {
            let status = &mut self.objects.get_mut(&name).unwrap()["status"];
            allocation.into_iter().for_each(|it| status["allocation"] = it);
            let before = status["reservedFor"].as_array().into_iter().flatten().cloned();
            status["reservedFor"] =
                before.chain([json!({"resource": "pods", "name": pod, "uid": pod})]).collect();
        }
        self.objects.get_mut(pod).unwrap()["spec"]["nodeName"] = "ash".into();
    }

    /// The pod has a claim of its own, named `POD-gpu`.
    fn submit(&mut self, pod: &str, memory: u64, priority: i32) -> Result<Vec<String>, String> {
        self.put(claim(&format!("{pod}-gpu"), memory));
        self.put(user(pod, &format!("{pod}-gpu"), priority));
        self.filter(pod, &["ash"])
    }

    fn start(&mut self, pod: &str, memory: u64, priority: i32) {
        self.submit(pod, memory, priority).unwrap();
        self.bind(pod);
        self.show(&format!("{pod}-gpu"));
        self.show(pod);
    }

    /// As kube-scheduler would, on the first card.
    fn allocate_elsewhere(&mut self, pod: &str, memory: u64) {
        let (mut claim, mut user) =
            (claim(&format!("{pod}-gpu"), memory), user(pod, &format!("{pod}-gpu"), 0));
        user["spec"]["schedulerName"] = "default-scheduler".into();
        self.put(claim.clone());
        self.put(user.clone());
        let result = json!({"driver": "gpu.aliquot.dev", "pool": "ash", "device": "0", "request": "gpu",
            "consumedCapacity": {"memory": format!("{memory}Mi"), "compute": "1"}});
        claim["status"] = json!({"allocation": {"devices": {"results": [result]}}, "reservedFor": [{"resource": "pods", "name": pod, "uid": pod}]});
        self.put(claim);
        assert!(self.booked() >= memory, "it counts before its pod is bound");
        user["spec"]["nodeName"] = "ash".into();
        self.put(user);
    }

    fn booked(&self) -> u64 {
        self.state.cluster().node("ash").unwrap().cards().iter().map(|it| it.load.memory.0).sum()
    }

    fn cap_memory(&mut self, mib: u64) {
        let quota = json!({"spec": {"hard": {"limits.nvidia.com/gpumem": mib.to_string()}}});
        self.state.observe_quota(
            "default",
            "cap",
            read_quota(&rules(), Some(&from_value(quota).unwrap())),
        );
    }
}

#[test]
fn a_claim_is_booked_once_whichever_watch_is_first_and_beside_limits() {
    for order in [["oak", "oak-gpu"], ["oak-gpu", "oak"]] {
        let mut world = World::new(&[10_000]);
        world.state.observe_pod(&uid("elm"), running("elm", 0, 0, 3000), world.now);
        world.submit("oak", 6000, 0).unwrap();
        world.bind("oak");
        for name in order {
            assert_eq!(world.booked(), 9000);
            world.show(name);
        }
        assert_eq!((world.booked(), world.state.waiters.len()), (9000, 0));
        assert!(world.submit("fir", 1001, 0).unwrap_err().contains("has 1000 MiB of memory free"));
        assert!(verdict(&mut world.state, ranked("yew", 0, share(1001, 0)), world.now).is_err());
        world.end("oak");
        assert_eq!(world.booked(), 3000);
    }
}

#[test]
fn a_new_leader_books_the_same_from_its_lists_in_any_order() {
    let mut old = World::new(&[10_000]);
    old.allocate_elsewhere("elm", 1000);
    old.start("oak", 6000, 0);
    for order in itertools::Itertools::permutations(
        ["ash", "oak", "oak-gpu", "elm", "elm-gpu"].into_iter(),
        5,
    ) {
        let mut new =
            World { state: SchedulerState::default(), objects: old.objects.clone(), ..old };
        for name in &order {
            match *name {
                "ash" => new.state.observe_node(
                    "ash",
                    Ok(cards(&[10_000])),
                    NodeReport::default(),
                    new.now,
                ),
                name => new.show(name),
            }
        }
        assert_eq!(new.state.cluster(), old.state.cluster(), "{order:?}");
    }
}

#[test]
fn a_pod_whose_claim_comes_late_is_called_once() {
    let mut world = World::new(&[10_000]);
    world.put(user("oak", "late", 0));
    assert_eq!(world.filter("oak", &["ash"]), Err(Unready::Missing("late".into()).to_string()));
    world.put(claim("late", 1000));
    assert_eq!(woken(&mut world.state, world.now), ["oak"]);
    world.show("oak");
    assert_eq!(woken(&mut world.state, world.now), [""; 0]);
}

#[test]
fn pods_that_share_a_claim_have_one_booking_and_one_node() {
    let mut world = World::new(&[10_000]);
    world.state.observe_node("box", Ok(cards(&[10_000])), NodeReport::default(), world.now);
    world.submit("oak", 6000, 0).unwrap();
    world.put(user("elm", "oak-gpu", 0));
    assert!(world.filter("elm", &["box"]).unwrap_err().contains("while another is placed"));
    world.bind("oak");
    ["oak-gpu", "oak"].into_iter().for_each(|it| world.show(it));
    assert_eq!(woken(&mut world.state, world.now), ["elm"]);
    assert!(world.filter("elm", &["box"]).unwrap_err().contains("has its devices on ash"));
    assert_eq!(world.filter("elm", &["box", "ash"]).unwrap(), ["ash"]);
    world.bind("elm");
    for name in ["elm", "oak-gpu"] {
        world.show(name);
        assert_eq!(world.booked(), 6000);
    }

    // To evict one of them would free nothing.
    assert!(world.submit("king", 5000, 9).is_err());
    assert_eq!(evicted(&mut world.state, world.now), [""; 0]);
    world.end("king");
    world.end("oak");
    assert_eq!(world.booked(), 6000);
    let mut claim = world.objects["oak-gpu"].clone();
    claim["status"]["reservedFor"].as_array_mut().unwrap().remove(0);
    world.put(claim);
    assert_eq!(world.state.cluster().holders().collect::<Vec<_>>(), [&uid("elm")]);

    // Its room is free now, so nobody may join it before it has been allocated anew.
    world.end("elm");
    world.put(user("fir", "oak-gpu", 0));
    assert_eq!((world.booked(), world.filter("fir", &["ash"]).is_err()), (0, true));
}

#[test]
fn claims_and_limits_preempt_each_other() {
    let mut world = World::new(&[10_000]);
    world.state.observe_pod(&uid("elm"), running("elm", 0, 0, 6000), world.now);
    world.submit("oak", 6000, 5).unwrap_err();
    assert_eq!(evicted(&mut world.state, world.now), ["elm"]);
    world.end("elm");
    world.start("oak", 6000, 5);
    verdict(&mut world.state, ranked("yew", 9, share(6000, 0)), world.now).unwrap_err();
    assert_eq!(evicted(&mut world.state, world.now), ["oak"]);
}

#[test]
fn a_gang_of_claims_gets_room_for_all_or_none() {
    for (size, booked) in [(9000, 0), (12_000, 12_000)] {
        let mut world = World::new(&[size]);
        for name in ["red-0", "red-1"] {
            let mut member = user(name, &format!("{name}-gpu"), 0);
            member["metadata"]["annotations"] =
                json!({"aliquot.dev/gang": "red", "aliquot.dev/gang-size": "2"});
            world.put(member);
        }
        world.put(claim("red-0-gpu", 6000));
        assert!(
            world.filter("red-0", &["ash"]).is_err() && world.booked() == 0,
            "a member has no claim yet"
        );
        world.put(claim("red-1-gpu", 6000));
        assert_eq!((world.filter("red-1", &["ash"]).is_ok(), world.booked()), (booked > 0, booked));
    }
}

#[test]
fn a_quota_holds_claims_whoever_allocates_them() {
    let mut world = World::new(&[10_000]);
    world.cap_memory(5000);
    world.start("oak", 3000, 0);
    assert!(world.submit("elm", 2001, 0).unwrap_err().contains("has 2000 MiB left"));
    let would_exceed = |world: &World, memory| {
        let mut spec = claim("", memory)["spec"].take();
        if memory == 0 {
            spec["devices"]["requests"][0]["exactly"]["capacity"].take();
        }
        let spec = from_value(spec).unwrap();
        let scope = &world.state.claims.claimant(&uid("oak")).unwrap().pending.request.scope;
        world
            .state
            .excess(scope, &claim::wanted(&spec), |it| world.state.smallest_card(it))
            .is_some()
    };
    assert_eq!([2000, 2001].map(|it| would_exceed(&world, it)), [false, true]);
    assert!(would_exceed(&world, 0), "with no amount it takes a whole card");

    let deleted = |world: &mut World| -> Vec<_> {
        let actions = world.state.actions(world.now).into_iter();
        actions
            .filter_map(|it| {
                if let Action::UndoOverQuota { pod, .. } = it { Some(pod.name) } else { None }
            })
            .collect()
    };
    world.allocate_elsewhere("fir", 2000);
    world.allocate_elsewhere("yew", 2);
    assert_eq!([deleted(&mut world), deleted(&mut world)], [vec!["yew"], vec![]]);
    assert_eq!(world.booked(), 5002, "it counts until it has ended");

    // A new leader does the same.
    let mut next = World { objects: world.objects.clone(), ..World::new(&[10_000]) };
    next.cap_memory(5000);
    world.objects.keys().for_each(|name| next.show(name));
    assert_eq!(deleted(&mut next), ["yew"]);
    world.end("yew");

    // One that is too large takes no later one with it, at once or while it ends.
    world.end("fir");
    world.allocate_elsewhere("big", 3000);
    world.allocate_elsewhere("ivy", 1000);
    assert_eq!(deleted(&mut world), ["big"]);
    world.allocate_elsewhere("rue", 1000);
    assert_eq!(deleted(&mut world), [""; 0]);
    world.end("big");
    world.cap_memory(1);
    assert_eq!(deleted(&mut world), [""; 0], "a lower quota evicts nobody");
}

#[test]
fn a_claim_whose_pod_was_never_bound_stays_booked_until_it_is_deallocated() {
    let mut world = World::new(&[10_000]);
    world.submit("oak", 6000, 0).unwrap();
    let unbound = world.objects["oak"].clone();
    world.bind("oak");
    world.put(unbound.clone());
    world.show("oak-gpu");
    world.now += WRITE_SETTLED;
    let read = PodFacts::read(&rules(), &from_value(unbound).unwrap(), 0).into_state();
    world.state.settle(&uid("oak"), &read, world.now);
    assert_eq!(world.state.cluster().holders().collect::<Vec<_>>(), [&uid("oak-gpu")]);
    assert_eq!(world.state.actions(world.now), []);

    assert_eq!(world.filter("oak", &["ash"]).unwrap(), ["ash"]);
    world.state.bind(&uid("oak"), "ash", world.now).unwrap();
    world.show("oak");
    assert_eq!(world.booked(), 6000, "its second reservation has no cards");
    world.now += WRITE_SETTLED;
    world.state.settle(&uid("oak"), &read, world.now);

    let action =
        Action::Deallocate { claim: ("default".into(), "oak-gpu".into()), version: "7".into() };
    assert_eq!(world.state.actions(world.now + WRITE_SETTLED), [action]);
    assert!(world.filter("oak", &["ash"]).unwrap_err().contains("released"));
    world.put(claim("oak-gpu", 6000));
    assert_eq!((world.booked(), world.filter("oak", &["ash"]).unwrap().len()), (0, 1));
}

#[test]
fn a_node_gets_claims_only_once_its_agent_serves_them() {
    let mut world = World::new(&[10_000]);
    world.state.observe_pod(&uid("agent"), PodState::Agent { node: "ash".into() }, world.now);
    let mut devices = cards(&[10_000]).devices;
    (devices[0].mode, devices[0].slots, devices[0].claims) = (aliquot_model::Mode::Dra, 0, 10);
    for serves_claims in [false, true] {
        let report = NodeReport { pod: Some(uid("agent")), serves_claims, ..NodeReport::default() };
        world.state.observe_node(
            "ash",
            Ok(Inventory { devices: devices.clone() }),
            report,
            world.now,
        );
        assert_eq!(world.submit("oak", 1000, 0).is_ok(), serves_claims);
    }
    let refusal = verdict(&mut world.state, ranked("elm", 0, share(1, 0)), world.now).unwrap_err();
    assert!(refusal.to_string().contains("is in dra mode"), "{refusal}");
}
