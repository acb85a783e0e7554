//! An upgrade under load disturbs no pod, and an uninstall leaves nothing behind.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use aliquot_cluster::dialect::set::Dialects;
use aliquot_limiter_carrier::{FILE_NAME, NAME_PREFIX};
use serde_json::{Value, json};
use xtask::image;
use xtask::shell::Run;

use crate::pods::{self, simple};
use crate::testbed::{Testbed, binary, setup, two_cards};

/// This build stands in for the next release, under another name for its limiter.
fn import_next_release(testbed: &Testbed) {
    let mut program = fs::read(binary()).unwrap();
    let places =
        program.windows(FILE_NAME.len()).enumerate().filter(|it| it.1 == FILE_NAME.as_bytes());
    for at in places.map(|(at, _)| at).collect::<Vec<_>>() {
        program[at + NAME_PREFIX.len() + 1] = b'x';
    }
    let directory = tempfile::tempdir().unwrap();
    let (file, archive) = (directory.path().join("aliquot"), directory.path().join("image.tar"));
    fs::write(&file, program).unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o755)).unwrap();
    image::aliquot(&file, &archive).unwrap();
    testbed.command("ctr").args(["images", "import"]).arg(archive).read().unwrap();
}

fn marks(testbed: &Testbed) -> Value {
    let node = testbed.get(&["node", "ash"]).unwrap();
    let (metadata, status) = (&node["metadata"], &node["status"]);
    let kinds = "mutatingwebhookconfigurations,validatingadmissionpolicies,validatingadmissionpolicybindings,clusterroles,clusterrolebindings";
    let mut objects = testbed.kubectl(&["get", kinds, "-o=name"]).unwrap();
    objects = objects.lines().filter(|it| it.contains("aliquot")).collect();
    json!({"labels": metadata["labels"], "annotations": metadata["annotations"], "spec": node["spec"],
        "capacity": status["capacity"], "allocatable": status["allocatable"], "objects": objects})
}

#[test]
fn an_upgrade_under_a_burst_disturbs_no_pod_and_an_uninstall_leaves_the_node_as_it_was() {
    let Some(testbed) = Testbed::before_install(&setup(two_cards())) else { return };
    let untouched = marks(&testbed);
    testbed.shell(&format!("ctr images tag {} localhost/aliquot:earlier", image::NAME));
    testbed.move_in(&["image.tag=earlier".into()]).unwrap();
    import_next_release(&testbed);
    let residents = ["oak", "elm"].map(|name| testbed.run(&simple(name, "nvidia.com/gpumem=3000")));
    let libraries = || testbed.shell("stat -c '%n %i %Y' /run/aliquot/*.so");
    let earlier = libraries();

    let burst = |names: [&str; 2]| {
        let deployments =
            names.map(|it| pods::deployment(4, &simple(it, "nvidia.com/gpumem=2000")));
        testbed.apply(&pods::list(&deployments)).unwrap();
    };
    burst(["a", "b"]);
    testbed.install(&[]).unwrap();
    burst(["c", "d"]);
    testbed.shell("kubectl rollout status -n aliquot --timeout=3m daemonset,deployment");
    let all = testbed.await_pods("the burst to run", |all| pods::running(all) == 18);
    assert_eq!(all.len(), 18, "a pod of the burst failed: {all:#?}");
    assert!(all.iter().all(|it| it["status"]["containerStatuses"][0]["restartCount"] == 0));
    residents.iter().for_each(|pod| pods::assert_is_undisturbed(pod, &all));
    pods::assert_no_card_is_overbooked(&testbed.inventory(), &all);
    let failed = ["get", "events", "--field-selector=reason=UnexpectedAdmissionError", "-o=name"];
    assert_eq!(testbed.kubectl(&failed).unwrap(), "");
    let kubelets = testbed.log("kubelet").unwrap();
    assert!(!kubelets.contains("Endpoint became unhealthy"), "the kubelet was left with no plugin");
    testbed.run(&simple("fir", "nvidia.com/gpumem=1000"));
    let now = libraries();
    assert!(now.starts_with(&earlier) && now.lines().count() == 2, "{earlier}{now}");
    testbed
        .kubectl(&["exec", "oak", "--", "sh", "-c", "test -s $(cat /etc/ld.so.preload)"])
        .unwrap();

    testbed.aliquot("cordon ash 1").read().unwrap();
    testbed.shell("helm uninstall aliquot -n aliquot");
    let is_clean = || {
        let mut now = marks(&testbed);
        let cordon = now["annotations"].as_object_mut().unwrap().remove("aliquot.dev/cordon");
        assert!(cordon.is_some(), "a reinstall would put the card back in service");
        // The kubelet itself goes on listing a plugin's resources, with none of them to give.
        for count in Dialects::default().counts() {
            if now["allocatable"][count] == "0" {
                ["capacity", "allocatable"]
                    .iter()
                    .for_each(|list| _ = now[list].as_object_mut().unwrap().remove(count));
            }
        }
        anyhow::ensure!(now == untouched, "{now:#}");
        Ok(Some(()))
    };
    testbed.until("the node to be as it was", is_clean).unwrap();
    residents.iter().for_each(|pod| pods::assert_is_undisturbed(pod, &testbed.pods().unwrap()));
}
