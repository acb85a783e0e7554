use std::collections::BTreeMap;

use aliquot_model::fixtures::{app, cards, guarantee, share, whole};
use aliquot_model::{
    Ask, Assignment, Compute, DeviceId, Dimension, Grant, Mib, Policy, Request, Share, Uid,
};
use itertools::Itertools;

use super::moves::Hindrance;
use super::*;
use crate::{ClusterState, Placement};

/// Each pod's name is `NAMESPACE-anything`. Those that have the same text after a `+` are a gang.
#[derive(Default)]
struct Pods {
    all: BTreeMap<Uid, (Request, i32, i64)>,
    budget: Option<Budget>,
}

impl Residents for Pods {
    fn resident(&self, uid: &Uid) -> Option<Resident> {
        self.all.get(uid).map(|it| Resident {
            priority: it.1,
            created: it.2,
            ..Resident::default()
        })
    }

    fn budgets(&self, _: &Uid) -> Vec<&Budget> {
        self.budget.iter().collect()
    }

    fn gang(&self, pod: &Uid) -> Option<usize> {
        Some(pod.0.split_once('+')?.1.bytes().next()?.into())
    }

    fn members(&self, pod: &Uid) -> Option<(Vec<&Uid>, usize)> {
        let (_, name) = pod.0.split_once('+')?;
        let members =
            self.all.keys().filter(|it| it.0.split_once('+').is_some_and(|it| it.1 == name));
        Some((members.collect(), usize::MAX))
    }

    fn mover(&self, pod: &Uid) -> Option<Mover<'_>> {
        let (request, _, created) = self.all.get(pod).filter(|_| !pod.0.ends_with("fixed"))?;
        Some(Mover { request, shape: (*created).try_into().unwrap(), is_tied: false })
    }

    fn may_move(&self, _: &Uid, _: &str) -> bool {
        true
    }
}

#[derive(Default)]
struct Fleet {
    cluster: ClusterState,
    pods: Pods,
}

fn of(namespace: &str, ask: Ask) -> Request {
    let mut request = app(ask);
    request.scope.namespace = namespace.into();
    request
}

impl Fleet {
    /// Each node is `ZONE.RACK.NAME`, with so many cards of 10 MiB.
    fn new(nodes: &[(&str, usize)]) -> Self {
        let mut fleet = Self::default();
        nodes.iter().for_each(|(name, count)| {
            _ = fleet.cluster.set_inventory(name, Ok(cards(&vec![10; *count])))
        });
        fleet
    }

    /// Each is a name, a node, a card, its memory and its priority. The last is the youngest.
    fn with(mut self, pods: &[(&str, &str, usize, u64, i32)]) -> Self {
        for (created, (name, node, card, memory, priority)) in (0..).zip(pods) {
            let grant = Grant {
                id: DeviceId(card.to_string()),
                share: Share::new(Mib(*memory), Compute::NONE),
            };
            let assignment = Assignment { containers: [("c0".into(), vec![grant])].into() };
            let (uid, request) =
                (Uid((*name).into()), of(name.split('-').next().unwrap(), share(*memory, 0)));
            self.cluster.hold(
                &uid,
                node,
                Placement { node: (*node).into(), assignment }.holder(&request),
            );
            self.pods.all.insert(uid, (request, *priority, created));
        }
        self
    }

    fn guaranteed(mut self, amounts: &[(&str, u128)]) -> Self {
        amounts.iter().for_each(|(namespace, it)| {
            _ = self.cluster.set_quota(namespace, "q", guarantee(Dimension::Memory, *it))
        });
        self
    }

    /// For pods of the namespace `own`, with priority 5.
    fn find(&mut self, asks: &[Ask], means: Means) -> Result<Room, Shortfall> {
        let pods = asks
            .iter()
            .enumerate()
            .map(|(at, ask)| (Uid(format!("new-{at}").into()), of("own", *ask)))
            .collect_vec();
        let member = |at: usize| Member {
            uid: &pods[at].0,
            request: &pods[at].1,
            shape: asks.iter().position(|it| *it == asks[at]).unwrap(),
            is_solitary: false,
        };
        let before = self.cluster.clone();
        let domains = |name: &str| {
            let own = before.nodes().map(|it| it.0).find(|it| *it == name).unwrap();
            vec![own.rsplit_once('.').map(|it| it.0), own.split_once('.').map(|it| it.0)]
        };
        let group = Group {
            members: (0..asks.len()).map(member).collect(),
            priority: 5,
            policy: Policy::default(),
            is_open: &|_, _, _| true,
            nodes: None,
            counts_host: true,
            anchors: Vec::new(),
            domains: &domains,
        };
        let found = find(&mut self.cluster, &group, &self.pods, means);
        assert!(self.cluster == before, "the search has left something behind");
        found
    }

    fn victims(&mut self, asks: &[Ask], means: Means) -> Option<String> {
        Some(self.find(asks, means).ok()?.victims.iter().sorted().join(" "))
    }
}

#[test]
fn a_gang_takes_the_smallest_domain_that_holds_it_and_else_the_fewest() {
    let nodes =
        ["a.1.x", "a.2.x", "a.2.y", "a.3.x", "a.3.y", "a.3.z", "b.1.x", "b.2.x"].map(|it| (it, 2));
    let racks = |members: usize| {
        let room = Fleet::new(&nodes).find(&vec![whole(2); members], Means::Free).unwrap();
        room.seats.iter().map(|it| &it.placement.node[..3]).sorted().join(" ")
    };
    assert_eq!(racks(2), "a.2 a.2");
    assert_eq!(racks(3), "a.3 a.3 a.3");
    assert_eq!(racks(4), "a.1 a.3 a.3 a.3");
    assert_eq!(racks(7).matches('a').count(), 6);
}

