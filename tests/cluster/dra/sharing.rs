//! What a claim gets, and what the operator sees of it.

use aliquot_sim::{Machine, Process};
use serde_json::json;
use xtask::examples;
use xtask::shell::Run;

use super::*;
use crate::limiter::{cuda_pod, fill, install_worker};
use crate::pods::container;
use crate::testbed::two_cards;

#[test]
fn two_claims_share_a_card_each_held_to_its_own_and_a_third_waits() {
    let mut machine = Machine::default()
        .with_nvidia("NVIDIA L4", 24000, &[0])
        .with_nvidia("NVIDIA A10", 4000, &[1])
        .with_nvidia("NVIDIA A10", 8000, &[2]);
    let Some(testbed) = start(&dra_setup(machine.clone())) else { return };
    install_worker(&testbed);
    let of_the_large_a10 = |amounts| {
        let mut request = request("gpu", "nvidia", amounts);
        let expression = "device.attributes['gpu.aliquot.dev'].product == 'NVIDIA A10' && \
            device.capacity['gpu.aliquot.dev'].memory.isGreaterThan(quantity('6Gi'))";
        request["exactly"]["selectors"] = json!([{"cel": {"expression": expression}}]);
        [request]
    };
    // The stand-in driver numbers all of the machine's cards, and not only the container's.
    let start = "cuInit 0; cuDevicePrimaryCtxRetain &c 2; cuCtxSetCurrent $c";
    let worker =
        |name, amounts| with_claim(cuda_pod(name, "", &[start]), &of_the_large_a10(amounts));
    let oak = run(&testbed, &worker("oak", "memory=4000Mi compute=30"));
    run(&testbed, &worker("elm", "memory=2000Mi"));
    // Each has two processes, and each of those a context of 300 MiB.
    assert_eq!(["oak", "elm"].map(|pod| fill(&testbed, pod, start)), ["2 34", "2 14"]);

    let fir = with_claim(
        pods::with_image(simple("fir", ""), xtask::image::STATIC),
        &of_the_large_a10("memory=3000Mi"),
    );
    testbed.apply(&pods::list(&fir)).unwrap();
    testbed.await_event("fir", "has 2000 MiB of memory free");
    let explanation = testbed.aliquot("explain fir").read().unwrap();
    assert!(explanation.contains("ask for at most 2000 MiB"), "{explanation}");
    assert_eq!(testbed.aliquot_json("explain oak")["containers"]["main"][0]["index"], 2);

    // A claim's own use is nobody else's, so the card does not shrink for it.
    let process = Process { pid: testbed.pid_of(&oak), memory_mib: 3500, busy_percent: 20 };
    machine.gpus[2].set("processes", json!([process]));
    testbed.change_machine(&machine).unwrap();
    let is_seen = || {
        let top = testbed.aliquot_json("top");
        Ok((top["nodes"][0]["cards"][2]["pods"][1]["used"]["memoryMiB"] == 3500).then_some(top))
    };
    let top = testbed.until("top to show oak's use", is_seen).unwrap();
    let card = &top["nodes"][0]["cards"][2];
    assert_eq!(card["booked"], json!({"memoryMiB": 6000, "computePercent": 31}));
    assert_eq!(card["free"], json!({"memoryMiB": 2000, "computePercent": 69}));
    assert_eq!(
        [&card["mode"], &card["pods"][0]["name"], &top["waiting"][0]["name"]],
        ["dra", "elm", "fir"]
    );
    let metrics = testbed.scrape("agent");
    let is_booked = |line: &str| {
        line.starts_with("aliquot_container_booked_memory_bytes")
            && line.contains("pod=\"oak\"")
            && line.contains(&format!("}} {}", 4000_u64 << 20))
    };
    assert!(metrics.lines().any(is_booked), "{metrics}");

    testbed.kubectl(&["delete", "pod", "elm"]).unwrap();
    testbed.await_pods("fir to run", |all| pods::names_running(all) == ["fir", "oak"]);
    assert_eq!(
        (minors(&testbed, "fir", "main"), caps(&testbed, "fir", "main")),
        (vec![2], vec![3000])
    );
    testbed.await_event("fir", "is not held to its share");
    assert!(testbed.inventory().devices[2].foreign.is_zero());

    testbed.apply(&pods::list(&claimant("bytes", "memory=4000"))).unwrap();
    testbed.await_event("bytes", "write it with a unit");
    testbed.apply(&pods::list(&claimant("huge", "memory=30Gi"))).unwrap();
    testbed.await_event("huge", "needs 30720 MiB");
    testbed
        .await_output("explain huge", |it| it.contains("the largest in the cluster has 24000 MiB"));
}

