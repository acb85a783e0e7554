use std::time::Instant;

use aliquot_cluster::pod_state::{Nomination, PendingPod, PodState};
use aliquot_model::fixtures::quota;
use aliquot_model::{Dimension, NodeReport};
use aliquot_placement::room::Budget;
use kube::core::Selector;

use super::*;

use crate::state::rejection::Rejection;
use crate::state::reservation::{REPRIEVE, RESERVATION_LIFE};
use crate::state::store::SchedulerState;

/// `moth`, of priority 1, holds 20000 of the one card's 24000.
fn with_moth() -> (SchedulerState, Instant) {
    let (mut scheduler, now) = ash(&[24000]);
    scheduler.observe_pod(&uid("moth"), running("moth", 1, 0, 20000), now);
    (scheduler, now)
}

fn hawk() -> PendingPod {
    ranked("hawk", 9, share(16000, 0))
}

fn nominated(node: &str) -> PodState {
    PodState::Unbound(PendingPod { nomination: Nomination::of(node), ..hawk() })
}

fn moved(mut state: PodState, to: &str) -> PodState {
    if let PodState::Assigned { node, .. } = &mut state {
        *node = to.into();
    }
    state
}

/// Adds a second node, on which a pod of priority 0 holds 20000 of 24000.
fn on_birch(scheduler: &mut SchedulerState, name: &str, now: Instant) {
    scheduler.observe_node("birch", Ok(cards(&[24000])), NodeReport::default(), now);
    scheduler.observe_pod(&uid(name), moved(running(name, 0, 0, 20000), "birch"), now);
}

#[test]
fn the_room_is_kept_for_the_pod_that_asked_however_long_its_victim_takes() {
    let (mut scheduler, now) = with_moth();
    for _ in 0..2 {
        assert_eq!(verdict(&mut scheduler, hawk(), now), Err(Rejection::Nominated));
    }
    assert_eq!(evicted(&mut scheduler, now), ["moth"]);
    scheduler.observe_pod(&uid("moth"), leaving(running("moth", 1, 0, 20000)), now);
    scheduler.observe_pod(&uid("hawk"), nominated("ash"), now);
    assert!(!is_offered_room(&mut scheduler, "hawk"));
    let later = now + 100 * RESERVATION_LIFE;
    assert!(evicted(&mut scheduler, later).is_empty());
    assert!(verdict(&mut scheduler, ranked("wren", 0, share(4000, 0)), later).is_err());

    scheduler.observe_pod(&uid("moth"), PodState::Absent, later);
    for priority in [1, 9] {
        let other = ranked(&format!("other-{priority}"), priority, share(20000, 0));
        assert!(matches!(verdict(&mut scheduler, other, later), Err(Rejection::Unfit(_))));
    }
    assert!(is_offered_room(&mut scheduler, "hawk"));
    assert_eq!(verdict(&mut scheduler, hawk(), later), Ok(()));
}

/// Each choice of victims, and whether it breaks a budget.
fn choices(scheduler: &mut SchedulerState, now: Instant) -> Vec<(String, bool)> {
    let choice = |action| match action {
        Action::Preempt { victims, breaks_budgets, .. } => {
            Some((victims.first()?.name.clone(), breaks_budgets))
        }
        _ => None,
    };
    scheduler.actions(now).into_iter().filter_map(choice).collect()
}

#[test]
fn a_disruption_budget_is_broken_only_as_the_last_resort() {
    for (nodes, choice) in [(&["ash", "birch"][..], ("moth", false)), (&["birch"], ("gnat", true))]
    {
        let (mut scheduler, now) = with_moth();
        on_birch(&mut scheduler, "gnat", now);
        let selector = Selector::from_iter([("app", "gnat")]);
        scheduler.observe_budget("default", "guard", Some((selector, Budget { allowed: 0 })));
        scheduler.filter(hawk(), nodes, now).unwrap_err();
        assert_eq!(choices(&mut scheduler, now), [(choice.0.to_owned(), choice.1)]);
    }
}

#[test]
fn a_refusal_that_no_budget_explains_counts_as_one() {
    let (mut scheduler, now) = with_moth();
    verdict(&mut scheduler, hawk(), now).unwrap_err();
    scheduler.eviction_refused(&uid("moth"), now);
    assert!(is_offered_room(&mut scheduler, "hawk"));
    assert_eq!(verdict(&mut scheduler, hawk(), now), Err(Rejection::Nominated));
    assert_eq!(choices(&mut scheduler, now), [("moth".to_owned(), true)]);
}

