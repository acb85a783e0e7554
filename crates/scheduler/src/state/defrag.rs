//! Moves pods, to start waiting ones or to empty cards.
//!
//! A move is an eviction. The new place is booked and recorded before that, and goes to the next
//! pod that the same controller makes.

use std::time::{Duration, Instant};

use aliquot_cluster::defrag::{Goal, Move, Moves, Outcome, Start};
use aliquot_cluster::object::abridged;
use aliquot_cluster::pod_state::PodRef;
use aliquot_model::{DeviceId, Holder, Host, QuotaScope, Request, Role, Uid};
use aliquot_placement::Placement;
use aliquot_placement::room::moves::{self, Hindrance, place_of};
use aliquot_placement::room::{Means, Room};
use itertools::Itertools;

use super::find_room::Reach;
use super::moves::UnderWay;
use super::reservation::{RESERVATION_LIFE, REST, Stage, Waiter};
use super::room::deserts;
use super::store::SchedulerState;

/// How long a place waits for the replacement, once the moved pod is gone.
const PLACE_LIFE: Duration = Duration::from_secs(120);
/// How often room is sought unasked, and for how many kinds of pod each time.
const SEARCH_PERIOD: Duration = Duration::from_secs(10);
const MOST_SEARCHES: usize = 4;
/// No pod is moved unasked for one that has only just come.
const LEAST_WAIT: Duration = Duration::from_secs(30);
const HOUR: Duration = Duration::from_secs(3600);

impl SchedulerState {
    /// Books the moves that reach the goal. The next actions make them.
    pub fn defrag(&mut self, goal: &Goal, now: Instant) -> Outcome {
        self.resume(now);
        self.cluster.learn();
        let outcome = self.reach(goal, now);
        self.keep_room_for_the_longest_waits(now);
        outcome
    }

    fn reach(&mut self, goal: &Goal, now: Instant) -> Outcome {
        let Goal::Empty { node, cards } = goal else {
            let (mut outcome, mut unhelped) = (Outcome::default(), Vec::new());
            for members in self.waiting_groups(|_| true) {
                let is_hopeless =
                    unhelped.iter().any(|other: &Vec<_>| self.is_alike(other, &members));
                match (!is_hopeless)
                    .then(|| self.find_room(&members, Reach::Known(None), Means::Move))
                {
                    Some(Ok(room)) if room.is_free() => {}
                    Some(Ok(room)) => self.move_for(&members, room, &mut outcome, now),
                    _ => unhelped.push(members),
                }
            }
            let names = unhelped
                .iter()
                .flatten()
                .filter_map(|uid| self.meta(uid))
                .map(|it| it.pod.to_string())
                .collect_vec();
            outcome.obstacles.extend(
                names.first().map(|_| format!("no moves would start {}, as the pods in the way have no other place, must not be moved, or are kept by disruption budgets", abridged(&names, 5))),
            );
            return outcome;
        };
        match self.empty(node, cards) {
            Ok(moves) => Outcome { moves: self.book_moves(moves, None, now), ..Outcome::default() },
            Err(obstacle) => Outcome { obstacles: vec![obstacle], ..Outcome::default() },
        }
    }

