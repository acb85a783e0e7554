//! How long a pod that fits takes, while others end: with no pod waiting, and with many that cannot fit.

use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ListParams};
use kube::runtime::wait::await_condition;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use xtask::workload::Shape;

use crate::contenders::{Contender, Programs};
use crate::fleet;

const NODES: usize = 100;
const BACKLOG: usize = 1500;
const PROBES: usize = 31;

/// From the end of one pod to the next probe, so that what the end sets off is under way.
const PAUSE: Duration = Duration::from_millis(700);

pub async fn run(client: &Client, programs: &Programs) -> anyhow::Result<()> {
    fleet::add_nodes(client, 0..NODES).await?;
    fleet::fill(client, 0..NODES).await?;
    let _running = (
        programs.extender(Contender::Aliquot)?,
        programs.kube_scheduler(client, Contender::Aliquot, false).await?,
    );
    let pods = Api::<Pod>::default_namespaced(client.clone());
    probe(client, "first", 0).await?;
    let alone = probes(client, 1).await?;

    // Each node has one idle card.
    let shape = Shape { millicores: 100, cards: 2, thousandths: 990 };
    let backlog = (0..BACKLOG).map(|at| fleet::routed("aliquot", format!("waiting-{at}"), shape));
    fleet::add_pods(client, backlog).await?;
    let unbound = "spec.nodeName=";
    let mut untried =
        pin!(watcher(pods.clone(), watcher::Config::default().fields(unbound)).applied_objects());
    let mut tried = std::collections::HashSet::new();
    while tried.len() < BACKLOG {
        let pod = untried.next().await.context("the watch ended")??;
        tried.extend(aliquot_cluster::pod::last_refusal(&pod).map(|_| pod.name_any()));
    }
    let versions = async || {
        let all = pods.list_metadata(&ListParams::default().fields(unbound)).await?;
        anyhow::Ok(all.items.iter().map(|it| it.resource_version()).collect::<Vec<_>>())
    };
    let before = versions().await?;
    let behind = probes(client, 1 + PROBES).await?;
    let written = versions().await?.iter().zip(&before).filter(|(now, then)| now != then).count();
    for (name, at) in [("median", PROBES / 2), ("slowest", PROBES - 1)] {
        let (alone, behind) = (alone[at], behind[at]);
        println!(
            "a pod that fits, {name}: {alone:.0} ms with none waiting, and {behind:.0} ms with {BACKLOG}; {:.1} times",
            behind / alone
        );
    }
    let late = behind.iter().filter(|it| **it > 3.0 * alone[PROBES - 1]).count();
    println!(
        "  {late} of {PROBES} took over 3 times the slowest with none, and {written} waiting pods were written to"
    );
    Ok(())
}

/// In milliseconds, sorted.
async fn probes(client: &Client, first: usize) -> anyhow::Result<Vec<f64>> {
    let mut all = Vec::new();
    for at in first..first + PROBES {
        all.push(probe(client, "probe", at).await?.as_secs_f64() * 1e3);
    }
    all.sort_by(f64::total_cmp);
    Ok(all)
}

/// Ends a pod on another node each time, and then times a small one from its creation to its binding.
async fn probe(client: &Client, kind: &str, at: usize) -> anyhow::Result<Duration> {
    let pods = Api::<Pod>::default_namespaced(client.clone());
    pods.delete(&format!("resident-{}", at * fleet::PODS_PER_NODE), &DeleteParams::default())
        .await?;
    tokio::time::sleep(PAUSE).await;
    let (name, began) = (format!("{kind}-{at}"), Instant::now());
    let shape = Shape { millicores: 100, cards: 1, thousandths: 20 };
    fleet::add_pods(client, [fleet::routed("aliquot", name.clone(), shape)].into_iter()).await?;
    await_condition(pods, &name, |pod: Option<&Pod>| {
        pod.and_then(aliquot_cluster::pod::node_name).is_some()
    })
    .await?;
    Ok(began.elapsed())
}
