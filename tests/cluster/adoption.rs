//! Aliquot takes over a node that has running GPU pods, and hands it back.

use aliquot_model::{NodeReport, Record};
use aliquot_sim::Machine;
use serde_json::{Value, json};

use crate::pods::{self, simple};
use crate::predecessor::{Predecessor, placed};
use crate::testbed::{Testbed, one_card, setup};

const HAMI: &str = "hami.io/vgpu-devices-allocated";
const VOLCANO_MEMORY: &str = "volcano.sh/vgpu-memory";

/// NVIDIA's plugin has card 0, HAMi card 1, Volcano card 2, tkestack card 3, and AMD's plugin its first.
fn run_under_each_predecessor(testbed: &Testbed, machine: &Machine) -> Vec<Value> {
    let uuid = |card: usize| machine.gpus[card].uuid.as_str();
    let ids = |card, suffix| format!("{}-{suffix}", uuid(card));
    let run = |visible, resources: &[(&str, &str)], pod: Value| {
        let _plugin = Predecessor::start(testbed, visible, resources);
        testbed.run(&pod)
    };
    let volcano = [ids(0, "*10"), ids(0, "memory-*23999"), ids(0, "core-*100")];
    vec![
        run(
            "0",
            &[("nvidia.com/gpu.shared", &format!("{}::*2", uuid(0)))],
            placed("sliced", "nvidia.com/gpu.shared=1", json!({})),
        ),
        run("0", &[("nvidia.com/gpu", uuid(0))], placed("nvidia", "nvidia.com/gpu=1", json!({}))),
        // Its ids are of another card, and only its record has the memory.
        run(
            uuid(1),
            &[("nvidia.com/gpu", &ids(3, "*10"))],
            placed(
                "hami",
                "nvidia.com/gpu=1",
                json!({HAMI: format!("{},NVIDIA,20000,0:;", uuid(1))}),
            ),
        ),
        // These two name no card to the kubelet, so that only their records can.
        run(
            "",
            &[
                ("volcano.sh/vgpu-number", &volcano[0]),
                (VOLCANO_MEMORY, &volcano[1]),
                ("volcano.sh/vgpu-cores", &volcano[2]),
            ],
            placed(
                "volcano",
                "volcano.sh/vgpu-number=1 volcano.sh/vgpu-memory=21000 volcano.sh/vgpu-cores=50",
                json!({"volcano.sh/vgpu-ids-new": format!("{},NVIDIA,21000,50:", uuid(2))}),
            ),
        ),
        run(
            "",
            &[
                ("tencent.com/vcuda-core", "tencent.com/vcuda-core-*400"),
                ("tencent.com/vcuda-memory", "tencent.com/vcuda-memory-268435456-*372"),
            ],
            placed(
                "tkestack",
                "tencent.com/vcuda-core=30 tencent.com/vcuda-memory=85",
                json!({"tencent.com/predicate-gpu-idx-0": "0"}),
            ),
        ),
        run("", &[("amd.com/gpu", "0000:c0:00.0")], placed("amd", "amd.com/gpu=1", json!({}))),
    ]
}

fn report(testbed: &Testbed) -> NodeReport {
    let node = testbed.get(&["node", "ash"]).unwrap();
    NodeReport::decode(node["metadata"]["annotations"][NodeReport::NAME].as_str().unwrap()).unwrap()
}

#[test]
#[ignore = "it waits five minutes for the kubelet to forget a plugin"]
fn each_predecessors_pods_run_on_and_new_pods_fit_around_them() {
    let machine = Machine::default().with_nvidia("NVIDIA A10", 24000, &[2, 3, 1, 0]);
    let machine = machine.with_amd("AMD Instinct MI210", 65520, 2);
    let Some(testbed) = Testbed::before_install(&setup(machine.clone())) else { return };
    let old = run_under_each_predecessor(&testbed, &machine);
    testbed.move_in(&[]).unwrap();

    // Each fits only beside one old pod, or on the one idle card, once those before it are placed.
    let inventory = testbed.inventory();
    let newcomers = [
        ("beside-hami", "nvidia.com/gpumem=4000", 1),
        ("beside-volcano", "volcano.sh/vgpu-memory=3000 volcano.sh/vgpu-cores=50", 2),
        ("beside-tkestack", "tencent.com/vcuda-core=70 tencent.com/vcuda-memory=8", 3),
        ("beside-amd", "amd.com/gpu=1", 1),
    ];
    for (name, limits, index) in newcomers {
        let pod = testbed.run(&simple(name, limits));
        pods::assert_holds_its_record(&testbed, &inventory, &pod);
        let card = inventory.device(&pods::assignment(&pod).containers["main"][0].id).unwrap();
        assert_eq!(card.index.0, index, "{name}");
    }
    testbed.apply(&simple("yew", "nvidia.com/gpumem=200").to_string()).unwrap();
    testbed.await_event("yew", "has 192 MiB of memory free");

    let status = |pod: &Value| pod["status"]["containerStatuses"][0].clone();
    let now = |pod: &Value| testbed.get(&["pod", pods::name(pod)]).unwrap();
    for pod in &old {
        assert_eq!(now(pod)["metadata"]["annotations"], pod["metadata"]["annotations"]);
        assert_eq!(status(&now(pod))["containerID"], status(pod)["containerID"]);
        testbed.kill_container(&status(pod));
    }
    let restarts = |all: &[Value]| all.iter().filter(|it| status(it)["restartCount"] == 1).count();
    let before = testbed.await_pods("the old pods to restart", |all| {
        restarts(all) == old.len() && pods::running(all) == old.len() + newcomers.len()
    });
    testbed.restart_kubelet();
    // Once a new pod runs, the kubelet has judged all the others.
    testbed.run(&simple("witness", ""));
    for pod in before.iter().filter(|pod| pods::is_running(pod)) {
        pods::assert_is_undisturbed(pod, &testbed.pods().unwrap());
    }

    // The kubelet takes five minutes to forget a plugin, and fails its resource's pods meanwhile.
    testbed.kubectl(&["delete", "pods", "--all"]).unwrap();
    let is_retiring = || Ok(report(&testbed).retiring.contains(VOLCANO_MEMORY).then_some(()));
    testbed.until("the inherited amounts to retire", is_retiring).unwrap();
    testbed.apply(&simple("fir", "volcano.sh/vgpu-memory=3000").to_string()).unwrap();
    testbed.await_event("fir", "until it has forgotten the plugin");
    let is_cleared = || {
        let capacity = testbed.get(&["node", "ash"])?["status"]["capacity"].take();
        let amounts = [VOLCANO_MEMORY, "volcano.sh/vgpu-cores", "tencent.com/vcuda-memory"];
        let are_listed = amounts.iter().all(|it| capacity[it] == "1G");
        Ok((are_listed && capacity.get("nvidia.com/gpu.shared").is_none()).then_some(()))
    };
    let wait = || testbed.until("the dead resources to be cleared", is_cleared);
    wait().or_else(|_| wait()).or_else(|_| wait()).unwrap();
    testbed.await_pods("fir to run", |all| pods::running(all) == 1);
    // Each amount retires by its own clock.
    let is_bare = || {
        let report = report(&testbed);
        anyhow::ensure!(
            report == NodeReport { pod: report.pod.clone(), ..NodeReport::default() },
            "{report:?}"
        );
        Ok(Some(()))
    };
    testbed.until("nothing inherited to be left", is_bare).unwrap();
}

