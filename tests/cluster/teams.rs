//! Gangs start whole, lent GPUs come back, and moves make room.

use aliquot_sim::Machine;
use serde_json::{Value, json};
use xtask::shell::Run;

use crate::pods::{self, deployment, simple};
use crate::testbed::{Testbed, setup};

const POD_GROUPS: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: podgroups.scheduling.x-k8s.io, annotations: {api-approved.kubernetes.io: unapproved}}
spec:
  group: scheduling.x-k8s.io
  scope: Namespaced
  names: {kind: PodGroup, plural: podgroups}
  versions:
    - {name: v1alpha1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
";

fn five_cards() -> Option<Testbed> {
    Testbed::shared(&setup(Machine::default().with_nvidia("NVIDIA A10", 24000, &[0, 1, 2, 3, 4])))
}

#[test]
fn of_two_gangs_that_each_need_most_gpus_one_runs_whole_and_the_other_holds_nothing() {
    let Some(testbed) = five_cards() else { return };
    testbed.apply(POD_GROUPS).unwrap();
    let group = json!({"apiVersion": "scheduling.x-k8s.io/v1alpha1", "kind": "PodGroup",
        "metadata": {"name": "blue"}, "spec": {"minMember": 3}});
    testbed.until("the kind to be served", || testbed.apply(&group.to_string()).map(Some)).unwrap();
    let member = |name: &str| {
        let mut pod = simple(name, if name == "red-launcher" { "" } else { "nvidia.com/gpu=1" });
        if name.starts_with("red") {
            pod["metadata"]["annotations"] =
                json!({"aliquot.dev/gang": "red", "aliquot.dev/gang-size": "4"});
        } else {
            pod["metadata"]["labels"] = json!({"scheduling.x-k8s.io/pod-group": "blue"});
        }
        pod
    };
    testbed
        .apply(&pods::list(&["red-0", "blue-0", "red-1", "blue-1", "red-2"].map(member)))
        .unwrap();
    testbed.await_event("red-2", "not all of its 4 members exist");
    testbed.apply(&member("blue-2").to_string()).unwrap();
    testbed.await_pods("blue to run", |all| {
        pods::names_running(all) == ["blue-0", "blue-1", "blue-2"]
    });
    testbed.apply(&member("red-launcher").to_string()).unwrap();
    testbed.await_event("red-launcher", "3 of 4 fit; the fourth needs the whole of one card");
    let all = testbed.pods().unwrap();
    assert_eq!(all.iter().filter(|pod| pod["spec"]["nodeName"].is_string()).count(), 3);
    testbed.await_output("explain red-launcher", |it| {
        it.contains("waits with its gang red: 3 of 4 fit")
    });

    testbed.kubectl(&["delete", "pods", "blue-0", "blue-1", "blue-2"]).unwrap();
    let all = testbed.await_pods("red to run", |all| pods::running(all) == 4);
    pods::assert_no_card_is_overbooked(&testbed.inventory(), &all);
}

#[test]
fn an_owner_gets_lent_gpus_back_and_the_quotas_show_what_is_borrowed() {
    let Some(testbed) = five_cards() else { return };
    let quota = |namespace: &str, hard: Value| json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "gpus", "namespace": namespace}, "spec": {"hard": hard}});
    let mut guests = deployment(5, &simple("guest", "nvidia.com/gpu=1"));
    guests["metadata"]["namespace"] = json!("guests");
    let objects = [
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "guests"}}),
        quota("default", json!({"guaranteed.nvidia.com/gpumem": 48000})),
        quota(
            "guests",
            json!({"guaranteed.nvidia.com/gpumem": 72000, "limits.nvidia.com/gpumem": 120_000}),
        ),
        guests,
    ];
    testbed.apply(&pods::list(&objects)).unwrap();
    let shows = |used: &str| {
        let check = || {
            let status = testbed.get(&["quota", "gpus", "-n=guests"])?["status"].take();
            anyhow::ensure!(status["used"]["limits.nvidia.com/gpumem"] == used, "{status}");
            Ok(Some(()))
        };
        testbed.until("the quota to show its use", check).unwrap();
    };
    shows("120k");
    let expected = json!({"namespace": "guests", "name": "gpus", "vendor": "nvidia", "unit": "memoryMiB",
        "guaranteed": 72000, "limit": 120_000, "used": 120_000, "borrowed": 48000});
    assert_eq!(testbed.aliquot_json("top quotas -n guests"), json!({"quotas": [expected]}));

    testbed.run(&simple("owner", "nvidia.com/gpu=2"));
    testbed.apply(&simple("greedy", "nvidia.com/gpumem=1000").to_string()).unwrap();
    testbed.await_event("greedy", "has 0 MiB of memory free");
    shows("72k");
    let evictions =
        testbed.get(&["events", "-n=guests", "--field-selector=reason=Preempted"]).unwrap();
    let notes = evictions["items"].to_string();
    assert_eq!(notes.matches("within its namespace's guarantee").count(), 2, "{notes}");
    testbed.shell("kubectl delete -n guests deployments,replicasets,quota --all; kubectl delete -n guests pods --all --now");
}

#[test]
fn a_whole_gpu_pod_starts_after_defrag_and_every_moved_pod_runs_again() {
    let Some(testbed) = five_cards() else { return };
    let mut web = deployment(5, &simple("web", "nvidia.com/gpumem=2000"));
    web["spec"]["template"]["metadata"]["annotations"] =
        json!({"hami.io/gpu-scheduler-policy": "spread"});
    testbed.apply(&web.to_string()).unwrap();
    testbed.await_pods("web to run", |all| pods::running(all) == 5);
    testbed.apply(&simple("swan", "nvidia.com/gpu=2").to_string()).unwrap();
    testbed.await_event("swan", "needs the whole of each of 2 cards");
    let table = testbed.await_output("defrag", |it| it.contains("2 moves to start 1 pod"));
    assert_eq!(pods::running(&testbed.pods().unwrap()), 5, "{table}");

    let outcome = testbed.aliquot_json("defrag --apply");
    assert_eq!(
        (outcome["moves"].as_array().unwrap().len(), &outcome["starts"][0]["name"]),
        (2, &json!("swan"))
    );
    testbed
        .await_event(outcome["moves"][0]["name"].as_str().unwrap(), "is kept for its replacement");
    let all = testbed.await_pods("all to run", |all| all.len() == 6 && pods::running(all) == 6);
    pods::assert_no_card_is_overbooked(&testbed.inventory(), &all);

    let refusal = testbed.aliquot("defrag --node ash --apply").read().unwrap_err().to_string();
    assert!(refusal.contains("default/swan must not be moved"), "{refusal}");
    let card_of = |pod: &Value| pods::assignment(pod).containers["main"][0].id.clone();
    let card = card_of(&all[5]);
    testbed.aliquot(&format!("defrag --card {card} --apply")).read().unwrap();
    let all =
        testbed.await_pods("all to run again", |all| all.len() == 6 && pods::running(all) == 6);
    assert!(all.iter().all(|pod| card_of(pod) != card));
    testbed.aliquot(&format!("uncordon ash {card}")).read().unwrap();
}
