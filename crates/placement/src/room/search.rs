//! Seats a group's members one by one: first in free room, and then where the least must leave.
//!
//! Each is booked on top of those that leave for it, as the scheduler will book it. All is released
//! again at the end.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use aliquot_model::{Assignment, Host, NodeAccount, Uid};
use itertools::{Either, Itertools};

use super::closeness::{self, Site};
use super::group::{Group, Means, Member, Residents};
use super::judge::Judge;
use super::moves::{self, Move, Relocator};
use super::node::{self, EvictionCost, Evictions};
use super::shortfall::{Lack, Shortfall};
use crate::kube_scheduler;
use crate::placer::{Bounds, Placement, Placer};
use crate::state::ClusterState;

/// How many more nodes are searched, once enough will do, for fewer or younger victims.
const MORE_NODES: usize = 100;
/// How many nodes are given up for want of new places, before the search is.
const MOST_DEAD_ENDS: usize = 100;

#[derive(Debug)]
pub struct Seat {
    pub placement: Placement,
    /// The holders on its node whose room it counts on, be they victims or not.
    pub awaited: Vec<Uid>,
}

#[derive(Debug, Default)]
pub struct Room {
    /// For each member, in the group's order.
    pub seats: Vec<Seat>,
    /// Those that must be evicted, or for [`Means::Wait`] must end. It has none that are moved.
    pub victims: Vec<Uid>,
    pub moves: Vec<Move>,
    /// How many victims go against a disruption budget.
    pub breaches: usize,
}

impl Room {
    pub fn is_free(&self) -> bool {
        self.seats.iter().all(|seat| seat.awaited.is_empty())
    }
}

/// Room for every member, or for none. The members must hold nothing, and `cluster` is left as it was.
pub fn find(
    cluster: &mut ClusterState,
    group: &Group,
    residents: &dyn Residents,
    means: Means,
) -> Result<Room, Shortfall> {
    let size = |member: &Member| {
        let asks = member.request.asks.iter().map(|each| each.ask);
        Reverse((asks.map(|it| (it.count, it.memory, it.compute)).max(), member.request.host))
    };
    let mut turns = (0..group.members.len()).collect_vec();
    turns.sort_by_key(|at| (size(&group.members[*at]), group.members[*at].shape));
    let mut attempt = |turns: &[usize], gangs: &[Vec<Uid>]| {
        Search::new(cluster, group, residents, means).run(turns, gangs)
    };
    let mut outcome = attempt(&turns, &[]);
    // A larger member may have taken the only node that a smaller one can use.
    if let Err(Shortfall { unplaced, .. }) = &outcome {
        let stuck =
            group.members.iter().find(|it| unplaced.first() == Some(it.uid)).map(|it| it.shape);
        let shape = |at: &usize| Some(group.members[*at].shape);
        if turns.first().is_some_and(|first| shape(first) != stuck) {
            turns.sort_by_key(|at| shape(at) != stuck);
            outcome = attempt(&turns, &[]).or(outcome);
        }
    }
    let (room, sets) = outcome?;
    // A gang that is evicted for a late member also frees room that an earlier one could have had.
    let gangs =
        sets.iter().filter(|it| it.reaches_other_nodes).map(|it| it.pods.clone()).collect_vec();
    if gangs.is_empty() || sets.len() == 1 {
        return Ok(room);
    }
    let again = attempt(&turns, &gangs).ok().map(|(it, _)| Room { breaches: room.breaches, ..it });
    Ok(again.filter(|it| it.victims.len() < room.victims.len()).unwrap_or(room))
}

/// The victims of one step.
struct VictimSet {
    pods: Vec<Uid>,
    reaches_other_nodes: bool,
}

struct Search<'a, 'g> {
    cluster: &'a mut ClusterState,
    group: &'a Group<'g>,
    means: Means,
    judge: Judge<'a>,
    relocator: Relocator<'a>,
    seats: BTreeMap<usize, Seat>,
    /// The shapes of the solitary members, with their nodes.
    solitary: HashSet<(usize, String)>,
    victims: Vec<VictimSet>,
    moves: Vec<Move>,
    breaches: usize,
    dead_ends: HashSet<String>,
}

impl<'a, 'g> Search<'a, 'g> {
    fn new(
        cluster: &'a mut ClusterState,
        group: &'a Group<'g>,
        residents: &'a dyn Residents,
        means: Means,
    ) -> Self {
        let namespace = group.members.first().map_or("", |it| &it.request.scope.namespace);
        let judge = Judge::new(residents, means, group.priority, namespace);
        let relocator = Relocator::new(residents, group.policy);
        let (seats, solitary, victims, moves, breaches, dead_ends) = Default::default();
        Self {
            cluster,
            group,
            means,
            judge,
            relocator,
            seats,
            solitary,
            victims,
            moves,
            breaches,
            dead_ends,
        }
    }

