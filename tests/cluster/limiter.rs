//! Shares hold in real containers, and a pod is told where they cannot.

use std::fs;

use aliquot_sim::Machine;
use serde_json::{Value, json};
use xtask::image;
use xtask::shell::{Run, say};

use crate::pods::{self, Report, container, simple, step};
use crate::testbed::{Testbed, one_card, setup, two_cards};

const WORKER: &str = "/opt/cuda-worker";
pub const START: &str = "cuInit 0; cuDevicePrimaryCtxRetain &c 0; cuCtxSetCurrent $c";
const HUNDRED_MIB: &str = "cuMemAlloc_v2 &p 104857600";

/// Aliquot's own image has glibc. The worker waits on its input, and runs as nobody.
pub fn cuda_pod(name: &str, limits: &str, lines: &[&str]) -> Value {
    let mut pod = simple(name, limits);
    let main = &mut pod["spec"]["containers"][0];
    (main["image"], main["command"], main["stdin"]) =
        (json!(image::NAME), json!([WORKER]), json!(true));
    main["args"] = json!(lines);
    main["env"] = json!([{"name": "CUDA_DISABLE_CONTROL", "value": "true"}, {"name": "ALIQUOT_LIMITS", "value": "/dev/null"}]);
    main["securityContext"] = json!({"runAsUser": 65534, "readOnlyRootFilesystem": true});
    main["volumeMounts"] = json!([{"name": "worker", "mountPath": WORKER}]);
    pod["spec"]["volumes"] =
        json!([{"name": "worker", "hostPath": {"path": "/usr/bin/cuda-worker"}}]);
    pod
}

/// The code and the rounds of a second process in the container that fills it, with no environment.
pub fn fill(testbed: &Testbed, pod: &str, start: &str) -> String {
    let output = testbed
        .kubectl(&[
            "exec",
            pod,
            "--",
            WORKER,
            "clearenv",
            start,
            &format!("loop 999 {HUNDRED_MIB}"),
        ])
        .unwrap();
    output.lines().last().unwrap().split(' ').take(2).collect::<Vec<_>>().join(" ")
}

pub fn install_worker(testbed: &Testbed) {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir_all(root.path().join("usr/bin")).unwrap();
    fs::copy(env!("CARGO_BIN_EXE_cuda-worker"), root.path().join("usr/bin/cuda-worker")).unwrap();
    testbed.graft(root.path()).unwrap();
    // As on most hosts.
    testbed.shell("chmod 666 /usr/lib/*/cuda.state; mount -o remount,bind,noexec /run");
}

#[test]
fn one_container_overruns_its_cap_and_its_neighbour_carries_on() {
    let Some(testbed) = Testbed::shared(&setup(one_card(24000))) else { return };
    install_worker(&testbed);

    let hold = format!("loop 10 {HUNDRED_MIB}");
    testbed.run(&cuda_pod("calm", "nvidia.com/gpumem=4000", &[START, &hold]));
    testbed.run(&cuda_pod(
        "greedy",
        "nvidia.com/gpumem=2000",
        &[START, &format!("loop 999 {HUNDRED_MIB}")],
    ));
    let log = |pod: &str, lines: usize| {
        let read = || {
            Ok(Some(testbed.kubectl(&["logs", pod])?).filter(|log| log.lines().count() >= lines))
        };
        testbed.until("the worker's answers", read).unwrap()
    };
    let overrun = log("greedy", 3);
    assert!(
        overrun.contains("\n2 17 ") && overrun.contains("2000 MiB of the cap of 2000 MiB"),
        "{overrun}"
    );
    assert!(log("calm", 2).contains("\n0 10 "));
    assert_eq!(fill(&testbed, "calm", START), "2 24", "the cap is for both of its processes");

    testbed.run(&pods::with_image(simple("static", "nvidia.com/gpumem=1000"), image::STATIC));
    testbed.await_event("static", "is not held to its share");

    // A new agent rewrites no file that is in use, so the containers keep their mounts and usage files.
    let files = || {
        testbed.shell(
            "stat -c '%n %i' /var/lib/aliquot/*.so /run/aliquot/*/usage /run/aliquot/cards/*",
        )
    };
    let before = files();
    testbed
        .kubectl(&["delete", "pods", "-n=aliquot", "-l=app.kubernetes.io/component=agent"])
        .unwrap();
    testbed.await_slots("nvidia.com/gpu", 10);
    testbed.kill_container(
        &testbed.get(&["pod", "greedy"]).unwrap()["status"]["containerStatuses"][0],
    );
    testbed.await_pods("greedy to restart", |all| {
        all[1]["status"]["containerStatuses"][0]["restartCount"] == 1
    });
    assert!(log("greedy", 3).contains("\n2 17 "));
    assert_eq!((files(), fill(&testbed, "calm", START)), (before, "2 24".to_owned()));

    // Only that pod was warned, and only by the first agent.
    let warned = [
        "get",
        "events",
        "--field-selector=reason=GPUShareNotEnforced",
        "-o=jsonpath={..involvedObject.name}",
    ];
    assert_eq!(testbed.command("kubectl").args(warned).read().unwrap(), "static");
}

