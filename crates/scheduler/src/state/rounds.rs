//! Starts a gang whole, or not at all.
//!
//! Room is found for all its members at once, so two gangs cannot each hold a part. kube-scheduler
//! then checks each member against its node, and no Binding is sent until it has accepted them all.

use std::time::{Duration, Instant};

use aliquot_model::Uid;
use aliquot_placement::room::{Means, Room, Shortfall};

use super::find_room::Reach;
use super::gang::{GangKey, Phase, Round};
use super::rejection::Rejection;
use super::reservation::{REASON_LIFE, RESERVATION_LIFE, Stage};
use super::store::SchedulerState;

/// kube-scheduler tries every member again whenever anything changes.
const SEARCH_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_REST: Duration = Duration::from_secs(64);

impl SchedulerState {
    /// The node for a member of the gang `key`.
    pub(super) fn filter_member(
        &mut self,
        (uid, key): (&Uid, &GangKey),
        (candidates, is_probe): (&[&str], bool),
        now: Instant,
    ) -> Result<String, Vec<Rejection>> {
        self.note_offered(uid, candidates, is_probe);
        self.start_gang(key, false, now);
        let round = self.gangs.round_of(uid).map(|round| round.phase);
        let planned = self
            .waiters
            .get(uid)
            .and_then(|it| Some(it.reservation.as_ref()?.placement.node.clone()));
        if matches!(round, Some(Phase::Gathering | Phase::Binding)) {
            let own = planned.as_deref().filter(|node| candidates.contains(node));
            // The call that follows a probe has the other nodes.
            if own.is_some() || !is_probe {
                match self.reserve_first_on(uid, own, candidates, now) {
                    Some(node) => return Ok(node),
                    None => self.fail_round(key, now),
                }
            }
        }
        self.waiters.entry(uid.clone()).and_modify(|it| it.pending.parked = true);
        let waits = self.why_gang_waits(key);
        let refusal = |node: &&str| match round == Some(Phase::MakingRoom)
            && planned.as_deref() == Some(node)
        {
            true => Rejection::Nominated,
            false => waits.clone(),
        };
        Err(candidates.iter().map(refusal).collect())
    }

    fn why_gang_waits(&self, key: &GangKey) -> Rejection {
        let gang = self.gangs.all.get(key);
        let reason = match gang.and_then(|it| it.round.as_ref()).map(|it| it.phase) {
            Some(Phase::MakingRoom) => "room is being made for it".to_owned(),
            Some(_) => "other members go first".to_owned(),
            None => self
                .quorum(key)
                .err()
                .or_else(|| Some(gang?.reason.clone()?.0))
                .unwrap_or_else(|| {
                    "kube-scheduler did not accept every member, and it is tried again".to_owned()
                }),
        };
        Rejection::Gang { name: key.1.clone(), reason }
    }

    /// For people: how the gang of a waiting pod stands now. `None` if the pod can start by itself.
    pub fn explain_gang(&mut self, uid: &Uid) -> Option<(String, Result<(), String>)> {
        let key = self.gang_awaited_by(uid)?;
        let existing = self.gangs.all.get(&key).and_then(|gang| self.census(gang).ok());
        let verdict = match existing.filter(|it| it.waiting.len() < it.needed) {
            Some(it) => Err(format!(
                "only {} of its {} members exist",
                it.size - it.needed + it.waiting.len(),
                it.size
            )),
            None => self.quorum(&key).and_then(|(members, needed)| {
                let room = self.find_room(&members[..needed], Reach::Known(None), Means::Free);
                room.map(drop).map_err(|it| self.spell_shortfall(&key, it))
            }),
        };
        Some((key.1.clone(), verdict))
    }

    /// The members that are bound already count as fitting.
    fn spell_shortfall(&self, key: &GangKey, shortfall: Shortfall) -> String {
        let size = self.gangs.all.get(key).and_then(|gang| gang.size().ok()).unwrap_or(0);
        Shortfall { members: size.max(shortfall.members), ..shortfall }.to_string()
    }

