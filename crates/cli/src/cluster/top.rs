//! `aliquot top`

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use aliquot_cluster::elastic;
use aliquot_cluster::object::abridged;
use aliquot_cluster::view::{Amount, CardView, ContainerView, NodeView, PodView};
use aliquot_inspect::fleet::{self, Fleet, Query};
use aliquot_inspect::overview::{Overview, Totals};
use aliquot_inspect::stranded::Stranded;
use aliquot_model::{Mib, Place, Use, Vendor};
use clap::{Args, ValueEnum};

use super::{Access, quotas};
use crate::bar::{FREE, bar};
use crate::output::{self, Format, counted, or_dash};

const REFRESH: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
enum Subject {
    #[value(aliases = ["node", "no"])]
    Nodes,
    #[default]
    #[value(aliases = ["card", "gpus", "gpu"])]
    Cards,
    #[value(aliases = ["pod", "po"])]
    Pods,
    #[value(alias = "quota")]
    Quotas,
}

/// But for the name, the largest comes first.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Order {
    Name,
    Idle,
    Booked,
    Used,
}

#[derive(Args)]
pub struct Arguments {
    /// What each row is
    #[arg(value_enum, default_value_t)]
    subject: Subject,
    /// Only this node, pod or quota
    name: Option<String>,
    /// The pods of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Only the nodes, pods or quotas with these labels
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// Only the pods that have not computed for this long, as in 2h
    #[arg(long, value_name = "TIME", value_parser = elastic::duration)]
    idle_for: Option<Duration>,
    /// The order of the table of pods [default: name]
    #[arg(long, value_enum, value_name = "KEY")]
    sort_by: Option<Order>,
    /// Show it again every two seconds
    #[arg(short, long)]
    watch: bool,
    /// wide adds each card's mode and id and what holds each share, and for pods has a row for each container
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    access: Access,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let is_of_pods = arguments.idle_for.is_some() || arguments.sort_by.is_some();
    anyhow::ensure!(
        !is_of_pods || arguments.subject == Subject::Pods,
        "--idle-for and --sort-by are for `aliquot top pods`"
    );
    let (source, own) = arguments.access.source().await?;
    let query = arguments.query(own);
    let mut fleet = source.fleet(&query).await?;
    if let Some(own) =
        source.tenant().filter(|_| arguments.all_namespaces || query.namespace.is_none())
    {
        output::remark(&format!(
            "only the pods of the namespace {own} are shown, as you may not list all"
        ));
    }
    loop {
        arguments.show(&fleet)?;
        if !arguments.watch {
            return Ok(());
        }
        tokio::time::sleep(REFRESH).await;
        match source.fleet(&query).await {
            Ok(fresh) => fleet = fresh,
            Err(cause) => fleet.warnings = vec![format!("This is out of date: {cause:#}")],
        }
    }
}

impl Arguments {
    fn query(&self, own_namespace: String) -> Query {
        let (subject, namespace) = match self.subject {
            Subject::Nodes if matches!(self.output, Format::Table | Format::Wide) => {
                (fleet::Subject::Totals, None)
            }
            Subject::Nodes | Subject::Cards => (fleet::Subject::Cards, None),
            Subject::Pods => (fleet::Subject::Pods, Some(own_namespace)),
            Subject::Quotas => (fleet::Subject::Quotas, self.access.namespace.clone()),
        };
        Query {
            subject,
            name: self.name.clone(),
            namespace: namespace.filter(|_| !self.all_namespaces),
            selector: self.selector.clone(),
            idle_seconds: self.idle_for.map(|it| it.as_secs()),
        }
    }

    fn show(&self, Fleet { overview, quotas: all, warnings, .. }: &Fleet) -> anyhow::Result<()> {
        let Self { subject, watch, output, sort_by, .. } = *self;
        match output {
            Format::Yaml if watch => output::lines(["---"])?,
            Format::Table | Format::Wide if watch && io::stdout().is_terminal() => {
                write!(io::stdout(), "{CLEAR_SCREEN}")?
            }
            _ => {}
        }
        match subject {
            Subject::Quotas => {
                output.show(&BTreeMap::from([("quotas", all)]), || quotas::print(all))?
            }
            _ => output.show(overview, || {
                print(overview, (subject, sort_by.unwrap_or(Order::Name)), output)
            })?,
        }
        warnings.iter().for_each(|warning| output::remark(warning));
        Ok(())
    }
}

