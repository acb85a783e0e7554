use aliquot_cluster::elastic::MEMORY_LIMIT;
use aliquot_model::Mib;
use aliquot_usage::CardLimit;

use super::*;
use crate::container::usage::Held;
use crate::reconcile::state::Inspection;

/// `owner` has 12000 MiB of the card, and three borrowers 2000 each.
struct Card {
    state: State,
    now: Instant,
}

impl Card {
    fn new(forbidden: &[&str]) -> Self {
        let borrower = |(name, priority)| {
            let mut pod = Pod::clone(&pod(name, "a", 2000, true));
            pod.metadata
                .annotations
                .get_or_insert_default()
                .insert(MEMORY_LIMIT.into(), "9Gi".into());
            pod.spec.as_mut().unwrap().priority = Some(priority);
            Arc::new(pod)
        };
        let pods = [("near", 0), ("far", 0), ("ranked", 5)].map(borrower);
        let mut state = node(&[&pods[..], &[pod("owner", "a", 12000, true)]].concat());
        state.hardware.no_burst_namespaces = forbidden.iter().map(|it| (*it).into()).collect();
        state.inspected(Inspection::default(), Instant::now());
        let mut card = Self { state, now: Instant::now() };
        card.pass(0);
        card.pass(0);
        for (pod, used) in [("near", 3000), ("far", 6000), ("ranked", 9000)] {
            card.hold(pod, used, 0);
        }
        card
    }

    fn token(&self, pod: &str) -> Token {
        self.state.observed.node_pods.own().find(|it| &*it.pod.0 == pod).unwrap().token.clone()
    }

    fn hold(&mut self, pod: &str, used: u64, need: u64) {
        let held = Held { used: Mib(used), need: Mib(need) };
        self.state.observed.held.insert((self.token(pod), "a".into()), held);
    }

    fn limit(&self, pod: &str) -> &CardLimit {
        &self.state.observed.limits[&self.token(pod)].cards[0]
    }

    /// Returns the pods that must go, and how many are killed.
    fn pass(&mut self, seconds: u64) -> (Vec<String>, usize) {
        self.now += Duration::from_secs(seconds);
        let mut killed = 0;
        for action in reconcile(&mut self.state, self.now).0 {
            killed += usize::from(matches!(action, Action::Kill(_)));
            if let Action::File(FileAction::WriteSpec(token, spec)) = action {
                self.state.observed.specs.insert(token.clone());
                self.state.observed.limits.insert(token, spec.limits);
            }
        }
        let all = self.state.observed.node_pods.own();
        let condemned = all.filter(|it| self.state.loans.condemned.contains_key(&it.token));
        (condemned.map(|it| it.pod.to_string()).collect(), killed)
    }
}

#[test]
fn the_lowest_priority_goes_first_and_of_that_the_furthest_over_until_the_owner_has_enough() {
    for (need, victims) in
        [(0, &[][..]), (6000, &["far"]), (6001, &["far", "near"]), (9001, &["far", "ranked"])]
    {
        let mut card = Card::new(&[]);
        card.hold("owner", 12000, need);
        assert_eq!(card.pass(1).0, victims);
        assert_eq!(card.pass(1).0, victims, "one that is on its way out counts");
        assert_eq!(
            (card.limit("ranked").is_frozen, card.limit("ranked").burst_mib),
            (need > 0, Some(9216))
        );
        assert!(card.limit("owner").patience_seconds.is_some());
    }
}

#[test]
fn a_borrower_that_nobody_evicts_is_killed() {
    let mut card = Card::new(&[]);
    card.hold("owner", 12000, 1);
    assert_eq!([1, 19, 1].map(|seconds| card.pass(seconds).1), [0, 0, 1]);
    card.hold("owner", 12000, 0);
    card.hold("far", 300, 0);
    assert!(card.pass(1).0.is_empty(), "it is within its share again, and is not evicted as well");
}

#[test]
fn only_a_need_within_a_share_counts() {
    let mut card = Card::new(&[]);
    card.hold("near", 3000, 1000);
    assert!(card.pass(1).0.is_empty());
    card.hold("near", 2000, u64::MAX);
    assert_eq!(card.pass(1).0, ["far"]);
}

#[test]
fn nothing_is_lent_beside_a_container_that_could_not_wait_for_it() {
    let mut card = Card::new(&[]);
    let has_live_limiter = [(card.token("owner"), false)].into();
    card.state.inspected(Inspection { has_live_limiter, ..Inspection::default() }, card.now);
    assert_eq!(card.pass(1).0.len(), 3);
    assert!(card.limit("far").is_frozen);
}

#[test]
fn an_administrator_can_forbid_it() {
    for (namespace, limit) in [("other", Some(9216)), ("default", None), ("*", None)] {
        assert_eq!(Card::new(&[namespace]).limit("far").burst_mib, limit);
    }
}
