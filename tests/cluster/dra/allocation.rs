//! Claims are in the same account as limits, whoever allocates them.

use xtask::examples::why_waiting;
use xtask::shell::Run;

use super::*;
use crate::limiter::{START, cuda_pod, fill, install_worker};
use crate::pods::deployment;
use crate::testbed::{one_card, two_cards};

fn scheduler_of(pod: &Value) -> &str {
    pod["spec"]["schedulerName"].as_str().unwrap()
}

/// By minor, the sum of the caps of the running pods.
fn booked(testbed: &Testbed, all: &[Value]) -> [u64; 2] {
    let mut sums = [0; 2];
    for name in pods::names_running(all) {
        sums[minors(testbed, name, "main")[0] as usize] += caps(testbed, name, "main")[0];
    }
    sums
}

#[test]
fn a_claim_shares_a_card_with_limits_is_held_by_a_quota_and_preempts() {
    let Some(testbed) = start(&default_setup(one_card(24000))) else { return };
    install_worker(&testbed);
    let elm = testbed.run(&cuda_pod("elm", "nvidia.com/gpumem=2000", &[START]));
    let requests = [request("gpu", "nvidia", "memory=4000Mi")];
    let oak = run(&testbed, &with_claim(cuda_pod("oak", "", &[START]), &requests));
    assert_eq!(scheduler_of(&oak), "aliquot-claims");
    // Each has two processes, and each of those a context of 300 MiB.
    assert_eq!(["oak", "elm"].map(|pod| fill(&testbed, pod, START)), ["2 34", "2 14"]);

    testbed.shell("kubectl create quota cap --hard=limits.nvidia.com/gpumem=10000");
    testbed.apply(&pods::list(&claimant("fir", "memory=16000Mi"))).unwrap();
    testbed.await_event("fir", "has 4000 MiB left");
    testbed.await_output("explain fir", |it| it.contains("raise the namespace's quota"));
    testbed.shell("kubectl delete quota cap");
    testbed.await_pods("fir to run", |all| pods::running(all) == 3);

    testbed.shell("kubectl create priorityclass high --value=9");
    let mut king = claimant("king", "memory=17000Mi");
    king[1]["spec"]["priorityClassName"] = "high".into();
    run(&testbed, &king);
    let all = testbed
        .await_pods("only fir to go", |all| pods::names_running(all) == ["elm", "king", "oak"]);
    [elm, oak].iter().for_each(|pod| pods::assert_is_undisturbed(pod, &all));

    // A gang's members start together, and those of a Deployment on one named claim have one booking.
    let member = |name| {
        let mut member = claimant(name, "memory=600Mi");
        member[1]["metadata"]["annotations"] =
            json!({"aliquot.dev/gang": "pair", "aliquot.dev/gang-size": "2"});
        member
    };
    testbed.apply(&pods::list(&["left", "right"].map(member).concat())).unwrap();
    testbed.await_event("left", "1 of 2 fit");
    let spec = json!({"devices": {"requests": [request("gpu", "nvidia", "memory=1000Mi")]}});
    let claim = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "common"}, "spec": spec});
    let [_, mut user] = claimant("user", "");
    user["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": "common"}]);
    testbed.apply(&pods::list(&[claim, deployment(3, &user)])).unwrap();
    testbed.await_pods("the three users to run", |all| pods::running(all) == 6);
    testbed.shell("kubectl delete pod elm");
    testbed.await_pods("the gang to run", |all| pods::running(all) == 7);

    testbed.shell("kubectl delete deployment,pods --all --now");
    let is_released = || {
        Ok((testbed
            .shell("kubectl get resourceclaims --no-headers | tr -s ' ' | cut -d ' ' -f1,2")
            == "common pending\n")
            .then_some(()))
    };
    testbed.until("Kubernetes to release the claims", is_released).unwrap();
}

