//! A tenant cannot edit the books.

use aliquot_core::assignment::Assignment;
use aliquot_core::record::Record;
use serde_json::json;

use crate::pods::{self, simple};
use crate::testbed::{AS_SCHEDULER, Testbed, one_card, setup};

const AS_TENANT: &str = "--as=tenant";

#[test]
fn a_tenant_can_neither_bind_nor_write_a_record_and_a_garbled_one_is_not_free_room() {
    let mut setup = setup(one_card(24000));
    setup.values = vec!["volcanoExtender.enabled=true".into()];
    let Some(testbed) = Testbed::with_node(&setup) else { return };
    let oak = testbed.run(&simple("oak", "nvidia.com/gpumem=20000"));
    testbed.run(&simple("caller", ""));
    let scheduler =
        testbed.get(&["pods", "-n=aliquot", "-l=app.kubernetes.io/component=scheduler"]).unwrap();
    let address = scheduler["items"][0]["status"]["podIP"].as_str().unwrap();
    let bind = json!({"PodName": "oak", "PodNamespace": "default", "PodUID": oak["metadata"]["uid"], "Node": "ash"});
    for (port, refusal) in [(8780, "Connection refused"), (8781, "404 Not Found")] {
        let (data, url) = (format!("--post-data={bind}"), format!("http://{address}:{port}/bind"));
        let error =
            testbed.kubectl(&["exec", "caller", "--", "wget", "-O-", &data, &url]).unwrap_err();
        assert!(error.to_string().contains(refusal), "{error}");
    }

    // It has every right in the namespace.
    testbed
        .kubectl(&["create", "rolebinding", "all", "--clusterrole=cluster-admin", "--user=tenant"])
        .unwrap();
    testbed.apply(&simple("yew", "nvidia.com/gpumem=8000").to_string()).unwrap();
    let forged = json!({Assignment::NAME: pods::assignment(&oak).encode()});
    let annotate =
        |who, edit| testbed.kubectl(&["annotate", who, "--overwrite", "pod", "oak", edit]);
    let attempts = [
        (testbed.bind("yew", forged, &[AS_TENANT]), "only Aliquot's scheduler"),
        (annotate(AS_TENANT, "aliquot.dev/assignment={"), "only Aliquot's scheduler"),
        (annotate(AS_TENANT, "hami.io/vgpu-devices-allocated=;"), "says which GPUs the pod holds"),
    ];
    for (outcome, refusal) in attempts {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(refusal), "{error}");
    }
    testbed.await_event("yew", "has 4000 MiB of memory free");

    // A peer's record on a pod that no peer served books nothing.
    let mut squatter = simple("squatter", "nvidia.com/gpumem=1000");
    let record = format!("{},NVIDIA,4000,0:;", testbed.inventory().devices[0].id);
    squatter["metadata"]["annotations"] = json!({"hami.io/vgpu-devices-allocated": record});
    squatter["spec"]["nodeName"] = json!("ash");
    testbed.run(&squatter);
    testbed.run(&simple("elm", "nvidia.com/gpumem=3000"));

    annotate(AS_SCHEDULER, "aliquot.dev/assignment={").unwrap();
    testbed.kubectl(&["delete", "pods", "elm", "squatter"]).unwrap();
    testbed.apply(&simple("fir", "nvidia.com/gpumem=100").to_string()).unwrap();
    testbed.await_event("fir", "default/oak may be using any GPU");
    pods::assert_is_undisturbed(&oak, &testbed.pods().unwrap());
}
