//! The ways in which real hosts keep their driver, and set up their container runtime.

use std::env;
use std::path::PathBuf;

use aliquot_model::Health;
use aliquot_sim::{DriverLayout, Machine};
use serde_json::{Value, json};
use xtask::cluster::Setup;
use xtask::shell::{Run, say};

use crate::limiter::{cuda_pod, install_worker};
use crate::pods::{self, Report, simple};
use crate::testbed::{Testbed, one_card, setup, test_name};

const SHARE: &str = "nvidia.com/gpu=1 nvidia.com/gpumem=3000";

fn machine(driver_layout: DriverLayout) -> Machine {
    Machine { driver_layout, ..Machine::default().with_nvidia("NVIDIA A10", 24000, &[1, 0]) }
}

/// Runs a pod, checks its cards, and returns the names of the `libcuda` files that it has.
fn driver_files(testbed: &Testbed, manifest: &Value) -> Vec<String> {
    let name = pods::name(manifest);
    let pod = testbed.run(manifest);
    pods::assert_holds_its_record(testbed, &testbed.inventory(), &pod);
    let mut files: Vec<_> =
        Report::of(testbed, name, "main").lines("file ").into_iter().map(String::from).collect();
    files.sort();
    files
}

/// The library is a mount, and the link is made by a hook.
fn mounted(version: &str) -> [String; 2] {
    ["1", version].map(|suffix| format!("/usr/lib/x86_64-linux-gnu/libcuda.so.{suffix}"))
}

#[test]
fn a_host_with_only_the_toolkit_has_its_spec_generated_again_after_an_upgrade() {
    let old = machine(DriverLayout::Toolkit);
    let Some(testbed) = Testbed::with_node(&setup(old.clone())) else { return };
    assert_eq!(driver_files(&testbed, &simple("oak", SHARE)), mounted("570.86.15"));

    testbed.change_machine(&Machine { driver_version: Some("580.65.06".into()), ..old }).unwrap();
    testbed.shell("rm /usr/lib/x86_64-linux-gnu/lib*.so.570.86.15");
    testbed.kill_container(&testbed.pods().unwrap()[0]["status"]["containerStatuses"][0]);
    testbed.await_pods("oak to restart", |all| {
        all[0]["status"]["containerStatuses"][0]["restartCount"] == 1 && pods::is_running(&all[0])
    });
    assert_eq!(driver_files(&testbed, &simple("oak", SHARE)), mounted("580.65.06"));
}

#[test]
fn under_the_gpu_operator_the_agent_finds_the_driver_and_lets_go_when_asked() {
    let setup = setup(machine(DriverLayout::Operator));
    let Some(testbed) = with_nvidias_runtime(setup, "enable_cdi = true") else { return };
    testbed.kubectl(&["label", "node", "ash", "nvidia.com/gpu.present=true"]).unwrap();
    testbed.move_in(&["values-gpu-operator.yaml".into()]).unwrap();
    testbed.await_clean_diagnosis();
    assert_eq!(driver_files(&testbed, &simple("oak", SHARE)), mounted("570.86.15"));
    let has_it_open =
        || !testbed.shell("grep -l libnvidia-ml /proc/[0-9]*/maps || true").is_empty();
    assert!(has_it_open());

    let label = |value: &str| {
        let label = format!("nvidia.com/gpu.deploy.device-plugin={value}");
        testbed.kubectl(&["label", "--overwrite", "node", "ash", &label]).unwrap();
    };
    label("paused-for-driver-upgrade");
    testbed.await_event("ash", "the GPU Operator has paused");
    assert!(!has_it_open());
    testbed.await_slots("nvidia.com/gpu", 1);

    label("true");
    assert_eq!(driver_files(&testbed, &simple("elm", SHARE)), mounted("570.86.15"));
    assert_eq!(pods::running(&testbed.pods().unwrap()), 2);

    // With NRI on, the Operator removes its class. It evicts the pods with a resource of this prefix.
    testbed.kubectl(&["delete", "runtimeclass", "nvidia"]).unwrap();
    let volcano = testbed.run(&simple("fir", "volcano.sh/vgpu-memory=3000"));
    let limits = volcano["spec"]["containers"][0]["resources"]["limits"].as_object().unwrap();
    assert!(limits.keys().any(|name| name.starts_with("nvidia.com/gpu")), "{limits:?}");
    pods::assert_holds_its_record(&testbed, &testbed.inventory(), &volcano);
    testbed.await_clean_diagnosis();
}

#[test]
fn a_driver_in_a_bare_folder_is_mounted_where_cuda_images_look() {
    let values = vec![format!("nvidia.driverRoot={}", DriverLayout::Folder.root())];
    let Some(testbed) =
        Testbed::with_node(&Setup { values, ..setup(machine(DriverLayout::Folder)) })
    else {
        return;
    };
    assert_eq!(
        driver_files(&testbed, &simple("oak", SHARE)),
        ["1", "570.86.15"].map(|suffix| format!("/usr/local/nvidia/lib64/libcuda.so.{suffix}"))
    );
}

/// NVIDIA's own runtime if it is on `PATH`, and else the stand-in.
fn nvidia_runtime() -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let real = env::split_paths(&path)
        .map(|it| it.join("nvidia-container-runtime"))
        .find(|it| it.exists());
    let which = if real.is_some() {
        "NVIDIA's own runtime"
    } else {
        "a STAND-IN, as nvidia-container-runtime is not on PATH"
    };
    say(format_args!("{} runs {which}", test_name()));
    real.unwrap_or_else(|| env!("CARGO_BIN_EXE_stand-in-nvidia-runtime").into())
}