    /// Each of `condemned` counts as gone from the start, and is a victim only if its room is used.
    fn run(
        mut self,
        turns: &[usize],
        condemned: &[Vec<Uid>],
    ) -> Result<(Room, Vec<VictimSet>), Shortfall> {
        condemned.iter().for_each(|pods| self.judge.condemn(self.cluster, pods));
        let group = self.group;
        let may_share = self.means == Means::Free || turns.len() > 1 || !group.anchors.is_empty();
        let order = if may_share { self.order(turns) } else { Vec::new() };
        let mut unplaced = Vec::new();
        for (_, alike) in &turns.iter().copied().chunk_by(|at| group.members[*at].shape) {
            let mut alike = alike.collect_vec();
            self.seat_in_free_room(&mut alike, &order);
            if self.means != Means::Free && unplaced.is_empty() {
                self.make_room(&mut alike, &order);
            }
            unplaced.extend(alike);
        }
        let lack = unplaced
            .first()
            .map(|at| if self.means == Means::Free { self.lack(*at) } else { Lack::OpenNode });
        self.seats.keys().for_each(|at| drop(self.cluster.release(group.members[*at].uid)));
        moves::unbook(self.cluster, &self.moves);
        if let Some(lack) = lack {
            let unplaced = unplaced.iter().map(|at| group.members[*at].uid.clone()).collect();
            return Err(Shortfall { members: turns.len(), unplaced, lack });
        }
        let Self { seats, victims: sets, moves, breaches, .. } = self;
        let awaited: HashSet<_> = seats.values().flat_map(|it| &it.awaited).collect();
        let used = condemned.iter().filter(|pods| pods.iter().any(|it| awaited.contains(it)));
        let victims = used.chain(sets.iter().map(|it| &it.pods)).flatten().cloned().collect();
        Ok((Room { seats: seats.into_values().collect(), victims, moves, breaches }, sets))
    }

    fn nodes(&self) -> impl Iterator<Item = (&str, &NodeAccount)> {
        match self.group.nodes {
            Some(names) => {
                Either::Left(names.iter().filter_map(|it| Some((*it, self.cluster.node(it)?))))
            }
            None => Either::Right(self.cluster.nodes()),
        }
    }

