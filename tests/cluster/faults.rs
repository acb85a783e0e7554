//! One part is killed in the middle of a burst. Nothing that runs is disturbed, no card is
//! overbooked, and every replica that fits runs in the end.

use aliquot_sim::Machine;
use serde_json::Value;
use xtask::examples::why_waiting;

use crate::pods::{self, container, deployment, pod, simple, step};
use crate::testbed::{Testbed, setup};

/// Four cards hold four of these each.
const QUARTER: &str = "nvidia.com/gpu=1 nvidia.com/gpumem=6000";
const ROOM: usize = 16;

fn survive(fault: impl Fn(&Testbed)) {
    let machine = Machine::default().with_nvidia("NVIDIA A10", 24000, &[2, 3, 1, 0]);
    let Some(testbed) = Testbed::shared(&setup(machine)) else { return };
    let inventory = testbed.inventory();
    let with_init = pod("settled", &[step("warm-up", QUARTER)], &[container("main", QUARTER)]);
    testbed
        .apply(&pods::list(&[deployment(2, &with_init), deployment(2, &simple("plain", QUARTER))]))
        .unwrap();
    testbed.await_pods("the first pods to run", |all| pods::running(all) == 4);

    // Two more than fit, so that a scheduler that forgot a pod would show.
    testbed
        .apply(&pods::list(&["a", "b"].map(|name| deployment(3, &simple(name, QUARTER)))))
        .unwrap();
    let before = testbed.await_pods("the burst to begin", |all| all.len() > 4);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            testbed.kubectl(&["scale", "deployments", "a", "b", "--replicas=7"]).unwrap()
        });
        fault(&testbed);
    });

    let after = testbed.await_pods("every replica that fits to run", |all| {
        pods::assert_no_card_is_overbooked(&inventory, all);
        let is_out_of_room =
            |pod: &&Value| why_waiting(pod).is_some_and(|why| why.contains("0 MiB of memory free"));
        pods::running(all) == ROOM && all.iter().filter(is_out_of_room).count() == 2
    });
    let failed = ["get", "events", "--field-selector=reason=UnexpectedAdmissionError", "-o=name"];
    assert_eq!(testbed.kubectl(&failed).unwrap(), "");
    for pod in before.iter().filter(|pod| pods::is_running(pod)) {
        pods::assert_is_undisturbed(pod, &after);
    }
    for pod in after.iter().filter(|pod| pods::is_running(pod)) {
        pods::assert_holds_its_record(&testbed, &inventory, pod);
    }
}

#[test]
fn the_scheduler_is_killed() {
    survive(|testbed| testbed.kill("aliquot"));
}

#[test]
fn the_agent_is_killed() {
    survive(|testbed| testbed.kill("agent"));
}

/// Nothing holds the kubelet back here.
#[test]
#[ignore = "it reboots the node"]
fn the_kubelet_dies_with_the_agent_and_then_the_node_reboots() {
    let machine = Machine::default().with_nvidia("NVIDIA A10", 24000, &[0, 1]);
    let Some(testbed) = Testbed::with_node(&setup(machine.clone())) else { return };
    testbed.apply(&deployment(4, &simple("plain", QUARTER)).to_string()).unwrap();
    let before = testbed.await_pods("the pods to run", |all| pods::running(all) == 4);
    let await_replicas = |count: usize, is_new: &dyn Fn(&Value) -> bool| {
        let are_all = |all: &[Value]| {
            all.len() == count && pods::running(all) == count && all.iter().all(is_new)
        };
        testbed.await_pods("every replica to run, and no failed pod to be left", are_all)
    };

    testbed.kill("agent");
    testbed.restart("kubelet").unwrap();
    testbed.kubectl(&["scale", "deployment", "plain", "--replicas=6"]).unwrap();
    let after = await_replicas(6, &|_| true);
    before.iter().for_each(|pod| pods::assert_is_undisturbed(pod, &after));

    testbed.reboot_as(&machine);
    let container = |pod: &Value| pod["status"]["containerStatuses"][0]["containerID"].clone();
    await_replicas(6, &|pod| after.iter().all(|it| container(it) != container(pod)));
}

#[test]
fn the_kubelet_restarts() {
    survive(Testbed::restart_kubelet);
}
