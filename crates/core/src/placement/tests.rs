use proptest::prelude::*;

use super::*;
use crate::assignment::Grant;
use crate::books::{Books, PodUid};
use crate::fixtures::{any_request, app, cards, pod, seeded, share, whole};
use crate::inventory::{Health, Inventory, Mode, Vendor};
use crate::profile::Profile;
use crate::request::Role::{App, Init, Sidecar};
use crate::request::{Ask, Memory};
use crate::units::Mib;

fn fleet(nodes: &[(&str, Inventory)]) -> Books {
    let mut books = Books::default();
    for (name, inventory) in nodes {
        books.set_inventory(name, Ok(inventory.clone()));
    }
    books
}

fn ash(sizes: &[u64]) -> Books {
    fleet(&[("ash", cards(sizes))])
}

/// Books the pod and spells its place as `node card,card card`, or says why `ash` refuses it.
fn book(books: &mut Books, request: &Request) -> Result<String, String> {
    let placement = place(request, Policy::BestFit, books.nodes(), |_| true)
        .ok_or_else(|| explain(request, books.node("ash")).to_string())?;
    let uid = PodUid(books.holders().count().to_string());
    books.hold(&uid, &placement.node, placement.holding(request));
    let ids = |grants: &Vec<Grant>| grants.iter().map(|g| &*g.id.0).collect::<Vec<_>>().join(",");
    let cards: Vec<_> = placement.assignment.containers.values().map(ids).collect();
    Ok(format!("{} {}", placement.node, cards.join(" ")))
}

fn booked_memory(books: &Books) -> Vec<u64> {
    books.node("ash").unwrap().cards().iter().map(|card| card.load.memory.0).collect()
}

#[test]
fn a_card_fills_to_its_last_mebibyte_and_the_refusal_gives_the_numbers() {
    let mut books = ash(&[24000]);
    assert!(book(&mut books, &app(share(12000, 0))).is_ok());
    assert_eq!(
        book(&mut books, &app(share(12001, 0))).unwrap_err(),
        "container \"c0\" needs 12001 MiB of one card, \
         but the nearest card has 12000 MiB of memory free, of 24000 MiB"
    );
    assert!(book(&mut books, &app(share(12000, 0))).is_ok());
}

#[test]
fn each_rule_of_fit_has_its_own_reason() {
    let two = Ask { count: 2, ..share(9000, 0) };
    let cases = [
        (&[16000][..], vec![share(1, 80)], share(1, 21), "has 20% of its compute free"),
        (&[16000], vec![share(1, 50), share(1, 50)], share(1, 0), "has 0% of its compute free"),
        (&[16000], vec![share(1, 100)], share(1, 0), "has 0% of its compute free"),
        (&[16000], vec![share(1, 0)], share(1, 100), "is in use"),
        (&[16000], vec![share(1, 0)], whole(1), "needs the whole of one card"),
        (&[16000], vec![share(1, 0); 10], share(1, 0), "has no free slot, of 10"),
        (&[16000], vec![], two, "needs 2 distinct cards, node has 1"),
        (&[16000, 8000], vec![], two, "only 1 can give that, and the next card has 8000 MiB"),
        (&[16000], vec![], Ask { vendor: Vendor::Amd, ..whole(1) }, "node has no AMD GPU"),
        (&[16000], vec![], whole(u32::MAX), "needs 4294967295 distinct cards"),
    ];
    for (sizes, before, ask, reason) in cases {
        let mut books = ash(sizes);
        for ask in before {
            book(&mut books, &app(ask)).unwrap();
        }
        let refusal = book(&mut books, &app(ask)).unwrap_err();
        assert!(refusal.contains(reason), "{refusal}");
    }
}

#[test]
fn a_card_is_offered_only_as_its_mode_and_health_allow() {
    let mut inventory = cards(&[100, 100, 100, 100]);
    inventory.devices[0].mode = Mode::Mig;
    inventory.devices[1].mode = Mode::Host;
    inventory.devices[2].health = Health::Unhealthy { reason: "it fell off the bus".into() };
    inventory.devices[3].mode = Mode::Whole;
    let mut books = fleet(&[("ash", inventory)]);
    let refusal = book(&mut books, &app(share(1, 0))).unwrap_err();
    assert!(refusal.ends_with("is unavailable: it fell off the bus"), "{refusal}");
    assert_eq!(book(&mut books, &app(whole(1))).unwrap(), "ash 3");
}

#[test]
fn an_instance_goes_only_to_a_pod_that_names_its_profile() {
    let named = |resource| Profile::of_resource(resource).map(|(_, profile)| profile);
    let mut inventory = cards(&[20, 40]);
    let instance = &mut inventory.devices[0];
    (instance.profile, instance.offered_by_profile) = (named("nvidia.com/mig-3g.20gb"), true);
    let mut books = fleet(&[("ash", inventory)]);
    let mut next = |profile| book(&mut books, &app(Ask { profile, ..whole(1) }));
    assert_eq!(
        next(named("nvidia.com/mig-1g.5gb")).unwrap_err(),
        "node has no nvidia.com/mig-1g.5gb"
    );
    assert_eq!(next(None).unwrap(), "ash 1");
    assert!(next(None).is_err());
    assert_eq!(next(named("nvidia.com/mig-3g.20gb")).unwrap(), "ash 0");
}

