//! How the embedded store opens its files.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;

/// Root may be the one who opens, so a link that the store's owner has planted must lead nowhere.
pub(super) fn options() -> fs::OpenOptions {
    let mut options = File::options();
    options.custom_flags(nix::fcntl::OFlag::O_NOFOLLOW.bits());
    options
}

pub(super) fn absent_as_none<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
