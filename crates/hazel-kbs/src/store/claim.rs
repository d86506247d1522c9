//! The right to change the embedded store's catalog.
//!
//! It is an `flock` on the store's directory. A broker keeps it while it runs, and a tool only for one change, so a
//! tool is worth waiting for and a broker is not. To tell them apart, a broker also holds an `fcntl` lock there.

use std::fs::File;
use std::path::Path;

use hazel_service::LockError;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, c_int, c_short};

use super::StoreError;

/// Who wants to change a store.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Claimant {
    Broker,
    Tool,
}

/// Dropping it gives the right back.
#[derive(Default)]
#[must_use]
pub(crate) struct Claim {
    _locked: Option<File>,
}

impl Claim {
    /// Blocks for up to 5 s while another has it.
    pub(super) fn take(directory: File, path: &Path, claimant: Claimant) -> Result<Self, StoreError> {
        match hazel_service::lock(&directory, path) {
            Err(error @ LockError::InUse(_)) if is_marked(&directory) => {
                return Err(StoreError::Served(error));
            }
            Err(error @ LockError::InUse(_)) => return Err(StoreError::Busy(error)),
            outcome => outcome?,
        }
        if claimant == Claimant::Broker
            && let Err(error) = fcntl(&directory, FcntlArg::F_OFD_SETLK(&whole(libc::F_RDLCK)))
        {
            tracing::debug!(%error, "others will take this broker for a tool, and wait for it");
        }
        Ok(Self { _locked: Some(directory) })
    }
}

fn is_marked(directory: &File) -> bool {
    let mut found = whole(libc::F_WRLCK);
    fcntl(directory, FcntlArg::F_OFD_GETLK(&mut found)).is_err() || c_int::from(found.l_type) != libc::F_UNLCK
}

fn whole(kind: c_int) -> libc::flock {
    let l_type = c_short::try_from(kind).expect("there are three kinds");
    libc::flock { l_type, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 }
}
