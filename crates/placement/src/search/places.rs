//! The part of the search for a container that may have instances cut for it.
//!
//! Several of them can be on one card, and each takes places from the next. So they are picked one
//! at a time, beside the devices that exist.

use aliquot_model::{Card, Load, NodeAccount, Place, Share};

use super::cards::{Cut, MAX_DEAD_ENDS, Search, peak, without};
use super::cost::{Cost, place_cost};
use super::instances::{self, Size, Worth};
use super::linked::Candidate;

#[derive(Clone, Copy)]
struct Pick {
    cost: Cost,
    at: usize,
    /// `None` for a device that exists.
    cut: Option<Share>,
    /// Whether it is an instance that the pod has anyway.
    is_borrowed: bool,
}

impl Pick {
    fn key(self) -> (usize, Option<Place>) {
        (self.at, self.cut.and_then(Share::place))
    }
}

impl Search<'_> {
    /// Completes a container's set in every way if it must, the best first, and then those of the
    /// later containers. `open` are the devices that have room. No set with one of `barred` works.
    pub(super) fn pick_one_by_one(
        &mut self,
        account: &NodeAccount,
        depth: usize,
        open: &[Candidate],
        mut barred: Vec<(usize, Option<Place>)>,
    ) -> bool {
        let position = self.chosen.len();
        if position == self.steps[depth].cards().end {
            return self.descend(account, depth + 1);
        }
        let mut picks = self.picks(account, depth, open);
        picks.retain(|it| !barred.contains(&it.key()));
        picks.sort_unstable_by_key(|it| (it.cost, it.key()));
        for (rank, pick) in picks.iter().enumerate() {
            let is_alike = |it: &Pick| {
                it.key().1 == pick.key().1 && self.are_twins(account, depth, it.at, pick.at)
            };
            if self.dead_ends > MAX_DEAD_ENDS {
                return false;
            } else if picks[..rank].iter().any(is_alike) {
                continue;
            }
            let Pick { cost, at, cut, is_borrowed } = *pick;
            self.chosen.push(at);
            match cut {
                Some(share) => {
                    self.cuts.push(Cut { position, depth, at, share, is_borrowed, cost })
                }
                None => self.load(account, depth, position..position + 1, Load::plus),
            }
            barred.push(pick.key());
            if self.exceeded(account).is_none()
                && self.pick_one_by_one(account, depth, open, barred.clone())
            {
                return true;
            }
            match cut {
                Some(_) => drop(self.cuts.pop()),
                None => self.load(account, depth, position..position + 1, without),
            }
            self.chosen.pop();
            self.dead_ends += 1;
        }
        false
    }

    fn picks(&self, account: &NodeAccount, depth: usize, open: &[Candidate]) -> Vec<Pick> {
        let (step, cards) = (&self.steps[depth], account.cards());
        let existing = open.iter().filter(|it| self.cut_load(it.at).is_idle());
        let mut picks: Vec<_> = existing
            .map(|it| Pick { cost: it.cost, at: it.at, cut: None, is_borrowed: false })
            .collect();
        for (at, card) in cards.iter().enumerate() {
            if instances::slicing(self.request, &step.owner.ask, card).is_some() {
                picks.extend(self.borrowable(depth, at, card));
                picks.extend(self.fresh(account, depth, at, card).into_iter().flatten());
            }
        }
        let pinned = self.pods_card(depth).filter(|_| step.owner.ask.on_pods_card);
        let first = self.chosen.get(step.first).filter(|_| self.request.constraints.numa_bound);
        picks.retain(|pick| {
            pinned.is_none_or(|it| it == pick.at)
                && first.is_none_or(|it| cards[*it].device.numa == cards[pick.at].device.numa)
        });
        picks
    }

    /// The pod's instances that hold the container, and that no other has while it runs.
    fn borrowable(&self, depth: usize, at: usize, card: &Card) -> impl Iterator<Item = Pick> {
        let (own, size) = (&self.steps[depth].stages, Size::of(&self.steps[depth].owner.ask));
        let is_in_use = move |share: Share| {
            let users = self.cuts.iter().filter(move |it| (it.at, it.share) == (at, share));
            users
                .map(|it| &self.steps[it.depth].stages)
                .any(|it| it.start < own.end && own.start < it.end)
        };
        let holds = move |share: &Share| share.place().is_some_and(|it| size.is_held_at(it, card));
        let idle = self.own_cuts(at).filter(move |it| holds(it) && !is_in_use(*it));
        idle.map(move |it| Pick { cost: Cost::default(), at, cut: Some(it), is_borrowed: true })
    }

    fn fresh(
        &self,
        account: &NodeAccount,
        depth: usize,
        at: usize,
        card: &Card,
    ) -> Option<Vec<Pick>> {
        let (ask, beside) =
            (&self.steps[depth].owner.ask, peak(self.row(at)).plus(self.cut_load(at)));
        let profile = instances::profile(self.request, ask, account, card, beside).ok()?;
        let (worth, mut taken) = (Worth::new(card.slicing()?, &self.recent), self.taken(at, card));
        let before = worth.of(&taken);
        let places = profile.free_places(&taken);
        let pick = |place: Place| {
            taken.push(place);
            let (share, loss) = (Share::cut(profile, place.start), before - worth.of(&taken));
            taken.pop();
            let cost = place_cost(self.policy, card, beside, share, loss);
            Pick { cost, at, cut: Some(share), is_borrowed: false }
        };
        Some(places.map(pick).collect())
    }
}
