//! `cargo xtask bench scheduler`: the scheduler on a real control plane, beside kube-scheduler
//! alone and HAMi's scheduler. The nodes are only objects. Give it an idle machine.

mod answers;
mod backlog;
mod contenders;
mod fleet;
mod gang;
mod pace;
mod scale;

use std::env;
use std::path::PathBuf;

use anyhow::Context;
use clap::{Parser, ValueEnum};
use contenders::Programs;
use xtask::cluster::Cluster;
use xtask::shell::Run;

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Pace,
    Scale,
    Backlog,
}

#[derive(Parser)]
struct Arguments {
    #[arg(long)]
    aliquot: PathBuf,
    #[arg(long)]
    hami: Option<PathBuf>,
    #[arg(long, default_values = ["pace", "scale", "backlog", "gang", "answers"])]
    part: Vec<String>,
    /// Runs one part, from inside the network of a control plane that is up.
    #[arg(long)]
    inside: Option<Part>,
    /// Cargo passes it.
    #[arg(long)]
    bench: bool,
}

fn main() -> anyhow::Result<()> {
    let Arguments { aliquot, hami, part: parts, inside, .. } = Arguments::parse();
    let Some(part) = inside else {
        for part in &parts {
            if part == "answers" {
                answers::run()?;
                continue;
            }
            if part == "gang" {
                gang::run()?;
                continue;
            }
            let cluster = Cluster::control_plane("it is not wanted".into())?;
            // The pods come ready routed, and many of them ready assigned.
            cluster.install(&["webhook.namespaceSelector.matchLabels.no=such".into()])?;
            if part != "pace" {
                cluster.kubectl(&["delete", "validatingadmissionpolicybindings", "--all"])?;
            }
            cluster.schedulers_kubeconfig()?;
            cluster.stop("kube-controller-manager")?;
            let this = env::current_exe()?;
            let mut again = cluster.command(this.to_str().context("the path is not UTF-8")?);
            again.args(env::args_os().skip(1)).args(["--inside", part]).show()?;
        }
        return Ok(());
    };
    let programs = Programs::new(aliquot, hami)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let client = kube::Client::try_default().await?;
        match part {
            Part::Pace => pace::run(&client, &programs).await,
            Part::Backlog => backlog::run(&client, &programs).await,
            Part::Scale => scale::run(&client, &programs).await,
        }
    })
}
