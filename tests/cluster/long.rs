//! What takes too long for every run. `docs/testing.md` has the command.

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, thread};

use serde_json::{Value, json};
use xtask::image;
use xtask::shell::{Run, say};

use crate::dra;
use crate::limiter::{START, cuda_pod, fill, install_worker};
use crate::pods::{self, container, simple, step};
use crate::testbed::{Testbed, setup, two_cards};

#[test]
#[ignore = "it needs a build of the last release"]
fn an_upgrade_from_the_last_release_restarts_no_pod_and_fails_none() {
    let release =
        PathBuf::from(env::var_os("ALIQUOT_RELEASE").expect("ALIQUOT_RELEASE names no checkout"));
    let machine =
        two_cards().with_nvidia("NVIDIA L4", 24000, &[2]).with_amd("AMD Instinct MI210", 65520, 1);
    let testbed = Testbed::before_install(&dra::dra_setup(machine)).unwrap();
    let values = |tag| {
        [
            format!("image.tag={tag}"),
            "gpus.cards[0].mode=dra".into(),
            "gpus.cards[0].indexes={2}".into(),
        ]
    };
    let archive = tempfile::NamedTempFile::new().unwrap();
    image::aliquot(&release.join("target/release/aliquot"), archive.path()).unwrap();
    testbed.shell(&format!(
        "ctr images tag {0} localhost/aliquot:next; ctr images import {1}; ctr images tag {0} localhost/aliquot:last",
        image::NAME,
        archive.path().display()
    ));
    testbed.install_from(&release, &values("last")).unwrap();
    testbed.await_scheduler().unwrap();
    install_worker(&testbed);
    let share = "nvidia.com/gpumem=2000";
    // The first release's limiter cannot be loaded in the other image.
    let in_static_image = |pod: Value| {
        serde_json::from_str(&pod.to_string().replace("busybox:1.37", image::STATIC)).unwrap()
    };
    let residents = [
        cuda_pod("capped", share, &[START]),
        pods::pod("staged", &[step("warm-up", share)], &[container("main", share)]),
        simple("rocm", "amd.com/gpu=1 amd.com/gpumem=9000 amd.com/gpucores=25"),
        simple("plain", ""),
    ]
    .map(|it| testbed.run(&in_static_image(it)));
    let claimant = |name, amounts| dra::claimant(name, amounts).map(in_static_image);
    let claimed = dra::run(&testbed, &claimant("claimed", "memory=20000Mi"));
    let filled = fill(&testbed, "capped", START);

    let burst = |name| {
        testbed
            .apply(&pods::deployment(6, &in_static_image(simple(name, share))).to_string())
            .unwrap()
    };
    burst("before");
    testbed.move_in(&values("next")).unwrap();
    burst("during");
    testbed.shell("kubectl rollout status -n aliquot --timeout=3m daemonset,deployment");
    let all = testbed.await_pods("all to run", |all| pods::running(all) == 17);
    residents.iter().chain([&claimed]).for_each(|pod| pods::assert_is_undisturbed(pod, &all));
    assert!(all.iter().all(|it| it["status"]["containerStatuses"][0]["restartCount"] == 0));
    assert!(!testbed.kubectl(&["get", "events"]).unwrap().contains("UnexpectedAdmissionError"));
    assert_eq!(fill(&testbed, "capped", START), filled);
    testbed.await_output("doctor", |it| it.contains("\n0 problems"));
    let mut late = claimant("late", "memory=4001Mi");
    late[1]["metadata"]["annotations"] = json!({"nvidia.com/use-gpuindexes": "2"});
    testbed.apply(&pods::list(&late)).unwrap();
    testbed.await_event("late", "has 4000 MiB of memory free");
}

#[test]
#[ignore = "it takes minutes"]
fn after_an_outage_of_the_api_server_pods_start_and_are_told_nothing_false() {
    let testbed = Testbed::with_node(&setup(two_cards())).unwrap();
    let resident = testbed.run(&simple("oak", "nvidia.com/gpumem=2000"));
    testbed.stop("kube-apiserver").unwrap();
    thread::sleep(Duration::from_secs(60));
    testbed.restart("kube-apiserver").unwrap();
    testbed
        .until("the API server", || {
            testbed.command("kubectl").args(["get", "--raw=/readyz"]).read().map(Some)
        })
        .unwrap();

    let back = Instant::now();
    let manifests = [simple("gpu", "nvidia.com/gpumem=2000"), simple("plain", "")];
    testbed
        .until("the pods to be admitted", || testbed.apply(&pods::list(&manifests)).map(Some))
        .unwrap();
    let mut waiting = vec!["gpu", "plain"];
    let have_started = || {
        let all = testbed.pods()?;
        for name in waiting.extract_if(.., |it| pods::names_running(&all).contains(it)) {
            say(format_args!(
                "the pod {name} ran {:.0?} after the API server was back",
                back.elapsed()
            ));
        }
        Ok(waiting.is_empty().then_some(()))
    };
    testbed.until("the pods to run", have_started).unwrap();
    pods::assert_is_undisturbed(&resident, &testbed.pods().unwrap());
    assert!(!testbed.kubectl(&["get", "events"]).unwrap().contains("static pod"));
}
