//! Kubernetes quantities, parsed exactly. The API server spells `3000` as `3k`.

use std::str::FromStr;

use crate::Mib;

/// A non-negative amount. Like Kubernetes, it rounds up what is finer than it keeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Quantity {
    thousandths: u128,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error(
        "{0:?} is not a quantity; write a number with an optional suffix, such as 3000, 500m or 16Gi"
    )]
    Malformed(String),
    #[error("{0:?} is negative; write 0 or more")]
    Negative(String),
    #[error("{0:?} has too many digits; write a smaller number")]
    TooLarge(String),
}

impl Quantity {
    pub fn thousandths(self) -> u128 {
        self.thousandths
    }

    /// The value, if it has no fraction.
    pub fn whole(self) -> Option<u128> {
        self.thousandths.is_multiple_of(1000).then_some(self.thousandths / 1000)
    }

    /// As bytes, rounded down.
    pub fn mebibytes(self) -> Mib {
        Mib::within_bytes((self.thousandths / 1000).try_into().unwrap_or(u64::MAX))
    }

    /// What to write for these bytes, in a resource whose unit is `unit_mib`.
    pub fn bytes_in_units(self, unit_mib: u32) -> u128 {
        (self.thousandths / 1000).div_ceil(u128::from(Mib::BYTES) * u128::from(unit_mib))
    }
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let malformed = || QuantityError::Malformed(text.to_owned());
        let trimmed = text.trim();
        let unsigned = trimmed.strip_prefix(['+', '-']).unwrap_or(trimmed);
        let number_ends = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.');
        let (number, suffix) = unsigned.split_at(number_ends.unwrap_or(unsigned.len()));
        let (integer, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || integer.len() + fraction.len() == 0 {
            return Err(malformed());
        }
        let (twos, tens) = powers(suffix).ok_or_else(malformed)?;
        let thousandths = scale(integer, fraction, twos, tens)
            .ok_or_else(|| QuantityError::TooLarge(text.to_owned()))?;
        if trimmed.starts_with('-') && thousandths > 0 {
            return Err(QuantityError::Negative(text.to_owned()));
        }
        Ok(Self { thousandths })
    }
}

/// The powers of two and of ten that a suffix stands for.
fn powers(suffix: &str) -> Option<(u32, i32)> {
    Some(match suffix {
        "n" => (0, -9),
        "u" => (0, -6),
        "m" => (0, -3),
        "" => (0, 0),
        "k" => (0, 3),
        "M" => (0, 6),
        "G" => (0, 9),
        "T" => (0, 12),
        "P" => (0, 15),
        "E" => (0, 18),
        "Ki" => (10, 0),
        "Mi" => (20, 0),
        "Gi" => (30, 0),
        "Ti" => (40, 0),
        "Pi" => (50, 0),
        "Ei" => (60, 0),
        _ => (0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
    })
}

fn scale(integer: &str, fraction: &str, twos: u32, tens: i32) -> Option<u128> {
    let digits = integer
        .bytes()
        .chain(fraction.bytes())
        .try_fold(0u128, |sum, digit| sum.checked_mul(10)?.checked_add(u128::from(digit - b'0')))?;
    let value = digits.checked_mul(1 << twos)?;
    let tens = tens.checked_add(3)?.checked_sub(i32::try_from(fraction.len()).ok()?)?;
    let factor = 10u128.checked_pow(tens.unsigned_abs());
    if tens >= 0 {
        value.checked_mul(factor?)
    } else {
        Some(value.div_ceil(factor.unwrap_or(u128::MAX)))
    }
}

#[cfg(test)]
mod tests {
    use crate::fixtures::seeded;
    use proptest::prelude::*;

    use super::*;

    fn thousandths(text: &str) -> Result<u128, QuantityError> {
        text.parse().map(Quantity::thousandths)
    }

    #[test]
    fn every_spelling_of_the_api_server_is_exact() {
        let cases = [
            ("3000", 3_000_000),
            ("3k", 3_000_000),
            ("3e3", 3_000_000),
            ("4Ki", 4_096_000),
            ("1.5Gi", 1_610_612_736_000),
            ("1E", 10u128.pow(21)),
            ("500m", 500),
            (".5", 500),
            ("+2.", 2000),
            ("1n", 1),
            ("1e-99", 1),
            ("-0", 0),
            ("9007199254740993", 9_007_199_254_740_993_000),
        ];
        for (text, expected) in cases {
            assert_eq!(thousandths(text), Ok(expected), "{text}");
        }
    }

    #[test]
    fn what_is_not_a_quantity_is_refused() {
        for text in ["", "Gi", ".", "1.2.3", "16GB", "16 Gi", "1K", "1e", "0x10", "３", "20%"] {
            assert_eq!(thousandths(text), Err(QuantityError::Malformed(text.into())));
        }
        assert_eq!(thousandths("-1"), Err(QuantityError::Negative("-1".into())));
        assert_eq!(thousandths("1e99"), Err(QuantityError::TooLarge("1e99".into())));
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn a_suffix_equals_its_multiple(count in 0..u64::MAX, power in 0..6usize) {
            let suffix = ["", "Ki", "Mi", "Gi", "Ti", "Pi"][power];
            let plain = u128::from(count) << (10 * power);
            prop_assert_eq!(thousandths(&format!("{count}{suffix}")), Ok(plain * 1000));
        }

        #[test]
        fn an_error_quotes_the_text(text in "[-+0-9.eEkKiMGmn ]{0,48}") {
            if let Err(error) = thousandths(&text) {
                prop_assert!(error.to_string().contains(&text));
            }
        }
    }
}
