//! Each fault that `aliquot doctor` knows is planted, and named.

use std::cell::RefCell;
use std::collections::BTreeSet;

use aliquot_model::{Check, Inventory, Record};
use serde_json::{Value, json};
use strum::VariantArray;
use xtask::shell::Run;

use crate::pods::{self, Report, simple};
use crate::predecessor::Predecessor;
use crate::testbed::{Testbed, setup, two_cards};

const RIG: &str = "$(dirname $KUBECONFIG)";

struct Patient {
    testbed: Testbed,
    named: RefCell<BTreeSet<String>>,
}

impl Patient {
    /// Waits until the doctor finds exactly these, each as its check and a part of its cause.
    fn shows(&self, words: &str, expected: &[(&str, &str)]) {
        let look = || {
            let output = self.testbed.aliquot(words).arg("-o=json").output()?;
            let diagnosis: Value = serde_json::from_slice(&output.stdout)?;
            let found = diagnosis["findings"].as_array().unwrap();
            let is_found = |(check, cause): &(&str, &str)| {
                found.iter().any(|it| {
                    it["check"] == *check && it["cause"].as_str().unwrap().contains(cause)
                })
            };
            anyhow::ensure!(
                found.len() == expected.len() && expected.iter().all(is_found),
                "{diagnosis:#}"
            );
            assert!(found.iter().all(|it| it["remedy"] != ""));
            assert_eq!(output.status.success(), found.iter().all(|it| it["severity"] == "warning"));
            Ok(Some(()))
        };
        self.testbed.until(&format!("the doctor to find {expected:?}"), look).unwrap();
        self.named.borrow_mut().extend(expected.iter().map(|(check, _)| check.to_string()));
    }

    fn set_containerd(&self, cri: &str) {
        let file = format!("{RIG}/containerd.toml");
        self.testbed
            .shell(&format!("sed -i '/^cni = /q' {file}; cat >> {file} <<'END'\n{cri}\nEND"));
        self.testbed.restart("containerd").unwrap();
    }
}

#[test]
fn each_fault_is_named_before_and_after_an_install() {
    let Some(testbed) = Testbed::before_install(&setup(two_cards())) else { return };
    let patient = Patient { testbed, named: RefCell::default() };
    before_the_install(&patient);
    patient.testbed.move_in(&[]).unwrap();
    patient.shows("doctor", &[]);
    patient.testbed.await_clean_diagnosis();
    with_too_little_cpu(&patient);
    beside_other_programs(&patient);
    on_the_node(&patient);
    in_the_install(&patient);
    let known = Check::VARIANTS.iter().filter(|it| **it != Check::Other).map(Check::to_string);
    assert_eq!(patient.named.into_inner(), known.collect());
}

fn before_the_install(patient @ Patient { testbed, .. }: &Patient) {
    patient.shows("doctor", &[]);
    patient.shows("doctor --host", &[]);
    patient.shows("doctor --host --runtime-socket /run/none", &[("runtime", "/run/none")]);
    patient.shows(
        "doctor --host --nvidia-driver-root /run/none",
        &[("driver", "no libnvidia-ml.so.1")],
    );
    testbed.shell("mkdir /run/away; mv /run/cdi/* /run/away");
    patient.shows("doctor --host", &[("toolkit", "no nvidia-ctk")]);
    testbed.shell("mv /run/away/* /run/cdi");

    let rival = Predecessor::start(testbed, "all", &[("nvidia.com/gpu", "GPU-*2")]);
    let mut plugin = simple("nvidia-device-plugin", "");
    plugin["spec"]["volumes"] =
        json!([{"name": "it", "hostPath": {"path": "/var/lib/kubelet/device-plugins"}}]);
    testbed.run(&plugin);
    patient.shows(
        "doctor",
        &[("rival-plugin", "the pod default/nvidia-device-plugin offers nvidia.com/gpu")],
    );
    patient.shows("doctor --host", &[("rival-plugin", "the program stand-in-predecessor")]);
    drop(rival);
    testbed.kubectl(&["delete", "pod", "nvidia-device-plugin"]).unwrap();
}

