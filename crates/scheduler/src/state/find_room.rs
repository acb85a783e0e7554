//! Puts waiting pods to the search for room, and books what it finds.
//!
//! kube-scheduler calls filter for one pod at a time, and not at all if every node lacks CPU,
//! memory or slots. So for gangs, reclaiming and moves the state judges nodes by itself, and learns
//! from each call which nodes kube-scheduler refuses for reasons that only it knows.

use std::collections::{BTreeSet, HashSet};
use std::time::Instant;

use aliquot_model::{Card, NodeAccount, Profile, Request, Uid};
use aliquot_placement::room::{self, Group, Means, Member, Room, Seat, Shortfall};

use super::reservation::{RESERVATION_LIFE, Reservation, Stage, Waiter};
use super::store::SchedulerState;

/// The nodes that a search may use.
#[derive(Clone, Copy)]
pub(super) enum Reach<'a> {
    /// kube-scheduler has found that these lack nothing but room on their cards.
    Offered(&'a [&'a str]),
    /// Those that the state takes to be open, of these or of all.
    Known(Option<&'a [&'a str]>),
}

/// Whether kube-scheduler would pass the node over for what its pods have taken.
pub(super) fn is_crowded(account: &NodeAccount, request: &Request) -> bool {
    // Each profile is a resource of its own.
    let lacks = |profile: Option<Profile>| {
        let free = |card: &Card| match profile.and_then(|it| card.slicing()?.profile(it)) {
            Some(cut) => cut.left_of_limit(&card.places).try_into().unwrap_or(u32::MAX),
            None if profile.is_some() && card.device.profile() != profile => 0,
            None => card.device.slots.saturating_sub(card.load.slots),
        };
        let asks = request.asks.iter().filter(|it| it.ask.profile == profile);
        account.cards().iter().map(free).sum::<u32>()
            < asks.map(|it| it.ask.count).fold(0, u32::saturating_add)
    };
    !account.has_host_for(request.host)
        || !request.constraints.by_claim && request.asks.iter().any(|it| lacks(it.ask.profile))
}

impl SchedulerState {
    /// A probe has only the pod's nominated node, and says nothing of the others.
    pub(super) fn note_offered(&mut self, uid: &Uid, candidates: &[&str], is_probe: bool) {
        let Some(Waiter { pending, .. }) = self.waiters.get(uid) else { return };
        let ruled_out = (!is_probe).then(|| {
            let offered: HashSet<_> = candidates.iter().copied().collect();
            let is_unexplained = |(name, account): &(&str, &NodeAccount)| {
                (account.has_inventory() || pending.request.is_empty())
                    && !offered.contains(name)
                    && !is_crowded(account, &pending.request)
                    && pending.selection.as_ref().is_some_and(|it| self.is_selected(it, name))
            };
            self.cluster.nodes().filter(is_unexplained).map(|(name, _)| name.to_owned()).collect()
        });
        if let Some(waiter) = self.waiters.get_mut(uid) {
            (waiter.is_unheard, waiter.ruled_out) =
                (false, Some(ruled_out.or(waiter.ruled_out.take()).unwrap_or_default()));
        }
    }

    /// The pods' own reservations are no obstacle, and stay as they are.
    pub(super) fn find_room(
        &mut self,
        members: &[Uid],
        reach: Reach,
        means: Means,
    ) -> Result<Room, Shortfall> {
        let mut lifted = members.to_vec();
        if means == Means::Move {
            lifted.extend(self.kept_for());
        }
        self.without_reservations(&lifted, |state| {
            let mut cluster = std::mem::take(&mut state.cluster);
            let found = state.search(&mut cluster, members, reach, means);
            state.cluster = cluster;
            found
        })
    }

