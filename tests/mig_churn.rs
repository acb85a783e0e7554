//! How much of 32 A100s stays busy while MIG pods come and go. A pod that finds no place is lost.
#![allow(clippy::unwrap_used, clippy::print_stdout)]

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use aliquot_model::fixtures::{a100_slicing, a100s, app, instances, mig};
use aliquot_model::{MigProfile, Mode, Place, Policy, Request, Uid};
use aliquot_placement::room::{self, Group, Means, Member, Mover, Resident, Residents, moves};
use aliquot_placement::{ClusterState, Placement, Placer};

const NODES: usize = 4;
const CARDS_A_NODE: usize = 8;
const SLICES: f64 = (NODES * CARDS_A_NODE * 8) as f64;
const PODS: usize = 20_000;
/// The fleet starts empty, so these are not measured.
const WARM_UP: usize = 2_000;
const SEEDS: RangeInclusive<u64> = 1..=5;

const LOADS: [f64; 2] = [100.0, 110.0];

const PROFILES: [&str; 5] = ["1g.5gb", "2g.10gb", "3g.20gb", "4g.20gb", "7g.40gb"];
const MIXES: [(&str, [usize; 5]); 3] =
    [("Even", [1, 1, 1, 1, 1]), ("Small", [8, 6, 3, 2, 1]), ("Large", [1, 2, 6, 5, 6])];

trait Scheduler {
    /// Whether the pod has a place. `kind` is its position in [`PROFILES`].
    fn place(&mut self, pod: usize, kind: usize) -> bool;
    fn end(&mut self, pod: usize);
    fn moves(&self) -> usize {
        0
    }
}

/// HAMi 2.10's rule: the emptiest or the fullest card, and there the highest start for a 1g or a
/// 3g, and the lowest for the others.
struct Hami {
    is_binpack: bool,
    profiles: [MigProfile; 5],
    cards: Vec<BTreeMap<usize, Place>>,
}

impl Scheduler for Hami {
    fn place(&mut self, pod: usize, kind: usize) -> bool {
        let open = self.cards.iter_mut().filter_map(|card| {
            let taken: Vec<_> = card.values().copied().collect();
            let mut free = self.profiles[kind].free_places(&taken);
            let place = if matches!(kind, 0 | 2) { free.last() } else { free.next() }?;
            Some((taken.iter().map(|it| i32::from(it.slices)).sum::<i32>(), place, card))
        });
        let best = open.min_by_key(|(used, ..)| if self.is_binpack { -used } else { *used });
        best.map(|(_, place, card)| card.insert(pod, place)).is_some()
    }

    fn end(&mut self, pod: usize) {
        self.cards.iter_mut().for_each(|card| _ = card.remove(&pod));
    }
}

/// Any pod may be moved, at once.
struct Running {
    requests: [Request; 5],
    kinds: BTreeMap<Uid, usize>,
}

impl Residents for Running {
    fn resident(&self, uid: &Uid) -> Option<Resident> {
        self.kinds.contains_key(uid).then(Resident::default)
    }

    fn mover(&self, pod: &Uid) -> Option<Mover<'_>> {
        let shape = *self.kinds.get(pod)?;
        Some(Mover { request: &self.requests[shape], shape, is_tied: false })
    }

    fn may_move(&self, _: &Uid, _: &str) -> bool {
        true
    }
}

struct Aliquot {
    defragments: bool,
    cluster: ClusterState,
    running: Running,
    moves: usize,
}

fn uid(pod: usize) -> Uid {
    Uid(pod.to_string().into())
}

impl Aliquot {
    fn new(defragments: bool) -> Self {
        let mut cluster = ClusterState::default();
        (0..NODES).for_each(|at| {
            _ = cluster.set_inventory(&at.to_string(), Ok(a100s(CARDS_A_NODE, Mode::Mig)))
        });
        let running =
            Running { requests: PROFILES.map(|it| app(instances(it, 1))), kinds: BTreeMap::new() };
        Self { defragments, cluster, running, moves: 0 }
    }