fn with_too_little_cpu(patient @ Patient { testbed, .. }: &Patient) {
    let cores = testbed.kubectl(&["get", "node", "ash", "-o=jsonpath={.status.allocatable.cpu}"]);
    let over_half = cores.unwrap().parse::<u32>().unwrap() * 510;
    testbed.run(&simple("hungry", &format!("nvidia.com/gpu=1 cpu={over_half}m")));
    let cause = "1 idle GPU is stranded, with too little CPU left on ash";
    patient.shows("doctor", &[("stranded", cause)]);
    testbed.await_output("top", |it| it.contains(cause));
    testbed.kubectl(&["delete", "pod", "hungry"]).unwrap();
}

fn beside_other_programs(patient @ Patient { testbed, .. }: &Patient) {
    // With CDI on and runc the default, the variable gives nothing.
    for (name, limits) in [("no-gpu", ""), ("one-gpu", "nvidia.com/gpumem=1000")] {
        let mut greedy = crate::pods::with_image(simple(name, limits), xtask::image::STATIC);
        greedy["spec"]["containers"][0]["env"] =
            json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]);
        testbed.run(&greedy);
        let report = Report::of(testbed, name, "main");
        let cards = report
            .lines("node /dev/nvidia")
            .into_iter()
            .filter(|it| it.starts_with(char::is_numeric));
        assert_eq!(cards.count(), usize::from(!limits.is_empty()), "{name}");
    }
    let mut batch = simple("batch", "nvidia.com/gpu=1");
    batch["spec"]["schedulerName"] = json!("yunikorn");
    let webhook = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": "hami-webhook"}, "webhooks": [{"name": "vgpu.hami.io", "sideEffects": "None",
        "admissionReviewVersions": ["v1"], "clientConfig": {"service": {"namespace": "kube-system", "name": "hami"}}}]});
    testbed.apply(&pods::list(&[batch, webhook])).unwrap();
    testbed.bind("batch", json!({}), &[]).unwrap();
    testbed.kubectl(&["annotate", "node", "ash", "hami.io/mutex.lock=x"]).unwrap();
    testbed.add_node("birch", json!({Inventory::NAME: "{"}));
    let _rival = Predecessor::start(testbed, "all", &[("nvidia.com/gpu.shared", "GPU-*2")]);
    patient.shows(
        "doctor",
        &[
            ("rival-plugin", "the program stand-in-predecessor"),
            ("leftover", "the webhook hami-webhook"),
            ("leftover", "another stack's annotations"),
            ("other-scheduler", "yunikorn"),
            ("record", "aliquot.dev/inventory is unreadable"),
            ("agent", ""),
            ("unenforced", "default/one-gpu"),
        ],
    );
    testbed.shell(
        "kubectl delete pods --all; kubectl delete node/birch mutatingwebhookconfiguration/hami-webhook
        kubectl delete pods -n aliquot --field-selector spec.nodeName=birch --force
        kubectl annotate node ash hami.io/mutex.lock-",
    );
}

