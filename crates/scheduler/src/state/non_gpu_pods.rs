//! Pods with no GPU, which strand cards by taking their node's CPU and memory.

use std::time::Instant;

use aliquot_model::{NodeAccount, Request, Uid};

use super::reservation::RESERVATION_LIFE;
use super::reserve::among;
use super::store::SchedulerState;

impl SchedulerState {
    /// Those of `candidates` on which the pod strands the least. It is never refused them all.
    pub fn steer(
        &mut self,
        uid: &Uid,
        request: &Request,
        candidates: &[&str],
        now: Instant,
    ) -> Vec<String> {
        if self.steered.insert(uid.clone(), now + RESERVATION_LIFE).is_some() {
            self.cluster.set_non_gpu_pod(uid, None);
        }
        let has_cards =
            |node: &str| self.cluster.node(node).is_some_and(NodeAccount::has_inventory);
        let without_cards: Vec<_> =
            candidates.iter().filter(|it| !has_cards(it)).map(ToString::to_string).collect();
        if !without_cards.is_empty() {
            return without_cards;
        }
        self.cluster.learn();
        let Some(placement) = self.placer(request).best(among(candidates)) else {
            return candidates.iter().map(ToString::to_string).collect();
        };
        self.cluster.set_non_gpu_pod(uid, Some((placement.node.clone(), request.host)));
        vec![placement.node]
    }

    /// Whether filter has lately found that the pod asks for no GPU.
    pub fn is_steered(&self, uid: &Uid) -> bool {
        self.steered.contains_key(uid)
    }

    /// Forgets those that the watch has not shown on a node.
    pub(super) fn sweep_non_gpu_pods(&mut self, now: Instant) {
        for (uid, _) in self.steered.extract_if(|_, until| *until <= now) {
            self.cluster.set_non_gpu_pod(&uid, None);
        }
    }
}