#[test]
fn a_burst_of_both_kinds_overbooks_nothing_across_a_change_of_leader() {
    let setup = Setup { values: vec!["scheduler.replicas=2".into()], ..default_setup(two_cards()) };
    let Some(testbed) = start(&setup) else { return };
    testbed.shell("kubectl rollout status -n aliquot deployment/aliquot-scheduler --timeout=2m");
    let [template, by_claim] = claimant("claim", "memory=6000Mi");
    let by_limits = simple("limits", "nvidia.com/gpumem=6000");
    testbed
        .apply(&pods::list(&[template, deployment(6, &by_claim), deployment(6, &by_limits)]))
        .unwrap();
    testbed.shell("kubectl delete pod -n aliquot --now $(kubectl get lease -n aliquot aliquot-scheduler -o jsonpath={.spec.holderIdentity} | cut -d_ -f1)");
    let settled = |count| {
        let all = testbed.await_pods("eight to run, and the others to wait", |all| {
            let waiting = all.iter().filter(|it| why_waiting(it).is_some()).count();
            (all.len(), pods::running(all), waiting) == (count, 8, count - 8)
        });
        booked(&testbed, &all)
    };
    assert_eq!(settled(12), [24000; 2]);
    // The new leader knows what the claims of the old one hold.
    testbed.shell(
        "kubectl scale deployment limits --replicas=3; kubectl scale deployment claim --replicas=7",
    );
    assert_eq!(settled(10), [24000; 2]);
}

#[test]
fn a_pod_with_another_drivers_claim_goes_to_kube_scheduler_and_is_booked_all_the_same() {
    let Some(testbed) = start(&default_setup(two_cards())) else { return };
    let object = |kind, name, spec| json!({"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let of_driver =
        json!({"selectors": [{"cel": {"expression": "device.driver == 'nic.example.com'"}}]});
    let nics = json!({"driver": "nic.example.com", "allNodes": true, "devices": [{"name": "eth0"}, {"name": "eth1"}],
        "pool": {"name": "all", "generation": 1, "resourceSliceCount": 1}});
    let nic = json!({"spec": {"devices": {"requests": [{"name": "nic", "exactly": {"deviceClassName": "nic"}}]}}});
    let others = [
        object("DeviceClass", "nic", of_driver),
        object("ResourceSlice", "nic", nics),
        object("ResourceClaimTemplate", "nic", nic),
    ];
    testbed.apply(&pods::list(&others)).unwrap();

    let mut elm = simple("elm", "nvidia.com/gpumem=20000");
    elm["metadata"]["annotations"] = json!({"nvidia.com/use-gpuindexes": "0"});
    testbed.run(&elm);
    await_sliced(&testbed, &[1]);
    // No driver would prepare the NIC, so it is placed and never starts.
    let mut oak = claimant("oak", "memory=20000Mi");
    oak[1]["spec"]["resourceClaims"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "nic", "resourceClaimTemplateName": "nic"}));
    testbed.apply(&pods::list(&oak)).unwrap();
    let all = testbed.await_pods("oak to be placed", |all| all[1]["spec"]["nodeName"] == "ash");
    assert_eq!(scheduler_of(&all[1]), "default-scheduler");
    testbed.apply(&simple("fir", "nvidia.com/gpumem=4001").to_string()).unwrap();
    testbed.await_event("fir", "has 4000 MiB of memory free");

    let unevaluable = |name, amounts| {
        let mut request = request("gpu", "nvidia", amounts);
        request["exactly"]["selectors"] = json!([{"cel": {"expression": "isSemver('1.0.0')"}}]);
        with_claim(simple(name, ""), &[request])
    };
    let yew = run(&testbed, &unevaluable("yew", "memory=3000Mi"));
    assert_eq!(
        (scheduler_of(&yew), minors(&testbed, "yew", "main")),
        ("default-scheduler", vec![1])
    );

    testbed.shell("kubectl create quota cap --hard=limits.nvidia.com/gpumem=43500");
    testbed.await_output("top quotas", |it| it.contains("43000"));
    let [template, mut ivy] = unevaluable("ivy", "memory=1000Mi");
    testbed.apply(&template.to_string()).unwrap();
    let refusal = testbed.apply(&ivy.to_string()).unwrap_err().to_string();
    assert!(refusal.contains("has 500 MiB left"), "{refusal}");
    let refusal = testbed.apply(&pods::list(&unevaluable("box", ""))).unwrap_err().to_string();
    assert!(refusal.contains("has 500 MiB left"), "{refusal}");
    let mut both = claimant("both", "memory=100Mi");
    both[1]["spec"]["containers"][0]["resources"]["limits"] = json!({"nvidia.com/gpumem": 100});
    testbed.apply(&both[0].to_string()).unwrap();
    let mut trial = testbed.command("sh");
    trial.args(["-c", "kubectl create --dry-run=server -f - 2>&1"]);
    let warned = trial.feed(&both[1].to_string()).unwrap().read().unwrap();
    assert!(warned.contains("both by a claim and by limits"), "{warned}");
    let own_class = json!({"selectors": [{"cel": {"expression": "device.driver == 'gpu.aliquot.dev' && device.attributes['gpu.aliquot.dev'].vendor == 'nvidia'"}}]});
    testbed.apply(&object("DeviceClass", "own.aliquot.dev", own_class).to_string()).unwrap();
    let of_class = |name, class| {
        pods::list(&with_claim(simple(name, ""), &[request("gpu", class, "memory=1000Mi")]))
    };
    let refusal = testbed.apply(&of_class("rue", "own")).unwrap_err().to_string();
    assert!(refusal.contains("has 500 MiB left"), "{refusal}");
    testbed.apply(&of_class("bay", "nvdia")).unwrap();
    testbed.await_output("explain bay", |it| it.contains("nvdia.aliquot.dev does not exist"));
    ivy["metadata"]["labels"] = json!({"hami.io/webhook": "ignore"});
    testbed.apply(&ivy.to_string()).unwrap();
    testbed.await_event("ivy", "deleted, as another scheduler allocated its claim");
}

