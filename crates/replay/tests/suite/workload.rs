//! Made-up clusters and their pods, each drawn from one number.

use std::fmt;

use aliquot_replay::trace::{Node, Pod, Trace, WHOLE};
use fastrand::Rng;

const FLEETS: [usize; 6] = [2, 6, 25, 60, 150, 500];
const LOADS: [u32; 5] = [30, 50, 75, 100, 130];

/// A model, the MiB of each card, and the node's cards, cores and GiB.
const MACHINES: [(&str, u32, u32, u64, u64); 5] = [
    ("H100", 81920, 8, 96, 1024),
    ("A100", 40960, 8, 128, 768),
    ("L40S", 49152, 4, 64, 384),
    ("A10", 24576, 4, 48, 192),
    ("T4", 16384, 2, 64, 256),
];

pub struct Workload {
    pub number: u64,
    nodes: Vec<Node>,
    /// The shapes of each phase, with their odds.
    phases: Vec<Vec<(Pod, u32)>>,
    /// The demand in percent of the GPUs: at the end, or throughout if pods depart.
    pub load: u32,
    pub has_departures: bool,
    pub has_restart: bool,
}

/// With departures, this many times the pods that run at once arrive.
pub const LIFETIMES: u32 = 4;

impl Workload {
    /// Any 120 numbers in a row have each fleet at each load, four times.
    pub fn new(number: u64) -> Self {
        let (random, at) = (&mut Rng::with_seed(number), usize::try_from(number).unwrap());
        let mut machines = MACHINES.to_vec();
        random.shuffle(&mut machines);
        let size = FLEETS[at % FLEETS.len()];
        machines.truncate(if random.bool() { 1 } else { random.usize(2..=3).min(size) });
        let node = |at: usize| {
            let (model, card, cards, cores, gib) = machines[at % machines.len()];
            let (name, card_memory) = (format!("node-{at:03}"), Some(card));
            let (millicores, memory_mib) = (cores * 1000, gib * 1024);
            Node { name, millicores, memory_mib, cards, card_memory, model: model.into() }
        };
        let nodes: Vec<_> = (0..size).map(node).collect();
        let phases = random.usize(1..=4);
        let phase = |_| {
            let count = if phases == 1 { random.usize(3..=8) } else { random.usize(1..=3) };
            let mut shapes: Vec<_> = (0..count).map(|_| gpu_shape(random, &nodes)).collect();
            shapes.extend((random.u32(..3) == 0).then(|| plain_shape(random)));
            shapes.into_iter().map(|it| (it, random.u32(1..=4))).collect()
        };
        let (phases, load) =
            ((0..phases).map(phase).collect(), LOADS[at / FLEETS.len() % LOADS.len()]);
        Self {
            number,
            nodes,
            phases,
            load,
            has_departures: at / 30 % 2 == 1,
            has_restart: random.bool(),
        }
    }

    pub fn nodes(&self) -> usize {
        self.nodes.len()
    }

    /// Each phase brings as much demand. Pods come alone, or as the replicas of a Deployment.
    pub fn trace(&self, random: &mut Rng) -> Trace {
        let mut trace = Trace::new(self.nodes.clone(), Vec::new());
        let lifetimes = if self.has_departures { LIFETIMES } else { 1 };
        let total = trace.capacity() * u64::from(self.load * lifetimes) / 100;
        let mut arrived = 0;
        for (done, shapes) in (1..).zip(&self.phases) {
            let bag: Vec<_> =
                shapes.iter().flat_map(|(pod, odds)| vec![pod; *odds as usize]).collect();
            let due = total * done / self.phases.len() as u64;
            while arrived < due {
                let pod = *random.choice(&bag).unwrap();
                let replicas = if random.u32(..4) == 0 { random.usize(2..=12) } else { 1 };
                for _ in 0..replicas {
                    if arrived < due {
                        arrived += trace.demand(pod);
                        trace.pods.push(pod.clone());
                    }
                }
            }
        }
        trace
    }
}

/// One that some node could take. It needs from a third of its part of that node's CPU and memory to a quarter more than it.
fn gpu_shape(random: &mut Rng, nodes: &[Node]) -> Pod {
    let node = random.choice(nodes).unwrap();
    let (card, percent) = (node.idle_card().memory, random.u32(5..=70));
    let (cards, card_memory, compute) = match random.u32(..10) {
        0..3 => (1, Some(card * percent / 100), 0),
        3..6 => (1, Some(card * percent / 100), 100 * random.u32(1..=6)),
        6..8 => (1, None, WHOLE),
        8 => (2.min(node.cards), None, WHOLE),
        _ => (node.cards, None, WHOLE),
    };
    let size = card_memory.map_or(100 * u64::from(cards), |_| percent.into());
    let mut part = |all: u64| {
        (all * size * random.u64(33..=125) / 10_000 / u64::from(node.cards)).min(all * 9 / 10)
    };
    let (millicores, memory_mib) = (part(node.millicores), part(node.memory_mib));
    let models = Vec::from_iter((random.u32(..5) == 0).then(|| node.model.clone()));
    Pod { name: String::new(), millicores, memory_mib, cards, card_memory, compute, models }
}

fn plain_shape(random: &mut Rng) -> Pod {
    let cores = random.u64(1..=8);
    let (millicores, memory_mib) = (cores * 1000, cores * 4096);
    let (name, card_memory, models) = Default::default();
    Pod { name, millicores, memory_mib, cards: 0, card_memory, compute: 0, models }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, nodes, phases, load, has_departures, has_restart } = self;
        let products = nodes.iter().map(|it| &it.model).collect::<std::collections::BTreeSet<_>>();
        let (nodes, products, phases) = (nodes.len(), products.len(), phases.len());
        write!(
            f,
            "{number}: {nodes} nodes of {products} products, {phases} phases, {load} % load"
        )?;
        let extras = [(has_departures, ", departures"), (has_restart, ", a restart")];
        extras.into_iter().filter(|it| *it.0).try_for_each(|it| f.write_str(it.1))
    }
}
