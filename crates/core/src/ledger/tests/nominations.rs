use super::nominate::REPRIEVE;
use super::*;
use crate::fixtures::quota;
use crate::quota::Dimension;
use crate::requirement::Requirement;

/// `moth`, of priority 1, holds 20000 of the one card's 24000.
fn with_moth() -> (Ledger, Instant) {
    let (mut ledger, now) = ash(&[24000]);
    ledger.observe_pod(&uid("moth"), running("moth", 1, 0, 20000), now);
    (ledger, now)
}

fn hawk() -> Applicant {
    ranked("hawk", 9, share(16000, 0))
}

fn nominated(node: &str) -> PodState {
    PodState::Unbound(Applicant { nominated: Some(node.into()), ..hawk() })
}

fn leaving(mut state: PodState) -> PodState {
    if let PodState::Assigned { standing, .. } = &mut state {
        standing.is_leaving = true;
    }
    state
}

fn moved(mut state: PodState, to: &str) -> PodState {
    if let PodState::Assigned { node, .. } = &mut state {
        *node = to.into();
    }
    state
}

/// Adds a second node, on which a pod of priority 0 holds 20000 of 24000.
fn on_birch(ledger: &mut Ledger, name: &str, now: Instant) {
    ledger.observe_node("birch", Ok(cards(&[24000])), Report::default(), now);
    ledger.observe_pod(&uid(name), moved(running(name, 0, 0, 20000), "birch"), now);
}

fn evicted(ledger: &mut Ledger, now: Instant) -> Vec<String> {
    let victims = ledger.chores(now).into_iter().flat_map(|chore| match chore {
        Chore::Preempt { victims, .. } => victims,
        _ => Vec::new(),
    });
    victims.map(|victim| victim.name).collect()
}

#[test]
fn the_room_is_kept_for_the_pod_that_asked_however_long_its_victim_takes() {
    let (mut ledger, now) = with_moth();
    for _ in 0..2 {
        assert_eq!(verdict(&mut ledger, hawk(), now), Err(Rejection::Nominated));
    }
    assert_eq!(evicted(&mut ledger, now), ["moth"]);
    ledger.observe_pod(&uid("moth"), leaving(running("moth", 1, 0, 20000)), now);
    ledger.observe_pod(&uid("hawk"), nominated("ash"), now);
    assert!(!is_offered_room(&mut ledger, "hawk"));
    let later = now + 100 * RESERVATION_LIFE;
    assert!(evicted(&mut ledger, later).is_empty());
    assert!(verdict(&mut ledger, ranked("wren", 0, share(4000, 0)), later).is_err());

    ledger.observe_pod(&uid("moth"), PodState::Absent, later);
    for priority in [1, 9] {
        let rival = ranked(&format!("rival-{priority}"), priority, share(20000, 0));
        assert!(matches!(verdict(&mut ledger, rival, later), Err(Rejection::Misfit(_))));
    }
    assert!(is_offered_room(&mut ledger, "hawk"));
    assert_eq!(verdict(&mut ledger, hawk(), later), Ok(()));
}

/// Each choice of victims, and whether it breaks a budget.
fn choices(ledger: &mut Ledger, now: Instant) -> Vec<(String, bool)> {
    let choice = |chore| match chore {
        Chore::Preempt { victims, breaks_budgets, .. } => {
            Some((victims.first()?.name.clone(), breaks_budgets))
        }
        _ => None,
    };
    ledger.chores(now).into_iter().filter_map(choice).collect()
}

#[test]
fn a_disruption_budget_is_broken_only_as_the_last_resort() {
    for (nodes, choice) in [(&["ash", "birch"][..], ("moth", false)), (&["birch"], ("gnat", true))]
    {
        let (mut ledger, now) = with_moth();
        on_birch(&mut ledger, "gnat", now);
        let selector = vec![Requirement::new("app", "In", Some(&["gnat".into()]))];
        ledger.observe_budget("default", "guard", Some(Budget { selector, allowed: 0 }));
        ledger.filter(hawk(), nodes, now).unwrap_err();
        assert_eq!(choices(&mut ledger, now), [(choice.0.to_owned(), choice.1)]);
    }
}

#[test]
fn a_refusal_that_no_budget_explains_counts_as_one() {
    let (mut ledger, now) = with_moth();
    verdict(&mut ledger, hawk(), now).unwrap_err();
    ledger.eviction_refused(&uid("moth"), now);
    assert!(is_offered_room(&mut ledger, "hawk"));
    assert_eq!(verdict(&mut ledger, hawk(), now), Err(Rejection::Nominated));
    assert_eq!(choices(&mut ledger, now), [("moth".to_owned(), true)]);
}

