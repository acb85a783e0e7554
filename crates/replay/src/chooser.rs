//! What every policy is given, and what it answers.

use crate::trace::{Amount, Node, Pod, WHOLE};

/// A node, and cards of it, by their positions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seating {
    pub node: usize,
    pub cards: Vec<usize>,
}

/// What is still free on a node.
#[derive(Clone)]
pub struct Free<'a> {
    pub node: &'a Node,
    pub millicores: u64,
    pub memory_mib: u64,
    pub cards: Vec<Amount>,
    /// It rises with each change.
    pub version: u64,
}

impl<'a> Free<'a> {
    pub fn of(node: &'a Node) -> Self {
        let cards = vec![node.idle_card(); node.cards as usize];
        Self { node, millicores: node.millicores, memory_mib: node.memory_mib, cards, version: 0 }
    }

    pub fn has_host_for(&self, pod: &Pod) -> bool {
        pod.millicores <= self.millicores && pod.memory_mib <= self.memory_mib
    }

    /// By Aliquot's rules: all the compute is had only alone, and leaves none for a share that names none.
    pub fn has_room(&self, card: Amount, pod: &Pod) -> bool {
        let Amount { memory, compute } = pod.amount_on(self.node);
        let is_open = compute < WHOLE || card == self.node.idle_card();
        is_open && memory <= card.memory && compute.max(1) <= card.compute
    }

    pub fn take(&mut self, pod: &Pod, cards: &[usize]) {
        let amount = pod.amount_on(self.node);
        self.version += 1;
        self.millicores -= pod.millicores;
        self.memory_mib -= pod.memory_mib;
        for card in cards {
            self.cards[*card].memory -= amount.memory;
            self.cards[*card].compute -= amount.compute;
        }
    }

    pub fn give_back(&mut self, pod: &Pod, cards: &[usize]) {
        let amount = pod.amount_on(self.node);
        self.version += 1;
        self.millicores += pod.millicores;
        self.memory_mib += pod.memory_mib;
        for card in cards {
            self.cards[*card].memory += amount.memory;
            self.cards[*card].compute += amount.compute;
        }
    }
}

/// Pods go by their `arrival`, which counts from 0.
pub trait Chooser {
    /// The pod is then taken to be there.
    fn choose(&mut self, arrival: usize, pod: &Pod, free: &[Free]) -> Option<Seating>;

    /// For a pod that found no room: a seating once other pods have moved, and where each of them goes.
    fn defrag(&mut self, _arrival: usize, _pod: &Pod) -> Option<(Seating, Vec<(usize, Seating)>)> {
        None
    }

    /// kube-scheduler has placed a pod with no GPU.
    fn observe(&mut self, _arrival: usize, _pod: &Pod, _node: &Node) {}

    fn depart(&mut self, _arrival: usize) {}

    /// It forgets all but the pods that are there.
    fn restart(&mut self) {}
}
