//! Manifests that were written for HAMi, Volcano vGPU and tkestack mean what their authors meant.

use aliquot_model::{Grant, Inventory};
use aliquot_sim::Machine;
use serde_json::{Value, json};
use xtask::shell::Run;

use crate::expected::{EXPECTED, machine, manifest};
use crate::pods::{self, Report, simple};
use crate::testbed::{Testbed, setup};

fn spell(inventory: &Inventory, pod: &Value) -> String {
    let card = |Grant { id, share }: &Grant| {
        format!(
            "{}:{}:{}",
            inventory.device(id).unwrap().index.0,
            share.memory.0,
            share.compute.0 / 10
        )
    };
    pods::assignment(pod).containers.values().flatten().map(card).collect::<Vec<_>>().join(" ")
}

/// The same object with containers that report, and that need no image but the tests' own.
fn with_image_swapped(testbed: &Testbed, manifest: &str) -> Value {
    let mut convert = testbed.command("kubectl");
    convert.args(["create", "--dry-run=client", "-o=json", "-f", "-"]).feed(manifest).unwrap();
    let mut object: Value = serde_json::from_str(&convert.read().unwrap()).unwrap();
    let at = if object["kind"] == "Pod" { "/spec" } else { "/spec/template/spec" };
    let spec = object.pointer_mut(at).unwrap();
    spec["terminationGracePeriodSeconds"] = json!(1);
    for list in ["initContainers", "containers"] {
        for container in spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            let lasts = list == "containers" || container["restartPolicy"] == "Always";
            let stand_in = if lasts { pods::container("", "") } else { pods::step("", "") };
            container["image"] = stand_in["image"].clone();
            container["command"] = stand_in["command"].clone();
        }
    }
    object
}

#[test]
fn the_kubelet_gives_each_of_the_peers_manifests_what_it_expects() {
    let mut setup = setup(machine());
    setup.values.push("scheduler.serveHamiSchedulerName=true".into());
    // The default policy learns from each pod, and so may prefer another of the equal cards.
    setup.values.push("placement.cardPolicy=binpack".into());
    let Some(testbed) = Testbed::with_node(&setup) else { return };
    let inventory = testbed.inventory();
    // The others name Volcano's scheduler.
    for (name, expected) in EXPECTED.into_iter().filter(|(name, _)| !name.starts_with("volcano")) {
        let object = with_image_swapped(&testbed, &manifest(name));
        testbed.apply(&object.to_string()).unwrap();
        let all = testbed.await_pods(name, |all| pods::running(all) == expected.len());
        let given: Vec<_> = all.iter().map(|pod| spell(&inventory, pod)).collect();
        assert_eq!(given, expected, "{name}");
        all.iter().for_each(|pod| pods::assert_holds_its_record(&testbed, &inventory, pod));

        let (container, assignment) = (&all[0]["spec"]["containers"][0], pods::assignment(&all[0]));
        let ceiling = assignment.containers.values().flatten().find_map(|it| it.share.ceiling);
        let wanted =
            [("hami-priority", 400), ("tkestack-share", 600)].into_iter().find(|it| it.0 == name);
        assert_eq!(ceiling.map(|it| it.0), wanted.map(|it| it.1), "{name}");
        if name == "hami-priority" {
            assert_eq!(container["env"][1], json!({"name": "CUDA_TASK_PRIORITY", "value": "0"}));
        }
        testbed.kubectl(&["delete", "deployments,jobs,pods", "--all", "--wait=false"]).unwrap();
        testbed.await_pods("the pods to go", <[Value]>::is_empty);
    }
    let error = testbed.apply(&manifest("hami-mistake-4gi")).unwrap_err();
    assert!(error.to_string().ends_with("write 4096"), "{error}");
}

#[test]
fn a_pod_of_each_dialect_runs_and_an_index_is_not_a_minor() {
    let mut machine =
        Machine::default().with_nvidia("NVIDIA A10", 24000, &[2, 3, 1, 0, 6, 7, 5, 4]);
    machine.bridge(3, 6);
    let Some(testbed) = Testbed::with_node(&setup(machine)) else { return };
    let inventory = testbed.inventory();
    let cards_of = |manifest: &Value| {
        let pod = testbed.run(manifest);
        pods::assert_holds_its_record(&testbed, &inventory, &pod);
        spell(&inventory, &pod)
    };

    let mut picky = simple("picky", "nvidia.com/gpumem=3000");
    picky["metadata"]["annotations"] =
        json!({"nvidia.com/use-gpuindexes": "0,1", "nvidia.com/nouse-gpuindexes": "1"});
    assert_eq!(cards_of(&picky), "0:3000:0");
    assert!(Report::of(&testbed, "picky", "main").lines("node ").contains(&"/dev/nvidia2 195:2"));

    let cases = [
        ("vgpu", "volcano.sh/vgpu-memory-percentage=20 volcano.sh/vgpu-cores=10", "0:4800:10"),
        ("older", "volcano.sh/gpu-memory=2000", "0:2000:0"),
        ("older-whole", "volcano.sh/gpu-number=1", "1:24000:100"),
        ("vcuda", "tencent.com/vcuda-core=25 tencent.com/vcuda-memory=16", "0:4096:25"),
        ("vcuda-pair", "tencent.com/vcuda-core=200", "3:24000:100 6:24000:100"),
    ];
    for (name, limits, expected) in cases {
        assert_eq!(cards_of(&simple(name, limits)), expected, "{name}");
    }

    let values = [
        "requests.rename.nvidia\\.com/gpu=example.com/gpu",
        "requests.rename.nvidia\\.com/gpumem=example.com/vram",
        "requests.memoryFactors.nvidia\\.com/gpumem=1024",
    ];
    testbed.install(&values.map(String::from)).unwrap();
    testbed.await_slots("example.com/gpu", 80);
    let renamed = simple("renamed", "example.com/vram=4");
    let is_completed = || {
        let mut create = testbed.command("kubectl");
        create
            .args(["create", "--dry-run=server", "-o=json", "-f", "-"])
            .feed(&renamed.to_string())?;
        Ok(create.read()?.contains("example.com/gpu").then_some(()))
    };
    testbed.until("the new scheduler", is_completed).unwrap();
    assert_eq!(cards_of(&renamed), "0:4096:0");
    assert_eq!(pods::running(&testbed.pods().unwrap()), 7, "the pods under the old names run on");
    pods::assert_no_card_is_overbooked(&inventory, &testbed.pods().unwrap());
}
