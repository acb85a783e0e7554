//! How long placement takes, on made-up fleets of eight cards a node and twenty pods for each.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::Context;
use serde_json::{Value, json};
use xtask::shell::Run;
use xtask::workload::Shape;

use super::replay;

const RUNS: usize = 5;

/// The microseconds for one decision in the median run, and the seconds for all of `plan`.
fn measure(binary: &Path, node_count: usize) -> anyhow::Result<[f64; 2]> {
    let work = tempfile::tempdir()?;
    let [nodes, pods, manifests] =
        ["nodes", "pods", "manifests"].map(|name| work.path().join(name));
    let rows: String = (0..node_count).map(|at| format!("n{at},96000,786432,8,A100\n")).collect();
    fs::write(&nodes, format!("sn,cpu_milli,memory_mib,gpu,model\n{rows}"))?;
    let mut rows = "name,cpu_milli,memory_mib,num_gpu,gpu_milli\n".to_owned();
    let mut yaml = format!(
        "{{apiVersion: aliquot.dev/v1, kind: Fleet, nodes: [{{name: node, count: {node_count}, cpu: 96, \
         memory: 768Gi, gpus: [{{product: A100, memory: 40000Mi, count: 8}}]}}]}}\n"
    );
    for at in 0..20 * node_count {
        let Shape { millicores: cpu, cards, thousandths: share } = Shape::nth(at);
        rows += &format!("p{at},{cpu},8192,{cards},{share}\n");
        yaml += &format!(
            "---\n{{apiVersion: v1, kind: Pod, metadata: {{name: p{at}}}, spec: {{containers: [{{name: main, resources: \
             {{limits: {{cpu: {cpu}m, memory: 8Gi, nvidia.com/gpu: {cards}, nvidia.com/gpumem: {}}}}}}}]}}}}\n",
            Shape::memory(share).0
        );
    }
    fs::write(&pods, rows)?;
    fs::write(&manifests, yaml)?;
    let time = |_| {
        Ok(replay(binary, &nodes, &pods, &[])?.iter().nth_back(1).context("no time")?.parse()?)
    };
    let mut times = (0..RUNS).map(time).collect::<anyhow::Result<Vec<f64>>>()?;
    times.sort_by(f64::total_cmp);
    let began = Instant::now();
    Command::new(binary).args(["plan", "-o=json", "-f"]).arg(manifests).read()?;
    Ok([times[RUNS / 2], began.elapsed().as_secs_f64()])
}

/// The seconds of the median run.
fn time_plan(binary: &Path, manifests: &[Value], offers: Option<Value>) -> anyhow::Result<f64> {
    let work = tempfile::tempdir()?;
    fs::write(work.path().join("in"), json!({"kind": "List", "items": manifests}).to_string())?;
    fs::write(work.path().join("offers"), json!(offers).to_string())?;
    let run = |_| {
        let (mut command, began) = (Command::new(binary), Instant::now());
        command.args(["plan", "-f=in"]).args(offers.as_ref().map(|_| "--add=offers"));
        command.current_dir(&work).read().map(|_| began.elapsed().as_secs_f64())
    };
    let mut times = (0..3).map(run).collect::<anyhow::Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[1])
}

fn fleet(nodes: impl Iterator<Item = Value>) -> Value {
    json!({"apiVersion": "aliquot.dev/v1", "kind": "Fleet", "nodes": Vec::from_iter(nodes)})
}

/// `rule` gives more of a pod's spec, from the selector of its own kind.
fn deployment(at: usize, replicas: usize, rule: fn(Value) -> Value) -> Value {
    let (Shape { millicores, thousandths, .. }, labels) =
        (Shape::nth(at), json!({"app": format!("app-{at}")}));
    let limits =
        json!({"cpu": format!("{millicores}m"), "nvidia.com/gpumem": Shape::memory(thousandths).0});
    let mut spec = rule(json!({"matchLabels": labels}));
    spec["containers"] = json!([{"name": "main", "resources": {"limits": limits}}]);
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": labels["app"]},
        "spec": {"replicas": replicas, "template": {"metadata": {"labels": labels}, "spec": spec}}})
}

fn spread(selector: Value, key: &str) -> Value {
    json!({"topologySpreadConstraints": [{"topologyKey": key, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": selector}]})
}

fn term(kind: &str, selector: Value, key: &str) -> Value {
    json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": key, "labelSelector": selector}]}}})
}

type Rule = (&'static str, fn(Value) -> Value);

const RULES: [Rule; 5] = [
    ("no rule", |_| json!({})),
    ("a hostname spread", |it| spread(it, "kubernetes.io/hostname")),
    ("a zone spread", |it| spread(it, "zone")),
    ("anti-affinity", |it| term("podAntiAffinity", it, "kubernetes.io/hostname")),
    ("zone affinity", |it| term("podAffinity", it, "zone")),
];

/// Ten pods for each node, in ten large Deployments or in many of ten.
fn with_rule(
    binary: &Path,
    nodes: usize,
    (are_large, rule): (bool, fn(Value) -> Value),
) -> anyhow::Result<f64> {
    let zone = |name| {
        json!({"name": name, "count": nodes / 4, "cpu": 96, "labels": {"zone": name},
        "gpus": [{"product": "A100", "memory": "40000Mi", "count": 8}]})
    };
    let (count, replicas) = if are_large { (10, nodes) } else { (nodes, 10) };
    let manifests = (0..count).map(|at| deployment(at, replicas, rule));
    time_plan(
        binary,
        &Vec::from_iter(
            [fleet(["a", "b", "c", "d"].map(zone).into_iter())].into_iter().chain(manifests),
        ),
        None,
    )
}

fn purchase(binary: &Path) -> anyhow::Result<f64> {
    let kinds =
        [("a", 1, 24000, 1.0), ("b", 4, 24000, 3.6), ("c", 2, 40000, 3.9), ("d", 8, 80000, 26.0)];
    let offer = |(name, count, memory, price)| json!({"name": name, "price": price, "cpu": 24 * count, "gpus": [{"product": name, "memory": format!("{memory}Mi"), "count": count}]});
    let manifests: Vec<_> = (0..200).map(|at| deployment(at, 5, RULES[0].1)).collect();
    time_plan(binary, &manifests, Some(fleet(kinds.into_iter().map(offer))))
}

pub fn run(binary: &Path) -> anyhow::Result<()> {
    let [small, large] = [measure(binary, 500)?, measure(binary, 5000)?];
    println!("| | 500 nodes | 5,000 nodes | Ratio |");
    for (at, title) in ["One decision, mean, µs", "plan, s"].into_iter().enumerate() {
        println!(
            "| {title} | {:.1} | {:.1} | {:.1} |",
            small[at],
            large[at],
            large[at] / small[at]
        );
    }
    for (title, rule) in RULES {
        for (size, are_large) in [("large", true), ("small", false)] {
            let [small, large] = [
                with_rule(binary, 500, (are_large, rule))?,
                with_rule(binary, 5000, (are_large, rule))?,
            ];
            println!(
                "| plan, {size} Deployments with {title}, s | {small:.2} | {large:.2} | {:.1} |",
                large / small
            );
        }
    }
    println!("plan --add, for 1,000 pods and four kinds of node: {:.1} s", purchase(binary)?);
    Ok(())
}
