use super::*;
use crate::inventory::DeviceId;

fn pinned(name: &str, ask: Ask) -> PodState {
    stray(ranked(name, 0, ask), "ash", false)
}

/// Each chore's kind and pod.
fn chores(ledger: &mut Ledger, now: Instant) -> Vec<String> {
    let spell = |chore| match chore {
        Chore::Assign { pod, .. } => format!("assign {}", pod.name),
        Chore::Explain { pod, .. } => format!("explain {}", pod.name),
        Chore::EvictOverbooked(pod) => format!("evict {}", pod.name),
        other => format!("{other:?}"),
    };
    ledger.chores(now).into_iter().map(spell).collect()
}

#[test]
fn a_pod_with_a_node_gets_cards_there_or_is_told_once_why_not() {
    let (mut ledger, now) = ash(&[24000]);
    ledger.observe_node("birch", Ok(cards(&[24000])), Report::default(), now);
    for name in ["elm", "fir"] {
        ledger.observe_pod(&uid(name), pinned(name, share(20000, 0)), now);
    }
    assert_eq!(chores(&mut ledger, now), ["assign elm", "explain fir"]);
    let later = now + RESERVATION_LIFE;
    assert_eq!(chores(&mut ledger, later), ["assign elm"], "until the watch shows it");
    ledger.observe_pod(&uid("elm"), PodState::Absent, later);
    assert_eq!(chores(&mut ledger, later), ["assign fir"]);
}

#[test]
fn a_pod_with_a_mistake_gets_no_cards() {
    let (mut ledger, now) = ash(&[24000]);
    let PodState::Unassigned(mut pod) = pinned("elm", whole(1)) else { panic!() };
    pod.refusal = Some("its list of cards is malformed".into());
    ledger.observe_pod(&uid("elm"), PodState::Unassigned(pod), now);
    assert_eq!(chores(&mut ledger, now), ["explain elm"]);
}

#[test]
fn the_pods_of_other_programs_nodes_are_left_alone() {
    let (mut ledger, now) = (Ledger::default(), Instant::now());
    ledger.observe_pod(&uid("elm"), pinned("elm", whole(1)), now);
    assert_eq!(ledger.chores(now), [], "it has no agent");
    let report = Report { pod: Some(uid("agent")), ..Report::default() };
    ledger.observe_node("ash", Ok(cards(&[24000])), report, now);
    assert_eq!(ledger.chores(now), [], "it has been handed back");
}

#[test]
fn a_pod_in_the_kubelets_checkpoint_is_counted_and_never_assigned_whichever_is_seen_first() {
    let sighting = [("c0".to_owned(), vec![DeviceId("1".into())])].into();
    let report = Report { inherited: [(uid("elm"), sighting)].into(), ..Report::default() };
    for order in [[true, false], [false, true]] {
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        for is_pod in order {
            match is_pod {
                true => ledger.observe_pod(&uid("elm"), pinned("elm", whole(1)), now),
                false => ledger.observe_node("ash", Ok(cards(&[8000, 24000])), report.clone(), now),
            }
            assert_eq!(ledger.chores(now), []);
        }
        assert!(verdict(&mut ledger, ranked("fir", 0, share(8001, 0)), now).is_err());
        assert!(verdict(&mut ledger, ranked("oak", 0, share(8000, 0)), now).is_ok());
    }
}

#[test]
fn a_pod_that_its_node_refuses_is_evicted_only_if_the_books_agree() {
    let (mut ledger, now) = ash(&[24000]);
    let report = Report { overbooked: [uid("fir")].into(), ..Report::default() };
    ledger.observe_node("ash", Ok(cards(&[24000])), report, now);
    ledger.observe_pod(&uid("fir"), running("fir", 0, 0, 20000), now);
    assert_eq!(ledger.chores(now), []);
    ledger.observe_pod(&uid("oak"), running("oak", 0, 0, 20000), now);
    assert_eq!(chores(&mut ledger, now), ["evict fir"]);
}
