//! Which waiting pods are worth another try. kube-scheduler cannot see room appear in our books.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::{Ledger, PodRef, Stage, Standing, Waiter};
use crate::books::{Freed, PodUid};

/// Where room may have appeared.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Room {
    pub(super) nodes: BTreeSet<String>,
    /// The namespaces whose quotas have more left, which is room on every node.
    pub(super) quotas: BTreeSet<String>,
    /// Whether a pod that may preempt has other choices than before, on any node.
    pub(super) has_more_victims: bool,
    /// The pods that have lost a nomination. They have let all other room pass meanwhile.
    pub(super) disappointed: BTreeSet<PodUid>,
}

impl Room {
    pub(super) fn add(&mut self, freed: Option<Freed>) {
        if let Some(Freed { node, quota }) = freed {
            self.nodes.insert(node);
            self.quotas.extend(quota);
        }
    }
}

/// The pods to offer the room that has appeared, most deserving first.
#[derive(Debug, Default)]
pub struct RetryRound {
    pub room: Room,
    pub pods: Vec<PodRef>,
}

pub(super) fn most_deserving_first(mut pods: Vec<&Standing>) -> Vec<PodRef> {
    pods.sort_by_key(|each| (Reverse(each.priority), each.created, &each.pod.name));
    pods.into_iter().map(|each| each.pod.clone()).collect()
}

impl Ledger {
    /// Takes the room that has appeared since the last round.
    pub fn retry_round(&mut self) -> RetryRound {
        let room = std::mem::take(&mut self.roomier);
        if room == Room::default() {
            return RetryRound::default();
        }
        let parked = self.waiters.iter().filter(|(uid, Waiter { applicant, .. })| {
            applicant.parked && !applicant.is_foreign && !self.strays.contains_key(uid)
        });
        let pods = most_deserving_first(parked.map(|(_, it)| &it.applicant.standing).collect());
        RetryRound { room, pods }
    }

    /// Whether the pod still waits, and fits in `room` now or can make room there.
    pub fn would_fit(&self, uid: &PodUid, room: &Room) -> bool {
        let Some(Waiter { applicant, promise, .. }) = self.waiters.get(uid) else { return false };
        if room.disappointed.contains(uid) {
            return true;
        }
        if let Some(promise) = promise {
            return matches!(promise.stage, Stage::Nominated(_))
                && room.nodes.contains(&promise.placement.node)
                && self.awaited_by(uid).is_empty();
        }
        let nodes = |is_anywhere: bool| -> Vec<&str> {
            match is_anywhere || room.quotas.contains(&applicant.request.tenant.namespace) {
                true => self.books.nodes().map(|(name, _)| name).collect(),
                false => room.nodes.iter().map(String::as_str).collect(),
            }
        };
        let mut placer = self.placer(&applicant.request);
        self.books_of(nodes(false), applicant).any(|(_, book)| placer.fits(book))
            || self.can_preempt(applicant)
                && self
                    .cheapest(applicant, self.books_of(nodes(room.has_more_victims), applicant), 0)
                    .is_some()
    }
}