    fn empty(&mut self, node: &str, cards: &[DeviceId]) -> Result<Vec<moves::Move>, String> {
        let account = self.cluster.node(node).filter(|it| it.has_inventory());
        let devices = account.ok_or_else(|| format!("{node} is no node with GPUs"))?.devices();
        let is_meant = |it: &&aliquot_model::Device| {
            cards.is_empty() || cards.iter().any(|id| it.answers_to(id))
        };
        let cards = devices.filter(is_meant).map(|it| it.id.clone()).collect_vec();
        self.keep_no_room();
        let mut cluster = std::mem::take(&mut self.cluster);
        let may_stay = |uid: &Uid| self.meta(uid).is_some_and(|it| it.is_daemon);
        let found = moves::empty(
            &mut cluster,
            (node, &cards),
            (&self.view(&[], false), self.policy),
            may_stay,
        );
        self.cluster = cluster;
        found.map_err(|(uid, hindrance)| {
            let Some(meta) = self.meta(&uid) else { return "a pod is being moved there; try again later".to_owned() };
            let why = match hindrance {
                Hindrance::NotMovable if self.waiters.contains_key(&uid) => "is being placed there; try again later",
                Hindrance::NotMovable => "must not be moved; docs/teams.md says which pods may be",
                Hindrance::Budget => "has a disruption budget that allows too few evictions now",
                Hindrance::NoPlace if self.moves.movable.get(&uid).is_some_and(|it| it.mobility.is_tied) => {
                    "has no other place on its node, which its volumes, affinities or devices may tie it to"
                }
                Hindrance::NoPlace => "has no place elsewhere",
            };
            format!("{} {why}", meta.pod)
        })
    }

    /// The pods and gangs that wait with no room in sight, the most deserving first.
    fn waiting_groups(&self, is_meant: impl Fn(&Waiter) -> bool) -> Vec<Vec<Uid>> {
        let waiting = self.waiters.iter().filter(|(uid, it)| {
            self.is_parked(uid, it)
                && matches!(it.stage(), None | Some(Stage::Kept))
                && !it.is_unheard
                && is_meant(it)
        });
        let waiting = waiting.sorted_by_key(|(_, it)| deserts(&it.pending.meta));
        let firsts = waiting.unique_by(|(uid, _)| self.gang_awaited_by(uid).ok_or(*uid));
        firsts.filter_map(|(uid, _)| self.group_of(uid)).collect()
    }

    fn is_alike(&self, one: &[Uid], other: &[Uid]) -> bool {
        let shape = |uid| {
            self.waiters
                .get(uid)
                .map(|it| (&it.pending.request, &it.pending.selection, &it.ruled_out))
        };
        one.iter().map(shape).eq(other.iter().map(shape))
    }

    fn move_for(&mut self, members: &[Uid], mut room: Room, outcome: &mut Outcome, now: Instant) {
        self.keep_no_room();
        let start = |(uid, seat): (&Uid, &aliquot_placement::room::Seat)| {
            Some(Start { pod: self.meta(uid)?.pod.clone(), node: seat.placement.node.clone() })
        };
        outcome.starts.extend(members.iter().zip(&room.seats).filter_map(start));
        outcome.moves.extend(self.book_moves(
            std::mem::take(&mut room.moves),
            members.first(),
            now,
        ));
        match members.first().and_then(|it| self.gang_awaited_by(it)) {
            Some(gang) => self.open_round(&gang, members, (room, Means::Move), now),
            None => self.keep(members, (room, Means::Move), now),
        }
    }

    fn book_moves(
        &mut self,
        moves: Vec<moves::Move>,
        beneficiary: Option<&Uid>,
        now: Instant,
    ) -> Vec<Move> {
        let book = |(uid, placement): moves::Move| {
            let (meta, movable) = self.holders.get(&uid).zip(self.moves.movable.get(&uid))?;
            let (holder, Host { millicores, memory }) =
                (placement.holder(&movable.request), movable.request.host);
            let entry = Move {
                pod: meta.pod.clone(),
                controller: meta.controller.clone()?,
                from: self.cluster.holder(&uid)?.0.to_owned(),
                to: placement.node,
                assignment: placement.assignment,
                millicores,
                host_memory: memory,
                beneficiary: beneficiary.cloned(),
            };
            self.keep_place(entry.clone(), holder, now + RESERVATION_LIFE);
            Some(entry)
        };
        moves.into_iter().filter_map(book).collect()
    }

    fn keep_place(&mut self, entry: Move, holder: Holder, due: Instant) {
        self.cluster.hold(&place_of(&entry.pod.uid), &entry.to, holder);
        self.moves
            .under_way
            .insert(entry.pod.uid.clone(), UnderWay { entry, is_begun: false, due });
        self.moves.rests_until = None;
    }

