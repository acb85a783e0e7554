//! `aliquot plan` and the cluster agree.

use std::process::Command;

use serde_json::{Value, json};
use xtask::examples;
use xtask::shell::Run;

use crate::pods;
use crate::testbed::{Testbed, binary, setup};

/// Replicas are interchangeable, so they go by their Deployment's name.
fn workload(pod: &str) -> &str {
    pod.split('-').next().unwrap()
}

fn planned(command: &mut Command) -> Vec<String> {
    let plan: Value = serde_json::from_str(&command.read().unwrap()).unwrap();
    let spell = |pod: &Value| {
        let mut containers = pod["containers"].clone();
        for card in containers
            .as_object_mut()
            .unwrap()
            .values_mut()
            .flat_map(|it| it.as_array_mut().unwrap())
        {
            *card = json!([card["index"], card["memoryMiB"], card["computePercent"]]);
        }
        format!("{} {} {containers}", workload(pod["name"].as_str().unwrap()), pod["node"])
    };
    let mut lines: Vec<_> = plan["pods"].as_array().unwrap().iter().map(spell).collect();
    lines.sort();
    lines
}

#[test]
fn plan_and_the_cluster_place_the_examples_alike() {
    let testbed = Testbed::start(&setup(examples::machine().unwrap()));
    let (all, inventory) = (examples::apply(&testbed).unwrap(), testbed.inventory());
    let spell = |pod: &Value| {
        let card = |it: &aliquot_model::Grant| {
            json!([
                inventory.device(&it.id).unwrap().index,
                it.share.memory,
                it.share.compute.0 / 10
            ])
        };
        let containers = pods::assignment(pod).containers.into_iter();
        let containers: Value = containers
            .map(|(name, grants)| (name, grants.iter().map(card).collect::<Value>()))
            .collect();
        format!("{} {} {containers}", workload(pods::name(pod)), pod["spec"]["nodeName"])
    };
    let mut placed: Vec<_> = all.iter().map(spell).collect();
    placed.sort();
    assert_eq!(placed.iter().filter(|line| line.contains("null")).count(), 1, "{placed:#?}");

    let plan = || {
        let mut command = Command::new(binary());
        command.args(["plan", "-o", "json", "-f"]);
        command
    };
    assert_eq!(planned(plan().arg(examples::directory())), placed);
    // The same from the real Node, and from a dump of the cluster as it now stands.
    let dump = |kinds| testbed.kubectl(&["get", kinds, "-o=yaml"]).unwrap();
    assert_eq!(
        planned(plan().arg("-").args(examples::manifests().unwrap()).feed(&dump("nodes")).unwrap()),
        placed
    );
    assert_eq!(planned(plan().arg("-").feed(&dump("all,nodes")).unwrap()), placed);
}
