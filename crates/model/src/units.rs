//! Exact amounts of a card. There is no `-`: each caller says what running out means.

use std::fmt;

use serde::{Deserialize, Serialize, Serializer};

/// GPU memory in mebibytes.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Mib(pub u64);

impl Mib {
    pub const BYTES: u64 = 1 << 20;

    /// The whole mebibytes in `bytes`, so a card is never taken to be larger than it is.
    pub fn within_bytes(bytes: u64) -> Self {
        Self(bytes / Self::BYTES)
    }

    pub fn is_zero(&self) -> bool {
        self.0 == 0
    }

    /// Rounded down, but never to 0, which a limiter would read as "no limit".
    #[inline]
    pub fn percent(self, percent: u8) -> Self {
        Self((self.0.saturating_mul(percent.into()) / 100).max(1))
    }

    pub fn saturating_add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    pub fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl fmt::Display for Mib {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} MiB", self.0)
    }
}

/// Compute in thousandths of one card.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Compute(pub u32);

impl Compute {
    /// Reserves nothing, and takes what the others leave.
    pub const NONE: Self = Self(0);
    pub const WHOLE: Self = Self(1000);

    pub fn from_percent(percent: u8) -> Self {
        Self(u32::from(percent) * 10)
    }

    /// For display only.
    pub fn as_percent(self) -> f64 {
        f64::from(self.0) / 10.0
    }

    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "the cast saturates"
    )]
    pub fn deserialize_percent<'de, D: serde::Deserializer<'de>>(
        from: D,
    ) -> Result<Self, D::Error> {
        Ok(Self((f64::deserialize(from)? * 10.0).round() as u32))
    }

    /// `30`, not `30.0`, which some JSON readers refuse as an integer.
    pub fn serialize_percent<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.is_multiple_of(10) {
            serializer.serialize_u32(self.0 / 10)
        } else {
            serializer.serialize_f64(self.as_percent())
        }
    }

    pub fn saturating_add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    pub fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl fmt::Display for Compute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.as_percent())
    }
}

/// CPU and main memory. kube-scheduler sees that they fit, and a policy that they are not stranded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Host {
    pub millicores: u64,
    pub memory: Mib,
}

impl Host {
    /// For a node that does not say.
    pub const AMPLE: Self = Self { millicores: 1 << 44, memory: Mib(1 << 44) };

    /// Small enough that sums of it can be undone.
    pub fn bounded(self) -> Self {
        let Self { millicores, memory } = Self::AMPLE;
        Self { millicores: self.millicores.min(millicores), memory: self.memory.min(memory) }
    }

    pub fn saturating_add(self, other: Self) -> Self {
        let millicores = self.millicores.saturating_add(other.millicores);
        Self { millicores, memory: self.memory.saturating_add(other.memory) }
    }

    pub fn saturating_sub(self, other: Self) -> Self {
        let millicores = self.millicores.saturating_sub(other.millicores);
        Self { millicores, memory: self.memory.saturating_sub(other.memory) }
    }

    #[inline]
    pub fn checked_sub(self, other: Self) -> Option<Self> {
        let fits = other.millicores <= self.millicores && other.memory <= self.memory;
        fits.then(|| self.saturating_sub(other))
    }

    pub fn divided_by(self, parts: usize) -> Self {
        let parts = parts.max(1) as u64;
        Self { millicores: self.millicores / parts, memory: Mib(self.memory.0 / parts) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentage_is_multiplied_first_and_is_never_zero() {
        let cases = [(40960, 20, 8192), (15360, 33, 5068), (24000, 100, 24000), (50, 1, 1)];
        for (card, percent, expected) in cases {
            assert_eq!(Mib(card).percent(percent), Mib(expected), "{percent}% of {card}");
        }
    }

    #[test]
    fn compute_shows_a_fraction_only_where_there_is_one() {
        assert_eq!(Compute(300).to_string(), "30%");
        assert_eq!(Compute(125).to_string(), "12.5%");
    }
}
