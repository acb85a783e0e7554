//! The search against trying everything, on small random nodes.

use std::cmp::Reverse;

use aliquot_model::LinkKind::{AcrossCpus, HostBridge, Nvlink, PcieSwitch};
use aliquot_model::fixtures::{any_request, quota, seeded};
use aliquot_model::request::ask::stages;
use aliquot_model::{Allocation, Assignment, Dimension, NodeAccount, Policy, Request, Share};
use proptest::prelude::*;

use super::*;

fn subsets(count: usize, size: u32) -> impl Iterator<Item = Vec<usize>> {
    let sets = (0..1u32 << count).filter(move |set| set.count_ones() == size);
    sets.map(move |set| (0..count).filter(|at| set & (1 << at) != 0).collect())
}

/// A node as the test sees it, and what its quota has left.
struct Judge<'a> {
    account: &'a NodeAccount,
    quota_left: u64,
    denied: u32,
}

impl Judge<'_> {
    fn any_choice_fits(&self, request: &Request, so_far: &Assignment) -> bool {
        let Some(next) = request.asks.get(so_far.containers.len()) else {
            return self.is_sound(request, so_far);
        };
        subsets(self.account.cards().len(), next.ask.count).any(|set| {
            let grant = |at: usize| {
                let (device, alone) =
                    (&self.account.cards()[at].device, request.constraints.exclusive);
                let (memory, compute) = (next.ask.memory.of(device.memory), next.ask.compute);
                Grant {
                    id: device.id.clone(),
                    share: Share { alone, ..Share::new(memory, compute) },
                }
            };
            let mut longer = so_far.clone();
            longer.containers.insert(next.container.clone(), set.into_iter().map(grant).collect());
            self.any_choice_fits(request, &longer)
        })
    }

    /// The rules once more, without the code under test.
    fn is_sound(&self, request: &Request, assignment: &Assignment) -> bool {
        let allocation = Allocation::new(assignment, request.containers());
        let has_room = self.account.cards().iter().all(|card| {
            let (own, device) = (allocation.on(&card.device.id), &card.device);
            let is_clear = device.foreign.is_zero()
                || !own.exclusive
                    && own.plus(card.load).memory.0 + device.foreign.0 <= device.memory.0;
            own.is_idle()
                || own.fits_beside(card.load, device)
                    && own.slots + card.load.slots <= device.slots
                    && device.index.0 != self.denied
                    && is_clear
        });
        let numa = |grant: &Grant| {
            self.account.cards().iter().find(|card| card.device.id == grant.id).unwrap().device.numa
        };
        let is_local = |grants: &Vec<Grant>| grants.iter().all(|it| numa(it) == numa(&grants[0]));
        let spans: Vec<_> = stages(request.containers().map(|(_, role)| role)).collect();
        let grants = |at: usize| &assignment.containers[&request.asks[at].container];
        let pairs_agree = (0..spans.len()).all(|one| {
            (0..one).all(|other| {
                let do_meet =
                    grants(one).iter().any(|it| grants(other).iter().any(|to| to.id == it.id));
                let do_overlap =
                    spans[one].start < spans[other].end && spans[other].start < spans[one].end;
                let must_meet =
                    request.asks[one].ask.on_pods_card && request.asks[other].ask.on_pods_card;
                if do_meet { !(do_overlap && request.constraints.exclusive) } else { !must_meet }
            })
        });
        has_room
            && pairs_agree
            && (!request.constraints.numa_bound || assignment.containers.values().all(is_local))
            && allocation.iter().map(|(_, load)| load.memory.0).sum::<u64>() <= self.quota_left
    }
}

/// With the index that it denies.
fn any_constrained_request() -> impl Strategy<Value = (Request, u32)> {
    let policy =
        prop::sample::select(&["", "binpack", "spread", "numa,topology-aware", "mutex"][..]);
    let constraints = (policy, prop::bool::weighted(0.3), 0..12u32, prop::bool::weighted(0.2));
    (any_request(), constraints).prop_map(|(mut request, (policy, numa, denied, on_one_card))| {
        let annotations = format!(
            "hami.io/gpu-scheduler-policy={policy} nvidia.com/numa-bind={numa} nvidia.com/nouse-gpuindexes={denied}"
        );
        request.constraints = annotated(&annotations, whole(1)).constraints;
        request.asks.iter_mut().for_each(|it| it.ask.on_pods_card = on_one_card && it.ask.count == 1);
        (request, denied)
    })
}