    /// The first that a leader sees has the moves of the leader before it.
    pub fn observe_moves(&mut self, record: Moves, now: Instant) {
        if self.moves.on_record.replace(record.clone()).is_none() {
            self.follow_moves(record, now);
        }
    }

    /// Takes another replica's moves in place of any others.
    pub(super) fn follow_moves(&mut self, record: Moves, now: Instant) {
        self.moves
            .under_way
            .keys()
            .cloned()
            .collect_vec()
            .iter()
            .for_each(|pod| self.end_move(pod));
        for entry in record.moves {
            let host = Host { millicores: entry.millicores, memory: entry.host_memory };
            let scope =
                QuotaScope { namespace: entry.pod.namespace.clone(), ..QuotaScope::default() };
            let containers =
                entry.assignment.containers.keys().map(|name| (name.as_str(), Role::App));
            let holder = Holder::pod(
                &entry.assignment,
                containers,
                &Request { scope, host, ..Request::default() },
            );
            self.keep_place(entry, holder, now + PLACE_LIFE);
        }
    }

    fn is_staying(&self, pod: &Uid) -> bool {
        self.holders.get(pod).is_some_and(|it| !it.is_leaving)
    }

    fn end_move(&mut self, pod: &Uid) {
        self.moves.under_way.remove(pod);
        self.roomier.add(self.cluster.release(&place_of(pod)));
    }

    /// Without this pod's move, the others that are yet to be made for the same goal are in vain.
    pub(super) fn call_off_moves_with(&mut self, pod: &Uid) {
        let Some(goal) = self.moves.under_way.get(pod).map(|it| it.entry.beneficiary.clone())
        else {
            return;
        };
        let same = self
            .moves
            .under_way
            .iter()
            .filter(|(uid, it)| it.entry.beneficiary == goal && self.is_staying(uid));
        for uid in same.map(|(uid, _)| uid.clone()).collect_vec() {
            self.end_move(&uid);
        }
    }

    /// The moves whose places a waiting pod may take.
    pub(super) fn moves_replaced_by(&self, uid: &Uid) -> Vec<Uid> {
        let controller = self.meta(uid).and_then(|it| it.controller.as_ref());
        let moves =
            self.moves.under_way.iter().filter(|(_, it)| Some(&it.entry.controller) == controller);
        moves
            .filter(|(pod, it)| it.is_begun || !self.is_staying(pod))
            .map(|(pod, _)| pod.clone())
            .collect()
    }

    /// Gives a moved pod's replacement the place that was kept for it, or else any other.
    pub(super) fn take_over_place(
        &mut self,
        uid: &Uid,
        candidates: &[&str],
        now: Instant,
    ) -> Option<String> {
        let to = |pod: Uid| Some((self.moves.under_way.get(&pod)?.entry.to.clone(), pod));
        let places = self.moves_replaced_by(uid).into_iter().filter_map(to);
        let (to, pod) = places.min_by_key(|(to, _)| !candidates.contains(&to.as_str()))?;
        let assignment = self.moves.under_way.get(&pod)?.entry.assignment.clone();
        let (own, placement) = (
            Some(to.as_str()).filter(|to| candidates.contains(to)),
            Placement { node: to.clone(), assignment },
        );
        let node = self.without_reservations(&[place_of(&pod)], |state| {
            if own.is_some()
                && state.waiters.get(uid)?.reservation.is_none()
                && state.confirm(uid, placement, now)
            {
                return Some(to.clone());
            }
            state.reserve_first_on(uid, own, candidates, now)
        })?;
        self.end_move(&pod);
        Some(node)
    }

