//! One labelling pass, beside GPU Feature Discovery's.

use std::io::read_to_string;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use aliquot_sim::{Machine, Nodes};
use anyhow::{Context, ensure};
use wait4::Wait4;

const ROUNDS: usize = 51;

/// Both print the labels, so neither's time includes a disk.
const FLAGS: [&str; 5] = [
    "--mig-strategy=mixed",
    "--oneshot",
    "--no-timestamp",
    "--use-node-feature-api=false",
    "--output-file=",
];

struct Pass {
    milliseconds: f64,
    peak_mib: f64,
    labels: Vec<String>,
}

fn pass(command: &mut Command) -> anyhow::Result<Pass> {
    let began = Instant::now();
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let output = read_to_string(child.stdout.take().context("no output")?)?;
    let usage = child.wait4()?;
    let milliseconds = began.elapsed().as_secs_f64() * 1000.0;
    ensure!(usage.status.success(), "{command:?} failed");
    // The peer reads these from the real /sys, which does not have the simulated cards.
    let is_comparable =
        |line: &&str| !["/gpu.machine=", "/gpu.mode="].iter().any(|key| line.contains(key));
    let mut labels: Vec<_> = output.lines().filter(is_comparable).map(String::from).collect();
    labels.sort();
    Ok(Pass { milliseconds, peak_mib: usage.rusage.maxrss as f64 / f64::from(1 << 20), labels })
}

pub fn run(binary: &Path, peer: &Path, machine: Option<&Path>) -> anyhow::Result<()> {
    let root = tempfile::tempdir()?;
    machine
        .map_or(Ok(Machine::eight_halved_a100s()), Machine::from_file)?
        .write(root.path(), Nodes::Plain)?;
    let (mut ours, mut theirs) = (Command::new(binary), Command::new(peer));
    aliquot_sim::attach(ours.args(["label", "nvidia"]).args(FLAGS), root.path())?;
    aliquot_sim::attach(theirs.args(FLAGS), root.path())?;

    // Turn by turn, so that whatever else the machine does falls on both alike.
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let round = [pass(&mut ours)?, pass(&mut theirs)?];
        let [one, other] = round.each_ref().map(|pass| &pass.labels);
        ensure!(one == other, "the labels differ:\n{one:#?}\n{other:#?}");
        rounds.push(round);
    }
    println!(
        "Medians of {ROUNDS} passes, with equal labels\n{:<14}{:>10}{:>10}{:>8}",
        "", "Aliquot", "GFD", "ratio"
    );
    let report = |name: &str, figure: fn(&Pass) -> f64| {
        let [ours, theirs] = [0, 1].map(|side| {
            let mut figures: Vec<_> = rounds.iter().map(|round| figure(&round[side])).collect();
            figures.sort_by(f64::total_cmp);
            figures[ROUNDS / 2]
        });
        println!("{name:<14}{ours:>10.1}{theirs:>10.1}{:>8.3}", ours / theirs);
    };
    report("time, ms", |pass| pass.milliseconds);
    report("peak RSS, MiB", |pass| pass.peak_mib);
    Ok(())
}
