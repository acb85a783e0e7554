use std::time::Duration;

use aliquot_cluster::labels::Labels;
use aliquot_cluster::node_selection::NodeTraits;
use aliquot_model::Host;

use super::*;
use crate::state::queue::Lookahead;

struct Fleet {
    scheduler: SchedulerState,
    names: Vec<String>,
    now: Instant,
}

impl Fleet {
    fn new(nodes: usize, sizes: &[u64]) -> Self {
        let (mut scheduler, now) = (SchedulerState::default(), Instant::now());
        let names: Vec<_> = (0..nodes).map(|at| format!("n{at:03}")).collect();
        for name in &names {
            scheduler.observe_node(name, Ok(cards(sizes)), NodeReport::default(), now);
            let labels = Labels::new([("name", &**name)]);
            scheduler.observe_traits(name, Some(NodeTraits { labels, taints: Vec::new() }));
        }
        Self { scheduler, names, now }
    }

    /// Of one card each. Every queued pod is given a head start, once the first has come to filter.
    fn small(nodes: usize, pods: &[PendingPod]) -> Self {
        let mut fleet = Self::new(nodes, &[10]);
        fleet.scheduler.queue.lookahead = Lookahead { fewest_nodes: 0, lead: 0, reach: 9 };
        let first = ranked("first", 99, whole(2));
        fleet.show([&first].into_iter().chain(pods));
        assert!(fleet.filter(&first, None).is_err());
        fleet
    }

    fn show<'a>(&mut self, pods: impl IntoIterator<Item = &'a PendingPod>) {
        for pod in pods {
            self.scheduler.observe_pod(&pod.meta.pod.uid, PodState::Unbound(pod.clone()), self.now);
        }
    }

    fn head_starts(&mut self) -> Vec<(String, String)> {
        let due = std::iter::from_fn(|| self.scheduler.next_head_start(self.now));
        due.map(|it| (it.pod.name, it.node)).collect()
    }

    fn filter(&mut self, pod: &PendingPod, only: Option<&str>) -> Result<String, Vec<Rejection>> {
        let nodes = self.names.iter().map(String::as_str);
        let nodes: Vec<_> = nodes.filter(|it| only.is_none_or(|only| only == *it)).collect();
        self.scheduler.filter(pod.clone(), &nodes, self.now).map(|mut it| it.remove(0))
    }

    fn run(&mut self, pod: &PendingPod, only: Option<&str>) -> (String, Assignment) {
        let (uid, node) = (&pod.meta.pod.uid, self.filter(pod, only).unwrap());
        let assignment = self.scheduler.bind(uid, &node, self.now).unwrap();
        self.scheduler.observe_pod(uid, assigned(pod, &node, assignment.clone()), self.now);
        (node, assignment)
    }
}

fn named(pod: &PendingPod, node: &str) -> PendingPod {
    let mut pod = pod.clone();
    pod.nomination.field = Some(node.into());
    pod
}

fn wholes<const N: usize>(names: [&str; N]) -> [PendingPod; N] {
    names.map(|name| pending(name, app(whole(1))))
}

fn pairs(all: &[(&str, &str)]) -> Vec<(String, String)> {
    all.iter().map(|(pod, node)| ((*pod).into(), (*node).into())).collect()
}

/// As kube-scheduler would. Returns how many pods had a head start, and the cards that are in use.
fn burst(nodes: usize, count: usize) -> (usize, usize) {
    let (mut fleet, mut random) = (Fleet::new(nodes, &[100; 4]), fastrand::Rng::with_seed(1));
    let any = |at| pending(&format!("p{at}"), app(share(random.u64(10..70), 0)));
    let pods: Vec<_> = (0..count).map(any).collect();
    fleet.show(&pods);
    let (mut given, mut used) =
        (std::collections::HashMap::new(), std::collections::HashSet::new());
    for pod in &pods {
        let (node, assignment) = match given.get(&pod.meta.pod.name).map(String::as_str) {
            Some(node) => fleet.run(&named(pod, node), Some(node)),
            None => fleet.run(pod, None),
        };
        used.insert((node, assignment.containers["c0"][0].id.clone()));
        given.extend(fleet.head_starts());
    }
    (given.len(), used.len())
}

#[test]
fn only_a_long_queue_in_a_large_cluster_costs_writes_and_it_is_packed_as_tightly() {
    let ((given, cards), (given_if_small, cards_without)) = (burst(500, 600), burst(499, 600));
    assert_eq!((given, given_if_small, burst(500, 33).0), (600 - 33, 0, 0));
    assert!(cards <= cards_without + 1, "{cards} cards, and {cards_without} with no head starts");
}

#[test]
fn none_is_given_while_kube_scheduler_is_not_at_work() {
    let mut fleet = Fleet::small(2, &wholes(["a"]));
    fleet.now += Duration::from_secs(2);
    assert_eq!(fleet.head_starts(), []);
}

