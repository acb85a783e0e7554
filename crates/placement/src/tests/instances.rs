//! MIG instances that are cut on demand.

use aliquot_model::fixtures::{a100_slicing, a100s, instances, quota, seeded};
use aliquot_model::{Dimension, NodeAccount, Packing, Place, Role, Share, Slicing};
use proptest::prelude::*;

use super::*;
use crate::room::{self, Group, Means, Member, Mover, Resident, Residents};

const MIG: &str = "nvidia.com/vgpu-mode=mig";

fn node(count: usize, mode: Mode) -> ClusterState {
    fleet(&[("ash", a100s(count, mode))])
}

fn spell(placement: &Placement) -> String {
    let grants = placement.assignment.containers.values().flatten();
    let spell = |Grant { id, share }: &Grant| match share.place() {
        Some(Place { profile, start, .. }) => format!("{id}:{profile}@{start}"),
        None => id.to_string(),
    };
    grants.map(spell).collect::<Vec<_>>().join(" ")
}

/// Places the pod, and spells its grants as `card:profile@start`, or says why it does not fit.
fn start(cluster: &mut ClusterState, request: &Request) -> String {
    let uid = Uid(cluster.holders().count().to_string().into());
    cluster.note((0, uid.clone()), request);
    let mut placer = Placer::new(request, Policy::default(), cluster);
    let Some(placement) = placer.best(|_| true) else {
        return placer.explain(cluster.node("ash")).to_string();
    };
    drop(placer);
    assert!(placement.stands(request, cluster.node(&placement.node).unwrap()));
    cluster.hold(&uid, &placement.node, placement.holder(request));
    assert!(!cluster.node(&placement.node).unwrap().is_overbooked_by(&uid, |_| false));
    spell(&placement)
}

fn named(name: &str) -> Request {
    app(instances(name, 1))
}

fn at(card: usize, place: Place) -> Placement {
    let share = Share::cut(a100_slicing().profile(place.profile).unwrap(), place.start);
    let grants = vec![Grant { id: aliquot_model::DeviceId(card.to_string()), share }];
    Placement {
        node: "ash".into(),
        assignment: aliquot_model::Assignment { containers: [("c0".into(), grants)].into() },
    }
}

fn put(cluster: &mut ClusterState, uid: &str, card: usize, name: &str, start: u8) {
    let place = a100_slicing().profile(mig(name)).unwrap().at(start);
    cluster.hold(&Uid(uid.into()), "ash", at(card, place).holder(&named(name)));
}

#[test]
fn amounts_get_the_smallest_profile_that_holds_them_by_its_nominal_size() {
    let percent = |percent| Ask { memory: Memory::Percent(percent), ..share(1, 0) };
    let cases = [
        (share(5120, 0), "1g.5gb"),
        (share(5121, 0), "1g.10gb"),
        (share(5121, 15), "2g.10gb"),
        (share(20480, 42), "3g.20gb"),
        (share(100, 43), "4g.20gb"),
        (percent(50), "3g.20gb"),
        (percent(51), "7g.40gb"),
        (whole(1), "7g.40gb"),
        (share(40961, 0), "has no MIG profile that large"),
    ];
    for (ask, profile) in cases {
        let got = start(&mut node(1, Mode::Mig), &annotated(MIG, ask));
        assert!(got.contains(profile), "{ask:?}: {got}");
    }
    let mut by_hand = cards(&[40960]);
    cut(&mut by_hand, 0, &[("3g.20gb", 19968)]);
    assert_eq!(start(&mut fleet(&[("ash", by_hand)]), &annotated(MIG, share(20480, 0))), "0.0");
}

