use std::collections::HashSet;
use std::time::Instant;

use aliquot_cluster::pod_state::{PendingPod, PodState};
use aliquot_model::fixtures::quota;
use aliquot_model::{Blocked, Constraints, Dimension, Host, NodeReport, Problem, Request};
use aliquot_placement::Unfit;

use super::*;
use crate::state::rejection::Rejection;
use crate::state::reservation::{RESERVATION_LIFE, WRITE_SETTLED};
use crate::state::store::SchedulerState;

/// A state with the node `ash`, whose one card of 24000 is reserved to `oak`.
fn with_oak_reserved(now: Instant) -> SchedulerState {
    let mut scheduler = SchedulerState::default();
    scheduler.observe_node("ash", Ok(cards(&[24000])), NodeReport::default(), now);
    assert!(filters(&mut scheduler, "oak", now));
    scheduler.retry_round(now);
    scheduler
}

fn filters(scheduler: &mut SchedulerState, name: &str, now: Instant) -> bool {
    scheduler.filter(pending(name, app(share(20000, 0))), &["ash"], now).is_ok()
}

#[test]
fn a_reservation_keeps_others_out_until_it_expires() {
    let now = Instant::now();
    let mut scheduler = with_oak_reserved(now);
    assert!(filters(&mut scheduler, "oak", now), "a pod does not compete with itself");
    assert!(!filters(&mut scheduler, "fir", now));
    assert!(scheduler.sweep(now + RESERVATION_LIFE).is_empty());
    assert!(filters(&mut scheduler, "fir", now + RESERVATION_LIFE));
    let late = scheduler.bind(&uid("oak"), "ash", now + RESERVATION_LIFE);
    assert!(matches!(late, Err(Rejection::Unfit(_))), "{late:?}");
}

#[test]
fn a_pod_deleted_between_filter_and_bind_holds_nothing() {
    let now = Instant::now();
    let mut scheduler = with_oak_reserved(now);
    scheduler.observe_pod(&uid("oak"), PodState::Absent, now);
    assert_eq!(scheduler.bind(&uid("oak"), "ash", now), Err(Rejection::NotWaiting));
    assert!(filters(&mut scheduler, "fir", now));
}

#[test]
fn a_binding_of_unknown_outcome_is_kept_until_a_late_enough_read_shows_it_failed() {
    let now = Instant::now();
    let mut scheduler = with_oak_reserved(now);
    scheduler.bind(&uid("oak"), "ash", now).unwrap();
    let still_unbound = PodState::Unbound(pending("oak", Request::default()));
    scheduler.settle(&uid("oak"), &still_unbound, now);
    scheduler.retain_pods(&HashSet::new(), now + RESERVATION_LIFE);
    let later = now + WRITE_SETTLED;
    assert_eq!(scheduler.sweep(later).len(), 1);
    assert!(!filters(&mut scheduler, "fir", later));
    scheduler.settle(&uid("oak"), &still_unbound, later);
    assert!(filters(&mut scheduler, "fir", later));
}

#[test]
fn freed_room_is_offered_to_refused_pods_by_priority() {
    let now = Instant::now();
    let mut scheduler = with_oak_reserved(now);
    for (name, priority, memory) in [("elm", 0, 20000), ("hawk", 9, 20000), ("yew", 5, 30000)] {
        let pod = PendingPod { may_preempt: false, ..ranked(name, priority, share(memory, 0)) };
        scheduler.filter(pod, &["ash"], now).unwrap_err();
    }
    scheduler.observe_pod(&uid("new"), PodState::Unbound(pending("new", app(share(1, 0)))), now);
    assert!(scheduler.retry_round(now).pods.is_empty(), "nothing has changed yet");

    scheduler.observe_pod(&uid("oak"), PodState::Absent, now);
    let round = scheduler.retry_round(now);
    let fits =
        round.pods.iter().map(|pod| (&*pod.name, scheduler.offer(&pod.uid, &round.room, now)));
    assert_eq!(fits.collect::<Vec<_>>(), [("hawk", true), ("yew", false), ("elm", true)]);
}

