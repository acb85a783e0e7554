use std::collections::{BTreeMap, VecDeque};

use proptest::prelude::*;

use super::*;
use crate::fixtures::{any_request, app, cards, quota, seeded, share};
use crate::load::Load;
use crate::quota::Dimension;

fn unbound(name: &str, request: Request) -> Unbound {
    let pod = PodRef { uid: uid(name), namespace: "default".into(), name: name.into() };
    Unbound { pod, request, priority: 0, created: 0, parked: false, has_preferences: false }
}

fn uid(name: &str) -> PodUid {
    PodUid(name.into())
}

/// A ledger with the node `ash`, whose one card of 24000 is promised to `oak`.
fn with_oak_reserved(now: Instant) -> Ledger {
    let mut ledger = Ledger::default();
    ledger.observe_node("ash", Ok(cards(&[24000])));
    assert!(filters(&mut ledger, "oak", now));
    ledger.retry_round();
    ledger
}

fn filters(ledger: &mut Ledger, name: &str, now: Instant) -> bool {
    ledger.filter(unbound(name, app(share(20000, 0))), &["ash".into()], now).is_ok()
}

fn is_offered_room(ledger: &mut Ledger, name: &str) -> bool {
    let RetryRound { room, pods } = ledger.retry_round();
    pods.iter().any(|pod| pod.name == name && ledger.would_fit(&pod.uid, &room))
}

#[test]
fn a_reservation_keeps_others_out_until_it_expires() {
    let now = Instant::now();
    let mut ledger = with_oak_reserved(now);
    assert!(filters(&mut ledger, "oak", now), "a pod does not compete with itself");
    assert!(!filters(&mut ledger, "fir", now));
    assert!(ledger.sweep(now + RESERVATION_LIFE).is_empty());
    assert!(filters(&mut ledger, "fir", now + RESERVATION_LIFE));
    let late = ledger.bind(&uid("oak"), "ash", now + RESERVATION_LIFE);
    assert!(matches!(late, Err(Rejection::Misfit(_))), "{late:?}");
}

#[test]
fn a_pod_deleted_between_filter_and_bind_holds_nothing() {
    let now = Instant::now();
    let mut ledger = with_oak_reserved(now);
    ledger.observe_pod(&uid("oak"), PodState::Absent, now);
    assert_eq!(ledger.bind(&uid("oak"), "ash", now), Err(Rejection::NotWaiting));
    assert!(filters(&mut ledger, "fir", now));
}

#[test]
fn a_binding_of_unknown_outcome_is_kept_until_a_late_enough_read_shows_it_failed() {
    let now = Instant::now();
    let mut ledger = with_oak_reserved(now);
    ledger.bind(&uid("oak"), "ash", now).unwrap();
    let still_unbound = PodState::Unbound(unbound("oak", Request::default()));
    ledger.settle(&uid("oak"), &still_unbound, now);
    ledger.retain_pods(&HashSet::new(), now + RESERVATION_LIFE);
    let later = now + BINDING_SETTLED;
    assert_eq!(ledger.sweep(later).len(), 1);
    assert!(!filters(&mut ledger, "fir", later));
    ledger.settle(&uid("oak"), &still_unbound, later);
    assert!(filters(&mut ledger, "fir", later));
}

#[test]
fn freed_room_is_offered_to_refused_pods_by_priority() {
    let now = Instant::now();
    let mut ledger = with_oak_reserved(now);
    for (name, priority, memory) in [("elm", 0, 20000), ("hawk", 9, 20000), ("yew", 5, 30000)] {
        let pod = Unbound { priority, ..unbound(name, app(share(memory, 0))) };
        ledger.filter(pod, &["ash".into()], now).unwrap_err();
    }
    ledger.observe_pod(&uid("new"), PodState::Unbound(unbound("new", app(share(1, 0)))), now);
    assert!(ledger.retry_round().pods.is_empty(), "nothing has changed yet");

    ledger.observe_pod(&uid("oak"), PodState::Absent, now);
    let round = ledger.retry_round();
    let fits = round.pods.iter().map(|pod| (&*pod.name, ledger.would_fit(&pod.uid, &round.room)));
    assert_eq!(fits.collect::<Vec<_>>(), [("hawk", true), ("yew", false), ("elm", true)]);
}

#[test]
fn room_in_a_quota_is_offered_on_every_node() {
    let frees: [fn(&mut Ledger); 3] = [
        |ledger| ledger.observe_pod(&uid("oak"), PodState::Absent, Instant::now()),
        |ledger| ledger.observe_quota("", "team", quota(Dimension::Memory, 50000)),
        |ledger| ledger.retain_quotas(&HashSet::new()),
    ];
    for free in frees {
        let now = Instant::now();
        let mut ledger = with_oak_reserved(now);
        ledger.observe_node("birch", Ok(cards(&[30000])));
        ledger.observe_quota("", "team", quota(Dimension::Memory, 49999));
        ledger.filter(unbound("fir", app(share(30000, 0))), &["birch".into()], now).unwrap_err();
        assert!(!is_offered_room(&mut ledger, "fir"));
        free(&mut ledger);
        assert!(is_offered_room(&mut ledger, "fir"));
    }
}

