//! Quota, preferences, privilege and other people's processes, through the real scheduler.

use aliquot_model::Mib;
use serde_json::{Value, json};
use xtask::shell::Run;

use crate::pods::{self, deployment, simple};
use crate::testbed::{Testbed, one_card, setup, two_cards};

/// Returns the pod once it has a node.
fn await_placed(testbed: &Testbed, name: &str) -> Value {
    let is_placed = |pod: &Value| pod["spec"]["nodeName"].is_string();
    let check = || Ok(Some(testbed.get(&["pod", name])?).filter(is_placed));
    testbed.until(&format!("{name} to be placed"), check).unwrap()
}

fn place(testbed: &Testbed, manifest: &Value) -> Value {
    testbed.apply(&manifest.to_string()).unwrap();
    await_placed(testbed, pods::name(manifest))
}

/// What `kubectl apply` says beside its result.
fn remarks(testbed: &Testbed, manifest: &Value) -> String {
    let mut apply = testbed.command("kubectl");
    apply.args(["apply", "--dry-run=server", "-f", "-"]).feed(&manifest.to_string()).unwrap();
    String::from_utf8(apply.output().unwrap().stderr).unwrap()
}

#[test]
fn a_quota_holds_a_pod_back_until_it_is_raised() {
    let mut setup = setup(two_cards());
    setup.values.push("placement.cardPolicy=spread".into());
    let testbed = Testbed::without_node(&setup);
    let quota = |cap: &str| {
        json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "team"},
            "spec": {"hard": {"limits.nvidia.com/gpumem": cap}}})
    };
    assert!(remarks(&testbed, &quota("4Gi")).contains("write 4096"));
    testbed.apply(&quota("4096").to_string()).unwrap();
    place(&testbed, &simple("pair", "nvidia.com/gpu=2 nvidia.com/gpumem=2048"));
    testbed.apply(&simple("crumb", "nvidia.com/gpumem=1").to_string()).unwrap();
    testbed.await_event("crumb", "quota \"team\" has 0 MiB left, of 4096 MiB");

    testbed.apply(&quota("4098").to_string()).unwrap();
    let both =
        [await_placed(&testbed, "crumb"), place(&testbed, &simple("next", "nvidia.com/gpumem=1"))];
    let [one, other] = both.map(|pod| pods::assignment(&pod).containers["main"][0].id.clone());
    assert_ne!(one, other, "the cluster's policy is spread");
}

