//! What happens at `kubectl apply`, and who may write what.

use aliquot_model::Mib;
use serde_json::json;
use xtask::shell::Run;

use crate::pods::{self, Report, deployment, simple};
use crate::testbed::{Testbed, one_card, setup};

#[test]
fn amounts_are_exact_and_mistakes_are_refused_with_the_value_to_write() {
    let testbed = Testbed::start(&setup(one_card(40960)));
    let refusal = |manifest: serde_json::Value| {
        format!("{:#}", testbed.apply(&manifest.to_string()).unwrap_err())
    };
    let in_bytes = simple("bytes", "nvidia.com/gpu=1 nvidia.com/gpumem=16Gi");
    let cron = json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "nightly"}, "spec": {
        "schedule": "@daily", "jobTemplate": {"spec": {"template": {"spec": in_bytes["spec"]}}},
    }});
    for manifest in [deployment(1, &in_bytes), cron, in_bytes] {
        let message = refusal(manifest);
        assert!(
            message.contains("nvidia.com/gpumem: 16Gi") && message.contains("write 16384"),
            "{message}"
        );
    }
    assert!(refusal(simple("over", "nvidia.com/gpumem-percentage=101")).contains("from 1 to 100"));

    let mut fifth = simple("fifth", "nvidia.com/gpumem-percentage=20");
    fifth["spec"]["containers"][0]["env"] =
        json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]);
    let mut none = simple("none", "nvidia.com/gpu=0");
    none["spec"]["schedulerName"] = json!("aliquot");
    testbed.apply(&pods::list(&[fifth, none])).unwrap();
    let all = testbed.await_pods("both to be placed", |all| {
        all.iter().all(|pod| pod["spec"]["nodeName"] == "ash")
    });
    assert_eq!(pods::assignment(&all[0]).containers["main"][0].share.memory, Mib(8192));
    if testbed.no_node.is_none() {
        assert_eq!(
            Report::of(&testbed, "fifth", "main").limits().unwrap().cards[0].memory_mib,
            8192
        );
        all.iter()
            .for_each(|pod| pods::assert_holds_its_record(&testbed, &testbed.inventory(), pod));
    }

    // Not even an administrator edits an assignment by hand.
    for edit in ["aliquot.dev/assignment={}", "aliquot.dev/assignment-"] {
        let error =
            testbed.kubectl(&["annotate", "--overwrite", "pod", "fifth", edit]).unwrap_err();
        assert!(error.to_string().contains("only Aliquot's scheduler"), "{error}");
    }
    let stray_agent = "--as=system:serviceaccount:aliquot:aliquot-agent";
    let patch = r#"--patch={"metadata": {"labels": {"a": "b"}}}"#;
    testbed
        .kubectl(&[
            "create",
            "clusterrolebinding",
            "get",
            "--clusterrole=cluster-admin",
            "--serviceaccount=aliquot:aliquot-agent",
        ])
        .unwrap();
    let has_role = || testbed.kubectl(&["auth", "can-i", "*", "*", stray_agent]).map(Some);
    testbed.until("the role to hold", has_role).unwrap();
    let error = testbed.kubectl(&["patch", "node", "ash", stray_agent, patch]).unwrap_err();
    assert!(error.to_string().contains("its own Node"), "{error}");
}

#[test]
fn the_certificate_is_renewed_with_no_pod_refused_and_survives_an_upgrade() {
    let testbed = Testbed::without_node(&setup(one_card(24000)));
    let certificate = || {
        testbed.get(&["secret", "aliquot", "--namespace=aliquot"]).unwrap()["data"]["tls.crt"]
            .take()
    };
    let admit = || {
        let manifest = simple("probe", "nvidia.com/gpu=1").to_string();
        testbed
            .command("kubectl")
            .args(["create", "--dry-run=server", "-f", "-"])
            .feed(&manifest)?
            .read()
    };
    let served = || {
        let script =
            "openssl s_client -connect 127.0.0.1:8443 </dev/null | openssl x509 | base64 -w0";
        testbed.command("sh").args(["-c", script]).read().unwrap()
    };
    // After two renewals the first certificate is trusted no more.
    for _ in 0..2 {
        let old = certificate();
        let overdue = r#"--patch={"stringData": {"renew-after": "2020-01-01T00:00:00Z"}}"#;
        testbed.kubectl(&["patch", "secret", "aliquot", "--namespace=aliquot", overdue]).unwrap();
        let is_renewed = || {
            admit().unwrap();
            let current = certificate();
            Ok((current != old && current == served().as_str()).then_some(()))
        };
        testbed.until("a new certificate to be served", is_renewed).unwrap();
    }
    let current = certificate();
    testbed
        .install(&[
            "webhook.namespaceSelector.matchLabels.kubernetes\\.io/metadata\\.name=default".into()
        ])
        .unwrap();
    admit().unwrap();
    assert_eq!(certificate(), current);

    let mut out_of_reach = simple("stray", "nvidia.com/gpumem=3000");
    out_of_reach["metadata"]["labels"] = json!({"hami.io/webhook": "ignore"});
    let error = testbed.apply(&out_of_reach.to_string()).unwrap_err();
    assert!(error.to_string().contains("amount and no count"), "{error}");
}
