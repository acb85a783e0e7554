//! The real Kueue admits and queues Jobs by the manual's configuration.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use xtask::tools;

use crate::pods::{self, simple};
use crate::testbed::{Testbed, setup, two_cards};

/// Kueue insists on a certificate under `/etc`, which is the host's, so it gets one of its own.
const START: &str = "mount -t tmpfs tmpfs /etc; mkdir -p /etc/kueue/metrics; cp -r /run/kueue /etc/kueue/metrics/certs
    exec $0 --config=/run/kueue/config.json";

/// The page's blocks of YAML that have `text`.
fn from_the_manual(text: &str) -> String {
    let page = fs::read_to_string(xtask::project().join("docs/kueue.md")).unwrap();
    let blocks = page.split("```").filter_map(|it| it.strip_prefix("yaml\n"));
    blocks.filter(|it| it.contains(text)).collect::<Vec<_>>().join("---\n")
}

/// With no webhook, whose only part here would be to suspend each new Job.
fn start_kueue(testbed: &Testbed) {
    let [program, kinds] =
        ["kueue", "kueue-crds"].map(|it| tools::own_program(it).unwrap().display().to_string());
    let mut config: Value = serde_saphyr::from_str(&from_the_manual("transformations:")).unwrap();
    let own = json!({"apiVersion": "config.kueue.x-k8s.io/v1beta2", "kind": "Configuration",
        "internalCertManagement": {"enable": false}, "webhook": {"certDir": "/run/kueue"},
        "leaderElection": {"leaderElect": false}, "metrics": {"bindAddress": "0"},
        "integrations": {"frameworks": ["batch/job"]}, "featureGates": {"VisibilityOnDemand": false}});
    config.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
    testbed.shell(&format!(
        "set -e; kubectl create -f {kinds}; kubectl wait --for=condition=established crd --all
        mkdir /run/kueue; cd /run/kueue; echo '{config}' > config.json
        openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=kueue -keyout tls.key -out tls.crt"
    ));
    testbed
        .start_component(Path::new("unshare"), &["--mount", "sh", "-ec", START, &program])
        .unwrap();
    testbed.apply(&from_the_manual("kind: ClusterQueue")).unwrap();
}

fn submit(testbed: &Testbed, name: &str, limits: &str) {
    let mut spec = simple(name, limits)["spec"].take();
    spec["restartPolicy"] = json!("Never");
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "spec": {"suspend": true, "template": {"spec": spec}},
        "metadata": {"name": name, "labels": {"kueue.x-k8s.io/queue-name": "gpus"}}});
    testbed.apply(&job.to_string()).unwrap();
}

/// The MiB and the percent that the queue has given out, and how many Jobs wait.
fn await_queue(testbed: &Testbed, (memory, compute): (u128, u128), waiting: u64) {
    let check = || {
        let status = testbed.get(&["clusterqueue", "gpus"])?["status"].take();
        let total = |name: &str| {
            let mut all = status["flavorsUsage"][0]["resources"].as_array()?.iter();
            all.find(|it| it["name"] == name)?["total"]
                .as_str()?
                .parse::<aliquot_model::Quantity>()
                .ok()?
                .whole()
        };
        let found = (
            total("nvidia.com/gpumem"),
            total("nvidia.com/gpucores"),
            status["pendingWorkloads"].as_u64(),
        );
        anyhow::ensure!(
            found == (Some(memory), Some(compute), Some(waiting)),
            "{status}\n{}",
            testbed.log("unshare")?
        );
        Ok(Some(()))
    };
    testbed.until("Kueue to count the Jobs", check).unwrap();
}

#[test]
#[ignore = "it needs Kueue's program and its CRDs"]
fn kueue_counts_shares_and_whole_gpus_and_queues_what_would_not_fit() {
    let Some(testbed) = Testbed::with_node(&setup(two_cards())) else { return };
    start_kueue(&testbed);
    submit(&testbed, "whole", "nvidia.com/gpu=1");
    await_queue(&testbed, (24000, 100), 0);
    submit(&testbed, "counted", "nvidia.com/gpu=1 nvidia.com/gpumem=10000 nvidia.com/gpucores=30");
    submit(&testbed, "uncounted", "nvidia.com/gpumem=8000");
    await_queue(&testbed, (42000, 130), 0);
    submit(&testbed, "late", "nvidia.com/gpu=1 nvidia.com/gpumem=7000");
    await_queue(&testbed, (42000, 130), 1);
    testbed.await_pods("the three to run", |all| all.len() == 3 && pods::running(all) == 3);

    testbed.kubectl(&["delete", "job", "whole"]).unwrap();
    await_queue(&testbed, (25000, 30), 0);
    testbed.await_pods("late to run", |all| {
        pods::names_running(all).iter().any(|it| it.starts_with("late"))
    });

    // What the manual says that it gets wrong.
    testbed.kubectl(&["delete", "jobs", "--all"]).unwrap();
    submit(&testbed, "percent", "nvidia.com/gpu=1 nvidia.com/gpumem-percentage=25");
    submit(&testbed, "two", "nvidia.com/gpu=2 nvidia.com/gpumem=1000");
    await_queue(&testbed, (24000 + 1000, 0), 0);
}
