//! The names of hosts and subsystems.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use uuid::Uuid;

use super::text_field;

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

    pub(crate) fn discovery() -> Self {
        Self(DISCOVERY.into())
    }

    pub(crate) fn is_discovery(&self) -> bool {
        self.as_str() == DISCOVERY
    }

    pub(crate) fn from_field(field: &[u8; 256]) -> Result<Self, NqnError> {
        let text = field.split(|&byte| byte == 0).next().unwrap_or_default();
        str::from_utf8(text).map_err(|_| NqnError::Character)?.parse()
    }

    pub(crate) fn to_field(&self) -> [u8; 256] {
        text_field(self.as_str(), 0)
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

    #[test]
    fn bad_names_are_refused_by_cause() {
        assert_eq!("iqn.x".parse::<Nqn>(), Err(NqnError::Prefix));
        assert_eq!("nqn.a\nb".parse::<Nqn>(), Err(NqnError::Character));
        assert_eq!(Nqn::from_field(&text_field("nqn.", b'a')), Err(NqnError::TooLong));
        assert_eq!(Nqn::from_field(&text_field("nqn.", 0xff)), Err(NqnError::Character));
        assert_eq!(Nqn::from_field(&Nqn::discovery().to_field()), Ok(Nqn::discovery()));
    }

    proptest! {
        #![proptest_config(crate::tcp::tests::seeded())]

        #[test]
        fn a_field_gives_back_exactly_the_names_that_parse(text in "nqn\\.(\\PC{0,90}|[^\\x00]{0,20})") {
            prop_assert_eq!(Nqn::from_field(&text_field(&text, 0)).ok(), text.parse().ok());
        }
    }
}