#[test]
fn a_place_is_taken_that_leaves_the_most_room() {
    let cluster = &mut node(1, Mode::Mig);
    let places = ["3g.20gb", "2g.10gb", "2g.10gb"].map(|it| start(cluster, &named(it)));
    assert_eq!(places, ["0:3g.20gb@4", "0:2g.10gb@0", "0:2g.10gb@2"]);
    let refusal = "needs 1 × 1g.5gb, but the nearest card has 0 of its 8 memory slices free, and no place for a 1g.5gb";
    assert!(start(cluster, &named("1g.5gb")).ends_with(refusal));

    let cluster = &mut node(2, Mode::Mig);
    let places = ["1g.5gb", "4g.20gb", "2g.10gb", "7g.40gb"].map(|it| start(cluster, &named(it)));
    assert_eq!(places, ["0:1g.5gb@6", "0:4g.20gb@0", "0:2g.10gb@4", "1:7g.40gb@0"]);
}

#[test]
fn a_refusal_names_a_profiles_limit() {
    let (cluster, mut three) = (&mut node(1, Mode::Mig), named("3g.20gb"));
    three.asks[0].ask.count = 3;
    assert!(start(cluster, &three).ends_with("can have only 2 of that size"));
    start(cluster, &named("1g.5gb.me"));
    assert!(
        start(cluster, &named("1g.5gb.me")).ends_with("can have only 1 × 1g.5gb.me, and has that")
    );
}

#[test]
fn what_pods_have_been_asking_for_decides_the_place() {
    let after_asks_for = |name| {
        // Each card has one slice free, and only the first can still have a 1g.5gb.me.
        let cluster = &mut node(2, Mode::Mig);
        put(cluster, "a", 0, "3g.20gb", 4);
        put(cluster, "b", 0, "2g.10gb", 2);
        put(cluster, "c", 1, "3g.20gb", 4);
        put(cluster, "d", 1, "2g.10gb", 2);
        put(cluster, "e", 1, "1g.5gb.me", 1);
        put(cluster, "f", 0, "1g.5gb", 1);
        (0..50).for_each(|at| cluster.note((at, Uid("earlier".into())), &named(name)));
        start(cluster, &named("1g.5gb"))
    };
    assert_eq!(after_asks_for("1g.5gb.me"), "1:1g.5gb@0");
    assert_eq!(after_asks_for("1g.5gb"), "0:1g.5gb@0");
}

#[test]
fn spread_and_binpack_order_cards_and_the_place_is_still_the_best() {
    for (packing, second) in [(Packing::Spread, "1:1g.5gb@6"), (Packing::Binpack, "0:1g.5gb@4")] {
        let (cluster, mut request) = (&mut node(2, Mode::Mig), named("1g.5gb"));
        request.constraints.policy.card = Some(packing);
        assert_eq!([(); 2].map(|()| start(cluster, &request)), ["0:1g.5gb@6", second]);
    }
}

#[test]
fn an_idle_card_in_auto_mode_becomes_what_the_next_pod_asks_for() {
    let cluster = &mut node(3, Mode::Auto);
    let requests =
        [app(share(100, 0)), named("1g.5gb"), app(whole(1)), app(share(100, 0)), named("4g.20gb")];
    assert_eq!(
        requests.map(|it| start(cluster, &it)),
        ["0", "1:1g.5gb@6", "2", "0", "1:4g.20gb@0"]
    );
    let alone = |first: Request, second: Request| {
        let cluster = &mut node(1, Mode::Auto);
        start(cluster, &first);
        start(cluster, &second)
    };
    assert!(alone(app(share(1, 0)), named("1g.5gb")).ends_with("can be cut only once it is idle"));
    assert!(alone(named("1g.5gb"), app(share(1, 0))).ends_with("until their pods end"));
    let both = pod(&[(App, share(1, 0)), (App, instances("1g.5gb", 1))]);
    assert!(start(&mut node(1, Mode::Auto), &both).contains("each container fits alone"));
    assert_eq!(start(&mut node(2, Mode::Auto), &both), "1 0:1g.5gb@6");
}