fn any_links(most: usize) -> impl Strategy<Value = Inventory> {
    let link = prop_oneof![
        3 => prop::sample::select(&[AcrossCpus, HostBridge, PcieSwitch][..]).prop_map(|it| (it, None)),
        1 => (1..=2u32).prop_map(|count| (Nvlink, Some(count))),
    ];
    (most - 6..=most, prop::collection::vec(link, most * most)).prop_map(move |(count, links)| {
        linked(count, |one, other| links[one.min(other) * most + one.max(other)])
    })
}

/// Every set of `count` cards is tried, for its links and then for its total size.
fn assert_gets_the_best_set(inventory: Inventory, count: u32) {
    let mut cluster = fleet(&[("ash", inventory)]);
    let node = cluster.node("ash").unwrap().clone();
    let rank = |set: Vec<usize>| {
        let size: u64 = set.iter().map(|at| node.cards()[*at].device.memory.0).sum();
        (Reverse(node.topology().within(&set)), size)
    };
    let placed = place(&mut cluster, &app(whole(count))).ok();
    let chosen = placed.map(|it| it[4..].split(',').map(|id| id.parse().unwrap()).collect());
    assert_eq!(chosen.map(rank), subsets(node.cards().len(), count).map(rank).min());
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn a_pod_is_refused_only_if_no_choice_of_cards_fits(
        kinds in prop::collection::vec((9..=11u64, 0..2u32, prop::sample::select(&[0, 0, 0, 3][..])), 1..=5),
        slots in 1..=4u32,
        mut quota_left in 1..120u64,
        requests in prop::collection::vec(any_constrained_request(), 1..6),
    ) {
        let mut inventory = cards(&kinds.iter().map(|(size, ..)| *size).collect::<Vec<_>>());
        for (device, (_, numa, foreign)) in inventory.devices.iter_mut().zip(kinds) {
            (device.slots, device.numa, device.foreign) = (slots, Some(numa), Mib(foreign));
        }
        let mut cluster = fleet(&[("ash", inventory)]);
        cluster.set_quota("", "team", quota(Dimension::Memory, quota_left.into()));
        for (uid, (request, denied)) in requests.iter().enumerate() {
            let judge = Judge { account: cluster.node("ash").unwrap(), quota_left, denied: *denied };
            let placement = Placer::new(request, Policy::default(), &cluster).best(|_| true);
            prop_assert_eq!(placement.is_some(), judge.any_choice_fits(request, &Assignment::default()));
            let Some(placement) = placement else { continue };
            prop_assert!(judge.is_sound(request, &placement.assignment));
            for each in &request.asks {
                let grants = &placement.assignment.containers[&each.container];
                prop_assert_eq!(grants.len(), each.ask.count as usize);
                prop_assert!(grants.is_sorted_by(|one, next| one.id < next.id));
                prop_assert!(grants.iter().all(|grant| grant.share.memory > Mib(0)));
            }
            let allocation = Allocation::new(&placement.assignment, request.containers());
            quota_left -= allocation.iter().map(|(_, load)| load.memory.0).sum::<u64>();
            cluster.hold(&Uid(uid.to_string().into()), "ash", placement.holder(request));
        }
    }

    #[test]
    fn no_set_is_better_linked_than_the_one_chosen(
        mut inventory in any_links(9),
        kinds in prop::collection::vec((100..103u64, prop::bool::weighted(0.2)), 9),
        count in 2..=6u32,
    ) {
        for (device, (size, is_part_of_first)) in inventory.devices.iter_mut().zip(kinds) {
            device.memory = Mib(size);
            device.pci = if is_part_of_first { Some("0".into()) } else { device.pci.take() };
        }
        assert_gets_the_best_set(inventory, count);
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn the_search_is_exact_up_to_sixteen_cards(inventory in any_links(16), count in 5..=9u32) {
        assert_gets_the_best_set(inventory, count);
    }
}
