use super::*;
use crate::fixtures::quota;
use crate::quota::Dimension;
use crate::units::Host;
use crate::wishes::Wishes;

/// A ledger with the node `ash`, whose one card of 24000 is promised to `oak`.
fn with_oak_reserved(now: Instant) -> Ledger {
    let mut ledger = Ledger::default();
    ledger.observe_node("ash", Ok(cards(&[24000])), Report::default(), now);
    assert!(filters(&mut ledger, "oak", now));
    ledger.retry_round();
    ledger
}

fn filters(ledger: &mut Ledger, name: &str, now: Instant) -> bool {
    ledger.filter(applicant(name, app(share(20000, 0))), &["ash"], now).is_ok()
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
    let still_unbound = PodState::Unbound(applicant("oak", Request::default()));
    ledger.settle(&uid("oak"), &still_unbound, now);
    ledger.retain_pods(&HashSet::new(), now + RESERVATION_LIFE);
    let later = now + WRITE_SETTLED;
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
        let pod = Applicant { may_preempt: false, ..ranked(name, priority, share(memory, 0)) };
        ledger.filter(pod, &["ash"], now).unwrap_err();
    }
    ledger.observe_pod(&uid("new"), PodState::Unbound(applicant("new", app(share(1, 0)))), now);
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
        ledger.observe_node("birch", Ok(cards(&[30000])), Report::default(), now);
        ledger.observe_quota("", "team", quota(Dimension::Memory, 49999));
        ledger.filter(applicant("fir", app(share(30000, 0))), &["birch"], now).unwrap_err();
        assert!(!is_offered_room(&mut ledger, "fir"));
        free(&mut ledger);
        assert!(is_offered_room(&mut ledger, "fir"));
    }
}

#[test]
fn a_pod_with_preferences_gets_every_node_with_room_and_its_cards_at_bind() {
    let (now, nodes) = (Instant::now(), ["ash", "birch", "cedar"]);
    let mut ledger = with_oak_reserved(now);
    ledger.observe_node("birch", Ok(cards(&[30000])), Report::default(), now);
    ledger.observe_node("cedar", Ok(cards(&[24000])), Report::default(), now);
    let choosy =
        |name| Applicant { has_preferences: true, ..applicant(name, app(share(20000, 0))) };
    for name in ["elm", "fir"] {
        assert_eq!(ledger.filter(choosy(name), &nodes, now).unwrap(), ["cedar", "birch"]);
    }
    assert!(ledger.bind(&uid("elm"), "birch", now).is_ok());
    assert!(matches!(ledger.bind(&uid("fir"), "birch", now), Err(Rejection::Misfit(_))));
    assert_eq!(ledger.filter(choosy("fir"), &nodes, now).unwrap(), ["cedar"]);
    assert!(ledger.filter(choosy("yew"), &nodes, now).is_err(), "the only node is reserved");
}

#[test]
fn another_schedulers_pods_take_room_from_each_other_until_it_changes_its_mind() {
    let (mut ledger, now) = ash(&[24000]);
    for name in ["elm", "fir"] {
        let pod = Applicant { is_foreign: true, ..applicant(name, app(share(20000, 0))) };
        ledger.observe_pod(&uid(name), PodState::Unbound(pod), now);
        assert_eq!(ledger.check(&uid(name), "ash"), Ok(()));
    }
    assert_eq!(ledger.expect(&uid("elm"), "ash", now), Ok(()));
    assert!(matches!(ledger.check(&uid("fir"), "ash"), Err(Rejection::Misfit(_))));
    ledger.unexpect(&uid("elm"));
    assert!(filters(&mut ledger, "oak", now));

    // Anyone can make these calls, so they must not touch our own scheduler's pods.
    ledger.unexpect(&uid("oak"));
    assert_eq!(ledger.check(&uid("oak"), "ash"), Err(Rejection::NotWaiting));
    assert!(ledger.expect(&uid("fir"), "ash", now).is_err());
}

