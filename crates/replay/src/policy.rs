//! The policies that can be replayed.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy)]
pub struct Contender {
    pub policy: Policy,
    /// Whether kube-scheduler spreads the pods that ask for no GPU, as in a default install.
    pub gpus_only: bool,
    /// Whether pods are moved for one that finds no room.
    pub defrags: bool,
}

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
    /// As kube-scheduler allocates claims: the least allocated node, and its first cards with room.
    FirstFit,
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
            Self::FirstFit => "first-fit",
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
        let mut all = Self::ALL.into_iter().chain([Self::FirstFit, Self::HeadroomGpusOnly]);
        let names: Vec<_> = all.clone().map(Self::name).collect();
        all.find(|it| it.name() == text).ok_or_else(|| format!("write one of {}", names.join(", ")))
    }
}
