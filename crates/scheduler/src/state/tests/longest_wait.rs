use std::time::Duration;

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

/// A whole-card pod waits beside `gnat`, which has a tenth of the one card.
fn beside_gnat(ends: bool) -> (SchedulerState, Instant) {
    let ((mut scheduler, now), mut gnat) = (ash(&[10]), ranked("gnat", 0, share(1, 0)));
    gnat.meta.ends = ends;
    start(&mut scheduler, &gnat, now);
    park(&mut scheduler, &[ranked("roc", 0, whole(2)), ranked("swan", 0, whole(1))], now);
    (scheduler, now)
}

fn small_pod(scheduler: &mut SchedulerState, now: Instant) -> Result<(), Rejection> {
    // The first round finds that no wait would help roc.
    (0..2).for_each(|at| drop(woken(scheduler, now + Duration::from_secs(at))));
    let verdict = verdict(scheduler, ranked("wren", 0, share(1, 0)), now);
    scheduler.retain_pods(&["gnat", "roc", "swan"].map(uid).into(), now + HOUR);
    scheduler.withdraw(&uid("wren"));
    verdict
}

#[test]
fn after_a_long_wait_freed_room_is_kept_and_nobody_is_evicted() {
    let (mut scheduler, now) = beside_gnat(true);
    assert_eq!(small_pod(&mut scheduler, now + HOUR / 2), Ok(()));
    for hours in [1, 50] {
        assert_eq!(small_pod(&mut scheduler, now + hours * HOUR), Err(Rejection::Kept));
        assert_eq!(scheduler.actions(now + hours * HOUR), []);
    }
    scheduler.observe_pod(&uid("gnat"), PodState::Absent, now + 50 * HOUR);
    assert_eq!(woken(&mut scheduler, now + 50 * HOUR + HOUR / 100), ["swan"]);
}

#[test]
fn room_that_comes_no_nearer_is_kept_only_for_a_while() {
    for (ends, hours) in [(false, 3), (true, 74)] {
        let (mut scheduler, now) = beside_gnat(ends);
        assert_eq!(small_pod(&mut scheduler, now + HOUR), Err(Rejection::Kept));
        assert_eq!(small_pod(&mut scheduler, now + hours * HOUR), Ok(()));
    }
}

#[test]
fn a_pod_of_higher_priority_takes_the_room_that_is_kept() {
    for may_preempt in [true, false] {
        let (mut scheduler, now) = beside_gnat(true);
        small_pod(&mut scheduler, now + HOUR).unwrap_err();
        let hawk = PendingPod { may_preempt, ..ranked("hawk", 9, share(5, 0)) };
        assert_eq!(verdict(&mut scheduler, hawk, now + 2 * HOUR), Ok(()));
        let behind_it = verdict(&mut scheduler, ranked("tit", 0, share(1, 0)), now + 2 * HOUR);
        assert_eq!(behind_it, Err(Rejection::Kept));
    }
}
