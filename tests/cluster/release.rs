//! The steps of a release, against a registry of the test's own, and an install from that.

use std::fs;
use std::process::Command;

use serde_json::Value;
use xtask::release::{self, Publication, VERSION};
use xtask::shell::Run;
use xtask::tools;

use crate::pods::{self, simple};
use crate::testbed::{Testbed, binary, one_card, setup};

const REGISTRY: &str = "localhost:5000/team";

#[test]
#[ignore = "it fetches the publishing programs"]
fn a_published_release_installs_from_its_registry_and_its_files_check_out() {
    let testbed = Testbed::before_install(&setup(one_card(24000))).unwrap();
    let crane = tools::publishers().unwrap().join("crane");
    testbed.start_component(&crane, &["registry", "serve", "--address=127.0.0.1:5000"]).unwrap();
    let ask = |words: &str| testbed.command(crane.to_str().unwrap()).args(words.split(' ')).read();
    testbed.until("the registry", || ask("catalog localhost:5000").map(Some)).unwrap();

    let work = tempfile::tempdir().unwrap();
    let (parts, out) = (work.path().join("parts"), work.path().join("out"));
    release::pack(&binary(), &parts).unwrap();
    let mut publication = Publication {
        tag: "v9.9.9".into(),
        registry: REGISTRY.into(),
        downloads: "https://example.com/files".into(),
        parts,
        out: out.clone(),
    };
    assert!(publication.publish(|it| testbed.command(it)).is_err());
    publication.tag = format!("v{VERSION}");
    publication.publish(|it| testbed.command(it)).unwrap();

    let json = |text: String| serde_json::from_str::<Value>(&text).unwrap();
    let file = |name: &str| fs::read_to_string(out.join(name)).unwrap();
    let index = json(ask(&format!("manifest {REGISTRY}/aliquot:{VERSION}")).unwrap());
    let architecture = index["manifests"][0]["platform"]["architecture"].as_str().unwrap();
    assert!(file("aliquot-crates.spdx.json").contains("pkg:cargo/kube@"));
    assert!(file(&format!("aliquot-image-{architecture}.spdx.json")).contains("\"libc6\""));
    let platform = json(file("aliquot.yaml"))["spec"]["platforms"][0].take();
    let archive = platform["uri"].as_str().unwrap().rsplit('/').next().unwrap();
    assert!(
        file("SHA256SUMS")
            .contains(&format!("{}  {archive}", platform["sha256"].as_str().unwrap()))
    );
    let check =
        format!("sha256sum --check --quiet SHA256SUMS; tar -xzf {archive}; ./aliquot --version");
    let said = Command::new("sh").args(["-ec", &check]).current_dir(&out).read().unwrap();
    assert_eq!(said, format!("aliquot {VERSION}\n"));

    testbed.shell(&format!(
        "helm install aliquot oci://{REGISTRY}/charts/aliquot --version {VERSION} --plain-http -n aliquot --create-namespace \
         --wait --set scheduler.kubeSchedulerImage.repository=localhost/kube-scheduler"
    ));
    testbed.await_scheduler().unwrap();
    let pod = testbed.run(&simple("oak", "nvidia.com/gpumem=3000"));
    pods::assert_holds_its_record(&testbed, &testbed.inventory(), &pod);
    let images =
        testbed.kubectl(&["get", "pods", "-n=aliquot", "-o=jsonpath={..imageID}"]).unwrap();
    assert!(images.contains(&format!("{REGISTRY}/aliquot@sha256:")), "{images}");
}