#[test]
fn the_examples_run_and_instances_and_partitions_are_devices() {
    let mut machine = examples::machine()
        .unwrap()
        .with_nvidia("NVIDIA A100", 40960, &[2])
        .with_amd("AMD Instinct MI300X", 196608, 1);
    machine.gpus[2].cut(&[3, 3]);
    machine.amd_gpus[1].partitions = 2;
    let Some(testbed) = start(&dra_setup(machine)) else { return };
    let devices = await_sliced(&testbed, &[0, 1, 2, 2, 0, 1, 1]);
    let shared: Vec<_> = devices.iter().map(|it| it["allowMultipleAllocations"] == true).collect();
    assert_eq!(shared, [true, true, false, false, true, false, false]);
    let root = |it: &Value| {
        it["attributes"]["resource.kubernetes.io/pcieRoot"]["string"]
            .as_str()
            .is_some_and(|it| it.starts_with("pci0000:"))
    };
    assert!(devices.iter().all(root), "{devices:#?}");

    testbed
        .command("kubectl")
        .args(["apply", "-f"])
        .arg(examples::directory().join("claims"))
        .read()
        .unwrap();
    let all = testbed.await_pods("the examples to run", |all| pods::running(all) == 4);
    let limits = |pod: &Value| {
        testbed.kubectl(&["exec", pods::name(pod), "--", "cat", "/etc/aliquot/limits"]).unwrap()
    };
    let expected = [
        "8192 computeThousandths=300",
        "8192 computeThousandths=300",
        "16384 computeThousandths=250 computeUnits=0-25 kfdId=1",
        "40960 computeThousandths=1000",
    ];
    for (pod, amounts) in all.iter().zip(expected) {
        assert!(limits(pod).ends_with(&format!("memoryMiB={amounts}\n")), "{}", limits(pod));
    }

    // Each container has only its own request, and an instance holds itself.
    let pair = pods::pod("pair", &[], &[container("left", ""), container("right", "")]);
    let mut pair = with_claim(pair, &["left", "right"].map(|name| request(name, "mig", "")));
    for container in pair[1]["spec"]["containers"].as_array_mut().unwrap() {
        container["resources"]["claims"][0]["request"] = container["name"].clone();
    }
    run(&testbed, &pair);
    let [left, right] = ["left", "right"].map(|name| Report::of(&testbed, "pair", name));
    let [one, other] = [&left, &right].map(|it| it.lines("node /dev/nvidia-caps/"));
    assert!(
        one.len() == 2 && other.len() == 2 && one.iter().all(|it| !other.contains(it)),
        "{one:?} {other:?}"
    );
    assert!(left.lines("preload").is_empty());

    // The AMD card has a claim with a quarter of its units, and this one would run on them.
    let mut unmasked = request("gpu", "amd", "memory=1Gi");
    let expression = "device.attributes['gpu.aliquot.dev'].product.contains('MI210')";
    unmasked["exactly"]["selectors"] = json!([{"cel": {"expression": expression}}]);
    testbed.apply(&pods::list(&with_claim(simple("unmasked", ""), &[unmasked]))).unwrap();
    testbed.await_event("unmasked", "has 75 percent of its compute free");

    let mut partition = request("gpu", "amd", "");
    let expression = "device.attributes['gpu.aliquot.dev'].profile == 'cpx_nps4'";
    partition["exactly"]["selectors"] = json!([{"cel": {"expression": expression}}]);
    run(&testbed, &with_claim(simple("part", ""), &[partition]));
    assert_eq!(
        Report::of(&testbed, "part", "main").lines("node /dev/dri/renderD"),
        ["129 226:129"]
    );
}

