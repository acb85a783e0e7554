//! The `aliquot` binary: arguments and output, and little else.

mod bar;
mod cluster;
mod daemons;
mod discover;
pub mod host;
mod input;
mod label;
mod output;
mod plan;
#[cfg(test)]
mod reference;
mod replay;
mod rules;
mod run;

use std::env;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Labels GPU nodes, places pods on whole or fractional GPUs, and hands the cards to containers
#[derive(Parser)]
#[command(name = "aliquot", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show what is booked, used and free, by card, node, pod or quota
    Top(cluster::top::Arguments),
    /// Say why a pod waits and what would make it fit, or why it is where it is
    Explain(cluster::explain::Arguments),
    /// Check a cluster or a host, before or after an install. It exits with 1 if there is a problem
    Doctor(cluster::doctor::Arguments),
    /// Keep new pods off one card. The pods that it has keep running
    Cordon(cluster::cordon::Arguments),
    /// Let one card take pods again
    Uncordon(cluster::cordon::Card),
    /// Cordon one card, and move its pods off. It exits with 1 if any stays
    Drain(cluster::drain::Arguments),
    /// Show the GPU-hours that were booked and used, from Prometheus, or the shares that would have done
    Usage(cluster::usage::Arguments),
    /// Change a running container's share, with no restart. It exits with 1 unless that is done
    Resize(cluster::resize::Arguments),
    /// Show the fewest moves that would start the waiting pods or empty a node, or make them
    Defrag(cluster::defrag::Arguments),
    /// Open a page of the whole fleet in the browser
    Dashboard(cluster::dashboard::Arguments),
    /// Show this machine's GPUs
    Discover(discover::Arguments),
    /// Label this node as NVIDIA's or AMD's labeller would
    #[command(subcommand)]
    Label(label::Labeller),
    /// Say where manifests would go, on a fleet from files or on the live cluster
    Plan(plan::Arguments),
    /// Run a trace of pods through the placement policies, and compare how tightly they pack
    Replay(replay::Arguments),
    /// Run a program within a share of each GPU, with no Kubernetes
    Run(run::Arguments),
    /// Print the completions for a shell
    Completion { shell: clap_complete::Shell },
    /// Publish this node's GPUs and hand them to containers (run by the chart)
    Agent(daemons::AgentArguments),
    /// Register this node's GPUs with the kubelet, as the agent last listed them (run by the chart)
    Plugin(daemons::PluginArguments),
    /// Serve kube-scheduler's extender and the admission webhook (run by the chart)
    Scheduler(daemons::SchedulerArguments),
    /// Answer top, explain and the page for operators and tenants (run by the chart)
    Inspector(daemons::InspectorArguments),
    /// Remove the agents' labels, inventories and resources from every Node (run by the chart)
    #[command(hide = true)]
    Withdraw {
        #[arg(long)]
        keep_vendor_labels: bool,
        #[command(flatten)]
        installed: rules::Installed,
        #[command(flatten)]
        requests: rules::Requests,
    },
}

fn completion(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // The generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "aliquot", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

fn main() -> ExitCode {
    let outcome = match label::Labeller::from_program_name().map_or_else(
        || Cli::parse_from(cluster::command_first(env::args_os().collect())).command,
        Command::Label,
    ) {
        Command::Label(labeller) => labeller.run(),
        Command::Withdraw { keep_vendor_labels, installed, requests } => daemons::on_one_thread(
            aliquot_agent::withdraw(&requests.over(installed.into()).dialects, keep_vendor_labels),
        ),
        Command::Top(arguments) => cluster::block_on(cluster::top::run(arguments)),
        Command::Explain(arguments) => cluster::block_on(cluster::explain::run(arguments)),
        Command::Doctor(arguments) => cluster::block_on(cluster::doctor::run(arguments)),
        Command::Cordon(arguments) => cluster::block_on(cluster::cordon::run(arguments)),
        Command::Uncordon(card) => cluster::block_on(cluster::cordon::lift(card)),
        Command::Drain(arguments) => cluster::block_on(cluster::drain::run(arguments)),
        Command::Usage(arguments) => cluster::block_on(cluster::usage::run(arguments)),
        Command::Inspector(arguments) => daemons::inspector(arguments),
        Command::Resize(arguments) => cluster::block_on(cluster::resize::run(arguments)),
        Command::Defrag(arguments) => cluster::block_on(cluster::defrag::run(arguments)),
        Command::Dashboard(arguments) => cluster::block_on(cluster::dashboard::run(arguments)),
        Command::Completion { shell } => completion(shell),
        Command::Discover(arguments) => discover::run(&arguments),
        Command::Plan(arguments) => plan::run(arguments),
        Command::Replay(arguments) => replay::run(&arguments),
        Command::Run(arguments) => run::run(&arguments),
        Command::Agent(arguments) => daemons::agent(arguments),
        Command::Plugin(arguments) => daemons::plugin(arguments),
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
