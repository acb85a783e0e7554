//! `aliquot plan`

use std::path::{Path, PathBuf};
use std::{fs, io};

use aliquot_cluster::object::abridged;
use aliquot_cluster::rules::Rules;
use aliquot_inspect::live::{self, Mirror};
use aliquot_inspect::overview::Overview;
use aliquot_model::{Compute, Config};
use aliquot_plan::limits::MAX_FILE_BYTES;
use aliquot_plan::output::{Plan, PodPlan, Purchase, Without};
use aliquot_plan::{Input, Readings, plan, plan_with_more};
use anyhow::{Context, ensure};
use clap::Args;
use itertools::Itertools;

use crate::cluster::{self, Access};
use crate::output::{self, Format, counted, or_dash};
use crate::rules::{Policies, Requests};

#[derive(Args)]
pub struct Arguments {
    /// Nodes or a Fleet, and manifests. A directory stands for its YAML and JSON files, and - for
    /// standard input
    #[arg(short, long = "filename", required_unless_present = "live", num_args = 1.., value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Start from the cluster as it stands, with the installed scheduler's settings
    #[arg(long, conflicts_with_all = ["Requests", "Policies"])]
    live: bool,
    /// A Fleet of the kinds of node on offer. It says how many of which make everything fit
    #[arg(long, value_name = "FLEET")]
    add: Option<PathBuf>,
    /// Take this node away, and place its pods on the others
    #[arg(long, value_name = "NODE", value_delimiter = ',')]
    without: Vec<String>,
    /// wide has a row for each card of each pod
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    requests: Requests,
    #[command(flatten)]
    policies: Policies,
    #[command(flatten)]
    access: Access,
}

pub fn run(
    Arguments { files, live, add, without, output, requests, policies, access }: Arguments,
) -> anyhow::Result<()> {
    ensure!(live || !access.names_a_cluster(), "--context and --kubeconfig need --live");
    let (mut input, config) = if live {
        cluster::block_on(from_cluster(&access))?
    } else {
        let Rules { config, dialects, .. } = requests.over(policies.over(Config::default()));
        (Input::new(dialects), config)
    };
    access.namespace.into_iter().for_each(|namespace| input.namespace = namespace);
    for named in &files {
        for file in manifests(named).with_context(|| named.display().to_string())? {
            let (name, bytes) = read(&file)?;
            input.read(&name, &bytes)?;
        }
    }
    input.finish()?;
    without
        .iter()
        .unique()
        .try_for_each(|it| input.take_away(it.strip_prefix("node/").unwrap_or(it)))?;
    let plan = match add.as_deref().map(read).transpose()? {
        Some((name, bytes)) => {
            plan_with_more(&input, &aliquot_plan::offers(&name, &bytes)?, &config)?
        }
        None => plan(input, &config),
    };
    plan.notes.iter().for_each(|note| output::remark(note));
    output.show(&plan, || print(&plan, output))
}

fn read(file: &Path) -> anyhow::Result<(String, Vec<u8>)> {
    let name = file.display().to_string();
    let bytes = crate::input::read(file, MAX_FILE_BYTES).with_context(|| name.clone())?;
    Ok((name, bytes))
}

async fn from_cluster(access: &Access) -> anyhow::Result<(Input, Config)> {
    let mirror = access.mirror().await?;
    let snapshot = mirror.snapshot();
    let rules = Mirror::rules(&snapshot)?;
    let waiting = Overview::new(&snapshot, &rules.dialects).waiting.len();
    if waiting > 0 {
        output::remark(&format!(
            "not counted: {} already waiting for GPUs",
            counted(waiting, "pod")
        ));
    }
    let mut input = Input::new(rules.dialects);
    input.namespace = mirror.client.default_namespace().to_owned();
    input.namespaces = snapshot.namespace_labels();
    input.add_cluster(&snapshot, None, &mut Readings::default())?;
    for remark in live::add_definitions(&mirror.client, &mut input).await {
        output::remark(&remark);
    }
    Ok((input, rules.config))
}

fn manifests(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files =
        fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| {
        file.extension().is_some_and(|it| it == "yaml" || it == "yml" || it == "json")
    });
    ensure!(!files.is_empty(), "the directory has no .yaml, .yml or .json file");
    files.sort();
    Ok(files)
}

