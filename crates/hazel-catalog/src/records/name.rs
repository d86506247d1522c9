//! What people call a tenant, a machine, a disk or a volume.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// From 1 to 255 bytes, with no control characters. It prints in quotes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Name(String);

/// A text that is no [`Name`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a name has 1 to 255 bytes, and no control characters")]
pub struct BadName;

impl Name {
    /// The name itself.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = BadName;

    fn try_from(text: String) -> Result<Self, BadName> {
        let fits = (1..=255).contains(&text.len()) && !text.contains(char::is_control);
        if fits { Ok(Self(text)) } else { Err(BadName) }
    }
}

impl FromStr for Name {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        String::from(text).try_into()
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.0
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_must_fit() {
        for text in [String::new(), "x".repeat(256), "a\nb".into()] {
            assert_eq!(text.parse::<Name>(), Err(BadName));
        }
        assert_eq!(format!("{:?}", "é \"x\"".parse::<Name>().unwrap()), r#""é \"x\"""#);
    }
}
