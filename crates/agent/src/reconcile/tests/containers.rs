use aliquot_model::{Compute, DeviceId, Grant, LiveUsage, Mib, Share};

use super::*;
use crate::container::running::Cgroups;
use crate::discovery::hardware::Hardware;

fn start(state: &mut State, pod: &str, waited: u64) -> Option<Result<ContainerSpec, String>> {
    answer(
        state,
        Call::StartContainer { resource: "nvidia.com/gpu".into(), slots: [pod.into()].into() },
        waited,
    )
}

#[test]
fn a_container_gets_only_what_its_assignment_names() {
    let state = &mut node(&[pod("oak", "a", 1, false), pod("elm", "gone", 1, false)]);
    let nodes = start(state, "oak", 0).unwrap().unwrap().edits.device_nodes;
    assert_eq!(Vec::from_iter(nodes.iter().map(|it| it.path.to_str())), [Some("/dev/nvidia2")]);
    assert_refused(start(state, "elm", 0), "card gone is no longer on this node");
    assert_refused(start(state, "fir", 0), "checkpoint does not show the container");

    node_pods(state).checkpoint.own[1].container = "other".into();
    assert!(start(state, "oak", 4).is_none(), "a late assignment may be on its way");
    assert_refused(start(state, "oak", 5), "no GPU is assigned to container \"other\"");
}

#[test]
fn a_call_waits_for_the_watch_and_for_a_discovery_after_a_drivers_upgrade() {
    let state = &mut node(&[pod("oak", "a", 1, false), pod("elm", "a", 1, false)]);
    node_pods(state).pods.remove(&Uid("elm".into()));
    assert!(start(state, "elm", 9).is_none());
    assert_refused(start(state, "elm", 10), "has not heard of the pod");

    state.observed.is_hardware_stale = true;
    assert!(start(state, "oak", 20).is_none());
    let later = Instant::now() + Duration::from_secs(1);
    state.discovered((hardware(), LiveUsage::default()), later, later);
    assert!(start(state, "oak", 1).unwrap().is_ok());
}

#[test]
fn on_an_overbooked_card_the_pod_that_came_second_waits() {
    let fresh = &mut node(&[pod("fir", "a", 20000, false), pod("oak", "a", 4001, false)]);
    assert!(start(fresh, "fir", 0).unwrap().is_ok());
    assert_refused(start(fresh, "oak", 0), "card a has no room");
    let token = node_pods(fresh).checkpoint.own[1].token.clone();
    fresh.observed.limits.insert(token, aliquot_usage::Limits { cards: Vec::new() });
    assert!(start(fresh, "oak", 0).unwrap().is_ok(), "a restart is never refused");

    let after_a_reboot = &mut node(&[pod("oak", "a", 20000, true), pod("fir", "a", 4001, false)]);
    assert_refused(start(after_a_reboot, "fir", 0), "card a has no room");
    assert!(start(after_a_reboot, "oak", 0).unwrap().is_ok());
}

#[test]
fn a_pod_joins_a_claim_only_where_there_is_room_and_waits_for_one_whose_pod_is_gone() {
    let beside_one = |memory, is_used: bool| {
        let state = &mut node(&[pod("oak", "a", memory, false)]);
        node_pods(state).claims.push((Token::fresh(), claim("it", &[("", "a", 20000, 1)])));
        node_pods(state).pods.extend(is_used.then(|| (Uid("user".into()), user_of("it"))));
        start(state, "oak", 0)
    };
    assert!(beside_one(4000, true).unwrap().is_ok());
    assert_refused(beside_one(4001, true), "card a has no room");
    assert!(beside_one(4001, false).is_none());
}

#[test]
fn a_pod_waits_for_the_containers_of_a_deleted_pod_and_is_not_evicted_for_them() {
    let beside_one = |memory| {
        let (mut state, token) = (node(&[pod("oak", "a", memory, false)]), Token::fresh());
        let limits = "aliquot-limits 1\nid=a memoryMiB=20000 computeThousandths=0".parse().unwrap();
        (state.observed.tokens, state.observed.limits) =
            ([token.clone()].into(), [(token.clone(), limits)].into());
        state.observed.running = vec![(Some(token), Cgroups::new(""))];
        state
    };
    assert!(start(&mut beside_one(4000), "oak", 0).unwrap().is_ok());
    let state = &mut beside_one(4001);
    assert!(start(state, "oak", 19).is_none());
    assert_refused(start(state, "oak", 20), "still in use by the containers of a deleted pod");

    let removes = |state: &mut State| {
        reconcile(state, Instant::now())
            .0
            .iter()
            .any(|it| matches!(it, Action::File(FileAction::RemoveFiles(_))))
    };
    assert!(!removes(state));
    state.observed.running.clear();
    assert!(removes(state) && start(state, "oak", 0).unwrap().is_ok());
}

#[test]
fn a_share_that_could_not_load_the_limiter_does_not_start() {
    let mut pod = Pod::clone(&pod("oak", "a", 9, false));
    pod.spec.as_mut().unwrap().host_users = Some(false);
    let state = &mut node(&[pod.into()]);
    assert!(start(state, "oak", 0).unwrap().is_ok());
    state.hardware.is_noexec = true;
    assert_refused(start(state, "oak", 0), "mounted noexec");
}

#[test]
fn a_cap_allows_for_the_drivers_memory_and_is_hard_where_the_administrator_says() {
    let limits = |hard_compute_cap| {
        let mut hardware = Hardware { hard_compute_cap, ..hardware() };
        hardware.gpus[0].device.driver_memory = Mib(480);
        let grants =
            [Grant { id: DeviceId("a".into()), share: Share::new(Mib(12000), Compute(300)) }];
        let given = crate::reconcile::containers::common_spec(
            &grants,
            ("", Compute::NONE),
            &hardware,
            |_, _| None,
        )
        .unwrap();
        (given.limits.cards[0].memory_mib, given.limits.cards[0].ceiling_thousandths)
    };
    assert_eq!([false, true].map(limits), [(11760, None), (11760, Some(300))]);
}
