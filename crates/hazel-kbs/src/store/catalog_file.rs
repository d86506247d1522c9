//! The embedded store's catalog, and the spare file that takes a new one when the file system is full.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use hazel_service::{OrLog, files};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};

use super::file_options::{absent_as_none, options};
use super::room::{RESERVE, Urgency};
use super::{MAX_CATALOG_LEN, room};
use crate::catalog_log::{self, End, HEADER_LEN};

/// A log may be twice as long as its records, and those are longer than their JSON.
const MAX_FILE_LEN: u64 = 8 * MAX_CATALOG_LEN;

pub(super) struct CatalogFile(pub(super) PathBuf);

impl CatalogFile {
    fn spare(&self) -> PathBuf {
        self.0.with_extension("spare")
    }

    /// It needs no lock, but may then meet a write half-way.
    pub(super) fn read(&self) -> io::Result<Option<Vec<u8>>> {
        let (Some(file), mut bytes) = (absent_as_none(File::open(&self.0))?, Vec::new()) else {
            return Ok(None);
        };
        file.take(MAX_FILE_LEN).read_to_end(&mut bytes).map(|_| Some(bytes))
    }

    /// Opens the log for writing, unless it must be replaced instead: it has been swapped for another, its last append has
    /// not finished, or it has a second name, which belongs to a copy of the store.
    fn open_log(&self, End { len, last_bytes }: &End) -> Option<File> {
        let file = options().read(true).write(true).open(&self.0).ok()?;
        let (found, mut header, mut last) =
            (file.metadata().ok()?, [0; HEADER_LEN], vec![0; last_bytes.len()]);
        file.read_exact_at(&mut header, 0)
            .and(file.read_exact_at(&mut last, len - last_bytes.len() as u64))
            .ok()?;
        (found.nlink() == 1
            && found.len() == *len
            && header[..] == catalog_log::header(*len)
            && last == *last_bytes)
            .then_some(file)
    }

    /// Returns `false` if it must be replaced instead. That is so too on a full file system, where it keeps its reserve.
    pub(super) fn append(&self, end: &End, entry: &[u8]) -> io::Result<bool> {
        let (Some(file), len) = (self.open_log(end), end.len + entry.len() as u64) else { return Ok(false) };
        let reserve = |file: &File| room::set_aside(file, len + RESERVE);
        if self.open_spare().and_then(|spare| reserve(&spare)).and_then(|()| reserve(&file)).is_err() {
            return Ok(false);
        }
        file.write_all_at(entry, end.len)?;
        file.sync_data()?;
        // The header needs no flush of its own: a whole entry counts without it.
        file.write_all_at(&catalog_log::header(len), 0).map(|()| true)
    }

    /// Returns `false` if it must be replaced instead.
    pub(super) fn erase(&self, end: &End, places: &[Range<u64>]) -> io::Result<bool> {
        let Some(file) = self.open_log(end) else { return Ok(false) };
        places
            .iter()
            .try_for_each(|place| file.write_all_at(&vec![0; place.clone().count()], place.start))?;
        file.sync_data().map(|()| true)
    }

    pub(super) fn replace(&self, sealed: &[u8], urgency: Urgency) -> io::Result<()> {
        if urgency != Urgency::Admin {
            // An admin's next change must still fit the spare.
            room::set_aside(&self.open_spare()?, sealed.len() as u64 + urgency.must_leave())?;
        }
        match files::replace(&self.0, sealed) {
            Err(error) if urgency != Urgency::Ordinary && room::is_lack_of_space(&error) => {
                self.exchange(sealed)?
            }
            outcome => outcome.map_err(io::Error::other)?,
        }
        self.keep_room();
        Ok(())
    }

    /// Sets aside what it can for the next changes. An ordinary one fails later if that was too little.
    pub(super) fn keep_room(&self) {
        let kept = options().write(true).open(&self.0).and_then(|catalog| {
            let len = catalog.metadata()?.len();
            room::set_aside(&self.open_spare()?, len + RESERVE)?;
            // It will be the spare after the first urgent change.
            room::set_aside(&catalog, len + RESERVE)
        });
        if let Err(error) = kept {
            tracing::debug!(%error, "cannot set space aside for the catalog");
        }
    }

    fn open_spare(&self) -> io::Result<File> {
        let path = self.spare();
        // Another name for it, as from `cp -al`, belongs to a copy of the store, and must not be written through.
        if path.symlink_metadata().is_ok_and(|found| found.nlink() > 1) {
            fs::remove_file(&path)?;
        }
        let spare = options().write(true).create(true).truncate(false).mode(0o600).open(&path)?;
        hazel_service::files::hand_over(&spare, &self.0).map(|()| spare)
    }

    /// Writes into the spare, and has it change places with the catalog, which takes no new space.
    fn exchange(&self, sealed: &[u8]) -> io::Result<()> {
        let (spare, path, len) = (self.open_spare()?, self.spare(), sealed.len() as u64);
        spare.write_all_at(sealed, 0)?;
        if spare.metadata()?.len() > len {
            // This frees what was set aside past the end, so that is taken back at once, if it is still there.
            spare.set_len(len)?;
            room::set_aside(&spare, len + RESERVE).or_log("keep room for the next catalog");
        }
        spare.sync_all()?;
        match renameat2(AT_FDCWD, &path, AT_FDCWD, &self.0, RenameFlags::RENAME_EXCHANGE) {
            Err(Errno::EINVAL) => fs::rename(&path, &self.0)?,
            outcome => outcome?,
        }
        files::sync_parent(&self.0)?;
        // The old catalog may hold keys that this change destroys.
        let erased = self.open_spare().and_then(|mut old| {
            io::copy(&mut io::repeat(0).take(old.metadata()?.len()), &mut old)?;
            old.sync_data()
        });
        erased.or_else(|_| absent_as_none(fs::remove_file(&path)).map(drop))
    }
}
