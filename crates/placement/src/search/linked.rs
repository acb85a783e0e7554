//! Picks the best-linked set of cards, by branch and bound. The policy's cost breaks ties.

use std::cmp::Reverse;

use aliquot_model::hardware::topology::Topology;

use super::cost::Cost;

/// A card that has room, by its position on the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate {
    pub cost: Cost,
    pub at: usize,
}

/// The lower, the better.
pub(super) type Rank = (Reverse<u64>, Cost);

struct Linker<'a> {
    topology: &'a Topology,
    /// Sorted.
    open: &'a [Candidate],
    /// For each of `open`, the sum of its 0, 1, 2 and so on best links to the others.
    reach: Vec<Vec<u64>>,
    steps_left: &'a mut u32,
    picked: Vec<usize>,
    best: Option<(Rank, Vec<usize>)>,
}

/// One of `open` that may still be picked, and the sum of its links to the set so far.
#[derive(Clone, Copy)]
struct Prospect {
    number: usize,
    gain: u64,
}

/// The `want` cards of `open` that go best with `kept`. The first set that it tries is the greedy
/// one, and once `steps_left` runs out it returns the best so far.
pub fn best_set(
    topology: &Topology,
    kept: &[usize],
    open: &[Candidate],
    want: usize,
    steps_left: &mut u32,
) -> Option<(Rank, Vec<usize>)> {
    let reach = |one: &Candidate| {
        let others = open.iter().filter(|other| other.at != one.at);
        let mut links: Vec<_> = others.map(|other| topology.between(one.at, other.at)).collect();
        links.sort_unstable_by_key(|link| Reverse(*link));
        let sums = links.into_iter().take(want).scan(0, |sum, link| {
            *sum += link;
            Some(*sum)
        });
        [0].into_iter().chain(sums).collect()
    };
    let prospect = |(number, card): (usize, &Candidate)| Prospect {
        number,
        gain: kept.iter().map(|other| topology.between(card.at, *other)).sum(),
    };
    let reach = open.iter().map(reach).collect();
    let mut linker = Linker { topology, open, reach, steps_left, picked: Vec::new(), best: None };
    linker.extend(open.iter().enumerate().map(prospect).collect(), want, 0, Cost::default());
    linker.best
}

impl Linker<'_> {
    /// `links` and `cost` are those of the cards picked so far.
    fn extend(&mut self, mut prospects: Vec<Prospect>, want: usize, links: u64, cost: Cost) {
        if want == 0 {
            let rank = (Reverse(links), cost);
            if self.best.as_ref().is_none_or(|(best, _)| rank < *best) {
                self.best = Some((rank, self.picked.clone()));
            }
            return;
        }
        while prospects.len() >= want {
            // Twice the most that a card can add, as a link between two new cards counts for both.
            let hope = |it: &Prospect| 2 * it.gain + self.reach[it.number][want - 1];
            if let Some((best, _)) = &self.best {
                let mut hopes: Vec<_> = prospects.iter().map(hope).collect();
                hopes.select_nth_unstable_by_key(want - 1, |hope| Reverse(*hope));
                let most = links + hopes[..want].iter().sum::<u64>() / 2;
                let cheapest = prospects[..want].iter().map(|it| self.open[it.number].cost);
                if *self.steps_left == 0 || (Reverse(most), cost + cheapest.sum()) >= *best {
                    return;
                }
                *self.steps_left -= 1;
            }
            let Some(&next) = prospects.iter().min_by_key(|it| Reverse(hope(it))) else { return };
            let card = self.open[next.number];
            let beside = |Prospect { number, gain }: &Prospect| Prospect {
                number: *number,
                gain: gain + self.topology.between(card.at, self.open[*number].at),
            };
            let others = prospects.iter().filter(|it| it.number != next.number).map(beside);
            let others = others.collect();
            self.picked.push(card.at);
            self.extend(others, want - 1, links + next.gain, cost + card.cost);
            self.picked.pop();
            // Its fellow parts of one card have the same links, and cost no less.
            prospects.retain(|it| !self.topology.are_one_card(card.at, self.open[it.number].at));
        }
    }
}
