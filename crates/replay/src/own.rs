//! Aliquot's own policies: the trace as a cluster state and requests, placed by the scheduler's code.

use std::collections::HashMap;

use aliquot_model::{
    Ask, Compute, Constraints, ContainerAsk, Device, DeviceId, Host, Index, Inventory, Memory, Mib,
    Minor, Policy, Request, Role, Uid, Vendor,
};
use aliquot_placement::{ClusterState, Placer};

use crate::trace::{Node, Pod, Trace, WHOLE};
use crate::{Chooser, Free, Seating};

/// Product names match by parts, and a trace's models exactly. So each is known by a number.
pub struct Models(Vec<String>);

impl Models {
    pub fn of(nodes: &[Node]) -> Self {
        let mut models: Vec<_> = nodes.iter().map(|node| node.model.clone()).collect();
        models.sort_unstable();
        models.dedup();
        Self(models)
    }

    fn product(&self, model: &String) -> String {
        self.0.binary_search(model).map_or("none".to_owned(), |number| format!("model-{number}"))
    }

    /// A thousandth is a MiB, and a trace has no limit on the pods of a card.
    pub fn inventory(&self, node: &Node) -> Inventory {
        let device = |at: u32| {
            let (id, product, memory) =
                (DeviceId(at.to_string()), self.product(&node.model), Mib(WHOLE.into()));
            Device {
                slots: WHOLE,
                ..Device::new(id, Vendor::Nvidia, Index(at), Minor(at), product, memory)
            }
        };
        Inventory { devices: (0..node.cards).map(device).collect() }
    }

    pub fn request(&self, pod: &Pod) -> Request {
        let mut ask = Ask::whole(Vendor::Nvidia, None, pod.cards);
        if pod.share < WHOLE {
            (ask.memory, ask.compute) = (Memory::Amount(Mib(pod.share.into())), Compute::NONE);
        }
        let ask = (pod.cards > 0).then(|| ContainerAsk {
            container: "main".into(),
            role: Role::App,
            ask,
        });
        let products = pod.models.iter().map(|it| self.product(it)).collect::<Vec<_>>().join(",");
        let constraints = Constraints::read(
            [("nvidia.com/use-gputype", &*products)].into_iter(),
            &mut Vec::new(),
        );
        let host = Host { millicores: pod.millicores, memory: Mib(pod.memory_mib) };
        Request {
            asks: Vec::from_iter(ask),
            constraints: constraints.unwrap_or_default(),
            host,
            ..Request::default()
        }
    }
}

pub fn allocatable(node: &Node) -> Host {
    Host { millicores: node.millicores, memory: Mib(node.memory_mib) }
}

pub struct Own<'a> {
    nodes: &'a [Node],
    position: HashMap<&'a str, usize>,
    without_cards: Vec<usize>,
    models: Models,
    policy: Policy,
    cluster: ClusterState,
    places_all: bool,
}

impl<'a> Own<'a> {
    pub fn new(Trace { nodes, .. }: &'a Trace, policy: Policy) -> Self {
        let (models, mut cluster) = (Models::of(nodes), ClusterState::default());
        for node in nodes {
            cluster.set_inventory(&node.name, Ok(models.inventory(node)));
            cluster.set_allocatable(&node.name, Some(allocatable(node)));
        }
        let position =
            nodes.iter().enumerate().map(|(at, node)| (node.name.as_str(), at)).collect();
        let without_cards = (0..nodes.len()).filter(|at| nodes[*at].cards == 0).collect();
        Self { nodes, position, without_cards, models, policy, cluster, places_all: true }
    }

    pub fn for_gpus_only(self) -> Self {
        Self { places_all: false, ..self }
    }
}

/// kube-scheduler's default scores: for the least allocated, and for CPU and memory in balance.
fn stock_score(node: &Node, free: &Free, pod: &Pod) -> f64 {
    let left = |free: u64, taken: u64, all: u64| (free - taken) as f64 / all.max(1) as f64;
    let cpu = left(free.millicores, pod.millicores, node.millicores);
    let memory = left(free.memory_mib, pod.memory_mib, node.memory_mib);
    (cpu + memory - (cpu - memory).abs()) / 2.0
}

impl Chooser for Own<'_> {
    fn choose(&mut self, arrival: usize, pod: &Pod, free: &[Free]) -> Option<Seating> {
        // kube-scheduler's part.
        let is_feasible = |at: usize| {
            free[at].has_host_for(pod) && (pod.cards > 0 || pod.accepts(&self.nodes[at]))
        };
        let (request, uid) = (self.models.request(pod), Uid(arrival.to_string().into()));
        if pod.cards == 0 && !self.places_all {
            let score = |at: &usize| stock_score(&self.nodes[*at], &free[*at], pod);
            let feasible = (0..free.len()).filter(|at| is_feasible(*at));
            let node = feasible.max_by(|one, other| score(one).total_cmp(&score(other)))?;
            self.cluster.set_non_gpu_pod(&uid, Some((self.nodes[node].name.clone(), request.host)));
            return Some(Seating { node, cards: Vec::new() });
        }
        if let Some(node) =
            self.without_cards.iter().copied().find(|at| pod.cards == 0 && is_feasible(*at))
        {
            return Some(Seating { node, cards: Vec::new() });
        }
        self.cluster.note((arrival.try_into().ok()?, uid.clone()), &request);
        self.cluster.learn();
        let allowed = |name: &str| self.position.get(name).is_some_and(|at| is_feasible(*at));
        let placement = Placer::new(&request, self.policy, &self.cluster).best(allowed)?;
        self.cluster.hold(&uid, &placement.node, placement.holder(&request));
        let grants = placement.assignment.containers.values().flatten();
        let cards = grants.filter_map(|grant| grant.id.0.parse().ok()).collect();
        Some(Seating { node: *self.position.get(&*placement.node)?, cards })
    }

    fn depart(&mut self, arrival: usize) {
        let uid = Uid(arrival.to_string().into());
        self.cluster.release(&uid);
        self.cluster.set_non_gpu_pod(&uid, None);
    }
}
