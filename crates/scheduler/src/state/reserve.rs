//! Reservations of cards, to the pods that a scheduler is placing.

use std::collections::HashSet;
use std::time::Instant;

use aliquot_cluster::pod_state::{PendingPod, PodState};
use aliquot_model::{Assignment, Uid};
use aliquot_placement::{Placement, Placer};

use super::rejection::Rejection;
use super::reservation::{RESERVATION_LIFE, Reservation, Stage, WRITE_SETTLED, Waiter};
use super::store::SchedulerState;

/// The first node asked about is nearly always taken, and a set of thousands is slow to make.
pub(super) fn among(nodes: &[&str]) -> impl FnMut(&str) -> bool {
    let (mut asked, mut set) = (0, None::<HashSet<&str>>);
    move |name| {
        asked += 1;
        if asked <= 8 {
            return nodes.contains(&name);
        }
        set.get_or_insert_with(|| nodes.iter().copied().collect()).contains(name)
    }
}

impl SchedulerState {
    /// Reserves cards on the best of `candidates`, or gives each one's unfit reason, in their order. If
    /// evictions can make room, it is kept for the pod, and the next actions include them.
    ///
    /// A pod with preferences gets every node that has room, and its cards are picked at bind.
    pub fn filter(
        &mut self,
        pending: PendingPod,
        candidates: &[&str],
        now: Instant,
    ) -> Result<Vec<String>, Vec<Rejection>> {
        let uid = pending.meta.pod.uid.clone();
        if !self.may_be_unbound(&uid) {
            return Err(candidates.iter().map(|_| Rejection::NotWaiting).collect());
        }
        self.resume(now);
        // kube-scheduler first asks about a pod's nominated node alone.
        let is_probe = pending.nomination.field.as_deref().is_some_and(|node| candidates == [node]);
        self.take_turn(&pending, is_probe, now);
        // Its annotations may have been corrected since it was first seen.
        let (request, has_preferences) = (pending.request.clone(), pending.has_preferences);
        let is_first_try = !pending.parked;
        let waiter = self.admit(pending, now);
        let is_changed =
            std::mem::replace(&mut waiter.pending.request, request) != waiter.pending.request;
        waiter.nearest.take_if(|_| is_changed);
        let is_open = matches!(waiter.stage(), None | Some(Stage::Reserved));
        let is_without_gpus = waiter.pending.request.is_empty();
        self.refile(&uid);
        if let Some(gang) = self.gang_awaited_by(&uid) {
            if is_changed && self.is_only_reserved(&uid) {
                self.withdraw(&uid);
            }
            return self
                .filter_member((&uid, &gang), (candidates, is_probe), now)
                .map(|node| vec![node]);
        }
        if is_without_gpus && is_open {
            let why = |node: &&str| self.why_blocked(node, &self.waiters.get(&uid)?.pending);
            let open = candidates.iter().filter(|it| why(it).is_none());
            let open: Vec<_> = open.map(ToString::to_string).collect();
            return if open.is_empty() {
                Err(candidates.iter().filter_map(why).collect())
            } else {
                Ok(open)
            };
        }
        if is_open && let Some(node) = self.take_over_place(&uid, candidates, now) {
            return Ok(vec![node]);
        }
        if is_open && (has_preferences || is_changed) {
            self.withdraw(&uid);
        }
        if is_open && has_preferences {
            self.cluster.learn();
            let roomy = self.rank(&uid, candidates);
            if roomy.len() > 1 {
                return Ok(roomy);
            }
        }
        let reserve = |state: &mut Self| {
            state.reserve(&uid, candidates, now).map(|it| vec![it.placement.node.clone()])
        };
        let mut verdict = reserve(self);
        // After a wrong guess kube-scheduler goes on to the other nodes, so nobody is evicted yet.
        if verdict.is_ok()
            || self.waiters.get_mut(&uid).is_some_and(Waiter::lose_head_start) && is_probe
        {
            return verdict;
        }
        if is_first_try
            && self.withdraw_from_the_queued()
            && let Ok(node) = reserve(self)
        {
            return Ok(node);
        }
        self.note_offered(&uid, candidates, is_probe);
        if let Some(kept) = self.nominate(&uid, candidates, now) {
            // The room may only have been reserved to others, who have now lost it.
            verdict = reserve(self);
            let mut refusals = verdict.as_mut().err().into_iter().flatten().zip(candidates);
            if let Some((refusal, _)) = refusals.find(|(_, node)| **node == kept) {
                *refusal = Rejection::Nominated;
            }
        }
        verdict
    }

