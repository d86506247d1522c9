//! The outcome of one check. Whatever is not well comes with its fix.

use std::fmt;

use serde::Serialize;

/// How a check has gone.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// There is nothing to change.
    Ok,
    /// Hazel runs, but slower or less safely than it could.
    Warning,
    /// Hazel does not run, or is unsafe.
    Failed,
}

/// The outcome of one check.
#[derive(Serialize)]
pub struct Finding {
    /// The check's name.
    pub check: &'static str,
    /// How it has gone.
    pub state: State,
    /// What it has found.
    pub detail: String,
    /// What to change, unless all is well.
    pub fix: Option<String>,
}

/// The name of a check, which makes its findings.
#[derive(Clone, Copy)]
pub(super) struct Check(pub(super) &'static str);

impl Check {
    pub(super) fn ok(self, detail: impl Into<String>) -> Finding {
        Finding { check: self.0, state: State::Ok, detail: detail.into(), fix: None }
    }

    pub(super) fn warning(self, detail: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { state: State::Warning, fix: Some(fix.into()), ..self.ok(detail) }
    }

    pub(super) fn failed(self, detail: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { state: State::Failed, ..self.warning(detail, fix) }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match self.state {
            State::Ok => "ok",
            State::Warning => "warning",
            State::Failed => "FAILED",
        };
        write!(f, "{state:8} {}: {}", self.check, self.detail)?;
        self.fix.iter().try_for_each(|fix| write!(f, "\n{:8} fix: {fix}", ""))
    }
}