#[test]
fn a_deposed_leaders_pod_past_a_quota_is_undone_and_a_lowered_quota_ends_nothing() {
    let undone = |ledger: &mut Ledger, now| -> Vec<String> {
        let name = |chore| match chore {
            Chore::UndoOverQuota { pod, .. } => Some(pod.name),
            _ => None,
        };
        ledger.chores(now).into_iter().filter_map(name).collect()
    };
    let (mut ledger, now) = ash(&[24000]);
    ledger.observe_quota("", "cap", quota(Dimension::Memory, 9000));
    for name in ["elm", "fir", "oak"] {
        ledger.observe_pod(&uid(name), PodState::Unbound(ranked(name, 0, share(4000, 0))), now);
    }
    ledger.bind(&uid("elm"), "ash", now).unwrap();
    verdict(&mut ledger, ranked("yew", 0, share(4000, 0)), now).unwrap();
    ledger.observe_pod(&uid("fir"), running("fir", 0, 0, 4000), now);
    assert!(undone(&mut ledger, now).is_empty(), "a mere reservation gives way");
    assert!(ledger.bind(&uid("yew"), "ash", now).is_err());
    ledger.observe_pod(&uid("oak"), running("oak", 0, 0, 4000), now);
    ledger.observe_pod(&uid("elm"), running("elm", 0, 0, 4000), now);
    assert_eq!(undone(&mut ledger, now), ["oak"]);
    ledger.observe_pod(&uid("oak"), PodState::Absent, now);
    ledger.observe_quota("", "cap", quota(Dimension::Memory, 1000));
    ledger.observe_pod(&uid("fir"), running("fir", 0, 0, 4000), now);
    assert!(undone(&mut ledger, now + REPRIEVE).is_empty());
}

#[test]
fn nobody_is_evicted_in_vain_or_against_the_rules() {
    let cap =
        |ledger: &mut Ledger| ledger.observe_quota("", "cap", quota(Dimension::Memory, 30000));
    let cases: [(_, _, fn(&mut Ledger)); 4] = [
        ("too large anyway", ranked("hawk", 9, share(24001, 0)), |_| {}),
        ("an equal", ranked("hawk", 1, share(16000, 0)), |_| {}),
        ("it never preempts", Applicant { may_preempt: false, ..hawk() }, |_| {}),
        ("over quota", hawk(), cap),
    ];
    for (case, pod, arrange) in cases {
        let (mut ledger, now) = with_moth();
        arrange(&mut ledger);
        assert!(matches!(verdict(&mut ledger, pod, now), Err(Rejection::Misfit(_))), "{case}");
        assert_eq!(ledger.chores(now), [], "{case}");
    }
}

#[test]
fn a_victim_that_cannot_be_evicted_is_passed_over_for_a_while() {
    let (mut ledger, now) = with_moth();
    verdict(&mut ledger, hawk(), now).unwrap_err();
    ledger.removal_failed(&uid("moth"), now);
    assert!(is_offered_room(&mut ledger, "hawk"), "it may find room elsewhere");
    assert!(matches!(verdict(&mut ledger, hawk(), now), Err(Rejection::Misfit(_))));
    assert!(verdict(&mut ledger, ranked("wren", 0, share(4000, 0)), now).is_ok());
    assert!(!is_offered_room(&mut ledger, "hawk"));
    ledger.chores(now + REPRIEVE);
    assert!(is_offered_room(&mut ledger, "hawk"));
}

#[test]
fn a_higher_pod_takes_over_the_room_with_no_second_eviction() {
    let (mut ledger, now) = with_moth();
    verdict(&mut ledger, hawk(), now).unwrap_err();
    ledger.observe_pod(&uid("moth"), PodState::Absent, now);
    assert_eq!(verdict(&mut ledger, ranked("eagle", 10, share(16000, 0)), now), Ok(()));
    assert!(matches!(verdict(&mut ledger, hawk(), now), Err(Rejection::Misfit(_))));
    assert_eq!(ledger.chores(now), []);
}

