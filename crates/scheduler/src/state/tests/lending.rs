use aliquot_model::fixtures::guarantee;
use aliquot_model::{Dimension, Host};

use super::*;

fn of(namespace: &str, name: &str, priority: i32) -> PendingPod {
    let mut pod = ranked(name, priority, whole(1));
    (pod.meta.pod.namespace, pod.request.scope.namespace) = (namespace.into(), namespace.into());
    pod.request.host.millicores = 1000;
    pod
}

/// `guest` has both cards, and all the CPU.
fn with_guests(guarantees: &[&str]) -> (SchedulerState, Instant) {
    let (mut scheduler, now) = ash(&[10; 2]);
    scheduler.observe_allocatable("ash", Some(Host { millicores: 2000, ..Host::AMPLE }));
    guarantees
        .iter()
        .for_each(|it| scheduler.observe_quota(it, "q", guarantee(Dimension::Count, 1)));
    for (created, name) in [(0, "old"), (1, "young")] {
        let mut pod = of("guest", name, 9);
        pod.meta.created = created;
        start(&mut scheduler, &pod, now);
    }
    (scheduler, now)
}

#[test]
fn an_owner_gets_its_room_back_though_kube_scheduler_never_asks_and_the_borrower_cannot_retake_it()
{
    let (mut scheduler, now) = with_guests(&["owner", "guest"]);
    park_unasked(&mut scheduler, &[of("owner", "first", 0), of("owner", "second", 0)], now);
    woken(&mut scheduler, now);
    assert_eq!(evicted(&mut scheduler, now), ["young"]);
    scheduler.observe_pod(&uid("young"), PodState::Absent, now);
    assert!(verdict(&mut scheduler, of("guest", "again", 9), now).is_err());
    assert_eq!(woken(&mut scheduler, now), ["first"]);
    start(&mut scheduler, &of("owner", "first", 0), now);

    let offer = Offer { node: "ash".into(), victims: vec![uid("first")], breaches: 0 };
    assert_eq!(scheduler.amend_victims(&of("guest", "again", 9), vec![offer]), []);
    assert!(verdict(&mut scheduler, of("guest", "again", 9), now).is_err());
    assert!(evicted(&mut scheduler, now).is_empty());
}

#[test]
fn a_namespace_with_no_guarantee_is_no_borrower() {
    let (mut scheduler, now) = with_guests(&["owner"]);
    park(&mut scheduler, &[of("owner", "first", 0)], now);
    woken(&mut scheduler, now);
    assert!(evicted(&mut scheduler, now).is_empty());
    scheduler.observe_quota("guest", "q", guarantee(Dimension::Count, 0));
    woken(&mut scheduler, now);
    assert_eq!(evicted(&mut scheduler, now), ["young"]);
}

#[test]
fn nobody_is_evicted_for_a_pod_that_kube_scheduler_refuses_on_a_node_with_cpu_to_spare() {
    let (mut scheduler, now) = with_guests(&["owner", "guest"]);
    scheduler.observe_allocatable("ash", Some(Host::AMPLE));
    park_unasked(&mut scheduler, &[of("owner", "first", 99)], now);
    woken(&mut scheduler, now);
    assert!(evicted(&mut scheduler, now).is_empty());
}

#[test]
fn room_that_is_kept_for_one_pod_does_not_use_up_its_namespaces_guarantee() {
    let ((mut scheduler, now), mut large) =
        (with_guests(&["owner", "guest"]), of("owner", "large", 0));
    large.request.asks[0].ask.count = 2;
    park(&mut scheduler, &[large], now);
    let later = now + std::time::Duration::from_secs(3600);
    woken(&mut scheduler, later);
    assert_eq!(scheduler.kept_for(), [uid("large")]);
    assert_eq!(verdict(&mut scheduler, of("owner", "small", 0), later), Err(Rejection::Nominated));
}