#[test]
fn they_go_by_priority_and_arrival_and_pass_by_pods_that_are_not_in_the_queue() {
    let [mut late, mut gated, mut parked, mut foreign, early] =
        wholes(["a-late", "gated", "parked", "foreign", "z-early"]);
    (gated.is_gated, parked.parked, foreign.is_foreign) = (true, true, true);
    late.selection.as_mut().unwrap().selector = [("name".into(), "n004".into())].into();
    let high = ranked("high", 1, whole(1));
    let mut fleet = Fleet::small(5, &[gated.clone(), parked, foreign, early, late, high]);
    assert_eq!(
        fleet.head_starts(),
        pairs(&[("high", "n000"), ("z-early", "n001"), ("a-late", "n004")])
    );
    fleet.show([&PendingPod { is_gated: false, ..gated }]);
    assert_eq!(fleet.head_starts(), pairs(&[("gated", "n002")]));
}

#[test]
fn no_pod_overtakes_one_whose_node_cannot_be_foreseen() {
    let changes: [fn(&mut PendingPod); 5] = [
        |it| it.has_preferences = true,
        |it| it.depends_on_neighbours = true,
        |it| it.meta.gang = gang("g", 2, whole(1)).remove(0).meta.gang,
        |it| it.request = app(whole(2)),
        |it| it.request.host.millicores = 2000,
    ];
    for change in changes {
        let mut pods = wholes(["a", "b", "c"]);
        change(&mut pods[1]);
        let mut fleet = Fleet::small(3, &pods);
        for name in &fleet.names {
            fleet
                .scheduler
                .observe_allocatable(name, Some(Host { millicores: 1000, ..Host::AMPLE }));
        }
        assert_eq!(fleet.head_starts(), pairs(&[("a", "n000")]));
        drop(fleet.filter(&pods[1], None));
        assert_eq!(fleet.head_starts().len(), 1);
    }
}

#[test]
fn a_pod_whose_node_kube_scheduler_refuses_still_comes_before_those_behind_it() {
    let [a, b] = wholes(["a", "b"]);
    let mut fleet = Fleet::small(2, &[a.clone(), b.clone()]);
    assert_eq!(fleet.head_starts(), pairs(&[("a", "n000"), ("b", "n001")]));
    assert_eq!(fleet.run(&named(&a, "n000"), Some("n001")).0, "n001");
    assert!(fleet.filter(&named(&b, "n001"), Some("n001")).is_err());
    assert_eq!(fleet.run(&named(&b, "n001"), None).0, "n000");
}

#[test]
fn they_stop_for_a_controller_whose_guesses_are_mostly_wrong() {
    for (is_right, owner, given) in [(true, "one", 1), (false, "one", 0), (false, "other", 1)] {
        let [mut a, mut b] = wholes(["a", "b"]);
        (a.meta.controller, b.meta.controller) = (Some(uid("one")), Some(uid(owner)));
        let mut fleet = Fleet::small(3, std::slice::from_ref(&a));
        assert_eq!(fleet.head_starts(), pairs(&[("a", "n000")]));
        fleet.run(&named(&a, "n000"), Some(if is_right { "n000" } else { "n001" }));
        fleet.show([&b]);
        assert_eq!(fleet.head_starts().len(), given);
    }
}

#[test]
fn a_new_leader_evicts_nobody_on_the_node_of_a_head_start_while_another_has_room() {
    for (nodes, victims) in [(2, 0), (1, 1)] {
        let (mut fleet, high) =
            (Fleet::small(nodes, &[]), named(&ranked("high", 5, whole(1)), "n000"));
        fleet.run(&wholes(["low"])[0], Some("n000"));
        fleet.show([&high]);
        assert!(fleet.filter(&high, Some("n000")).is_err());
        assert_eq!(fleet.filter(&high, None).is_ok(), victims == 0);
        assert_eq!(evicted(&mut fleet.scheduler, fleet.now).len(), victims);
    }
}

#[test]
fn a_pod_that_kube_scheduler_puts_aside_by_itself_keeps_neither_its_room_nor_its_nomination() {
    let [a, b] = wholes(["a", "b"]);
    let mut fleet = Fleet::small(1, std::slice::from_ref(&a));
    assert_eq!(fleet.head_starts(), pairs(&[("a", "n000")]));
    fleet.show([&named(&a, "n000")]);
    assert_eq!(fleet.scheduler.actions(fleet.now), []);
    fleet.show([&PendingPod { parked: true, ..named(&a, "n000") }]);
    assert_eq!(fleet.scheduler.actions(fleet.now), [Action::ClearNomination(a.meta.pod)]);
    assert!(fleet.filter(&PendingPod { parked: true, ..b }, None).is_ok());
}