#[test]
fn a_gang_that_does_not_fit_is_told_how_far_it_gets() {
    let mut fleet = Fleet::new(&[("ash", 2), ("birch", 2)]).with(&[("other-a", "ash", 0, 3, 9)]);
    assert_eq!(
        fleet.find(&[whole(1); 4], Means::Free).unwrap_err().to_string(),
        "3 of 4 fit; the fourth needs the whole of one card, but the nearest card has 7 MiB of memory free, of 10 MiB"
    );
    assert_eq!(
        fleet.victims(&[whole(1); 4], Means::Preempt),
        None,
        "it preempts for all or for none"
    );
}

#[test]
fn a_victims_whole_gang_is_its_cost_and_goes_with_it() {
    let pods = [
        ("x-a+g", "ash", 0, 10, 1),
        ("x-b+g", "birch", 0, 10, 9),
        ("x-c+g", "cedar", 0, 10, 1),
        ("x-d", "elm", 0, 5, 1),
        ("x-e", "elm", 0, 5, 1),
    ];
    let mut fleet = Fleet::new(&[("ash", 1), ("birch", 1), ("cedar", 1), ("elm", 1)]).with(&pods);
    assert_eq!(fleet.victims(&[whole(1)], Means::Preempt).unwrap(), "x-d x-e");
    assert_eq!(
        fleet.victims(&[whole(1); 2], Means::Preempt).unwrap(),
        "x-a+g x-b+g x-c+g",
        "nobody else goes in vain"
    );
}

#[test]
fn borrowers_go_from_the_namespace_furthest_over_and_never_below_a_guarantee() {
    let pods = [
        ("far-old", "ash", 0, 10, 7),
        ("far-young", "ash", 1, 10, 7),
        ("far-high", "ash", 2, 10, 8),
        ("near-a", "ash", 3, 10, 6),
        ("near-b", "ash", 4, 10, 6),
        ("plain-a", "ash", 5, 10, 5),
    ];
    let fleet = |own| {
        Fleet::new(&[("ash", 6)]).with(&pods).guaranteed(&[("own", own), ("far", 10), ("near", 5)])
    };
    assert_eq!(fleet(60).victims(&[whole(1)], Means::Reclaim).unwrap(), "far-young");
    assert_eq!(fleet(60).victims(&[whole(1); 2], Means::Reclaim).unwrap(), "far-young near-b");
    assert_eq!(fleet(60).victims(&[whole(3)], Means::Reclaim).unwrap(), "far-old far-young near-b");
    assert_eq!(fleet(60).victims(&[whole(4)], Means::Reclaim), None);
    assert_eq!(
        fleet(15).victims(&[whole(1); 2], Means::Reclaim),
        None,
        "it would go past its own guarantee"
    );
}

#[test]
fn a_guarantee_holds_against_the_priority_of_another_namespace() {
    let fleet = |amount| {
        Fleet::new(&[("ash", 2)])
            .with(&[("low-a", "ash", 0, 10, 0), ("low-b", "ash", 1, 10, 0)])
            .guaranteed(&[("low", amount)])
    };
    assert_eq!(fleet(10).victims(&[whole(1)], Means::Preempt).unwrap(), "low-b");
    assert_eq!(fleet(10).victims(&[whole(2)], Means::Preempt), None);
    assert_eq!(fleet(11).victims(&[whole(1)], Means::Preempt), None);
}

#[test]
fn the_fewest_pods_move_and_only_if_each_has_a_place() {
    let pods = [
        ("x-a", "ash", 0, 1, 0),
        ("x-b", "ash", 0, 1, 0),
        ("x-c", "ash", 1, 4, 0),
        ("x-fixed", "birch", 0, 1, 0),
    ];
    let mut fleet = Fleet::new(&[("ash", 2), ("birch", 1)]).with(&pods);
    let mut moved = |asks: &[Ask]| {
        Some(fleet.find(asks, Means::Move).ok()?.moves.iter().map(|it| &it.0).sorted().join(" "))
    };
    assert_eq!(moved(&[whole(1)]).unwrap(), "x-c");
    assert_eq!(moved(&[whole(2)]).unwrap(), "x-a x-b x-c");
    assert_eq!(moved(&[whole(2), share(4, 0)]), None);
    fleet.pods.budget = Some(Budget { allowed: 2 });
    assert!(fleet.find(&[whole(2)], Means::Move).is_err(), "a move never breaks a budget");
}

#[test]
fn a_card_is_emptied_wholly_or_not_at_all() {
    let pods = [("x-a", "ash", 0, 6, 0), ("x-b", "ash", 1, 3, 0), ("x-fixed", "birch", 0, 5, 0)];
    let mut fleet = Fleet::new(&[("ash", 2), ("birch", 1)]).with(&pods);
    let mut empty = |node, ids: &[&str]| {
        let ids = ids.iter().map(|it| DeviceId((*it).into())).collect_vec();
        let moves = moves::empty(
            &mut fleet.cluster,
            (node, &ids),
            (&fleet.pods, Policy::default()),
            |_| false,
        );
        moves
            .map(|all| all.into_iter().map(|(pod, to)| format!("{pod} to {}", to.node)).join(", "))
            .map_err(|it| it.1)
    };
    assert_eq!(empty("ash", &["0"]), Ok("x-a to ash".into()));
    assert_eq!(empty("ash", &["0", "1"]), Err(Hindrance::NoPlace));
    assert_eq!(empty("birch", &["0"]), Err(Hindrance::NotMovable));
}
