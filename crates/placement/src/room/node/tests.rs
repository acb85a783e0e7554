use aliquot_model::fixtures::{any_request, app, cards, seeded, share, whole};
use aliquot_model::{Assignment, Compute, Grant, Mib, Policy, Request, Share};
use proptest::prelude::*;

use super::*;
use crate::state::ClusterState;

const SIZES: [u64; 3] = [10, 10, 12];

/// A pod's card, memory and priority, and whether the one budget covers it.
type Holder = (usize, u64, i32, bool);

struct Node {
    cluster: ClusterState,
    holders: Vec<Holder>,
    uids: Vec<Uid>,
    budget: Budget,
}

impl Node {
    fn new(holders: &[Holder], allowed: usize) -> Self {
        let (inventory, mut cluster) = (cards(&SIZES), ClusterState::default());
        cluster.set_inventory("ash", Ok(inventory.clone()));
        let uids: Vec<_> = (0..holders.len()).map(|at| Uid(format!("{at:02}").into())).collect();
        for (uid, (card, memory, ..)) in uids.iter().zip(holders) {
            let device = &inventory.devices[*card];
            let own = Share { memory: Mib(*memory), compute: Compute(100), ..Share::whole(device) };
            let containers =
                [("c0".into(), vec![Grant { id: device.id.clone(), share: own }])].into();
            let placement = Placement { node: "ash".into(), assignment: Assignment { containers } };
            cluster.hold(uid, "ash", placement.holder(&app(share(*memory, 10))));
        }
        Self { cluster, holders: holders.to_vec(), uids, budget: Budget { allowed } }
    }

    fn victims(&self, request: &Request) -> Option<Vec<usize>> {
        let account = self.cluster.node("ash")?;
        let candidates =
            account.holders().zip(&self.holders).zip(0..).map(|(((uid, holder), it), created)| {
                let budgets = Vec::from_iter(it.3.then_some((&self.budget, 1)));
                Candidate { budgets, ..Candidate::new(uid, holder, Rank::Priority(it.2), created) }
            });
        let occupancy =
            Occupancy { candidates: candidates.collect(), ..Occupancy::new("ash", account) };
        let evictions = make_room(
            &mut Placer::new(request, Policy::default(), &self.cluster),
            &occupancy,
            None,
        )?;
        Some(evictions.victims.iter().map(|uid| uid.0.parse().unwrap()).sorted().collect())
    }

    /// Judged on a state from which the pods have really gone.
    fn will_do(&self, request: &Request, victims: &[usize]) -> bool {
        let mut cluster = self.cluster.clone();
        victims.iter().for_each(|at| drop(cluster.release(&self.uids[*at])));
        Placer::new(request, Policy::default(), &cluster).best(|_| true).is_some()
    }

    fn cost(&self, victims: &[usize]) -> (usize, Option<i32>, usize, i32) {
        let covered = victims.iter().filter(|at| self.holders[**at].3).count();
        let priorities = || victims.iter().map(|at| self.holders[*at].2);
        (
            covered.saturating_sub(self.budget.allowed),
            priorities().max(),
            victims.len(),
            priorities().sum(),
        )
    }
}

#[test]
fn the_lowest_go_first_then_the_fewest_then_the_youngest() {
    let full = |card, priority| (card, SIZES[card], priority, false);
    let half = |card, priority| (card, SIZES[card] / 2, priority, false);
    let cases: [(_, &[Holder], _, &[usize]); 5] = [
        (
            "two low before one high",
            &[full(0, 2), half(1, 1), half(1, 1), full(2, 2)],
            share(9, 0),
            &[1, 2],
        ),
        ("one before two", &[half(0, 1), half(0, 1), full(1, 1), full(2, 2)], share(9, 0), &[2]),
        ("the youngest", &[full(0, 1), full(1, 1), full(2, 1)], share(9, 0), &[2]),
        (
            "room on two cards is no room",
            &[half(0, 0), half(0, 3), half(1, 0), half(1, 3), full(2, 2)],
            share(9, 0),
            &[4],
        ),
        ("whole cards", &[half(0, 1), half(0, 1), full(1, 1), (2, 1, 1, false)], whole(2), &[2, 3]),
    ];
    for (case, holders, ask, victims) in cases {
        assert_eq!(Node::new(holders, 0).victims(&app(ask)).unwrap(), victims, "{case}");
    }
}

fn any_node() -> impl Strategy<Value = Node> {
    let holder = (0..SIZES.len(), 1..=6u64, 0..3, prop::bool::weighted(0.3));
    (prop::collection::vec(holder, 4..=10), 0..3usize)
        .prop_map(|(it, allowed)| Node::new(&it, allowed))
}

impl std::fmt::Debug for Node {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        (&self.holders, self.budget.allowed).fmt(f)
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn for_one_card_no_set_of_victims_is_cheaper(
        node in any_node(), memory in 5..=12u64, compute in prop::sample::select(&[0, 80, 100][..]),
    ) {
        let request = app(share(memory, compute));
        let sets = (0..node.holders.len()).powerset().filter(|it| node.will_do(&request, it));
        let victims = node.victims(&request);
        prop_assert!(victims.iter().all(|it| node.will_do(&request, it)));
        prop_assert_eq!(victims.map(|it| node.cost(&it)), sets.map(|it| node.cost(&it)).min());
    }

    #[test]
    fn for_any_pod_the_victims_make_room_and_none_is_spare(node in any_node(), request in any_request()) {
        let Some(victims) = node.victims(&request) else {
            prop_assert!(!node.will_do(&request, &Vec::from_iter(0..node.holders.len())));
            return Ok(());
        };
        let unguarded: Vec<_> = node.holders.iter().positions(|it| !it.3).collect();
        prop_assert!(node.cost(&victims).0 == 0 || !node.will_do(&request, &unguarded));
        prop_assert!(node.will_do(&request, &victims));
        for spared in &victims {
            let rest: Vec<_> = victims.iter().copied().filter(|it| it != spared).collect();
            prop_assert!(!node.will_do(&request, &rest));
        }
    }
}
