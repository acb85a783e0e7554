use std::time::Duration;

use aliquot_cluster::gang::GroupKind;

use super::*;
use crate::state::gangs::HALF_GANG_LIFE;
use crate::state::reservation::RESERVATION_LIFE;

fn reason(scheduler: &mut SchedulerState, pod: &PendingPod, now: Instant) -> String {
    verdict(scheduler, pod.clone(), now).unwrap_err().to_string()
}

fn arrive(scheduler: &mut SchedulerState, pod: &PendingPod, now: Instant) -> Result<(), Rejection> {
    verdict(scheduler, pod.clone(), now)?;
    scheduler.arrive(&pod.meta.pod.uid, "ash", now)
}

#[test]
fn of_two_interleaved_gangs_one_starts_whole_and_the_other_holds_nothing() {
    let (mut scheduler, now) = ash(&[10; 5]);
    let (red, blue) = (gang("red", 3, whole(1)), gang("blue", 3, whole(1)));
    for pod in [&red[0], &blue[0], &red[1], &blue[1]] {
        assert!(reason(&mut scheduler, pod, now).contains("not all of its 3 members exist"));
    }
    assert_eq!(scheduler.cluster().holders().count(), 0);
    assert_eq!(arrive(&mut scheduler, &red[2], now), Err(Rejection::Held));
    assert!(
        reason(&mut scheduler, &blue[2], now).contains("2 of 3 fit; the third needs the whole")
    );
    assert_eq!(woken(&mut scheduler, now), ["red-0", "red-1"]);
    assert_eq!(arrive(&mut scheduler, &red[0], now), Err(Rejection::Held));
    assert_eq!(scheduler.bind(&uid("red-2"), "ash", now), Err(Rejection::Held));
    assert_eq!(arrive(&mut scheduler, &red[1], now), Ok(()));
    red.iter().for_each(|pod| drop(start(&mut scheduler, pod, now)));
    assert_eq!(scheduler.cluster().holders().count(), 3);

    red.iter().for_each(|pod| scheduler.observe_pod(&pod.meta.pod.uid, PodState::Absent, now));
    assert_eq!(woken(&mut scheduler, now), ["blue-0", "blue-1", "blue-2"]);
}

#[test]
fn a_member_with_no_gpu_counts_and_one_that_kube_scheduler_refuses_frees_the_room_of_all() {
    let (mut scheduler, now) = ash(&[10]);
    let mut pods = gang("mpi", 2, whole(1));
    pods[1].request = Request::default();
    park(&mut scheduler, &pods, now);
    assert_eq!(arrive(&mut scheduler, &pods[0], now), Err(Rejection::Held));
    let later = now + RESERVATION_LIFE;
    scheduler.actions(later);
    assert_eq!(scheduler.cluster().holders().count(), 0);
    let much_later = later + Duration::from_secs(3000);
    assert!(reason(&mut scheduler, &pods[0], much_later).contains("no node for its member mpi-1"));

    assert_eq!(arrive(&mut scheduler, &pods[1], much_later), Err(Rejection::Held));
    assert_eq!(arrive(&mut scheduler, &pods[0], much_later), Ok(()));
    assert_eq!(scheduler.bind(&uid("mpi-1"), "ash", much_later), Ok(Assignment::default()));
}

#[test]
fn a_gang_has_all_its_victims_evicted_in_one_action_or_none() {
    for (size, expected) in [(2, &["gnat", "moth"][..]), (3, &[])] {
        let (mut scheduler, now) = ash(&[10; 3]);
        for (card, (name, priority)) in
            [("gnat", 0), ("moth", 0), ("eagle", 9)].into_iter().enumerate()
        {
            scheduler.observe_pod(&uid(name), running(name, priority, card, 10), now);
        }
        let mut pods = gang("hawk", size, whole(1));
        pods.iter_mut().for_each(|pod| pod.meta.priority = 5);
        park(&mut scheduler, &pods, now);
        let offer = Offer { node: "ash".into(), victims: vec![uid("gnat")], breaches: 0 };
        assert_eq!(
            scheduler.amend_victims(&pods[0], vec![offer]),
            [],
            "kube-scheduler would preempt for one"
        );
        woken(&mut scheduler, now);
        let mut victims = evicted(&mut scheduler, now);
        victims.sort();
        assert_eq!(victims, expected);
        scheduler.eviction_refused(&uid("moth"), now);
        assert_eq!(scheduler.cluster().holders().count(), 3, "no member keeps its part");
    }
}

