//! `aliquot explain`

use std::io;

use aliquot_cluster::object::abridged;
use aliquot_inspect::inspector::Source;
use aliquot_inspect::live::Explained;
use aliquot_model::Compute;
use aliquot_plan::Explanation;
use clap::Args;

use super::Access;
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
    let (namespace, name) = super::named_pod(&pod, &client);
    let source = Source::open(client.clone(), namespace).await?;
    let Explained { explanation, warnings } =
        source.explain(namespace, name).await.map_err(|cause| match namespace {
            "deployment" | "deploy" | "statefulset" | "sts" | "job" => anyhow::anyhow!(
                "{cause:#}; for a workload, name one of its pods, which `aliquot top` lists"
            ),
            _ => cause,
        })?;
    warnings.iter().for_each(|it| output::remark(it));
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
