//! The name of a kind of partition. Labels and resources both take it from here.

use std::fmt;

use arrayvec::ArrayString;
use serde::{Deserialize, Serialize};

use crate::{Mib, Vendor};

const MIG_PREFIX: &str = "nvidia.com/mig-";
const AMD_PREFIX: &str = "amd.com/";

/// Such as `3g.20gb`, `1g.10gb.me` or `cpx_nps4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Profile(ArrayString<28>);

impl Profile {
    fn new(name: &str) -> Option<Self> {
        ArrayString::from(name).ok().filter(|name| !name.is_empty()).map(Self)
    }

    /// `index` is NVML's index of the GPU instance profile. `None` if it is not known here.
    ///
    /// The size is a share of the card's nominal size, and not the instance's own memory, which
    /// varies with the driver.
    pub fn mig(index: u32, compute_slices: u32, memory: Mib, card_bytes: u64) -> Option<Self> {
        let (slices, attribute) = match index {
            0 | 9 => (1, ""),
            1..=3 => (index + 1, ""),
            4 => (7, ""),
            5 => (8, ""),
            6 => (6, ""),
            7 | 8 => (index - 6, ".me"),
            10 | 11 => (index - 9, ".gfx"),
            12 => (4, ".gfx"),
            13 | 14 => (index - 12, "-me"),
            15 | 16 => (index - 14, ".me.all"),
            17 => (3, ".gfx"),
            _ => return None,
        };
        let card_bytes = Some(u128::from(card_bytes)).filter(|bytes| *bytes > 0)?;
        let eighths = (8 * u128::from(memory.0) * u128::from(Mib::BYTES)).div_ceil(card_bytes);
        let size = (eighths * card_bytes.div_ceil(1 << 30) + 4) / 8;
        let split =
            if compute_slices == slices { String::new() } else { format!("{compute_slices}c.") };
        Self::new(&format!("{split}{slices}g.{size}gb{attribute}"))
    }

    /// For an instance of a kind that this release has no name for.
    pub fn unknown() -> Self {
        Self(ArrayString::from("unknown").unwrap_or_default())
    }

    /// The size in a MIG profile's name, which is a little more than an instance has.
    pub fn nominal_memory(self) -> Option<Mib> {
        let size = self.0.split_once("gb")?.0.rsplit('.').next()?;
        Some(Mib(size.parse::<u64>().ok()?.saturating_mul(1024)))
    }

    /// Whether it is a MIG profile with no suffix, such as `.me`. Only a name asks for the others.
    pub fn is_plain(self) -> bool {
        self.0.ends_with("gb")
    }

    /// From the two partition modes as sysfs spells them, such as `CPX` and `NPS4`.
    pub fn amd(compute: &str, memory: &str) -> Option<Self> {
        let name = format!("{compute}_{memory}").to_lowercase();
        Self::of_resource(&format!("{AMD_PREFIX}{name}")).map(|(_, profile)| profile)
    }

    pub fn resource(self, vendor: Vendor) -> String {
        let prefix = if vendor == Vendor::Nvidia { MIG_PREFIX } else { AMD_PREFIX };
        format!("{prefix}{self}")
    }

    /// The chart's webhook selects the same names.
    pub fn of_resource(resource: &str) -> Option<(Vendor, Self)> {
        if let Some(name) = resource.strip_prefix(MIG_PREFIX) {
            return Some((Vendor::Nvidia, Self::new(name)?));
        }
        let name = resource.strip_prefix(AMD_PREFIX).filter(|name| name.contains("px_nps"))?;
        Some((Vendor::Amd, Self::new(name)?))
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// How MIG instances are labelled and offered, as in NVIDIA's own programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MigStrategy {
    None,
    /// As `nvidia.com/gpu`, on a node where they are all alike.
    Single,
    /// Each under its profile's name.
    Mixed,
}

/// Why a node cannot use `single`. Each item is a card: its instances' profiles, or `None` if
/// it has MIG off.
pub fn single_flaw(
    cards: impl Iterator<Item = Option<Vec<Profile>>> + Clone,
) -> Option<&'static str> {
    let cut = cards.clone().flatten();
    let first = cut.clone().next()?;
    if cut.clone().any(|profiles| profiles.is_empty()) {
        Some("a card has MIG on and no instance")
    } else if cards.into_iter().any(|card| card.is_none()) {
        Some("only some cards have MIG on")
    } else if cut.flatten().any(|profile| Some(&profile) != first.first()) {
        Some("the instances are not all of one profile")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_a_share_of_the_nominal_size_and_halves_round_up() {
        let cases = [
            (2, 3, 20096, 40537, Some("3g.20gb")),
            (2, 3, 20224, 40960, Some("3g.20gb")),
            (2, 1, 20096, 40960, Some("1c.3g.20gb")),
            (2, 3, 71424, 143771, Some("3g.71gb")),
            (7, 1, 9984, 81559, Some("1g.10gb.me")),
            (17, 3, 40448, 81559, Some("3g.40gb.gfx")),
            (18, 1, 9984, 81559, None),
            (0, 1, 9984, 0, None),
        ];
        for (index, compute_slices, memory, card, name) in cases {
            let profile = Profile::mig(index, compute_slices, Mib(memory), card << 20);
            assert_eq!(profile.map(|it| it.to_string()).as_deref(), name);
        }
    }

    #[test]
    fn a_resource_name_leads_back_to_its_profile() {
        for resource in ["nvidia.com/mig-1g.10gb.me", "amd.com/cpx_nps4"] {
            let (vendor, profile) = Profile::of_resource(resource).unwrap();
            assert_eq!(profile.resource(vendor), resource);
        }
        for other in ["nvidia.com/gpu", "nvidia.com/mig-", "amd.com/gpumem", "amd.com/nic"] {
            assert_eq!(Profile::of_resource(other), None);
        }
    }
}
