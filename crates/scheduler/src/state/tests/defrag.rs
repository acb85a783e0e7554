use std::time::Duration;

use aliquot_cluster::defrag::{Goal, Moves};
use aliquot_cluster::pod_state::Nomination;

use super::*;

fn replica(name: &str) -> PendingPod {
    let mut pod = ranked(name, 0, share(4, 0));
    pod.meta.controller = Some(uid("web"));
    pod
}

fn web() -> PodState {
    let grant =
        Grant { id: aliquot_model::DeviceId("0".into()), share: Share::new(Mib(4), Compute::NONE) };
    assigned(
        &replica("web-1"),
        "ash",
        Assignment { containers: [("c0".into(), vec![grant])].into() },
    )
}

fn swan(nomination: Nomination) -> [PendingPod; 1] {
    [PendingPod { nomination, ..ranked("swan", 0, whole(1)) }]
}

/// Each of two cards has a small pod, of which only `web-1` may be moved, and `swan` needs a whole one.
fn fragmented(web: PodState, nomination: Nomination) -> (SchedulerState, Instant) {
    let (mut scheduler, now) = ash(&[10; 2]);
    scheduler.observe_pod(&uid("web-1"), web, now);
    scheduler.observe_pod(&uid("bare"), running("bare", 0, 1, 5), now);
    park(&mut scheduler, &swan(nomination), now);
    (scheduler, now)
}

#[test]
fn both_places_are_on_record_before_the_eviction_and_the_next_leader_keeps_them() {
    let (mut scheduler, now) = fragmented(web(), Nomination::default());
    let outcome = scheduler.defrag(&Goal::StartWaitingPods, now);
    assert_eq!((outcome.moves.len(), outcome.starts.len()), (1, 1));
    assert!(evicted(&mut scheduler, now).is_empty());
    // kube-scheduler has cleared the field again by then.
    park(&mut scheduler, &swan(Nomination { field: None, ..Nomination::of("ash") }), now);
    assert_eq!(evicted(&mut scheduler, now), ["web-1"]);

    let (mut next, now) = fragmented(leaving(web()), Nomination::of("ash"));
    next.observe_moves(Moves { moves: outcome.moves }, now);
    assert!(verdict(&mut next, ranked("wren", 0, share(4, 0)), now).is_err());
    start(&mut next, &replica("web-2"), now);
    next.observe_pod(&uid("web-1"), PodState::Absent, now);
    start(&mut next, &swan(Nomination::default())[0], now);
    assert_eq!(next.actions(now), [Action::Move { record: Moves::default(), pods: Vec::new() }]);
}

#[test]
fn no_pod_is_moved_for_one_that_has_gone() {
    let (mut scheduler, now) = fragmented(web(), Nomination::default());
    scheduler.defrag(&Goal::StartWaitingPods, now);
    scheduler.observe_pod(&uid("swan"), PodState::Absent, now);
    assert_eq!(scheduler.actions(now), []);
    assert_eq!(scheduler.cluster().holders().count(), 2);
}

#[test]
fn unasked_moves_keep_to_the_rate() {
    for (per_hour, minutes, expected) in [(0, 600, 0), (2, 29, 0), (2, 30, 1)] {
        let (mut scheduler, now) = fragmented(web(), Nomination::default());
        scheduler.teams.moves_per_hour = per_hour;
        scheduler.actions(now);
        scheduler.actions(now + Duration::from_secs(60 * minutes));
        assert_eq!(
            scheduler.moves.under_way.len(),
            expected,
            "{per_hour} an hour, after {minutes} minutes"
        );
    }
}
