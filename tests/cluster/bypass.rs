//! GPU pods that reach a node by another way than Aliquot's scheduler.

use serde_json::{Value, json};

use crate::pods::{self, simple};
use crate::testbed::{Testbed, one_card, setup, two_cards};

fn pinned(name: &str, limits: &str) -> Value {
    let mut pod = simple(name, limits);
    pod["spec"]["nodeName"] = json!("ash");
    pod
}

fn of_volcano(name: &str, limits: &str) -> Value {
    let mut pod = simple(name, limits);
    pod["spec"]["schedulerName"] = json!("volcano");
    pod
}

#[test]
fn a_pod_that_bypasses_the_scheduler_is_booked_properly_or_waits_with_the_reason() {
    let mut setup = setup(two_cards());
    setup.values = vec!["gpus.cards[0].slots=3".into()];
    let Some(testbed) = Testbed::with_node(&setup) else { return };
    testbed.await_slots("nvidia.com/gpu", 6);
    let inventory = testbed.inventory();
    let mut selective = pinned("by-name", "nvidia.com/gpumem=20000");
    selective["metadata"]["annotations"] = json!({"nvidia.com/use-gpuindexes": "1"});
    let selective = testbed.run(&selective);
    assert_eq!(pods::assignment(&selective).containers["main"][0].id, inventory.devices[1].id);

    // As if it were made while the webhook was away, it goes to the default scheduler.
    let mut unrouted = simple("unrouted", "nvidia.com/gpu=1 nvidia.com/gpumem=12000");
    unrouted["metadata"]["labels"] = json!({"hami.io/webhook": "ignore"});
    assert_eq!(testbed.run(&unrouted)["spec"]["schedulerName"], "default-scheduler");
    testbed.apply(&of_volcano("batch", "volcano.sh/vgpu-memory=8000").to_string()).unwrap();
    testbed.bind("batch", json!({}), &[]).unwrap();
    testbed.await_pods("batch to run", |all| pods::running(all) == 3);

    testbed.kubectl(&["create", "quota", "team", "--hard=limits.nvidia.com/gpumem=41000"]).unwrap();
    testbed.apply(&pinned("yew", "nvidia.com/gpumem=5000").to_string()).unwrap();
    testbed.await_event("yew", "has 4000 MiB of memory free");
    let waiting = ["fir-a", "fir-b", "fir-c"].map(|name| pinned(name, "nvidia.com/gpumem=1100"));
    testbed.apply(&pods::list(&waiting)).unwrap();
    testbed.await_event("fir-a", "quota \"team\" has 1000 MiB left");
    testbed.await_event("fir-a", "no GPU is assigned to container");
    // The kubelet would fail it, and a controller would make another at once.
    let refusal =
        testbed.apply(&pinned("one-more", "nvidia.com/gpumem=100").to_string()).unwrap_err();
    assert!(refusal.to_string().contains("kubernetes.io/hostname"), "{refusal}");

    testbed.kubectl(&["delete", "quota/team", "pod/unrouted"]).unwrap();
    let all = testbed.await_pods("all to run", |all| pods::running(all) == 6);
    pods::assert_no_card_is_overbooked(&inventory, &all);
    all.iter().for_each(|pod| pods::assert_holds_its_record(&testbed, &inventory, pod));
}

/// The calls are those of Volcano's extender plugin, without the fields that Aliquot ignores.
#[test]
fn volcano_is_told_which_nodes_have_room_also_within_one_round() {
    let mut setup = setup(one_card(24000));
    setup.values = vec!["volcanoExtender.enabled=true".into()];
    let testbed = Testbed::without_node(&setup);
    let share = "volcano.sh/vgpu-memory=16000";
    testbed
        .apply(&pods::list(&[of_volcano("a", share), of_volcano("b", share), of_volcano("c", "")]))
        .unwrap();
    let all = testbed.pods().unwrap();
    // As Go's client sends the password in a URL.
    let basic = "printf 'Authorization: Basic %s\\r\\n' $(printf volcano:$(kubectl get secret aliquot-volcano \
        -n aliquot -o jsonpath={.data.token} | base64 -d) | base64 -w0)";
    let password = testbed.shell(basic);
    let stranger = format!("Authorization: Bearer {}\r\n", testbed.token("metrics").unwrap());
    for (headers, refusal) in [("", "401 Unauthorized"), (&*stranger, "403 Forbidden")] {
        let reply = testbed.post_with("127.0.0.1/8781/allocate", headers, &json!({}));
        assert!(reply.contains(refusal), "{reply}");
    }
    let call = |verb: &str, pod: &Value, node: &str| {
        let call = json!({"task": {"Pod": pod, "NodeName": node}, "node": {"Name": node}});
        testbed.post_with(&format!("127.0.0.1/8781/{verb}"), &password, &call)
    };
    let has_room = |pod, node| call("predicate", pod, node).ends_with("{}");
    testbed
        .until("both to be seen", || Ok(all.iter().all(|it| has_room(it, "ash")).then_some(())))
        .unwrap();

    assert!(call("allocate", &all[0], "ash").ends_with(r#"{"errorMessage":""}"#));
    let refusal = call("predicate", &all[1], "ash");
    assert!(
        refusal.contains("has 8000 MiB of memory free") && refusal.contains(r#""code":3"#),
        "{refusal}"
    );
    assert!(has_room(&all[2], "ash") && has_room(&all[1], "another-programs-node"));
    call("deallocate", &all[0], "ash");
    assert!(has_room(&all[1], "ash"));
    let writes = testbed.writes().unwrap();
    assert!(
        writes.contains("/namespaces/aliquot/") && !writes.contains("/namespaces/default/"),
        "{writes}"
    );
}
