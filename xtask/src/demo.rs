//! `cargo xtask demo`

use std::path::PathBuf;

use xtask::cluster::{Cluster, Setup};
use xtask::examples;
use xtask::shell::{Run, say};

pub fn run(binary: PathBuf, keep: bool) -> anyhow::Result<()> {
    say("Starting Kubernetes with simulated cards, and installing the chart");
    let cluster = Cluster::start(&Setup::new(binary, examples::machine()?).with_shared_claims())?;
    if let Some(why) = &cluster.no_node {
        say(format_args!("SKIPPED: the kubelet, the agent and the containers, because {why}."));
        say("The real control plane admits and places the pods, but they do not run.");
    }
    say("Applying examples/");
    examples::apply(&cluster)?;
    for words in ["top", "explain latecomer"] {
        println!(
            "
$ aliquot {words}"
        );
        cluster.aliquot(words).show()?;
    }
    println!();
    if keep {
        let rig = cluster.keep();
        println!(
            "The cluster is still up.\n  Use it:   {rig} run aliquot top pods\n  Stop it:  {rig} down"
        );
    } else {
        say("Taking the cluster down");
    }
    Ok(())
}
