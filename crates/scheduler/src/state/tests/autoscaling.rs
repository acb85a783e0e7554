use aliquot_cluster::autoscaling::identity::Identity;
use aliquot_cluster::autoscaling::pool::Pool;
use aliquot_cluster::autoscaling::protection::KEYS;
use aliquot_cluster::autoscaling::stand_in::manifests;
use aliquot_model::Dimension;
use aliquot_model::fixtures::quota;
use serde_json::{Value, from_value, json};

use super::*;
use crate::state::autoscaling::FILLING;
use crate::state::store::ScaledNode;

fn pools() -> [Pool; 2] {
    [("small", 8, "24000Mi"), ("large", 2, "80000Mi")].map(|(name, count, memory)| {
        let pool = json!({"name": name, "nodeSelector": {name: "yes"}, "cpu": "64", "memory": "512Gi",
            "gpus": [{"product": "A", "memory": memory, "count": count}]});
        Pool::new(&from_value(pool).unwrap()).unwrap()
    })
}

/// Adds pods that kube-scheduler has found no node for.
fn wait(scheduler: &mut SchedulerState, count: usize, ask: Ask, edit: impl Fn(&mut PendingPod)) {
    for _ in 0..count {
        let name = format!("pod-{}", scheduler.waiting());
        let mut pod = PendingPod { parked: true, ..pending(&name, app(ask)) };
        edit(&mut pod);
        scheduler.observe_pod(&uid(&name), PodState::Unbound(pod), Instant::now());
    }
}

fn wanted(scheduler: &mut SchedulerState, now: Instant) -> Vec<Value> {
    manifests("it", &scheduler.demand(now).stand_ins(&pools())).into_values().collect()
}

fn grown(scheduler: &mut SchedulerState) -> String {
    let wanted = wanted(scheduler, Instant::now());
    let pools = wanted.iter().map(|it| &it["metadata"]["labels"]["aliquot.dev/stand-in"]);
    pools.map(|it| it.as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn waiting_pods_get_as_many_nodes_as_they_need_when_packed() {
    type Edit = fn(&mut PendingPod);
    let (quarter, plain): (_, Edit) = (share(6000, 0), |_| {});
    let select = |pod: &mut PendingPod| {
        pod.selection.as_mut().unwrap().selector.insert("large".into(), "yes".into());
    };
    let cases: [(_, _, _, Edit, _); 12] = [
        ("a node's worth", 32, quarter, plain, "small"),
        ("one more", 33, quarter, plain, "small small"),
        ("by their slots", 81, share(100, 0), plain, "small small"),
        ("by their CPU", 5, quarter, |it| it.request.host.millicores = 16000, "small small"),
        ("too large for the first pool", 3, share(40000, 0), plain, "large"),
        ("they select the second", 1, quarter, select, "large"),
        ("they select one that has too few cards", 1, Ask { count: 3, ..quarter }, select, ""),
        ("too large for any", 3, share(80001, 0), plain, ""),
        ("too much CPU for any", 3, quarter, |it| it.request.host.millicores = 65000, ""),
        ("not yet tried", 3, quarter, |it| it.parked = false, ""),
        ("they wait for a volume", 3, quarter, |it| it.selection = None, ""),
        ("expendable", 3, quarter, |it| it.meta.priority = -11, ""),
    ];
    for (case, count, ask, edit, pools) in cases {
        let mut scheduler = SchedulerState::default();
        wait(&mut scheduler, count, ask, edit);
        assert_eq!(grown(&mut scheduler), pools, "{case}");
    }
}

#[test]
fn only_the_pods_within_their_quota_get_nodes_and_running_pods_count_towards_it() {
    for (limit, pools) in [(25000, ""), (20000 + 32 * 6000, "small"), (300_000, "small small")] {
        let (mut scheduler, now) = ash(&[24000]);
        scheduler.observe_pod(&uid("moth"), running("moth", 0, 0, 20000), now);
        scheduler.observe_quota("", "cap", quota(Dimension::Memory, limit));
        wait(&mut scheduler, 100, share(6000, 0), |_| {});
        assert_eq!(grown(&mut scheduler), pools, "{limit}");
    }
}

#[test]
fn each_zone_gets_stand_ins_of_its_own_which_keep_only_each_other_off_a_node() {
    let mut scheduler = SchedulerState::default();
    for zone in ["east", "west", "east"] {
        wait(&mut scheduler, 1, share(6000, 0), |pod| {
            pod.selection.as_mut().unwrap().selector.insert("zone".into(), zone.into());
        });
    }
    let wanted = wanted(&mut scheduler, Instant::now());
    let selectors: Vec<_> = wanted.iter().map(|it| &it["spec"]["nodeSelector"]).collect();
    assert_eq!(selectors.len(), 2);
    let repels = |one: usize, other: usize| {
        let group = &wanted[other]["metadata"]["labels"]["aliquot.dev/stand-in-group"];
        wanted[one]["spec"]["affinity"]["podAntiAffinity"].to_string().contains(&group.to_string())
    };
    assert_eq!([repels(0, 0), repels(0, 1)], [true, false]);
    for zone in ["east", "west"] {
        assert!(selectors.contains(&&json!({"small": "yes", "zone": zone})), "{selectors:?}");
    }
}

fn in_pool() -> (SchedulerState, Instant) {
    let (mut scheduler, now) = ash(&[24000]);
    let identity = Identity { label: "kubernetes.io/hostname", value: "ash.local".into() };
    let pools = vec!["small".into()];
    scheduler
        .observe_scaled_node("ash", Some(ScaledNode { identity, pools, ..Default::default() }));
    (scheduler, now)
}

#[test]
fn a_node_takes_up_a_stand_in_until_it_has_had_time_to_fill() {
    let (mut scheduler, now) = in_pool();
    wait(&mut scheduler, 1, share(6000, 0), |_| {});
    let first = wanted(&mut scheduler, now);
    assert!(!first[0].to_string().contains("ash.local"));
    scheduler.observe_pod(&uid("moth"), running("moth", 0, 0, 20000), now);
    assert_eq!(wanted(&mut scheduler, now), first);
    assert!(wanted(&mut scheduler, now + FILLING)[0].to_string().contains("ash.local"));

    let (mut successor, now) = in_pool();
    wait(&mut successor, 1, share(6000, 0), |_| {});
    successor.observe_pod(&uid("moth"), running("moth", 0, 0, 20000), now);
    assert!(wanted(&mut successor, now)[0].to_string().contains("ash.local"));
}

#[test]
fn a_node_is_protected_from_its_first_reservation_but_not_for_a_daemon_set() {
    let (mut scheduler, now) = in_pool();
    let mut daemon = running("monitor", 0, 0, 1000);
    if let PodState::Assigned { meta, .. } = &mut daemon {
        meta.is_daemon = true;
    }
    scheduler.observe_pod(&uid("monitor"), daemon, now);
    assert!(scheduler.wrongly_protected(true).is_empty());
    verdict(&mut scheduler, ranked("wren", 0, share(4000, 0)), now).unwrap();
    assert_eq!(scheduler.wrongly_protected(true), ["ash"]);
    let changes = scheduler.protection("ash", true);
    assert_eq!(KEYS.map(|key| changes[key].as_deref()), [Some("true"); 2]);
    assert!(scheduler.wrongly_protected(false).is_empty());
}
