//! Running pods that ask for other sizes, and what must hold of their caps.

use std::collections::BTreeMap;

use aliquot_cluster::elastic::ResizeState;
use aliquot_model::{Role, Uid, Wish};
use aliquot_usage::CardLimit;
use fastrand::Rng;

use super::cluster::{Cluster, Pod};

impl Cluster {
    /// A pod asks for any size for one container, whatever it asked for before, or stops asking.
    pub fn ask_for_any_size(&mut self, random: &mut Rng) {
        let placed = self.pods.iter().filter(|(_, it)| it.assignment.is_some() && !it.is_inherited);
        let Some((uid, pod)) = random.choice(Vec::from_iter(placed)) else { return };
        let (name, _) = random.choice(Vec::from_iter(pod.pending.request.containers())).unwrap();
        let compute = random.choice(["", "", "compute=0", "compute=20", "compute=70"]).unwrap();
        let wish = format!("{name}: memory={} {compute}", random.u64(1..12)).trim().to_owned();
        let (uid, wish) = (uid.clone(), (random.u8(..10) > 0).then_some(wish));
        self.edit(&uid, |it| it.wish = wish);
    }

    /// Those that Aliquot has started, with their pods and their caps.
    fn running(&self) -> impl Iterator<Item = (&Uid, &Pod, &str, &[CardLimit])> {
        let pods = self.pods.iter().filter(|(_, it)| it.has_started && !it.is_inherited);
        pods.flat_map(|(uid, pod)| {
            let node = &self.nodes[pod.node.as_deref().unwrap()];
            let apps = pod.pending.request.containers().filter(|it| it.1 == Role::App);
            apps.map(move |(name, _)| {
                (uid, pod, name, &node.files[node.token(uid, name).unwrap()].cards[..])
            })
        })
    }

    /// Added up with none of the product's code.
    pub fn flaw_of_caps(&self) -> Option<String> {
        let mut sums = BTreeMap::<(&str, &str), (u64, u32)>::new();
        let mut add = |node, id, memory, compute| {
            let sum = sums.entry((node, id)).or_default();
            *sum = (sum.0 + memory, sum.1 + compute);
        };
        for (uid, pod, name, caps) in self.running() {
            for (cap, grant) in caps.iter().zip(&pod.assignment.as_ref()?.containers[name]) {
                let (memory, compute) = (cap.memory_mib, cap.compute_thousandths);
                if memory > grant.share.memory.0 || compute > grant.share.compute.0 {
                    return Some(format!("{uid} has a cap above its booking: {cap:?}, {grant:?}"));
                }
                add(pod.node.as_deref()?, &cap.id, memory, compute);
            }
        }
        for (name, node) in &self.nodes {
            let files = node.terminating.iter().filter_map(|it| node.files.get(&it.0));
            for cap in files.flat_map(|it| &it.cards) {
                add(name, &cap.id, cap.memory_mib, cap.compute_thousandths);
            }
            let is_over = |(token, used): &(_, &u64)| {
                node.files.get(token).is_some_and(|it| **used > it.cards[0].memory_mib)
            };
            if let Some((token, _)) = node.used.iter().map(|it| (it.0.clone(), it.1)).find(is_over)
            {
                return Some(format!("{token:?} has a cap below what it uses"));
            }
        }
        let size = |node: &str, id: &str| {
            self.nodes[node].inventory.devices.iter().find(|it| it.id.0 == id).unwrap().memory.0
        };
        let over = sums.iter().find(|((node, id), it)| it.0 > size(node, id) || it.1 > 1000);
        over.map(|(card, _)| format!("the caps on {card:?} add up to more than it has"))
    }

    /// Once all has settled, each wish has its answer, and the answer is true.
    pub fn flaw_of_answers(&self) -> Option<String> {
        self.running().find_map(|(uid, pod, name, caps)| {
            let (asked, status) = (pod.wish.as_ref()?, pod.status.as_ref());
            let memory = asked.parse::<Wish>().unwrap().0.get(name)?.memory?;
            let is_right = status.is_some_and(|it| match it.state {
                _ if it.asked != *asked => false,
                ResizeState::Applying => false,
                ResizeState::Done => caps.iter().all(|it| it.memory_mib == memory.0),
                ResizeState::Deferred | ResizeState::Refused => !it.reason.is_empty(),
            });
            (!is_right).then(|| format!("{uid} asks for {asked}, and has {status:?} and {caps:?}"))
        })
    }
}
