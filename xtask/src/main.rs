//! Developer commands. Each fetches what it needs, and cleans up after itself.

mod bench;
mod demo;
mod kit;
mod lint;
mod tiers;

use std::env;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use clap::Parser;
use xtask::shell::{Run, say};
use xtask::{image, project, release};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run Aliquot and the examples on a local Kubernetes with simulated cards
    Demo {
        /// Leave the cluster up, and print how to reach it
        #[arg(long)]
        keep: bool,
    },
    /// Run one tier of the tests, or all but the long one
    Test {
        tier: Option<tiers::Tier>,
        /// Run only the tests with one of these in their names
        names: Vec<String>,
    },
    /// Build the OCI image, with no Docker
    Image,
    /// Pack this architecture's part of a release
    Pack {
        #[arg(value_name = "DIR")]
        parts: PathBuf,
    },
    /// Push a release's image and chart, and write its files
    Publish(release::Publication),
    /// Judge the limiter on this machine's GPU 0, which must be idle, and write a report
    Kit {
        /// Flags for tests/kit/kit.py, as in --only memory share
        #[arg(allow_hyphen_values = true)]
        flags: Vec<String>,
    },
    /// Measure the figures in the docs
    #[command(subcommand)]
    Bench(bench::Bench),
}

fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(project());
    // Build scripts watch these, so leaving them set would rebuild what a plain `cargo` built.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    cargo
}

/// Cargo's target directory, two levels above this program.
fn target() -> PathBuf {
    let program = env::current_exe().unwrap_or_default();
    program.ancestors().nth(2).map_or_else(|| project().join("target"), PathBuf::from)
}

fn build() -> anyhow::Result<PathBuf> {
    say("Building Aliquot");
    cargo().args(["build", "--release", "--workspace", "--locked"]).show()?;
    Ok(target().join("release/aliquot"))
}

fn build_image() -> anyhow::Result<()> {
    let archive = target().join("aliquot-image.tar");
    image::aliquot(&build()?, &archive)?;
    say(format_args!("Built {}", image::NAME));
    println!("{}", archive.display());
    Ok(())
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Demo { keep } => build().and_then(|binary| demo::run(binary, keep)),
        Task::Test { tier, names } => tiers::run(tier, &names),
        Task::Image => build_image(),
        Task::Pack { parts } => build().and_then(|binary| release::pack(&binary, &parts)),
        Task::Publish(publication) => publication.publish(|program| Command::new(program)),
        Task::Kit { flags } => kit::check_gpu().and_then(|()| kit::run(&build()?, &flags)),
        Task::Bench(bench) => build().and_then(|binary| bench.run(&binary)),
    };
    if let Err(error) = &outcome {
        eprintln!("error: {error:#}");
    }
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
