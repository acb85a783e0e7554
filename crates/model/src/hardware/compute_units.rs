//! Divides an AMD card's compute units between its containers, for ROCm's `HSA_CU_MASK`.

use std::collections::BTreeSet;
use std::fmt;

use crate::Compute;

/// No card has more, and it bounds what a damaged list can cost.
const MAX_UNITS: u32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// ROCm numbers the cards that it can open in this order.
    pub order: u64,
    pub units: u32,
    /// Where two units form a work-group processor, it is not valid to disable one of them.
    pub are_paired: bool,
    /// The driver deals a mask's bits to the dies in turn, and none may be left with nothing.
    pub dies: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Units(pub BTreeSet<u32>);

impl Layout {
    /// The units for a share, rounded down, and none of `taken`. `borrowable` are those of the
    /// pod's containers that never run beside this one, so the pod takes no more than its peak.
    pub fn choose(self, share: Compute, taken: &Units, borrowable: &Units) -> Units {
        let step = if self.are_paired { 2 } else { 1 };
        let groups = self.units.min(MAX_UNITS) / step;
        let want = (groups * share.0.min(1000) / 1000).max(self.dies).max(1) as usize;
        let free: Vec<_> = (0..groups).filter(|group| !taken.0.contains(&(group * step))).collect();
        let (mut chosen, rest): (Vec<_>, Vec<_>) =
            free.iter().partition(|group| borrowable.0.contains(&(*group * step)));
        chosen.truncate(want);
        let more = want - chosen.len();
        let run =
            rest.windows(more.max(1)).find(|run| run.windows(2).all(|pair| pair[0] + 1 == pair[1]));
        chosen.extend(run.unwrap_or(&rest).iter().take(more));
        // Shares that were rounded up can fill a small card, and an empty mask would mean all of it.
        if chosen.is_empty() {
            chosen.extend((0..groups).rev().take(want));
        }
        Units(chosen.into_iter().flat_map(|group| group * step..(group + 1) * step).collect())
    }
}

impl Units {
    /// The reverse of `Display`.
    pub fn read(text: &str) -> Self {
        let range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            Some(first.parse().ok()?..=last.parse::<u32>().ok()?.min(MAX_UNITS))
        };
        Self(text.split(',').filter_map(range).flatten().collect())
    }
}

impl fmt::Display for Units {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all: Vec<_> = self.0.iter().copied().collect();
        let spell = |run: &[u32]| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run.iter().map(u32::to_string).collect(),
        };
        f.write_str(
            &all.chunk_by(|one, next| one + 1 == *next).map(spell).collect::<Vec<_>>().join(","),
        )
    }
}

#[cfg(test)]
mod tests {
    use crate::fixtures::seeded;
    use proptest::prelude::*;

    use super::*;

    const MI300X: Layout = Layout { order: 0, units: 304, are_paired: false, dies: 8 };
    const RADEON: Layout = Layout { order: 0, units: 70, are_paired: true, dies: 1 };

    #[test]
    fn a_share_gets_whole_groups_that_nobody_else_has() {
        let cases = [
            ("a quarter", MI300X, 25, "", "", "0-75"),
            ("beside another", MI300X, 25, "0-75", "", "76-151"),
            ("in one run if there is one", MI300X, 25, "10-75", "", "76-151"),
            ("else in pieces", MI300X, 25, "38-265", "", "0-37,266-303"),
            ("one for each die", MI300X, 1, "", "", "0-7"),
            ("after its own init container", MI300X, 25, "", "200-259", "0-15,200-259"),
            ("in pairs", RADEON, 25, "0-1", "", "2-17"),
            ("never none", RADEON, 1, "0-69", "", "68-69"),
        ];
        for (case, layout, percent, taken, borrowable, expected) in cases {
            let units = layout.choose(
                Compute::from_percent(percent),
                &Units::read(taken),
                &Units::read(borrowable),
            );
            assert_eq!(units.to_string(), expected, "{case}");
        }
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn shares_that_come_and_go_stay_disjoint(events in prop::collection::vec((3..60u8, 0..4usize), 1..30)) {
            let mut held: Vec<(u8, Units)> = Vec::new();
            for (percent, leaving) in events {
                while held.iter().map(|it| it.0).sum::<u8>() + percent > 100 {
                    held.remove(leaving % held.len());
                }
                let taken = Units(held.iter().flat_map(|it| it.1.0.clone()).collect());
                let units = MI300X.choose(Compute::from_percent(percent), &taken, &Units::default());
                prop_assert!(units.0.is_disjoint(&taken.0) && units.0.len() == 304 * usize::from(percent) / 100);
                prop_assert_eq!(&Units::read(&units.to_string()), &units);
                held.push((percent, units));
            }
        }
    }
}
