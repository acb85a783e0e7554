//! Promises of cards, to the pods that a scheduler is placing.

use std::collections::HashSet;
use std::time::Instant;

use super::{
    Applicant, Ledger, PodState, Promise, RESERVATION_LIFE, Rejection, Stage, WRITE_SETTLED, Waiter,
};
use crate::assignment::Assignment;
use crate::books::PodUid;
use crate::placement::Placer;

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

impl Ledger {
    /// Reserves cards on the best of `candidates`, or gives each one's misfit, in their order. If
    /// evictions can make room, it is kept for the pod, and the next chores include them.
    ///
    /// A pod with preferences gets every node that has room, and its cards are picked at bind.
    pub fn filter(
        &mut self,
        applicant: Applicant,
        candidates: &[&str],
        now: Instant,
    ) -> Result<Vec<String>, Vec<Rejection>> {
        let uid = applicant.standing.pod.uid.clone();
        if !self.may_be_unbound(&uid) {
            return Err(candidates.iter().map(|_| Rejection::NotWaiting).collect());
        }
        self.keep_nominated_room(now);
        // Its annotations may have been corrected since it was first seen.
        let (request, has_preferences) = (applicant.request.clone(), applicant.has_preferences);
        let waiter = self.admit(applicant, now);
        let is_changed =
            std::mem::replace(&mut waiter.applicant.request, request) != waiter.applicant.request;
        let is_open = matches!(waiter.stage(), None | Some(Stage::Reserved));
        if is_open && (has_preferences || is_changed) {
            self.withdraw(&uid);
        }
        if is_open && has_preferences {
            self.books.learn();
            let roomy = self.rank(&uid, candidates);
            if roomy.len() > 1 {
                return Ok(roomy);
            }
        }
        let mut verdict = self.reserve(&uid, candidates, now).map(|it| it.placement.node.clone());
        if verdict.is_err()
            && let Some(kept) = self.nominate(&uid, candidates, now)
        {
            // The room may only have been promised to others, who have now lost it.
            verdict = self.reserve(&uid, candidates, now).map(|it| it.placement.node.clone());
            let mut refusals = verdict.as_mut().err().into_iter().flatten().zip(candidates);
            if let Some((refusal, _)) = refusals.find(|(_, node)| **node == kept) {
                *refusal = Rejection::Nominated;
            }
        }
        verdict.map(|node| vec![node])
    }

    /// Those of `candidates` that have room for a waiting pod, the best first.
    pub fn rank(&self, uid: &PodUid, candidates: &[&str]) -> Vec<String> {
        let Some(Waiter { applicant, .. }) = self.waiters.get(uid) else { return Vec::new() };
        let ranked = self.placer(&applicant.request).rank(self.books_of(candidates, applicant));
        ranked.into_iter().map(String::from).collect()
    }

    /// The assignment to send with a Binding to `node`. From here on it stays booked until the
    /// watch shows the pod, or [`Self::settle`] is told that the Binding did not land.
    pub fn bind(
        &mut self,
        uid: &PodUid,
        node: &str,
        now: Instant,
    ) -> Result<Assignment, Rejection> {
        if !self.may_be_unbound(uid) {
            return Err(Rejection::NotWaiting);
        }
        self.send(uid, node, now)
    }

    /// Whether `node` has room for a pod of another scheduler, which is weighing it anew.
    pub fn check(&mut self, uid: &PodUid, node: &str) -> Result<(), Rejection> {
        self.unexpect(uid);
        let waiter = self.waiters.get(uid).filter(|_| self.is_foreign(uid));
        let Waiter { applicant, .. } = waiter.ok_or(Rejection::NotWaiting)?;
        let mut placer = self.placer(&applicant.request);
        if self.books_of([node], applicant).any(|(_, book)| placer.fits(book)) {
            return Ok(());
        }
        Err(self.refusal(&mut placer, node, applicant))
    }

    /// Reserves cards for a pod that another scheduler is about to bind to `node`.
    pub fn expect(&mut self, uid: &PodUid, node: &str, now: Instant) -> Result<(), Rejection> {
        if !self.is_foreign(uid) {
            return Err(Rejection::NotWaiting);
        }
        self.reserve_on(uid, node, now).map(drop)
    }

    /// The other scheduler has thought better of it.
    pub fn unexpect(&mut self, uid: &PodUid) {
        if self.is_foreign(uid) {
            self.withdraw(uid);
        }
    }

    /// Takes in a consistent read of a pod that was begun at `read_at`.
    pub fn settle(&mut self, uid: &PodUid, state: &PodState, read_at: Instant) {
        let Some(waiter) = self.waiters.get_mut(uid) else { return };
        if *state == PodState::Absent {
            return self.observe_pod(uid, PodState::Absent, read_at);
        }
        let Some(promise) = waiter.promise.as_mut().filter(|it| it.stage == Stage::Sent) else {
            return;
        };
        match state {
            // The watch may be far behind, so its silence about this pod still proves nothing.
            PodState::Assigned { .. } => promise.due = read_at + WRITE_SETTLED,
            _ if promise.due <= read_at => self.withdraw(uid),
            _ => {}
        }
    }

