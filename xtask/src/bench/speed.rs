//! How long placement takes, on made-up fleets of eight cards a node and twenty pods for each.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::Context;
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
    Ok(())
}