#[test]
fn room_in_a_quota_is_offered_on_every_node() {
    let frees: [fn(&mut SchedulerState); 3] = [
        |scheduler| scheduler.observe_pod(&uid("oak"), PodState::Absent, Instant::now()),
        |scheduler| scheduler.observe_quota("", "team", quota(Dimension::Memory, 50000)),
        |scheduler| scheduler.retain_quotas(&HashSet::new()),
    ];
    for free in frees {
        let now = Instant::now();
        let mut scheduler = with_oak_reserved(now);
        scheduler.observe_node("birch", Ok(cards(&[30000])), NodeReport::default(), now);
        scheduler.observe_quota("", "team", quota(Dimension::Memory, 49999));
        scheduler.filter(pending("fir", app(share(30000, 0))), &["birch"], now).unwrap_err();
        assert!(!is_offered_room(&mut scheduler, "fir"));
        free(&mut scheduler);
        assert!(is_offered_room(&mut scheduler, "fir"));
    }
}

#[test]
fn a_pod_with_preferences_gets_every_node_with_room_and_its_cards_at_bind() {
    let (now, nodes) = (Instant::now(), ["ash", "birch", "cedar"]);
    let mut scheduler = with_oak_reserved(now);
    scheduler.observe_node("birch", Ok(cards(&[30000])), NodeReport::default(), now);
    scheduler.observe_node("cedar", Ok(cards(&[24000])), NodeReport::default(), now);
    let choosy = |name| PendingPod { has_preferences: true, ..pending(name, app(share(20000, 0))) };
    for name in ["elm", "fir"] {
        assert_eq!(scheduler.filter(choosy(name), &nodes, now).unwrap(), ["cedar", "birch"]);
    }
    assert!(scheduler.bind(&uid("elm"), "birch", now).is_ok());
    assert!(matches!(scheduler.bind(&uid("fir"), "birch", now), Err(Rejection::Unfit(_))));
    assert_eq!(scheduler.filter(choosy("fir"), &nodes, now).unwrap(), ["cedar"]);
    assert!(scheduler.filter(choosy("yew"), &nodes, now).is_err(), "the only node is reserved");
}

#[test]
fn another_schedulers_pods_take_room_from_each_other_until_it_changes_its_mind() {
    let (mut scheduler, now) = ash(&[24000]);
    for name in ["elm", "fir"] {
        let pod = PendingPod { is_foreign: true, ..pending(name, app(share(20000, 0))) };
        scheduler.observe_pod(&uid(name), PodState::Unbound(pod), now);
        assert_eq!(scheduler.check(&uid(name), "ash"), Ok(()));
    }
    assert_eq!(scheduler.expect(&uid("elm"), "ash", now), Ok(()));
    assert!(matches!(scheduler.check(&uid("fir"), "ash"), Err(Rejection::Unfit(_))));
    scheduler.unexpect(&uid("elm"));
    assert!(filters(&mut scheduler, "oak", now));

    // Anyone can make these calls, so they must not touch our own scheduler's pods.
    scheduler.unexpect(&uid("oak"));
    assert_eq!(scheduler.check(&uid("oak"), "ash"), Err(Rejection::NotWaiting));
    assert!(scheduler.expect(&uid("fir"), "ash", now).is_err());
}

#[test]
fn a_node_is_open_only_while_the_agent_that_it_names_is_up() {
    let (mut scheduler, now) = ash(&[24000]);
    let report = NodeReport { pod: Some(uid("agent")), ..NodeReport::default() };
    scheduler.observe_node("ash", Ok(cards(&[24000])), report, now);
    let agent = || PodState::Agent { node: "ash".into() };
    scheduler.observe_pod(&uid("impostor"), agent(), now);
    assert_eq!(
        verdict(&mut scheduler, ranked("oak", 0, whole(1)), now),
        Err(Rejection::Unfit(Unfit::Blocked(Blocked::NoAgent)))
    );
    scheduler.observe_pod(&uid("agent"), agent(), now);
    assert!(is_offered_room(&mut scheduler, "oak") && filters(&mut scheduler, "oak", now));
    let not_ready = PodState::NonGpu { node: "ash".into(), host: Default::default(), meta: None };
    scheduler.observe_pod(&uid("agent"), not_ready, now);
    assert_eq!(
        scheduler.bind(&uid("oak"), "ash", now),
        Err(Rejection::Unfit(Unfit::Blocked(Blocked::NoAgent)))
    );
}