    pub(super) fn may_be_unbound(&self, uid: &PodUid) -> bool {
        !self.holders.contains_key(uid)
            && !self.strays.contains_key(uid)
            && !self.tombstones.contains_key(uid)
    }

    fn is_foreign(&self, uid: &PodUid) -> bool {
        self.may_be_unbound(uid) && self.waiters.get(uid).is_some_and(|it| it.applicant.is_foreign)
    }

    pub(super) fn send(
        &mut self,
        uid: &PodUid,
        node: &str,
        now: Instant,
    ) -> Result<Assignment, Rejection> {
        let promise = self.reserve_on(uid, node, now)?;
        (promise.stage, promise.due) = (Stage::Sent, now + WRITE_SETTLED);
        Ok(promise.placement.assignment.clone())
    }

    fn reserve_on(
        &mut self,
        uid: &PodUid,
        node: &str,
        now: Instant,
    ) -> Result<&mut Promise, Rejection> {
        let reserved = self.reserve(uid, &[node], now);
        reserved.map_err(|mut refusals| refusals.pop().unwrap_or(Rejection::NotWaiting))
    }

    fn reserve(
        &mut self,
        uid: &PodUid,
        candidates: &[&str],
        now: Instant,
    ) -> Result<&mut Promise, Vec<Rejection>> {
        let each = |why: &dyn Fn() -> Rejection| candidates.iter().map(|_| why()).collect();
        let Some(mut waiter) = self.waiters.remove(uid) else {
            return Err(each(&|| Rejection::NotWaiting));
        };
        let refusals = match &waiter.promise {
            // Sending the same assignment twice is safe, and sending another is not.
            Some(Promise { stage: Stage::Sent, placement, .. }) => {
                let unsettled = || Rejection::Unsettled { node: placement.node.clone() };
                (!candidates.contains(&&*placement.node)).then(|| each(&unsettled))
            }
            Some(Promise { stage: Stage::Reserved, placement, .. })
                if candidates == [placement.node.as_str()]
                    && self.stands(&waiter.applicant, &placement.node) =>
            {
                None
            }
            _ => self.pick(&mut waiter, candidates, now).err(),
        };
        waiter.applicant.parked |= refusals.is_some();
        let waiter = self.waiters.entry(uid.clone()).or_insert(waiter);
        match (refusals, &mut waiter.promise) {
            (None, Some(promise)) => Ok(promise),
            (refusals, _) => Err(refusals.unwrap_or_default()),
        }
    }

    fn refusal(&self, placer: &mut Placer, node: &str, applicant: &Applicant) -> Rejection {
        let misfit = || Rejection::Misfit(placer.explain(self.books.node(node)));
        self.gate(node, applicant).unwrap_or_else(misfit)
    }

    /// Whether a reservation is still good. A later nomination is no objection: it has allowed for it.
    fn stands(&self, applicant: &Applicant, node: &str) -> bool {
        let is_nominee = |uid: &PodUid| self.waiters.get(uid).is_some_and(Waiter::is_nominated);
        self.books_of([node], applicant).any(|(_, book)| {
            book.unaccounted().is_none()
                && !book.is_overbooked_by(&applicant.standing.pod.uid, is_nominee)
        })
    }

    /// Replaces the waiter's promise. One that is refused keeps a nomination, and nothing else.
    fn pick(
        &mut self,
        waiter: &mut Waiter,
        candidates: &[&str],
        now: Instant,
    ) -> Result<(), Vec<Rejection>> {
        let (was_nominated, earlier) = (waiter.is_nominated(), waiter.promise.take());
        let applicant = &waiter.applicant;
        let (uid, request) = (&applicant.standing.pod.uid, &applicant.request);
        let freed = self.books.release(uid);
        self.books.learn();
        let mut placer = self.placer(request);
        let placement = match candidates {
            [_] => {
                self.books_of(candidates, applicant).find_map(|(name, book)| placer.on(name, book))
            }
            _ => {
                let mut is_candidate = among(candidates);
                placer.best(|name| is_candidate(name) && self.gate(name, applicant).is_none())
            }
        };
        let refusal = |node: &&str| self.refusal(&mut placer, node, applicant);
        let refusals = placement.is_none().then(|| candidates.iter().map(refusal).collect());
        drop(placer);
        let before = earlier.as_ref().map(|promise| promise.placement.clone());
        let due = now + RESERVATION_LIFE;
        let reserved =
            placement.map(|placement| Promise { placement, stage: Stage::Reserved, due });
        waiter.promise = reserved.or(earlier.filter(|_| was_nominated));
        let after = waiter.promise.as_ref().map(|promise| &promise.placement);
        if let Some(placement) = after {
            self.books.hold(uid, &placement.node, placement.holding(request));
        }
        if after != before.as_ref() {
            self.roomier.add(freed);
        }
        refusals.map_or(Ok(()), Err)
    }
}