    /// The record to write, and the pods to evict after that.
    pub(super) fn tend_moves(&mut self, now: Instant) -> Option<(Moves, Vec<PodRef>)> {
        let (mut victims, mut is_ready) = (Vec::new(), true);
        for pod in self.moves.under_way.keys().cloned().collect_vec() {
            let is_staying = self.is_staying(&pod);
            let beneficiary =
                self.moves.under_way.get(&pod).and_then(|it| it.entry.beneficiary.as_ref());
            let is_clear = !is_staying || beneficiary.is_none_or(|it| self.may_evict_for(it));
            let Some(UnderWay { entry, due, is_begun }) = self.moves.under_way.get_mut(&pod) else {
                continue;
            };
            if self.leaving.contains(&pod) {
                *due = now + PLACE_LIFE;
            }
            let beneficiary = entry
                .beneficiary
                .as_ref()
                .map(|it| self.waiters.get(it).filter(|it| it.is_nominated()));
            if *due <= now || is_staying && !*is_begun && matches!(beneficiary, Some(None)) {
                self.end_move(&pod);
            } else if is_staying && is_clear && !matches!(beneficiary, Some(None)) {
                is_ready &= beneficiary.flatten().is_none_or(Waiter::is_on_record);
                victims.push(entry.pod.clone());
            }
        }
        let record = self.moves.record();
        let is_written =
            self.moves.on_record.as_ref().map_or(record.moves.is_empty(), |it| *it == record);
        if !is_ready || is_written && victims.is_empty() || self.moves.rests_until > Some(now) {
            return None;
        }
        self.moves.rests_until = Some(now + REST);
        for victim in &victims {
            self.moves.under_way.entry(victim.uid.clone()).and_modify(|it| {
                if !std::mem::replace(&mut it.is_begun, true) {
                    it.due = now + PLACE_LIFE;
                }
            });
        }
        Some((record, victims))
    }

    /// Within the configured rate. What is not used is saved up for an hour.
    pub(super) fn defrag_unasked(&mut self, now: Instant) {
        let Some(each) = HOUR.checked_div(self.teams.moves_per_hour) else { return };
        // A new leader cannot know what the last has spent, and so begins with nothing.
        let spent_until = self.moves.spent_until.get_or_insert(now);
        *spent_until = now.checked_sub(HOUR).map_or(*spent_until, |it| it.max(*spent_until));
        let mut spent_until = *spent_until;
        if spent_until + each > now || self.moves.searches_again > Some(now) {
            return;
        }
        self.moves.searches_again = Some(now + SEARCH_PERIOD);
        let groups =
            self.waiting_groups(|it| it.waits_since + LEAST_WAIT <= now && it.moves_again <= now);
        let mut unhelped = Vec::<Vec<Uid>>::new();
        let is_nearly_full = moves::is_nearly_full(&self.cluster);
        for members in groups {
            let requests =
                members.iter().filter_map(|uid| Some(&self.waiters.get(uid)?.pending.request));
            let is_hopeless = unhelped.iter().any(|other| self.is_alike(other, &members))
                || is_nearly_full && !moves::is_large(requests);
            if !is_hopeless && unhelped.len() == MOST_SEARCHES {
                break;
            }
            let room = (!is_hopeless)
                .then(|| self.find_room(&members, Reach::Known(None), Means::Move).ok())
                .flatten();
            let cost = |it: &Room| each * u32::try_from(it.moves.len()).unwrap_or(u32::MAX);
            match room.filter(|it| !it.moves.is_empty() && cost(it) <= HOUR) {
                // The allowance is saved up for it, or pods that need fewer moves would always go first.
                Some(room) if spent_until + cost(&room) > now => break,
                Some(room) => {
                    spent_until += cost(&room);
                    self.move_for(&members, room, &mut Outcome::default(), now);
                    self.keep_room_for_the_longest_waits(now);
                }
                None => {
                    for uid in &members {
                        self.waiters
                            .entry(uid.clone())
                            .and_modify(|it| it.moves_again = now + 6 * SEARCH_PERIOD);
                    }
                    unhelped.extend((!is_hopeless).then_some(members));
                }
            }
        }
        self.moves.spent_until = Some(spent_until);
    }
}
