//! A pod with no room waits, says why, and runs once there is room.

use serde_json::{Value, json};
use xtask::examples::why_waiting;
use xtask::shell::Run;

use crate::pods::{self, deployment, simple};
use crate::testbed::{Testbed, one_card, setup};

#[test]
fn the_third_replica_runs_when_one_has_really_ended_and_not_before() {
    let Some(testbed) = Testbed::with_node(&setup(one_card(24000))) else { return };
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
    // A pod that comes now is judged on books that have seen the deletion begin.
    testbed.apply(&simple("probe", "nvidia.com/gpumem=1").to_string()).unwrap();
    testbed.await_event("probe", "has 0 MiB of memory free");
    testbed.kubectl(&["delete", "pod", "probe"]).unwrap();
    assert!(testbed.get(&["pod", third]).unwrap()["spec"]["nodeName"].is_null());

    testbed.kill_container(&leaving["status"]["containerStatuses"][0]);
    testbed.await_pods("the third to run", |all| all.len() == 2 && pods::running(all) == 2);
}

/// A reservation expires with no event in the cluster, so only Aliquot can prompt the retry.
#[test]
fn room_that_only_the_books_show_wakes_a_waiting_pod() {
    let testbed = Testbed::without_node(&setup(one_card(24000)));
    let call = json!({"Pod": simple("never-bound", "nvidia.com/gpu=1"), "NodeNames": ["ash"]});
    let post = r#"exec 3<>/dev/tcp/127.0.0.1/8780
        printf 'POST /filter HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: %s\r\n\r\n%s' ${#0} "$0" >&3
        cat <&3"#;
    let reply = testbed.command("bash").args(["-c", post, &call.to_string()]).read().unwrap();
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
