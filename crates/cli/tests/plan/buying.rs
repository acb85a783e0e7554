//! `--add`, `--without`, and the table.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::{cards, fleet, plan_with};

fn deployment(name: &str, replicas: u32, memory: u32) -> String {
    let containers =
        json!([{"name": "main", "resources": {"limits": {"nvidia.com/gpumem": memory}}}]);
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name},
        "spec": {"replicas": replicas, "template": {"spec": {"containers": containers}}}})
    .to_string()
}

/// What it prints, with single spaces, or its error.
fn table(manifests: &[String], offers: Value) -> String {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("in.yaml"), manifests.join("\n---\n")).unwrap();
    let offers = json!({"apiVersion": "aliquot.dev/v1", "kind": "Fleet", "nodes": offers});
    fs::write(directory.path().join("offers.yaml"), offers.to_string()).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_aliquot"));
    let output = command
        .args(["plan", "-f=in.yaml", "--add=offers.yaml"])
        .current_dir(&directory)
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    text.lines().map(|it| Vec::from_iter(it.split_whitespace()).join(" ") + "\n").collect()
}

#[test]
fn it_says_what_to_add_and_what_nothing_on_offer_would_take() {
    let manifests = [
        fleet(json!({"ash": cards(1, 1000)})),
        deployment("web", 12, 500),
        deployment("huge", 4, 9000),
    ];
    let offers = json!([{"name": "one", "price": 1.5, "gpus": cards(1, 1000)}, {"name": "four", "price": 4, "gpus": cards(4, 1000)}]);
    let text = table(&manifests, offers);
    for line in [
        "default/web 12/12 6.00 ",
        "default/huge-0, default/huge-1, default/huge-2 and 1 more: ash and 2 more: container",
        "\nNVIDIA A10 6 6.00 0\n",
        "\ndefault 12/16 6.00\n",
        "\nAdd 1 × one, 1 × four, at a cost of 5.5. Nothing less would do. No choice of these nodes, within their counts",
    ] {
        assert!(text.contains(line), "{line}:\n{text}");
    }
    let unpriced = json!([{"name": "one", "gpus": cards(1, 1000)}, {"name": "four", "count": 1, "gpus": cards(4, 1000)}]);
    assert!(table(&[deployment("web", 12, 500)], unpriced).contains("Add 2 × one, 1 × four. "));
    assert!(
        table(&manifests, json!([{"name": "a", "price": 1}, {"name": "b"}]))
            .contains("a price, or none")
    );
}

#[test]
fn without_a_node_its_pods_need_others_but_for_its_daemons() {
    let running = |name: &str, node: &str, owner: &str| {
        let grant =
            json!({"id": format!("GPU-{node}-0"), "memoryMiB": 400, "computeThousandths": 0});
        let record = json!({"version": 1, "containers": {"main": [grant]}}).to_string();
        let owners = json!([{"apiVersion": "apps/v1", "kind": owner, "name": "it", "uid": "1", "controller": true}]);
        json!({"kind": "Pod", "metadata": {"name": name, "annotations": {"aliquot.dev/assignment": record}, "ownerReferences": owners},
            "spec": {"nodeName": node, "containers": [{"name": "main", "resources": {"limits": {"nvidia.com/gpumem": 400}}}]}})
        .to_string()
    };
    let nodes =
        fleet(json!({"ash": cards(1, 1000), "birch": cards(1, 1000), "cedar": cards(1, 1000)}));
    let pods = [
        ("oak", "ash", "Job"),
        ("spy", "ash", "DaemonSet"),
        ("elm", "birch", "Job"),
        ("yew", "cedar", "Job"),
    ];
    let input =
        [nodes].into_iter().chain(pods.map(|(name, node, owner)| running(name, node, owner)));
    let input = Vec::from_iter(input).join("\n---\n");
    let (_, json, _) = plan_with("--without ash", &input);
    assert_eq!(json["without"], json!({"nodes": ["ash"], "fits": true}));
    assert!(
        json["pods"][0]["name"] == "oak"
            && json["pods"][0]["node"].is_string()
            && json["pods"][3].is_null(),
        "{json}"
    );
    assert_eq!(plan_with("--without ash,birch", &input).1["without"]["fits"], false);
    assert!(plan_with("--without ahs", &input).2.contains("no node \"ahs\""));
}
