//! Each container gets the cards of its own record.

use aliquot_sim::Machine;
use serde_json::json;
use xtask::shell::Run;

use crate::pods::{self, Report, container, pod, simple, step};
use crate::testbed::{Testbed, one_card, setup};

#[test]
fn in_a_burst_of_mixed_pods_no_container_gets_anothers_share() {
    let minors = [2, 3, 1, 0, 6, 7, 5, 4];
    let machine = Machine::default().with_nvidia("NVIDIA A10", 24000, &minors);
    let Some(testbed) = Testbed::with_node(&setup(machine.clone())) else { return };
    testbed.await_slots("nvidia.com/gpu", 80);
    let inventory = testbed.inventory();
    let published = inventory.devices.iter().map(|it| (it.id.0.as_str(), it.index.0, it.minor.0));
    assert!(published.eq((0..).zip(&machine.gpus).map(|(index, gpu)| (
        gpu.uuid.as_str(),
        index,
        gpu.minor
    ))));

    // Every container's amount is its own, so a swap cannot pass.
    let burst = (0..40).map(|number| {
        let name = format!("pod-{number}");
        let share = |base: u32| format!("nvidia.com/gpumem={}", base + number);
        match number % 8 {
            0 if number == 0 => simple(&name, "nvidia.com/gpu=1"),
            0 | 1 => {
                simple(&name, &format!("nvidia.com/gpu=1 nvidia.com/gpucores=10 {}", share(5000)))
            }
            2 => simple(&name, &format!("nvidia.com/gpu=2 {}", share(1500))),
            3 => {
                let apps = [
                    ("proxy", String::new()),
                    ("a", share(600)),
                    ("logs", String::new()),
                    ("b", share(700)),
                ];
                pod(&name, &[], &apps.map(|(name, limits)| container(name, &limits)))
            }
            4 => {
                let inits =
                    [step("fetch", ""), step("first", &share(3000)), step("second", &share(2000))];
                pod(&name, &inits, &[container("main", &share(1000))])
            }
            5 => {
                let mut sidecar = container("sidecar", &share(300));
                sidecar["restartPolicy"] = json!("Always");
                pod(
                    &name,
                    &[sidecar, step("warm-up", &share(2500))],
                    &[container("main", &share(900))],
                )
            }
            6 => pod(&name, &[step("only", &share(800))], &[container("main", "")]),
            _ => simple(&name, &format!("nvidia.com/gpumem-percentage={}", number / 2)),
        }
    });
    testbed.apply(&pods::list(&burst.collect::<Vec<_>>())).unwrap();

    let all = testbed.await_pods("40 pods to run", |all| pods::running(all) == 40);
    pods::assert_no_card_is_overbooked(&inventory, &all);
    all.iter().for_each(|pod| pods::assert_holds_its_record(&testbed, &inventory, pod));
    for pod in &all {
        let lists = ["initContainers", "containers"].map(|list| pod["spec"][list].as_array());
        for spec in lists.into_iter().flatten().flatten() {
            let Some(asked) = spec["resources"]["limits"]["nvidia.com/gpumem"].as_str() else {
                continue;
            };
            for grant in &pods::assignment(pod).containers[spec["name"].as_str().unwrap()] {
                assert_eq!(grant.share.memory.0.to_string(), asked, "{pod}");
            }
        }
    }
}

#[test]
fn an_amd_pod_gets_kfd_and_only_its_own_cards_nodes() {
    let machine = one_card(24000).with_amd("AMD Instinct MI210", 65520, 3);
    let Some(testbed) = Testbed::with_node(&setup(machine)) else { return };
    let quarter = "amd.com/gpu=1 amd.com/gpumem=16384 amd.com/gpucores=25";
    let manifests =
        [simple("one", quarter), simple("other", quarter), simple("pair", "amd.com/gpu=2")];
    testbed.apply(&pods::list(&manifests)).unwrap();

    let all = testbed.await_pods("3 pods to run", |all| pods::running(all) == 3);
    assert_eq!(
        pods::assignment(&all[0]),
        pods::assignment(&all[1]),
        "the two shares are of one card"
    );
    for pod in &all {
        pods::assert_holds_its_record(&testbed, &testbed.inventory(), pod);
        assert!(Report::of(&testbed, pods::name(pod), "main").lines("file ").is_empty());
    }
}

#[test]
fn a_wiped_spec_comes_back_and_goes_with_its_pod() {
    let Some(testbed) = Testbed::shared(&setup(one_card(24000))) else { return };
    let oak = testbed.run(&simple("oak", "nvidia.com/gpumem=3000"));

    // A reboot takes these files, and leaves the kubelet's checkpoint.
    testbed.shell("rm -r /run/cdi/aliquot-* /run/aliquot");
    testbed.kill_container(&oak["status"]["containerStatuses"][0]);
    let has_restarted =
        |all: &[serde_json::Value]| all[0]["status"]["containerStatuses"][0]["restartCount"] == 1;
    let all =
        testbed.await_pods("oak to restart", |all| has_restarted(all) && pods::is_running(&all[0]));
    pods::assert_holds_its_record(&testbed, &testbed.inventory(), &all[0]);

    testbed.kubectl(&["delete", "pods", "--all"]).unwrap();
    let files = || testbed.command("ls").args(["/run/cdi"]).read();
    testbed
        .until(
            "the specs to go with their pods",
            || Ok((files()? == "nvidia.yaml\n").then_some(())),
        )
        .unwrap();
}