    /// Opens a round, if room can be had. Unless `has_news`, a search is not repeated at once.
    pub(super) fn start_gang(&mut self, key: &GangKey, has_news: bool, now: Instant) {
        let Some(gang) = self.gangs.all.get_mut(key).filter(|gang| gang.round.is_none()) else {
            return;
        };
        let is_recent = gang.searched_at.is_some_and(|at| now < at + SEARCH_PAUSE);
        gang.is_due = gang.rests_until > Some(now) || is_recent && !has_news;
        if gang.is_due {
            return;
        }
        let is_hopeful = gang.failures == 0;
        let Some((all, needed)) = self.quorum(key).ok().filter(|(_, needed)| *needed > 0) else {
            return;
        };
        self.cluster.learn();
        let (members, anywhere) = (&all[..needed], Reach::Known(None));
        // Those beyond its size come along if they fit, so that they too are close.
        if all.len() > needed
            && is_hopeful
            && let Ok(room) = self.find_room(&all, anywhere, Means::Free)
        {
            return self.open_round(key, &all, (room, Means::Free), now);
        }
        let shortfall = match self.find_room(members, anywhere, Means::Free) {
            Ok(room) => return self.open_round(key, members, (room, Means::Free), now),
            Err(shortfall) => shortfall,
        };
        let had_room_made = members
            .iter()
            .filter_map(|uid| self.waiters.get(uid))
            .any(|it| it.nominated_node().is_some());
        // A member that is made again can wait for the room of the one that it replaces.
        let is_half = self
            .gangs
            .all
            .get(key)
            .and_then(|gang| self.census(gang).ok())
            .is_some_and(|it| it.is_half);
        let resumed = (had_room_made || is_half)
            .then(|| self.find_room(members, anywhere, Means::Leaving).ok())
            .flatten();
        if let Some(found) =
            resumed.map(|it| (it, Means::Leaving)).or_else(|| self.find_victims(members, anywhere))
        {
            return self.open_round(key, members, found, now);
        }
        let (unplaced, reason) = (shortfall.unplaced.clone(), self.spell_shortfall(key, shortfall));
        let Some(gang) = self.gangs.all.get_mut(key) else { return };
        gang.reason.take_if(|(_, since)| *since + REASON_LIFE <= now);
        gang.reason.get_or_insert((reason, now));
        (gang.searched_at, gang.unplaced) = (Some(now), unplaced);
    }

    pub(super) fn open_round(
        &mut self,
        key: &GangKey,
        members: &[Uid],
        found: (Room, Means),
        now: Instant,
    ) {
        let has_made_room = !found.0.is_free();
        self.keep(members, found, now);
        let Some(gang) = self.gangs.all.get_mut(key) else { return };
        let (members, arrived, due) =
            (members.iter().cloned().collect(), Default::default(), now + RESERVATION_LIFE);
        gang.round = Some(Round { members, arrived, phase: Phase::MakingRoom, has_made_room, due });
        (gang.reason, gang.searched_at, gang.unplaced) = (None, Some(now), Vec::new());
        self.gather(key, now);
    }

    /// Calls the members, once their room is free.
    fn gather(&mut self, key: &GangKey, now: Instant) {
        let round = self.gangs.all.get(key).and_then(|gang| gang.round.as_ref());
        let is_free = |it: &&Round| {
            it.phase == Phase::MakingRoom
                && it.members.iter().all(|uid| self.awaited_by(uid).is_empty())
        };
        let Some(members) = round.filter(is_free).map(|it| it.members.clone()) else { return };
        for uid in members {
            let Some(waiter) = self.waiters.get_mut(&uid) else { continue };
            waiter.reservation.iter_mut().for_each(|it| it.stage = Stage::Reserved);
            self.called.extend(waiter.pending.parked.then_some(uid));
        }
        if let Some(round) = self.gangs.all.get_mut(key).and_then(|gang| gang.round.as_mut()) {
            (round.phase, round.due) = (Phase::Gathering, now + RESERVATION_LIFE);
        }
    }

