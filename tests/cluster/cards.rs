//! MIG instances and partitions, the mode of each card, and its health.

use aliquot_model::Health;
use aliquot_sim::Machine;
use serde_json::{Value, json};

use crate::pods::{self, simple};
use crate::testbed::{Testbed, setup};

const SHARE: &str = "nvidia.com/gpumem=3000";

/// Runs a pod, checks that it holds its record, and returns the indexes of its devices.
fn indexes(testbed: &Testbed, name: &str, limits: &str) -> Vec<u32> {
    let (pod, inventory) = (testbed.run(&simple(name, limits)), testbed.inventory());
    pods::assert_holds_its_record(testbed, &inventory, &pod);
    pods::assignment(&pod).containers["main"]
        .iter()
        .map(|it| inventory.device(&it.id).unwrap().index.0)
        .collect()
}

fn configure(testbed: &Testbed, values: &str) {
    testbed
        .install(&values.split(' ').map(|value| format!("gpus.{value}")).collect::<Vec<_>>())
        .unwrap();
}

fn restarts(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]["restartCount"]
}

#[test]
fn instances_and_partitions_are_offered_under_the_names_that_label_them() {
    let mut machine = Machine::eight_halved_a100s().with_amd("AMD Instinct MI300X", 196_608, 1);
    machine.amd_gpus[0].partitions = 4;
    let Some(testbed) = Testbed::with_node(&setup(machine)) else { return };
    testbed.await_labels(&[
        ("nvidia.com/mig-3g.20gb.count", Some("16")),
        ("aliquot.dev/gpu.count", Some("9")),
    ]);
    testbed.await_slots("nvidia.com/mig-3g.20gb", 16);
    indexes(&testbed, "one", "nvidia.com/mig-3g.20gb=1");
    indexes(&testbed, "other", "nvidia.com/mig-3g.20gb=1");
    assert_eq!(indexes(&testbed, "plain-partition", "amd.com/gpu=1"), [0]);

    configure(&testbed, "migStrategy=single amdStrategy=mixed");
    testbed.await_labels(&[
        ("nvidia.com/gpu.product", Some("A100-SXM4-40GB-MIG-3g.20gb")),
        ("nvidia.com/mig-3g.20gb.count", None),
        ("amd.com/gpu.compute-memory-partition", Some("cpx_nps4")),
    ]);
    testbed.await_slots("nvidia.com/gpu", 16);
    assert_eq!(
        indexes(&testbed, "single", "nvidia.com/gpu=1"),
        [1],
        "both instances of card 0 are still taken"
    );
    assert_eq!(indexes(&testbed, "named-partitions", "amd.com/cpx_nps4=2"), [0, 0]);
    pods::assert_no_card_is_overbooked(&testbed.inventory(), &testbed.pods().unwrap());
}

