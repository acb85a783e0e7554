//! `aliquot replay`

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use aliquot_replay::trace::{self, Flaw, MAX_FILE_BYTES, Trace};
use aliquot_replay::{Churn, Contender, Outcome, Policy, plot};
use anyhow::{Context, anyhow, ensure};
use clap::{Args, value_parser};
use indicatif::ProgressBar;

use crate::output::{self, or_dash};

/// The demands, in percent of the GPUs, at which the published figures are taken.
const MARKS: [u32; 2] = [100, 130];

const MAX_ARRIVALS: f64 = 10_000_000.0;
const PROGRESS_STEPS: u64 = 1000;

#[derive(Args)]
pub struct Arguments {
    /// With the columns sn, cpu_milli, memory_mib, gpu, model and optionally gpu_memory_mib
    #[arg(long, value_name = "CSV")]
    nodes: PathBuf,
    /// In order of arrival, with the columns name, cpu_milli, memory_mib, num_gpu, gpu_milli and
    /// optionally gpu_spec and gpu_memory_mib
    #[arg(long, value_name = "CSV")]
    pods: PathBuf,
    /// headroom, headroom-gpus-only, binpack, spread, or the baselines fgd and best-fit. Several are compared
    #[arg(long = "policy", value_name = "NAME", value_delimiter = ',', default_value = "headroom")]
    policies: Vec<Policy>,
    /// Leave the pods with no GPU to kube-scheduler, as a default install does
    #[arg(long)]
    gpus_only: bool,
    /// Compare headroom, binpack, spread, fgd and best-fit
    #[arg(long, conflicts_with = "policies")]
    compare: bool,
    /// Write where each pod went, as CSV
    #[arg(long, value_name = "FILE", conflicts_with_all = ["compare", "churn"])]
    placements: Option<PathBuf>,
    /// Draw the allocation curves, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Draw pods at random and let them depart, at this offered load in percent of the GPUs
    #[arg(long, value_name = "PERCENT", value_parser = value_parser!(u32).range(1..=1000))]
    churn: Option<u32>,
    /// For the draws of --churn
    #[arg(long, default_value_t = 42, requires = "churn")]
    seed: u64,
}

fn read<T>(path: &Path, parse: impl Fn(&[u8]) -> Result<T, Flaw>) -> anyhow::Result<T> {
    let bytes =
        crate::input::read(path, MAX_FILE_BYTES).with_context(|| path.display().to_string())?;
    parse(&bytes).map_err(|flaw| anyhow!("{}:{flaw}", path.display()))
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let policies = if arguments.compare { &Policy::ALL[..] } else { &arguments.policies };
    if arguments.placements.is_some() && policies.len() > 1 {
        let conflict = clap::error::ErrorKind::ArgumentConflict;
        clap::Error::raw(conflict, "--placements takes the result of one --policy\n").exit();
    }
    let nodes = read(&arguments.nodes, trace::nodes)?;
    let pods = read(&arguments.pods, |bytes| trace::pods(bytes, &nodes))?;
    let trace = Trace::new(nodes, pods);
    let churn = arguments.churn.map(|load| Churn { load, seed: arguments.seed });
    if let Some(churn) = churn {
        let arrivals = churn.arrivals(&trace).context("--churn needs a pod that asks for a GPU")?;
        ensure!(
            arrivals <= MAX_ARRIVALS,
            "--churn would take {arrivals:.0} arrivals, and the limit is {MAX_ARRIVALS}; lower it, or use fewer nodes"
        );
    }
    let run = |&policy| {
        (policy, replay(&trace, Contender { policy, gpus_only: arguments.gpus_only }, churn))
    };
    let outcomes: Vec<_> = policies.iter().map(run).collect();

    if let Some((path, (_, outcome))) = arguments.placements.as_ref().zip(outcomes.first()) {
        let written = File::create(path)
            .and_then(|file| aliquot_replay::write_placements(&trace, outcome, file));
        written.with_context(|| path.display().to_string())?;
    }
    if let Some(path) = &arguments.plot {
        let across = churn
            .map_or("GPU demand so far, % of the GPUs", |_| "Time, in mean lifetimes of a pod");
        fs::write(path, plot::svg(&outcomes, across))
            .with_context(|| path.display().to_string())?;
    }
    let figures = match churn {
        Some(_) => vec!["ALLOCATED".to_owned()],
        None => {
            MARKS.iter().map(|it| format!("AT {it}% DEMAND")).chain(["AT THE END".into()]).collect()
        }
    };
    let header = ["POLICY".to_owned()]
        .into_iter()
        .chain(figures)
        .chain(["UNPLACED".into(), "PER POD".into()]);
    Ok(output::table(
        header,
        outcomes.iter().map(|(policy, it)| row(*policy, it, churn.is_some())),
    )?)
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is from 0 to 1")]
fn replay(trace: &Trace, contender: Contender, churn: Option<Churn>) -> Outcome {
    // It draws only on a terminal.
    let bar = ProgressBar::new(PROGRESS_STEPS).with_prefix(contender.policy.name());
    bar.set_style(bar.style().template("{prefix:9} {wide_bar} {percent}%").unwrap_or(bar.style()));
    let report = |done: f64| bar.set_position((done * PROGRESS_STEPS as f64) as u64);
    let outcome = match churn {
        Some(churn) => aliquot_replay::churn(trace, contender, churn, report),
        None => aliquot_replay::arrivals(trace, contender, report),
    };
    bar.finish_and_clear();
    outcome
}

fn row(policy: Policy, outcome: &Outcome, has_churn: bool) -> Vec<String> {
    let figures = match has_churn {
        true => vec![outcome.steady_allocation()],
        false => MARKS
            .iter()
            .map(|it| outcome.allocation_at(*it))
            .chain([outcome.curve.last().map(|it| it.1)])
            .collect(),
    };
    let figures = figures.into_iter().map(|it| or_dash(it.map(|percent| format!("{percent:.2}%"))));
    let (pods, unplaced) =
        (outcome.seatings.len(), outcome.seatings.iter().filter(|it| it.is_none()).count());
    let microseconds = outcome.elapsed.as_secs_f64() * 1e6 / pods.max(1) as f64;
    let rest = [format!("{unplaced} of {pods}"), format!("{microseconds:.0} µs")];
    [policy.to_string()].into_iter().chain(figures).chain(rest).collect()
}
