//! The default openb trace as manifests, by limits and by claims. The figures are the judge's.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Context;
use serde_json::{Value, json};
use xtask::shell::Run;

use super::packing::{Judge, SEEDS};
use super::replay;

/// The trace gives shares in thousandths, and no card's size.
const MIB_A_THOUSANDTH: u64 = 16;

/// Each row of a file of the trace, by its columns' names.
fn rows(file: &Path) -> anyhow::Result<Vec<Value>> {
    let text = fs::read_to_string(file)?;
    let (header, body) = text.split_once('\n').context("the trace is empty")?;
    let cell = |text: &str| text.parse::<u64>().map_or_else(|_| json!(text), Value::from);
    let row = |line: &str| header.trim().split(',').zip(line.split(',').map(cell)).collect();
    Ok(body.lines().map(row).collect())
}

fn host(row: &Value) -> Value {
    json!({"cpu": format!("{}m", row["cpu_milli"]), "memory": format!("{}Mi", row["memory_mib"])})
}

fn fleet(nodes: &[Value]) -> Value {
    let node = |row: &Value| {
        let mut node = host(row);
        let memory = format!("{}Mi", 1000 * MIB_A_THOUSANDTH);
        node["gpus"] = json!([{"product": row["model"], "memory": memory, "count": row["gpu"]}]);
        node["name"] = row["sn"].clone();
        node
    };
    json!({"apiVersion": "aliquot.dev/v1", "kind": "Fleet", "nodes": Vec::from_iter(nodes.iter().map(node))})
}

fn manifests(row: &Value, by_claim: bool) -> Vec<Value> {
    let (name, count) = (&row["name"], &row["num_gpu"]);
    let memory = row["gpu_milli"].as_u64().filter(|it| *it < 1000).map(|it| it * MIB_A_THOUSANDTH);
    let (mut spec, mut limits, mut all) = (json!({}), host(row), Vec::new());
    if *count != 0 && by_claim {
        let capacity = memory.map(|it| json!({"requests": {"memory": format!("{it}Mi")}}));
        let exactly =
            json!({"deviceClassName": "nvidia.aliquot.dev", "count": count, "capacity": capacity});
        all.push(json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name},
            "spec": {"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}}}));
        spec["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": name}]);
    } else if *count != 0 {
        limits["nvidia.com/gpu"] = count.clone();
        memory.into_iter().for_each(|it| limits["nvidia.com/gpumem"] = it.into());
    }
    spec["containers"] = json!([{"name": "main", "resources": {"limits": limits}}]);
    all.push(json!({"kind": "Pod", "metadata": {"name": name}, "spec": spec}));
    all
}

/// As the judge reads them.
fn placements(plan: &Value) -> String {
    let row = |pod: &Value| {
        let containers = pod["containers"].as_object().into_iter().flat_map(|it| it.values());
        let cards =
            containers.filter_map(Value::as_array).flatten().map(|it| it["index"].to_string());
        let [name, node] = ["name", "node"].map(|it| pod[it].as_str().unwrap_or_default());
        format!("{name},{node},{}\n", Vec::from_iter(cards).join("|"))
    };
    "pod,node,gpus\n".to_owned()
        + &String::from_iter(plan["pods"].as_array().into_iter().flatten().map(row))
}

pub fn run(binary: &Path, traces: &Path) -> anyhow::Result<()> {
    let judge = Judge::new(traces)?;
    let (input, mut sums) = (judge.placements.with_file_name("input.json"), [0.0; 3]);
    for seed in SEEDS {
        judge.draw("default", seed)?;
        for by_claim in [false, true] {
            let pods = rows(&judge.arrivals)?.into_iter().flat_map(|it| manifests(&it, by_claim));
            let items = Vec::from_iter([fleet(&rows(&judge.nodes)?)].into_iter().chain(pods));
            fs::write(&input, json!({"kind": "List", "items": items}).to_string())?;
            let plan = Command::new(binary).args(["plan", "-o=json", "-f"]).arg(&input).read()?;
            fs::write(&judge.placements, placements(&serde_json::from_str(&plan)?))?;
            sums[usize::from(by_claim)] += judge.score()?[1];
        }
        let flags = [
            "--gpus-only",
            "--policy=first-fit",
            "--placements",
            &judge.placements.to_string_lossy(),
        ];
        replay(binary, &judge.nodes, &judge.arrivals, &flags)?;
        sums[2] += judge.score()?[1];
    }
    let [limits, claims, first_fit] = sums.map(|it| it / SEEDS.count() as f64);
    println!("| Limits | Claims | First fit |\n| {limits:.2} | {claims:.2} | {first_fit:.2} |");
    Ok(())
}
