//! The faults that the peers' users report, from manifest to result.

use serde_json::json;

use crate::{cards, fleet, plan, plan_with, pod, shares};

fn ash(count: u32, memory_mib: u32) -> String {
    fleet(json!({"ash": cards(count, memory_mib)}))
}

#[test]
fn every_percentage_is_exact_in_both_dialects() {
    for resource in ["volcano.sh/vgpu-memory-percentage", "nvidia.com/gpumem-percentage"] {
        for size in [40960, 23028] {
            let nodes = fleet(json!({"ash": cards(100, size)}));
            let pods = (1..=100).map(|percent| pod("", &format!("{resource}: {percent}")));
            let lines = shares("", &[&nodes, &pods.collect::<Vec<_>>().join("\n---\n")]);
            let booked = lines.iter().map(|line| line.split(':').nth(1).unwrap().parse().unwrap());
            let expected = (1..=100).map(|percent| size * percent / 100);
            assert_eq!(booked.collect::<Vec<u32>>(), expected.collect::<Vec<_>>(), "{resource}");
        }
    }
}

#[test]
fn an_odd_quantity_is_refused_with_its_field_and_never_means_no_limit() {
    let cases = [
        ("nvidia.com/gpumem: 16Gi", "write 16384"),
        ("volcano.sh/vgpu-memory: 4Gi", "write 4096"),
        ("tencent.com/vcuda-memory: 4Gi", "write 16"),
        ("nvidia.com/gpumem-percentage: 101", "from 1 to 100"),
        ("volcano.sh/vgpu-memory-percentage: 250", "from 1 to 100"),
        ("tencent.com/vcuda-core: 150", "a multiple of 100"),
    ];
    for (limit, remedy) in cases {
        let reason = shares("", &[&ash(2, 24000), &pod("", limit)]).remove(0);
        assert!(
            reason.contains(limit.split(':').next().unwrap()) && reason.ends_with(remedy),
            "{reason}"
        );
    }
    let zero = pod("", "nvidia.com/gpu: 1, nvidia.com/gpumem-percentage: 0");
    assert_eq!(shares("", &[&ash(1, 24000), &zero]), ["ash 0:24000:100"]);
}

#[test]
fn the_dialects_share_one_card_and_one_account() {
    let pods = [
        "nvidia.com/gpumem: 4000, nvidia.com/gpucores: 20",
        "volcano.sh/vgpu-number: 1, volcano.sh/vgpu-memory: 4000, volcano.sh/vgpu-cores: 20",
        "volcano.sh/gpu-memory: 3904",
        "tencent.com/vcuda-core: 20, tencent.com/vcuda-memory: 16",
        "nvidia.com/gpumem: 1",
    ];
    let lines = shares("", &[&ash(1, 16000), &pods.map(|it| pod("", it)).join("\n---\n")]);
    assert_eq!(lines[..4], ["ash 0:4000:20", "ash 0:4000:20", "ash 0:3904:0", "ash 0:4096:20"]);
    assert!(lines[4].contains("has 0 MiB of memory free"), "{lines:?}");
}

#[test]
fn init_steps_are_not_added_up() {
    let step = |name, memory| json!({"name": name, "resources": {"limits": {"nvidia.com/gpumem": memory}}});
    let pod = json!({"kind": "Pod", "metadata": {"name": "yew"}, "spec": {
        "initContainers": [step("a", 10000), step("b", 10000), step("c", 10000)],
        "containers": [step("main", 4000)],
    }});
    let lines = shares("", &[&ash(1, 16000), &pod.to_string()]);
    assert_eq!(lines, ["ash 0:10000:0 0:10000:0 0:10000:0 0:4000:0"]);
}

#[test]
fn a_quota_counts_each_card_and_only_its_own_namespace() {
    let quota = "{kind: ResourceQuota, metadata: {name: team}, spec: {hard: {limits.nvidia.com/gpumem: 4096}}}";
    let (pair, crumb) = (
        pod("", "nvidia.com/gpu: 2, nvidia.com/gpumem: 2048"),
        pod("", "volcano.sh/vgpu-memory: 1"),
    );
    let elsewhere = crumb.replace("name: yew", "name: yew, namespace: other");
    let lines = shares("", &[&ash(2, 24000), &pair, &crumb, &elsewhere, quota]);
    assert_eq!([&lines[0], &lines[2]], ["ash 0:2048:0 1:2048:0", "ash 0:1:0"]);
    assert!(lines[1].contains("quota \"team\" has 0 MiB left, of 4096 MiB"), "{lines:?}");
}