#[test]
fn a_retiring_resource_keeps_away_only_the_pods_that_name_it() {
    let (mut scheduler, now) = ash(&[24000]);
    let report = NodeReport { retiring: ["memory".into()].into(), ..NodeReport::default() };
    scheduler.observe_node("ash", Ok(cards(&[24000])), report, now);
    let naming = PendingPod { resources: vec!["memory".into()], ..ranked("fir", 0, share(1, 0)) };
    assert_eq!(
        verdict(&mut scheduler, naming, now),
        Err(Rejection::Unfit(Unfit::Blocked(Blocked::Retiring(["memory".into()].into()))))
    );
    assert!(filters(&mut scheduler, "oak", now));
    scheduler.retry_round(now);
    scheduler.observe_node("ash", Ok(cards(&[24000])), NodeReport::default(), now);
    assert!(is_offered_room(&mut scheduler, "fir"));
}

#[test]
fn a_card_that_fails_between_filter_and_bind_is_not_given_out() {
    let now = Instant::now();
    let (mut scheduler, mut failed) = (with_oak_reserved(now), cards(&[24000]));
    failed.devices[0].fail(Problem::without_remedy(""));
    scheduler.observe_node("ash", Ok(failed), NodeReport::default(), now);
    assert!(matches!(scheduler.bind(&uid("oak"), "ash", now), Err(Rejection::Unfit(_))));
}

#[test]
fn a_restarted_scheduler_learns_the_mix_from_the_pods_that_run() {
    for (relaxed, node) in [("", "ash"), ("A10", "birch")] {
        let (mut scheduler, now) = ash(&[100; 2]);
        let mut other = cards(&[100; 2]);
        other.devices.iter_mut().for_each(|device| device.product = "T4".into());
        scheduler.observe_node("birch", Ok(other), NodeReport::default(), now);
        let mut old = running("old", 0, 0, 100);
        if let PodState::Assigned { request, .. } = &mut old {
            let annotations = [("nvidia.com/use-gputype", relaxed)].into_iter();
            request.constraints = Constraints::read(annotations, &mut Vec::new()).unwrap();
        }
        scheduler.observe_pod(&uid("old"), old, now);
        let mut elm = running("elm", 0, 0, 100);
        if let PodState::Assigned { node, .. } = &mut elm {
            *node = "birch".into();
        }
        scheduler.observe_pod(&uid("elm"), elm, now);
        let nodes = ["ash", "birch"];
        assert_eq!(scheduler.filter(ranked("oak", 0, whole(1)), &nodes, now).unwrap(), [node]);
    }
}

#[test]
fn a_pod_with_no_gpu_prefers_a_node_with_none_and_is_counted_until_it_is_seen_or_forgotten() {
    let (mut scheduler, now) = ash(&[24000]);
    let (before, host) = (scheduler.cluster().clone(), Host { millicores: 1000, memory: Mib(0) });
    let (request, nodes) = (Request { host, ..Request::default() }, ["ash", "birch"]);
    assert_eq!(scheduler.steer(&uid("web"), &request, &nodes, now), ["birch"]);
    assert_eq!(scheduler.steer(&uid("web"), &request, &nodes[..1], now), ["ash"]);
    assert_ne!(*scheduler.cluster(), before);
    scheduler.sweep(now + RESERVATION_LIFE);
    assert_eq!(*scheduler.cluster(), before);
}

#[test]
fn a_waiting_pods_reason_is_the_nearest_nodes_and_stays_while_other_pods_come_and_go() {
    let (mut scheduler, now) = ash(&[100]);
    scheduler.observe_node("birch", Ok(cards(&[30])), NodeReport::default(), now);
    scheduler.observe_pod(&uid("oak"), running("oak", 0, 0, 50), now);
    scheduler.observe_pod(&uid("elm"), running("elm", 0, 0, 5), now);
    let reasons = |scheduler: &mut SchedulerState, memory, now| {
        let nodes = ["ash", "birch", "no-cards"];
        let mut all =
            scheduler.filter(ranked("yew", 0, share(memory, 0)), &nodes, now).unwrap_err();
        scheduler.steady(&uid("yew"), &mut all, now);
        all.iter().map(ToString::to_string).collect::<Vec<_>>()
    };
    let first = reasons(&mut scheduler, 60, now);
    assert!(first[0].contains("has 45 MiB") && first[1] == first[0], "{first:?}");
    assert_eq!(first[2], "node has no NVIDIA GPU");

    scheduler.observe_pod(&uid("elm"), PodState::Absent, now);
    assert_eq!(reasons(&mut scheduler, 60, now), first);
    let later = now + crate::state::reservation::REASON_LIFE;
    assert!(reasons(&mut scheduler, 60, later)[1].contains("has 50 MiB"));
    assert!(reasons(&mut scheduler, 70, later)[1].contains("needs 70 MiB"));
}
