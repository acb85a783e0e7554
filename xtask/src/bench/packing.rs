//! How tightly each policy packs. The figures with no departures are the judge's, not our own.

use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;
use xtask::shell::Run;

use super::replay;

const TRACES: [&str; 6] =
    ["default", "gpushare40", "gpushare100", "multigpu50", "gpuspec33", "cpu250"];
pub const SEEDS: RangeInclusive<u32> = 42..=46;

/// The script beside the traces, and the files that it writes and reads.
pub struct Judge<'a> {
    traces: &'a Path,
    pub nodes: PathBuf,
    pub arrivals: PathBuf,
    pub placements: PathBuf,
    _work: tempfile::TempDir,
}

impl<'a> Judge<'a> {
    pub fn new(traces: &'a Path) -> anyhow::Result<Self> {
        let (nodes, work) = (traces.join("openb_node_list_gpu_node.csv"), tempfile::tempdir()?);
        let [arrivals, placements] =
            ["arrivals.csv", "placements.csv"].map(|it| work.path().join(it));
        Ok(Self { traces, nodes, arrivals, placements, _work: work })
    }

    fn list(&self, trace: &str) -> PathBuf {
        self.traces.join(format!("openb_pod_list_{trace}.csv"))
    }

    fn command(&self, verb: &str, pods: &Path) -> Command {
        let mut python = Command::new("python3");
        python.arg(self.traces.join("judge.py")).arg(verb).arg(pods).arg(&self.nodes);
        python
    }

    /// Writes the arrivals.
    pub fn draw(&self, trace: &str, seed: u32) -> anyhow::Result<()> {
        let arrivals =
            self.command("arrivals", &self.list(trace)).arg(format!("--seed={seed}")).read()?;
        Ok(fs::write(&self.arrivals, arrivals)?)
    }

    /// What the placements allocate at 100 and at 130 % demand.
    pub fn score(&self) -> anyhow::Result<[f64; 2]> {
        let verdict = self.command("score", &self.arrivals).arg(&self.placements).read()?;
        let figure =
            |key| verdict.split_whitespace().find_map(|it| it.strip_prefix(key)?.parse().ok());
        let both = figure("alloc100=").zip(figure("alloc130="));
        both.map(<[f64; 2]>::from).context("the judge gave no figures")
    }
}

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
    let judge = Judge::new(traces)?;
    println!("| | {} |", TRACES.join(" | "));
    let by_default = ["headroom --gpus-only", "fgd --gpus-only", "binpack --gpus-only"];
    for policy in by_default.into_iter().chain(["headroom", "fgd", "best-fit", "binpack", "spread"])
    {
        row(policy, |trace, seed| {
            judge.draw(trace, seed)?;
            let out = judge.placements.to_string_lossy();
            let flags = ["--placements", &out, "--policy"].into_iter().chain(policy.split(' '));
            replay(binary, &judge.nodes, &judge.arrivals, &flags.collect::<Vec<_>>())?;
            judge.score()
        })?;
    }
    for load in ["90", "100", "120"] {
        row(&format!("churn at {load} %, headroom/fgd"), |trace, seed| {
            let figure = |policy| {
                let flags = ["--policy", policy, "--churn", load, "--seed", &seed.to_string()];
                let words = replay(binary, &judge.nodes, &judge.list(trace), &flags)?;
                anyhow::Ok(words.get(1).context("no figure")?.trim_end_matches('%').parse()?)
            };
            Ok([figure("headroom")?, figure("fgd")?])
        })?;
    }
    Ok(())
}
