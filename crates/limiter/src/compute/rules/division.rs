//! How a card's time is divided between the containers that want it.

use alloc::vec::Vec;

use aliquot_usage::activity::{Terms, WHOLE};

use super::scaled;

/// So that no program waits for ever, and takes that for a fault of the card.
const LEAST: u64 = 10;

/// Each gets what it reserves. The rest goes to the highest priority, in proportion to weights,
/// and what its ceilings leave goes to the next. A weight is a reservation, and those with none
/// split what nobody has reserved.
pub fn rate(own: Terms, others: &[Terms]) -> u64 {
    let all = || others.iter().chain([&own]);
    let floor = |it: &Terms| it.reserved.min(it.ceiling);
    let sum = |each: &dyn Fn(&Terms) -> u64| all().map(each).fold(0, u64::saturating_add);
    let (reserved, with_none) = (sum(&floor), sum(&|it| (it.reserved == 0).into()));
    let weight = |it: &Terms| match it.reserved {
        0 => scaled(WHOLE.saturating_sub(reserved), 1, with_none).max(1),
        reserved => reserved,
    };
    let at = |level: u64, it: &Terms| match it.priority.cmp(&own.priority) {
        core::cmp::Ordering::Less => it.ceiling,
        core::cmp::Ordering::Equal => {
            scaled(weight(it), level, WHOLE).max(it.reserved).min(it.ceiling)
        }
        core::cmp::Ordering::Greater => floor(it),
    };
    let mut level = 0;
    for bit in (0..20).rev() {
        let higher = level | 1u64.wrapping_shl(bit);
        if sum(&|it| at(higher, it)) <= WHOLE {
            level = higher;
        }
    }
    scaled(at(level, &own), WHOLE, reserved.max(WHOLE)).max(LEAST).min(own.ceiling).max(1)
}

/// One for each container.
pub fn distinct<T>(all: impl Iterator<Item = (u64, T)>) -> Vec<T> {
    let mut all: Vec<_> = all.collect();
    all.sort_unstable_by_key(|(tenant, _)| *tenant);
    all.dedup_by_key(|(tenant, _)| *tenant);
    all.into_iter().map(|(_, it)| it).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each is what it reserves, its ceiling and its priority, in percent.
    fn rates<const N: usize>(all: [(u64, u64, u16); N]) -> [u64; N] {
        let all = all.map(|(reserved, ceiling, priority)| Terms {
            reserved: reserved * 10,
            ceiling: ceiling * 10,
            priority,
        });
        core::array::from_fn(|at| (rate(all[at], &[&all[..at], &all[at + 1..]].concat()) + 5) / 10)
    }

    #[test]
    fn spare_time_goes_by_priority_and_then_by_weight() {
        assert_eq!(rates([(1, 100, 1)]), [100]);
        assert_eq!(rates([(20, 100, 1), (60, 100, 1)]), [25, 75]);
        assert_eq!(rates([(20, 100, 1), (60, 65, 1)]), [35, 65]);
        assert_eq!(rates([(30, 100, 1), (0, 100, 1), (0, 100, 1)]), [30, 35, 35]);
        assert_eq!(rates([(20, 100, 0), (60, 100, 1), (0, 100, 1)]), [40, 60, 1]);
        assert_eq!(rates([(20, 30, 0), (10, 100, 1), (10, 100, 2)]), [30, 60, 10]);
    }

    #[test]
    fn reservations_of_more_than_the_card_shrink_alike() {
        assert_eq!(rates([(50, 100, 0), (100, 100, 1), (50, 50, 1)]), [25, 50, 25]);
    }
}
