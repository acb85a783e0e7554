//! The dialects as their peers ship them.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use aliquot_model::{Compute, Mib, Vendor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    Hami,
    Volcano,
    Tkestack,
}

/// Which amounts mean one card when the count is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CountImpliedBy {
    Nothing,
    Memory,
    AnyAmount,
}

#[derive(Clone, Debug)]
pub(super) struct Dialect {
    pub peer: Peer,
    pub vendor: Vendor,
    /// The one resource of the dialect that the kubelet counts, and calls the agent for.
    pub count: String,
    /// Whether the count is in hundredths of a card, and so gives the compute too.
    pub counts_hundredths: bool,
    pub count_implied_by: CountImpliedBy,
    pub memory: String,
    /// In MiB.
    pub memory_unit: NonZeroU32,
    /// The memory of a request that names none, if not the whole card's.
    pub default_memory: Option<Mib>,
    pub percent: Option<String>,
    /// Which counts when both memory and a percentage are given.
    pub percent_wins: bool,
    pub compute: Option<String>,
    /// Compute outside this range is refused. Within it, more than 100 is cut to 100.
    pub compute_percents: RangeInclusive<u128>,
    /// The compute of a request for part of the memory that names none.
    pub default_compute: Compute,
    pub priority: Option<String>,
    /// Whether a pod's shares all go on one card.
    pub one_card_per_pod: bool,
}

const TKESTACK_BLOCK: NonZeroU32 = NonZeroU32::MIN.saturating_add(255);

pub(super) fn stock() -> Vec<Dialect> {
    let row = |peer, count: &str, memory: &str| Dialect {
        peer,
        vendor: Vendor::Nvidia,
        count: count.into(),
        counts_hundredths: false,
        count_implied_by: CountImpliedBy::Nothing,
        memory: memory.into(),
        memory_unit: NonZeroU32::MIN,
        default_memory: None,
        percent: None,
        percent_wins: false,
        compute: None,
        compute_percents: 0..=100,
        default_compute: Compute::NONE,
        priority: None,
        one_card_per_pod: false,
    };
    vec![
        Dialect {
            count_implied_by: CountImpliedBy::AnyAmount,
            percent: Some("nvidia.com/gpumem-percentage".into()),
            compute: Some("nvidia.com/gpucores".into()),
            compute_percents: 0..=u128::MAX,
            priority: Some("nvidia.com/priority".into()),
            ..row(Peer::Hami, "nvidia.com/gpu", "nvidia.com/gpumem")
        },
        Dialect {
            vendor: Vendor::Amd,
            compute: Some("amd.com/gpucores".into()),
            compute_percents: 1..=100,
            default_compute: Compute::WHOLE,
            ..row(Peer::Hami, "amd.com/gpu", "amd.com/gpumem")
        },
        Dialect {
            count_implied_by: CountImpliedBy::Memory,
            percent: Some("volcano.sh/vgpu-memory-percentage".into()),
            percent_wins: true,
            compute: Some("volcano.sh/vgpu-cores".into()),
            ..row(Peer::Volcano, "volcano.sh/vgpu-number", "volcano.sh/vgpu-memory")
        },
        Dialect {
            count_implied_by: CountImpliedBy::Memory,
            one_card_per_pod: true,
            ..row(Peer::Volcano, "volcano.sh/gpu-number", "volcano.sh/gpu-memory")
        },
        Dialect {
            counts_hundredths: true,
            memory_unit: TKESTACK_BLOCK,
            ..row(Peer::Tkestack, "tencent.com/vcuda-core", "tencent.com/vcuda-memory")
        },
    ]
}

impl Dialect {
    /// The count comes first.
    pub fn resources(&self) -> impl Iterator<Item = &str> + Clone {
        let optional = [&self.percent, &self.compute, &self.priority].into_iter().flatten();
        [&self.count, &self.memory].into_iter().chain(optional).map(String::as_str)
    }

    pub fn resources_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let optional = [&mut self.percent, &mut self.compute, &mut self.priority];
        [&mut self.count, &mut self.memory].into_iter().chain(optional.into_iter().flatten())
    }

    pub fn percent_of_compute(&self) -> Option<&str> {
        self.compute.as_deref().or(self.counts_hundredths.then_some(&self.count))
    }
}
