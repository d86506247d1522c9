//! How a program ends badly: a chain of causes, and an exit status.

use std::error::Error;
use std::fmt::{self, Write as _};
use std::io::{self, Write as _};
use std::process::ExitCode;

use crate::Code;
use crate::config::ConfigError;

type AnyError = Box<dyn Error + Send + Sync>;

/// An error and the exit status that it earns.
///
/// `?` turns any error into a plain failure, except that a bad configuration file is a usage error.
#[derive(Debug)]
pub struct Failure {
    status: Status,
    error: AnyError,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    Failure = 1,
    Usage = 2,
    Tampering = 3,
}

#[derive(Debug, thiserror::Error)]
#[error("{what}")]
struct Context {
    what: String,
    source: AnyError,
}

impl Failure {
    /// A failure from an error or a message: status 1, unless the error's [`Code`] says that it is tampering.
    pub fn new(error: impl Into<AnyError>) -> Self {
        let failure = Self { status: Status::Failure, error: error.into() };
        if failure.code() == Code::Tampering {
            Self { status: Status::Tampering, ..failure }
        } else {
            failure
        }
    }

    /// A bad argument or setting: status 2.
    pub fn usage(error: impl Into<AnyError>) -> Self {
        Self { status: Status::Usage, error: error.into() }
    }

    /// Tampering or a rollback was found: status 3.
    pub fn tampering(error: impl Into<AnyError>) -> Self {
        Self { status: Status::Tampering, error: error.into() }
    }

    /// Puts `what` in front of the causes, and keeps the status.
    #[must_use]
    pub fn context(self, what: impl Into<String>) -> Self {
        Self { status: self.status, error: Box::new(Context { what: what.into(), source: self.error }) }
    }

    /// The exit status.
    pub fn status(&self) -> u8 {
        self.status as u8
    }

    /// What kind of failure it is.
    pub fn code(&self) -> Code {
        let is_full = |error: &io::Error| {
            matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
        };
        match (self.status, self.cause()) {
            (Status::Tampering, _) => Code::Tampering,
            (_, Some(code)) => *code,
            (Status::Usage, None) => Code::Invalid,
            (Status::Failure, None) if self.cause().is_some_and(is_full) => Code::NoSpace,
            (Status::Failure, None) => Code::Failed,
        }
    }

    /// Whether tampering or a rollback was found.
    pub fn is_tampering(&self) -> bool {
        self.status == Status::Tampering
    }

    /// Prints `program: cause: cause` to standard error, and gives what `main` should return.
    pub fn report(&self, program: &str) -> ExitCode {
        // With standard error closed, the status is all that can be said.
        let _ = writeln!(io::stderr(), "{program}: {self}");
        ExitCode::from(self.status())
    }

    /// The first of its causes that has this type.
    pub(crate) fn cause<E: Error + 'static>(&self) -> Option<&E> {
        chain(self.error.as_ref()).find_map(|cause| cause.downcast_ref())
    }

    pub(crate) fn is_plain(&self) -> bool {
        self.status == Status::Failure
    }
}

impl<E: Error + Send + Sync + 'static> From<E> for Failure {
    fn from(error: E) -> Self {
        let bad_config = chain(&error).any(|cause| cause.is::<ConfigError>());
        if bad_config { Self::usage(error) } else { Self::new(error) }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Causes(self.error.as_ref()).fmt(f)
    }
}

/// Shows an error and its sources as `cause: cause`, on one line with control characters escaped.
#[derive(Debug)]
pub struct Causes<'a>(pub &'a (dyn Error + 'static));

impl fmt::Display for Causes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = String::new();
        for cause in chain(self.0).filter(|cause| !cause.is::<Code>()).map(ToString::to_string) {
            if line.is_empty() {
                line = cause;
            } else if !line.ends_with(&cause) {
                // Some errors both print their source and return it.
                write!(line, ": {cause}")?;
            }
        }
        line.chars()
            .try_for_each(|c| if c.is_control() { c.escape_default().fmt(f) } else { f.write_char(c) })
    }
}

fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn causes_print_on_one_line_and_keep_their_status() {
        let failure = Failure::tampering("old\n\x1b[2Jdisk").context("cannot start");
        assert_eq!(failure.to_string(), r"cannot start: old\n\u{1b}[2Jdisk");
        assert_eq!(failure.status(), 3);
    }

    #[test]
    fn only_a_bad_config_file_converts_to_a_usage_error() {
        let dir = tempfile::tempdir().unwrap();
        let missing = crate::config::load::<()>(&dir.path().join("absent.toml")).unwrap_err();
        assert_eq!(Failure::from(missing).status(), 2);
        assert_eq!(Failure::from(io::Error::other("broken")).status(), 1);
    }
}
