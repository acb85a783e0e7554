//! How tightly each policy packs. The figures with no departures are the judge's, not our own.

use std::fs;
use std::ops::RangeInclusive;
use std::path::Path;
use std::process::Command;

use anyhow::Context;
use xtask::shell::Run;

use super::replay;

const TRACES: [&str; 6] =
    ["default", "gpushare40", "gpushare100", "multigpu50", "gpuspec33", "cpu250"];
const SEEDS: RangeInclusive<u32> = 42..=46;

/// Prints a row with the mean over the seeds of each trace's figures.
fn row<const N: usize>(
    title: &str,
    figures: impl Fn(&str, u32) -> anyhow::Result<[f64; N]>,
) -> anyhow::Result<()> {
    let cell = |trace| {
        let runs = SEEDS.map(|seed| figures(trace, seed)).collect::<anyhow::Result<Vec<_>>>()?;
        let mean = |at: usize| {
            format!("{:.2}", runs.iter().map(|it| it[at]).sum::<f64>() / runs.len() as f64)
        };
        anyhow::Ok((0..N).map(mean).collect::<Vec<_>>().join("/"))
    };
    let cells = TRACES.into_iter().map(cell).collect::<Result<Vec<_>, _>>()?;
    println!("| {title} | {} |", cells.join(" | "));
    Ok(())
}

pub fn run(binary: &Path, traces: &Path) -> anyhow::Result<()> {
    let (nodes, work) = (traces.join("openb_node_list_gpu_node.csv"), tempfile::tempdir()?);
    let list = |trace: &str| traces.join(format!("openb_pod_list_{trace}.csv"));
    let judge = |verb: &str, pods: &Path| {
        let mut python = Command::new("python3");
        python.arg(traces.join("judge.py")).arg(verb).arg(pods).arg(&nodes);
        python
    };
    let (arrivals, placements) =
        (work.path().join("arrivals.csv"), work.path().join("placements.csv"));
    println!("| | {} |", TRACES.join(" | "));
    let by_default = ["headroom --gpus-only", "fgd --gpus-only", "binpack --gpus-only"];
    for policy in by_default.into_iter().chain(["headroom", "fgd", "best-fit", "binpack", "spread"])
    {
        row(policy, |trace, seed| {
            fs::write(
                &arrivals,
                judge("arrivals", &list(trace)).arg(format!("--seed={seed}")).read()?,
            )?;
            let out = placements.to_string_lossy();
            let flags = ["--placements", &out, "--policy"].into_iter().chain(policy.split(' '));
            replay(binary, &nodes, &arrivals, &flags.collect::<Vec<_>>())?;
            let verdict = judge("score", &arrivals).arg(&placements).read()?;
            let figure =
                |key| verdict.split_whitespace().find_map(|it| it.strip_prefix(key)?.parse().ok());
            figure("alloc100=")
                .zip(figure("alloc130="))
                .map(<[f64; 2]>::from)
                .context("the judge gave no figures")
        })?;
    }
    for load in ["90", "100", "120"] {
        row(&format!("churn at {load} %, headroom/fgd"), |trace, seed| {
            let figure = |policy| {
                let flags = ["--policy", policy, "--churn", load, "--seed", &seed.to_string()];
                let words = replay(binary, &nodes, &list(trace), &flags)?;
                anyhow::Ok(words.get(1).context("no figure")?.trim_end_matches('%').parse()?)
            };
            Ok([figure("headroom")?, figure("fgd")?])
        })?;
    }
    Ok(())
}
