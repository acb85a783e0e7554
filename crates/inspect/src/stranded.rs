//! Idle GPUs that pods cannot use, because their node has no CPU or memory left for them.

use aliquot_cluster::object::abridged;
use aliquot_cluster::view::{CardView, NodeView};
use aliquot_cluster::{node, pod, pod_spec};
use aliquot_model::{Host, Mib, Problem, Request};
use k8s_openapi::api::core::v1::{Node, Pod};
use serde::{Deserialize, Serialize};

/// Its JSON is a contract with users' programs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stranded {
    pub node: String,
    pub cards: u64,
    /// `cpu` or `memory`.
    pub lacks: String,
    /// Whether the node would have enough for more of them without its pods that have no GPU.
    #[serde(rename = "byPodsWithoutGpus")]
    pub by_pods_without_gpus: bool,
}

/// What a node's pods request of its CPU and memory.
#[derive(Default)]
pub struct HostLoad {
    free: Host,
    non_gpu: Host,
    /// For each GPU pod.
    per_card: Vec<Host>,
}

impl HostLoad {
    pub fn of<'a>(
        node: &Node,
        view: &NodeView,
        pods: impl Iterator<Item = &'a Pod>,
    ) -> Option<Self> {
        let mut load = Self { free: node::allocatable(node)?, ..Self::default() };
        for pod in pods {
            let (host, uid) =
                (pod.spec.as_ref().map(pod_spec::host).unwrap_or_default(), Some(pod::uid(pod)));
            let is_on = |card: &&CardView| card.pods.iter().any(|it| it.uid == uid);
            load.free = load.free.saturating_sub(host);
            match view.cards.iter().filter(is_on).count() {
                0 => load.non_gpu = load.non_gpu.saturating_add(host),
                cards => load.per_card.push(host.divided_by(cards)),
            }
        }
        Some(load)
    }
}

/// The `waiting` requests say what is usual only while no GPU pod runs, as some may be mistakes.
pub fn find(
    nodes: &[(&NodeView, &HostLoad)],
    waiting: impl Iterator<Item = Request>,
) -> Vec<Stranded> {
    let mut per_card = Vec::from_iter(nodes.iter().flat_map(|(_, it)| &it.per_card).copied());
    if per_card.is_empty() {
        let cards = |it: &Request| it.asks.iter().map(|each| each.ask.count as usize).sum();
        per_card.extend(waiting.map(|it| it.host.divided_by(cards(&it))));
    }
    let usual = usual(&per_card);
    nodes.iter().filter_map(|(view, it)| Stranded::on(view, it.free, it.non_gpu, usual)).collect()
}

/// The median of what the GPU pods request for each of their cards.
fn usual(pods: &[Host]) -> Host {
    let median = |of: fn(&Host) -> u64| {
        let mut all: Vec<_> = pods.iter().map(of).collect();
        all.sort_unstable();
        all.get(all.len().saturating_sub(1) / 2).copied().unwrap_or(0)
    };
    Host { millicores: median(|it| it.millicores), memory: Mib(median(|it| it.memory.0)) }
}

impl Stranded {
    /// `non_gpu` is what the node's pods with no GPU request, and `usual` what a card's pod does.
    fn on(node: &NodeView, free: Host, non_gpu: Host, usual: Host) -> Option<Self> {
        let idle = node.cards.iter().filter(|it| it.is_idle()).count() as u64;
        let fed = |host: Host| {
            let times = |free: u64, each: u64| free.checked_div(each).unwrap_or(idle).min(idle);
            (times(host.millicores, usual.millicores), "cpu")
                .min((times(host.memory.0, usual.memory.0), "memory"))
        };
        let (usable, lacks) = fed(free);
        let by_pods_without_gpus = fed(free.saturating_add(non_gpu)).0 > usable;
        let (node, cards) = (node.name.clone(), idle - usable);
        (cards > 0).then_some(Self { node, cards, lacks: lacks.to_owned(), by_pods_without_gpus })
    }

    /// `None` if there are none. It names at most `most` nodes.
    pub fn problem(all: &[Self], most: usize) -> Option<Problem> {
        let cards = Some(all.iter().map(|it| it.cards).sum::<u64>()).filter(|it| *it > 0)?;
        let lacking = [("cpu", "CPU"), ("memory", "memory")];
        let lacking = lacking.iter().filter(|(key, _)| all.iter().any(|it| it.lacks == *key));
        let lacking = lacking.map(|(_, word)| *word).collect::<Vec<_>>().join(" or ");
        let nodes = abridged(&all.iter().map(|it| &it.node).collect::<Vec<_>>(), most);
        let count =
            if cards == 1 { "1 idle GPU is".to_owned() } else { format!("{cards} idle GPUs are") };
        let lower = format!("lower the {lacking} that GPU pods request");
        let remedy = match all.iter().any(|it| it.by_pods_without_gpus) {
            true => format!(
                "keep pods with no GPU off the GPU nodes with a taint, set placement.podsWithoutGpus=true, or {lower}"
            ),
            false => lower,
        };
        Some(Problem::new(
            format!(
                "{count} stranded, with too little {lacking} left on {nodes} for the usual GPU pod"
            ),
            remedy,
        ))
    }
}
