//! The names of hosts and subsystems.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use uuid::Uuid;

const MAX_LEN: usize = 223;
const DISCOVERY: &str = "nqn.2014-08.org.nvmexpress.discovery";

/// An NVMe Qualified Name: `nqn.` and more, at most 223 bytes, with no control characters.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Nqn(Arc<str>);

/// Why a text is not an [`Nqn`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NqnError {
    /// The prefix is missing.
    #[error("an NQN must start with \"nqn.\"")]
    Prefix,
    /// It does not fit its field.
    #[error("an NQN must be at most {MAX_LEN} bytes long")]
    TooLong,
    /// It is not printable.
    #[error("an NQN must be UTF-8 without control characters")]
    Character,
}

impl Nqn {
    /// The name that the specification derives from a UUID.
    pub fn from_uuid(uuid: Uuid) -> Self {
        Self(format!("nqn.2014-08.org.nvmexpress:uuid:{uuid}").into())
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name of the subsystem that lists the others.
    pub fn discovery() -> Self {
        Self(DISCOVERY.into())
    }

    /// Whether it is that of [discovery](Self::discovery).
    pub fn is_discovery(&self) -> bool {
        self.as_str() == DISCOVERY
    }

    /// Reads one as messages carry it, padded with zeroes.
    pub fn from_field(field: &[u8; 256]) -> Result<Self, NqnError> {
        let text = field.split(|&byte| byte == 0).next().unwrap_or_default();
        str::from_utf8(text).map_err(|_| NqnError::Character)?.parse()
    }

    /// The reverse of [`from_field`](Self::from_field).
    pub fn to_field(&self) -> [u8; 256] {
        let mut field = [0; _];
        field[..self.0.len()].copy_from_slice(self.0.as_bytes());
        field
    }
}

impl FromStr for Nqn {
    type Err = NqnError;

    fn from_str(text: &str) -> Result<Self, NqnError> {
        if !text.starts_with("nqn.") {
            Err(NqnError::Prefix)
        } else if text.len() > MAX_LEN {
            Err(NqnError::TooLong)
        } else if text.chars().any(char::is_control) {
            Err(NqnError::Character)
        } else {
            Ok(Self(text.into()))
        }
    }
}

impl fmt::Display for Nqn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl fmt::Debug for Nqn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn text_field(text: &str, padding: u8) -> [u8; 256] {
        std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(padding))
    }

    #[test]
    fn bad_names_are_refused_by_cause() {
        assert_eq!("iqn.x".parse::<Nqn>(), Err(NqnError::Prefix));
        assert_eq!("nqn.a\nb".parse::<Nqn>(), Err(NqnError::Character));
        assert_eq!(Nqn::from_field(&text_field("nqn.", b'a')), Err(NqnError::TooLong));
        assert_eq!(Nqn::from_field(&text_field("nqn.", 0xff)), Err(NqnError::Character));
        assert_eq!(Nqn::from_field(&Nqn::discovery().to_field()), Ok(Nqn::discovery()));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_field_gives_back_exactly_the_names_that_parse(text in "nqn\\.(\\PC{0,90}|[^\\x00]{0,20})") {
            prop_assert_eq!(Nqn::from_field(&text_field(&text, 0)).ok(), text.parse().ok());
        }
    }
}
