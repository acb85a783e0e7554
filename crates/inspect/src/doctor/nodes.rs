//! Each node's agent, cards, records and kubelet.

use std::collections::HashMap;

use aliquot_cluster::{node, pod};
use aliquot_model::{Check, Device, Finding, Health, Mode};
use kube::ResourceExt;
use serde_json::Value;

use super::install::ailment;
use super::notes::{Case, Notes};

pub(super) fn check(Case { snapshot, rules, evidence, is_installed }: &Case, notes: &mut Notes) {
    let agents = snapshot.component("agent").filter_map(|it| Some((pod::node_name(it)?, it)));
    let (agents, pods): (HashMap<_, _>, _) = (agents.collect(), snapshot.pods_by_node());
    for node in &snapshot.nodes {
        let (name, has_cards) = (node.name_any(), node::has_inventory(&node.metadata));
        let mut found = match evidence.statuses.get(&name) {
            Some(Ok(status)) => status.findings.clone(),
            Some(Err(cause)) => {
                notes.skip("the driver and runtime", Some(&name), cause);
                Vec::new()
            }
            None => Vec::new(),
        };
        found.retain(|it| it.check != Check::RuntimeClass || !evidence.gives_runtime_class(rules));
        let devices = node::inventory(&node.metadata).unwrap_or_default().devices;
        let devices: Vec<_> = devices.iter().filter(|it| it.mode != Mode::Host).collect();
        let is_lost = devices.iter().all(|it| it.health != Health::Healthy);
        let faults = devices.iter().filter_map(|it| Finding::of_card(it, &found));
        let faults: Vec<_> = faults.map(|it| it.only_warning_if(!is_lost)).collect();
        found.extend(faults);
        if let Some(cause) = node::report(&node.metadata).ok().and_then(|it| it.stuck) {
            let cause = format!(
                "the node takes no GPU pods, as its agent cannot prepare containers: {cause}"
            );
            found.push(
                Check::Agent
                    .problem(cause, "see the events and logs of Aliquot's two pods on the node"),
            );
        }
        match agents.get(&*name) {
            Some(agent) if !pod::is_ready(agent) => found.push(Check::Agent.problem(
                format!("the agent is not ready: {}", ailment(agent)),
                "see its pod's events and log",
            ).only_warning_if(!has_cards)),
            None if has_cards && *is_installed => found.push(Check::Agent.problem(
                "the node has cards and no agent",
                "check agent.nodeSelector and agent.tolerations, and that the namespace allows privileged pods",
            )),
            _ => {}
        }
        let pods =
            pods.get(&*name).into_iter().flatten().map(|it| it.as_ref()).filter(|_| has_cards);
        let (metadata, inherited) =
            (&node.metadata, node::report(&node.metadata).unwrap_or_default().inherited);
        let account = aliquot_cluster::account::of_node(
            &rules.dialects,
            node::offer(metadata),
            &inherited,
            pods,
            [],
        );
        found.extend(
            account
                .why_blocked()
                .map(|why| Check::Record.found(&why.problem(), "restart the node's agent")),
        );
        let is_cut = |card: &Device| account.devices().any(|it| it.parent() == Some(&card.id));
        let cordoned = account
            .devices()
            .filter(|it| aliquot_cluster::cordon::holds(metadata, it) && !is_cut(it));
        found.extend(cordoned.map(|card| {
            let cause = format!("{} card {} is cordoned", card.vendor, card.index.0);
            let remedy = format!("once it is fit again, run `aliquot uncordon {name} {}`", card.id);
            Check::Card.warning(cause, remedy)
        }));
        match evidence.kubelets.get(&name) {
            Some(Ok(config)) => found.extend(topology_manager(config)),
            Some(Err(cause)) => notes.skip("the Topology Manager policy", Some(&name), cause),
            None => {}
        }
        found.into_iter().for_each(|finding| notes.add_on(&name, finding));
    }
    let has_none = !snapshot.nodes.iter().any(|node| node::has_inventory(&node.metadata));
    if *is_installed && has_none {
        notes.add(Check::Agent.problem(
            "no node has published any card",
            "check that an agent runs on a GPU node, and that its namespace allows privileged pods",
        ));
    }
}

fn topology_manager(configz: &str) -> Option<Finding> {
    let config: Value = serde_json::from_str(configz).ok()?;
    let policy =
        config["kubeletconfig"]["topologyManagerPolicy"].as_str().filter(|it| *it != "none")?;
    Some(Check::TopologyManager.warning(
        format!("the kubelet's Topology Manager policy is {policy}, and it does not align a pod's CPUs with the cards that Aliquot picks"),
        "do not count on it for GPU pods; nvidia.com/numa-bind keeps a pod's cards on one NUMA node",
    ))
}