fn print(Plan { pods, totals, add, without, .. }: &Plan, format: Format) -> io::Result<()> {
    let table = |header: &str, rows: Vec<Vec<String>>| match rows.is_empty() {
        true => Ok(()),
        false => output::table(header.split(','), rows).and_then(|()| output::lines([""])),
    };
    let placed = || pods.iter().filter(|pod| pod.node.is_some());
    match format {
        Format::Wide => {
            table("POD,CONTAINER,NODE,CARD,MEMORY,COMPUTE,ID", placed().flat_map(rows).collect())?
        }
        _ => {
            let workloads = pods.chunk_by(|one, next| {
                (&one.namespace, &one.workload) == (&next.namespace, &next.workload)
            });
            table("WORKLOAD,PLACED,GPUS,NODES", workloads.map(workload_row).collect())?;
        }
    }
    let evicting = pods.iter().filter(|pod| !pod.evicts.is_empty());
    let evictions = evicting.map(|it| {
        format!("{}/{} evicts {}", it.namespace, it.name, abridged(&it.evicts, format.most(8)))
    });
    let by_reason = pods
        .iter()
        .filter_map(|it| Some((it.reason.as_ref()?, format!("{}/{}", it.namespace, it.name))))
        .into_group_map();
    let reasons = pods.iter().filter_map(|it| it.reason.as_ref()).unique();
    let lines = evictions
        .chain(reasons.map(|it| format!("{}: {it}", abridged(&by_reason[it], format.most(3)))))
        .collect_vec();
    output::lines(lines.iter().map(String::as_str).chain(lines.first().map(|_| "")))?;

    let products = totals.products.iter().map(|it| {
        vec![it.product.clone(), it.gpus.to_string(), gpus(it.booked), it.idle.to_string()]
    });
    table("PRODUCT,GPUS,BOOKED,IDLE", products.collect())?;
    let namespaces = totals.namespaces.iter().map(|it| {
        vec![it.namespace.clone(), format!("{}/{}", it.placed, it.pods), gpus(it.booked)]
    });
    table("NAMESPACE,PLACED,GPUS", namespaces.collect())?;
    let count = format!("{} of {} pods placed", placed().count(), pods.len());
    output::lines(
        [count]
            .into_iter()
            .chain(add.as_ref().map(advice))
            .chain(without.as_ref().map(|it| verdict(it, add.is_some()))),
    )
}

fn gpus(amount: f64) -> String {
    format!("{:.2}", amount + 0.0)
}

/// For the pods of one workload.
fn workload_row(pods: &[PodPlan]) -> Vec<String> {
    let nodes = pods.iter().filter_map(|it| it.node.as_ref()).collect_vec();
    vec![
        format!("{}/{}", pods[0].namespace, pods[0].workload),
        format!("{}/{}", nodes.len(), pods.len()),
        gpus(pods.iter().map(|it| it.gpus).sum()),
        or_dash(nodes.first().map(|_| abridged(&nodes.iter().unique().collect_vec(), 3))),
    ]
}

fn verdict(Without { nodes, fits }: &Without, is_after_advice: bool) -> String {
    format!(
        "{} {}, {}.",
        if is_after_advice { "With that, and without" } else { "Without" },
        nodes.join(", "),
        if *fits { "everything fits" } else { "not everything fits" }
    )
}

fn advice(Purchase { nodes, cost, is_least, fits }: &Purchase) -> String {
    let rest = if *fits {
        ""
    } else {
        " No choice of these nodes, within their counts, places the pods that are left."
    };
    if nodes.is_empty() {
        return format!("Add nothing.{rest}");
    }
    let list = nodes.iter().map(|it| format!("{} × {}", it.count, it.name)).join(", ");
    let cost = cost.map(|it| format!(", at a cost of {it}")).unwrap_or_default();
    let proof = if *is_least { "Nothing less would do" } else { "Nothing less was found to do" };
    format!("Add {list}{cost}. {proof}.{rest}")
}

fn rows(pod: &PodPlan) -> Vec<Vec<String>> {
    let cards = pod
        .containers
        .iter()
        .flat_map(|(name, cards)| cards.iter().map(move |card| Some((name, card))));
    let cards = cards.chain(pod.containers.is_empty().then_some(None));
    let row = |entry: Option<(&String, &aliquot_plan::output::CardPlan)>| {
        let card = entry.map(|(_, card)| card);
        vec![
            format!("{}/{}", pod.namespace, pod.name),
            or_dash(entry.map(|(container, _)| container)),
            or_dash(pod.node.as_ref()),
            or_dash(card.and_then(|card| {
                let instance = card
                    .profile
                    .zip(card.start)
                    .map(|(it, start)| format!(" {it} at slice {start}"));
                Some(format!("{}{}", card.index?.0, instance.unwrap_or_default()))
            })),
            or_dash(card.map(|card| card.memory)),
            or_dash(card.map(|card| card.compute).filter(|compute| *compute != Compute::NONE)),
            or_dash(card.map(|card| &card.uuid)),
        ]
    };
    cards.map(row).collect()
}