#[test]
fn a_share_that_did_not_ask_for_mig_has_no_instance_cut_for_it() {
    let (cluster, mut open) = (&mut node(1, Mode::Mig), a100s(1, Mode::Mig));
    assert!(start(cluster, &app(share(500, 0))).contains("is cut into MIG instances"));
    assert!(start(cluster, &app(whole(1))).contains("is cut into MIG instances"));
    open.devices[0].takes_shares = true;
    assert_eq!(start(&mut fleet(&[("ash", open)]), &app(share(500, 0))), "0:1g.5gb@6");
}

#[test]
fn an_init_container_borrows_an_instance_and_a_quota_counts_each_once() {
    let cluster = &mut node(1, Mode::Mig);
    cluster.set_quota("", "it", quota(Dimension::CountOf(mig("2g.10gb")), 2));
    let (one, two) = (instances("2g.10gb", 1), instances("2g.10gb", 2));
    assert!(
        start(cluster, &pod(&[(Sidecar, one), (App, two)])).contains("the pod needs 3 × 2g.10gb")
    );
    assert_eq!(
        start(cluster, &pod(&[(Init, one), (App, two)])),
        "0:2g.10gb@0 0:2g.10gb@0 0:2g.10gb@4"
    );
    assert!(start(cluster, &named("2g.10gb")).contains("has 0 × 2g.10gb left"));
    assert_eq!(start(cluster, &named("1g.10gb")), "0:1g.10gb@6");
}

#[test]
fn places_that_overlap_and_a_share_beside_an_instance_are_overbooked() {
    for (name, start, is_overbooked) in
        [("2g.10gb", 2, false), ("4g.20gb", 0, true), ("1g.5gb.me", 5, true)]
    {
        let cluster = &mut node(1, Mode::Auto);
        put(cluster, "a", 0, "1g.5gb.me", 0);
        put(cluster, "b", 0, name, start);
        assert_eq!(
            cluster.node("ash").unwrap().is_overbooked_by(&Uid("b".into()), |_| false),
            is_overbooked
        );
    }
    let cluster = &mut node(1, Mode::Auto);
    start(cluster, &app(share(1, 0)));
    put(cluster, "b", 0, "1g.5gb", 0);
    assert!(cluster.node("ash").unwrap().is_overbooked_by(&Uid("b".into()), |_| false));
}

/// Every holder is a `1g.5gb` of low priority that may be moved.
struct Small(Request);

impl Residents for Small {
    fn resident(&self, _: &Uid) -> Option<Resident> {
        Some(Resident::default())
    }

    fn mover(&self, _: &Uid) -> Option<Mover<'_>> {
        Some(Mover { request: &self.0, shape: 0, is_tied: false })
    }

    fn may_move(&self, _: &Uid, _: &str) -> bool {
        true
    }
}

#[test]
fn room_is_made_for_a_gang_by_evicting_or_moving_only_those_on_its_slices() {
    let cluster = &mut node(2, Mode::Mig);
    for (uid, card, start) in
        [("a", 0, 1), ("b", 0, 5), ("c", 0, 6), ("d", 1, 0), ("e", 1, 1), ("f", 1, 4)]
    {
        put(cluster, uid, card, "1g.5gb", start);
    }
    let (uids, request) = (["x", "y"].map(|it| Uid(it.into())), named("3g.20gb"));
    let mut find = |size: usize, means| {
        let member = |uid| Member { uid, request: &request, shape: 0, is_solitary: false };
        let group = Group {
            members: uids[..size].iter().map(member).collect(),
            priority: 1,
            policy: Policy::default(),
            is_open: &|_, _, _| true,
            nodes: None,
            counts_host: true,
            anchors: Vec::new(),
            domains: &|_| Vec::new(),
        };
        room::find(cluster, &group, &Small(named("1g.5gb")), means)
    };
    assert!(find(1, Means::Free).is_err());
    assert_eq!(find(2, Means::Preempt).unwrap().victims, ["a", "f"].map(|it| Uid(it.into())));
    let room = find(1, Means::Move).unwrap();
    assert_eq!((spell(&room.seats[0].placement), room.moves.len()), ("0:3g.20gb@0".into(), 1));
}