#[test]
fn a_deposed_leaders_pod_past_a_quota_is_undone_and_a_lowered_quota_ends_nothing() {
    let undone = |scheduler: &mut SchedulerState, now| -> Vec<String> {
        let name = |action| match action {
            Action::UndoOverQuota { pod, .. } => Some(pod.name),
            _ => None,
        };
        scheduler.actions(now).into_iter().filter_map(name).collect()
    };
    let (mut scheduler, now) = ash(&[24000]);
    scheduler.observe_quota("", "cap", quota(Dimension::Memory, 9000));
    for name in ["elm", "fir", "oak"] {
        scheduler.observe_pod(&uid(name), PodState::Unbound(ranked(name, 0, share(4000, 0))), now);
    }
    scheduler.bind(&uid("elm"), "ash", now).unwrap();
    verdict(&mut scheduler, ranked("yew", 0, share(4000, 0)), now).unwrap();
    scheduler.observe_pod(&uid("fir"), running("fir", 0, 0, 4000), now);
    assert!(undone(&mut scheduler, now).is_empty(), "a mere reservation gives way");
    assert!(scheduler.bind(&uid("yew"), "ash", now).is_err());
    scheduler.observe_pod(&uid("oak"), running("oak", 0, 0, 4000), now);
    scheduler.observe_pod(&uid("elm"), running("elm", 0, 0, 4000), now);
    assert_eq!(undone(&mut scheduler, now), ["oak"]);
    scheduler.observe_pod(&uid("oak"), PodState::Absent, now);
    scheduler.observe_quota("", "cap", quota(Dimension::Memory, 1000));
    scheduler.observe_pod(&uid("fir"), running("fir", 0, 0, 4000), now);
    assert!(undone(&mut scheduler, now + REPRIEVE).is_empty());
}

#[test]
fn nobody_is_evicted_in_vain_or_against_the_rules() {
    let cap = |scheduler: &mut SchedulerState| {
        scheduler.observe_quota("", "cap", quota(Dimension::Memory, 30000))
    };
    let cases: [(_, _, fn(&mut SchedulerState)); 4] = [
        ("too large anyway", ranked("hawk", 9, share(24001, 0)), |_| {}),
        ("an equal", ranked("hawk", 1, share(16000, 0)), |_| {}),
        ("it never preempts", PendingPod { may_preempt: false, ..hawk() }, |_| {}),
        ("over quota", hawk(), cap),
    ];
    for (case, pod, arrange) in cases {
        let (mut scheduler, now) = with_moth();
        arrange(&mut scheduler);
        assert!(matches!(verdict(&mut scheduler, pod, now), Err(Rejection::Unfit(_))), "{case}");
        assert_eq!(scheduler.actions(now), [], "{case}");
    }
}

#[test]
fn a_victim_that_cannot_be_evicted_is_passed_over_for_a_while() {
    let (mut scheduler, now) = with_moth();
    verdict(&mut scheduler, hawk(), now).unwrap_err();
    scheduler.removal_failed(&uid("moth"), now);
    assert!(is_offered_room(&mut scheduler, "hawk"), "it may find room elsewhere");
    assert!(matches!(verdict(&mut scheduler, hawk(), now), Err(Rejection::Unfit(_))));
    assert!(verdict(&mut scheduler, ranked("wren", 0, share(4000, 0)), now).is_ok());
    assert!(!is_offered_room(&mut scheduler, "hawk"));
    scheduler.actions(now + REPRIEVE);
    assert!(is_offered_room(&mut scheduler, "hawk"));
}

#[test]
fn a_higher_pod_takes_over_the_room_with_no_second_eviction() {
    let (mut scheduler, now) = with_moth();
    verdict(&mut scheduler, hawk(), now).unwrap_err();
    scheduler.observe_pod(&uid("moth"), PodState::Absent, now);
    assert_eq!(verdict(&mut scheduler, ranked("eagle", 10, share(16000, 0)), now), Ok(()));
    assert!(matches!(verdict(&mut scheduler, hawk(), now), Err(Rejection::Unfit(_))));
    assert_eq!(scheduler.actions(now), []);
}

#[test]
fn a_new_leader_keeps_the_room_that_the_pods_status_names() {
    let (mut scheduler, now) = ash(&[24000]);
    scheduler.observe_pod(&uid("moth"), leaving(running("moth", 1, 0, 12000)), now);
    scheduler.observe_pod(&uid("hawk"), nominated("ash"), now);
    assert!(verdict(&mut scheduler, ranked("wren", 1, share(12000, 0)), now).is_err());
    assert_eq!(scheduler.actions(now), []);

    let (mut scheduler, now) = ash(&[24000]);
    scheduler.observe_pod(&uid("hawk"), nominated("ash"), now);
    assert!(
        verdict(&mut scheduler, ranked("wren", 1, share(12000, 0)), now).is_err(),
        "its victims have gone"
    );
}

#[test]
fn a_new_leader_keeps_the_room_and_names_it_again_after_kube_scheduler_has_cleared_the_field() {
    let (mut scheduler, now) = ash(&[24000]);
    scheduler.observe_pod(&uid("moth"), leaving(running("moth", 1, 0, 12000)), now);
    let nomination = Nomination { field: None, ..Nomination::of("ash") };
    scheduler.observe_pod(
        &uid("hawk"),
        PodState::Unbound(PendingPod { nomination, ..hawk() }),
        now,
    );
    assert!(verdict(&mut scheduler, ranked("wren", 1, share(12000, 0)), now).is_err());
    let actions = scheduler.actions(now);
    assert!(matches!(&actions[..], [Action::Preempt { victims, .. }] if victims.is_empty()));
}