    /// Takes up what an earlier leader, or a lapsed reservation, has left half done.
    pub(super) fn resume(&mut self, now: Instant) {
        self.resume_gangs(now);
        self.keep_nominated_room(now);
        // Or the next small pod would slip in behind the one that took the room.
        if !self.are_long_waits_intact() {
            self.keep_room_for_the_longest_waits(now);
        }
    }

    /// Reserves just the room that was made for the pod, if that is still good. To pick anew would
    /// fail where a later pod is booked on top of its neighbours.
    pub(super) fn confirm(&mut self, uid: &Uid, placement: Placement, now: Instant) -> bool {
        let Some(Waiter { pending, .. }) = self.waiters.get(uid) else { return false };
        let open = self.open_nodes([&placement.node], pending).next();
        let Some(mut account) = open.map(|(_, account)| account.clone()) else { return false };
        account.set_holder(uid, None);
        account.recount_without(|it| self.waiters.get(it).is_some_and(Waiter::awaits_others));
        let (holder, stands) =
            (placement.holder(&pending.request), placement.stands(&pending.request, &account));
        let is_within_quota = |state: &mut Self| {
            state.cluster.hold(uid, &placement.node, holder);
            let overdraft = state.cluster.overdraft(uid);
            state.cluster.release(uid);
            overdraft.is_none()
        };
        let is_good =
            stands && self.without_reservations(std::slice::from_ref(uid), is_within_quota);
        if is_good {
            self.book(
                uid,
                Reservation { placement, stage: Stage::Reserved, due: now + RESERVATION_LIFE },
            );
        }
        is_good
    }

    /// On the node `first` if that has room, and else on the best of `candidates`.
    pub(super) fn reserve_first_on(
        &mut self,
        uid: &Uid,
        first: Option<&str>,
        candidates: &[&str],
        now: Instant,
    ) -> Option<String> {
        let mut on =
            |nodes: &[&str]| Some(self.reserve(uid, nodes, now).ok()?.placement.node.clone());
        first.and_then(|node| on(&[node])).or_else(|| on(candidates))
    }

    /// Those of `candidates` that have room for a waiting pod, the best first.
    pub fn rank(&self, uid: &Uid, candidates: &[&str]) -> Vec<String> {
        let Some(Waiter { pending, .. }) = self.waiters.get(uid) else { return Vec::new() };
        let ranked = self.placer(&pending.request).rank(self.open_nodes(candidates, pending));
        ranked.into_iter().map(String::from).collect()
    }

    /// The assignment to send with a Binding to `node`. From here on it stays booked until the
    /// watch shows the pod, or [`Self::settle`] is told that the Binding did not land.
    pub fn bind(&mut self, uid: &Uid, node: &str, now: Instant) -> Result<Assignment, Rejection> {
        if !self.may_be_unbound(uid) {
            return Err(Rejection::NotWaiting);
        }
        self.arrive(uid, node, now)?;
        self.send(uid, node, now)
    }

    /// Whether `node` has room for a pod of another scheduler, which is weighing it anew.
    pub fn check(&mut self, uid: &Uid, node: &str) -> Result<(), Rejection> {
        self.unexpect(uid);
        let waiter = self.waiters.get(uid).filter(|_| self.is_foreign(uid));
        let Waiter { pending, .. } = waiter.ok_or(Rejection::NotWaiting)?;
        let mut placer = self.placer(&pending.request);
        if self.open_nodes([node], pending).any(|(_, account)| placer.fits(account)) {
            return Ok(());
        }
        Err(self.refusal(&mut placer, node, pending))
    }