/// The rules once more, by counting slices one by one.
fn is_legal(slicing: &Slicing, places: &[Place]) -> bool {
    let on = |slice| {
        places.iter().filter(|it| (it.start..it.start + it.slices).contains(&slice)).count()
    };
    let of = |name| places.iter().filter(|it| it.profile == name).count();
    (0..8).all(|slice| on(slice) <= 1)
        && slicing.profiles.iter().all(|it| of(it.name) <= it.limit.into())
}

fn can_all_be_cut(slicing: &Slicing, cards: &mut [Vec<Place>], profiles: &[usize]) -> bool {
    let Some((first, rest)) = profiles.split_first() else { return true };
    let profile = &slicing.profiles[*first];
    (0..cards.len()).flat_map(|card| profile.starts.iter().map(move |it| (card, *it))).any(
        |(card, start)| {
            cards[card].push(profile.at(start));
            let works = is_legal(slicing, &cards[card]) && can_all_be_cut(slicing, cards, rest);
            cards[card].pop();
            works
        },
    )
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn a_request_is_refused_only_if_the_cards_have_no_legal_places_for_it(
        held in prop::collection::vec(prop::collection::vec((0..7usize, 0..7usize, any::<bool>()), 0..5), 1..=3),
        asks in prop::collection::vec((0..7usize, 1..=2u32), 1..=3),
        packing in prop::option::of(prop::sample::select(&[Packing::Spread, Packing::Binpack][..])),
    ) {
        let (slicing, mut inventory) = (a100_slicing(), a100s(held.len(), Mode::Mig));
        let (mut cards, mut holders) = (vec![Vec::new(); held.len()], Vec::new());
        for (card, wishes) in held.into_iter().enumerate() {
            for (profile, start, is_by_hand) in wishes {
                let profile = &slicing.profiles[profile];
                let place = profile.at(profile.starts[start % profile.starts.len()]);
                if is_legal(&slicing, &[&cards[card][..], &[place]].concat()) {
                    cards[card].push(place);
                    match is_by_hand {
                        true => std::sync::Arc::make_mut(inventory.devices[card].slicing.as_mut().unwrap()).taken.push(place),
                        false => holders.push((Uid(holders.len().to_string().into()), at(card, place).holder(&named("1g.5gb")))),
                    }
                }
            }
        }
        let container = |(at, count): &(usize, u32)| (Role::App, Ask::whole(Vendor::Nvidia, Some(slicing.profiles[*at].name), *count));
        let (request, account) = (pod(&Vec::from_iter(asks.iter().map(container))), NodeAccount::new(Ok(inventory), holders));
        let (policy, cluster) = (Policy { card: packing, ..Policy::default() }, ClusterState::default());
        let placement = Placer::new(&request, policy, &cluster).on("ash", &account);

        let mut wanted: Vec<_> = asks.iter().flat_map(|(at, count)| vec![*at; *count as usize]).collect();
        wanted.sort_unstable_by_key(|it| std::cmp::Reverse(*it));
        prop_assert_eq!(placement.is_some(), can_all_be_cut(&slicing, &mut cards, &wanted));
        for (container, grants) in request.asks.iter().zip(placement.iter().flat_map(|it| it.assignment.containers.values())) {
            prop_assert_eq!(grants.len(), container.ask.count as usize);
            for Grant { id, share } in grants {
                let (card, place) = (&mut cards[id.0.parse::<usize>().unwrap()], share.place().unwrap());
                card.push(place);
                let starts = &slicing.profile(place.profile).unwrap().starts;
                prop_assert!(share.profile == container.ask.profile && starts.contains(&place.start) && is_legal(&slicing, card));
            }
        }
    }
}