#[test]
fn room_that_a_pod_does_not_take_is_given_up_though_kube_scheduler_never_clears_the_field() {
    let (mut scheduler, now) = ash(&[24000]);
    on_birch(&mut scheduler, "gnat", now);
    scheduler.observe_pod(&uid("hawk"), nominated("ash"), now);
    assert_eq!(scheduler.actions(now), []);
    // Someone has cordoned ash.
    assert_ne!(scheduler.filter(hawk(), &["birch"], now), Err(vec![Rejection::Nominated]));
    let later = now + RESERVATION_LIFE;
    assert_eq!(scheduler.actions(later), [Action::ClearNomination(hawk().meta.pod)]);
    assert_eq!(scheduler.filter(hawk(), &["birch"], later), Err(vec![Rejection::Nominated]));
    assert_eq!(evicted(&mut scheduler, later), ["gnat"]);
}

#[test]
fn a_nomination_on_a_node_that_has_died_lapses() {
    let (mut scheduler, now) = with_moth();
    verdict(&mut scheduler, hawk(), now).unwrap_err();
    scheduler.observe_pod(&uid("moth"), leaving(running("moth", 1, 0, 20000)), now);
    on_birch(&mut scheduler, "gnat", now);
    let only_birch = |scheduler: &mut SchedulerState, now| {
        scheduler.filter(hawk(), &["birch"], now).unwrap_err()
    };
    assert_ne!(only_birch(&mut scheduler, now), [Rejection::Nominated]);
    let later = now + RESERVATION_LIFE;
    scheduler.actions(later);
    assert!(is_offered_room(&mut scheduler, "hawk"));
    assert_eq!(only_birch(&mut scheduler, later), [Rejection::Nominated]);
}

#[test]
fn two_choices_of_victims_do_not_each_spend_the_same_budget() {
    let guard = || Some((Selector::default(), Budget { allowed: 1 }));
    let (mut scheduler, now) = with_moth();
    on_birch(&mut scheduler, "gnat", now);
    scheduler.observe_budget("default", "all", guard());
    let offer = Offer { node: "ash".into(), victims: vec![uid("hog")], breaches: 0 };
    assert_eq!(scheduler.amend_victims(&hawk(), vec![offer])[0].breaches, 1);
    for name in ["hawk", "kite"] {
        let nodes = ["ash", "birch"];
        scheduler.filter(ranked(name, 9, share(16000, 0)), &nodes, now).unwrap_err();
    }
    assert_eq!(choices(&mut scheduler, now), [("gnat".into(), false), ("moth".into(), true)]);
}

#[test]
fn the_lowest_victims_are_found_however_many_nodes_come_first() {
    let (mut scheduler, now) = (SchedulerState::default(), Instant::now());

    let nodes: Vec<_> = (0..300).map(|at| format!("node-{at:04}")).collect();
    for (at, node) in nodes.iter().enumerate() {
        scheduler.observe_node(node, Ok(cards(&[24000; 8])), NodeReport::default(), now);
        for seat in 0..24 {
            let (name, priority) = (format!("{at}-{seat}"), i32::from(at + 1 < nodes.len()));
            scheduler.observe_pod(
                &uid(&name),
                moved(running(&name, priority, seat % 8, 8000), node),
                now,
            );
        }
    }
    let nodes: Vec<_> = nodes.iter().map(String::as_str).collect();
    let refusals = scheduler.filter(hawk(), &nodes, now).unwrap_err();
    assert_eq!(refusals.last(), Some(&Rejection::Nominated));
    assert_eq!(evicted(&mut scheduler, now).len(), 2);
}

#[test]
fn kube_schedulers_victims_stand_only_where_the_pod_then_gets_its_cards() {
    let (mut scheduler, now) = ash(&[24000, 8000]);
    scheduler.observe_pod(&uid("moth"), running("moth", 1, 0, 20000), now);
    scheduler.observe_pod(&uid("gnat"), running("gnat", 0, 1, 8000), now);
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
            scheduler.amend_victims(&pod, vec![offer(offered)]),
            Vec::from_iter(amended.map(offer))
        );
    }
}

#[test]
fn a_nomination_does_not_undo_a_reservation_that_it_allowed_for() {
    let (mut scheduler, now) = with_moth();
    assert_eq!(verdict(&mut scheduler, ranked("eagle", 10, share(4000, 0)), now), Ok(()));
    assert_eq!(verdict(&mut scheduler, hawk(), now), Err(Rejection::Nominated));
    assert!(scheduler.bind(&uid("eagle"), "ash", now).is_ok());
}
