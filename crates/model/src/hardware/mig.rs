//! Where MIG instances can be on a card that Aliquot cuts.
//!
//! A card's memory is a row of slices. An instance takes some that are side by side, from one of
//! its profile's starts. No set of them without overlap exceeds the card's compute, so only the
//! slices and each profile's limit decide what fits.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Compute, Mib, Profile};

/// An instance, whether it exists yet or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place {
    pub start: u8,
    pub slices: u8,
    pub profile: Profile,
}

impl Place {
    /// A bit for each of its slices.
    #[inline]
    pub fn mask(self) -> u64 {
        mask(self.start, self.slices)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.mask() & other.mask() != 0
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at slice {}", self.profile, self.start)
    }
}

#[inline]
fn mask(start: u8, slices: u8) -> u64 {
    (!u64::MAX.unbounded_shl(slices.into())).unbounded_shl(start.into())
}

fn masks(places: &[Place]) -> u64 {
    places.iter().fold(0, |all, it| all | it.mask())
}

/// One kind of instance that a card can be cut into.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MigProfile {
    pub name: Profile,
    #[serde(rename = "memoryMiB")]
    pub memory: Mib,
    /// Its part of the card's, rounded down.
    #[serde(rename = "computeThousandths")]
    pub compute: Compute,
    pub slices: u8,
    /// In rising order.
    pub starts: Vec<u8>,
    /// How many of it the card can have.
    pub limit: u8,
}

impl MigProfile {
    pub fn at(&self, start: u8) -> Place {
        Place { start, slices: self.slices, profile: self.name }
    }

    pub fn left_of_limit(&self, taken: &[Place]) -> usize {
        let own = taken.iter().filter(|it| it.profile == self.name);
        usize::from(self.limit).saturating_sub(own.count())
    }

    /// Where one more can be cut.
    pub fn free_places(&self, taken: &[Place]) -> impl Iterator<Item = Place> + use<'_> {
        let used = if self.left_of_limit(taken) > 0 { masks(taken) } else { u64::MAX };
        self.starts.iter().map(|it| self.at(*it)).filter(move |it| it.mask() & used == 0)
    }

    /// How many more can be cut at once.
    pub fn room(&self, taken: &[Place]) -> usize {
        let mut used = masks(taken);
        let claim = |start: &&u8| {
            let own = mask(**start, self.slices);
            let is_free = used & own == 0;
            used |= if is_free { own } else { 0 };
            is_free
        };
        self.starts.iter().filter(claim).count().min(self.left_of_limit(taken))
    }
}

/// How a card can be cut.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Slicing {
    /// The smallest first.
    pub profiles: Vec<MigProfile>,
    /// The instances that are no pod's to give back: those that Aliquot did not cut, and those that
    /// it cannot destroy yet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub taken: Vec<Place>,
}

impl Slicing {
    /// Each profile comes with its count of compute slices, which the largest has all of.
    pub fn new(mut profiles: Vec<(MigProfile, u32)>) -> Self {
        let all = profiles.iter().map(|(_, own)| *own).max().unwrap_or(1).max(1);
        for (profile, own) in &mut profiles {
            profile.compute = Compute(own.saturating_mul(Compute::WHOLE.0) / all);
            profile.starts.sort_unstable();
        }
        profiles.sort_by_key(|(it, own)| (it.slices, *own, it.name));
        Self { profiles: profiles.into_iter().map(|(it, _)| it).collect(), taken: Vec::new() }
    }

    pub fn profile(&self, name: Profile) -> Option<&MigProfile> {
        self.profiles.iter().find(|it| it.name == name)
    }

    /// How many the card has.
    pub fn slices(&self) -> u32 {
        let end = |it: &MigProfile| Some(u32::from(*it.starts.last()?) + u32::from(it.slices));
        self.profiles.iter().filter_map(end).max().unwrap_or(0)
    }

    pub fn free_slices(&self, taken: &[Place]) -> u32 {
        self.slices().saturating_sub(masks(taken).count_ones())
    }

    /// The most instances that the card can have at once.
    pub fn most_instances(&self) -> u32 {
        self.profiles.iter().map(|it| u32::from(it.limit)).max().unwrap_or(0)
    }

    /// Whether `place` is one of the card's, and can be cut beside `taken`.
    pub fn admits(&self, place: Place, taken: &[Place]) -> bool {
        self.profile(place.profile).is_some_and(|it| it.free_places(taken).any(|it| it == place))
    }
}

/// What the driver says of a card's MIG mode.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MigState {
    pub is_on: bool,
    /// Before Hopper, the mode changes only with a reset of the card.
    pub needs_reset: bool,
    /// An A100 lists no profile while MIG is off.
    pub slicing: Slicing,
    /// Each GPU instance, with the id of its device once it has a compute instance.
    pub instances: Vec<(Place, Option<crate::DeviceId>)>,
}

#[cfg(test)]
mod tests {
    use crate::fixtures::{a100_slicing, mig};

    #[test]
    fn a_place_needs_its_slices_and_one_of_its_profiles_limit() {
        let card = a100_slicing();
        let profile = |name| card.profile(mig(name)).unwrap();
        let starts =
            |name, taken: &[_]| Vec::from_iter(profile(name).free_places(taken).map(|it| it.start));
        let taken = [profile("1g.5gb.me").at(1), profile("1g.10gb").at(6)];
        assert_eq!(starts("1g.5gb", &taken), [0, 2, 3, 4, 5]);
        assert_eq!((starts("2g.10gb", &taken), profile("2g.10gb").room(&taken)), (vec![2, 4], 2));
        assert!(starts("3g.20gb", &taken).is_empty() && starts("1g.5gb.me", &taken).is_empty());
        assert_eq!((card.slices(), card.free_slices(&taken), card.most_instances()), (8, 5, 7));
        assert!(!card.admits(profile("3g.20gb").at(2), &[]), "it is not one of its starts");
        assert_eq!(profile("1g.5gb").at(200).mask(), 0);
    }
}