#[test]
fn an_instance_is_cut_for_a_claim_and_destroyed_after_it() {
    let setup =
        Setup { values: vec!["gpus.cards[0].mode=mig".into()], ..dra_setup(Machine::a100s(&[0])) };
    let Some(testbed) = start(&setup) else { return };
    let mut by_profile = request("gpu", "mig", "");
    by_profile["exactly"]["selectors"] = json!([{"cel": {"expression": "device.attributes['gpu.aliquot.dev'].profile == '3g.20gb'"}}]);
    let oak = run(&testbed, &with_claim(simple("oak", ""), &[by_profile]));
    run(&testbed, &with_claim(simple("elm", ""), &[request("gpu", "mig", "memory=8Gi")]));
    testbed.run(&simple("fir", "nvidia.com/mig-2g.10gb=1"));
    crate::mig::await_instances(&testbed, &["0", "2", "4"]);
    let nodes = ["oak", "elm", "fir"]
        .map(|it| Report::of(&testbed, it, "main").lines("node /dev/nvidia-caps/").join(" "));
    assert!(
        nodes.iter().all(|it| !it.is_empty())
            && std::collections::BTreeSet::from_iter(&nodes).len() == 3,
        "{nodes:?}"
    );
    testbed.await_output("top -o wide", |it| it.contains("3g.20gb at slice 4"));

    testbed.kill("agent");
    testbed.shell("kubectl delete pods elm fir");
    crate::mig::await_instances(&testbed, &["4"]);
    pods::assert_is_undisturbed(&oak, &testbed.pods().unwrap());
    testbed.shell("kubectl delete pod oak");
    crate::mig::await_instances(&testbed, &[]);
}
