//! What the free part of a partly used card is worth, for cards of one size.
//!
//! Each size of share has a price. A gap is worth the dearest set of shares that it could still
//! take, softly: near-best sets count too. Prices rise and fall until the gaps that exist, with the
//! fresh cards that will be opened, would take each size as often as it is expected to come.

use std::collections::BTreeMap;

use aliquot_model::{Compute, Mib};

use super::offer::Offer;

const MEMORY_STEPS: usize = 100;
const COMPUTE_STEPS: usize = 20;

/// How much less a set of shares counts for being cheaper, in cards.
const SOFTNESS: f64 = 0.02;
const LEARNING_RATE: f64 = 0.4;
const ROUNDS: usize = 30;

/// Bounds one repricing, in cells times sizes times rounds. The next goes on from where it stopped.
const MAX_STEPS: usize = 200_000;

/// An amount of a card, rounded to the grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cell {
    memory: usize,
    compute: usize,
}

impl Cell {
    const WHOLE: Self = Self { memory: MEMORY_STEPS, compute: COMPUTE_STEPS };

    /// To the nearest step, so that three thirds still make a card.
    pub fn of(memory: Mib, compute: Compute, card: Mib) -> Self {
        let steps = |part: u64, whole: u64, steps: usize| {
            let nearest =
                part.saturating_mul(steps as u64).saturating_add(whole / 2) / whole.max(1);
            usize::try_from(nearest).map_or(steps, |nearest| nearest.min(steps))
        };
        let compute = steps(compute.0.into(), Compute::WHOLE.0.into(), COMPUTE_STEPS);
        Self { memory: steps(memory.0, card.0, MEMORY_STEPS), compute }
    }

    /// The larger of its two fractions of a card.
    fn size(self) -> f64 {
        (self.memory as f64 / MEMORY_STEPS as f64).max(self.compute as f64 / COMPUTE_STEPS as f64)
    }
}

/// The shares of one size that are expected, and the CPU and memory that they need together.
#[derive(Clone, Copy, Default)]
pub(super) struct Fillers {
    pub count: f64,
    pub cpu: f64,
    pub memory: f64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Gaps {
    prices: BTreeMap<Cell, f64>,
    /// Compute is left off the grid while no share reserves any.
    rows: usize,
    offers: Vec<Offer>,
}

struct Size {
    cell: Cell,
    expected: Fillers,
    price: f64,
    /// The price, as the odds that a gap takes this size next.
    odds: f64,
}

impl Gaps {
    pub fn offer(&self, gap: Cell) -> Offer {
        self.offers.get(self.index(gap)).copied().unwrap_or_default()
    }

    /// `gaps` has how many cards have each. As far as the prices are not trusted, a gap is worth
    /// what makes the policy best fit: it opens an idle card last, and the smallest gap first.
    pub fn reprice(&mut self, expected: BTreeMap<Cell, Fillers>, gaps: &[(Cell, f64)], trust: f64) {
        let has_compute = expected.keys().any(|cell| cell.compute > 0);
        self.rows = if has_compute { COMPUTE_STEPS + 1 } else { 1 };
        let size = |(cell, expected): (Cell, Fillers)| {
            let cell = Cell { memory: cell.memory.max(1), ..cell };
            let price = self.prices.get(&cell).copied().unwrap_or(cell.size());
            Size { cell, expected, price, odds: (price / SOFTNESS).exp() }
        };
        let mut sizes: Vec<_> = expected.into_iter().map(size).collect();
        let mut present = vec![0.0; self.index(Cell::WHOLE) + 1];
        gaps.iter().for_each(|(gap, count)| present[self.index(*gap)] += count);
        let fresh: f64 = sizes.iter().map(|it| it.expected.count * it.cell.size()).sum();

        let rounds = (MAX_STEPS / (present.len() * sizes.len()).max(1)).clamp(2, ROUNDS);
        for _ in 0..rounds {
            let used = self.uses(&sizes, &present, fresh);
            for (size, used) in sizes.iter_mut().zip(used) {
                // Odds that have overflowed are far too high.
                let shortfall = Some((size.expected.count / used).ln()).filter(|it| !it.is_nan());
                let step = shortfall.map_or(-1.0, |it| (LEARNING_RATE * it).clamp(-1.0, 1.0));
                size.price = (size.price + SOFTNESS * step).clamp(-0.1, 1.1);
                size.odds = (size.price / SOFTNESS).exp();
            }
        }
        self.prices = sizes.iter().map(|size| (size.cell, size.price)).collect();
        self.offers = self.offers(&sizes, trust);
    }

