//! Byte counts as people type them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Each unit's letter and its power of two, largest first.
const UNITS: [(&str, u32); 6] = [("E", 60), ("P", 50), ("T", 40), ("G", 30), ("M", 20), ("K", 10)];

/// A number of bytes, written as `4096`, `8G`, `8g`, `8GiB` or `1.5T`.
///
/// Every unit is a power of 1024. A fraction of a unit rounds down to whole bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(u64);

/// Why a text is not a [`Size`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SizeError {
    /// It does not start with a plain decimal number.
    #[error("{0:?} is not a size; write a number and a unit, as in 512M, 8G or 1.5T")]
    NotANumber(String),
    /// What follows the number is no unit.
    #[error("unknown size unit {0:?}; use K, M, G, T, P or E, which are powers of 1024")]
    UnknownUnit(String),
    /// It has a fraction and no unit.
    #[error("{0:?} is not a whole number of bytes; add a unit, as in 1.5G")]
    FractionOfAByte(String),
    /// It does not fit 64 bits.
    #[error("{0:?} is too large; a size must be below 16E")]
    TooLarge(String),
}

impl Size {
    /// This many bytes.
    pub const fn new(bytes: u64) -> Self {
        Self(bytes)
    }

    /// The number of bytes.
    pub const fn bytes(self) -> u64 {
        self.0
    }
}

impl FromStr for Size {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        let trimmed = text.trim();
        let (number, unit) = trimmed.split_at(trimmed.find(char::is_alphabetic).unwrap_or(trimmed.len()));
        let number = number.trim_end();
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits = || whole.bytes().chain(fraction.bytes());
        if digits().next().is_none() || !digits().all(|byte| byte.is_ascii_digit()) {
            return Err(SizeError::NotANumber(text.into()));
        }
        let unit = unit_bytes(unit).ok_or_else(|| SizeError::UnknownUnit(unit.into()))?;
        if unit == 1 && fraction.bytes().any(|digit| digit != b'0') {
            return Err(SizeError::FractionOfAByte(text.into()));
        }
        // From the last digit to the first, this is exact for any length and stays below 10 units.
        let part = fraction.bytes().rev().fold(0, |part, digit| (part + u64::from(digit - b'0') * unit) / 10);
        whole
            .bytes()
            .try_fold(0u64, |sum, digit| sum.checked_mul(10)?.checked_add(u64::from(digit - b'0')))
            .and_then(|whole| whole.checked_mul(unit)?.checked_add(part))
            .map(Self)
            .ok_or_else(|| SizeError::TooLarge(text.into()))
    }
}

fn unit_bytes(unit: &str) -> Option<u64> {
    let unit = unit.to_ascii_uppercase();
    if unit.is_empty() || unit == "B" {
        return Some(1);
    }
    UNITS.iter().find_map(|(letter, shift)| {
        matches!(unit.strip_prefix(letter)?, "" | "B" | "I" | "IB").then_some(1 << shift)
    })
}

/// Exact: uses the largest unit that needs at most two decimals.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fits = |&&(_, shift): &&(&str, u32)| self.0 >> shift > 0 && self.0.trailing_zeros() >= shift - 2;
        let Some((letter, shift)) = UNITS.iter().find(fits) else {
            return f.pad(&self.0.to_string());
        };
        let fraction = match (self.0 >> (shift - 2)) % 4 {
            0 => "",
            1 => ".25",
            2 => ".5",
            _ => ".75",
        };
        f.pad(&format!("{}{fraction}{letter}", self.0 >> shift))
    }
}

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SizeVisitor)
    }
}

struct SizeVisitor;

impl de::Visitor<'_> for SizeVisitor {
    type Value = Size;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number of bytes, or a size such as \"8G\"")
    }

    fn visit_u64<E: de::Error>(self, bytes: u64) -> Result<Size, E> {
        Ok(Size(bytes))
    }

    fn visit_i64<E: de::Error>(self, bytes: i64) -> Result<Size, E> {
        u64::try_from(bytes).map(Size).map_err(|_| E::invalid_value(de::Unexpected::Signed(bytes), &self))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Size, E> {
        text.parse().map_err(E::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn sizes_parse_as_people_type_them() {
        for text in ["8G", "8g", "8GiB", "8 gb", " 8Gi ", "8.0G", "8192M", "8589934592", "8589934592B"] {
            assert_eq!(text.parse(), Ok(Size(8 << 30)), "{text}");
        }
        assert_eq!("1.5T".parse(), Ok(Size(3 << 39)));
        assert_eq!(".1K".parse(), Ok(Size(102)));
        assert_eq!("15.99999999999999999999999999999999999999999E".parse(), Ok(Size(u64::MAX)));
        assert_eq!(Size(3 << 39).to_string(), "1.5T");
    }

    #[test]
    fn bad_sizes_name_their_fault() {
        for text in ["", "G", ".G", "-1G", "+1G", "1.2.3G", "1,5G", "1 000"] {
            assert_eq!(text.parse::<Size>(), Err(SizeError::NotANumber(text.into())));
        }
        for text in ["16E", "18446744073709551616", "99999999999T"] {
            assert_eq!(text.parse::<Size>(), Err(SizeError::TooLarge(text.into())));
        }
        assert_eq!("8X".parse::<Size>(), Err(SizeError::UnknownUnit("X".into())));
        assert_eq!("1e3".parse::<Size>(), Err(SizeError::UnknownUnit("e3".into())));
        assert_eq!("1.5".parse::<Size>(), Err(SizeError::FractionOfAByte("1.5".into())));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(2), failure_persistence: None, cases: 2000, ..ProptestConfig::default()
        })]

        #[test]
        fn printing_loses_nothing(bits: u64, right in 0..64u32, left in 0..64u32) {
            let size = Size(bits >> right << left);
            prop_assert_eq!(size.to_string().parse(), Ok(size));
        }
    }
}
