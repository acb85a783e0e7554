//! A pod that waits, and the room that is kept for it until the API server shows its assignment.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use aliquot_cluster::pod_state::PendingPod;
use aliquot_model::{Holder, Request, Uid};
use aliquot_placement::{Placement, Unfit};

use super::queue::Turn;

/// How long a filter's reservation waits for its bind. After that, bind picks again.
pub(crate) const RESERVATION_LIFE: Duration = Duration::from_secs(30);

/// The API server gives up on a request after a minute, so by now a write has landed or never will.
pub(crate) const WRITE_SETTLED: Duration = Duration::from_secs(90);

/// How long a pod is left alone after the API server has refused to evict it.
pub(super) const REPRIEVE: Duration = Duration::from_secs(30);

/// Time for the watch to show what an action did.
pub(super) const REST: Duration = Duration::from_secs(2);

/// How old the numbers in a reason may be.
pub(super) const REASON_LIFE: Duration = Duration::from_secs(300);

#[derive(Debug, PartialEq, Eq)]
pub enum Stage {
    /// It has waited longest, and its room is kept as the pods there end by themselves.
    Kept,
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

impl Reservation {
    /// Room that is only kept spends no quota, or it would keep the namespace's other pods from theirs.
    pub(super) fn holder(&self, request: &Request) -> Holder {
        let holder = self.placement.holder(request);
        if self.stage == Stage::Kept {
            Holder { charge: Default::default(), ..holder }
        } else {
            holder
        }
    }
}

#[derive(Debug)]
pub struct Waiter {
    pub(super) pending: PendingPod,
    pub(super) reservation: Option<Reservation>,
    /// Its place in kube-scheduler's queue, until its first try.
    pub(super) turn: Option<Turn>,
    /// The node that its status names only to spare kube-scheduler the others.
    pub(super) head_start: Option<String>,
    /// When the watch last showed it, or filter first did.
    pub(super) seen: Instant,
    /// Whether the watch has shown it as unschedulable.
    pub(super) is_seen_parked: bool,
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
    /// The pods that are to be evicted for its nomination, and for those of its gang.
    pub(super) victims: Vec<Uid>,
    /// Whether its namespace's guarantee entitles it to their room.
    pub(super) reclaims: bool,
    pub(super) waits_since: Instant,
    /// No freed room is kept for it before then.
    pub(super) postponed_until: Instant,
    /// No pods are moved for it unasked before then.
    pub(super) moves_again: Instant,
    /// The nodes that kube-scheduler last left out for no reason that the state can see.
    pub(super) ruled_out: Option<BTreeSet<String>>,
    /// Whether it did not come for its room, and has not come to filter since.
    pub(super) is_unheard: bool,
    /// Whether pods have left for it in vain. More are then evicted only where kube-scheduler agrees.
    pub(super) was_let_down: bool,
}

impl Waiter {
    pub(super) fn new(pending: PendingPod, now: Instant) -> Self {
        Self {
            waits_since: now.checked_sub(pending.waited).unwrap_or(now),
            pending,
            reservation: None,
            turn: None,
            head_start: None,
            seen: now,
            is_seen_parked: false,
            rests_until: now,
            told: None,
            nearest: None,
            breaks_budgets: false,
            abandoned: None,
            victims: Vec::new(),
            reclaims: false,
            postponed_until: now,
            moves_again: now,
            ruled_out: None,
            is_unheard: false,
            was_let_down: false,
        }
    }

    /// It has not come for room that was ready.
    pub(super) fn doubt(&mut self, has_made_room: bool) {
        self.is_unheard = true;
        self.was_let_down |= has_made_room;
    }

    pub(super) fn is_queued(&self) -> bool {
        self.turn.is_some()
    }

    /// Returns whether it had one. The node is then taken out of its status.
    pub(super) fn lose_head_start(&mut self) -> bool {
        self.head_start.take().map(|node| self.abandoned = Some(node)).is_some()
    }

    /// Whether its status tells the next leader of its reservation's node.
    pub(super) fn is_on_record(&self) -> bool {
        self.reservation.as_ref().is_some_and(|it| {
            self.pending.nomination.condition.as_ref() == Some(&it.placement.node)
        })
    }

    /// Whether it is booked on top of other pods.
    pub(super) fn awaits_others(&self) -> bool {
        matches!(self.stage(), Some(Stage::Nominated(_) | Stage::Kept))
    }
    pub(super) fn stage(&self) -> Option<&Stage> {
        self.reservation.as_ref().map(|reservation| &reservation.stage)
    }

    /// The node that its status names, unless it has given that one up.
    pub(super) fn nominated_node(&self) -> Option<&String> {
        let is_void =
            |node| [&self.abandoned, &self.head_start].iter().any(|it| it.as_ref() == Some(node));
        self.pending.nomination.node().filter(|node| !is_void(*node))
    }

    /// Whether its status names a node that keeps no room for it. One that kube-scheduler has
    /// named is left to stand, as the watch may not show its victims leaving yet.
    pub(super) fn has_stale_nomination(&self) -> bool {
        let (named, own) = (self.pending.nomination.node(), &self.pending.nomination.condition);
        matches!(self.stage(), None | Some(Stage::Kept))
            && named.is_some()
            && (named == own.as_ref() || named == self.abandoned.as_ref())
    }

    pub(super) fn is_nominated(&self) -> bool {
        matches!(self.stage(), Some(Stage::Nominated(_)))
    }
}