    fn search(
        &self,
        cluster: &mut aliquot_placement::ClusterState,
        members: &[Uid],
        reach: Reach,
        means: Means,
    ) -> Result<Room, Shortfall> {
        let waiters: Vec<_> = members.iter().filter_map(|uid| self.waiters.get(uid)).collect();
        let is_alike = |one: &Waiter, other: &Waiter| {
            let key = |it: &Waiter| (it.pending.is_solitary, it.was_let_down);
            key(one) == key(other)
                && (&one.pending.request, &one.pending.selection)
                    == (&other.pending.request, &other.pending.selection)
        };
        // One that kube-scheduler has yet to show is taken to be like its siblings.
        let mut shapes = Vec::<(&Waiter, Option<&BTreeSet<String>>)>::new();
        let mut shape_of = vec![0; waiters.len()];
        let (shown, unshown): (Vec<_>, Vec<_>) =
            (0..waiters.len()).partition(|at| waiters[*at].ruled_out.is_some());
        for at in shown.into_iter().chain(unshown) {
            let (own, ruled_out) = (waiters[at], waiters[at].ruled_out.as_ref());
            let same = shapes.iter().position(|it| {
                is_alike(it.0, own) && ruled_out.is_none_or(|own| it.1 == Some(own))
            });
            shape_of[at] = same.unwrap_or(shapes.len());
            shapes.extend(same.is_none().then_some((own, ruled_out)));
        }
        let is_open = |at: usize, name: &str, account: &NodeAccount| {
            let (Waiter { pending, was_let_down, .. }, ruled_out) = shapes[shape_of[at]];
            // If kube-scheduler has never offered it a node, it has refused each that is not crowded.
            let is_harmless = matches!(means, Means::Free | Means::Overtake | Means::Leaving);
            let seems_open = || {
                ruled_out.map_or_else(
                    || is_harmless || is_crowded(account, &pending.request),
                    |it| !it.contains(name),
                ) && !(*was_let_down && is_crowded(account, &pending.request))
                    && pending.selection.as_ref().is_some_and(|it| self.is_selected(it, name))
            };
            self.why_blocked(name, pending).is_none()
                && (matches!(reach, Reach::Offered(_)) || seems_open())
        };
        let domains = |name: &str| {
            let value = |key: &String| self.node_traits.get(name)?.labels.get(key);
            self.teams.gang_topology.iter().map(value).collect()
        };

        let bound = members
            .first()
            .and_then(|it| self.gangs.of(it))
            .into_iter()
            .flat_map(|it| it.bound.keys());
        let anchors: Vec<_> =
            bound.filter_map(|uid| Some(cluster.holder(uid)?.0.to_owned())).collect();
        let group = Group {
            members: (waiters.iter().zip(&shape_of))
                .map(|(Waiter { pending: it, .. }, &shape)| Member {
                    uid: &it.meta.pod.uid,
                    request: &it.request,
                    shape,
                    is_solitary: it.is_solitary,
                })
                .collect(),
            priority: waiters.iter().map(|it| it.pending.meta.priority).min().unwrap_or(0),
            policy: self.policy,
            is_open: &is_open,
            nodes: match reach {
                Reach::Offered(nodes) => Some(nodes),
                Reach::Known(nodes) => nodes,
            },
            counts_host: matches!(reach, Reach::Known(_)),
            anchors: anchors.iter().map(String::as_str).collect(),
            domains: &domains,
        };
        let view = self.view(members, cluster.has_guarantees());
        room::find(cluster, &group, &view, means)
    }

    /// How the pods may have others evicted, the stronger way first.
    pub(super) fn means_of(&self, members: &[Uid]) -> Vec<Means> {
        let all = || members.iter().filter_map(|uid| self.waiters.get(uid)).map(|it| &it.pending);
        let is_ours = all().all(|it| !it.is_foreign)
            && members.iter().all(|uid| !self.unassigned_pods.contains_key(uid));
        let outranks = all().all(|it| it.meta.priority > self.lowest_priority);
        // Or it would evict the pod that it gave way to, or the next idle one, and so on in a circle.
        let has_given_way = all().any(|it| self.has_given_way(&it.meta));
        match is_ours && !has_given_way {
            true if all().all(|it| it.may_preempt) => Means::of(
                &self.cluster,
                all().map(|it| &it.request),
                outranks || !self.idle.is_empty(),
            ),
            true if outranks && !self.long_waits.is_empty() => vec![Means::Overtake],
            _ => Vec::new(),
        }
    }