/// A leader has bound `red-0` and died. `blocker` has the other card.
fn with_half_a_gang(blocker: Option<&str>) -> (SchedulerState, Vec<PendingPod>, Instant) {
    let ((mut scheduler, now), red) = (ash(&[10; 2]), gang("red", 2, share(10, 0)));
    let PodState::Assigned { node, holder, request, mobility, .. } = running("red-0", 0, 0, 10)
    else {
        unreachable!()
    };
    scheduler.observe_pod(
        &uid("red-0"),
        PodState::Assigned { node, holder, request, mobility, meta: red[0].meta.clone() },
        now,
    );
    blocker.iter().for_each(|name| scheduler.observe_pod(&uid(name), running(name, 0, 1, 10), now));
    park(&mut scheduler, &red[1..], now);
    (scheduler, red, now)
}

#[test]
fn a_new_leader_finishes_half_a_gang_before_any_other_pod() {
    let (mut scheduler, red, now) = with_half_a_gang(None);
    assert!(verdict(&mut scheduler, ranked("wren", 0, share(1, 0)), now).is_err());
    start(&mut scheduler, &red[1], now);
}

#[test]
fn half_a_gang_that_cannot_be_finished_is_evicted_unless_members_have_run_to_their_end() {
    for (has_finished, expected) in [(false, &["red-0"][..]), (true, &[])] {
        let (mut scheduler, red, now) = with_half_a_gang(Some("hog"));
        assert_eq!(scheduler.actions(now), []);
        let actions = scheduler.actions(now + HALF_GANG_LIFE / 2);
        let [Action::ReadGangs(query)] = &actions[..] else { panic!("{actions:?}") };
        let finished = has_finished.then(|| red[0].meta.clone()).into_iter().collect();
        scheduler.observe_gangs(query, &GangFacts { finished, ..GangFacts::default() });
        assert!(evicted(&mut scheduler, now + HALF_GANG_LIFE / 2).is_empty());
        woken(&mut scheduler, now + HALF_GANG_LIFE / 2);
        assert_eq!(evicted(&mut scheduler, now + HALF_GANG_LIFE), expected);
    }
}

#[test]
fn a_pod_waits_for_its_pod_group_only_where_that_kind_is_installed() {
    let cases = [
        (None, None),
        (Some(("other", 1)), Some("does not exist")),
        (Some(("g", 2)), Some("its 2 members")),
        (Some(("g", 1)), None),
    ];
    for (groups, expected) in cases {
        let ((mut scheduler, now), mut pod) = (ash(&[10]), ranked("worker", 0, whole(1)));
        pod.meta.gang = Some(
            Membership { name: "g".into(), size: Size::Of(GroupKind::Volcano, "g".into()) }.into(),
        );
        assert!(reason(&mut scheduler, &pod, now).contains("yet to be read"));
        let sizes =
            groups.map(|(name, size)| (GroupKind::Volcano, [(name.to_owned(), size)].into()));
        let query = scheduler.gang_queries(now).remove(0);
        scheduler.observe_gangs(
            &query,
            &GangFacts { sizes: sizes.into_iter().collect(), ..GangFacts::default() },
        );
        scheduler.actions(now);
        match expected {
            Some(text) => assert!(reason(&mut scheduler, &pod, now).contains(text), "{text}"),
            None => assert_eq!(woken(&mut scheduler, now), ["worker"]),
        }
    }
}

#[test]
fn half_a_gang_comes_before_a_long_wait_and_an_older_pod() {
    let (mut scheduler, _, now) = with_half_a_gang(Some("hog"));
    let waited = Duration::from_secs(7200);
    let older =
        [PendingPod { waited, ..ranked("albatross", 0, whole(2)) }, ranked("auk", 0, whole(1))];
    park(&mut scheduler, &older, now);
    scheduler.actions(now);
    assert!(woken(&mut scheduler, now).is_empty() && scheduler.kept_for() == [uid("albatross")]);
    scheduler.observe_pod(&uid("hog"), PodState::Absent, now);
    assert_eq!(woken(&mut scheduler, now), ["red-1"]);
}
