//! The made-up pods of the benchmarks. Twenty come to about nine tenths of eight cards.

use aliquot_model::Mib;

#[derive(Clone, Copy)]
pub struct Shape {
    pub millicores: usize,
    pub cards: usize,
    /// Of each card.
    pub thousandths: usize,
}

impl Shape {
    pub const CARD: Mib = Mib(40_000);

    pub fn nth(at: usize) -> Self {
        let draw = at.wrapping_mul(2_654_435_761) >> 7;
        let (cards, thousandths) = match draw % 100 {
            0 => (2, 1000),
            1..10 => (1, 1000),
            _ => (1, [100, 150, 200, 250, 330, 400, 500][draw / 100 % 7]),
        };
        Self { millicores: 500 + draw / 700 % 8 * 500, cards, thousandths }
    }

    pub fn memory(thousandths: usize) -> Mib {
        Mib(Self::CARD.0 * thousandths as u64 / 1000)
    }
}