    /// Whether a pod may be bound to `node` now, as far as its gang goes.
    pub fn arrive(&mut self, uid: &Uid, node: &str, now: Instant) -> Result<(), Rejection> {
        let Some(key) = self.gang_awaited_by(uid) else { return Ok(()) };
        let planned = self.waiters.get(uid).and_then(|it| it.reservation.as_ref());
        let is_planned = planned.is_some_and(|it| it.placement.node == node);
        let round = self.gangs.all.get_mut(&key).and_then(|gang| gang.round.as_mut());
        let round = match round.filter(|it| it.members.contains(uid)) {
            Some(round) if round.phase == Phase::Binding => return Ok(()),
            Some(round) if round.phase == Phase::Gathering && is_planned => round,
            _ => return Err(self.why_gang_waits(&key)),
        };
        if round.arrived.insert(uid.clone()) {
            round.due = now + RESERVATION_LIFE;
        }
        if round.arrived.len() < round.members.len() {
            return Err(Rejection::Held);
        }
        let members = round.members.clone();
        let stands = |uid: &Uid| {
            let waiter = self.waiters.get(uid);
            waiter.is_none_or(|it| {
                it.reservation
                    .as_ref()
                    .is_some_and(|own| self.stands(&it.pending, &own.placement.node))
            })
        };
        if !members.iter().all(stands) {
            self.dissolve(&key);
            return Err(self.why_gang_waits(&key));
        }
        if let Some(gang) = self.gangs.all.get_mut(&key) {
            gang.round.iter_mut().for_each(|round| round.phase = Phase::Binding);
            // Any further members can now start by themselves.
            self.roomier
                .newcomers
                .extend(gang.unbound.keys().filter(|it| !members.contains(it)).cloned());
        }
        Ok(())
    }

    /// A gang that kube-scheduler keeps refusing must not keep its room from others all the time.
    fn fail_round(&mut self, key: &GangKey, now: Instant) {
        self.dissolve(key);
        if let Some(gang) = self.gangs.all.get_mut(key) {
            gang.rests_until =
                Some(now + Duration::from_secs(1 << gang.failures.min(6)).min(LONGEST_REST));
            gang.failures += 1;
        }
    }

    /// Moves each round on, and has the searches made that were put off.
    pub(super) fn tend_rounds(&mut self, now: Instant) {
        let is_active = |gang: &super::gang::Gang| gang.round.is_some() || gang.is_due;
        let keys: Vec<_> =
            self.gangs.all.iter().filter(|it| is_active(it.1)).map(|it| it.0.clone()).collect();
        for key in keys {
            self.gather(&key, now);
            let Some(gang) = self.gangs.all.get_mut(&key) else { continue };
            match &gang.round {
                None if gang.rests_until > Some(now)
                    || gang.searched_at.is_some_and(|at| now < at + SEARCH_PAUSE) => {}
                None => {
                    gang.is_due = false;
                    self.roomier.newcomers.extend(gang.unbound.keys().cloned());
                }
                Some(round) if round.phase == Phase::Binding => {
                    let is_bound = round.members.iter().all(|uid| !gang.unbound.contains_key(uid));
                    if is_bound || round.due <= now {
                        gang.failures = if is_bound { 0 } else { gang.failures };
                        self.dissolve(&key);
                        self.gangs.urgent.insert(key);
                    }
                }
                Some(round) if now < round.due => {}
                // A node may have died meanwhile, so the room is looked at anew.
                Some(round) if round.phase == Phase::MakingRoom => {
                    self.dissolve(&key);
                    self.gangs.urgent.insert(key);
                }
                Some(round) => {
                    for uid in round.members.difference(&round.arrived) {
                        self.waiters
                            .entry(uid.clone())
                            .and_modify(|it| it.doubt(round.has_made_room));
                        self.called.insert(uid.clone());
                    }
                    self.fail_round(&key, now);
                }
            }
        }
    }

    /// Takes up again the gangs that are partly bound, or for which pods have been evicted.
    pub(super) fn resume_gangs(&mut self, now: Instant) {
        for key in std::mem::take(&mut self.gangs.urgent) {
            let Some(gang) = self.gangs.all.get(&key).filter(|gang| gang.round.is_none()) else {
                continue;
            };
            let is_nominated =
                |uid| self.waiters.get(uid).is_some_and(|it| it.nominated_node().is_some());
            if gang.source().is_some() && gang.group.is_none() {
                self.gangs.urgent.insert(key);
            } else if !gang.bound.is_empty() || gang.unbound.keys().any(is_nominated) {
                self.start_gang(&key, true, now);
            }
        }
    }
}
