//! Aliquot's own policies: the trace as a cluster state and requests, placed by the scheduler's code.

use std::collections::{BTreeMap, HashMap};

use aliquot_model::{
    Ask, Compute, Constraints, ContainerAsk, Device, DeviceId, Host, Index, Inventory, Memory, Mib,
    Minor, Policy, Request, Role, Uid, Vendor,
};
use aliquot_placement::room::{self, Group, Means, Member, Mover, Resident, Residents};
use aliquot_placement::{ClusterState, Placement, Placer};

use crate::chooser::{Chooser, Free, Seating};
use crate::trace::{Node, Pod, Trace, WHOLE};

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

    /// A trace has no limit on the pods of a card.
    pub fn inventory(&self, node: &Node) -> Inventory {
        let device = |at: u32| {
            let (id, product, memory) = (
                DeviceId(at.to_string()),
                self.product(&node.model),
                Mib(node.idle_card().memory.into()),
            );
            Device {
                slots: WHOLE,
                ..Device::new(id, Vendor::Nvidia, Index(at), Minor(at), product, memory)
            }
        };
        Inventory { devices: (0..node.cards).map(device).collect() }
    }

    pub fn request(&self, pod: &Pod) -> Request {
        let mut ask = Ask::whole(Vendor::Nvidia, None, pod.cards);
        if let Some(memory) = pod.card_memory {
            (ask.memory, ask.compute) = (Memory::Amount(Mib(memory.into())), Compute(pod.compute));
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
        Request {
            asks: Vec::from_iter(ask),
            constraints: constraints.unwrap_or_default(),
            host: requests(pod),
            ..Request::default()
        }
    }
}

pub fn allocatable(node: &Node) -> Host {
    Host { millicores: node.millicores, memory: Mib(node.memory_mib) }
}

pub fn requests(pod: &Pod) -> Host {
    Host { millicores: pod.millicores, memory: Mib(pod.memory_mib) }
}

pub struct Own<'a> {
    nodes: &'a [Node],
    position: HashMap<&'a str, usize>,
    without_cards: Vec<usize>,
    models: Models,
    policy: Policy,
    cluster: ClusterState,
    /// What the API server would have, by arrival.
    running: Running,
}

#[derive(Default)]
struct Running {
    pods: BTreeMap<usize, (Request, Placement)>,
    /// A number for each shape of pod, and that of each arrival.
    shapes: HashMap<Pod, usize>,
    shape_of: HashMap<usize, usize>,
}

/// Any pod of a trace may be moved to any node.
impl Residents for Running {
    fn resident(&self, uid: &Uid) -> Option<Resident> {
        let arrival = uid.0.parse().ok().filter(|it| self.pods.contains_key(it))?;
        Some(Resident { created: arrival.try_into().ok()?, ..Resident::default() })
    }

    fn mover(&self, pod: &Uid) -> Option<Mover<'_>> {
        let arrival = pod.0.parse().ok()?;
        Some(Mover {
            request: &self.pods.get(&arrival)?.0,
            shape: *self.shape_of.get(&arrival)?,
            is_tied: false,
        })
    }

    fn may_move(&self, _: &Uid, _: &str) -> bool {
        true
    }
}

impl<'a> Own<'a> {
    pub fn new(Trace { nodes, .. }: &'a Trace, policy: Policy) -> Self {
        let position =
            nodes.iter().enumerate().map(|(at, node)| (node.name.as_str(), at)).collect();
        let without_cards = (0..nodes.len()).filter(|at| nodes[*at].cards == 0).collect();
        let (models, (cluster, running)) = (Models::of(nodes), Default::default());
        let mut own = Self { nodes, position, without_cards, models, policy, cluster, running };
        own.restart();
        own
    }

    fn note(&mut self, arrival: usize, request: &Request) {
        self.cluster.note((arrival.try_into().unwrap_or_default(), uid(arrival)), request);
    }

