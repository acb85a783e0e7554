//! `aliquot plan`

use std::path::{Path, PathBuf};
use std::{fs, io};

use aliquot_cluster::object::abridged;
use aliquot_cluster::rules::Rules;
use aliquot_inspect::live;
use aliquot_inspect::overview::Overview;
use aliquot_model::{Compute, Config};
use aliquot_plan::limits::MAX_FILE_BYTES;
use aliquot_plan::output::{Plan, PodPlan};
use aliquot_plan::{Input, plan};
use anyhow::{Context, ensure};
use clap::Args;

use crate::cluster::{self, Access};
use crate::output::{self, Format, counted, or_dash};
use crate::rules::{Policies, Requests};

#[derive(Args)]
pub struct Arguments {
    /// Nodes or a Fleet, and manifests. A directory stands for its YAML and JSON files, and - for
    /// standard input
    #[arg(short, long = "filename", required = true, num_args = 1.., value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Start from the cluster as it stands, with the installed scheduler's settings
    #[arg(long, conflicts_with_all = ["Requests", "Policies"])]
    live: bool,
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
    Arguments { files, live, output, requests, policies, access }: Arguments,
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
            let name = file.display().to_string();
            input.read(
                &name,
                &crate::input::read(&file, MAX_FILE_BYTES).with_context(|| name.clone())?,
            )?;
        }
    }
    let plan = plan(input, &config);
    plan.notes.iter().for_each(|note| output::remark(note));
    output.show(&plan, || print(&plan))
}

async fn from_cluster(access: &Access) -> anyhow::Result<(Input, Config)> {
    let mirror = access.mirror().await?;
    let snapshot = mirror.snapshot();
    let rules = cluster::rules(&snapshot)?;
    let waiting = Overview::new(&snapshot, &rules.dialects, &Default::default()).waiting.len();
    if waiting > 0 {
        output::remark(&format!(
            "not counted: {} already waiting for GPUs",
            counted(waiting, "pod")
        ));
    }
    let mut input = Input::new(rules.dialects);
    input.namespace = mirror.client.default_namespace().to_owned();
    input.add_cluster(&snapshot, None)?;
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

fn print(plan: &Plan) -> io::Result<()> {
    let (placed, unplaced): (Vec<_>, Vec<_>) = plan.pods.iter().partition(|pod| pod.node.is_some());
    if !placed.is_empty() {
        let header = ["POD", "CONTAINER", "NODE", "CARD", "MEMORY", "COMPUTE", "ID"];
        output::table(header, placed.iter().flat_map(|pod| rows(pod)))?;
        output::lines([""])?;
    }
    output::lines([format!("{} of {} pods placed", placed.len(), plan.pods.len())])?;
    let evicting = plan.pods.iter().filter(|pod| !pod.evicts.is_empty());
    output::lines(
        evicting.map(|pod| {
            format!("{}/{} evicts {}", pod.namespace, pod.name, abridged(&pod.evicts, 8))
        }),
    )?;
    output::lines(
        unplaced
            .iter()
            .map(|pod| format!("{}/{}: {}", pod.namespace, pod.name, or_dash(pod.reason.as_ref()))),
    )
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
