//! `aliquot top`

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use aliquot_cluster::elastic;
use aliquot_cluster::object::abridged;
use aliquot_cluster::view::{Amount, CardView, ContainerView, NodeView, PodView};
use aliquot_inspect::live::client::selected;
use aliquot_inspect::overview::{Overview, Totals};
use aliquot_inspect::stranded::Stranded;
use aliquot_model::{Mib, Place, Use, Vendor};
use clap::{Args, ValueEnum};
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota};

use super::{Access, look_at_fleet, quotas, rules};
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
    let mirror = arguments.access.mirror().await?;
    let client = &mirror.client;
    loop {
        let picked = match (&arguments.selector, arguments.subject) {
            (Some(selector), Subject::Pods) => Some(selected::<Pod>(client, selector).await?),
            (Some(selector), Subject::Quotas) => {
                Some(selected::<ResourceQuota>(client, selector).await?)
            }
            (Some(selector), _) => Some(selected::<Node>(client, selector).await?),
            (None, _) => None,
        };
        let own = client.default_namespace();
        let Arguments { subject, watch, output, .. } = arguments;
        let begin = || match output {
            Format::Yaml if watch => output::lines(["---"]),
            Format::Table | Format::Wide if watch && io::stdout().is_terminal() => {
                write!(io::stdout(), "{CLEAR_SCREEN}")
            }
            _ => Ok(()),
        };
        if subject == Subject::Quotas {
            let (snapshot, namespace) = (mirror.snapshot(), arguments.access.namespace.as_ref());
            let mut all = aliquot_inspect::quotas::of(&snapshot, &rules(&snapshot)?);
            all.quotas.retain(|it| {
                namespace.is_none_or(|own| arguments.all_namespaces || *own == it.namespace)
                    && arguments.picks(picked.as_ref(), &it.namespace, &it.name)
            });
            begin()?;
            output.show(&all, || quotas::print(&all))?;
        } else {
            let mut fleet =
                look_at_fleet(&mirror, |it| narrow(it, &arguments, own, picked.as_ref())).await?;
            begin()?;
            arguments.idle_for.into_iter().for_each(|it| keep_idle(&mut fleet.overview, it));
            let order = arguments.sort_by.unwrap_or(Order::Name);
            output.show(&fleet.overview, || print(&fleet.overview, (subject, order), output))?;
            fleet.warnings.iter().for_each(|warning| output::remark(warning));
        }
        if !watch {
            return Ok(());
        }
        tokio::time::sleep(REFRESH).await;
    }
}

impl Arguments {
    /// `picked` has the namespaces and names that the selector picks.
    fn picks(
        &self,
        picked: Option<&HashSet<(String, String)>>,
        namespace: &str,
        name: &str,
    ) -> bool {
        self.name.as_ref().is_none_or(|it| it == name)
            && picked.is_none_or(|all| all.contains(&(namespace.into(), name.into())))
    }
}
fn narrow(
    overview: &mut Overview,
    arguments: &Arguments,
    own_namespace: &str,
    picked: Option<&HashSet<(String, String)>>,
) {
    let is_picked = |namespace: &str, name: &str| arguments.picks(picked, namespace, name);
    if arguments.subject != Subject::Pods {
        overview.nodes.retain(|node| is_picked("", &node.name));
        overview.stranded.retain(|it| is_picked("", &it.node));
        return;
    }
    overview.stranded.clear();
    let is_kept = |namespace: &str, name: &str| {
        (arguments.all_namespaces || namespace == own_namespace) && is_picked(namespace, name)
    };
    overview.waiting.retain(|pod| is_kept(&pod.namespace, &pod.name));
    for node in &mut overview.nodes {
        node.cards
            .iter_mut()
            .for_each(|card| card.pods.retain(|pod| is_kept(&pod.namespace, &pod.name)));
        node.cards.retain(|card| !card.pods.is_empty());
    }
    overview.nodes.retain(|node| !node.cards.is_empty());
}

/// Unlike `narrow`, it needs what the agents say.
fn keep_idle(overview: &mut Overview, least: Duration) {
    for node in &mut overview.nodes {
        for card in &mut node.cards {
            card.pods.retain(|pod| pod.idle() >= Some(least.as_secs()));
        }
        node.cards.retain(|card| !card.pods.is_empty());
    }
    overview.nodes.retain(|node| !node.cards.is_empty());
    overview.waiting.clear();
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
                "NODE,CARD,MEMORY,BOOKED,USED,FREE,MODE,ID,HELD BY,"
            } else {
                "NODE,CARD,MEMORY,BOOKED,USED,FREE,"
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
                    "POD,CONTAINER,NODE,CARD,MEMORY,BOOKED,USED,IDLE,HELD BY"
                } else {
                    "POD,NODE,CARD,MEMORY,BOOKED,USED,IDLE"
                },
                rows,
            )
        }
    };
    if rows.is_empty() {
        output::remark(if subject == Subject::Pods {
            "no such pod holds a card; -A looks in every namespace"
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

/// The units and the percentages line up down a column.
fn figures(memory: Mib, percent: Option<f64>) -> String {
    format!("{:>6}Mi {:>4}", memory.0, or_dash(percent.map(|it| format!("{it}%"))))
}

fn amount(Amount { memory, compute }: Amount) -> String {
    figures(memory, Some(compute.as_percent()))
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

fn in_use(used: Option<Use>) -> String {
    or_dash(used.map(|it| figures(it.memory, it.percent.map(f64::from))))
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
    format!("{} {}", card.index.0, card.kind())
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
    let mut own = vec![
        node.name.clone(),
        card_name(card),
        of(card.booked, card.used),
        amount(card.booked),
        in_use(card.used),
        amount(card.free),
    ];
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
            vec![String::new(), name, bar, amount(pod.booked), in_use(pod.used), String::new()];
        if format == Format::Wide {
            let ids = pod
                .containers
                .iter()
                .flat_map(|it| &it.instances)
                .filter_map(|it| it.uuid.as_ref());
            let ids = Vec::from_iter(BTreeSet::from_iter(ids.map(|it| it.0.as_str()))).join(",");
            row.extend([String::new(), ids, held_by(&pod.containers)]);
        }
        row.extend(places(pod.places()));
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
        let rest = [
            node.name.clone(),
            card,
            bar,
            amount(booked),
            in_use(used),
            or_dash(container.map_or(pod.idle(), |it| it.idle).map(age)),
        ];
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
