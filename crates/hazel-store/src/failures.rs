//! What a request is told when the disk fails it.
//!
//! A disk that has gone away or shrunk stops the store, so that requests wait for its recovery. Only one that
//! still answers can be said to have a bad sector, or no room.

use std::io;

use hazel_core::{Damage, IoError};

use crate::media::{check_presence, is_out_of_space};
use crate::{Anchor, Disk, Store};

impl<D: Disk, A: Anchor> Store<D, A> {
    async fn unless_away(&self, error: &io::Error, verdict: IoError) -> IoError {
        let presence = check_presence(&self.disk, error).await;
        self.journal.vital_to_cache("reaching the disk", presence).map_or_else(IoError::from, |()| verdict)
    }

    /// For a failed read of the data from `sector` on.
    pub(crate) async fn read_error(&self, error: &io::Error, sector: u64) -> IoError {
        self.unless_away(error, IoError::Damaged { sector, cause: Damage::Unreadable }).await
    }

    /// What a scrub has read, unless that failed. Its findings count only if the store still runs afterwards.
    pub(crate) async fn scrubbed<T>(&self, read: io::Result<Option<T>>) -> Option<T> {
        if let Err(error) = &read {
            self.unless_away(error, IoError::Unavailable).await;
        }
        read.ok().flatten()
    }

    /// For a step of a write or a deallocation.
    pub(crate) async fn check_change<T>(&self, outcome: io::Result<T>) -> Result<T, IoError> {
        let error = match outcome {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let verdict = if is_out_of_space(&error) { IoError::NoSpace } else { IoError::WriteFailed };
        // Boxed, or every write would carry room for a read.
        Err(Box::pin(self.unless_away(&error, verdict)).await)
    }
}
