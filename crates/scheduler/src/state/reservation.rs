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
}

impl Waiter {
    pub(super) fn stage(&self) -> Option<&Stage> {
        self.reservation.as_ref().map(|reservation| &reservation.stage)
    }

    pub(super) fn is_nominated(&self) -> bool {
        matches!(self.stage(), Some(Stage::Nominated(_)))
    }
}
