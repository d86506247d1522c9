//! Why a store does not open, or stops.

use std::io;
use std::sync::Arc;

use hazel_core::{DeviceId, IoError};

/// Why a store was not created or opened.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// The disk is not what the anchor describes. Nothing was changed.
    #[error(transparent)]
    Refused(#[from] DiskMismatch),
    /// The disk reports an error.
    #[error("the disk failed: {0}")]
    Disk(io::Error),
    /// The anchor reports an error.
    #[error("the anchor failed: {0}")]
    Anchor(io::Error),
    /// The anchor holds something else.
    #[error("the anchor is not one of Hazel's")]
    NotAnAnchor,
    /// The anchor is another disk's, so it must not be replaced.
    #[error("the anchor belongs to another disk, device {0}")]
    ForeignAnchor(DeviceId),
    /// A later release wrote this.
    #[error("the {what} has format version {version}, which this release does not know; use a newer one")]
    UnknownFormat {
        /// The part that is too new.
        what: &'static str,
        /// Its version.
        version: u32,
    },
    /// The disk cannot hold even a little data.
    #[error("the disk has {found} bytes, but needs at least {needed}")]
    TooSmall {
        /// Its capacity.
        found: u64,
        /// The least that would do.
        needed: u64,
    },
    /// The journal or the regions asked for are out of bounds.
    #[error("a journal must have from 64 KiB to 16 GiB, and a region a power of two from 256 KiB to 4 MiB")]
    BadBlueprint,
    /// The layout needs what the disk lacks.
    #[error(
        "the inline layout needs 64 bytes of metadata with each sector, which this disk does not give; for an SSD, name its generic device, such as /dev/ng0n1, which Linux before 6.2 lets only a process with CAP_SYS_ADMIN use"
    )]
    NoMetadata,

    /// Writing the result of recovery failed. Opening can be tried again.
    #[error(transparent)]
    Stopped(#[from] Fault),
}

/// How a disk differs from what its anchor describes.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DiskMismatch {
    /// Its header is all zeroes.
    #[error("it is blank, but the anchor says that it holds data")]
    Blank,
    /// Its first block does not even look like a header.
    #[error("it has no Hazel header")]
    NoHeader,
    /// Its header is not authentic.
    #[error("its header is damaged")]
    BadHeader,
    /// It belongs to another anchor.
    #[error("it is foreign: it claims to be device {found}, but the anchor is for {expected}")]
    Foreign {
        /// What its header says.
        found: DeviceId,
        /// What the anchor says.
        expected: DeviceId,
    },
    /// Its end is missing.
    #[error("it is truncated: it has {found} bytes, but had at least {expected}")]
    Truncated {
        /// Its length now.
        found: u64,
        /// The length that it is known to have had.
        expected: u64,
    },
    /// It does not hold the anchored checkpoint.
    #[error("it was rolled back or tampered with: its metadata does not match the anchored root")]
    WrongRoot,
    /// It does not hold all the flushed writes.
    #[error(
        "it was rolled back or tampered with: its journal ends at block {end}, but was flushed up to {anchored}"
    )]
    JournalShort {
        /// Where the authentic journal ends.
        end: u64,
        /// Where it has to reach.
        anchored: u64,
    },
    /// It has been used since the anchor was written.
    #[error("it is newer than its anchor, which must be an old copy; put the latest one back if you have it")]
    Ahead,
    /// Not even an older state of it is authentic.
    #[error("none of its checkpoints is whole, so nothing says where its data is")]
    NoCheckpoint,
    /// It gave two answers to one question.
    #[error("it was tampered with: its journal changed while it was being read")]
    JournalChanged,
}

/// What stopped a store. It serves nothing more until it is opened again.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    /// A write that the store cannot do without has failed.
    #[error("{action} failed: {error}")]
    Io {
        /// What the store was doing.
        action: &'static str,
        /// What the disk or the anchor said.
        error: Arc<io::Error>,
    },
    /// Its caller dropped it half-way, so some of its writes may still be in flight.
    #[error("a checkpoint was abandoned")]
    Abandoned,
    /// It was closed on purpose.
    #[error("the store is closed")]
    Closed,
}

impl From<Fault> for IoError {
    fn from(_: Fault) -> Self {
        Self::Unavailable
    }
}