#[test]
fn only_shares_get_the_limiter_and_amd_shares_get_disjoint_masks() {
    let mut machine = Machine::default().with_nvidia("NVIDIA A100", 40960, &[0, 1, 2]).with_amd(
        "AMD Instinct MI210",
        65520,
        1,
    );
    machine.gpus[2].cut(&[3]);
    let mut setup = setup(machine);
    setup.values.push("gpus.uncappedNamespaces={kube-public}".into());
    let Some(testbed) = Testbed::with_node(&setup) else { return };
    let cases = [
        ("share", "nvidia.com/gpumem=1000", 1),
        ("whole", "nvidia.com/gpu=1", 0),
        ("mig", "nvidia.com/mig-3g.20gb=1", 0),
    ];
    for (name, limits, count) in cases {
        testbed.run(&simple(name, limits));
        assert_eq!(Report::of(&testbed, name, "main").lines("preload ").len(), count, "{name}");
    }
    let mut exempt = simple("exempt", "nvidia.com/gpumem=1000");
    exempt["metadata"]["namespace"] = json!("kube-public");
    testbed.apply(&exempt.to_string()).unwrap();
    let log = || {
        Ok(Some(testbed.kubectl(&["logs", "-n=kube-public", "exempt"])?)
            .filter(|log| log.ends_with("end\n")))
    };
    let log = testbed.until("the exempt pod's report", log).unwrap();
    assert!(log.contains("memoryMiB=1000") && !log.contains("preload"), "{log}");

    // The card has 104 units.
    let part =
        |percent: u32| format!("amd.com/gpu=1 amd.com/gpumem=1000 amd.com/gpucores={percent}");
    let mask =
        |pod: &str, container: &str| Report::of(&testbed, pod, container).lines("mask").concat();
    let first = testbed.run(&pods::pod(
        "first",
        &[step("warm-up", &part(50))],
        &[container("main", &part(25))],
    ));
    let report = Report::of(&testbed, pods::name(&first), "main");
    assert_eq!(
        (report.lines("preload ").len(), report.limits().unwrap().cards[0].kfd_id),
        (1, Some(1))
    );
    assert_eq!([mask("first", "warm-up"), mask("first", "main")], ["0:0-51", "0:0-25"]);
    testbed.run(&simple("second", &part(50)));
    assert_eq!(mask("second", "main"), "0:52-103");
}

#[test]
fn a_driver_that_can_cap_a_cgroup_does_so_beside_the_limiter_and_the_commands_say_which_holds() {
    let mut machine = two_cards();
    machine.gpus[0].set("cgroup_limits", true);
    let Some(testbed) = Testbed::with_node(&setup(machine.clone())) else { return };
    let run = |name: &str, image: &str, card: usize, more: &str| {
        let mut pod =
            pods::with_image(simple(name, &format!("nvidia.com/gpumem=1000{more}")), image);
        pod["metadata"]["annotations"] = json!({"nvidia.com/use-gpuuuid": machine.gpus[card].uuid});
        testbed.run(&pod);
    };
    run("both", "busybox:1.37", 0, " nvidia.com/priority=0");
    run("kernel", image::STATIC, 0, "");
    run("library", image::PRELOADING, 1, "");
    assert_eq!(Report::of(&testbed, "both", "main").limits().unwrap().cards[0].priority, Some(0));
    testbed.await_event("library", "set LD_PRELOAD to \"libm.so.6\"");

    if testbed
        .shell("ls /sys/fs/cgroup/cgroup.controllers /sys/fs/cgroup/*/cgroup.controllers || true")
        .is_empty()
    {
        return say("SKIPPED: the kernel's caps, as this host has no cgroups of version 2");
    }
    for command in ["top -o wide", "top pods -o wide"] {
        testbed.await_output(command, |it| {
            let holder = |pod: &str| {
                it.lines()
                    .find(|line| line.contains(pod))
                    .and_then(|it| it.split_whitespace().last())
            };
            ["/both", "/kernel", "/library"].map(holder)
                == ["kernel+limiter", "kernel", "limiter"].map(Some)
        });
    }
    testbed.await_output("doctor", |it| {
        it.contains("Held by the kernel and the limiter: 1 container on ash\n")
            && it.ends_with("0 problems, 0 warnings\n")
    });
}
