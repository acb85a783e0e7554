//! The live scheduler packs as `aliquot replay` says that it will, and as tightly in a burst.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use aliquot_model::{Device, DeviceId, Index, Inventory, Mib, Minor, Record, Vendor};
use serde_json::{Value, json};
use xtask::examples::why_waiting;
use xtask::shell::Run;

use crate::pods::{self, simple};
use crate::testbed::{Testbed, binary, one_card, setup};

/// A name, cores, cards and their model.
const NODES: [(&str, u32, u32, &str); 5] = [
    ("n0", 16, 2, "T4"),
    ("n1", 48, 2, "T4"),
    ("n2", 32, 4, "V100"),
    ("n3", 96, 4, "V100"),
    ("n4", 64, 8, "V100"),
];

/// Cores, cards, thousandths of each, and a model.
fn shape(at: usize) -> (usize, u32, u32, &'static str) {
    let gpus = [
        (1, 300, ""),
        (1, 1000, ""),
        (1, 700, "T4"),
        (0, 0, ""),
        (1, 450, ""),
        (2, 1000, ""),
        (1, 250, ""),
    ];
    let (cards, share, model) = gpus[at * at % 17 % gpus.len()];
    (2 + at * 7 % 5 * 2, cards, share, model)
}

fn node((name, cores, cards, model): (&str, u32, u32, &str)) -> Value {
    let device = |at: u32| {
        Device::new(
            DeviceId(at.to_string()),
            Vendor::Nvidia,
            Index(at),
            Minor(at),
            model.into(),
            Mib(1000),
        )
    };
    let inventory = Inventory { devices: (0..cards).map(device).collect() }.encode();
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "annotations": {Inventory::NAME: inventory}},
        "status": {"capacity": {"cpu": cores, "memory": "64Gi", "pods": 110, "nvidia.com/gpu": 80}}})
}

fn replayed(count: usize) -> String {
    let directory = tempfile::tempdir().unwrap();
    let nodes = NODES
        .map(|(name, cores, cards, model)| format!("{name},{cores}000,65536,{cards},{model}\n"));
    let pod = |at| {
        let (cores, cards, share, model) = shape(at);
        format!("p{at},{cores}000,1024,{cards},{share},{model}\n")
    };
    let pods: String = (0..count).map(pod).collect();
    fs::write(
        directory.path().join("nodes"),
        format!("sn,cpu_milli,memory_mib,gpu,model\n{}", nodes.concat()),
    )
    .unwrap();
    fs::write(
        directory.path().join("pods"),
        format!("name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n{pods}"),
    )
    .unwrap();
    let arguments = ["replay", "--nodes=nodes", "--pods=pods", "--placements=out"];
    Command::new(binary()).args(arguments).current_dir(&directory).read().unwrap();
    fs::read_to_string(directory.path().join("out")).unwrap()
}