fn print(
    Overview { nodes, waiting, stranded }: &Overview,
    (subject, order): (Subject, Order),
    format: Format,
) -> io::Result<()> {
    let cards = nodes.iter().flat_map(|node| node.cards.iter().map(move |card| (node, card)));
    let (header, rows): (_, Vec<_>) = match (subject, format) {
        (Subject::Nodes, _) => (
            "NODE,VENDOR,CARDS,IDLE,MEMORY,BOOKED,USED,FREE,LARGEST GAP,STATE",
            nodes.iter().flat_map(node_rows).collect(),
        ),
        (Subject::Cards | Subject::Quotas, _) => {
            let header = if format == Format::Wide {
                "NODE,CARD,MEMORY,MEM BOOKED,MEM USED,MEM FREE,CORES BOOKED,CORES USED,CORES FREE,MODE,ID,HELD BY,"
            } else {
                "NODE,CARD,MEMORY,MEM BOOKED,MEM USED,MEM FREE,CORES BOOKED,CORES USED,CORES FREE,"
            };
            (header, cards.flat_map(|it| card_rows(it, format)).collect())
        }
        (Subject::Pods, _) => {
            let mut pods: Vec<_> =
                cards.flat_map(|it| it.1.pods.iter().map(move |pod| (it, pod))).collect();
            pods.sort_by_key(|(_, pod)| {
                let size = match order {
                    Order::Name => None,
                    Order::Idle => pod.idle(),
                    Order::Booked => Some(pod.booked.memory.0),
                    Order::Used => pod.used.map(|it| it.memory.0),
                };
                (Reverse(size), format!("{}/{}", pod.namespace, pod.name))
            });
            let rows = pods.into_iter().flat_map(|(it, pod)| pod_rows(it, pod, format)).collect();
            (
                if format == Format::Wide {
                    "POD,CONTAINER,NODE,CARD,MEMORY,MEM BOOKED,MEM USED,CORES BOOKED,CORES USED,IDLE,HELD BY"
                } else {
                    "POD,NODE,CARD,MEMORY,MEM BOOKED,MEM USED,CORES BOOKED,CORES USED,IDLE"
                },
                rows,
            )
        }
    };
    if rows.is_empty() {
        output::remark(if subject == Subject::Pods {
            "no such pod holds a card; -A looks in every namespace that you may see"
        } else {
            "no such node has cards"
        });
    } else {
        output::table(header.split(','), rows)?;
    }
    let closed = nodes.iter().filter(|_| subject == Subject::Cards);
    let closed = closed.filter_map(|node| {
        Some(format!("{} takes no GPU pods: {}", node.name, node.closed.as_ref()?))
    });
    let names: Vec<_> =
        waiting.iter().map(|pod| format!("{}/{}", pod.namespace, pod.name)).collect();
    let waits = names.first().map(|first| {
        format!(
            "{} waiting: {}. See `aliquot explain {first}`.",
            counted(names.len(), "pod"),
            abridged(&names, format.most(3))
        )
    });
    let mut causes = BTreeMap::<_, BTreeSet<_>>::new();
    for pod in nodes.iter().flat_map(|node| &node.cards).flat_map(|card| &card.pods) {
        if let Some(why) = pod.unenforced() {
            causes.entry(why).or_default().insert(format!("{}/{}", pod.namespace, pod.name));
        }
    }
    let causes = causes.iter().map(|(why, pods)| {
        format!(
            "Not held to its share, as {why}: {}.",
            abridged(&Vec::from_iter(pods), format.most(3))
        )
    });
    let stranded = Stranded::problem(stranded, format.most(3)).map(|it| format!("{it}."));
    let notes: Vec<_> = closed.chain(causes).chain(stranded).chain(waits).collect();
    output::lines(notes.first().map(|_| String::new()).into_iter().chain(notes))
}

/// The memory of each, and then the compute of each, lined up down their columns. `free` is
/// `Some(None)` for a row that leaves those columns empty.
fn figures(booked: Amount, used: Option<Use>, free: Option<Option<Amount>>) -> Vec<String> {
    let memory = |it: Mib| format!("{}Mi", it.0);
    let compute = |it: Amount| it.compute.to_string();
    let of_free =
        |spell: &dyn Fn(Amount) -> String| free.map(|it| it.map(spell).unwrap_or_default());
    let memories = [memory(booked.memory), or_dash(used.map(|it| memory(it.memory)))].into_iter();
    let computes =
        [compute(booked), or_dash(used.and_then(|it| it.percent).map(|it| format!("{it}%")))];
    let memories = memories.chain(of_free(&|it| memory(it.memory))).map(|it| format!("{it:>8}"));
    memories
        .chain(computes.into_iter().chain(of_free(&compute)).map(|it| format!("{it:>5}")))
        .collect()
}

