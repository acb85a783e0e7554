//! The start, the memory and the filter call of each extender, in a fleet and in one ten times its size.

use std::time::{Duration, Instant};

use aliquot_cluster::autoscaling::protection;
use anyhow::Context;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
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
        let pods = fleet::waiting(contender.profile(), CALLS).map(with_host_port);
        waiting.push((contender, fleet::add_pods(client, pods).await?));
    }
    let mut size = 0;
    for nodes in SIZES {
        say(format_args!("Making {nodes} nodes and {} pods", nodes * PODS_PER_NODE));
        fleet::add_nodes(client, size..nodes).await?;
        fleet::fill(client, size..nodes).await?;
        size = nodes;
        for (contender, pods) in &waiting {
            let pods = &pods[..CALLS * nodes / SIZES[1]];
            measure(client, programs, *contender, nodes, pods).await?;
        }
    }
    Ok(())
}

/// Such a pod gets no head start, so the call that is timed makes the decision.
fn with_host_port(mut pod: Value) -> Value {
    pod["spec"]["containers"][0]["ports"] = json!([{"containerPort": 80, "hostPort": 80}]);
    pod
}

/// The first start on a fleet that is in use writes to every Node, which keeps both cores busy.
async fn await_protection(client: &Client) -> anyhow::Result<()> {
    let (nodes, all) = (Api::<Node>::all(client.clone()), ListParams::default().match_any());
    loop {
        let listed = nodes.list_metadata(&all).await?;
        if listed.iter().all(|it| it.annotations().contains_key(protection::RECORD)) {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(10)).await;
    }
}

async fn measure(
    client: &Client,
    programs: &Programs,
    contender: Contender,
    nodes: usize,
    pods: &[Pod],
) -> anyhow::Result<()> {
    let (began, caller) = (Instant::now(), Caller::new((0..nodes).map(fleet::node_name))?);
    let process = programs.extender(contender)?.context("it has no extender")?;
    // Neither gives a node before it has read the cluster.
    while caller.filter(&pods[0]).await?.is_none() {}
    let start = began.elapsed().as_secs_f64();
    if contender == Contender::Aliquot {
        await_protection(client).await?;
    }
    let (began, mut calls) = (Instant::now(), Vec::new());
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
