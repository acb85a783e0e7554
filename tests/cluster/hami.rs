//! Aliquot takes a node over from HAMi's real scheduler and device plugin.

use std::path::Path;

use serde_json::{Value, json};
use xtask::tools;

use crate::pods::{self, simple};
use crate::testbed::{Testbed, setup, two_cards};

const EXTENDER: &str = "127.0.0.1/8080";

/// With the values of its chart. Its preloaded library is an empty file, and caps nothing.
fn start_hami(testbed: &Testbed) {
    let config = json!({"version": "v1", "nvidia": {"resourceCountName": "nvidia.com/gpu",
        "resourceMemoryName": "nvidia.com/gpumem", "resourceCoreName": "nvidia.com/gpucores",
        "resourceMemoryPercentageName": "nvidia.com/gpumem-percentage", "memoryFactor": 1, "defaultGPUNum": 1,
        "deviceSplitCount": 10, "deviceMemoryScaling": 1, "deviceCoreScaling": 1, "libCudaLogLevel": "1"}});
    testbed.shell(&format!(
        "mkdir -p /usr/local/vgpu; cd /usr/local/vgpu; touch libvgpu.so ld.so.preload
        echo '{config}' > config.yaml; kubectl label node ash gpu=on"
    ));
    let plugin = "HOOK_PATH=/usr/local NODE_NAME=ash exec $0 --config-file=/usr/local/vgpu/config.yaml --driver-root-ctr-path=/";
    let scheduler = "exec $0 --device-config-file=/usr/local/vgpu/config.yaml --http_bind=127.0.0.1:8080 --metrics-bind-address=127.0.0.1:8081";
    // A component is named after its program, so the two have different shells.
    for (shell, script, name) in [("sh", plugin, "device-plugin"), ("bash", scheduler, "scheduler")]
    {
        let program = tools::own_program(&format!("hami-{name}")).unwrap();
        testbed
            .start_component(Path::new(shell), &["-c", script, program.to_str().unwrap()])
            .unwrap();
    }
    let has_slots = || {
        let slots =
            testbed.get(&["node", "ash"])?["status"]["allocatable"]["nvidia.com/gpu"].take();
        anyhow::ensure!(slots == "20", "{}", testbed.log("sh")?);
        Ok(Some(()))
    };
    testbed.until("HAMi's plugin to register", has_slots).unwrap();
}

/// Calls HAMi's extender as its kube-scheduler does.
fn run_under_hami(testbed: &Testbed, name: &str, limits: &str) -> Value {
    let mut manifest = simple(name, limits);
    manifest["spec"]["schedulerName"] = json!("hami-scheduler");
    testbed.apply(&manifest.to_string()).unwrap();
    let call = |verb: &str, body: Value, success: &str| {
        let reply = testbed.post(&format!("{EXTENDER}/{verb}"), &body);
        anyhow::ensure!(reply.contains(success), "{reply}");
        Ok(Some(()))
    };
    let pod = testbed.get(&["pod", name]).unwrap();
    let filter =
        || call("filter", json!({"Pod": pod, "NodeNames": ["ash"]}), r#""NodeNames":["ash"]"#);
    testbed.until("HAMi to choose a card", filter).unwrap();
    let binding = json!({"PodName": name, "PodNamespace": "default", "PodUID": pod["metadata"]["uid"], "Node": "ash"});
    testbed.until("HAMi to bind", || call("bind", binding.clone(), r#""Error":"""#)).unwrap();
    let running = || Ok(Some(testbed.get(&["pod", name])?).filter(pods::is_running));
    testbed.until("HAMi's pod to run", running).unwrap()
}

#[test]
#[ignore = "it needs HAMi's programs"]
fn pods_that_the_real_hami_started_run_on_and_new_pods_get_exactly_the_rest() {
    let testbed = Testbed::before_install(&setup(two_cards())).unwrap();
    start_hami(&testbed);
    let old = [
        ("share", "nvidia.com/gpu=1 nvidia.com/gpumem=14000 nvidia.com/gpucores=30"),
        ("half", "nvidia.com/gpu=1 nvidia.com/gpumem-percentage=50"),
        ("both", "nvidia.com/gpu=2 nvidia.com/gpumem=4000"),
    ]
    .map(|(name, limits)| run_under_hami(&testbed, name, limits));
    let given = testbed.kubectl(&["exec", "half", "--", "env"]).unwrap();
    assert!(given.contains("CUDA_DEVICE_MEMORY_LIMIT_0=12000m"), "{given}");
    ["sh", "bash"].iter().for_each(|it| testbed.stop(it).unwrap());
    testbed.move_in(&[]).unwrap();

    for (name, rest) in [("elm", 8000), ("fir", 6000)] {
        let pod = testbed.run(&simple(name, &format!("nvidia.com/gpumem={rest}")));
        pods::assert_holds_its_record(&testbed, &testbed.inventory(), &pod);
    }
    testbed.apply(&simple("yew", "nvidia.com/gpumem=1000").to_string()).unwrap();
    testbed.await_event("yew", "has 0 MiB of memory free");
    old.iter().for_each(|pod| pods::assert_is_undisturbed(pod, &testbed.pods().unwrap()));
}