#[test]
fn a_pod_with_preferences_gets_every_node_with_room_and_its_cards_at_bind() {
    let (now, nodes) = (Instant::now(), ["ash", "birch", "cedar"].map(String::from));
    let mut ledger = with_oak_reserved(now);
    ledger.observe_node("birch", Ok(cards(&[30000])));
    ledger.observe_node("cedar", Ok(cards(&[24000])));
    let choosy = |name| Unbound { has_preferences: true, ..unbound(name, app(share(20000, 0))) };
    for name in ["elm", "fir"] {
        assert_eq!(ledger.filter(choosy(name), &nodes, now).unwrap(), ["cedar", "birch"]);
    }
    assert!(ledger.bind(&uid("elm"), "birch", now).is_ok());
    assert!(matches!(ledger.bind(&uid("fir"), "birch", now), Err(Rejection::Misfit(_))));
    assert_eq!(ledger.filter(choosy("fir"), &nodes, now).unwrap(), ["cedar"]);
    assert!(ledger.filter(choosy("yew"), &nodes, now).is_err(), "the only node is reserved");
}

#[derive(Clone, Debug)]
enum Step {
    Create(Request),
    Delete(prop::sample::Index),
    Filter(prop::sample::Index),
    /// The Binding lands at once, or hangs in flight.
    Bind(prop::sample::Index, bool),
    /// The oldest Binding in flight lands, or is lost.
    Resolve(bool),
    SetNode(usize, bool),
    Deliver,
    /// The watch loses its backlog, and lists afresh.
    Relist,
    Wait(u64),
}

fn any_step() -> impl Strategy<Value = Step> {
    let pod = any::<prop::sample::Index>;
    prop_oneof![
        4 => any_request().prop_map(Step::Create),
        1 => pod().prop_map(Step::Delete),
        6 => pod().prop_map(Step::Filter),
        6 => (pod(), any::<bool>()).prop_map(|(pod, lands)| Step::Bind(pod, lands)),
        2 => any::<bool>().prop_map(Step::Resolve),
        2 => (0..NODES.len(), prop::bool::weighted(0.8)).prop_map(|(at, up)| Step::SetNode(at, up)),
        6 => Just(Step::Deliver),
        1 => Just(Step::Relist),
        1 => (1..120u64).prop_map(Step::Wait),
    ]
}

const NODES: [(&str, &[u64]); 2] = [("ash", &[10, 10, 12]), ("birch", &[16, 8])];

/// Less than the cards have.
const QUOTA: u64 = 45;

enum Event {
    Pod(PodUid, PodState),
    Node(&'static str, Inventory),
}

/// An API server, a lagging watch and a kube-scheduler, around the real ledger.
struct World {
    now: Instant,
    ledger: Ledger,
    nodes: BTreeMap<&'static str, Inventory>,
    pods: BTreeMap<PodUid, PodState>,
    /// kube-scheduler's own view: it may try a pod that is long bound or gone.
    queue: Vec<(Unbound, Option<String>)>,
    backlog: VecDeque<Event>,
    in_flight: VecDeque<(PodUid, PodState)>,
}

impl World {
    fn new() -> Self {
        let (ledger, nodes, pods, queue, backlog, in_flight) = Default::default();
        let mut world =
            Self { now: Instant::now(), ledger, nodes, pods, queue, backlog, in_flight };
        for step in [Step::SetNode(0, true), Step::SetNode(1, true), Step::Relist] {
            world.take(step);
        }
        world
    }

    fn write(&mut self, uid: PodUid, state: PodState) {
        self.pods.insert(uid.clone(), state.clone());
        self.pods.retain(|_, state| *state != PodState::Absent);
        self.backlog.push_back(Event::Pod(uid, state));
    }

    fn land(&mut self, (uid, bound): (PodUid, PodState)) {
        if matches!(self.pods.get(&uid), Some(PodState::Unbound(_))) {
            self.write(uid, bound);
        }
    }

    fn list_into(&self, ledger: &mut Ledger) {
        ledger.observe_quota("", "team", quota(Dimension::Memory, QUOTA.into()));
        for (name, inventory) in &self.nodes {
            ledger.observe_node(name, Ok(inventory.clone()));
        }
        ledger.retain_nodes(&self.nodes.keys().map(ToString::to_string).collect());
        for (uid, state) in &self.pods {
            ledger.observe_pod(uid, state.clone(), self.now);
        }
        ledger.retain_pods(&self.pods.keys().cloned().collect(), self.now);
    }

