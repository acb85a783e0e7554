//! `cargo xtask test`

use std::time::Instant;

use xtask::shell::{Run, say};

use crate::{cargo, lint};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Tier {
    /// Formatting and linters
    Lint,
    /// Unit, property and simulation tests, the commands and the chart's templates
    Quick,
    /// The preloaded library in real processes
    Limiter,
    /// The chart and the image on a real Kubernetes
    Cluster,
    /// Reboots, adoption, upgrades, PyTorch, more seeds and all the workloads
    Long,
}

pub fn run(tier: Option<Tier>, names: &[String]) -> anyhow::Result<()> {
    let usual = [Tier::Lint, Tier::Quick, Tier::Limiter, Tier::Cluster];
    for tier in tier.as_ref().map_or(&usual[..], std::slice::from_ref) {
        let began = Instant::now();
        tier.run(names)?;
        say(format_args!("The tier {tier:?} passed in {} s", began.elapsed().as_secs()));
    }
    Ok(())
}

impl Tier {
    fn run(self, names: &[String]) -> anyhow::Result<()> {
        // All cluster tests start at once and queue, so that one can hand its cluster to the next.
        let (targets, flags): (&[_], &[_]) = match self {
            Self::Lint => return lint::run(),
            Self::Quick => (&[], &[]),
            Self::Limiter => (&["--test=limiter"], &[]),
            Self::Cluster => (&["--test=cluster"], &["--test-threads=200"]),
            Self::Long => {
                (&["--lib", "--test=suite", "--test=limiter", "--test=cluster"], &["--ignored"])
            }
        };
        // The release build is the one that goes into the image.
        let test = ["test", "--release", "--workspace", "--locked"];
        // With a target named, cargo would not build the programs that the tests start.
        cargo().args(test).arg("--no-run").show()?;
        cargo()
            .args(test)
            .args(targets)
            .args(["--no-fail-fast", "--"])
            .args(flags)
            .args(names)
            .show()
    }
}