#[test]
fn foreign_use_sends_a_pod_elsewhere_and_overcommit_is_off_unless_it_is_set() {
    let with = |key: &str, value| {
        let mut gpus = cards(1, 24000);
        gpus[0][key] = value;
        gpus
    };
    let taken =
        fleet(json!({"ash": with("foreignMemory", json!("12000Mi")), "birch": cards(1, 24000)}));
    let yew = pod("", "nvidia.com/gpumem: 16000");
    let lines = shares("", &[&taken, &yew, &yew]);
    assert_eq!(lines[0], "birch 0:16000:0");
    assert!(lines[1].contains("did not place use 12000 MiB"), "{lines:?}");

    let doubled = fleet(json!({"ash": with("memoryOvercommit", json!(2))}));
    let lines =
        shares("", &[&doubled, &pod("", "nvidia.com/gpumem: 24001"), &yew, &yew, &yew, &yew]);
    let placed: Vec<_> = lines.iter().map(|line| line == "ash 0:16000:0").collect();
    assert_eq!(placed, [false, true, true, true, false]);
}

#[test]
fn a_product_is_never_matched_by_half_a_number() {
    let nodes = fleet(
        json!({"ash": cards(1, 24000), "birch": [{"product": "NVIDIA A100", "memory": "20000Mi"}]}),
    );
    let wanting = pod("nvidia.com/use-gputype: A10", "nvidia.com/gpu: 1");
    let lines = shares("", &[&nodes, &wanting, &wanting]);
    assert_eq!(lines[0], "ash 0:24000:100");
    assert!(lines[1].contains("nvidia.com/use-gputype leaves it 0"), "{lines:?}");
}

#[test]
fn an_allow_list_does_not_hide_a_deny_list() {
    for (vendor, uuid) in [("nvidia", "gpuuuid"), ("amd", "gpu-uuid")] {
        let card = |product| json!({"product": product, "memory": "16000Mi", "vendor": vendor});
        let nodes = fleet(json!({"ash": [card("T4"), card("L4"), card("A2")]}));
        let lists =
            [("gpuindexes", "0", "1"), (uuid, "GPU-ash-0", "GPU-ash-1"), ("gputype", "t4", "l4")];
        for (by, first, second) in lists {
            let both = format!(
                "{vendor}.com/use-{by}: '{first}, {second}', {vendor}.com/nouse-{by}: '{second}'"
            );
            let yew = pod(&both, &format!("{vendor}.com/gpu: 1"));
            let lines = shares("", &[&nodes, &yew, &yew]);
            assert_eq!(lines[0], "ash 0:16000:100", "{both}");
            assert!(lines[1].contains("nearest card"), "{both}: {lines:?}");
        }
    }
}

#[test]
fn a_policy_does_what_its_name_says_and_an_unknown_one_is_refused() {
    let by_cards = ("gpu", "card", ash(2, 16000), "ash 1:5000:0");
    let by_nodes = (
        "node",
        "node",
        fleet(json!({"ash": cards(1, 16000), "birch": cards(1, 16000)})),
        "birch 0:5000:0",
    );
    for (annotation, flag, nodes, apart) in [by_cards, by_nodes] {
        let second = |cluster: &str, own: &str| {
            let own = format!("hami.io/{annotation}-scheduler-policy: '{own}'");
            let pods = [3000, 5000].map(|size| pod(&own, &format!("nvidia.com/gpumem: {size}")));
            shares(&format!("--{flag}-policy={cluster}"), &[&nodes, &pods[0], &pods[1]]).remove(1)
        };
        assert_eq!([second("binpack", ""), second("spread", "binpack")], ["ash 0:5000:0"; 2]);
        assert_eq!([second("spread", ""), second("binpack", "spread")], [apart; 2]);
        assert!(second("spread", "binpak").contains("\"binpak\" is not a policy"));
        assert_eq!(plan_with(&format!("--{flag}-policy=pack"), &nodes).0, 2);
    }
}