#[test]
fn with_no_consumable_capacity_cards_go_whole_and_the_doctor_names_the_gate() {
    let setup = Setup { feature_gates: String::new(), ..dra_setup(two_cards()) };
    let Some(testbed) = start(&setup) else { return };
    for name in ["oak", "elm"] {
        run(&testbed, &claimant(name, "memory=4000Mi"));
        assert_eq!(caps(&testbed, name, "main"), [24000]);
    }
    assert_ne!(minors(&testbed, "oak", "main"), minors(&testbed, "elm", "main"));
    testbed.await_output("doctor", |it| it.contains("DRAConsumableCapacity"));

    let slice = testbed.get(&["resourceslices"]).unwrap()["items"][0].take();
    let agent = "--as=system:serviceaccount:aliquot:aliquot-agent";
    let refusal =
        testbed.kubectl(&["delete", "resourceslice", pods::name(&slice), agent]).unwrap_err();
    assert!(refusal.to_string().contains("only its own ResourceSlices"), "{refusal}");

    testbed.shell("kubectl delete pods --all; helm uninstall aliquot -n aliquot");
    await_sliced(&testbed, &[]);
    assert_eq!(
        testbed.shell("kubectl get deviceclasses -o name; ls /var/lib/kubelet/plugins_registry"),
        ""
    );
}

#[test]
fn a_full_card_does_not_keep_kube_scheduler_from_the_cards_after_it() {
    let machine = Machine::default().with_nvidia("NVIDIA A10", 24000, &[0, 1, 2, 3]);
    let Some(testbed) = start(&dra_setup(machine)) else { return };
    for (name, cards) in [("oak", [0, 1]), ("elm", [2, 3])] {
        let mut pair = request("gpu", "nvidia", "");
        pair["exactly"]["count"] = 2.into();
        let mut both = with_claim(simple(name, ""), &[pair]);
        both[1]["metadata"]["labels"] = json!({"hami.io/webhook": "ignore"});
        await_sliced(&testbed, &[0, 1, 2, 3]);
        run(&testbed, &both);
        assert_eq!(minors(&testbed, name, "main"), cards);
    }
}

#[test]
fn all_the_compute_keeps_others_off_and_a_second_claim_lifts_no_cap() {
    let Some(testbed) = start(&dra_setup(two_cards())) else { return };
    run(&testbed, &claimant("alone", "memory=1000Mi compute=100"));
    let user = |name: &str, claims: &[&str]| {
        let mut pod = simple(name, "");
        pod["spec"]["resourceClaims"] =
            claims.iter().map(|it| json!({"name": it, "resourceClaimName": it})).collect();
        pod["spec"]["containers"][0]["resources"]["claims"] =
            claims.iter().map(|it| json!({"name": it})).collect();
        pod
    };
    for (name, amounts) in [("small", "memory=500Mi"), ("large", "memory=9000Mi")] {
        let spec = json!({"devices": {"requests": [request("gpu", "nvidia", amounts)]}});
        let claim = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name}, "spec": spec});
        run(&testbed, &[claim, user(name, &[name])]);
        assert_ne!(minors(&testbed, name, "main"), minors(&testbed, "alone", "main"));
    }

    // The kubelet has both prepared, and asks the agent nothing.
    testbed.apply(&user("both", &["small", "large"]).to_string()).unwrap();
    testbed.await_event("both", "put all its requests in one claim");
    testbed.await_event("both", "/etc/aliquot/.share-");

    let records = || testbed.shell("cat /var/lib/aliquot/claims/*");
    let whole = records();
    testbed.shell("for it in /var/lib/aliquot/claims/*; do echo junk > $it; done");
    testbed
        .until("the records to be written again", || Ok((records() == whole).then_some(())))
        .unwrap();
    run(&testbed, &claimant("later", "memory=1000Mi"));
}