    pub(super) fn find_victims(&mut self, members: &[Uid], reach: Reach) -> Option<(Room, Means)> {
        let mut means = self.means_of(members).into_iter();
        means.find_map(|means| Some((self.find_room(members, reach, means).ok()?, means)))
    }

    /// A pod does not compete with itself.
    pub(super) fn without_reservations<T>(
        &mut self,
        pods: &[Uid],
        look: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let mut lifted = Vec::new();
        for uid in pods {
            lifted.extend(
                self.cluster.holder(uid).map(|(node, it)| (uid, node.to_owned(), it.clone())),
            );
            self.cluster.release(uid);
        }
        let seen = look(self);
        lifted
            .into_iter()
            .for_each(|(uid, node, holder)| drop(self.cluster.hold(uid, &node, holder)));
        seen
    }

    /// Books the pods on top of those that leave for them, so that nobody else can take the room.
    /// The first of them has all the victims, which are thus evicted together or not at all.
    pub(super) fn keep(&mut self, members: &[Uid], (room, means): (Room, Means), now: Instant) {
        let (Room { seats, mut victims, breaches, .. }, mut displaced) = (room, Vec::new());
        for (uid, Seat { placement, awaited }) in members.iter().zip(seats) {
            let (reserved, awaited): (Vec<_>, Vec<_>) =
                awaited.into_iter().partition(|it| self.is_only_reserved(it));
            let reservation = Reservation {
                placement,
                stage: Stage::Nominated(awaited),
                due: now + RESERVATION_LIFE,
            };
            let is_new = self.book(uid, reservation);
            let Some(waiter) = self.waiters.get_mut(uid) else { continue };
            (waiter.victims, waiter.reclaims) =
                (std::mem::take(&mut victims), means == Means::Reclaim);
            (waiter.breaks_budgets, waiter.abandoned) = (breaches > 0, None);
            self.nominees.insert(uid.clone());
            if is_new || !waiter.victims.is_empty() {
                waiter.rests_until = now;
            }
            // Reservations made since then have allowed for this one.
            displaced.extend(reserved.into_iter().filter(|_| is_new));
        }
        displaced.iter().for_each(|lower| self.withdraw(lower));
    }

    /// Whether all else that the pod and its gang wait for is on its way out. Until then its own
    /// evictions could turn out to be in vain.
    pub(super) fn may_evict_for(&self, uid: &Uid) -> bool {
        let Some(Waiter { victims, .. }) = self.waiters.get(uid) else { return false };
        let is_moved_for_it = |pod: &Uid| {
            self.moves
                .under_way
                .get(pod)
                .is_some_and(|it| it.entry.beneficiary.as_ref() == Some(uid))
        };
        let goes = |pod: &&Uid| {
            self.meta(pod).is_none_or(|it| it.is_leaving)
                || victims.contains(pod)
                || is_moved_for_it(pod)
        };
        let members = self.gangs.round_of(uid).into_iter().flat_map(|it| &it.members).chain([uid]);
        members.flat_map(|it| self.awaited_by(it)).all(|it| goes(&it))
    }

    /// Returns whether the pod had no such place before.
    pub(super) fn book(&mut self, uid: &Uid, reservation: Reservation) -> bool {
        let Some(waiter) = self.waiters.get_mut(uid) else { return false };
        let Reservation { placement, .. } = &reservation;
        let is_new = waiter
            .reservation
            .as_ref()
            .is_none_or(|it| it.placement != *placement || it.stage == Stage::Kept);
        self.roomier.add(self.cluster.hold(
            uid,
            &placement.node,
            reservation.holder(&waiter.pending.request),
        ));
        waiter.reservation = Some(reservation);
        is_new
    }
}