    fn index(&self, cell: Cell) -> usize {
        cell.memory * self.rows + cell.compute.min(self.rows.saturating_sub(1))
    }

    /// For the gaps with this much memory that can take `share`, the first one's index, the index
    /// of what it would have left, and how many there are.
    fn takers(&self, memory: usize, share: Cell) -> Option<(usize, usize, usize)> {
        let left = memory.checked_sub(share.memory)? * self.rows;
        Some((memory * self.rows + share.compute, left, self.rows - share.compute))
    }

    /// For each gap, the summed odds of all the ways to fill it, leaving it empty included.
    fn ways(&self, sizes: &[Size]) -> Vec<f64> {
        let mut ways = vec![1.0; self.index(Cell::WHOLE) + 1];
        for memory in 1..=MEMORY_STEPS {
            for size in sizes {
                let Some((gap, left, count)) = self.takers(memory, size.cell) else { break };
                (0..count).for_each(|at| ways[gap + at] += size.odds * ways[left + at]);
            }
        }
        ways
    }

    /// How many of each size the present gaps and `fresh` cards would take, at these prices.
    fn uses(&self, sizes: &[Size], present: &[f64], fresh: f64) -> Vec<f64> {
        let ways = self.ways(sizes);
        let mut reach: Vec<_> =
            present.iter().zip(&ways).map(|(count, ways)| count / ways).collect();
        // A fresh card costs 1, and more are opened the more their fill exceeds that.
        reach[self.index(Cell::WHOLE)] += fresh * (-1.0 / SOFTNESS).exp();
        let mut used = vec![0.0; sizes.len()];
        for memory in (1..=MEMORY_STEPS).rev() {
            for (size, used) in sizes.iter().zip(&mut used) {
                let Some((gap, left, count)) = self.takers(memory, size.cell) else { break };
                for at in 0..count {
                    let taken = reach[gap + at] * size.odds;
                    *used += taken * ways[left + at];
                    reach[left + at] += taken;
                }
            }
        }
        used
    }

    #[expect(clippy::cast_possible_truncation, reason = "an estimate needs no more precision")]
    fn offers(&self, sizes: &[Size], trust: f64) -> Vec<Offer> {
        let ways = self.ways(sizes);
        let worth = |(at, ways): (usize, &f64)| {
            let memory = (at / self.rows) as f64 / MEMORY_STEPS as f64;
            let worth =
                trust * (SOFTNESS * ways.ln()).min(1.0) + (1.0 - trust) * memory * memory / 2.0;
            Offer { gaps: worth as f32, ..Offer::default() }
        };
        let mut offers: Vec<_> = ways.iter().enumerate().map(worth).collect();
        for memory in 1..=MEMORY_STEPS {
            for Size { cell, expected: Fillers { count: pods, cpu, memory: host }, odds, .. } in
                sizes
            {
                let Some((gap, left, count)) = self.takers(memory, *cell) else { break };
                for (gap, left) in (gap..gap + count).zip(left..) {
                    let chance = Some(odds * ways[left] / ways[gap]).filter(|it| it.is_finite());
                    let (chance, rest) = (chance.unwrap_or(0.0) as f32, offers[left]);
                    offers[gap].cpu += chance * (rest.cpu + (cpu / pods) as f32);
                    offers[gap].memory += chance * (rest.memory + (host / pods) as f32);
                }
            }
        }
        offers
    }
}
