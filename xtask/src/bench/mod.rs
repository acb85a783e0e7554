//! `cargo xtask bench`

mod claims;
mod labels;
mod packing;
mod speed;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;
use xtask::shell::Run;

#[derive(clap::Subcommand)]
pub enum Bench {
    /// Time one labelling pass beside GPU Feature Discovery's, on a simulated machine
    Labels {
        /// A gpu-feature-discovery binary
        #[arg(long, value_name = "FILE")]
        gfd: PathBuf,
        /// The machine's JSON file [default: eight A100s with two 3g.20gb each]
        #[arg(long, value_name = "FILE")]
        machine: Option<PathBuf>,
    },
    /// Replay the six openb traces under each policy, with and without departures
    Packing {
        /// A directory with the traces and judge.py
        #[arg(long, value_name = "DIR")]
        traces: PathBuf,
    },
    /// Plan the default openb trace as limits and as claims, beside first fit
    Claims {
        /// A directory with the traces and judge.py
        #[arg(long, value_name = "DIR")]
        traces: PathBuf,
    },
    /// Measure how busy cards stay that are cut on demand, beside a model of HAMi's rule
    Mig,
    /// Time placement, and `plan`, at two sizes of fleet
    Speed,
    /// Time the scheduler on a real control plane, beside kube-scheduler alone and HAMi
    Scheduler {
        /// HAMi's scheduler binary
        #[arg(long, value_name = "FILE")]
        hami: Option<PathBuf>,
        /// Run only this part
        #[arg(long, value_parser = ["pace", "scale", "backlog", "gang", "answers"])]
        part: Option<String>,
    },
}

impl Bench {
    pub fn run(self, binary: &Path) -> anyhow::Result<()> {
        match self {
            Self::Labels { gfd, machine } => labels::run(binary, &gfd, machine.as_deref()),
            Self::Packing { traces } => packing::run(binary, &traces),
            Self::Claims { traces } => claims::run(binary, &traces),
            Self::Mig => crate::cargo().args(["bench", "--workspace", "--bench=mig"]).show(),
            Self::Speed => speed::run(binary),
            Self::Scheduler { hami, part } => {
                let mut cargo = crate::cargo();
                cargo.args(["bench", "--workspace", "--bench=scheduler", "--", "--aliquot"]);
                cargo.arg(binary).args(part.map(|it| format!("--part={it}")));
                if let Some(hami) = hami {
                    cargo.arg("--hami").arg(hami.canonicalize().context("--hami")?);
                }
                cargo.show()
            }
        }
    }
}

/// `aliquot replay`'s row for one policy, as words.
fn replay(binary: &Path, nodes: &Path, pods: &Path, flags: &[&str]) -> anyhow::Result<Vec<String>> {
    let mut command = Command::new(binary);
    let table = command
        .arg("replay")
        .arg("--nodes")
        .arg(nodes)
        .arg("--pods")
        .arg(pods)
        .args(flags)
        .read()?;
    Ok(table.lines().skip(1).flat_map(str::split_whitespace).map(String::from).collect())
}