    /// Reserves cards for a pod that another scheduler is about to bind to `node`.
    pub fn expect(&mut self, uid: &Uid, node: &str, now: Instant) -> Result<(), Rejection> {
        if !self.is_foreign(uid) {
            return Err(Rejection::NotWaiting);
        }
        self.reserve_on(uid, node, now).map(drop)
    }

    /// The other scheduler has thought better of it.
    pub fn unexpect(&mut self, uid: &Uid) {
        if self.is_foreign(uid) {
            self.withdraw(uid);
        }
    }

    /// Takes in a consistent read of a pod that was begun at `read_at`.
    pub fn settle(&mut self, uid: &Uid, state: &PodState, read_at: Instant) {
        let Some(waiter) = self.waiters.get_mut(uid) else { return };
        if *state == PodState::Absent {
            return self.observe_pod(uid, PodState::Absent, read_at);
        }
        let Some(reservation) = waiter.reservation.as_mut().filter(|it| it.stage == Stage::Sent)
        else {
            return;
        };
        match state {
            // The watch may be far behind, so its silence about this pod still proves nothing.
            PodState::Assigned { .. } | PodState::NonGpu { .. } => {
                reservation.due = read_at + WRITE_SETTLED
            }
            _ if reservation.due <= read_at => {
                self.withdraw(uid);
                self.rebook_claims_of(uid, read_at);
            }
            _ => {}
        }
    }

    pub(super) fn may_be_unbound(&self, uid: &Uid) -> bool {
        !self.holders.contains_key(uid)
            && !self.unassigned_pods.contains_key(uid)
            && !self.tombstones.contains_key(uid)
    }

    fn is_foreign(&self, uid: &Uid) -> bool {
        self.may_be_unbound(uid) && self.waiters.get(uid).is_some_and(|it| it.pending.is_foreign)
    }

    pub(super) fn send(
        &mut self,
        uid: &Uid,
        node: &str,
        now: Instant,
    ) -> Result<Assignment, Rejection> {
        let reservation = self.reserve_on(uid, node, now)?;
        (reservation.stage, reservation.due) = (Stage::Sent, now + WRITE_SETTLED);
        Ok(reservation.placement.assignment.clone())
    }

    fn reserve_on(
        &mut self,
        uid: &Uid,
        node: &str,
        now: Instant,
    ) -> Result<&mut Reservation, Rejection> {
        let reserved = self.reserve(uid, &[node], now);
        reserved.map_err(|mut refusals| refusals.pop().unwrap_or(Rejection::NotWaiting))
    }

    fn reserve(
        &mut self,
        uid: &Uid,
        candidates: &[&str],
        now: Instant,
    ) -> Result<&mut Reservation, Vec<Rejection>> {
        let nomination = self
            .waiters
            .get(uid)
            .filter(|it| it.is_nominated())
            .and_then(|it| it.reservation.as_ref());
        let ready = nomination.filter(|it| {
            candidates.contains(&&*it.placement.node) && self.awaited_by(uid).is_empty()
        });
        if let Some(placement) =
            ready.map(|it| it.placement.clone()).filter(|_| self.gangs.round_of(uid).is_none())
            && self.confirm(uid, placement.clone(), now)
        {
            return self.reserve(uid, &[&placement.node], now);
        }
        let each = |why: &dyn Fn() -> Rejection| candidates.iter().map(|_| why()).collect();
        let Some(mut waiter) = self.waiters.remove(uid) else {
            return Err(each(&|| Rejection::NotWaiting));
        };
        let refusals = match &waiter.reservation {
            // Sending the same assignment twice is safe, and sending another is not.
            Some(Reservation { stage: Stage::Sent, placement, .. }) => {
                let unsettled = || Rejection::Unsettled { node: placement.node.clone() };
                (!candidates.contains(&&*placement.node)).then(|| each(&unsettled))
            }
            Some(Reservation { stage: Stage::Reserved, placement, .. })
                if candidates == [placement.node.as_str()]
                    && self.stands(&waiter.pending, &placement.node) =>
            {
                None
            }
            _ => self.pick(&mut waiter, candidates, now).err(),
        };
        waiter.pending.parked |= refusals.is_some();
        let waiter = self.waiters.entry(uid.clone()).or_insert(waiter);
        match (refusals, &mut waiter.reservation) {
            (None, Some(reservation)) => Ok(reservation),
            (refusals, _) => Err(refusals.unwrap_or_default()),
        }
    }