    fn placer<'b>(
        group: &'b Group,
        means: Means,
        cluster: &'b ClusterState,
        at: usize,
    ) -> Placer<'b> {
        let bounds = if means == Means::Reclaim { Bounds::CapsAndGuarantees } else { Bounds::Caps };
        Placer::within(bounds, group.members[at].request, group.policy, cluster)
    }

    fn host(&self, at: usize) -> Host {
        if self.group.counts_host { self.group.members[at].request.host } else { Host::default() }
    }

    fn is_open(&self, at: usize, name: &str, account: &NodeAccount) -> bool {
        let Member { shape, is_solitary, .. } = self.group.members[at];
        (self.group.is_open)(at, name, account)
            && !(is_solitary && self.solitary.contains(&(shape, name.to_owned())))
    }

    /// All the nodes, those that keep the group closest together first.
    fn order(&self, turns: &[usize]) -> Vec<String> {
        let (Some(&largest), group) = (turns.first(), self.group) else { return Vec::new() };
        let Member { request, is_solitary, .. } = group.members[largest];
        let mut placer = Self::placer(group, self.means, self.cluster, largest);
        let open = self.nodes().filter(|(name, account)| {
            account.has_host_for(self.host(largest))
                && placer.fits(account)
                && self.is_open(largest, name, account)
        });
        let open = open.collect_vec();
        let roomy = placer.rank(open.into_iter());
        let site = |node, seats| Site { node, seats, domains: (group.domains)(node) };
        let seats = |name| match self.cluster.node(name) {
            Some(account) if !is_solitary => closeness::seats(request, account),
            _ => 1,
        };
        let listed: HashSet<_> = roomy.iter().copied().collect();
        let others =
            self.nodes().filter(|(name, _)| !listed.contains(name)).map(|(name, _)| site(name, 0));
        let sites = roomy.iter().map(|name| site(name, seats(name))).chain(others).collect_vec();
        let anchors = group.anchors.iter().map(|name| site(name, 0)).collect_vec();
        let with_gpus = group.members.iter().filter(|it| !it.request.is_empty()).count();
        closeness::order(&sites, &anchors, with_gpus).into_iter().map(String::from).collect()
    }

    /// `alike` are of one shape. Those that get a seat are taken out of it.
    fn seat_in_free_room(&mut self, alike: &mut Vec<usize>, mut order: &[String]) {
        while let Some(&at) = alike.first() {
            let request = self.group.members[at].request;
            let mut placer = Self::placer(self.group, self.means, self.cluster, at);
            let mut open = order.iter().enumerate().filter_map(|(position, name)| {
                let account =
                    self.cluster.node(name).filter(|it| it.has_host_for(self.host(at)))?;
                let fits = request.is_empty() || placer.fits(account);
                (fits && self.is_open(at, name, account)).then_some((position, name, account))
            });
            let placement = if request.is_empty() {
                // It must strand no cards if it can help it.
                let score = |(_, _, it): &(_, _, &NodeAccount)| {
                    let left = it.free_host().saturating_sub(request.host);
                    (
                        !it.has_inventory(),
                        kube_scheduler::score(it.allocatable.unwrap_or(Host::AMPLE), left),
                    )
                };
                let best =
                    open.reduce(|best, next| if score(&next) > score(&best) { next } else { best });
                best.map(|(_, name, _)| Placement {
                    node: name.clone(),
                    assignment: Assignment::default(),
                })
            } else {
                let Some((position, name, account)) = open.next() else { return };
                order = &order[position..];
                placer.on(name, account)
            };
            drop(placer);
            let Some(placement) = placement else { return };
            self.seat(alike.remove(0), Seat { placement, awaited: Vec::new() });
        }
    }

    fn seat(&mut self, at: usize, seat: Seat) {
        let Member { uid, request, shape, is_solitary } = self.group.members[at];
        self.cluster.hold(uid, &seat.placement.node, seat.placement.holder(request));
        self.solitary.extend(is_solitary.then(|| (shape, seat.placement.node.clone())));
        self.judge.seated.insert(uid.clone());
        self.seats.insert(at, seat);
    }

    fn make_room(&mut self, alike: &mut Vec<usize>, order: &[String]) {
        let mut shortlist = Vec::<Evictions>::new();
        let mut is_current = false;
        while let Some(&at) = alike.first().filter(|_| self.dead_ends.len() < MOST_DEAD_ENDS) {
            if shortlist.is_empty() {
                let spare = if self.means == Means::Move { MOST_DEAD_ENDS } else { 0 };
                (shortlist, is_current) = (self.cheapest(at, order, alike.len() + spare), true);
            }
            if shortlist.is_empty() {
                return;
            }
            let listed = shortlist.remove(0);
            let (name, cost) = (listed.placement.node.clone(), listed.cost);
            // Earlier victims may have used up a budget or a loan since.
            let Some(evictions) = (if is_current { Some(listed) } else { self.on_node(at, &name) })
            else {
                continue;
            };
            if evictions.cost > cost {
                enlist(&mut shortlist, evictions);
                continue;
            }
            let freed = evictions
                .victims
                .iter()
                .filter_map(|uid| Some(self.cluster.holder(uid)?.0.to_owned()));
            let touched = freed.chain([name.clone()]).unique().collect_vec();
            if !self.take(at, evictions) {
                self.dead_ends.insert(name);
                continue;
            }
            (_, is_current) = (alike.remove(0), false);
            shortlist.retain(|it| !touched.contains(&it.placement.node));
            let is_meant =
                |name: &&String| self.group.nodes.is_none_or(|all| all.contains(&name.as_str()));
            for name in touched.iter().filter(is_meant).filter(|_| !alike.is_empty()) {
                self.on_node(at, name).into_iter().for_each(|it| enlist(&mut shortlist, it));
            }
        }
    }

    /// The `most` cheapest nodes, the cheapest first. Ties go by `order`, if there is one.
    fn cheapest(&mut self, at: usize, order: &[String], most: usize) -> Vec<Evictions> {
        let (cluster, mut relocator) = (&*self.cluster, self.relocator.clone());
        let mut placer = Self::placer(self.group, self.means, cluster, at);
        let ordered = order.iter().filter_map(|name| Some((name.as_str(), cluster.node(name)?)));
        let nodes = ordered.chain(self.nodes().filter(|_| order.is_empty()));
        let (mut best, mut searched) = (Vec::<Evictions>::new(), 0);
        for node in nodes {
            let to_beat = best.get(most - 1).map(|it| it.cost);
            searched += usize::from(to_beat.is_some());
            let bar = (to_beat, searched > MORE_NODES);
            if let Some(evictions) = self.evictions(at, node, (&mut placer, &mut relocator), bar) {
                enlist(&mut best, evictions);
                best.truncate(most);
            }
        }
        drop(placer);
        self.relocator = relocator;
        best
    }

    fn on_node(&self, at: usize, name: &str) -> Option<Evictions> {
        let mut placer = Self::placer(self.group, self.means, self.cluster, at);
        let node = (name, self.cluster.node(name)?);
        self.evictions(at, node, (&mut placer, &mut self.relocator.clone()), (None, false))
    }

    /// With `is_hasty`, only victims of a lower rank than those of `to_beat` are looked at.
    fn evictions(
        &self,
        at: usize,
        (name, account): (&str, &NodeAccount),
        (placer, relocator): (&mut Placer, &mut Relocator),
        (to_beat, is_hasty): (Option<EvictionCost>, bool),
    ) -> Option<Evictions> {
        let has_cards = account.has_inventory() || self.group.members[at].request.is_empty();
        if !has_cards || self.dead_ends.contains(name) || !self.is_open(at, name, account) {
            return None;
        }
        let mut occupancy = self.judge.occupancy(self.cluster, name, account);
        occupancy.host = self.host(at);
        if let Some(cost) = to_beat.filter(|it| is_hasty && it.breaches == 0) {
            occupancy.candidates.retain(|it| cost.is_above(it.rank));
        }
        if self.means == Means::Move {
            occupancy
                .candidates
                .retain(|it| it.pods.iter().all(|pod| relocator.could_move(self.cluster, pod)));
        }
        if occupancy.leaving.is_empty() && occupancy.candidates.is_empty() && !placer.fits(account)
        {
            return None;
        }
        let evictions = node::make_room(placer, &occupancy, to_beat);
        evictions.filter(|it| self.means != Means::Move || it.cost.breaches == 0)
    }

    /// Returns whether every pod that is moved has a place.
    fn take(&mut self, at: usize, Evictions { cost, victims, placement }: Evictions) -> bool {
        let (member, node) = (&self.group.members[at], placement.node.clone());
        let awaited = self.in_the_way(at, &placement, &victims);
        if self.means == Means::Move {
            self.cluster.hold(member.uid, &node, placement.holder(member.request));
            let Ok(moves) = self.relocator.book(self.cluster, &victims) else {
                self.cluster.release(member.uid);
                return false;
            };
            self.moves.extend(moves);
        } else if !victims.is_empty() {
            let reaches_other_nodes = victims.iter().any(|it| !awaited.contains(it));
            self.victims.push(VictimSet { pods: victims.clone(), reaches_other_nodes });
        }
        self.judge.condemn(self.cluster, &victims);
        self.breaches += cost.breaches;
        self.seat(at, Seat { placement, awaited });
        true
    }

    /// The victims on the placement's node, and the others there whose room it counts on.
    fn in_the_way(&self, at: usize, placement: &Placement, victims: &[Uid]) -> Vec<Uid> {
        let Some(account) = self.cluster.node(&placement.node) else { return Vec::new() };
        let leaving = self.judge.occupancy(self.cluster, &placement.node, account).leaving;
        let own = placement.holder(self.group.members[at].request).allocation;
        let is_on_its_cards =
            |uid: &&Uid| account.holder(uid).is_some_and(|it| it.allocation.meets(&own).is_some());
        let (mut awaited, mut others): (Vec<_>, Vec<_>) =
            leaving.into_iter().partition(is_on_its_cards);
        awaited.extend(victims.iter().filter(|it| account.holder(it).is_some()));
        let mut trial = account.clone();
        // It may also need the CPU or the memory of pods on other cards.
        loop {
            trial.recount_without(|it| awaited.contains(&it));
            match others.pop().filter(|_| !trial.has_host_for(self.host(at))) {
                Some(next) => awaited.push(next),
                None => return awaited.into_iter().cloned().collect(),
            }
        }
    }

    fn lack(&self, at: usize) -> Lack {
        let mut placer = Self::placer(self.group, self.means, self.cluster, at);
        let (mut nearest, is_empty) = (None, self.group.members[at].request.is_empty());
        for (_, account) in self.nodes().filter(|(name, account)| self.is_open(at, name, account)) {
            if is_empty || placer.fits(account) {
                return Lack::Host;
            }
            let unfit = placer.explain(Some(account));
            let nearness = (unfit.nearness(), unfit.cause());
            if nearest.as_ref().is_none_or(|(best, _)| nearness > *best) {
                nearest = Some((nearness, unfit));
            }
        }
        nearest.map_or(Lack::OpenNode, |(_, unfit)| Lack::Cards(unfit.into()))
    }
}

/// After those that cost no more.
fn enlist(list: &mut Vec<Evictions>, evictions: Evictions) {
    list.insert(list.partition_point(|it| it.cost <= evictions.cost), evictions);
}
