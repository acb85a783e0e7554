//! Pods per second, from the first binding to the last, with all the pods waiting from the start.

use std::collections::HashSet;
use std::fs;
use std::pin::pin;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::admissionregistration::v1::ValidatingAdmissionPolicyBinding;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client};
use serde_json::{Value, json};
use xtask::shell::say;

use crate::contenders::{Contender, Process, Programs};
use crate::fleet;

const NODES: usize = 1000;
const PODS: usize = 1500;
const ROUNDS: usize = 5;

/// A slower contender's pace is known by then.
const LONGEST: Duration = Duration::from_secs(30);

pub async fn run(client: &Client, programs: &Programs) -> anyhow::Result<()> {
    fleet::add_nodes(client, 0..NODES).await?;
    let contenders: Vec<_> = [Contender::Alone, Contender::AloneOnAllNodes]
        .into_iter()
        .chain(programs.extenders())
        .collect();
    let mut paces = vec![Vec::new(); contenders.len()];
    let bindings = Api::<ValidatingAdmissionPolicyBinding>::all(client.clone());
    let mut policies = bindings.list(&ListParams::default()).await?.items;
    policies.iter_mut().for_each(|it| it.metadata.resource_version = None);
    for _ in 0..ROUNDS {
        for (contender, paces) in contenders.iter().zip(&mut paces) {
            // Only Aliquot pays for its chart's admission policies.
            bindings.delete_collection(&DeleteParams::default(), &ListParams::default()).await?;
            for policy in policies.iter().filter(|_| *contender == Contender::Aliquot) {
                bindings.create(&PostParams::default(), policy).await?;
            }
            paces.push(pace(client, programs, *contender).await?);
        }
    }
    for (contender, own) in contenders.iter().zip(&paces) {
        // Within each round, as the machine's speed drifts.
        let ratios = own.iter().zip(&paces[0]).map(|(own, alone)| own / alone).collect();
        let ([_, pace, _], [least, ratio, most]) = (spread(own.clone()), spread(ratios));
        println!(
            "{}: {pace:.0} pods a second, {ratio:.2} of kube-scheduler's alone ({least:.2} to {most:.2})",
            contender.profile()
        );
    }
    let [pods, writes, reads] = calls(programs)?;
    println!("aliquot: {writes} writes and {reads} reads for {pods} pods");
    Ok(())
}

/// The least, the median and the most.
fn spread(mut all: Vec<f64>) -> [f64; 3] {
    all.sort_by(f64::total_cmp);
    [0, all.len() / 2, all.len() - 1].map(|at| all[at])
}

async fn pace(client: &Client, programs: &Programs, contender: Contender) -> anyhow::Result<f64> {
    let (pods, nodes) =
        (Api::<Pod>::default_namespaced(client.clone()), Api::<Node>::all(client.clone()));
    fleet::add_pods(client, fleet::waiting(contender.profile(), PODS)).await?;
    let with_a_node = watcher::Config::default().fields("spec.nodeName!=");
    let mut bindings = pin!(watcher(pods.clone(), with_a_node).applied_objects());
    let running =
        (programs.extender(contender)?, programs.kube_scheduler(client, contender, true).await?);
    let busy = || {
        let extender = running.0.as_ref().map_or(Ok(Duration::ZERO), Process::busy)?;
        anyhow::Ok([running.1.busy()?, extender])
    };
    let (mut bound, mut span, mut before) = (HashSet::new(), None, [Duration::ZERO; 2]);
    while let Some(pod) = bindings.next().await.transpose()? {
        if !bound.insert(pod.metadata.uid) {
            continue;
        }
        if span.is_none() {
            before = busy()?;
        }
        let (first, last) = span.get_or_insert((Instant::now(), Duration::ZERO));
        *last = first.elapsed();
        if bound.len() == PODS || *last > LONGEST {
            break;
        }
        // HAMi's device plugin would, once the kubelet has asked it.
        if let Some(node) =
            pod.spec.and_then(|it| it.node_name).filter(|_| contender == Contender::Hami)
        {
            tokio::spawn(unlock(nodes.clone(), node));
        }
    }
    let (after, count) = (busy()?, (bound.len() - 1) as f64);
    let [own, extender] = [0, 1].map(|at| (after[at] - before[at]).as_secs_f64() * 1e3 / count);
    let pace = count / span.map_or(0.0, |(_, last)| last.as_secs_f64());
    say(format_args!(
        "{}: {pace:.0} pods a second, each taking {own:.2} ms of processor in kube-scheduler and {extender:.2} ms in the extender",
        contender.profile()
    ));
    drop(running);
    pods.delete_collection(&DeleteParams::default(), &ListParams::default()).await?;
    if contender == Contender::Hami {
        let names = futures::stream::iter(0..NODES).map(fleet::node_name);
        names.map(|name| unlock(nodes.clone(), name)).buffered(16).try_collect::<()>().await?;
    }
    Ok(pace)
}

async fn unlock(nodes: Api<Node>, name: String) -> kube::Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"annotations": {"hami.io/mutex.lock": null}}}));
    nodes.patch_metadata(&name, &PatchParams::default(), &patch).await.map(drop)
}

/// The pods that were bound, the writes and the reads, by the API server's own record, but for the
/// watches and their lists.
fn calls(programs: &Programs) -> anyhow::Result<[usize; 3]> {
    let (mut pods, mut counts) = (HashSet::new(), [0; 2]);
    for line in fs::read_to_string(programs.rig.join("log/calls.log"))?.lines() {
        let call: Value = serde_json::from_str(line)?;
        let about = &call["objectRef"];
        let is_own = call["userAgent"].as_str().is_none_or(|it| !it.starts_with("kube-scheduler"));
        if is_own
            && !matches!(
                about["resource"].as_str(),
                Some("secrets" | "mutatingwebhookconfigurations")
            )
        {
            counts[usize::from(call["verb"] == "get")] += 1;
            pods.extend((about["subresource"] == "binding").then(|| about["uid"].to_string()));
        }
    }
    Ok([pods.len(), counts[0], counts[1]])
}
