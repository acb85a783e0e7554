//! The agent's labels over a node's life, and the image in the two labellers' own manifests.

use aliquot_model::{NodeReport, Record};
use aliquot_sim::{Machine, Nodes};
use anyhow::Context;
use serde_json::{Value, json};
use xtask::cluster::{Setup, serves_claims};
use xtask::shell::{Run, say};

use crate::pods::{self, simple};
use crate::testbed::{Testbed, one_card, setup};

const LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu";

#[test]
fn labels_follow_the_cards_never_blink_and_go_with_the_chart() {
    let machine = Machine::default()
        .with_nvidia("Big", 32000, &[0, 1])
        .with_nvidia("Small", 16000, &[2])
        .with_amd("Other", 20000, 1);
    let Some(testbed) = Testbed::with_node(&setup(machine.clone())) else { return };
    testbed.await_labels(&[
        ("nvidia.com/gpu.product", Some("Big")),
        ("aliquot.dev/count.Small", Some("1")),
        ("aliquot.dev/gpu.memory", Some("16000")),
        ("aliquot.dev/gpu.product", None),
    ]);
    let mut picky = simple("picky", "nvidia.com/gpu=1");
    let large = json!({"matchExpressions": [{"key": "aliquot.dev/memory.Big", "operator": "Gt", "values": ["30000"]}]});
    picky["spec"]["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [large]}}});
    testbed.run(&picky);

    // Its card leaving the slice is the last thing that calls for a write. With no feature gate
    // there are no placeholders, and an older cluster has no slices at all.
    let has_slices = serves_claims();
    let is_settled = || {
        let slices = testbed.get(&["resourceslices"])?;
        let devices = slices["items"][0]["spec"]["devices"].as_array();
        Ok(devices.filter(|all| all.len() == 3).map(drop))
    };
    if has_slices {
        testbed.until("the slice to list the three idle cards", is_settled).unwrap();
    }

    // Of all this, only the one label that was taken away calls for a write.
    let writes = || {
        let calls = testbed.writes().unwrap();
        let calls = calls.lines().filter_map(|it| serde_json::from_str::<Value>(it).ok());
        calls
            .filter(|it| it["user"]["username"] == "system:serviceaccount:aliquot:aliquot-agent")
            .map(|it| format!("{} {}", it["verb"], it["requestURI"]))
            .collect::<Vec<_>>()
    };
    let before = writes().len();
    testbed
        .kubectl(&["label", "node", "ash", "amd.com/gpu=true", "nvidia.com/gpu.present=true"])
        .unwrap();
    testbed.kill("agent");
    testbed
        .until("the agent to be back", || {
            let agent = testbed.get(&[
                "pods",
                "-n=aliquot",
                "-l=app.kubernetes.io/component=agent",
            ])?["items"][0]
                .take();
            Ok((agent["status"]["containerStatuses"][0]["restartCount"] == 1
                && pods::is_running(&agent))
            .then_some(()))
        })
        .unwrap();
    let is_registered = || {
        let log = testbed.kubectl(&["logs", "-n=aliquot", "ds/aliquot-agent", "-c=agent"])?;
        Ok((!has_slices || log.contains("the kubelet has seen the DRA driver")).then_some(()))
    };
    testbed.until("the kubelet to register the new agent", is_registered).unwrap();
    testbed.kubectl(&["label", "node", "ash", "nvidia.com/gpu.count-"]).unwrap();
    testbed.await_labels(&[("nvidia.com/gpu.count", Some("2"))]);
    let has_grown = || Ok(Some(writes()).filter(|all| all.len() > before));
    let all = testbed.until("the write's record", has_grown).unwrap();
    assert_eq!(all.len(), before + 1, "{all:#?}");

    let status = testbed.shell("cat $(dirname $(grep -l libnvidia-ml /proc/[0-9]*/maps))/status");
    let kib = |field: &str| {
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim_end_matches("kB").trim().parse::<u32>().unwrap()
    };
    let (resident, own) = (kib("VmRSS:"), kib("RssAnon:"));
    say(format_args!(
        "the idle agent has {resident} KiB resident, of which {own} KiB is not the page cache's"
    ));
    // How much of the binary is mapped depends on how the kernel happens to cache it.
    assert!(own < 6 << 10 || cfg!(debug_assertions));

    // An agent that starts before the driver keeps the labels, and finds the driver later. The
    // AMD card is pulled meanwhile, and its driver never loads.
    testbed.await_labels(&[("amd.com/gpu.vram", Some("20G"))]);
    testbed.shell("rm -r /sys/class/kfd /sys/module/amdgpu /sys/bus/pci/devices/0000:c0:00.0");
    testbed.shell(&format!("rm {LIBRARIES}/nvml.facts"));
    testbed
        .kubectl(&["delete", "pods", "-n=aliquot", "-l=app.kubernetes.io/component=agent"])
        .unwrap();
    let has_published = || {
        let agents =
            testbed.get(&["pods", "-n=aliquot", "-l=app.kubernetes.io/component=agent"])?;
        let uid = agents["items"][0]["metadata"]["uid"].as_str().context("there is no agent")?;
        let annotations = testbed.get(&["node", "ash"])?["metadata"]["annotations"].take();
        Ok(annotations[NodeReport::NAME].as_str().and_then(|report| report.find(uid)))
    };
    testbed.until("the new agent to publish", has_published).unwrap();
    testbed.await_event("ash", "does not answer");
    testbed.await_labels(&[
        ("nvidia.com/gpu.product", Some("Big")),
        ("aliquot.dev/gpu.count", Some("3")),
        ("amd.com/gpu.vram", None),
    ]);
    let removal = format!("({}) is no longer on the node", machine.gpus[2].uuid);
    testbed
        .change_machine(&Machine {
            gpus: machine.gpus[..2].to_vec(),
            amd_gpus: Vec::new(),
            ..machine
        })
        .unwrap();
    testbed.await_labels(&[
        ("aliquot.dev/count.Small", None),
        ("aliquot.dev/gpu.product", Some("Big")),
    ]);
    testbed.await_event("ash", &removal);

    testbed.command("helm").args(["uninstall", "aliquot", "--namespace=aliquot"]).read().unwrap();
    let node = testbed.get(&["node", "ash"]).unwrap();
    let keys = |part: &Value| {
        part.as_object()
            .unwrap()
            .keys()
            .filter(|key| key.contains("gpu") || key.contains("aliquot"))
            .cloned()
            .collect::<Vec<_>>()
    };
    assert_eq!(keys(&node["metadata"]["labels"]), ["amd.com/gpu", "nvidia.com/gpu.present"]);
    assert_eq!(keys(&node["metadata"]["annotations"]), [""; 0]);
    assert!(node["status"]["capacity"]["nvidia.com/gpumem"].is_null());
    assert!(pods::is_running(&testbed.get(&["pod", "picky"]).unwrap()));
}

/// A privileged DaemonSet of Aliquot's image, with only these rights.
fn labeller(name: &str, rules: Value, mut container: Value, host_paths: &[(&str, &str)]) -> String {
    let (metadata, labels) = (json!({"name": name}), json!({"app": name}));
    let volume_name = |path: &str| path.rsplit('/').next().unwrap().replace('_', "-");
    container["name"] = name.into();
    container["image"] = xtask::image::NAME.into();
    container["securityContext"] = json!({"privileged": true});
    container["volumeMounts"] = host_paths
        .iter()
        .map(|(path, at)| json!({"name": volume_name(path), "mountPath": at}))
        .collect();
    let volumes: Value = host_paths
        .iter()
        .map(|(path, _)| json!({"name": volume_name(path), "hostPath": {"path": path}}))
        .collect();
    let rbac = "rbac.authorization.k8s.io/v1";
    pods::list(&[
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}),
        json!({"apiVersion": rbac, "kind": "ClusterRole", "metadata": metadata, "rules": rules}),
        json!({"apiVersion": rbac, "kind": "ClusterRoleBinding", "metadata": metadata,
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": "default"}]}),
        json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"serviceAccountName": name, "containers": [container], "volumes": volumes}},
        }}),
    ])
}

