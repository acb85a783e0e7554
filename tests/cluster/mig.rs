//! Cards that are cut on demand, and AMD's partition modes.

use std::collections::BTreeMap;

use aliquot_sim::Machine;
use serde_json::{Value, json};

use crate::pods::{self, Report, simple};
use crate::testbed::{Testbed, setup};

/// What the simulated driver has been made to do.
const STATE: &str = "/usr/lib/x86_64-linux-gnu/mig.state";

fn start(machine: &Machine, rules: &[&str]) -> Option<Testbed> {
    let values = rules.iter().map(|it| format!("gpus.cards{it}")).collect();
    Testbed::with_node(&xtask::cluster::Setup { values, ..setup(machine.clone()) })
}

fn driver(testbed: &Testbed) -> BTreeMap<String, String> {
    let state = testbed.shell(&format!("cat {STATE} || true"));
    state
        .lines()
        .filter_map(|it| it.split_once('='))
        .map(|(path, it)| (path.into(), it.into()))
        .collect()
}

/// Waits until the driver has GPU instances with just these starts, on all cards together.
pub fn await_instances(testbed: &Testbed, wanted: &[&str]) {
    let check = || {
        let mut starts: Vec<_> = driver(testbed)
            .into_iter()
            .filter(|it| it.0.ends_with("/start"))
            .map(|it| it.1)
            .collect();
        starts.sort();
        anyhow::ensure!(starts == wanted, "{starts:?}");
        Ok(Some(()))
    };
    testbed.until(&format!("instances at {wanted:?}"), check).unwrap();
}

/// Checks that the running pod can open the instance at the place of its record and no other, and
/// returns its id.
fn instance_of(testbed: &Testbed, name: &str) -> String {
    let (pod, report) = (testbed.get(&["pod", name]).unwrap(), Report::of(testbed, name, "main"));
    let grant = pods::assignment(&pod).containers["main"][0].clone();
    let (state, id) = (driver(testbed), report.limits().unwrap().cards[0].id.clone());
    let own = state.iter().find(|it| *it.1 == id).unwrap().0.strip_suffix("uuid").unwrap();
    let [gi_id, start, slices] =
        ["gi_id", "start", "slices"].map(|it| state[&format!("{own}{it}")].parse::<u8>().unwrap());
    assert_eq!((Some(start), Some(slices)), (grant.share.start, grant.share.slices), "{name}");
    let minor = testbed.inventory().device(&grant.id).unwrap().minor.0;
    let first = 3 + minor * 135 + 9 * u32::from(gi_id);
    let mut caps = report.lines("node /dev/nvidia-caps/");
    caps.sort_by_key(|it| (it.len(), *it));
    assert_eq!(caps, [first, first + 1].map(|it| format!("nvidia-cap{it} 511:{it}")), "{name}");
    assert!(report.lines("preload ").is_empty(), "an instance holds itself");
    id
}

fn run(testbed: &Testbed, name: &str, profile: &str) -> String {
    testbed.run(&simple(name, &format!("nvidia.com/mig-{profile}=1")));
    instance_of(testbed, name)
}

fn delete(testbed: &Testbed, name: &str) {
    testbed.kubectl(&["delete", "pod", name]).unwrap();
}

