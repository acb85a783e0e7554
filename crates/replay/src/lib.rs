//! Runs a trace of pods through the scheduler's own placement, or through a baseline to compare with.
//!
//! Aliquot's policies see each pod only when it arrives.

mod baseline;
mod own;
pub mod plot;
mod run;
pub mod trace;

use std::fmt;
use std::str::FromStr;

pub use run::{Churn, Outcome, arrivals, churn, write_placements};
use trace::{Node, Pod};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    Headroom,
    /// The same, with the pods that ask for no GPU left to kube-scheduler.
    HeadroomGpusOnly,
    Binpack,
    Spread,
    /// Fragmentation gradient descent, by Weng et al. It is told the whole mix in advance.
    Fgd,
    /// Over CPU and GPU, as in the same paper.
    BestFit,
}

impl Policy {
    /// Those that place every pod, and so can be compared.
    pub const ALL: [Self; 5] =
        [Self::Headroom, Self::Binpack, Self::Spread, Self::Fgd, Self::BestFit];

    pub fn name(self) -> &'static str {
        match self {
            Self::Headroom => "headroom",
            Self::HeadroomGpusOnly => "headroom-gpus-only",
            Self::Binpack => "binpack",
            Self::Spread => "spread",
            Self::Fgd => "fgd",
            Self::BestFit => "best-fit",
        }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Policy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut all = Self::ALL.into_iter().chain([Self::HeadroomGpusOnly]);
        let names: Vec<_> = all.clone().map(Self::name).collect();
        all.find(|it| it.name() == text).ok_or_else(|| format!("write one of {}", names.join(", ")))
    }
}

/// A node, and cards of it, by their positions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seating {
    pub node: usize,
    pub cards: Vec<usize>,
}

/// What is still free on a node.
#[derive(Clone)]
struct Free {
    millicores: u64,
    memory_mib: u64,
    /// In thousandths.
    cards: Vec<u32>,
    /// It rises with each change.
    version: u64,
}

impl Free {
    fn of(node: &Node) -> Self {
        let cards = vec![trace::WHOLE; node.cards as usize];
        Self { millicores: node.millicores, memory_mib: node.memory_mib, cards, version: 0 }
    }

    fn has_host_for(&self, pod: &Pod) -> bool {
        pod.millicores <= self.millicores && pod.memory_mib <= self.memory_mib
    }

    fn take(&mut self, pod: &Pod, cards: &[usize]) {
        self.version += 1;
        self.millicores -= pod.millicores;
        self.memory_mib -= pod.memory_mib;
        cards.iter().for_each(|card| self.cards[*card] -= pod.share);
    }

    fn give_back(&mut self, pod: &Pod, cards: &[usize]) {
        self.version += 1;
        self.millicores += pod.millicores;
        self.memory_mib += pod.memory_mib;
        cards.iter().for_each(|card| self.cards[*card] += pod.share);
    }
}

trait Chooser {
    /// The pod is then taken to be there. `arrival` counts from 0.
    fn choose(&mut self, arrival: usize, pod: &Pod, free: &[Free]) -> Option<Seating>;
    fn depart(&mut self, arrival: usize);
}
