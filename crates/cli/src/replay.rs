//! `aliquot replay`

use std::cmp::Ordering;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use aliquot_cluster::object::abridged;
use aliquot_model::Config;
use aliquot_model::config::teams::Teams;
use aliquot_replay::jobs::{self, Discipline};
use aliquot_replay::trace::{self, Flaw, MAX_FILE_BYTES, Node, Trace};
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
    #[arg(long, value_name = "CSV", required_unless_present = "jobs")]
    pods: Option<PathBuf>,
    /// In place of pods: jobs that wait until they fit, with the columns job_id, submission_time,
    /// duration and num_gpu
    #[arg(long, value_name = "CSV", conflicts_with_all = ["pods", "policies", "gpus_only", "placements", "plot", "churn", "defrag"])]
    jobs: Option<PathBuf>,
    /// Write when and where each job started, as CSV
    #[arg(long, value_name = "FILE", conflicts_with = "pods")]
    schedule: Option<PathBuf>,
    /// How long a job waits before freed room is kept for it. With 0 none is
    #[arg(long, value_name = "SECONDS", conflicts_with = "pods", default_value_t = Teams::default().keep_room_after_seconds)]
    keep_room_after: u32,
    /// headroom, headroom-gpus-only, binpack, spread, or the baselines fgd, best-fit and first-fit. Several are compared
    #[arg(long = "policy", value_name = "NAME", value_delimiter = ',', default_value = "headroom")]
    policies: Vec<Policy>,
    /// Leave the pods with no GPU to kube-scheduler, as a default install does
    #[arg(long)]
    gpus_only: bool,
    /// Compare headroom, binpack, spread, fgd and best-fit. With --jobs, compare with strict order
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
    /// Move pods for those that find no room, as the scheduler does with teams.movesPerHour
    #[arg(long, requires = "churn")]
    defrag: bool,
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
    let Some(pods) = &arguments.pods else { return play_jobs(arguments, &nodes) };
    let (pods, times) =
        read(pods, |bytes| Ok((trace::pods(bytes, &nodes)?, trace::time_columns(bytes))))?;
    if !times.is_empty() {
        output::remark(&format!(
            "not read: {}. Pods come in the file's order and stay, unless --churn ends them; --jobs replays times",
            times.join(", ")
        ));
    }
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
        (
            policy,
            replay(
                &trace,
                Contender { policy, gpus_only: arguments.gpus_only, defrags: arguments.defrag },
                churn,
            ),
        )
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
        .chain(["UNPLACED".into(), "PER POD".into()])
        .chain(
            churn
                .iter()
                .flat_map(|_| ["MULTI-GPU REFUSED", "MOVES PER 100 PODS"].map(String::from)),
        );
    Ok(output::table(
        header,
        outcomes.iter().map(|(policy, it)| row(*policy, it, churn.is_some())),
    )?)
}

fn play_jobs(arguments: &Arguments, nodes: &[Node]) -> anyhow::Result<()> {
    let all = read(arguments.jobs.as_deref().context("give --pods or --jobs")?, trace::jobs)?;
    let teams = Teams { keep_room_after_seconds: arguments.keep_room_after, ..Teams::default() };
    let (config, size, mut rows) =
        (Config { teams, ..Config::default() }, jobs::pod_size(nodes), Vec::new());
    let disciplines = [("aliquot", Discipline::Aliquot), ("strict", Discipline::InOrder)];
    for (name, discipline) in disciplines.into_iter().take(if arguments.compare { 2 } else { 1 }) {
        let starts = jobs::play(nodes, &all, &config, discipline);
        if discipline == Discipline::Aliquot {
            if let Some(path) = &arguments.schedule {
                let written =
                    File::create(path).and_then(|file| jobs::write_schedule(&all, &starts, file));
                written.with_context(|| path.display().to_string())?;
            }
            let left: Vec<_> = all
                .iter()
                .zip(&starts)
                .filter(|(_, it)| it.is_none())
                .map(|(job, _)| &job.id)
                .collect();
            if !left.is_empty() {
                let (count, names) = (output::counted(left.len(), "job"), abridged(&left, 3));
                output::remark(&format!(
                    "{count} never started, as even the empty nodes are too few: {names}"
                ));
            }
        }
        for (kind, order) in
            [("under", Ordering::Less), ("of", Ordering::Equal), ("over", Ordering::Greater)]
        {
            let it = jobs::waits(&all, &starts, |cards| cards.cmp(&size) == order);
            let hours = |hours: f64| or_dash((it.jobs > 0).then(|| format!("{hours:.2} h")));
            rows.push(vec![
                name.to_owned(),
                format!("{kind} {size} GPUs"),
                it.jobs.to_string(),
                hours(it.mean),
                hours(it.longest),
            ]);
        }
    }
    Ok(output::table(["ORDER", "JOBS", "STARTED", "MEAN WAIT", "LONGEST WAIT"], rows)?)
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
    let (refused, moves) = outcome.steady_refusals_and_moves();
    let of_churn =
        [refused.map(|it| format!("{it:.1}%")), moves.map(|it| format!("{it:.1}"))].map(or_dash);
    let rest = rest.into_iter().chain(of_churn.into_iter().filter(|_| has_churn));
    [policy.to_string()].into_iter().chain(figures).chain(rest).collect()
}