#[test]
fn each_card_has_its_own_mode_and_a_change_disturbs_no_pod() {
    let mut machine = Machine::default().with_nvidia("A100-SXM4-40GB", 40537, &[0, 1, 2, 3]);
    machine.gpus[2].cut(&[]);
    let Some(testbed) = Testbed::with_node(&setup(machine)) else { return };
    assert_eq!(indexes(&testbed, "early", SHARE), [0]);
    let own_pods =
        || testbed.kubectl(&["get", "pods", "-n=aliquot", "-o=jsonpath={..containerID}"]).unwrap();
    let before = own_pods();

    let rules = "nodes[0].names={ash} nodes[0].cards[0].indexes={0} nodes[0].cards[0].mode=host \
                 cards[0].slots=2 cards[1].indexes={1} cards[1].mode=whole";
    configure(&testbed, rules);
    // Two on card 3, one on card 1, and the one that the early pod holds.
    testbed.await_slots("nvidia.com/gpu", 4);
    let modes: Vec<_> = testbed.inventory().devices.iter().map(|it| it.mode.to_string()).collect();
    assert_eq!(modes, ["host", "whole", "MIG", "shared"]);
    assert_eq!([indexes(&testbed, "a", SHARE), indexes(&testbed, "b", SHARE)], [[3], [3]]);
    testbed.apply(&simple("c", SHARE).to_string()).unwrap();
    testbed.await_event("c", "has no free slot, of 2");
    assert_eq!(indexes(&testbed, "whole", "nvidia.com/gpu=1"), [1]);

    // The chart's schema would refuse it.
    let patch = json!({"data": {"gpus.yaml": "cards: [{mode: hots}]"}}).to_string();
    testbed.kubectl(&["patch", "configmap", "aliquot", "-n=aliquot", "-p", &patch]).unwrap();
    testbed.await_event("ash", "unknown variant `hots`");
    assert_eq!(testbed.inventory().devices[0].slots, 0, "the last good settings stand");

    // The pod on the withdrawn card ran on, and can even restart there.
    let early = testbed.get(&["pod", "early"]).unwrap();
    assert_eq!((restarts(&early), own_pods()), (&json!(0), before));
    testbed.kill_container(&early["status"]["containerStatuses"][0]);
    let is_back = |pod: &Value| *restarts(pod) == 1 && pods::is_running(pod);
    testbed
        .until("the early pod to restart", || {
            Ok(Some(testbed.get(&["pod", "early"])?).filter(is_back))
        })
        .unwrap();
}

#[test]
fn a_fault_takes_out_one_card_and_it_returns_only_when_it_has_recovered() {
    let mut machine = Machine::default().with_nvidia("NVIDIA A10", 24000, &[0, 1, 2, 3]);
    let Some(testbed) = Testbed::with_node(&setup(machine.clone())) else { return };
    let await_health = |expected: [bool; 4]| {
        let health = || {
            testbed
                .inventory()
                .devices
                .iter()
                .map(|it| it.health == Health::Healthy)
                .collect::<Vec<_>>()
        };
        testbed
            .until(&format!("the health {expected:?}"), || Ok((health() == expected).then_some(())))
            .unwrap();
    };

    // An application's Xid, a passing one, a double-bit ECC error, and a card off the bus.
    let events =
        json!([{"gpu": 0, "xid": 31}, {"gpu": 1, "xid": 94}, {"gpu": 2}, {"gpu": 3, "xid": 79}]);
    machine.rest.insert("events".into(), events);
    machine.gpus[3].set("lost", true);
    testbed.change_machine(&machine).unwrap();
    await_health([true, false, false, false]);
    assert!(testbed.await_event("ash", "fallen off the bus").contains(&machine.gpus[3].uuid));
    testbed.await_event("ash", "Xid 94");
    testbed
        .await_labels(&[("nvidia.com/gpu.count", Some("3")), ("aliquot.dev/gpu.count", Some("3"))]);
    assert_eq!(indexes(&testbed, "oak", "nvidia.com/gpu=1"), [0]);

    testbed.kill("agent");
    await_health([true, true, false, false]);
    testbed.await_event("ash", "takes pods again");

    machine.gpus[3].set("lost", false);
    testbed.change_machine(&machine).unwrap();
    await_health([true, true, false, true]);

    // The next agent meets a driver that fails to start once, and then a damaged log of faults.
    machine.rest.remove("events");
    testbed.change_machine(&machine).unwrap();
    for damage in ["", "echo junk > /run/aliquot/faults.json"] {
        let agent =
            testbed.get(&["pods", "-n=aliquot", "-l=app.kubernetes.io/component=agent"]).unwrap();
        testbed.signal(&agent["items"][0]["status"]["containerStatuses"][0], "SIGSTOP");
        testbed.shell(&format!("rm /usr/lib/*/nvml.facts; {damage}"));
        testbed
            .kubectl(&[
                "delete",
                "pods",
                "-n=aliquot",
                "-l=app.kubernetes.io/component=agent",
                "--grace-period=1",
            ])
            .unwrap();
        await_health([false; 4]);
        testbed.change_machine(&machine).unwrap();
        await_health([true, true, false, true]);
    }
}
