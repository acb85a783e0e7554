//! A pod of higher priority gets its room, and nobody is evicted in vain.

use aliquot_sim::Machine;
use serde_json::{Value, json};

use crate::pods::{self, deployment, simple};
use crate::testbed::{Testbed, one_card, setup};

fn add_classes(testbed: &Testbed) {
    let class = |(name, value, policy)| {
        json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name},
            "value": value, "preemptionPolicy": policy})
    };
    let lower = "PreemptLowerPriority";
    let classes =
        [("lowest", 1, lower), ("low", 2, lower), ("high", 9, lower), ("polite", 9, "Never")];
    testbed.apply(&pods::list(&classes.map(class))).unwrap();
}

fn ranked(name: &str, class: &str, limits: &str) -> Value {
    let mut pod = simple(name, limits);
    (pod["spec"]["priorityClassName"], pod["metadata"]["labels"]) =
        (class.into(), json!({"app": name}));
    pod
}

#[test]
fn a_share_is_made_room_for_and_the_room_is_kept() {
    let Some(testbed) = Testbed::shared(&setup(one_card(24000))) else { return };
    add_classes(&testbed);
    let gnat = testbed.run(&ranked("gnat", "lowest", "nvidia.com/gpumem=1000"));
    // It lasts until this test ends it, and its replacement is waiting by then.
    let mut moth = ranked("moth", "low", "nvidia.com/gpumem=12000");
    moth["spec"]["terminationGracePeriodSeconds"] = json!(3600);
    testbed.apply(&deployment(1, &moth).to_string()).unwrap();
    let moth = testbed.await_pods("moth to run", |all| pods::running(all) == 2).remove(1);

    let in_vain = [
        ranked("roc", "high", "nvidia.com/gpumem=24001"),
        ranked("dove", "polite", "nvidia.com/gpumem=16000"),
    ];
    testbed.apply(&pods::list(&in_vain)).unwrap();
    testbed.await_event("roc", "has 11000 MiB of memory free");
    testbed.await_event("dove", "has 11000 MiB of memory free");
    testbed.kubectl(&["delete", "pods", "roc", "dove"]).unwrap();

    testbed
        .kubectl(&["create", "pdb", "guard", "--selector=app=moth", "--min-available=1"])
        .unwrap();
    let is_counted =
        || Ok((testbed.get(&["pdb", "guard"])?["status"]["currentHealthy"] == 1).then_some(()));
    testbed.until("the budget to cover moth", is_counted).unwrap();
    testbed.apply(&ranked("hawk", "high", "nvidia.com/gpumem=16000").to_string()).unwrap();
    let event = testbed.await_event(pods::name(&moth), "to make GPU room for pod");
    assert!(event.contains("against its disruption budget"), "{event}");
    testbed.await_event("hawk", "room is kept for the pod");
    // It would fit beside moth, and would then leave hawk short.
    testbed.apply(&ranked("wren", "low", "nvidia.com/gpumem=10000").to_string()).unwrap();
    testbed.await_event("wren", "has 0 MiB of memory free");
    // As kube-scheduler does from 1.35 on. The next leader must still know whose the room is.
    let clear = r#"--patch={"status": {"nominatedNodeName": null}}"#;
    let is_nominated = || {
        Ok((testbed.get(&["pod", "hawk"])?["status"]["nominatedNodeName"] == "ash").then_some(()))
    };
    testbed.until("hawk to be nominated", is_nominated).unwrap();
    testbed.shell("kubectl scale -n aliquot deployment --all --replicas=0
        kubectl wait -n aliquot pods -l app.kubernetes.io/component=scheduler --for=delete --timeout=2m");
    testbed.kubectl(&["patch", "pod", "hawk", "--subresource=status", clear]).unwrap();
    let conditions = testbed.get(&["pod", "hawk"]).unwrap()["status"]["conditions"].to_string();
    assert!(conditions.contains("aliquot.dev/NominatedNode"), "{conditions}");
    testbed.shell("kubectl scale -n aliquot deployment --all --replicas=1");
    testbed.until("hawk to be nominated again", is_nominated).unwrap();
    testbed.await_scheduler().unwrap();
    testbed.await_output("explain hawk", |it| {
        it.contains("has preempted on ash") && !it.contains("make it fit")
    });

    testbed.kill_container(&moth["status"]["containerStatuses"][0]);
    let all = testbed.await_pods("hawk to run", |all| pods::names_running(all) == ["gnat", "hawk"]);
    pods::assert_is_undisturbed(&gnat, &all);
    pods::assert_no_card_is_overbooked(&testbed.inventory(), &all);
}

#[test]
fn when_kube_scheduler_preempts_the_pod_also_gets_its_card() {
    let mut setup = setup(Machine::default().with_nvidia("NVIDIA A10", 24000, &[0, 1]));
    setup.values = vec!["gpus.cards[0].mode=whole".into()];
    let Some(testbed) = Testbed::with_node(&setup) else { return };
    add_classes(&testbed);
    let on_card = |name, class, index: &str, more: &str| {
        let mut pod = ranked(name, class, &format!("nvidia.com/gpu=1 {more}"));
        pod["metadata"]["annotations"] = json!({"nvidia.com/use-gpuindexes": index});
        pod
    };
    let seat = r#"--patch={"status": {"capacity": {"example.com/seat": "1"}}}"#;
    testbed.kubectl(&["patch", "node", "ash", "--subresource=status", seat]).unwrap();
    testbed.await_slots("example.com/seat", 1);
    let gnat = testbed.run(&on_card("gnat", "lowest", "0", ""));
    testbed.run(&on_card("moth", "low", "1", ""));
    testbed.run(&ranked("hog", "lowest", "example.com/seat=1"));

    // With both slots taken, kube-scheduler alone would evict gnat for each of these.
    testbed.apply(&on_card("roc", "high", "7", "").to_string()).unwrap();
    testbed.await_event("roc", "Insufficient nvidia.com/gpu");
    testbed.apply(&on_card("hawk", "high", "1", "example.com/seat=1").to_string()).unwrap();
    let all = testbed.await_pods("hawk to run", |all| pods::names_running(all) == ["gnat", "hawk"]);
    pods::assert_is_undisturbed(&gnat, &all);
}
