//! Cards that are served through Dynamic Resource Allocation.

mod allocation;
mod modes;
mod sharing;
mod survival;

use aliquot_sim::Machine;
use serde_json::{Value, json};
use xtask::cluster::{Setup, serves_claims};
use xtask::shell::say;

use crate::pods::{self, Report, simple};
use crate::testbed::{Testbed, setup, test_name};

/// With every card in `dra` mode, and with consumable capacity.
pub fn dra_setup(machine: Machine) -> Setup {
    Setup { values: vec!["gpus.cards[0].mode=dra".into()], ..default_setup(machine) }
}

/// With the chart's default values.
fn default_setup(machine: Machine) -> Setup {
    setup(machine).with_shared_claims()
}

fn start(setup: &Setup) -> Option<Testbed> {
    if !serves_claims() {
        say(format_args!("SKIPPED in {}: all, because this Kubernetes has no DRA", test_name()));
        return None;
    }
    Testbed::with_node(setup)
}

/// `amounts` are written as `memory=4Gi compute=30`.
fn request(name: &str, class: &str, amounts: &str) -> Value {
    let mut request =
        json!({"name": name, "exactly": {"deviceClassName": format!("{class}.aliquot.dev")}});
    for (name, amount) in amounts.split_whitespace().filter_map(|it| it.split_once('=')) {
        request["exactly"]["capacity"]["requests"][name] = amount.into();
    }
    request
}

/// A template of the pod's name, and the pod with a claim from it for each of its containers.
fn with_claim(mut pod: Value, requests: &[Value]) -> [Value; 2] {
    let name = pods::name(&pod).to_owned();
    pod["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimTemplateName": name}]);
    for container in pod["spec"]["containers"].as_array_mut().unwrap() {
        container["resources"]["claims"] = json!([{"name": "gpu"}]);
    }
    let template = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate",
        "metadata": {"name": name}, "spec": {"spec": {"devices": {"requests": requests}}}});
    [template, pod]
}

pub fn claimant(name: &str, amounts: &str) -> [Value; 2] {
    with_claim(simple(name, ""), &[request("gpu", "nvidia", amounts)])
}

pub fn run(testbed: &Testbed, [template, pod]: &[Value; 2]) -> Value {
    testbed.apply(&template.to_string()).unwrap();
    testbed.run(pod)
}

/// The devices of all slices, but for the placeholders.
fn sliced(testbed: &Testbed) -> anyhow::Result<Vec<Value>> {
    let slices =
        testbed.get(&["resourceslices", "--field-selector=spec.driver=gpu.aliquot.dev"])?;
    let devices = slices["items"].as_array().unwrap().iter().map(|it| &it["spec"]["devices"]);
    let is_real = |it: &Value| it["attributes"]["vendor"]["string"] != "none";
    Ok(devices.flat_map(|it| it.as_array().unwrap().clone()).filter(is_real).collect())
}

fn await_sliced(testbed: &Testbed, indexes: &[u64]) -> Vec<Value> {
    let index = |device: &Value| device["attributes"]["index"]["int"].as_u64().unwrap();
    let check = || {
        Ok(Some(sliced(testbed)?).filter(|all| all.iter().map(index).eq(indexes.iter().copied())))
    };
    testbed.until(&format!("the slices to list the cards {indexes:?}"), check).unwrap()
}

/// The minor numbers of the NVIDIA cards that a container can open.
fn minors(testbed: &Testbed, pod: &str, container: &str) -> Vec<u32> {
    let report = Report::of(testbed, pod, container);
    let minor = |line: &&str| line.split(' ').next()?.parse().ok();
    report.lines("node /dev/nvidia").iter().filter_map(minor).collect()
}

/// The MiB of each card in its limits file.
fn caps(testbed: &Testbed, pod: &str, container: &str) -> Vec<u64> {
    let limits = Report::of(testbed, pod, container).limits().unwrap();
    limits.cards.iter().map(|card| card.memory_mib).collect()
}