#[test]
fn a_node_is_open_only_while_the_agent_that_it_names_is_up() {
    let (mut ledger, now) = ash(&[24000]);
    let report = Report { pod: Some(uid("agent")), ..Report::default() };
    ledger.observe_node("ash", Ok(cards(&[24000])), report, now);
    let agent = || PodState::Agent { node: "ash".into() };
    ledger.observe_pod(&uid("impostor"), agent(), now);
    assert_eq!(verdict(&mut ledger, ranked("oak", 0, whole(1)), now), Err(Rejection::Unattended));
    ledger.observe_pod(&uid("agent"), agent(), now);
    assert!(is_offered_room(&mut ledger, "oak") && filters(&mut ledger, "oak", now));
    let not_ready = PodState::Guest { node: "ash".into(), host: Default::default() };
    ledger.observe_pod(&uid("agent"), not_ready, now);
    assert_eq!(ledger.bind(&uid("oak"), "ash", now), Err(Rejection::Unattended));
}

#[test]
fn a_retiring_resource_keeps_away_only_the_pods_that_name_it() {
    let (mut ledger, now) = ash(&[24000]);
    let report = Report { retiring: ["memory".into()].into(), ..Report::default() };
    ledger.observe_node("ash", Ok(cards(&[24000])), report, now);
    let naming = Applicant { resources: vec!["memory".into()], ..ranked("fir", 0, share(1, 0)) };
    assert_eq!(
        verdict(&mut ledger, naming, now),
        Err(Rejection::Retiring { resource: "memory".into() })
    );
    assert!(filters(&mut ledger, "oak", now));
    ledger.retry_round();
    ledger.observe_node("ash", Ok(cards(&[24000])), Report::default(), now);
    assert!(is_offered_room(&mut ledger, "fir"));
}

#[test]
fn a_card_that_fails_between_filter_and_bind_is_not_given_out() {
    let now = Instant::now();
    let (mut ledger, mut failed) = (with_oak_reserved(now), cards(&[24000]));
    failed.devices[0].fail(String::new());
    ledger.observe_node("ash", Ok(failed), Report::default(), now);
    assert!(matches!(ledger.bind(&uid("oak"), "ash", now), Err(Rejection::Misfit(_))));
}

#[test]
fn a_restarted_scheduler_learns_the_mix_from_the_pods_that_run() {
    for (wished, node) in [("", "ash"), ("A10", "birch")] {
        let (mut ledger, now) = ash(&[100; 2]);
        let mut other = cards(&[100; 8]);
        other.devices.iter_mut().for_each(|device| device.product = "T4".into());
        ledger.observe_node("birch", Ok(other), Report::default(), now);
        let mut old = running("old", 0, 0, 100);
        if let PodState::Assigned { request, .. } = &mut old {
            let annotations = [("nvidia.com/use-gputype", wished)].into_iter();
            request.wishes = Wishes::read(annotations, &mut Vec::new()).unwrap();
        }
        ledger.observe_pod(&uid("old"), old, now);
        let nodes = ["ash", "birch"];
        assert_eq!(ledger.filter(ranked("oak", 0, whole(1)), &nodes, now).unwrap(), [node]);
    }
}

#[test]
fn a_pod_with_no_gpu_prefers_a_node_with_none_and_is_counted_until_it_is_seen_or_forgotten() {
    let (mut ledger, now) = ash(&[24000]);
    let (before, host) = (ledger.books().clone(), Host { millicores: 1000, memory: Mib(0) });
    let (request, nodes) = (Request { host, ..Request::default() }, ["ash", "birch"]);
    assert_eq!(ledger.steer(&uid("web"), &request, &nodes, now), ["birch"]);
    assert_eq!(ledger.steer(&uid("web"), &request, &nodes[..1], now), ["ash"]);
    assert_ne!(*ledger.books(), before);
    ledger.sweep(now + RESERVATION_LIFE);
    assert_eq!(*ledger.books(), before);
}
