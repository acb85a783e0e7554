//! A pod that waits, and the room that is kept for it until the API server shows its assignment.

use std::time::{Duration, Instant};

use aliquot_cluster::pod_state::PendingPod;
use aliquot_model::Uid;
use aliquot_placement::{Placement, Unfit};

/// How long a filter's reservation waits for its bind. After that, bind picks again.
pub(crate) const RESERVATION_LIFE: Duration = Duration::from_secs(30);

/// The API server gives up on a request after a minute, so by now a write has landed or never will.
pub(crate) const WRITE_SETTLED: Duration = Duration::from_secs(90);

#[derive(Debug, PartialEq, Eq)]
pub enum Stage {
    /// Its room is still held by these pods, and is kept from all others meanwhile.
    Nominated(Vec<Uid>),
    Reserved,
    /// From here on, only the API server can say that the share is free.
    Sent,
}

#[derive(Debug)]
pub struct Reservation {
    pub(super) placement: Placement,
    pub(super) stage: Stage,
    pub(super) due: Instant,
}

#[derive(Debug)]
pub struct Waiter {
    pub(super) pending: PendingPod,
    pub(super) reservation: Option<Reservation>,
    /// When the watch last showed it, or filter first did.
    pub(super) seen: Instant,
    /// No action is done for it before then.
    pub(super) rests_until: Instant,
    /// Why it has no cards, as it was last told.
    pub(super) told: Option<String>,
    /// The reason that stands for all the nodes that are too full, and since when.
    pub(super) nearest: Option<(Unfit, Instant)>,
    /// Whether its nomination was made in spite of a disruption budget.
    pub(super) breaks_budgets: bool,
    /// The node whose room it did not take, for as long as its status still names that node.
    pub(super) abandoned: Option<String>,
}

impl Waiter {
    pub(super) fn stage(&self) -> Option<&Stage> {
        self.reservation.as_ref().map(|reservation| &reservation.stage)
    }

    /// The node that its status names, unless it has given that one up.
    pub(super) fn nominated_node(&self) -> Option<&String> {
        self.pending.nomination.node().filter(|node| Some(*node) != self.abandoned.as_ref())
    }

    /// Whether its status names a node that keeps no room for it. One that kube-scheduler has
    /// named is left to stand, as the watch may not show its victims leaving yet.
    pub(super) fn has_stale_nomination(&self) -> bool {
        let (named, own) = (self.pending.nomination.node(), &self.pending.nomination.condition);
        self.reservation.is_none()
            && named.is_some()
            && (named == own.as_ref() || named == self.abandoned.as_ref())
    }

    pub(super) fn is_nominated(&self) -> bool {
        matches!(self.stage(), Some(Stage::Nominated(_)))
    }
}