#[test]
fn replay_and_the_scheduler_make_the_same_choices() {
    const PODS: usize = 36;
    let mut setup = setup(one_card(24000));
    setup.values = vec!["placement.podsWithoutGpus=true".into()];
    let testbed = Testbed::without_node(&setup);
    testbed.kubectl(&["delete", "node", "ash"]).unwrap();
    testbed.apply(&pods::list(&NODES.map(node))).unwrap();
    // It does not enter the mix.
    let mut probe = simple("probe", "nvidia.com/gpu=1");
    probe["metadata"]["annotations"] = json!({"nvidia.com/vgpu-mode": "mig"});
    let is_known = || {
        testbed.kubectl(&["delete", "pod", "probe", "--ignore-not-found"])?;
        testbed.apply(&probe.to_string())?;
        testbed.kubectl(&["wait", "--for=condition=PodScheduled=false", "pod/probe"])?;
        let pod = testbed.get(&["pod", "probe"])?;
        Ok(why_waiting(&pod)
            .filter(|why| why.contains("0/5 nodes are available: 5 node has no MIG"))
            .map(drop))
    };
    testbed.until("the nodes to be known", is_known).unwrap();
    testbed.kubectl(&["delete", "pod", "probe"]).unwrap();

    let mut live = "pod,node,gpus\n".to_owned();
    for at in 0..PODS {
        let (name, (cores, cards, share, model)) = (format!("p{at}"), shape(at));
        let amount =
            if share % 1000 > 0 { format!("nvidia.com/gpumem={share}") } else { String::new() };
        let mut pod =
            simple(&name, &format!("cpu={cores} memory=1Gi nvidia.com/gpu={cards} {amount}"));
        pod["metadata"]["annotations"] = json!({"nvidia.com/use-gputype": model});
        testbed.apply(&pod.to_string()).unwrap();
        let is_settled =
            |pod: &Value| pod["spec"]["nodeName"].is_string() || why_waiting(pod).is_some();
        let pod = testbed
            .until(&name, || Ok(Some(testbed.get(&["pod", &name])?).filter(is_settled)))
            .unwrap();
        let cards: Vec<_> =
            pods::assignment(&pod).containers.into_values().flatten().map(|it| it.id.0).collect();
        live += &format!(
            "{name},{},{}\n",
            pod["spec"]["nodeName"].as_str().unwrap_or_default(),
            cards.join("|")
        );
    }
    assert_eq!(live, replayed(PODS));
}

#[test]
fn a_burst_in_a_large_cluster_gets_head_starts_and_kube_scheduler_has_the_last_word() {
    const PODS: usize = 200;
    let testbed = Testbed::without_node(&setup(one_card(24000)));
    testbed.kubectl(&["delete", "node", "ash"]).unwrap();
    testbed.stop("kube-scheduler").unwrap();
    let labelled = |at| {
        let name = format!("n{at:03}");
        let mut node = node((&name, 16, 2, "T4"));
        node["metadata"]["labels"] = json!({"host": name});
        node
    };
    // Only kube-scheduler knows that this pod closes its node, or that a volume is missing.
    let mut hermit = simple("hermit", "cpu=1");
    let term = json!({"topologyKey": "host", "labelSelector": {}});
    hermit["spec"]["nodeName"] = "n015".into();
    hermit["spec"]["affinity"] =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "missing"}}]);
    let share = |at| {
        let mut pod = simple(&format!("p{at:03}"), "nvidia.com/gpu=1 nvidia.com/gpumem=250");
        match at {
            0 => pod["spec"]["nodeSelector"] = json!({"host": "n499"}),
            100 => pod["spec"]["volumes"] = volumes.clone(),
            _ => {}
        }
        pod
    };
    let all: Vec<_> = (0..500).map(labelled).chain([hermit]).chain((0..=PODS).map(share)).collect();
    testbed.apply(&pods::list(&all)).unwrap();
    testbed.restart("kube-scheduler").unwrap();

    let is_settled = |pod: &Value| {
        pod["spec"]["nodeName"].is_string()
            || pod["metadata"]["name"] == "p100"
                && why_waiting(pod).is_some()
                && pod["status"]["nominatedNodeName"].is_null()
    };
    let all = testbed.await_pods("the pods to be placed", |all| all.iter().all(is_settled));
    let card = |pod: &Value| {
        let id = pods::assignment(pod).containers.into_values().flatten().next()?.id;
        Some((pod["spec"]["nodeName"].as_str()?.to_owned(), id))
    };
    let cards: BTreeSet<_> = all.iter().filter_map(card).collect();
    assert!(cards.iter().all(|(node, _)| node != "n015"), "{cards:?}");
    assert!((PODS / 4..=PODS / 4 + 2).contains(&cards.len()), "{cards:?}");
    let head_starts = testbed.writes().unwrap().matches("/status?").count();
    assert!((1..=PODS).contains(&head_starts), "{head_starts}");
}
