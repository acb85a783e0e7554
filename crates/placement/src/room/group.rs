//! What a search for room is told.

use aliquot_model::{NodeAccount, Policy, Request, Uid};

use super::node::Budget;
use crate::state::ClusterState;

/// How room may be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Means {
    /// Only what is free now.
    Free,
    /// Also what is kept for a long wait of lower priority.
    Overtake,
    /// Also what is kept for any long wait, and the room of the pods that are on their way out.
    Leaving,
    /// By evicting pods of lower priority, and idle ones.
    Preempt,
    /// Also by evicting borrowers, for a group that stays within its namespace's guarantee.
    Reclaim,
    /// By waiting for pods to end by themselves.
    Wait,
    /// By moving pods to other cards.
    Move,
}

impl Means {
    /// How a group may have others evicted, the stronger way first. It `outranks` if any pod has a lower priority, or is idle.
    pub fn of<'a>(
        cluster: &ClusterState,
        mut requests: impl Iterator<Item = &'a Request> + Clone,
        outranks: bool,
    ) -> Vec<Self> {
        let is_owed = requests.clone().any(|it| !it.is_empty())
            && requests.all(|it| cluster.is_guaranteed(it));
        is_owed
            .then_some(Self::Reclaim)
            .into_iter()
            .chain(outranks.then_some(Self::Preempt))
            .collect()
    }
}

pub struct Member<'a> {
    pub uid: &'a Uid,
    pub request: &'a Request,
    /// Equal for members that have the same request and the same open nodes.
    pub shape: usize,
    /// Whether it shares no node with another member of its shape.
    pub is_solitary: bool,
}

pub struct Group<'a> {
    pub members: Vec<Member<'a>>,
    /// The lowest of its members'.
    pub priority: i32,
    /// The cluster's.
    pub policy: Policy,
    /// Whether a node would take the member at this position, if it had room.
    pub is_open: &'a dyn Fn(usize, &str, &NodeAccount) -> bool,
    /// The only nodes to look at.
    pub nodes: Option<&'a [&'a str]>,
    /// If not, kube-scheduler has found that the open nodes have the CPU and memory.
    pub counts_host: bool,
    /// The nodes that have other members of its gang.
    pub anchors: Vec<&'a str>,
    /// A node's value for each label of the topology, the closest first.
    pub domains: &'a dyn Fn(&str) -> Vec<Option<&'a str>>,
}

/// What decides whether a holder may leave.
#[derive(Clone, Copy, Debug, Default)]
pub struct Resident {
    pub priority: i32,
    pub created: i64,
    /// Its deletion has begun.
    pub is_leaving: bool,
    /// It is not bound yet, so its room can be taken from it with no eviction.
    pub is_reserved: bool,
    /// It is so reserved only because it has waited long.
    pub is_kept: bool,
    /// It is about to be evicted, for another pod.
    pub is_doomed: bool,
    /// Its eviction has failed, and is not tried again for a while.
    pub is_spared: bool,
    /// Its eviction counts as a breach, whatever its budgets allow.
    pub is_guarded: bool,
    /// It has been idle for as long as it allows, and so gives way to any pod.
    pub is_idle: bool,
    /// Whether it runs to completion, as a Job's pod does.
    pub ends: bool,
    /// In seconds.
    pub has_run_for: u32,
}

impl Resident {
    pub fn is_staying(&self) -> bool {
        !self.is_leaving && !self.is_reserved && !self.is_doomed
    }
}

/// A pod that its controller would make again.
#[derive(Clone, Copy)]
pub struct Mover<'a> {
    pub request: &'a Request,
    /// Equal for movers that have the same request and the same open nodes.
    pub shape: usize,
    /// Whether only its own node is known to suit it.
    pub is_tied: bool,
}

/// What only the caller knows of the pods that hold cards.
pub trait Residents {
    /// `None` for a holder that nothing can make leave.
    fn resident(&self, uid: &Uid) -> Option<Resident>;

    fn budgets(&self, _pod: &Uid) -> Vec<&Budget> {
        Vec::new()
    }

    /// A number that tells the pod's gang from all others.
    fn gang(&self, _pod: &Uid) -> Option<usize> {
        None
    }

    /// The bound members of the pod's gang, and how many of them it takes to be of any use.
    fn members(&self, _pod: &Uid) -> Option<(Vec<&Uid>, usize)> {
        None
    }

    /// The holders that are not sure to stay, or to come.
    fn passing(&self) -> Vec<Uid> {
        Vec::new()
    }

    fn mover(&self, _pod: &Uid) -> Option<Mover<'_>> {
        None
    }

    /// Whether `node` would take the mover's replacement, if it had room.
    fn may_move(&self, _pod: &Uid, _node: &str) -> bool {
        false
    }
}