#[test]
fn slots_are_not_cards() {
    let lines =
        shares("", &[&ash(1, 16000), &pod("", "nvidia.com/gpu: 2, nvidia.com/gpumem: 1000")]);
    assert!(lines[0].ends_with("needs 2 distinct cards, node has 1"), "{lines:?}");
}

#[test]
fn names_and_factors_are_as_the_operator_had_them() {
    let flags = "--rename nvidia.com/gpumem=example.com/vram --memory-factor nvidia.com/gpumem=1024 --leave-out tkestack";
    let pods = ["example.com/vram: 4", "nvidia.com/gpumem: 4", "tencent.com/vcuda-core: 100"];
    let lines = shares(flags, &[&ash(2, 16000), &pods.map(|it| pod("", it)).join("\n---\n")]);
    assert_eq!(lines[0], "ash 0:4096:0");
    assert!(
        lines[1].ends_with("nvidia.com/gpumem") && lines[2].ends_with("vcuda-core"),
        "{lines:?}"
    );

    let (status, _, message) =
        plan_with("--rename nvidia.com/gpumem=nvidia.com/gpu", ash(1, 16000));
    assert!(status == 2 && message.contains("two meanings"), "{message}");
}

#[test]
fn a_likely_mistake_is_placed_with_a_warning() {
    let (_, json, remarks) =
        plan(format!("{}\n---\n{}", ash(1, 16000), pod("", "nvidia.com/gpumem: 8")));
    assert_eq!(json["pods"][0]["node"], "ash");
    assert!(remarks.contains("counts MiB, so this asks for 8 MiB"), "{remarks}");
}

#[test]
fn each_recipe_does_what_its_comment_says() {
    let read = |name: &str| {
        let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/recipes");
        std::fs::read_to_string(format!("{directory}/{name}.yaml")).unwrap()
    };
    let cases: [(&[&str], &[&str]); 9] = [
        (&["by-product"], &["birch 0:8000:0"]),
        (&["by-index"], &["ash 1:8000:0"]),
        (&["linked-cards"], &["birch 1:81920:100 2:81920:100"]),
        (&["spread"], &["ash 0:4000:0", "birch 0:4000:0"]),
        (&["zones"], &["ash 0:4000:0", "birch 0:4000:0"]),
        (&["no-neighbours", "volcano"], &["ash 0:8000:0", "ash 1:6000:25"]),
        (&["tkestack"], &["ash 0:4096:25"]),
        (&["mig"], &["cedar 0:9984:14.2"]),
        (&["quota"], &["and the pod needs 18000 MiB"]),
    ];
    for (names, expected) in cases {
        let manifests: Vec<_> = names.iter().map(|name| read(name)).collect();
        let lines = shares("", &[&read("fleet"), &manifests.join("---\n")]);
        assert_eq!(lines.len(), expected.len());
        lines.iter().zip(expected).for_each(|(line, end)| {
            assert!(line.ends_with(end) || line.contains(&format!("{end};")), "{names:?}: {line}")
        });
    }
}

#[test]
fn a_peers_running_pod_is_booked_by_its_record_wherever_it_stands_in_the_input() {
    let old = |record: &str| {
        let pod = pod(&format!("hami.io/vgpu-devices-allocated: '{record}'"), "nvidia.com/gpu: 1");
        pod.replace("spec: {", "spec: {nodeName: ash, ")
    };
    let (ash, new) = (fleet(json!({"ash": cards(2, 24000)})), pod("", "nvidia.com/gpumem: 4000"));
    let placed = shares("", &[&ash, &new, &old("GPU-ash-1,NVIDIA,20000,30:;")]);
    assert_eq!(placed, ["ash 1:4000:0", "ash 1:20000:30"]);
    let garbled = shares("", &[&ash, &new, &old("GPU-ash-1,NVIDIA")]);
    assert!(garbled[0].contains("default/yew may be using any GPU"), "{garbled:?}");
}
