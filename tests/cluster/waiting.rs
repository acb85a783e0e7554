//! A pod with no room waits, says why, and runs once there is room.

use aliquot_model::{Inventory, NodeReport, Record};
use serde_json::{Value, json};
use xtask::examples::why_waiting;

use crate::pods::{self, deployment, simple};
use crate::testbed::{Testbed, one_card, setup};

#[test]
fn the_third_replica_runs_when_one_has_really_ended_and_not_before() {
    let Some(testbed) = Testbed::shared(&setup(one_card(24000))) else { return };
    // PID 1 ignores SIGTERM, so a deleted pod lasts until this test ends it.
    let mut half = simple("half", "nvidia.com/gpu=1 nvidia.com/gpumem=12000");
    half["spec"]["terminationGracePeriodSeconds"] = json!(3600);
    testbed.apply(&deployment(3, &half).to_string()).unwrap();

    let is_waiting = |pod: &&Value| why_waiting(pod).is_some();
    let all = testbed.await_pods("two to run", |all| {
        pods::running(all) == 2 && all.iter().any(|it| is_waiting(&it))
    });
    let third = pods::name(all.iter().find(is_waiting).unwrap());
    let event = testbed.await_event(third, "needs 12000 MiB of one card");
    assert!(event.contains("has 0 MiB of memory free, of 24000 MiB"), "{event}");

    // Left by their Deployment, the pods are not replaced.
    testbed.kubectl(&["delete", "deployments,replicasets", "--all", "--cascade=orphan"]).unwrap();
    testbed.kubectl(&["delete", "replicasets", "--all", "--cascade=orphan"]).unwrap();
    let leaving = all.iter().find(|pod| pods::is_running(pod)).unwrap();
    testbed.kubectl(&["delete", "pod", pods::name(leaving), "--wait=false"]).unwrap();
    testbed.await_event(pods::name(leaving), "Stopping container");
    // A pod that comes now is judged by a scheduler that has seen the deletion begin.
    testbed.apply(&simple("probe", "nvidia.com/gpumem=1").to_string()).unwrap();
    testbed.await_event("probe", "has 0 MiB of memory free");
    testbed.kubectl(&["delete", "pod", "probe"]).unwrap();
    assert!(testbed.get(&["pod", third]).unwrap()["spec"]["nodeName"].is_null());

    testbed.kill_container(&leaving["status"]["containerStatuses"][0]);
    testbed.await_pods("the third to run", |all| all.len() == 2 && pods::running(all) == 2);
}

/// A reservation expires with no event in the cluster, so only Aliquot can prompt the retry.
#[test]
fn room_that_only_the_scheduler_sees_wakes_a_waiting_pod() {
    let testbed = Testbed::shared_without_node(&setup(one_card(24000)));
    let call = json!({"Pod": simple("never-bound", "nvidia.com/gpu=1"), "NodeNames": ["ash"]});
    let reply = testbed.post("127.0.0.1/8780/filter", &call);
    assert!(reply.contains(r#""NodeNames":["ash"]"#), "{reply}");

    testbed.apply(&simple("yew", "nvidia.com/gpumem=3000").to_string()).unwrap();
    testbed.await_event("yew", "has 0 MiB of memory free");
    let all = testbed.await_pods("yew to be placed", |all| all[0]["spec"]["nodeName"] == "ash");
    assert!(all[0]["metadata"]["annotations"]["aliquot.dev/retry"].is_string());
}

#[test]
fn a_pod_that_waits_for_an_agent_runs_when_it_is_back() {
    let Some(testbed) = Testbed::with_node(&setup(one_card(24000))) else { return };
    testbed.await_slots("nvidia.com/gpu", 10);
    testbed.install(&["agent.nodeSelector.no=such-node".into()]).unwrap();
    testbed.await_slots("nvidia.com/gpu", 0);
    testbed.apply(&simple("fir", "nvidia.com/gpumem=3000").to_string()).unwrap();
    testbed.await_event("fir", "Insufficient nvidia.com/gpu");
    testbed.install(&[]).unwrap();
    testbed.await_pods("fir to run", |all| pods::running(all) == 1);
}

#[test]
#[ignore = "it reboots the node"]
fn a_waiting_pod_runs_after_its_node_has_rebooted() {
    let Some(testbed) = Testbed::with_node(&setup(one_card(24000))) else { return };
    let mut oak = simple("oak", "nvidia.com/gpu=1");
    oak["spec"]["restartPolicy"] = json!("Never");
    testbed.run(&oak);
    testbed.apply(&simple("fir", "nvidia.com/gpumem=3000").to_string()).unwrap();
    testbed.await_event("fir", "has 0 MiB of memory free");

    let mut renumbered = one_card(24000);
    renumbered.gpus[0].minor = 3;
    testbed.reboot_as(&renumbered);
    let all = testbed.await_pods("fir to run", |all| pods::names_running(all) == ["fir"]);
    assert_eq!(testbed.inventory().devices[0].minor.0, 3);
    pods::assert_holds_its_record(&testbed, &testbed.inventory(), &all[0]);
}

#[test]
fn a_node_takes_pods_while_its_agent_runs_whatever_its_clock_says() {
    let testbed = Testbed::shared_without_node(&setup(one_card(24000)));
    testbed.kubectl(&["cordon", "ash"]).unwrap();
    let mut agent = simple("agent", "");
    agent["metadata"]["labels"] =
        json!({"app.kubernetes.io/name": "aliquot", "app.kubernetes.io/component": "agent"});
    agent["spec"]["nodeName"] = json!("birch");
    testbed.apply(&agent.to_string()).unwrap();
    let pod =
        serde_json::from_value(testbed.get(&["pod", "agent"]).unwrap()["metadata"]["uid"].take())
            .unwrap();
    let report = NodeReport { pod, ..NodeReport::default() }.encode();
    testbed.add_node(
        "birch",
        json!({Inventory::NAME: testbed.inventory().encode(), NodeReport::NAME: report}),
    );

    for (name, time) in
        [("behind", "2001-01-01T00:00:00-12:00"), ("far-ahead", "2099-01-01T00:00:00+14:00")]
    {
        let set_ready = |status: &str| {
            let ready = json!({"type": "Ready", "status": status, "lastTransitionTime": time, "lastProbeTime": time});
            let patch = format!(
                "--patch={}",
                json!({"status": {"startTime": time, "conditions": [ready]}})
            );
            testbed.kubectl(&["patch", "pod", "agent", "--subresource=status", &patch]).unwrap();
        };
        set_ready("False");
        // Too large to have anything reserved, if the scheduler has not seen that yet. No webhook
        // adds its count.
        let probe = simple("probe", "nvidia.com/gpu=1 nvidia.com/gpumem=99000");
        let call = json!({"Pod": probe, "NodeNames": ["birch"]});
        let is_seen = || {
            let reply = testbed.post("127.0.0.1/8780/filter", &call);
            anyhow::ensure!(reply.contains("agent is not running"), "{reply}");
            Ok(Some(()))
        };
        testbed.until("the scheduler to miss the agent", is_seen).unwrap();
        testbed.apply(&simple(name, "nvidia.com/gpumem=3000").to_string()).unwrap();
        testbed.await_event(name, "Aliquot agent is not running");
        set_ready("True");
        testbed.await_event(name, "to birch");
    }
}
