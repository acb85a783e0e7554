//! The pods that kube-scheduler has yet to try for the first time, in the order in which it will.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use aliquot_model::Uid;

/// With no call for this long, kube-scheduler is not working through its queue.
const IDLE_AFTER: Duration = Duration::from_secs(1);

/// By priority, and then by arrival. Its watch and ours show the pods in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Turn(Reverse<i32>, u64);

/// Which pods are given a head start.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lookahead {
    /// In a smaller cluster, the write costs more than it does to filter every node.
    pub fewest_nodes: usize,
    /// So many pods at the front would be tried before a write had landed.
    pub lead: usize,
    /// Room is reserved for no more pods than this.
    pub reach: usize,
}

impl Default for Lookahead {
    fn default() -> Self {
        Self { fewest_nodes: 500, lead: 32, reach: 128 }
    }
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    pub lookahead: Lookahead,
    pods: BTreeMap<Turn, Uid>,
    arrivals: u64,
    moved_at: Option<Instant>,
    /// For the pods of each controller, how many more head starts kube-scheduler has taken than refused.
    pub guesses: HashMap<Option<Uid>, i64>,
}

impl Queue {
    pub fn join(&mut self, uid: &Uid, priority: i32) -> Turn {
        self.arrivals += 1;
        let turn = Turn(Reverse(priority), self.arrivals);
        self.pods.insert(turn, uid.clone());
        turn
    }

    /// The pods before this one have had their turns too, though they may not have got as far as filter.
    pub fn advance_past(&mut self, turn: Turn, now: Instant) {
        while let Some(first) = self.pods.first_entry().filter(|it| *it.key() <= turn) {
            first.remove();
        }
        self.moved_at = Some(now);
    }

    pub fn retain(&mut self, mut is_queued: impl FnMut(&Uid) -> bool) {
        self.pods.retain(|_, uid| is_queued(uid));
        if self.pods.is_empty() {
            self.guesses.clear();
        }
    }

    pub fn is_moving(&self, now: Instant) -> bool {
        self.moved_at.is_some_and(|it| now < it + IDLE_AFTER)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Uid> {
        self.pods.values()
    }
}