    fn refusal(&self, placer: &mut Placer, node: &str, pending: &PendingPod) -> Rejection {
        let is_kept_for_another = |uid: &Uid| {
            *uid != pending.meta.pod.uid
                && self.waiters.get(uid).and_then(Waiter::stage) == Some(&Stage::Kept)
        };
        let account = self.cluster.node(node).filter(|_| !self.long_waits.is_empty());
        let kept = account
            .filter(|it| it.holders().any(|(uid, _)| is_kept_for_another(uid)))
            .filter(|account| {
                let mut account = (*account).clone();
                account.recount_without(is_kept_for_another);
                placer.fits(&account)
            });
        self.why_blocked(node, pending)
            .or(kept.map(|_| Rejection::Kept))
            .unwrap_or_else(|| Rejection::Unfit(placer.explain(self.cluster.node(node))))
    }

    /// Whether a reservation is still good. A later nomination is no objection: it has allowed for it.
    pub(super) fn stands(&self, pending: &PendingPod, node: &str) -> bool {
        let is_nominee = |uid: &Uid| self.waiters.get(uid).is_some_and(Waiter::awaits_others);
        pending.request.is_empty()
            || self.open_nodes([node], pending).any(|(_, account)| {
                account.unaccounted().is_none()
                    && !account.is_overbooked_by(&pending.meta.pod.uid, is_nominee)
            })
    }

    /// Replaces the waiter's reservation. One that is refused keeps the room that it awaits, and nothing else.
    fn pick(
        &mut self,
        waiter: &mut Waiter,
        candidates: &[&str],
        now: Instant,
    ) -> Result<(), Vec<Rejection>> {
        let (was_nominated, earlier) = (waiter.awaits_others(), waiter.reservation.take());
        let pending = &waiter.pending;
        let (uid, request) = (&pending.meta.pod.uid, &pending.request);
        let freed = self.cluster.release(uid);
        self.cluster.learn();
        let mut placer = self.placer(request);
        let placement = match candidates {
            // A gang's member that needs no GPU, or a pod whose claims have theirs.
            _ if request.is_empty() => {
                let node = candidates.iter().find(|it| self.why_blocked(it, pending).is_none());
                node.map(|it| Placement {
                    node: (*it).to_owned(),
                    assignment: Assignment::default(),
                })
            }
            [_] => self
                .open_nodes(candidates, pending)
                .find_map(|(name, account)| placer.on(name, account)),
            _ => {
                let mut is_candidate = among(candidates);
                placer.best(|name| is_candidate(name) && self.why_blocked(name, pending).is_none())
            }
        };
        let refusal = |node: &&str| self.refusal(&mut placer, node, pending);
        let refusals = placement.is_none().then(|| candidates.iter().map(refusal).collect());
        drop(placer);
        let before = earlier.as_ref().map(|reservation| reservation.placement.clone());
        let due = now + RESERVATION_LIFE;
        let reserved =
            placement.map(|placement| Reservation { placement, stage: Stage::Reserved, due });
        waiter.reservation = reserved.or(earlier.filter(|_| was_nominated));
        let after = waiter.reservation.as_ref().map(|reservation| &reservation.placement);
        if let Some(reservation) = &waiter.reservation {
            self.cluster.hold(uid, &reservation.placement.node, reservation.holder(request));
        }
        if after != before.as_ref() {
            self.roomier.add(freed);
        }
        refusals.map_or(Ok(()), Err)
    }
}
