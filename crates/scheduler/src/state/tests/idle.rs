use super::*;

/// Three pods of priority 9 have a card each, and the agent reports these as idle.
fn with_idle(idle: &[&str]) -> (SchedulerState, Instant) {
    let (mut scheduler, now) = ash(&[10; 3]);
    for name in ["busy", "notebook", "other"] {
        let mut pod = ranked(name, 9, whole(1));
        pod.meta.controller = Some(uid(&format!("{name}-set")));
        start(&mut scheduler, &pod, now);
    }
    report(&mut scheduler, idle, now);
    (scheduler, now)
}

fn report(scheduler: &mut SchedulerState, idle: &[&str], now: Instant) {
    let report =
        NodeReport { idle: idle.iter().map(|it| uid(it)).collect(), ..NodeReport::default() };
    scheduler.observe_node("ash", Ok(cards(&[10; 3])), report, now);
}

fn victims_of(scheduler: &mut SchedulerState, pod: PendingPod, now: Instant) -> Vec<String> {
    assert!(verdict(scheduler, pod.clone(), now).is_err());
    park(scheduler, &[pod], now);
    woken(scheduler, now);
    evicted(scheduler, now)
}

#[test]
fn an_idle_pod_gives_way_to_one_of_lower_priority_but_only_when_that_waits() {
    let (mut scheduler, now) = with_idle(&["notebook"]);
    assert!(evicted(&mut scheduler, now).is_empty());
    assert_eq!(victims_of(&mut scheduler, ranked("job", 0, whole(1)), now), ["notebook"]);
}

#[test]
fn it_goes_before_a_busy_pod_and_not_in_vain() {
    let (mut scheduler, now) = with_idle(&["other"]);
    assert!(victims_of(&mut scheduler, ranked("large", 0, whole(2)), now).is_empty());
    assert_eq!(victims_of(&mut scheduler, ranked("urgent", 99, whole(1)), now), ["other"]);
}

#[test]
fn a_pod_that_already_waits_gets_the_room_of_one_that_falls_idle() {
    let (mut scheduler, now) = with_idle(&[]);
    assert!(victims_of(&mut scheduler, ranked("job", 0, whole(1)), now).is_empty());
    report(&mut scheduler, &["notebook"], now);
    woken(&mut scheduler, now);
    assert_eq!(evicted(&mut scheduler, now), ["notebook"]);
}

#[test]
fn a_deployments_pods_are_of_one_lineage_through_a_rollout() {
    let lineage = |name: &str, hash| {
        let labels = aliquot_cluster::labels::Labels::new([("pod-template-hash", hash)]);
        PodMeta { labels, controller: Some(uid(hash)), ..ranked(name, 0, whole(1)).meta }.lineage()
    };
    assert_eq!(lineage("my-lab-5d8-abcde", "5d8"), lineage("my-lab-77f-fghij", "77f"));
    assert_ne!(lineage("my-lab-5d8-abcde", "5d8"), lineage("my-web-77f-fghij", "77f"));
}

#[test]
fn its_replacement_evicts_nobody() {
    let (mut scheduler, now) = with_idle(&["notebook"]);
    let (job, mut again) = (ranked("job", 0, whole(1)), ranked("again", 9, whole(1)));
    victims_of(&mut scheduler, job.clone(), now);
    scheduler.observe_pod(&uid("notebook"), PodState::Absent, now);
    start(&mut scheduler, &job, now);
    report(&mut scheduler, &["other"], now);
    again.meta.controller = Some(uid("notebook-set"));
    assert!(victims_of(&mut scheduler, again, now).is_empty());
}
