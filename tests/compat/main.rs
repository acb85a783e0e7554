//! `aliquot plan` reads the manifests of HAMi, Volcano vGPU and tkestack as their authors meant.
#![cfg(test)]

mod expected;

use std::fs;
use std::process::Command;

use aliquot_sim::Nodes;
use expected::{EXPECTED, machine, manifest};
use serde_json::{Value, json};
use xtask::shell::Run;
use xtask::tested_binary as binary;

#[test]
fn plan_gives_each_of_the_peers_manifests_what_it_expects() {
    let directory = aliquot_sim::fixture("pods");
    let root = tempfile::tempdir().unwrap();
    machine().write(root.path(), Nodes::Plain).unwrap();
    let inventory =
        Command::new(binary()).args(["discover", "-o=json", "--host-root"]).arg(root.path()).read();
    let node = json!({"kind": "Node", "metadata": {"name": "ash", "annotations": {"aliquot.dev/inventory": inventory.unwrap()}},
        "status": {"allocatable": {"cpu": 8, "memory": "64Gi", "pods": 110}}});
    let planned = |name: &str| {
        let input = format!("{node}\n---\n{}", manifest(name));
        let plan = Command::new(binary())
            .args(["plan", "-o=json", "-f", "-"])
            .feed(&input)
            .unwrap()
            .read();
        let spell = |pod: &Value| {
            let cards = pod["containers"]
                .as_object()
                .unwrap()
                .values()
                .flat_map(|it| it.as_array().unwrap());
            let cards = cards
                .map(|it| format!("{}:{}:{}", it["index"], it["memoryMiB"], it["computePercent"]));
            pod["reason"].as_str().map_or_else(|| cards.collect::<Vec<_>>().join(" "), String::from)
        };
        let plan: Value = serde_json::from_str(&plan.unwrap()).unwrap();
        plan["pods"].as_array().unwrap().iter().map(spell).collect::<Vec<_>>()
    };
    for (name, expected) in EXPECTED {
        assert_eq!(planned(name), expected, "{name}");
    }
    assert!(planned("hami-mistake-4gi")[0].ends_with("write 4096"));
    assert_eq!(fs::read_dir(&directory).unwrap().count(), EXPECTED.len() + 1);
}
