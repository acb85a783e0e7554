//! Two replicas of the scheduler, none, and what a deposed leader may have written.

use aliquot_model::{Assignment, Record};
use serde_json::{Value, json};
use xtask::shell::Run;

use crate::pods::{self, deployment, simple};
use crate::testbed::{AS_SCHEDULER, Testbed, one_card, setup};

const THIRD: &str = "nvidia.com/gpumem=8000";

fn replicas(testbed: &Testbed) -> Vec<Value> {
    let list = testbed.get(&["pods", "-n=aliquot", "-l=app.kubernetes.io/component=scheduler"]);
    serde_json::from_value(list.unwrap()["items"].take()).unwrap()
}

fn await_leader(testbed: &Testbed, but: &str) -> Value {
    let leader = || {
        let lease = testbed.get(&["lease", "aliquot-scheduler", "-n=aliquot"])?;
        let holder = lease["spec"]["holderIdentity"].as_str().unwrap_or_default().split('_').next();
        let leads = |pod: &Value| Some(pods::name(pod)) == holder && pods::name(pod) != but;
        Ok(replicas(testbed).into_iter().find(leads))
    };
    testbed.until("a leader", leader).unwrap()
}

fn is_rolled_out(testbed: &Testbed) -> anyhow::Result<Option<()>> {
    let status =
        ["rollout", "status", "-n=aliquot", "deployment/aliquot-scheduler", "--watch=false"];
    Ok((testbed.kubectl(&status)?.contains("successfully") && replicas(testbed).len() == 2)
        .then_some(()))
}

#[test]
fn the_leader_dies_between_filter_and_bind() {
    let mut setup = setup(one_card(24000));
    setup.values = vec!["scheduler.replicas=2".into()];
    let Some(testbed) = Testbed::with_node(&setup) else { return };
    testbed.until("both replicas", || is_rolled_out(&testbed)).unwrap();
    for replica in replicas(&testbed) {
        let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
            "uid": "1", "name": "", "operation": "CREATE", "userInfo": {}, "dryRun": true,
            "kind": {"group": "", "version": "v1", "kind": "Pod"},
            "resource": {"group": "", "version": "v1", "resource": "pods"},
            "object": simple("probe", "nvidia.com/gpumem=16Gi"),
        }});
        let reply = testbed.post_over_tls(
            &format!("{}/8443/admit", replica["status"]["podIP"].as_str().unwrap()),
            &review,
        );
        assert!(reply.contains("write 16384"), "{reply}");
        let pod =
            format!("--raw=/api/v1/namespaces/aliquot/pods/https:{}:8443", pods::name(&replica));
        let probe = || testbed.kubectl(&["get", &format!("{pod}/proxy/healthz/kube-scheduler")]);
        testbed.until("its kube-scheduler's probe to pass", || probe().map(Some)).unwrap();
    }

    // With every Binding refused, the leader has reserved the rest of the card for two of these three.
    let oak = testbed.run(&simple("oak", THIRD));
    let policy = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingAdmissionPolicy",
        "metadata": {"name": "hold"}, "spec": {"validations": [{"expression": "request.namespace != 'default'"}],
        "matchConstraints": {"resourceRules": [
            {"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods/binding"]}]}}});
    let binding = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingAdmissionPolicyBinding",
        "metadata": {"name": "hold"}, "spec": {"policyName": "hold", "validationActions": ["Deny"]}});
    testbed.apply(&pods::list(&[policy, binding])).unwrap();
    let is_held = || {
        Ok(testbed.bind("oak", json!({}), &[]).err().filter(|it| it.to_string().contains("'hold'")))
    };
    testbed.until("Bindings to be held", is_held).unwrap();
    for (name, fate) in
        [("elm", "sending the Binding"), ("fir", "sending the Binding"), ("yew", "has 0 MiB")]
    {
        testbed.apply(&simple(name, THIRD).to_string()).unwrap();
        testbed.await_event(name, fate);
    }
    let dead = await_leader(&testbed, "");
    for container in dead["status"]["containerStatuses"].as_array().unwrap() {
        testbed.signal(container, "SIGSTOP");
    }
    testbed
        .kubectl(&[
            "delete",
            "pod",
            "-n=aliquot",
            pods::name(&dead),
            "--grace-period=1",
            "--wait=false",
        ])
        .unwrap();
    testbed.kubectl(&["delete", "validatingadmissionpolicybinding", "hold"]).unwrap();
    await_leader(&testbed, pods::name(&dead));
    let all = testbed.await_pods("two more to run", |all| pods::running(all) == 3);
    pods::assert_no_card_is_overbooked(&testbed.inventory(), &all);
    pods::assert_is_undisturbed(&oak, &all);

    testbed.until("both replicas", || is_rolled_out(&testbed)).unwrap();
    testbed.kubectl(&["rollout", "restart", "-n=aliquot", "deployment/aliquot-scheduler"]).unwrap();
    let probe = simple("probe", THIRD).to_string();
    let admits_throughout = || {
        let mut create = testbed.command("kubectl");
        create.args(["create", "--dry-run=server", "-f", "-"]).feed(&probe)?.read().unwrap();
        is_rolled_out(&testbed)
    };
    testbed.until("the rollout to finish", admits_throughout).unwrap();
    testbed.kubectl(&["delete", "pod", "oak"]).unwrap();
    testbed.await_pods("the last to run", |all| pods::running(all) == 3);

    // A kube-scheduler whose extender hangs must not go on holding the lease.
    let stuck = await_leader(&testbed, "");
    assert_eq!(stuck["status"]["containerStatuses"][1]["restartCount"], 0);
    testbed.signal(&stuck["status"]["containerStatuses"][0], "SIGSTOP");
    let is_restarted = || {
        let pod = testbed.get(&["pod", "-n=aliquot", pods::name(&stuck)])?;
        let status = &pod["status"]["containerStatuses"][1];
        Ok((status["name"] == "kube-scheduler" && status["restartCount"] != 0).then_some(()))
    };
    testbed.until("its kube-scheduler to be restarted", is_restarted).unwrap();
}