#[test]
fn a_node_that_is_handed_back_gets_no_pods_of_ours_and_its_own_are_left_alone() {
    let machine = one_card(24000);
    let Some(testbed) = Testbed::with_node(&setup(machine.clone())) else { return };
    let ours = testbed.run(&simple("oak", "nvidia.com/gpumem=3000"));
    testbed.install(&["agent.nodeSelector.no=such-node".into()]).unwrap();
    testbed.await_slots("nvidia.com/gpu", 0);

    // The Node has slots again, and still has its inventory.
    let uuid = &machine.gpus[0].uuid;
    let _hami = Predecessor::start(&testbed, uuid, &[("nvidia.com/gpu", &format!("{uuid}-*20"))]);
    let record = json!({HAMI: format!("{uuid},NVIDIA,3000,0:;")});
    testbed.run(&placed("hami", "nvidia.com/gpu=1 nvidia.com/gpumem=3000", record.clone()));
    testbed.apply(&simple("fir", "nvidia.com/gpumem=3000").to_string()).unwrap();
    testbed.await_event("fir", "Aliquot agent is not running");
    let hami = testbed.get(&["pod", "hami"]).unwrap();
    assert!(pods::assignment(&hami).containers.is_empty(), "{hami}");
    pods::assert_is_undisturbed(&ours, &testbed.pods().unwrap());
}

#[test]
fn a_canary_touches_only_its_own_namespaces_and_nodes() {
    let mut setup = setup(one_card(24000));
    setup.values = vec![
        "webhook.namespaceSelector.matchLabels.kubernetes\\.io/metadata\\.name=default".into(),
    ];
    let testbed = Testbed::without_node(&setup);
    testbed.kubectl(&["create", "namespace", "theirs"]).unwrap();
    testbed.add_node("birch", json!({"hami.io/node-nvidia-register": "[]"}));
    let mut theirs = [
        simple("unrouted", "nvidia.com/gpu=1"),
        simple("routed", "nvidia.com/gpu=1"),
        simple("no-count", "volcano.sh/vgpu-memory=3000"),
        simple("in-bytes", "nvidia.com/gpu=1 nvidia.com/gpumem=1Gi"),
        placed("placed", "nvidia.com/gpu=1", json!({HAMI: "GPU-b,NVIDIA,3000,0:;"})),
    ];
    theirs[1]["spec"]["schedulerName"] = json!("hami-scheduler");
    theirs[4]["spec"]["nodeName"] = json!("birch");
    theirs.iter_mut().for_each(|pod| pod["metadata"]["namespace"] = json!("theirs"));
    testbed
        .until("their pods to be made", || testbed.apply(&pods::list(&theirs)).map(Some))
        .unwrap();

    // HAMi's webhook may be called first.
    let mut ours = [simple("oak", "nvidia.com/gpu=1"), simple("yew", "nvidia.com/gpu=1")];
    ours[0]["spec"]["schedulerName"] = json!("hami-scheduler");
    testbed.apply(&ours[0].to_string()).unwrap();
    testbed.await_pods("oak to be placed", |all| all[0]["spec"]["nodeName"] == "ash");
    testbed.apply(&ours[1].to_string()).unwrap();
    testbed.await_event("yew", "1 node has no NVIDIA GPU");

    for pod in &theirs {
        let stored = testbed.get(&["pod", "--namespace=theirs", pods::name(pod)]).unwrap();
        let scheduler = pod["spec"]["schedulerName"].as_str().unwrap_or("default-scheduler");
        assert_eq!(stored["spec"]["schedulerName"], scheduler);
    }
    let writes = testbed.writes().unwrap();
    assert!(writes.contains("/namespaces/default/pods/oak/binding"));
    assert!(
        !writes.contains("/namespaces/theirs/") && !writes.contains("/nodes/birch"),
        "{writes}"
    );
}
