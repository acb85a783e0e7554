//! `aliquot explain`

use std::io;

use aliquot_cluster::object::abridged;
use aliquot_inspect::live::{self, client};
use aliquot_model::Compute;
use aliquot_plan::Explanation;
use anyhow::anyhow;
use clap::Args;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;

use super::{AGENTS_PATIENCE, Access, rules};
use crate::output::{self, Format, or_dash};

#[derive(Args)]
pub struct Arguments {
    /// As NAME, pod/NAME or NAMESPACE/NAME
    pod: String,
    /// wide gives every cause, and names every node
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    access: Access,
}

pub async fn run(Arguments { pod, output, access }: Arguments) -> anyhow::Result<()> {
    let client = access.connect().await?;
    let (namespace, name) = match pod.split_once('/') {
        None => (client.default_namespace(), &*pod),
        Some(("pod" | "pods" | "po", name)) => (client.default_namespace(), name),
        Some(qualified) => qualified,
    };
    let pod = Api::<Pod>::namespaced(client.clone(), namespace).get(name).await;
    let pod =
        pod.map_err(|error| anyhow!("in the namespace {namespace}: {}", client::plain(&error)))?;
    let mirror = live::Mirror::start(client).await?;
    let snapshot = mirror.snapshot();
    let rules = rules(&snapshot)?;
    let mut explanation = aliquot_inspect::explain::explain(&snapshot, &rules, &pod)?;
    live::explain_gang(&mirror.client, (&snapshot, &rules), &pod, &mut explanation).await?;
    let is_its_node = |name: &str| {
        explanation.node.as_deref() == Some(name) && !explanation.containers.is_empty()
    };
    for (node, status) in live::statuses(&mirror, &snapshot, is_its_node, AGENTS_PATIENCE).await {
        match status {
            Ok(mut status) => explanation.unenforced.extend(
                status.unenforced.remove(&aliquot_cluster::pod::uid(&pod)).into_iter().flatten(),
            ),
            Err(cause) => output::remark(&format!(
                "It is not known whether {node} enforces its share: {cause}"
            )),
        }
    }
    output.show(&explanation, || print(&explanation, output))
}

fn print(it: &Explanation, format: Format) -> io::Result<()> {
    let section = |title: &str, lines: Vec<String>| {
        let head = [String::new(), format!("{title}:")].into_iter().filter(|_| !lines.is_empty());
        output::lines(head.chain(lines.iter().map(|line| format!("  {line}"))))
    };
    output::lines([format!("{}/{} {}.", it.namespace, it.name, it.summary.trim_end_matches('.'))])?;
    section(
        "It asks for",
        it.asks.iter().map(|(container, ask)| format!("{container}: {ask}")).collect(),
    )?;
    let cards = it.containers.iter().flat_map(|(container, cards)| {
        cards.iter().map(move |card| {
            let compute = Some(card.compute).filter(|it| *it != Compute::NONE);
            let compute = compute.map(|it| format!(" and {it}")).unwrap_or_default();
            let place = card.profile.zip(card.start);
            let place = place.map(|(profile, start)| format!("{profile} at slice {start}, with "));
            format!(
                "{container}: {}{}{compute} of card {} ({})",
                place.unwrap_or_default(),
                card.memory,
                or_dash(card.index.map(|it| it.0)),
                card.uuid
            )
        })
    });
    section("It has", cards.collect())?;
    let causes = it.unenforced.iter().map(|(container, why)| format!("{container}: {why}"));
    section("It is not held to its share", causes.collect())?;
    let (shown, rest) = it.refusals.split_at(it.refusals.len().min(format.most(6)));
    let causes =
        shown.iter().map(|it| format!("{}: {}", abridged(&it.nodes, format.most(2)), it.cause));
    let more = rest.iter().map(|it| it.nodes.len()).reduce(usize::saturating_add);
    let more = more.map(|count| format!("{count} more for other causes, which -o wide gives"));
    section("Nodes that cannot take it", causes.chain(more).collect())?;
    let remedies = it.remedies.iter().map(|it| format!("{} (on {})", it.change, it.node));
    section("Any one of these would make it fit", remedies.collect())
}
