//! The embedded store's catalog, and the spare file that takes a new one when the file system is full.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use hazel_service::files;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};

use super::MAX_CATALOG_LEN;
use super::directory::{absent_as_none, options};
use super::room::{self, RESERVE, Urgency};

pub(super) struct CatalogFile(pub(super) PathBuf);

impl CatalogFile {
    fn spare(&self) -> PathBuf {
        self.0.with_extension("spare")
    }

    /// It needs no lock.
    pub(super) fn read(&self) -> io::Result<Option<Vec<u8>>> {
        let version = |path: &Path| path.metadata().map(|it| (it.ino(), it.ctime(), it.ctime_nsec())).ok();
        loop {
            let (before, sealed) = (version(&self.0), files::read_secret(&self.0, MAX_CATALOG_LEN));
            // A file that has become the spare meanwhile was being erased.
            if version(&self.0) == before {
                return Ok(absent_as_none(sealed)?.map(|sealed| sealed.to_vec()));
            }
        }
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
            let _ = room::set_aside(&spare, len + RESERVE);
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
