//! The protection levels.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// What a volume is protected against.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protection {
    /// Reading, forging, moving and replaying sectors.
    #[default]
    Freshness,
    /// Reading, forging and moving sectors.
    Integrity,
    /// Nothing: the baseline for measurements.
    None,
}

/// A name that is not a protection level.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a protection level: use freshness, integrity or none")]
pub struct UnknownProtection(String);

impl Protection {
    const ALL: [Self; 3] = [Self::Freshness, Self::Integrity, Self::None];

    /// The byte that stands for this level on disks and links.
    pub const fn code(self) -> u8 {
        match self {
            Self::Freshness => 1,
            Self::Integrity => 2,
            Self::None => 3,
        }
    }

    /// The reverse of [`code`](Self::code).
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|level| level.code() == code)
    }

    const fn name(self) -> &'static str {
        match self {
            Self::Freshness => "freshness",
            Self::Integrity => "integrity",
            Self::None => "none",
        }
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Protection {
    type Err = UnknownProtection;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::ALL
            .into_iter()
            .find(|level| level.name().eq_ignore_ascii_case(text))
            .ok_or_else(|| UnknownProtection(text.to_owned()))
    }
}