/// A node on which it is a RuntimeClass, and not the default. `cri` is more for containerd.
fn with_nvidias_runtime(setup: Setup, cri: &str) -> Option<Testbed> {
    let handler = |name: &str, binary: &str| {
        format!(
            "[plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes.{name}]\n\
             runtime_type = 'io.containerd.runc.v2'\noptions = {{BinaryName = '{binary}'}}\n"
        )
    };
    let handlers = [
        handler("runc", "runc"),
        handler("nvidia", "/run/real/nvidia-container-runtime"),
        // As one that is configured to ignore the variable: it has the name, and applies nothing.
        handler("deaf", "/run/deaf/nvidia-container-runtime"),
    ];
    let containerd = format!("{cri}\n{}", handlers.concat());
    let testbed = Testbed::before_install(&Setup { containerd, ..setup })?;
    let install = r#"mkdir /run/real /run/deaf && ln -s "$0" /run/real/nvidia-container-runtime &&
        ln -s "$(command -v runc)" /run/deaf/nvidia-container-runtime"#;
    testbed.command("sh").args(["-c", install]).arg(nvidia_runtime()).read().unwrap();
    let class = |name| json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}, "handler": name});
    testbed.apply(&pods::list(&["nvidia", "runc", "deaf"].map(class))).unwrap();
    Some(testbed)
}

#[test]
fn with_cdi_off_a_pod_gets_its_card_through_nvidias_runtime_or_does_not_start() {
    let setup = setup(machine(DriverLayout::Host));
    let Some(testbed) = with_nvidias_runtime(setup, "enable_cdi = false") else { return };
    // As on k3s.
    testbed.shell(
        "mkdir -p /run/k3s/containerd; ln -s /run/containerd/containerd.sock /run/k3s/containerd",
    );
    testbed.move_in(&["values-k3s.yaml".into()]).unwrap();
    testbed.await_clean_diagnosis();

    let mut greedy = simple("oak", SHARE);
    greedy["spec"]["containers"][0]["env"] =
        json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]);
    assert_eq!(driver_files(&testbed, &greedy), mounted("570.86.15"));

    for (class, complaint) in [("runc", "is not NVIDIA's"), ("deaf", "did-not-apply-the-cdi-spec")]
    {
        let mut pod = simple(class, SHARE);
        pod["spec"]["runtimeClassName"] = json!(class);
        testbed.apply(&pod.to_string()).unwrap();
        testbed.await_event(class, complaint);
        assert!(
            !testbed.kubectl(&["logs", class]).unwrap_or_default().contains("end"),
            "{class} ran"
        );
    }
    testbed.kubectl(&["delete", "runtimeclass", "nvidia"]).unwrap();
    let is_named =
        || Ok(testbed.shell("aliquot doctor || true").find("a RuntimeClass that exists"));
    testbed.until("the doctor to miss the class", is_named).unwrap();
}

#[test]
fn where_nvidias_runtime_is_the_default_only_monitors_get_cards_unasked() {
    let cri = "enable_cdi = true\n[plugins.\"io.containerd.grpc.v1.cri\".containerd]\ndefault_runtime_name = 'nvidia'";
    let Some(testbed) = with_nvidias_runtime(setup(machine(DriverLayout::Host)), cri) else {
        return;
    };
    testbed.move_in(&[]).unwrap();
    install_worker(&testbed);
    // Like every CUDA image, Aliquot's own sets NVIDIA_VISIBLE_DEVICES=all.
    let cards = |name: &str, namespace: &str, limits: &str| {
        let mut pod = cuda_pod(name, limits, &[]);
        pod["metadata"] =
            json!({"name": name, "namespace": namespace, "labels": {"hami.io/webhook": "ignore"}});
        testbed.apply(&pod.to_string()).unwrap();
        let running =
            || Ok(Some(testbed.get(&["pod", name, "-n", namespace])?).filter(pods::is_running));
        let pid = testbed.pid_of(&testbed.until("the pod to run", running).unwrap());
        testbed
            .shell(&format!("ls /proc/{pid}/root/dev | grep '^nvidia[0-9]' || true"))
            .lines()
            .count()
    };
    assert_eq!([cards("plain", "default", ""), cards("monitor", "kube-system", "")], [0, 2]);
    assert_eq!(cards("share", "default", SHARE), 1);
    testbed.await_clean_diagnosis();

    // An outage blocks no pod, and the doctor names one that has got through.
    testbed.shell("kubectl scale -n aliquot deployment --all --replicas=0
        kubectl wait -n aliquot pods -l app.kubernetes.io/component=scheduler --for=delete --timeout=2m");
    assert_eq!(cards("lucky", "default", ""), 2);
    testbed.shell("kubectl scale -n aliquot deployment --all --replicas=1");
    testbed
        .await_output("doctor", |it| it.contains("a container of default/lucky asks for no GPU"));
}

#[test]
fn a_node_that_could_not_deliver_a_card_offers_no_slots_and_says_why() {
    let setup = Setup {
        containerd: "enable_cdi = false".into(),
        ..setup(one_card(24000).with_amd("AMD Instinct MI210", 65520, 1))
    };
    let Some(testbed) = Testbed::with_node(&setup) else { return };
    testbed.await_event("ash", "containerd has CDI off; set enable_cdi = true");
    assert!(testbed.inventory().devices.iter().all(|device| device.health != Health::Healthy));
    for resource in ["nvidia.com/gpu", "amd.com/gpu"] {
        testbed.await_slots(resource, 0);
    }
}
