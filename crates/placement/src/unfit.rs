//! Why a request does not fit. Users read these in pod events, so each gives its numbers.

use aliquot_model::request::constraints::{GROUP_POLICY, MODE, NUMA_BIND};
use aliquot_model::{Blocked, Compute, Mib, Mode, Profile};

use crate::quota::OverQuota;
use crate::search::cards::MAX_CONTAINERS;

/// Why one card cannot take one share.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CardUnfit {
    #[error("is unavailable: {reason}")]
    Unhealthy { reason: String },
    #[error("is in {mode} mode")]
    Mode { mode: Mode },
    #[error("is changing its mode, and takes no pods until that is done")]
    Draining,
    #[error(
        "is cut into MIG instances, which a pod gets by their resource names or with the annotation {MODE}: mig"
    )]
    Cut,
    #[error("is cut into MIG instances until their pods end")]
    CutForNow,
    #[error("is in use with MIG off, and can be cut only once it is idle")]
    Uncut,
    #[error("has no MIG profile that large")]
    Profile,
    #[error("has {free} of its {all} memory slices free, and no place for {} {profile}", if *.is_further { "a further" } else { "a" })]
    Slices { free: u32, all: u32, profile: Profile, is_further: bool },
    #[error("can have only {limit} × {profile}, and has that")]
    Limit { limit: u8, profile: Profile },
    #[error("has {free} of memory free, of {size}")]
    Memory { free: Mib, size: Mib },
    #[error(
        "has {free} of memory free, of {size}, as processes that Aliquot did not place use {foreign}"
    )]
    Foreign { free: Mib, size: Mib, foreign: Mib },
    #[error("has {free} of its compute free")]
    Compute { free: Compute },
    #[error("is in use, so its compute cannot be had alone")]
    InUse,
    #[error("is kept for one pod alone, by its mutex policy")]
    Kept,
    #[error("has a pod of the same group, which {GROUP_POLICY} rules out")]
    Sibling,
    #[error("has no free slot, of {slots}")]
    Slots { slots: u32 },
}

/// Why a node cannot take a pod.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    #[error(transparent)]
    Blocked(Blocked),
    #[error("node has no {kind}")]
    NoCards { kind: String },
    #[error("container {container:?} needs {want} distinct cards, node has {have}")]
    TooFewCards { container: String, want: usize, have: usize },
    #[error(
        "container {container:?} needs {want} MIG instances, and the node's cards can have only {have} of that size"
    )]
    TooFewInstances { container: String, want: usize, have: usize },
    #[error(
        "container {container:?} needs {want} of the node's {have} cards, and {lists} leaves it {left}"
    )]
    Unselected { container: String, want: usize, left: usize, have: usize, lists: String },
    #[error(
        "container {container:?} needs {want} cards of one NUMA node for {NUMA_BIND}, and at most {most} have room"
    )]
    Numa { container: String, want: usize, most: usize },
    #[error("{0}")]
    Quota(OverQuota),
    #[error("container {container:?} needs {need}, but {} {nearest}", next_card(*.fitting))]
    NoRoom { container: String, need: String, fitting: usize, nearest: CardUnfit },
    #[error(
        "each container fits alone, but the cards lack the memory, compute or slots for all together"
    )]
    Together,
    #[error(
        "each container fits alone, but the search for a way to fit them all gave up; split the pod"
    )]
    GaveUp,
    #[error("a pod can have at most {MAX_CONTAINERS} containers with GPUs; split it")]
    Crowd,
}

pub(crate) fn next_card(fitting: usize) -> String {
    match fitting {
        0 => "the nearest card".to_owned(),
        _ => format!("only {fitting} can give that, and the next card"),
    }
}

/// The kinds of unfit reason, by the names under which the scheduler counts them.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Cause {
    Memory,
    Compute,
    Slots,
    Cards,
    Selection,
    Health,
    Quota,
    Node,
    Request,
}

impl Unfit {
    /// For a node that other pods have left too full: the higher, the nearer the pod is to fitting.
    pub fn nearness(&self) -> Option<(usize, u8, u64)> {
        match self {
            Self::Together => Some((usize::MAX, 0, 0)),
            Self::NoRoom { fitting, nearest, .. } => match nearest {
                CardUnfit::Memory { free, .. } | CardUnfit::Foreign { free, .. } => {
                    Some((*fitting, 0, free.0))
                }
                CardUnfit::CutForNow | CardUnfit::Uncut | CardUnfit::Limit { .. } => {
                    Some((*fitting, 0, 0))
                }
                CardUnfit::Slices { free, .. } => Some((*fitting, 0, (*free).into())),
                CardUnfit::Compute { free } => Some((*fitting, 1, free.0.into())),
                CardUnfit::InUse | CardUnfit::Kept | CardUnfit::Slots { .. } => {
                    Some((*fitting, 2, 0))
                }
                _ => None,
            },
            _ => None,
        }
    }

    /// `None` for a node with no such cards, which most clusters have for every pod.
    pub fn cause(&self) -> Option<Cause> {
        Some(match self {
            Self::NoCards { .. } => return None,
            Self::Blocked(_) => Cause::Node,
            Self::TooFewCards { .. } | Self::TooFewInstances { .. } | Self::Together => {
                Cause::Cards
            }
            Self::Unselected { .. } | Self::Numa { .. } => Cause::Selection,
            Self::Crowd | Self::GaveUp => Cause::Request,
            Self::Quota(_) => Cause::Quota,
            Self::NoRoom { nearest, .. } => match nearest {
                CardUnfit::Unhealthy { .. } => Cause::Health,
                CardUnfit::Mode { .. }
                | CardUnfit::Draining
                | CardUnfit::Cut
                | CardUnfit::Sibling => Cause::Selection,
                CardUnfit::CutForNow | CardUnfit::Uncut | CardUnfit::Limit { .. } => Cause::Cards,
                CardUnfit::Memory { .. }
                | CardUnfit::Foreign { .. }
                | CardUnfit::Profile
                | CardUnfit::Slices { .. } => Cause::Memory,
                CardUnfit::Compute { .. } | CardUnfit::InUse | CardUnfit::Kept => Cause::Compute,
                CardUnfit::Slots { .. } => Cause::Slots,
            },
        })
    }
}
