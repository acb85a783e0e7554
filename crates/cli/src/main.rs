//! The `aliquot` binary: arguments and output, and little else.

mod daemons;
mod discover;
mod input;
mod label;
mod output;
mod plan;
mod replay;
mod rules;
mod run;

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use aliquot_devices::HostRoot;
use clap::{Args, Parser, Subcommand};

/// Labels GPU nodes, places pods on whole or fractional GPUs, and hands the cards to containers
#[derive(Parser)]
#[command(name = "aliquot", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show this machine's GPUs
    Discover(discover::Arguments),
    /// Label this node as NVIDIA's or AMD's labeller would
    #[command(subcommand)]
    Label(label::Labeller),
    /// Place manifests on a fleet, with no cluster
    Plan(plan::Arguments),
    /// Run a trace of pods through the placement policies, and compare how tightly they pack
    Replay(replay::Arguments),
    /// Run a program within a share of each NVIDIA card, with no Kubernetes
    Run(run::Arguments),
    /// Publish this node's GPUs and hand them to containers (run by the chart)
    Agent(daemons::AgentArguments),
    /// Serve kube-scheduler's extender and the admission webhook (run by the chart)
    Scheduler(daemons::SchedulerArguments),
    /// Remove the agents' labels, inventories and resources from every Node (run by the chart)
    #[command(hide = true)]
    Withdraw {
        #[arg(long)]
        keep_vendor_labels: bool,
        #[command(flatten)]
        requests: rules::Requests,
    },
}

#[derive(Args)]
struct Hardware {
    /// Where the host's file system is mounted
    #[arg(long, env = "ALIQUOT_HOST_ROOT", default_value = "/", value_name = "DIR")]
    host_root: PathBuf,
    /// The NVIDIA driver's root on the host [default: /run/nvidia/driver, else /]
    #[arg(long, value_name = "DIR")]
    nvidia_driver_root: Option<PathBuf>,
}

fn host(root: &Path) -> anyhow::Result<HostRoot> {
    anyhow::ensure!(root.is_dir(), "--host-root: {} is not a directory", root.display());
    Ok(HostRoot::new(root))
}

fn main() -> ExitCode {
    let outcome = match label::Labeller::from_program_name()
        .map_or_else(|| Cli::parse().command, Command::Label)
    {
        Command::Label(labeller) => labeller.run(),
        Command::Withdraw { keep_vendor_labels, requests } => daemons::on_one_thread(
            aliquot_agent::withdraw(&requests.dialects(), keep_vendor_labels),
        ),
        Command::Discover(arguments) => discover::run(&arguments),
        Command::Plan(arguments) => plan::run(arguments),
        Command::Replay(arguments) => replay::run(&arguments),
        Command::Run(arguments) => run::run(&arguments),
        Command::Agent(arguments) => daemons::agent(arguments),
        Command::Scheduler(arguments) => daemons::scheduler(arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has all that it wants.
        Err(error)
            if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            output::remark(&format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}