#[test]
fn a_pod_that_a_deposed_leader_overbooked_never_starts_and_is_evicted() {
    let Some(testbed) = Testbed::shared(&setup(one_card(24000))) else { return };
    let oak = testbed.run(&simple("oak", "nvidia.com/gpumem=20000"));
    let mut fir = simple("fir", "nvidia.com/gpumem=20000");
    fir["metadata"]["finalizers"] = json!(["example.com/kept-for-inspection"]);
    testbed.apply(&fir.to_string()).unwrap();
    testbed.await_event("fir", "has 4000 MiB of memory free");
    let record = json!({Assignment::NAME: pods::assignment(&oak).encode()});
    testbed.bind("fir", record, &[AS_SCHEDULER]).unwrap();
    testbed.await_event("fir", "evicted before it started");
    let all = testbed.await_pods("fir to end", |all| all[0]["status"]["phase"] == "Failed");
    assert!(all[0]["status"]["containerStatuses"][0]["containerID"].is_null(), "{}", all[0]);
    pods::assert_is_undisturbed(&oak, &all);
}

#[test]
fn with_the_webhook_down_other_pods_start_and_gpu_pods_are_refused_and_recover() {
    let Some(testbed) = Testbed::shared(&setup(one_card(24000))) else { return };
    testbed
        .kubectl(&["scale", "-n=aliquot", "deployment/aliquot-scheduler", "--replicas=0"])
        .unwrap();
    testbed
        .until("the scheduler to go", || Ok(replicas(&testbed).is_empty().then_some(())))
        .unwrap();
    testbed.run(&simple("plain", ""));
    let refusal = testbed.apply(&simple("bare", THIRD).to_string()).unwrap_err();
    assert!(refusal.to_string().contains("pods.aliquot.dev"), "{refusal}");
    testbed.apply(&deployment(1, &simple("web", THIRD)).to_string()).unwrap();
    let is_refused = || {
        let status = testbed.get(&["deployment", "web"])?["status"].to_string();
        Ok(status.contains("pods.aliquot.dev").then_some(()))
    };
    testbed.until("the Deployment's pod to be refused", is_refused).unwrap();

    testbed.kubectl(&["delete", "pods", "-n=aliquot", "--all"]).unwrap();
    testbed
        .kubectl(&["scale", "-n=aliquot", "deployment/aliquot-scheduler", "--replicas=1"])
        .unwrap();
    let all = testbed.await_pods("web to run", |all| pods::running(all) == 2);
    pods::assert_holds_its_record(&testbed, &testbed.inventory(), &all[1]);
}