/// As kubectl shows an age.
fn age(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

/// One for each vendor, as no pod can use the idle cards of both.
fn node_rows(node: &NodeView) -> Vec<Vec<String>> {
    let rows: Vec<_> = Totals::by_vendor(&node.cards)
        .map(|(vendor, all)| node_row(node, Some(vendor), &all))
        .collect();
    if rows.is_empty() { vec![node_row(node, None, &Totals::default())] } else { rows }
}

fn node_row(node: &NodeView, vendor: Option<Vendor>, all: &Totals) -> Vec<String> {
    let size = |memory: Mib| format!("{:>7}Mi", memory.0);
    let out = (all.out > 0).then(|| format!("{} unhealthy or cordoned", counted(all.out, "card")));
    vec![
        node.name.clone(),
        or_dash(vendor),
        all.cards.to_string(),
        all.idle.to_string(),
        bar(all.used, all.booked, all.memory),
        size(all.booked),
        or_dash(all.used.map(size)),
        size(all.free),
        size(all.largest_gap),
        node.closed.clone().or(out).unwrap_or("open".to_owned()),
    ]
}

fn held_by(containers: &[ContainerView]) -> String {
    let all: BTreeSet<_> =
        containers.iter().flat_map(|it| &it.held_by).map(|it| it.to_string()).collect();
    or_dash(all.into_iter().reduce(|all, next| format!("{all}+{next}")))
}

fn card_name(card: &CardView) -> String {
    format!("{} {}", card.name, card.kind())
}

fn places(all: impl IntoIterator<Item = Place>) -> Option<String> {
    all.into_iter().map(|it| it.to_string()).reduce(|all, next| format!("{all}, {next}"))
}

/// The card, and under it each of its pods on the card's own scale.
fn card_rows((node, card): (&NodeView, &CardView), format: Format) -> Vec<Vec<String>> {
    let foreign =
        (!card.foreign.is_zero()).then(|| format!("{} in use outside Aliquot", card.foreign));
    let badge = card.badge().filter(|_| format != Format::Wide || card.is_cut());
    let remarks: Vec<_> = [badge, card.hindrance(), foreign].into_iter().flatten().collect();
    let of = |booked: Amount, used: Option<Use>| {
        bar(used.map(|it| it.memory), booked.memory, card.memory)
    };
    let mut own = vec![node.name.clone(), card_name(card), of(card.booked, card.used)];
    own.extend(figures(card.booked, card.used, Some(Some(card.free))));
    if format == Format::Wide {
        own.extend([card.mode.to_string(), card.uuid.to_string(), String::new()]);
    }
    own.push(remarks.join("; "));
    let pods = card.pods.iter().map(|pod| {
        let (name, bar) = (
            format!("  {}/{}", pod.namespace, pod.name),
            of(pod.booked, pod.used).replace(FREE, ""),
        );
        let mut row =
            [vec![String::new(), name, bar], figures(pod.booked, pod.used, Some(None))].concat();
        if format == Format::Wide {
            let ids = pod
                .containers
                .iter()
                .flat_map(|it| &it.instances)
                .filter_map(|it| it.uuid.as_ref());
            let ids = Vec::from_iter(BTreeSet::from_iter(ids.map(|it| it.0.as_str()))).join(",");
            row.extend([String::new(), ids, held_by(&pod.containers)]);
        }
        let limit = pod.containers.iter().filter_map(|it| it.memory_limit).max();
        row.extend(places(pod.places()).or(limit.map(|it| format!("may borrow up to {it}"))));
        row
    });
    [own].into_iter().chain(pods).collect()
}

fn pod_rows(
    (node, card): (&NodeView, &CardView),
    pod: &PodView,
    format: Format,
) -> Vec<Vec<String>> {
    let row = |container: Option<&ContainerView>, booked: Amount, used: Option<Use>| {
        let own =
            container.map_or(pod.places(), |it| it.instances.iter().map(|it| it.place).collect());
        let card = places(own).map_or(card_name(card), |it| format!("{} {it}", card_name(card)));
        let bar = bar(used.map(|it| it.memory), booked.memory, booked.memory);
        let idle = or_dash(container.map_or(pod.idle(), |it| it.idle).map(age));
        let rest = [node.name.clone(), card, bar]
            .into_iter()
            .chain(figures(booked, used, None))
            .chain([idle]);
        [format!("{}/{}", pod.namespace, pod.name)]
            .into_iter()
            .chain(container.map(|it| it.name.clone()))
            .chain(rest)
            .collect()
    };
    match format {
        Format::Wide => {
            let wide = |it: &ContainerView| {
                let own: Vec<_> = row(Some(it), it.booked, it.used);
                [own, vec![held_by(std::slice::from_ref(it))]].concat()
            };
            pod.containers.iter().map(wide).collect()
        }
        _ => vec![row(None, pod.booked, pod.used)],
    }
}
