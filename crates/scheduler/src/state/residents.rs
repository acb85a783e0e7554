//! What the state knows of the pods that hold cards, for one search for room.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use aliquot_model::Uid;
use aliquot_placement::room::moves::place_of;
use aliquot_placement::room::{Budget, Mover, Resident, Residents};

use super::reservation::{Stage, Waiter};
use super::store::SchedulerState;

/// It never reads the cluster state, which the search has for itself meanwhile.
pub(super) struct View<'a> {
    state: &'a SchedulerState,
    doomed: HashSet<&'a Uid>,
    has_guarantees: bool,
}

impl SchedulerState {
    /// The pods that are about to be evicted, but for the victims of `members`.
    pub(super) fn doomed(&self, members: &[Uid]) -> HashSet<&Uid> {
        let others = self.nominees.iter().filter(|uid| !members.contains(uid));
        let others = others.filter_map(|uid| self.waiters.get(uid)).filter(|it| it.is_nominated());
        others.flat_map(|it| &it.victims).chain(self.moves.under_way.keys()).collect()
    }

    pub(super) fn view(&self, members: &[Uid], has_guarantees: bool) -> View<'_> {
        View { state: self, doomed: self.doomed(members), has_guarantees }
    }
}

impl Residents for View<'_> {
    fn resident(&self, uid: &Uid) -> Option<Resident> {
        let (state, meta) = (self.state, self.state.meta(uid)?);
        let stage = state.waiters.get(uid).and_then(Waiter::stage);
        // Its evictions would be called off with it, and whoever took its room would wait for them in vain.
        let is_yet_to_leave = |pod| state.meta(pod).is_some_and(|it| !it.is_leaving);
        if matches!(stage, Some(Stage::Nominated(awaited)) if awaited.iter().any(is_yet_to_leave)) {
            return None;
        }
        Some(Resident {
            priority: meta.priority,
            is_kept: stage == Some(&Stage::Kept),
            created: meta.created,
            is_leaving: meta.is_leaving,
            is_reserved: state.is_only_reserved(uid),
            is_doomed: self.doomed.contains(uid),
            is_spared: state.spared.contains_key(uid) || state.is_about_to_be_bound(uid),
            is_guarded: state.guarded.contains_key(uid),
            is_idle: state.is_idle(uid),
            ends: meta.ends,
            has_run_for: meta
                .started
                .and_then(|it| state.latest_start.saturating_sub(it).try_into().ok())
                .unwrap_or(0),
        })
    }

    fn budgets(&self, pod: &Uid) -> Vec<&Budget> {
        let Some(meta) = self.state.meta(pod) else { return Vec::new() };
        let budgets =
            self.state.budgets.get(&meta.pod.namespace).into_iter().flat_map(BTreeMap::values);
        budgets
            .filter(|(selector, _)| meta.labels.meet(selector))
            .map(|(_, budget)| budget)
            .collect()
    }

    fn gang(&self, pod: &Uid) -> Option<usize> {
        self.state.gangs.of(pod).map(|gang| std::ptr::from_ref(gang).addr())
    }

    fn members(&self, pod: &Uid) -> Option<(Vec<&Uid>, usize)> {
        let (state, gang) = (self.state, self.state.gangs.of(pod)?);
        let size = gang.size().unwrap_or(usize::MAX);
        let is_on_its_way = |uid: &&Uid| {
            state.is_about_to_be_bound(uid)
                || state.waiters.get(*uid).and_then(Waiter::stage) == Some(&Stage::Sent)
        };
        (size > 1).then(|| {
            (gang.bound.keys().chain(gang.unbound.keys().filter(is_on_its_way)).collect(), size)
        })
    }

    fn passing(&self) -> Vec<Uid> {
        let mut passing = self.doomed.clone();
        // Only what a namespace has borrowed depends on the others.
        if self.has_guarantees {
            passing.extend(
                self.state
                    .waiters
                    .iter()
                    .filter(|(_, it)| it.reservation.is_some())
                    .map(|(uid, _)| uid),
            );
            passing.extend(self.state.leaving.iter().chain(self.state.spared.keys()));
        }
        passing
            .into_iter()
            .cloned()
            .chain(self.state.moves.under_way.keys().map(place_of))
            .collect()
    }

    fn mover(&self, pod: &Uid) -> Option<Mover<'_>> {
        let movable = self
            .state
            .moves
            .movable
            .get(pod)
            .filter(|_| self.state.gangs.of(pod).is_none_or(|it| it.is_trivial()))?;
        let (shape, is_tied) = (Arc::as_ptr(movable).addr(), movable.mobility.is_tied);
        Some(Mover { request: &movable.request, shape, is_tied })
    }

    fn may_move(&self, pod: &Uid, node: &str) -> bool {
        let movable = self.state.moves.movable.get(pod);
        !self.state.blocked_nodes.contains_key(node)
            && movable.is_some_and(|it| self.state.is_selected(&it.mobility.selection, node))
    }
}