#[test]
fn a_pod_with_unknown_cards_closes_its_node() {
    let mut books = ash(&[100]);
    let stranger = PodUid("stranger".into());
    books.hold(&stranger, "ash", Holding::Unknown { pod: "team/oak".into() });
    assert!(book(&mut books, &app(share(1, 0))).unwrap_err().contains("team/oak"));
    books.release(&stranger);
    assert!(book(&mut books, &app(share(1, 0))).is_ok());
}

#[test]
fn a_percentage_is_of_the_card_that_is_chosen() {
    let mut books = ash(&[40960, 16000]);
    let fifth = Ask { count: 2, memory: Memory::Percent(20), ..share(1, 0) };
    book(&mut books, &app(fifth)).unwrap();
    assert_eq!(booked_memory(&books), [8192, 3200]);
}

#[test]
fn best_fit_takes_the_tightest_gap_and_keeps_large_nodes_whole() {
    let mut books = fleet(&[("ash", cards(&[24000; 4])), ("birch", cards(&[24000, 16000]))]);
    let mut next = |ask| book(&mut books, &app(ask)).unwrap();
    assert_eq!(next(share(20000, 0)), "birch 0");
    assert_eq!(next(share(5000, 0)), "birch 1");
    assert_eq!(next(share(4000, 0)), "birch 0");
    assert_eq!(next(whole(4)), "ash 0,1,2,3");
}

#[test]
fn a_node_that_is_not_allowed_does_not_hide_its_twin() {
    let books = fleet(&[("ash", cards(&[100])), ("birch", cards(&[100]))]);
    let placed = place(&app(whole(1)), Policy::BestFit, books.nodes(), |node| node != "ash");
    assert_eq!(placed.unwrap().node, "birch");
}

#[test]
fn a_pod_is_charged_its_busiest_stage() {
    let step = (Init, share(10000, 0));
    let cases = [
        (pod(&[step, step, step, (App, share(4000, 0))]), 10000),
        (pod(&[step, (Sidecar, share(1000, 0)), (App, share(6000, 0))]), 10000),
        (pod(&[(Sidecar, share(1000, 0)), step, (App, share(6000, 0))]), 11000),
        (pod(&[(Init, whole(1)), (App, share(1, 10)), (App, share(1, 10))]), 16000),
    ];
    for (request, peak) in cases {
        let mut books = ash(&[16000, 16000]);
        book(&mut books, &request).unwrap();
        assert_eq!(booked_memory(&books), [peak, 0], "{request:?}");
    }
}

#[test]
fn the_first_container_gives_way_to_the_second() {
    let mut books = ash(&[10, 12]);
    let request = pod(&[(App, share(6, 0)), (App, share(6, 0)), (App, share(10, 0))]);
    assert_eq!(book(&mut books, &request).unwrap(), "ash 1 1 0");
}

#[test]
fn a_hopeless_pod_on_unequal_cards_is_refused_without_trying_every_order() {
    let sizes: Vec<u64> = (1000..1064).collect();
    let refusal = book(&mut ash(&sizes), &pod(&[(App, share(600, 0)); 65])).unwrap_err();
    assert_eq!(refusal, Misfit::Together.to_string());
}

/// Whether some choice of cards fits, by trying them all.
fn fits_by_brute_force(request: &Request, book: &NodeBook, so_far: &Assignment) -> bool {
    let Some(next) = request.asks.get(so_far.containers.len()) else {
        return is_sound(request, book, so_far);
    };
    (0..1u32 << book.cards().len()).filter(|set| set.count_ones() == next.ask.count).any(|set| {
        let chosen = book.cards().iter().enumerate().filter(|(at, _)| set & (1 << at) != 0);
        let grants = chosen.map(|(_, card)| Grant {
            id: card.device.id.clone(),
            share: next.ask.share_of(&card.device),
        });
        let mut longer = so_far.clone();
        longer.containers.insert(next.container.clone(), grants.collect());
        fits_by_brute_force(request, book, &longer)
    })
}

fn is_sound(request: &Request, book: &NodeBook, assignment: &Assignment) -> bool {
    let footprint = Footprint::new(assignment, request.containers());
    book.cards().iter().all(|card| {
        let own = footprint.on(&card.device.id);
        own.is_idle()
            || own.fits_beside(card.load, &card.device)
                && own.slots + card.load.slots <= card.device.slots
    })
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn a_pod_is_refused_only_if_no_choice_of_cards_fits(
        sizes in prop::collection::vec(8..=12u64, 1..=4),
        slots in 1..=4u32,
        requests in prop::collection::vec(any_request(), 1..6),
    ) {
        let mut inventory = cards(&sizes);
        inventory.devices.iter_mut().for_each(|device| device.slots = slots);
        let mut books = fleet(&[("ash", inventory)]);
        for (uid, request) in requests.iter().enumerate() {
            let node = books.node("ash").unwrap();
            let placement = place(request, Policy::BestFit, books.nodes(), |_| true);
            let possible = fits_by_brute_force(request, node, &Assignment::default());
            prop_assert_eq!(placement.is_some(), possible);
            let Some(placement) = placement else { continue };
            prop_assert!(is_sound(request, node, &placement.assignment));
            for each in &request.asks {
                let grants = &placement.assignment.containers[&each.container];
                prop_assert_eq!(grants.len(), each.ask.count as usize);
                prop_assert!(grants.is_sorted_by(|one, next| one.id < next.id));
                prop_assert!(grants.iter().all(|grant| grant.share.memory > Mib(0)));
            }
            books.hold(&PodUid(uid.to_string()), "ash", placement.holding(request));
        }
    }
}