fn from_field(name: &str, field: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}})
}

#[test]
fn the_image_stands_in_for_both_labellers_under_their_own_roles() {
    let machine = one_card(24000).with_amd("AMD Radeon Instinct MI25", 16368, 1);
    let values = vec!["gpus.vendorLabels=false".to_owned()];
    let Some(testbed) = Testbed::with_node(&Setup { values, ..setup(machine) }) else { return };
    testbed
        .kubectl(&["label", "node", "ash", "amd.com/gpu=true", "beta.amd.com/gpu.vram.64G=7"])
        .unwrap();

    let rules = json!([{"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list", "watch", "update"]}]);
    let container = json!({
        "workingDir": "/root", "command": ["./k8s-node-labeller"], "env": [from_field("DS_NODE_NAME", "spec.nodeName")],
        "args": ["-vram", "-cu-count", "-simd-count", "-device-id", "-family", "-product-name"],
    });
    testbed
        .apply(&labeller("amd", rules, container, &[("/sys", "/sys"), ("/dev", "/dev")]))
        .unwrap();
    testbed.await_labels(&[
        ("amd.com/gpu.vram", Some("16G")),
        ("beta.amd.com/gpu.vram.64G", None),
        ("amd.com/gpu", Some("true")),
    ]);
    testbed.kubectl(&["label", "node", "ash", "beta.amd.com/gpu.vram.16G-"]).unwrap();
    testbed.await_labels(&[
        ("beta.amd.com/gpu.vram.16G", Some("1")),
        ("nvidia.com/gpu.product", None),
    ]);

    let definition = json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "nodefeatures.nfd.k8s-sigs.io"},
        "spec": {"group": "nfd.k8s-sigs.io", "scope": "Namespaced", "names": {"plural": "nodefeatures", "kind": "NodeFeature"},
            "versions": [{"name": "v1alpha1", "served": true, "storage": true,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]}});
    testbed.apply(&definition.to_string()).unwrap();
    let rules = json!([
        {"apiGroups": ["nfd.k8s-sigs.io"], "resources": ["nodefeatures"], "verbs": ["get", "list", "watch", "create", "update"]},
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]},
    ]);
    let variables =
        [from_field("NODE_NAME", "spec.nodeName"), from_field("POD_NAME", "metadata.name")];
    let container = json!({"command": ["gpu-feature-discovery"], "env": variables});
    testbed
        .apply(&labeller(
            "gfd",
            rules,
            container,
            &[("/sys", "/sys"), (LIBRARIES, "/driver-root/usr/lib64")],
        ))
        .unwrap();
    let feature = testbed
        .until("the NodeFeature", || {
            testbed.get(&["nodefeatures", "nvidia-features-for-ash"]).map(Some)
        })
        .unwrap();
    assert_eq!(feature["spec"]["labels"]["nvidia.com/gpu.product"], "NVIDIA-A10");
    assert_eq!(feature["metadata"]["labels"], json!({"nfd.node.kubernetes.io/node-name": "ash"}));
    assert_eq!(
        [0, 1].map(|at| feature["metadata"]["ownerReferences"][at]["kind"].clone()),
        ["DaemonSet", "Pod"]
    );

    let flags = ["label", "nvidia", "--label-node", "--oneshot", "--node-name=ash"];
    testbed.command(crate::testbed::binary().to_str().unwrap()).args(flags).read().unwrap();
    testbed.await_labels(&[
        ("nvidia.com/gpu.product", Some("NVIDIA-A10")),
        ("amd.com/gpu.vram", Some("16G")),
    ]);
    testbed.command("helm").args(["uninstall", "aliquot", "--namespace=aliquot"]).read().unwrap();
    testbed.await_labels(&[
        ("nvidia.com/gpu.product", Some("NVIDIA-A10")),
        ("aliquot.dev/gpu.count", None),
    ]);
}