    fn make_room(&mut self, uid: &Uid, request: &Request) -> Option<Placement> {
        if !self.defragments
            || !moves::is_large([request].into_iter()) && moves::is_nearly_full(&self.cluster)
        {
            return None;
        }
        let group = Group {
            members: vec![Member { uid, request, shape: 0, is_solitary: false }],
            priority: 0,
            policy: Policy::default(),
            is_open: &|_, _, _| true,
            nodes: None,
            counts_host: false,
            anchors: Vec::new(),
            domains: &|_| Vec::new(),
        };
        let mut room = room::find(&mut self.cluster, &group, &self.running, Means::Move).ok()?;
        for (moved, placement) in room.moves {
            self.cluster.hold(
                &moved,
                &placement.node,
                placement.holder(self.running.mover(&moved)?.request),
            );
            self.moves += 1;
        }
        Some(room.seats.pop()?.placement)
    }
}

impl Scheduler for Aliquot {
    fn place(&mut self, pod: usize, kind: usize) -> bool {
        let (uid, request) = (uid(pod), self.running.requests[kind].clone());
        self.cluster.note((pod.try_into().unwrap(), uid.clone()), &request);
        let free = Placer::new(&request, Policy::default(), &self.cluster).best(|_| true);
        let Some(placement) = free.or_else(|| self.make_room(&uid, &request)) else { return false };
        self.cluster.hold(&uid, &placement.node, placement.holder(&request));
        assert!(!self.cluster.node(&placement.node).unwrap().is_overbooked_by(&uid, |_| false));
        self.running.kinds.insert(uid, kind).is_none()
    }

    fn end(&mut self, pod: usize) {
        self.cluster.release(&uid(pod));
        self.running.kinds.remove(&uid(pod));
    }

    fn moves(&self) -> usize {
        self.moves
    }
}

fn profiles() -> [MigProfile; 5] {
    PROFILES.map(|it| a100_slicing().profile(mig(it)).unwrap().clone())
}

/// The percent of the slices that are busy, and the moves for each 100 pods. Pods come at random, at
/// `load` percent of the rate that would just fill the fleet, and last for a random time.
fn churn(mut scheduler: Box<dyn Scheduler>, mix: [usize; 5], load: f64, seed: u64) -> [f64; 2] {
    let (mut random, sizes) =
        (fastrand::Rng::with_seed(seed), profiles().map(|it| f64::from(it.slices)));
    let kinds: Vec<_> =
        mix.iter().enumerate().flat_map(|(kind, count)| vec![kind; *count]).collect();
    let mean_size = kinds.iter().map(|it| sizes[*it]).sum::<f64>() / kinds.len() as f64;
    let (mut now, mut running, mut busy) = (0.0, Vec::<(f64, usize, f64)>::new(), 0.0);
    for pod in 0..PODS {
        let [gap, life] = [(); 2].map(|()| -(1.0 - random.f64()).ln());
        let kind = kinds[random.usize(..kinds.len())];
        now += gap * mean_size / SLICES * 100.0 / load;
        running.extract_if(.., |it| it.0 <= now).for_each(|(_, pod, _)| scheduler.end(pod));
        busy += running.iter().filter(|_| pod >= WARM_UP).map(|it| it.2).sum::<f64>();
        running.extend(scheduler.place(pod, kind).then_some((now + life, pod, sizes[kind])));
    }
    [
        100.0 * busy / (PODS - WARM_UP) as f64 / SLICES,
        100.0 * scheduler.moves() as f64 / PODS as f64,
    ]
}

fn main() {
    let hami = |is_binpack| Hami {
        is_binpack,
        profiles: profiles(),
        cards: vec![BTreeMap::new(); NODES * CARDS_A_NODE],
    };
    println!(
        "| Mix and load | HAMi's rule | With binpack | Aliquot | With moves | Moves for each 100 pods |"
    );
    for (load, (name, mix)) in LOADS.into_iter().flat_map(|load| MIXES.map(|it| (load, it))) {
        let mean = |new: &dyn Fn() -> Box<dyn Scheduler>| {
            let runs: Vec<_> = SEEDS.map(|seed| churn(new(), mix, load, seed)).collect();
            [0, 1].map(|at| runs.iter().map(|it| it[at]).sum::<f64>() / runs.len() as f64)
        };
        let [spread, binpack] = [false, true].map(|it| mean(&|| Box::new(hami(it)))[0]);
        let [[own, _], [moved, moves]] =
            [false, true].map(|it| mean(&|| Box::new(Aliquot::new(it))));
        println!(
            "| {name}, {load} % | {spread:.1} | {binpack:.1} | {own:.1} | {moved:.1} | {moves:.1} |"
        );
    }
}
