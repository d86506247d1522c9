//! How claims differ from a rule.

use std::fmt::{self, Display};

/// Why no rule accepts some claims: each field in which they differ from the closest one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mismatch(Vec<String>);

impl Mismatch {
    pub(crate) fn because(reason: String) -> Self {
        Self(vec![reason])
    }

    pub(crate) fn distance(&self) -> usize {
        self.0.len()
    }
}

impl Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("; "))
    }
}

impl std::error::Error for Mismatch {}

#[derive(Default)]
pub(crate) struct Comparison(Vec<String>);

impl Comparison {
    pub(crate) fn differs(&mut self, field: &str, found: impl Display, expected: impl Display) {
        self.0.push(format!("{field} is {found}, expected {expected}"));
    }

    pub(crate) fn equal<T: Display + PartialEq>(&mut self, field: &str, found: T, expected: T) {
        if found != expected {
            self.differs(field, found, expected);
        }
    }

    pub(crate) fn equal_if_given<T: Display + PartialEq>(
        &mut self,
        field: &str,
        found: T,
        expected: Option<T>,
    ) {
        if let Some(expected) = expected {
            self.equal(field, found, expected);
        }
    }

    pub(crate) fn at_least<T: Display + Ord>(&mut self, field: &str, found: T, least: T) {
        if found < least {
            self.differs(field, found, format_args!("at least {least}"));
        }
    }

    pub(crate) fn finish(self) -> Result<(), Mismatch> {
        if self.0.is_empty() { Ok(()) } else { Err(Mismatch(self.0)) }
    }
}