fn on_the_node(patient @ Patient { testbed, .. }: &Patient) {
    patient.set_containerd("enable_cdi = false");
    patient.shows("doctor", &[("cdi", "containerd has CDI off")]);
    let runtimes = |default: &str| {
        let runtime = |name: &str, binary: &str| {
            format!(
                "{name} = {{runtime_type = 'io.containerd.runc.v2', options = {{BinaryName = '{binary}'}}}}"
            )
        };
        let both = [runtime("runc", "runc"), runtime("nvidia", "/run/nvidia-container-runtime")]
            .join(", ");
        format!(
            "enable_cdi = false\ncontainerd = {{default_runtime_name = '{default}', runtimes = {{{both}}}}}"
        )
    };
    let stand_in = env!("CARGO_BIN_EXE_stand-in-nvidia-runtime");
    testbed.command("ln").args(["-s", stand_in, "/run/nvidia-container-runtime"]).read().unwrap();
    patient.set_containerd(&runtimes("runc"));
    patient.shows("doctor", &[("runtime-class", "NVIDIA's runtime is not its default")]);
    patient.set_containerd(&runtimes("nvidia"));
    testbed.install(&["nvidia.hideFromOtherPods=false".into()]).unwrap();
    let mut greedy = simple("greedy", "");
    greedy["spec"]["containers"][0]["env"] =
        json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]);
    // The API server takes a moment to drop the webhook.
    let is_let_through = || {
        let mut create = testbed.command("kubectl");
        let stored = create
            .args(["create", "--dry-run=server", "-o=json", "-f", "-"])
            .feed(&greedy.to_string())?
            .read()?;
        Ok((!stored.contains("void")).then_some(()))
    };
    testbed.until("the webhook to go", is_let_through).unwrap();
    testbed.run(&greedy);
    patient.shows("doctor", &[("visible-devices", "default/greedy asks for no GPU")]);
    testbed.kubectl(&["delete", "pod", "greedy"]).unwrap();
    patient.set_containerd("enable_cdi = true");
    // A kubelet that starts before containerd answers gives up.
    patient.shows("doctor", &[]);

    // An agent that cannot work closes its node, and tries again by itself.
    let checkpoint = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";
    testbed.shell(&format!("mount --bind /etc/hostname {checkpoint}"));
    patient.shows("doctor", &[("agent", "kubelet_internal_checkpoint")]);
    testbed.shell(&format!("umount {checkpoint}"));
    patient.shows("doctor", &[]);

    let mut faulty = two_cards();
    faulty.gpus[1].set("uncorrected_ecc_errors", 1);
    testbed.change_machine(&faulty).unwrap();
    testbed.aliquot("cordon ash 0").read().unwrap();
    testbed.shell(&format!("echo 'topologyManagerPolicy: best-effort' >> {RIG}/kubelet.yaml"));
    testbed.restart("kubelet").unwrap();
    let patch = json!({"data": {"gpus.yaml": "cards: [{slot: 3}]"}}).to_string();
    testbed.kubectl(&["patch", "configmap", "aliquot", "-n=aliquot", "-p", &patch]).unwrap();
    patient.shows(
        "doctor",
        &[
            ("card", "card 1 takes no pods: its memory has had an uncorrectable error"),
            ("card", "card 0 is cordoned"),
            ("topology-manager", "best-effort"),
            ("settings", "unknown field `slot`"),
        ],
    );
    testbed.change_machine(&two_cards()).unwrap();
    testbed.aliquot("uncordon ash 0").read().unwrap();
    testbed.shell(&format!("sed -i /topologyManagerPolicy/d {RIG}/kubelet.yaml; kubectl delete configmap aliquot -n aliquot"));
    testbed.restart("kubelet").unwrap();
}

fn in_the_install(patient @ Patient { testbed, .. }: &Patient) {
    testbed
        .install(&["gpus.cards[0].mode=dra", "gpus.nodes[0].names={ahs}"].map(String::from))
        .unwrap();
    patient.shows("doctor", &[("dra", "the cluster"), ("settings", "names the node ahs")]);
    let confined =
        ["agent.nodeSelector.no=such-node", "webhook.namespaceSelector.matchLabels.gpus=yes"];
    testbed.install(&confined.map(String::from)).unwrap();
    patient.shows(
        "doctor",
        &[
            ("agent", "the node has cards and no agent"),
            ("webhook", "in the namespace default goes to default-scheduler"),
            ("other-scheduler", "outside webhook.namespaceSelector"),
        ],
    );
    testbed.install(&["nvidia.runtimeClassName=absent".into()]).unwrap();
    let status = "configmap cluster-autoscaler-status -n kube-system";
    testbed.shell(&format!("kubectl create {status}"));
    patient.shows("doctor", &[("autoscaler", "Cluster Autoscaler runs")]);
    testbed.shell(&format!("kubectl delete {status}"));
    testbed.shell(
        "kubectl patch deployment aliquot-scheduler -n aliquot -p '{\"spec\": {\"strategy\": {\"rollingUpdate\": {\"maxUnavailable\": 1}}}}'
        kubectl set image deployment/aliquot-scheduler -n aliquot aliquot=localhost/aliquot:0.0.1",
    );
    patient.shows(
        "doctor",
        &[
            ("version", "localhost/aliquot:0.0.1"),
            ("scheduler", "Image"),
            ("webhook", "no GPU pod can be created"),
        ],
    );

    let mut routed = simple("routed", "");
    routed["spec"]["schedulerName"] = json!("aliquot");
    testbed.apply(&routed.to_string()).unwrap();
    testbed.shell("helm uninstall aliquot -n aliquot");
    patient.shows("doctor", &[("scheduler", "pods wait for it: default/routed")]);
}