#[test]
fn a_pods_preferences_count_before_packing_does() {
    let testbed = Testbed::without_node(&setup(two_cards()));
    let mut birch = testbed.get(&["node", "ash"]).unwrap();
    birch["metadata"] = json!({"name": "birch", "annotations": birch["metadata"]["annotations"]});
    testbed.apply(&birch.to_string()).unwrap();
    for node in ["ash", "birch"] {
        testbed.kubectl(&["label", "node", node, &format!("name={node}")]).unwrap();
    }
    let mut resident = simple("resident", "nvidia.com/gpumem=8000");
    resident["spec"]["nodeSelector"] = json!({"name": "birch"});
    // It makes kube-scheduler's own scores favour the other node.
    resident["spec"]["containers"][0]["resources"]["limits"]["cpu"] = json!(60);
    place(&testbed, &resident);

    let node_of = |name: &str, weight: u32, liked: &[&str]| {
        let preference =
            json!({"matchExpressions": [{"key": "name", "operator": "In", "values": liked}]});
        let mut pod = simple(name, "nvidia.com/gpumem=1000");
        pod["spec"]["affinity"] = json!({"nodeAffinity": {
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": weight, "preference": preference}],
        }});
        place(&testbed, &pod)["spec"]["nodeName"].take()
    };
    assert_eq!(node_of("either", 100, &["ash", "birch"]), "birch");
    assert_eq!([node_of("keen", 100, &["ash"]), node_of("mild", 1, &["ash"])], ["ash"; 2]);

    let mut web = simple("web", "nvidia.com/gpumem=1000");
    web["spec"]["topologySpreadConstraints"] = json!([{"maxSkew": 1, "topologyKey": "name",
        "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {"matchLabels": {"app": "web"}}}]);
    testbed.apply(&deployment(4, &web).to_string()).unwrap();
    let is_placed = |pod: &Value| pod["spec"]["nodeName"].is_string();
    let all = testbed.await_pods("the replicas", |all| all.len() == 8 && all.iter().all(is_placed));
    let replicas = all.iter().filter(|pod| pods::name(pod).starts_with("web-"));
    assert_eq!(replicas.filter(|pod| pod["spec"]["nodeName"] == "ash").count(), 2);
}

#[test]
fn privilege_gets_its_verdict_at_admission_and_a_pod_can_opt_out() {
    let testbed = Testbed::shared_without_node(&setup(one_card(24000)));
    let privileged = |mut container: Value| {
        container["securityContext"] = json!({"privileged": true});
        container
    };
    let (share, plain) =
        (privileged(pods::step("root", "nvidia.com/gpumem=3000")), pods::container("main", ""));
    for pod in
        [pods::pod("init", std::slice::from_ref(&share), &[plain]), pods::pod("app", &[], &[share])]
    {
        let error = testbed.apply(&pod.to_string()).unwrap_err().to_string();
        assert!(error.contains("\"root\"") && error.contains("drop `privileged`"), "{error}");
    }
    let mut whole =
        pods::pod("whole", &[], &[privileged(pods::container("main", "nvidia.com/gpu=1"))]);
    assert!(remarks(&testbed, &whole).starts_with("Warning: container \"main\": it is privileged"));

    whole["metadata"]["labels"] = json!({"hami.io/webhook": "ignore"});
    testbed.apply(&whole.to_string()).unwrap();
    assert_eq!(
        testbed.get(&["pod", "whole"]).unwrap()["spec"]["schedulerName"],
        "default-scheduler"
    );
}

#[test]
fn foreign_use_is_shown_and_counted_but_a_desktop_costs_no_card() {
    let using = |processes: &[(u32, u64)]| {
        let mut machine = one_card(24000);
        let process = |(pid, memory): &(u32, u64)| json!({"pid": pid, "memory_mib": memory});
        machine.gpus[0].set("processes", processes.iter().map(process).collect::<Value>());
        machine
    };
    let Some(testbed) = Testbed::with_node(&setup(using(&[(1, 12000)]))) else { return };
    let await_foreign = |memory: u64| {
        let check = || Ok((testbed.inventory().devices[0].foreign == Mib(memory)).then_some(()));
        testbed.until(&format!("a foreign use of {memory}"), check).unwrap();
    };
    await_foreign(12000);
    testbed.await_event("ash", "did not place use 12000 MiB");
    testbed.apply(&simple("yew", "nvidia.com/gpumem=16000").to_string()).unwrap();
    testbed.await_event("yew", "has 12000 MiB of memory free, of 24000 MiB, as processes");

    testbed.change_machine(&using(&[(1, 400)])).unwrap();
    let all = testbed.await_pods("yew to run", |all| pods::running(all) == 1);
    let yew = testbed.pid_of(&all[0]);
    testbed.change_machine(&using(&[(1, 700), (yew, 15000)])).unwrap();
    await_foreign(700);

    testbed.apply(&simple("fir", "nvidia.com/gpumem=20000").to_string()).unwrap();
    testbed.await_event("fir", "has 8000 MiB of memory free");
    testbed.install(&["gpus.cards[0].memoryOvercommit=2".into()]).unwrap();
    testbed.await_pods("fir to run too", |all| pods::running(all) == 2);

    testbed.change_machine(&using(&[(1, 700)])).unwrap();
    testbed.kubectl(&["delete", "pods", "--all"]).unwrap();
    let whole = testbed.run(&simple("whole", "nvidia.com/gpu=1"));
    assert_eq!(pods::assignment(&whole).containers["main"][0].share.memory, Mib(24000));
}
