//! A tenant can neither edit the records nor read the metrics, and is told of its own mistakes.

use aliquot_model::{Assignment, Record};
use serde_json::json;
use xtask::shell::Run;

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

    let own = testbed.kubectl(&["create", "token", "default"]).unwrap();
    for (component, port, path) in
        [("agent", 9394, "/metrics"), ("agent", 9394, "/status"), ("scheduler", 9395, "/metrics")]
    {
        let address = format!("{}:{port}", testbed.address_of(component));
        for (token, refusal) in [(None, "401"), (Some("made-up"), "401"), (Some(own.trim()), "403")]
        {
            let reply = testbed.get_over_tls(&address, path, token).unwrap();
            assert!(reply.starts_with(&format!("HTTP/1.0 {refusal}")), "{address}{path}: {reply}");
        }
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
        (annotate(AS_TENANT, "volcano.sh/gpu-index=0"), "says which GPUs the pod holds"),
        (annotate(AS_TENANT, "tencent.com/predicate-gpu-idx-3=0"), "says which GPUs the pod holds"),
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
    let mut forger = simple("forger", "amd.com/gpumem=200");
    forger["metadata"]["annotations"] = json!({"hami.io/amd-devices-allocated": "junk"});
    forger["spec"]["nodeName"] = json!("ash");
    testbed.run(&forger);
    testbed.run(&simple("elm", "nvidia.com/gpumem=3000"));

    annotate(AS_SCHEDULER, "aliquot.dev/assignment={").unwrap();
    testbed.kubectl(&["delete", "pods", "elm", "squatter"]).unwrap();
    testbed.apply(&simple("fir", "nvidia.com/gpumem=100").to_string()).unwrap();
    testbed.await_event("fir", "a pod may be using any GPU");
    pods::assert_is_undisturbed(&oak, &testbed.pods().unwrap());
}

#[test]
fn kubectl_warns_of_each_mistake_and_an_event_gives_a_percentage_ungarbled() {
    let testbed = Testbed::shared_without_node(&setup(one_card(24000)));
    let annotated = |mut object: serde_json::Value, key: &str| {
        object["metadata"]["annotations"] = json!({key: "1"});
        object
    };
    let share = simple("oak", "nvidia.com/gpumem=1000");
    let quota = json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "cap"}, "spec": {"hard": {"limits.nvidia.com/gpus": 1}}});
    let cases = [
        (annotated(simple("oak", "nvidia.com/gpu=1"), "nvidia.com/gpumem"), "resources.limits"),
        (annotated(simple("oak", ""), "gpu-memory"), "KAI"),
        (simple("oak", "nvidia.com/gpus=1"), "write nvidia.com/gpu"),
        (pods::deployment(1, &simple("oak", "nvida.com/gpu=1")), "write nvidia.com/gpu"),
        (
            annotated(pods::deployment(1, &share), "nvidia.com/use-gputype"),
            "spec.template.metadata",
        ),
        (quota, "write limits.nvidia.com/gpu"),
    ];
    for (object, advice) in cases {
        let mut create = testbed.command("sh");
        create.args(["-c", "kubectl create --dry-run=server -f - 2>&1"]);
        let told = create.feed(&object.to_string()).unwrap().read().unwrap();
        assert!(told.matches("Warning:").count() == 1 && told.contains(advice), "{advice}: {told}");
    }

    let mut sealed = share;
    sealed["spec"]["volumes"] = json!([{"name": "all", "configMap": {"name": "all"}}]);
    sealed["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "all", "mountPath": "/etc"}]);
    assert!(testbed.apply(&sealed.to_string()).unwrap_err().to_string().contains("with subPath"));

    testbed
        .apply(&simple("yew", "nvidia.com/gpumem=30000 nvidia.com/gpucores=5").to_string())
        .unwrap();
    let event = testbed.await_event("yew", "needs 30000 MiB and 5");
    assert!(event.contains("5 percent of one card"), "{event}");
}
