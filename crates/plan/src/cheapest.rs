//! Searches for the cheapest numbers of nodes that will do. Each try is a whole plan, so tries are few.

use std::cmp::Reverse;
use std::collections::HashMap;

use itertools::{Itertools, iproduct};

/// How many of each kind.
pub type Counts = Vec<usize>;

pub struct Search<'a> {
    /// None is 0.
    prices: &'a [u64],
    most: &'a [usize],
    /// If those nodes will do, how many of them get any pods.
    attempt: &'a mut dyn FnMut(&[usize]) -> Option<Counts>,
    tried: HashMap<Counts, Option<Counts>>,
    tries: usize,
    best: Counts,
}

/// Where to look for the fewest pods left. A small pod can take the one place of a large one, so the
/// most nodes are not always the best.
pub fn starts(most: &[usize], tries: usize) -> Vec<Counts> {
    let all = most
        .iter()
        .map(|most| (0..=*most).rev())
        .multi_cartesian_product()
        .take(tries + 1)
        .collect_vec();
    let alone = |kind| {
        most.iter().enumerate().map(|(at, most)| if at == kind { *most } else { 0 }).collect()
    };
    if all.len() <= tries {
        all
    } else {
        [most.to_vec()].into_iter().chain((0..most.len()).map(alone)).collect()
    }
}

/// `start` must do, with only `used` of them getting pods. Returns the best that it has found, and
/// whether all that is cheaper has been tried.
pub fn search(
    (prices, most): (&[u64], &[usize]),
    (start, used): (Counts, Counts),
    tries: usize,
    attempt: &mut dyn FnMut(&[usize]) -> Option<Counts>,
) -> (Counts, bool) {
    let mut search = Search { prices, most, attempt, tried: HashMap::new(), tries, best: start };
    search.improves(used);
    while search.exchange() || search.trim() {}
    let is_least = search.exhaust();
    (search.best, is_least)
}

impl Search<'_> {
    fn cost(&self, counts: &[usize]) -> u64 {
        cost(counts, self.prices)
    }

    fn attempt(&mut self, counts: &Counts) -> Option<Counts> {
        if !self.tried.contains_key(counts) && self.tried.len() < self.tries {
            self.tried.insert(counts.clone(), (self.attempt)(counts));
        }
        self.tried.get(counts)?.clone()
    }

    /// Fewer nodes seldom do where more did not, so only `exhaust` tries them.
    fn improves(&mut self, counts: Counts) -> bool {
        let is_within = |other: &Counts| counts.iter().zip(other).all(|(own, other)| own <= other);
        let is_hopeless = self.tried.iter().any(|(other, used)| used.is_none() && is_within(other));
        let is_worth_it = !is_hopeless && self.cost(&counts) < self.cost(&self.best);
        let Some(used) = is_worth_it.then(|| self.attempt(&counts)).flatten() else { return false };
        self.best = counts;
        self.improves(used);
        true
    }

    fn dearest_first(&self) -> Vec<usize> {
        (0..self.prices.len()).sorted_by_key(|kind| Reverse(self.prices[*kind])).collect()
    }

    /// Leaves out nodes, in steps that double for as long as that works.
    fn trim(&mut self) -> bool {
        let before = self.best.clone();
        for kind in self.dearest_first() {
            let mut step = 1;
            while step > 0 {
                let mut fewer = self.best.clone();
                fewer[kind] = fewer[kind].saturating_sub(step);
                step = if self.improves(fewer) { step * 2 } else { step / 2 };
            }
        }
        self.best != before
    }

    /// Trades some nodes of one kind for all of another that cost less, the largest trades first.
    fn exchange(&mut self) -> bool {
        let (best, kinds) = (self.best.clone(), self.dearest_first());
        let trade = |(halvings, &from, &to): (u32, &usize, &usize)| {
            let (mut counts, sold) = (best.clone(), best[from].div_ceil(1 << halvings));
            let budget = (sold as u64 * self.prices[from]).checked_sub(1).filter(|_| from != to)?;
            let bought = usize::try_from(budget / self.prices[to]).ok().filter(|it| *it > 0)?;
            (counts[from], counts[to]) =
                (best[from] - sold, best[to].saturating_add(bought).min(self.most[to]));
            Some(counts)
        };
        let trades = iproduct!(0..16, &kinds, &kinds).filter_map(trade).unique().collect_vec();
        // Half of the tries that are left are kept for trimming.
        let end = self.tried.len().midpoint(self.tries);
        trades.into_iter().any(|it| self.tried.len() < end && self.improves(it))
    }

    /// Tries all that is cheaper, if there are tries enough for that.
    fn exhaust(&mut self) -> bool {
        let (bound, mut all) = (self.cost(&self.best), vec![Counts::new()]);
        for most in self.most {
            let longer = all.iter().flat_map(|start| {
                let each = (0..=*most).map(|count| [start.as_slice(), &[count]].concat());
                each.take_while(|it| self.cost(it) < bound)
            });
            all = longer.take(self.tries + 1).collect();
        }
        if all.len() + self.tried.len() > self.tries {
            return false;
        }
        all.sort_by_key(|it| self.cost(it));
        all.into_iter()
            .find(|it| self.attempt(it).is_some())
            .into_iter()
            .for_each(|it| self.best = it);
        true
    }
}

pub fn cost(counts: &[usize], prices: &[u64]) -> u64 {
    counts.iter().zip(prices).map(|(count, price)| *count as u64 * price).sum()
}