#[test]
fn an_a100_is_cut_anew_for_each_pod_with_no_command_from_anyone() {
    let mut machine = Machine::a100s(&[2]);
    let Some(testbed) = start(&machine, &["[0].mode=mig"]) else { return };
    let mut by_memory = simple("half", "nvidia.com/gpu=1 nvidia.com/gpumem=20480");
    by_memory["metadata"]["annotations"] = json!({"nvidia.com/vgpu-mode": "mig"});
    by_memory["spec"]["nodeSelector"] =
        json!({"nvidia.com/mig-3g.20gb.product": "NVIDIA-A100-SXM4-40GB-MIG-3g.20gb"});
    let half = testbed.run(&by_memory);
    instance_of(&testbed, "half");
    let first = run(&testbed, "oak", "2g.10gb");
    run(&testbed, "elm", "2g.10gb");
    testbed.await_labels(&[
        ("nvidia.com/mig-2g.10gb.count", Some("2")),
        ("aliquot.dev/mig.free-slices", Some("0")),
    ]);
    testbed.await_output("top -o wide", |it| {
        it.contains("0 of 8 slices free")
            && it.contains("3g.20gb at slice 4")
            && it.contains(&first)
    });
    let metrics = testbed.scrape("agent");
    assert!(
        metrics.lines().any(
            |it| it.starts_with("aliquot_card_mig_instances") && it.contains(r#""2g.10gb"} 2"#)
        ),
        "{metrics}"
    );

    // The same place, for the next tenant.
    testbed.apply(&simple("fir", "nvidia.com/mig-2g.10gb=1").to_string()).unwrap();
    testbed.await_output("explain fir", |it| it.contains("no place for a 2g.10gb"));
    delete(&testbed, "oak");
    assert_ne!(run(&testbed, "fir", "2g.10gb"), first);
    pods::assert_is_undisturbed(&half, &testbed.pods().unwrap());

    machine.gpus[0].set("monitor_holds", "gpu_instances");
    testbed.change_machine(&machine).unwrap();
    testbed.kubectl(&["delete", "pods", "--all"]).unwrap();

    let is_all_taken = || {
        Ok((testbed.inventory().devices[0].slicing.as_ref().unwrap().taken.len() == 3)
            .then_some(()))
    };
    testbed.until("the slices to count as taken", is_all_taken).unwrap();
    testbed.apply(&simple("whole", "nvidia.com/mig-7g.40gb=1").to_string()).unwrap();
    testbed.await_event("whole", "no place for a 7g.40gb");
    machine.gpus[0].set("monitor_holds", Value::Null);
    testbed.change_machine(&machine).unwrap();
    run(&testbed, "whole", "7g.40gb");
    await_instances(&testbed, &["0"]);
    testbed.await_clean_diagnosis();
}

/// Each change of the driver's kills the agent twice: before it, and after it.
#[test]
fn an_h100_follows_demand_though_its_agent_dies_at_each_step() {
    let mut machine = Machine::default().with_h100s(&[0]);
    let Some(testbed) = start(&machine, &["[0].mode=auto"]) else { return };
    let whole = testbed.run(&simple("whole", "nvidia.com/gpu=1"));
    pods::assert_holds_its_record(&testbed, &testbed.inventory(), &whole);
    machine.rest.insert("dies_at_each_change".into(), true.into());
    testbed.change_machine(&machine).unwrap();
    let revive_until = |deaths: &str| {
        let check = || {
            // A new pod spares the kubelet's growing pauses.
            let selector = "-l=app.kubernetes.io/component=agent";
            let status = &testbed.get(&["pods", "-n=aliquot", selector])?["items"][0]["status"]["containerStatuses"]
                [0];
            if status["lastState"]["terminated"].is_object()
                && !status["state"]["running"].is_object()
            {
                testbed.kubectl(&["delete", "pods", "-n=aliquot", selector])?;
            }
            Ok(driver(&testbed).remove("counts/deaths").filter(|it| it == deaths))
        };
        testbed.until(&format!("{deaths} deaths"), check).unwrap();
    };

    // The mode, the GPU instance and the compute instance, and then the same backwards.
    testbed.apply(&simple("cut", "nvidia.com/mig-3g.40gb=1").to_string()).unwrap();
    testbed.await_event("cut", "can be cut only once it is idle");
    delete(&testbed, "whole");
    revive_until("6");
    run(&testbed, "cut", "3g.40gb");
    await_instances(&testbed, &["4"]);
    delete(&testbed, "cut");
    revive_until("12");
    let share = testbed.run(&simple("share", "nvidia.com/gpu=1 nvidia.com/gpumem=3000"));
    pods::assert_holds_its_record(&testbed, &testbed.inventory(), &share);
    await_instances(&testbed, &[]);
    assert_eq!(driver(&testbed)["gpus/0/mig_mode"], "disabled");
}

#[test]
fn other_peoples_instances_stay_an_a100_is_not_reset_and_an_empty_amd_card_is_partitioned() {
    let mut machine = Machine::a100s(&[0, 1]).with_amd("AMD Instinct MI300X", 196_608, 1);
    machine.gpus[0].cut(&[3]);
    machine.gpus[1].set("mig_mode", "disabled");
    machine.amd_gpus[0].has_partition_modes = true;
    let Some(testbed) = start(&machine, &["[0].mode=mig"]) else { return };
    testbed.await_event("ash", "run `nvidia-smi -i 1 -mig 1`");
    let by_hand = testbed.run(&simple("by-hand", "nvidia.com/mig-3g.20gb=1"));
    pods::assert_holds_its_record(&testbed, &testbed.inventory(), &by_hand);
    run(&testbed, "beside", "3g.20gb");
    testbed.run(&simple("amd", "amd.com/gpu=1"));

    // As when someone destroys it under an idle pod.
    testbed.shell(&format!("rm {STATE}"));
    await_instances(&testbed, &["0", "4"]);
    ["by-hand", "beside"].iter().for_each(|it| delete(&testbed, it));
    await_instances(&testbed, &["0"]);

    let mode = || testbed.shell("cat /sys/bus/pci/devices/0000:c0:00.0/current_compute_partition");
    testbed.install(&["gpus.cards[0].computePartition=cpx".into()]).unwrap();
    testbed.await_output("top", |it| it.contains("changing mode, once it is empty"));
    assert_eq!(mode(), "SPX\n");
    delete(&testbed, "amd");
    testbed.until("the mode to be set", || Ok((mode() == "CPX\n").then_some(()))).unwrap();
    machine.amd_gpus[0].partitions = 4;
    testbed.change_machine(&machine).unwrap();
    testbed.await_slots("amd.com/gpu", 4);
}

#[test]
#[ignore = "it takes minutes"]
fn after_a_reboot_each_replica_runs_on_an_instance_again() {
    let machine = Machine::default().with_h100s(&[0]);
    let Some(testbed) = start(&machine, &["[0].mode=mig"]) else { return };
    testbed
        .apply(&pods::deployment(3, &simple("web", "nvidia.com/mig-2g.20gb=1")).to_string())
        .unwrap();
    let containers = |pods: &[Value]| {
        let running = pods.iter().filter(|it| pods::is_running(it));
        Vec::from_iter(
            running.map(|it| it["status"]["containerStatuses"][0]["containerID"].clone()),
        )
    };
    let before = containers(&testbed.await_pods("three to run", |it| pods::running(it) == 3));
    testbed.signal(&testbed.get(&["pods", "-n=aliquot", "-l=app.kubernetes.io/component=agent"]).unwrap()["items"][0]["status"]["containerStatuses"][0], "SIGSTOP");
    testbed.shell(&format!("rm -r {STATE} /dev/nvidia-caps"));
    testbed.reboot_as(&machine);
    let is_back =
        |all: &[Value]| containers(all).iter().filter(|it| !before.contains(it)).count() == 3;
    let pods = testbed.await_pods("three to run again", is_back);
    pods::names_running(&pods).into_iter().for_each(|it| drop(instance_of(&testbed, it)));
    await_instances(&testbed, &["0", "2", "4"]);
}
