//! The start, the memory and the filter call of each extender, in a fleet and in one ten times its size.

use std::time::{Duration, Instant};

use anyhow::Context;
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use xtask::shell::say;

use crate::contenders::{Caller, Contender, Programs};
use crate::fleet::{self, PODS_PER_NODE};

const SIZES: [usize; 2] = [500, 5000];
const CALLS: usize = 2000;

/// A slower contender's rate is known by then.
const LONGEST: Duration = Duration::from_secs(20);

pub async fn run(client: &Client, programs: &Programs) -> anyhow::Result<()> {
    // Each has its own, as HAMi writes its choice on the pod.
    let mut waiting = Vec::new();
    for contender in programs.extenders() {
        waiting.push((contender, fleet::add_waiting(client, contender.profile(), CALLS).await?));
    }
    let mut size = 0;
    for nodes in SIZES {
        say(format_args!("Making {nodes} nodes and {} pods", nodes * PODS_PER_NODE));
        fleet::add_nodes(client, size..nodes).await?;
        fleet::fill(client, size..nodes).await?;
        size = nodes;
        for (contender, pods) in &waiting {
            measure(programs, *contender, nodes, &pods[..CALLS * nodes / SIZES[1]]).await?;
        }
    }
    Ok(())
}

async fn measure(
    programs: &Programs,
    contender: Contender,
    nodes: usize,
    pods: &[Pod],
) -> anyhow::Result<()> {
    let (began, caller) = (Instant::now(), Caller::new((0..nodes).map(fleet::node_name))?);
    let process = programs.extender(contender)?.context("it has no extender")?;
    // Neither gives a node before it has read the cluster.
    while caller.filter(&pods[0]).await?.is_none() {}
    let (start, began, mut calls) = (began.elapsed().as_secs_f64(), Instant::now(), Vec::new());
    for pod in pods[1..].iter().take_while(|_| began.elapsed() < LONGEST) {
        calls.push(caller.filter(pod).await?.context("a pod found no node")?.as_secs_f64() * 1e3);
    }
    calls.sort_by(f64::total_cmp);
    let [median, slow] = [50, 99].map(|percentile| calls[calls.len() * percentile / 100]);
    let rate = calls.len() as f64 / calls.iter().sum::<f64>() * 1e3;
    println!(
        "{} at {nodes} nodes: starts in {start:.2} s, peaks at {:.0} MiB; filters {rate:.1} a second, \
         in {median:.2} ms at the median and {slow:.2} ms at the 99th percentile",
        contender.profile(),
        process.peak_mib()?,
    );
    Ok(())
}
