//! New places for the pods that are moved. Each is free now, so no move waits for another.

use std::cmp::Reverse;
use std::collections::HashMap;

use aliquot_model::{
    Allocation, Card, Compute, DeviceId, Holder, HolderKind, Load, Policy, Request, Uid,
};

use super::group::{Means, Mover, Residents};
use super::judge::Judge;
use crate::placer::{Bounds, Placement, Placer};
use crate::state::ClusterState;

/// A pod, and where its replacement goes.
pub type Move = (Uid, Placement);

/// The holder that keeps a moved pod's new place.
pub fn place_of(pod: &Uid) -> Uid {
    Uid(format!("place-of-{pod}").into())
}

/// Whether the fleet is nine tenths booked. Pods are then moved unasked only for large groups: what
/// is free is all that could make room for those, and a small pod soon finds some anyway.
pub fn is_nearly_full(cluster: &ClusterState) -> bool {
    let (mut booked, mut all) = (0, 0);
    for Card { device, load, .. } in
        cluster.nodes().flat_map(|(_, it)| it.cards()).filter(|it| it.device.slots > 0)
    {
        booked += u128::from(
            if load.exclusive { device.bookable() } else { load.memory.min(device.bookable()) }.0,
        );
        all += u128::from(device.bookable().0);
    }
    booked * 10 >= all * 9
}

/// Whether it asks for more than one GPU.
pub fn is_large<'a>(group: impl Iterator<Item = &'a Request>) -> bool {
    group.flat_map(|it| &it.asks).map(|it| u64::from(it.ask.count)).sum::<u64>() > 1
}

#[derive(Clone)]
pub(super) struct Relocator<'a> {
    residents: &'a dyn Residents,
    policy: Policy,
    /// By shape. Room only shrinks in a search, so one that had no place has none later.
    has_place: HashMap<usize, bool>,
}

impl<'a> Relocator<'a> {
    pub fn new(residents: &'a dyn Residents, policy: Policy) -> Self {
        Self { residents, policy, has_place: HashMap::new() }
    }

    /// Whether the pod would find a place if it alone were moved.
    pub fn could_move(&mut self, cluster: &ClusterState, pod: &Uid) -> bool {
        let Some(mover) = self.residents.mover(pod) else { return false };
        let known = self.has_place.get(&mover.shape).filter(|_| !mover.is_tied).copied();
        let has_place = known.unwrap_or_else(|| self.place(cluster, pod, mover).is_some());
        self.has_place.extend((!mover.is_tied).then_some((mover.shape, has_place)));
        has_place
    }

    /// Books a place for each, or for none. It then names the pod that has none.
    pub fn book(&self, cluster: &mut ClusterState, pods: &[Uid]) -> Result<Vec<Move>, Uid> {
        let size = |pod: &&Uid| {
            let loads = cluster.holder(pod).into_iter().flat_map(|(_, it)| it.allocation.iter());
            Reverse(loads.map(|(_, load)| load.memory.0).sum::<u64>())
        };
        let (mut largest_first, mut moves) = (Vec::from_iter(pods), Vec::new());
        largest_first.sort_by_cached_key(size);
        for pod in largest_first {
            let mover = self.residents.mover(pod);
            let Some((mover, placement)) =
                mover.and_then(|it| Some((it, self.place(cluster, pod, it)?)))
            else {
                unbook(cluster, &moves);
                return Err(pod.clone());
            };
            cluster.hold(&place_of(pod), &placement.node, placement.holder(mover.request));
            moves.push((pod.clone(), placement));
        }
        Ok(moves)
    }

    fn place(&self, cluster: &ClusterState, pod: &Uid, mover: Mover) -> Option<Placement> {
        let mut placer = Placer::within(Bounds::None, mover.request, self.policy, cluster);
        let is_open = |name: &str| {
            cluster.node(name).is_some_and(|it| it.has_host_for(mover.request.host))
                && self.residents.may_move(pod, name)
        };
        if !mover.is_tied {
            return placer.best(is_open);
        }
        let (own, _) = cluster.holder(pod).filter(|(own, _)| is_open(own))?;
        placer.on(own, cluster.node(own)?)
    }
}

pub(super) fn unbook(cluster: &mut ClusterState, moves: &[Move]) {
    moves.iter().for_each(|(pod, _)| drop(cluster.release(&place_of(pod))));
}

/// What keeps a pod from being moved.
#[derive(Debug, PartialEq, Eq)]
pub enum Hindrance {
    NotMovable,
    Budget,
    NoPlace,
}

/// The moves that leave these cards of a node with no pod, but for those that `may_stay`.
pub fn empty(
    cluster: &mut ClusterState,
    (node, cards): (&str, &[DeviceId]),
    (residents, policy): (&dyn Residents, Policy),
    may_stay: impl Fn(&Uid) -> bool,
) -> Result<Vec<Move>, (Uid, Hindrance)> {
    let Some(account) = cluster.node(node) else { return Ok(Vec::new()) };
    let judge = Judge::new(residents, Means::Move, i32::MAX, "");
    let occupancy = judge.occupancy(cluster, node, account);
    let mut movers = Vec::new();
    for (uid, holder) in account.holders() {
        let is_there = holder.unaccounted.is_some() || cards.iter().any(|id| holder.is_on(id));
        if is_there && !may_stay(uid) && !occupancy.leaving.contains(&uid) {
            let candidate = occupancy.candidates.iter().find(|it| it.pods == [uid]);
            movers.push(candidate.ok_or_else(|| (uid.clone(), Hindrance::NotMovable))?);
            if occupancy.breaches(&movers) > 0 {
                return Err((uid.clone(), Hindrance::Budget));
            }
        }
    }
    let pods: Vec<_> = movers.iter().flat_map(|it| &it.pods).copied().cloned().collect();
    let closed = Load { compute: Compute::WHOLE, slots: 1, exclusive: true, ..Load::default() };
    let (bar, all) =
        (Uid("the cards to empty".into()), cards.iter().map(|id| (id.clone(), closed)));
    cluster.hold(&bar, node, Holder::new(HolderKind::Pod, Allocation::from_iter(all)));
    let moves = Relocator::new(residents, policy).book(cluster, &pods);
    moves.iter().for_each(|moves| unbook(cluster, moves));
    cluster.release(&bar);
    moves.map_err(|pod| (pod, Hindrance::NoPlace))
}