    fn run(&mut self, arrival: usize, request: Request, placement: Placement) {
        match request.is_empty() {
            true => self
                .cluster
                .set_non_gpu_pod(&uid(arrival), Some((placement.node.clone(), request.host))),
            false => {
                drop(self.cluster.hold(&uid(arrival), &placement.node, placement.holder(&request)))
            }
        }
        self.running.pods.insert(arrival, (request, placement));
    }

    /// The pod is then taken to be there.
    fn seat(&mut self, arrival: usize, request: Request, placement: Placement) -> Option<Seating> {
        let grants = placement.assignment.containers.values().flatten();
        let cards = grants.filter_map(|grant| grant.id.0.parse().ok()).collect();
        let node = *self.position.get(&*placement.node)?;
        self.run(arrival, request, placement);
        Some(Seating { node, cards })
    }
}

fn uid(arrival: usize) -> Uid {
    Uid(arrival.to_string().into())
}

impl Chooser for Own<'_> {
    fn choose(&mut self, arrival: usize, pod: &Pod, free: &[Free]) -> Option<Seating> {
        // kube-scheduler's part.
        let (nodes, request) = (self.nodes, self.models.request(pod));
        let is_feasible =
            |at: usize| free[at].has_host_for(pod) && (pod.cards > 0 || pod.accepts(&nodes[at]));
        if let Some(node) =
            self.without_cards.iter().copied().find(|at| pod.cards == 0 && is_feasible(*at))
        {
            return Some(Seating { node, cards: Vec::new() });
        }
        let (shape, next) = (Pod { name: String::new(), ..pod.clone() }, self.running.shapes.len());
        self.running.shape_of.insert(arrival, *self.running.shapes.entry(shape).or_insert(next));
        self.note(arrival, &request);
        self.cluster.learn();
        let allowed = |name: &str| self.position.get(name).is_some_and(|at| is_feasible(*at));
        let placement = Placer::new(&request, self.policy, &self.cluster).best(allowed)?;
        self.seat(arrival, request, placement)
    }

    fn defrag(&mut self, arrival: usize, pod: &Pod) -> Option<(Seating, Vec<(usize, Seating)>)> {
        let (uid, request) = (uid(arrival), self.models.request(pod));
        if !room::moves::is_large([&request].into_iter())
            && room::moves::is_nearly_full(&self.cluster)
        {
            return None;
        }
        let group = Group {
            members: vec![Member { uid: &uid, request: &request, shape: 0, is_solitary: false }],
            priority: 0,
            policy: self.policy,
            is_open: &|_, _, _| true,
            nodes: None,
            counts_host: true,
            anchors: Vec::new(),
            domains: &|_| Vec::new(),
        };
        let mut room = room::find(&mut self.cluster, &group, &self.running, Means::Move).ok()?;
        let mut moves = Vec::new();
        for (moved, placement) in room.moves {
            let moved = moved.0.parse().ok()?;
            let (request, _) = self.running.pods.remove(&moved)?;
            moves.push((moved, self.seat(moved, request, placement)?));
        }
        Some((self.seat(arrival, request, room.seats.pop()?.placement)?, moves))
    }

    fn observe(&mut self, arrival: usize, pod: &Pod, node: &Node) {
        let placement = Placement { node: node.name.clone(), assignment: Default::default() };
        self.run(arrival, self.models.request(pod), placement);
    }

    fn depart(&mut self, arrival: usize) {
        self.running.pods.remove(&arrival);
        self.running.shape_of.remove(&arrival);
        self.cluster.release(&uid(arrival));
        self.cluster.set_non_gpu_pod(&uid(arrival), None);
    }

    fn restart(&mut self) {
        self.cluster = ClusterState::new(self.policy);
        for node in self.nodes {
            self.cluster.set_inventory(&node.name, Ok(self.models.inventory(node)));
            self.cluster.set_allocatable(&node.name, Some(allocatable(node)));
        }
        for (arrival, (request, placement)) in std::mem::take(&mut self.running.pods) {
            self.note(arrival, &request);
            self.run(arrival, request, placement);
        }
    }
}
