//! Which kinds of card will run out before the others, because some pods can use no other.
//!
//! The recent pods are spread over the free cards as evenly as their demands allow. A kind that is
//! then under more pressure than another that some of its pods could use costs more, by enough to
//! outweigh the premium.

use std::collections::BTreeMap;

const ROUNDS: usize = 50;

/// A kind costs more from this many times the other's pressure, and steeply, up to the highest price.
const MARGIN: f32 = 1.25;
const STEEPNESS: i32 = 4;
const HIGHEST: f32 = 4.0;

/// By kind, from 1. `asked` has how much was asked for by the pods that can use just each set of
/// kinds, and `free` has how much there is of each kind, which is never 0.
pub(super) fn prices(asked: &BTreeMap<Vec<usize>, f32>, free: &[f32]) -> Vec<f32> {
    let by_size = |kinds: &Vec<usize>| kinds.iter().map(|kind| free[*kind]).collect();
    let mut splits: Vec<Vec<f32>> = asked.keys().map(by_size).collect();
    let mut pressure = vec![0.0; free.len()];
    for _ in 0..ROUNDS {
        pressure.fill(0.0);
        for ((kinds, amount), split) in asked.iter().zip(&mut splits) {
            let sum: f32 = split.iter().sum();
            for (kind, part) in kinds.iter().zip(split) {
                *part *= amount / sum;
                pressure[*kind] += *part / free[*kind];
            }
        }
        for (kinds, split) in asked.keys().zip(&mut splits) {
            kinds.iter().zip(split).for_each(|(kind, part)| *part /= pressure[*kind]);
        }
    }
    let price = |(kind, own): (usize, &f32)| {
        let others = asked.keys().filter(|kinds| kinds.contains(&kind)).flatten();
        let least = others.map(|other| pressure[*other]).fold(f32::MAX, f32::min);
        (own / least / MARGIN).max(1.0).powi(STEEPNESS).min(HIGHEST)
    };
    pressure.iter().enumerate().map(price).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_is_dear_only_if_those_who_insist_on_it_need_more_than_their_part() {
        let with = |insisting, free: &[f32]| {
            prices(&[(vec![0], insisting), (vec![0, 1], 100.0 - insisting)].into(), free)
        };
        assert_eq!(with(20.0, &[10.0, 10.0]), [1.0, 1.0]);
        assert_eq!(with(80.0, &[10.0, 10.0]), [HIGHEST, 1.0]);
        assert_eq!(with(20.0, &[1.0, 10.0]), [HIGHEST, 1.0]);
        assert_eq!(with(20.0, &[10.0, 10.0, 1.0]), [1.0; 3], "no pod can use the third");
        assert_eq!(prices(&BTreeMap::new(), &[1.0]), [1.0]);
        let two_vendors = [(vec![0], 80.0), (vec![0, 1], 20.0), (vec![2], 1.0)].into();
        assert_eq!(prices(&two_vendors, &[10.0; 3]), [HIGHEST, 1.0, 1.0]);
    }
}
