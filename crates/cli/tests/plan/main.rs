//! `aliquot plan`, as a user's program sees it.
#![cfg(test)]

mod buying;
mod claims;
mod input;
mod mig;
mod mistakes;
mod operators;
mod preferences;
mod rules;
mod teams;

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

/// The exit status, the JSON and standard error.
fn plan_with(flags: &str, content: impl AsRef<[u8]>) -> (i32, Value, String) {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("in.yaml"), content).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_aliquot"));
    command.args(["plan", "-o", "json", "-f", "in.yaml"]).args(flags.split_whitespace());
    let output = command.current_dir(&directory).output().unwrap();
    let json = serde_json::from_slice(&output.stdout).unwrap_or_default();
    (output.status.code().unwrap(), json, String::from_utf8(output.stderr).unwrap())
}

fn plan(content: impl AsRef<[u8]>) -> (i32, Value, String) {
    plan_with("", content)
}

fn pods(flags: &str, documents: &[&str]) -> Vec<Value> {
    let (status, json, remarks) = plan_with(flags, documents.join("\n---\n"));
    assert_eq!(status, 0, "{remarks}");
    json["pods"].as_array().unwrap().clone()
}

fn node_or_reason(pod: &Value) -> &str {
    pod["node"].as_str().or(pod["reason"].as_str()).unwrap()
}

/// For each pod, its name and then its node or its reason.
fn outcomes(documents: &[&str]) -> Vec<String> {
    let spell = |pod: &Value| format!("{} {}", pod["name"].as_str().unwrap(), node_or_reason(pod));
    pods("", documents).iter().map(spell).collect()
}

/// For each pod its reason, or its node and each card as `index:memory:compute`.
fn shares(flags: &str, documents: &[&str]) -> Vec<String> {
    let spell = |pod: &Value| {
        let cards = pod["containers"].as_object().unwrap().values();
        let cards = cards.flat_map(|it| it.as_array().unwrap());
        let cards = cards
            .map(|it| format!(" {}:{}:{}", it["index"], it["memoryMiB"], it["computePercent"]));
        node_or_reason(pod).to_owned() + &cards.collect::<String>()
    };
    pods(flags, documents).iter().map(spell).collect()
}

/// Each argument is the inside of a YAML mapping.
fn pod(annotations: &str, limits: &str) -> String {
    format!(
        "{{kind: Pod, metadata: {{name: yew, annotations: {{{annotations}}}}}, \
          spec: {{containers: [{{name: main, resources: {{limits: {{{limits}}}}}}}]}}}}"
    )
}

/// Nodes by name, each with its `gpus`.
fn fleet(nodes: Value) -> String {
    let node = |(name, gpus): (&String, &Value)| json!({"name": name, "gpus": gpus, "labels": {"name": name}});
    let nodes: Vec<_> = nodes.as_object().unwrap().iter().map(node).collect();
    json!({"apiVersion": "aliquot.dev/v1", "kind": "Fleet", "nodes": nodes}).to_string()
}

fn cards(count: u32, memory_mib: u32) -> Value {
    json!([{"product": "NVIDIA A10", "memory": format!("{memory_mib}Mi"), "count": count}])
}
