//! A cluster that is unlike the others in every way that the chart must put up with.

use std::collections::BTreeSet;

use xtask::cluster::Setup;
use xtask::shell::Run;

use crate::dra;
use crate::pods::{self, simple};
use crate::testbed::{Testbed, setup, two_cards};

#[allow(clippy::all, dead_code)]
mod proto {
    tonic::include_proto!("v1");
}

const ROOT: &str = "/var/lib/k0s/kubelet";

/// What DCGM's exporter reads from a socket, as `namespace/pod/container resource id`.
fn listed(testbed: &Testbed, socket: &str) -> BTreeSet<String> {
    let socket = testbed.locate(&format!("{ROOT}/pod-resources/{socket}"));
    let list = async {
        let address = format!("unix://{}", socket.display());
        let client = proto::pod_resources_lister_client::PodResourcesListerClient::connect(address);
        client.await.unwrap().list(proto::Empty {}).await.unwrap().into_inner().pods
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut lines = BTreeSet::new();
    for proto::Pod { name: pod, namespace, containers } in runtime.block_on(list) {
        for proto::Container { name, devices } in containers {
            for proto::Devices { resource, ids } in devices {
                lines.extend(
                    ids.iter().map(|id| format!("{namespace}/{pod}/{name} {resource} {id}")),
                );
            }
        }
    }
    lines
}

#[test]
fn it_works_with_ipv6_pod_security_another_kubelet_root_and_the_webhook_on_the_host() {
    let machine = two_cards().with_amd("AMD Instinct MI210", 65520, 1);
    let setup = Setup { is_ipv6: true, kubelet_root: ROOT, ..setup(machine.clone()) };
    let Some(testbed) = Testbed::before_install(&setup) else { return };
    let level = "kubectl label --overwrite namespace aliquot pod-security.kubernetes.io/enforce";
    testbed.shell(&format!("kubectl create namespace aliquot; {level}=restricted"));
    let mut values = vec!["webhook.hostNetwork=true".to_owned()];
    let claims = ["gpus.cards[0].mode=dra", "gpus.cards[0].indexes={1}"];
    values.extend(claims.map(String::from).into_iter().filter(|_| xtask::cluster::serves_claims()));
    testbed.install(&values).unwrap();
    testbed.await_event("aliquot-agent", "violates PodSecurity");
    testbed.shell(&format!("{level}=privileged"));
    testbed.move_in(&values).unwrap();

    assert!(
        ["agent", "scheduler"].iter().all(|it| testbed.address_of(it).starts_with("fd00:244:"))
    );
    assert_eq!(testbed.address_of("webhook"), "fd00:200::1");
    for (port, is_open) in [(9397, true), (8780, false), (9395, false)] {
        let mut dial = testbed.command("bash");
        let outcome = dial.args(["-c", &format!("exec 3<>/dev/tcp/127.0.0.1/{port}")]).read();
        assert_eq!(outcome.is_ok(), is_open, "the node's port {port}");
    }

    let limits = [
        ("oak", "nvidia.com/gpumem=3000"),
        ("yew", "volcano.sh/vgpu-memory=3000"),
        ("rocm", "amd.com/gpu=1"),
    ];
    for (name, limits) in limits {
        let mut pod = simple(name, limits);
        pod["metadata"]["annotations"] = serde_json::json!({"nvidia.com/use-gpuindexes": "0"});
        pods::assert_holds_its_record(&testbed, &testbed.inventory(), &testbed.run(&pod));
    }
    let line = |pod, card: usize, share| {
        format!("default/{pod}/main nvidia.com/gpu {}{share}", machine.gpus[card].uuid)
    };
    let mut expected = BTreeSet::from([line("oak", 0, "::0"), line("yew", 0, "::1")]);
    if xtask::cluster::serves_claims() {
        dra::run(&testbed, &dra::claimant("fir", ""));
        expected.insert(line("fir", 1, ""));
    }
    assert_eq!(listed(&testbed, "aliquot.sock"), expected);
    // The kubelet's own socket shows that the messages are read as it writes them.
    let slots = listed(&testbed, "kubelet.sock");
    assert!(slots.iter().any(|it| it.starts_with("default/oak/main nvidia.com/gpu ")), "{slots:?}");

    // It reaches each agent through the API server.
    testbed.await_output("top -o json", |it| it.contains("\"used\": {"));
}