    fn take(&mut self, step: Step) {
        self.now += Duration::from_millis(1);
        match step {
            Step::Create(request) => {
                let has_preferences = self.queue.len().is_multiple_of(3);
                let pod =
                    Unbound { has_preferences, ..unbound(&self.queue.len().to_string(), request) };
                self.queue.push((pod.clone(), None));
                self.write(pod.pod.uid.clone(), PodState::Unbound(pod));
            }
            Step::Delete(_) | Step::Filter(_) | Step::Bind(..) if self.queue.is_empty() => {}
            Step::Delete(pick) => {
                self.write(pick.get(&self.queue).0.pod.uid.clone(), PodState::Absent)
            }
            Step::Filter(pick) => {
                let (pod, node) = pick.get_mut(&mut self.queue);
                *node = self
                    .ledger
                    .filter(pod.clone(), &NODES.map(|(name, _)| name.into()), self.now)
                    .ok()
                    .and_then(|mut nodes| nodes.pop());
            }
            Step::Bind(pick, lands) => {
                let (pod, Some(node)) = pick.get(&self.queue).clone() else { return };
                let Ok(assignment) = self.ledger.bind(&pod.pod.uid, &node, self.now) else {
                    return;
                };
                let holding = Placement { node: node.clone(), assignment }.holding(&pod.request);
                let binding = (pod.pod.uid, PodState::Bound { node, holding });
                if lands { self.land(binding) } else { self.in_flight.push_back(binding) }
            }
            Step::Resolve(lands) => {
                self.in_flight
                    .pop_front()
                    .filter(|_| lands)
                    .into_iter()
                    .for_each(|it| self.land(it));
            }
            Step::SetNode(at, up) => {
                let (name, sizes) = NODES[at];
                let inventory = cards(if up { sizes } else { &[] });
                self.nodes.insert(name, inventory.clone());
                self.nodes.retain(|_, inventory| !inventory.devices.is_empty());
                self.backlog.push_back(Event::Node(name, inventory));
            }
            Step::Deliver => match self.backlog.pop_front() {
                Some(Event::Pod(uid, state)) => self.ledger.observe_pod(&uid, state, self.now),
                Some(Event::Node(name, inventory)) => self.ledger.observe_node(name, Ok(inventory)),
                None => {}
            },
            Step::Relist => {
                self.backlog.clear();
                let mut ledger = std::mem::take(&mut self.ledger);
                self.list_into(&mut ledger);
                self.ledger = ledger;
            }
            Step::Wait(seconds) => {
                // No request outlives the API server's timeout.
                while !self.in_flight.is_empty() {
                    self.take(Step::Resolve(seconds % 2 == 0));
                }
                self.now += Duration::from_secs(seconds);
                for pod in self.ledger.sweep(self.now) {
                    let state = self.pods.get(&pod.uid).unwrap_or(&PodState::Absent);
                    self.ledger.settle(&pod.uid, state, self.now);
                }
            }
        }
    }

    /// Judged on the API server's pods, which is what kubelets run, and on the books.
    fn assert_no_card_is_overbooked(&self) {
        let mut charged = 0;
        for (name, sizes) in NODES {
            for device in cards(sizes).devices {
                let mut others = Load::default();
                for state in self.pods.values() {
                    let PodState::Bound { node, holding: Holding::Cards(cards) } = state else {
                        continue;
                    };
                    let own = cards.footprint.on(&device.id);
                    if node == name && !own.is_idle() {
                        assert!(own.fits_beside(others, &device), "{name} {}", device.id);
                        others = others.plus(own);
                    }
                }
                charged += others.memory.0;
            }
        }
        assert!(charged <= QUOTA, "{charged}");
        for card in self.ledger.books().nodes().flat_map(|(_, book)| book.cards()) {
            assert!(card.load.fits_beside(Load::default(), &card.device), "{card:?}");
            assert!(card.load.slots <= card.device.slots, "{card:?}");
        }
    }

    /// Whenever the watch has caught up, only open promises may set the two apart.
    fn assert_books_equal_a_rebuild(&self) {
        let mut rebuilt = Ledger::default();
        self.list_into(&mut rebuilt);
        let mut books = self.ledger.books().clone();
        for (uid, _) in self.ledger.waiters.iter().filter(|(_, waiter)| waiter.promise.is_some()) {
            books.release(uid);
        }
        assert_eq!(books, rebuilt.books);
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn the_books_never_exceed_a_card_and_equal_a_rebuild(
        steps in prop::collection::vec(any_step(), 1..250),
    ) {
        let mut world = World::new();
        for step in steps {
            world.take(step);
            world.assert_no_card_is_overbooked();
            if world.backlog.is_empty() {
                world.assert_books_equal_a_rebuild();
            }
        }
        world.take(Step::Wait(BINDING_SETTLED.as_secs()));
        while !world.backlog.is_empty() {
            world.take(Step::Deliver);
        }
        world.assert_books_equal_a_rebuild();
        prop_assert!(world.ledger.waiters.values().all(|waiter| waiter.promise.is_none()));
    }
}