#[test]
fn a_new_leader_keeps_the_room_that_the_pods_status_names() {
    let (mut ledger, now) = ash(&[24000]);
    ledger.observe_pod(&uid("moth"), leaving(running("moth", 1, 0, 12000)), now);
    ledger.observe_pod(&uid("hawk"), nominated("ash"), now);
    assert!(verdict(&mut ledger, ranked("wren", 1, share(12000, 0)), now).is_err());
    assert_eq!(ledger.chores(now), []);

    let (mut ledger, now) = ash(&[24000]);
    ledger.observe_pod(&uid("hawk"), nominated("ash"), now);
    assert!(
        verdict(&mut ledger, ranked("wren", 1, share(12000, 0)), now).is_err(),
        "its victims have gone"
    );
}

#[test]
fn a_nomination_on_a_node_that_has_died_lapses() {
    let (mut ledger, now) = with_moth();
    verdict(&mut ledger, hawk(), now).unwrap_err();
    ledger.observe_pod(&uid("moth"), leaving(running("moth", 1, 0, 20000)), now);
    on_birch(&mut ledger, "gnat", now);
    let only_birch = |ledger: &mut Ledger, now| ledger.filter(hawk(), &["birch"], now).unwrap_err();
    assert_ne!(only_birch(&mut ledger, now), [Rejection::Nominated]);
    let later = now + RESERVATION_LIFE;
    ledger.chores(later);
    assert!(is_offered_room(&mut ledger, "hawk"));
    assert_eq!(only_birch(&mut ledger, later), [Rejection::Nominated]);
}

#[test]
fn two_choices_of_victims_do_not_each_spend_the_same_budget() {
    let guard = || Some(Budget { selector: Vec::new(), allowed: 1 });
    let (mut ledger, now) = with_moth();
    on_birch(&mut ledger, "gnat", now);
    ledger.observe_budget("default", "all", guard());
    let offer = Offer { node: "ash".into(), victims: vec![uid("hog")], breaches: 0 };
    assert_eq!(ledger.amend_victims(&hawk(), vec![offer])[0].breaches, 1);
    for name in ["hawk", "kite"] {
        let nodes = ["ash", "birch"];
        ledger.filter(ranked(name, 9, share(16000, 0)), &nodes, now).unwrap_err();
    }
    assert_eq!(choices(&mut ledger, now), [("gnat".into(), false), ("moth".into(), true)]);
}

#[test]
fn the_lowest_victims_are_found_however_many_nodes_come_first() {
    let (mut ledger, now) = (Ledger::default(), Instant::now());

    let nodes: Vec<_> = (0..300).map(|at| format!("node-{at:04}")).collect();
    for (at, node) in nodes.iter().enumerate() {
        ledger.observe_node(node, Ok(cards(&[24000; 8])), Report::default(), now);
        for seat in 0..24 {
            let (name, priority) = (format!("{at}-{seat}"), i32::from(at + 1 < nodes.len()));
            ledger.observe_pod(
                &uid(&name),
                moved(running(&name, priority, seat % 8, 8000), node),
                now,
            );
        }
    }
    let nodes: Vec<_> = nodes.iter().map(String::as_str).collect();
    let refusals = ledger.filter(hawk(), &nodes, now).unwrap_err();
    assert_eq!(refusals.last(), Some(&Rejection::Nominated));
    assert_eq!(evicted(&mut ledger, now).len(), 2);
}

#[test]
fn kube_schedulers_victims_stand_only_where_the_pod_then_gets_its_cards() {
    let (mut ledger, now) = ash(&[24000, 8000]);
    ledger.observe_pod(&uid("moth"), running("moth", 1, 0, 20000), now);
    ledger.observe_pod(&uid("gnat"), running("gnat", 0, 1, 8000), now);
    let cases = [
        (4000, "hog", Some("hog")),
        (16000, "moth", Some("moth")),
        (16000, "hog", Some("hog moth")),
        (16000, "hog gnat", Some("hog moth")),
        (30000, "hog", None),
    ];
    for (memory, offered, amended) in cases {
        let offer = |names: &str| Offer {
            node: "ash".into(),
            victims: names.split(' ').map(uid).collect(),
            breaches: 0,
        };
        let pod = ranked("hawk", 9, share(memory, 0));
        assert_eq!(
            ledger.amend_victims(&pod, vec![offer(offered)]),
            Vec::from_iter(amended.map(offer))
        );
    }
}

#[test]
fn a_nomination_does_not_undo_a_reservation_that_it_allowed_for() {
    let (mut ledger, now) = with_moth();
    assert_eq!(verdict(&mut ledger, ranked("eagle", 10, share(4000, 0)), now), Ok(()));
    assert_eq!(verdict(&mut ledger, hawk(), now), Err(Rejection::Nominated));
    assert!(ledger.bind(&uid("eagle"), "ash", now).is_ok());
}