#[test]
fn the_captured_mixed_amd_node_is_labelled_and_scheduled_by_each_cards_size() {
    let Some(archive) = aliquot_sim::amd_captures().map(|it| it.join("mixed-mi210-vega10.tar.gz"))
    else {
        return;
    };
    let Some(testbed) = Testbed::with_node(&setup(one_card(24000))) else { return };
    let root = tempfile::tempdir().unwrap();
    aliquot_sim::write_root(&archive, root.path(), Nodes::Real).unwrap();
    testbed.graft(root.path()).unwrap();
    testbed.await_labels(&[
        ("amd.com/gpu.vram.64G", Some("7")),
        ("amd.com/gpu.vram", None),
        ("aliquot.dev/count.AMD-Radeon-Instinct-MI25", Some("1")),
        ("aliquot.dev/gpu.memory", Some("16368")),
    ]);
    assert_eq!(
        testbed.kubectl(&["get", "nodes", "-l", "beta.amd.com/gpu.vram.16G", "-o=name"]).unwrap(),
        "node/ash\n"
    );
    for (memory, product) in [(16368, "AMD Radeon Instinct MI25"), (16369, "AMD Instinct MI210")] {
        let pod = testbed.run(&simple(
            &format!("of-{memory}"),
            &format!("amd.com/gpu=1 amd.com/gpumem={memory}"),
        ));
        let inventory = testbed.inventory();
        assert_eq!(
            inventory.device(&pods::assignment(&pod).containers["main"][0].id).unwrap().product,
            product
        );
        pods::assert_holds_its_record(&testbed, &inventory, &pod);
    }
}
