//! Keeps freed room for the pods and gangs that have waited longest, so that small pods cannot starve them.
//!
//! Each is booked on top of pods that are left to end by themselves.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use aliquot_model::Uid;
use aliquot_placement::room::{Means, Room, Seat};

use super::find_room::Reach;
use super::reservation::{RESERVATION_LIFE, Reservation, Stage, Waiter};
use super::room::deserts;
use super::store::{LongWait, SchedulerState};

/// Room that is kept stands idle. With fewer, small pods refill what the next in line will need.
const MOST_SERVED: usize = 3;
/// How many are looked at in one go. The others' turn comes a moment later.
const MOST_TURNS: usize = 32;
/// For one that would not fit however many pods ended, or that kube-scheduler does not take.
const POSTPONEMENT: Duration = Duration::from_secs(600);
/// After a search that failed, as that has gone through every node.
const SEARCH_PAUSE: Duration = Duration::from_secs(1);
/// In multiples of the patience. Room that comes no nearer is given up after one, or after this
/// many if all the pods in the way run to completion. Other pods then have it for a while.
const LONGEST_STALL: u32 = 72;
const REST_FACTOR: u32 = 3;

impl SchedulerState {
    /// Those at the head of the line have their pick, in order, before any other pod is offered room.
    pub(super) fn keep_room_for_the_longest_waits(&mut self, now: Instant) {
        let Some(patience) = self.teams.patience() else { return };
        let lapsed = self.long_waits.iter().filter(|it| it.due <= now);
        let lapsed: Vec<_> = lapsed.flat_map(|it| it.members.clone()).collect();
        self.postpone(&lapsed, now + patience * REST_FACTOR);
        let may_search = self.waits_rest_until.is_none_or(|until| until <= now);
        let standing = |uid: &Uid| self.meta(uid).map(deserts);
        let last = self.long_waits.get(MOST_SERVED - 1).and_then(|it| it.members.first());
        let is_ahead =
            |next: Uid| may_search && last.is_none_or(|last| standing(&next) < standing(last));
        if lapsed.is_empty()
            && self.are_long_waits_intact()
            && self.roomier.nodes.is_empty()
            && !self.next_in_line(patience, now).is_some_and(is_ahead)
        {
            return;
        }
        let before = self.keep_no_room();
        for _ in 0..MOST_TURNS {
            let Some(next) =
                self.next_in_line(patience, now).filter(|_| self.long_waits.len() < MOST_SERVED)
            else {
                return;
            };
            let earlier = before.iter().find(|it| it.members.contains(&next));
            if earlier.is_some() || self.waits_rest_until.is_none_or(|until| until <= now) {
                self.serve(&next, earlier, patience, now);
            } else {
                self.postpone(&self.with_its_gang(&next), now + SEARCH_PAUSE);
            }
        }
    }

    /// Whether no pod has started in its kept room, or lost it, since room was last shared out.
    pub(super) fn are_long_waits_intact(&self) -> bool {
        self.kept_for().len() == self.long_waits.iter().map(|it| it.members.len()).sum::<usize>()
    }

    fn next_in_line(&self, patience: Duration, now: Instant) -> Option<Uid> {
        let is_overdue = |(uid, it): &(&Uid, &Waiter)| {
            it.waits_since + patience <= now
                && it.postponed_until <= now
                && it.reservation.is_none()
                && self.is_parked(uid, it)
                && !it.is_unheard
                && !self.gangs.of(uid).is_some_and(|gang| {
                    self.long_waits
                        .iter()
                        .flat_map(|it| it.members.first())
                        .any(|it| gang.unbound.contains_key(it))
                })
        };
        let overdue = self.waiters.iter().filter(is_overdue);
        overdue.min_by_key(|(_, it)| deserts(&it.pending.meta)).map(|(uid, _)| uid.clone())
    }

    fn with_its_gang(&self, uid: &Uid) -> Vec<Uid> {
        self.gangs
            .of(uid)
            .into_iter()
            .flat_map(|it| it.unbound.keys())
            .chain([uid])
            .cloned()
            .collect()
    }

    fn serve(&mut self, first: &Uid, earlier: Option<&LongWait>, patience: Duration, now: Instant) {
        let Some(members) = self.group_of(first).filter(|it| !it.is_empty()) else {
            return self.postpone(&self.with_its_gang(first), now + RESERVATION_LIFE);
        };
        // Only where pods have left, or room was kept, can a better place have come up.
        let freed: BTreeSet<_> = self.roomier.nodes.clone();
        let freed: Vec<_> = freed.iter().map(String::as_str).collect();
        let nearby = earlier
            .and_then(|_| self.find_room(&members, Reach::Known(Some(&freed)), Means::Wait).ok());
        match nearby.or_else(|| self.find_room(&members, Reach::Known(None), Means::Wait).ok()) {
            Some(room) if room.is_free() => self.start_in(&members, room, now),
            Some(room) => self.keep_while_pods_end(members, room, earlier, patience, now),
            None => {
                let shape = |uid: &Uid| {
                    self.waiters.get(uid).map(|it| (&it.pending.request, &it.pending.selection))
                };
                let is_alike = |uid: &&Uid| {
                    members.len() == 1
                        && !self.gangs.of.contains_key(uid)
                        && shape(uid) == shape(first)
                };
                let alike =
                    self.waiters.keys().filter(is_alike).cloned().chain(self.with_its_gang(first));
                self.postpone(&Vec::from_iter(alike), now + POSTPONEMENT);
                self.waits_rest_until = Some(now + SEARCH_PAUSE);
            }
        }
    }

    fn start_in(&mut self, members: &[Uid], room: Room, now: Instant) {
        self.postpone(members, now + POSTPONEMENT);
        if let Some(gang) = members.first().and_then(|it| self.gang_awaited_by(it)) {
            return self.open_round(&gang, members, (room, Means::Free), now);
        }
        for (uid, Seat { placement, .. }) in members.iter().zip(room.seats) {
            self.book(
                uid,
                Reservation { placement, stage: Stage::Reserved, due: now + RESERVATION_LIFE },
            );
            self.called.insert(uid.clone());
        }
    }

    fn keep_while_pods_end(
        &mut self,
        members: Vec<Uid>,
        room: Room,
        earlier: Option<&LongWait>,
        patience: Duration,
        now: Instant,
    ) {
        let has_no_end = room.victims.iter().any(|uid| self.meta(uid).is_some_and(|it| !it.ends));
        let stalled = earlier.filter(|it| room.victims.len() >= it.in_the_way);
        let limit = now + patience * if has_no_end { 1 } else { LONGEST_STALL };
        let due = stalled.map_or(limit, |it| it.due.min(limit));
        for (uid, seat) in members.iter().zip(room.seats) {
            self.book(uid, Reservation { placement: seat.placement, stage: Stage::Kept, due });
        }
        self.long_waits.push(LongWait {
            members,
            in_the_way: stalled.map_or(room.victims.len(), |it| it.in_the_way),
            due,
        });
    }

    /// Returns those for which some was kept.
    pub(super) fn keep_no_room(&mut self) -> Vec<LongWait> {
        self.kept_for().iter().for_each(|uid| self.withdraw(uid));
        std::mem::take(&mut self.long_waits)
    }

    fn postpone(&mut self, pods: &[Uid], until: Instant) {
        for uid in pods {
            self.waiters.entry(uid.clone()).and_modify(|it| it.postponed_until = until);
        }
    }
}
