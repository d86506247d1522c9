//! What an anchor says of a disk that is to be salvaged.

use crate::{DiskMismatch, OpenError};

/// What the anchor says of the disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The disk is the latest one, and opens as it is.
    Fresh,
    /// A start refuses it for this reason.
    Refused(DiskMismatch),
    /// The disk has been used since, so the anchor is an old copy.
    AnchorIsOlder,
    /// There is no anchor to ask.
    AnchorIsLost,
}

impl Verdict {
    /// For the outcome of a start's checks, if there was an anchor to check with.
    pub(crate) fn of<T>(checked: Option<Result<T, OpenError>>) -> Result<(Self, Option<T>), OpenError> {
        Ok(match checked {
            None => (Self::AnchorIsLost, None),
            Some(Ok(checked)) => (Self::Fresh, Some(checked)),
            Some(Err(OpenError::Refused(DiskMismatch::Ahead))) => (Self::AnchorIsOlder, None),
            Some(Err(OpenError::Refused(refusal))) => (Self::Refused(refusal), None),
            // Metadata that cannot be read is as good as gone.
            Some(Err(OpenError::Disk(_))) => (Self::Refused(DiskMismatch::WrongRoot), None),
            Some(Err(other)) => return Err(other),
        })
    }
}
