use std::time::Instant;

use aliquot_cluster::pod_state::PodState;
use aliquot_model::{DeviceId, NodeReport};

use super::*;
use crate::state::reservation::RESERVATION_LIFE;
use crate::state::store::SchedulerState;

fn pinned(name: &str, ask: Ask) -> PodState {
    unassigned(ranked(name, 0, ask), "ash", false)
}

/// Each action's kind and pod.
fn actions(scheduler: &mut SchedulerState, now: Instant) -> Vec<String> {
    let spell = |action| match action {
        Action::Assign { pod, .. } => format!("assign {}", pod.name),
        Action::Explain { pod, .. } => format!("explain {}", pod.name),
        Action::EvictOverbooked(pod) => format!("evict {}", pod.name),
        other => format!("{other:?}"),
    };
    scheduler.actions(now).into_iter().map(spell).collect()
}

#[test]
fn a_pod_with_a_node_gets_cards_there_or_is_told_once_why_not() {
    let (mut scheduler, now) = ash(&[24000]);
    scheduler.observe_node("birch", Ok(cards(&[24000])), NodeReport::default(), now);
    for name in ["elm", "fir"] {
        scheduler.observe_pod(&uid(name), pinned(name, share(20000, 0)), now);
    }
    assert_eq!(actions(&mut scheduler, now), ["assign elm", "explain fir"]);
    let later = now + RESERVATION_LIFE;
    assert_eq!(actions(&mut scheduler, later), ["assign elm"], "until the watch shows it");
    scheduler.observe_pod(&uid("elm"), PodState::Absent, later);
    assert_eq!(actions(&mut scheduler, later), ["assign fir"]);
}

#[test]
fn a_pod_with_a_mistake_gets_no_cards() {
    let (mut scheduler, now) = ash(&[24000]);
    let PodState::Unassigned(mut pod) = pinned("elm", whole(1)) else { panic!() };
    pod.refusal = Some("its list of cards is malformed".into());
    scheduler.observe_pod(&uid("elm"), PodState::Unassigned(pod), now);
    assert_eq!(actions(&mut scheduler, now), ["explain elm"]);
}

#[test]
fn the_pods_of_other_programs_nodes_are_left_alone() {
    let (mut scheduler, now) = (SchedulerState::default(), Instant::now());
    scheduler.observe_pod(&uid("elm"), pinned("elm", whole(1)), now);
    assert_eq!(scheduler.actions(now), [], "it has no agent");
    let report = NodeReport { pod: Some(uid("agent")), ..NodeReport::default() };
    scheduler.observe_node("ash", Ok(cards(&[24000])), report, now);
    assert_eq!(scheduler.actions(now), [], "it has been handed back");
}

#[test]
fn a_pod_in_the_kubelets_checkpoint_is_counted_and_never_assigned_whichever_is_seen_first() {
    let checkpointed = [("c0".to_owned(), vec![DeviceId("1".into())])].into();
    let report =
        NodeReport { inherited: [(uid("elm"), checkpointed)].into(), ..NodeReport::default() };
    for order in [[true, false], [false, true]] {
        let (mut scheduler, now) = (SchedulerState::default(), Instant::now());
        for is_pod in order {
            match is_pod {
                true => scheduler.observe_pod(&uid("elm"), pinned("elm", whole(1)), now),
                false => {
                    scheduler.observe_node("ash", Ok(cards(&[8000, 24000])), report.clone(), now)
                }
            }
            assert_eq!(scheduler.actions(now), []);
        }
        assert!(verdict(&mut scheduler, ranked("fir", 0, share(8001, 0)), now).is_err());
        assert!(verdict(&mut scheduler, ranked("oak", 0, share(8000, 0)), now).is_ok());
    }
}

#[test]
fn a_pod_that_its_node_refuses_is_evicted_only_if_the_scheduler_agrees() {
    let (mut scheduler, now) = ash(&[24000]);
    let report = NodeReport { overbooked: [uid("fir")].into(), ..NodeReport::default() };
    scheduler.observe_node("ash", Ok(cards(&[24000])), report, now);
    scheduler.observe_pod(&uid("fir"), running("fir", 0, 0, 20000), now);
    assert_eq!(scheduler.actions(now), []);
    scheduler.observe_pod(&uid("oak"), running("oak", 0, 0, 20000), now);
    assert_eq!(actions(&mut scheduler, now), ["evict fir"]);
}
