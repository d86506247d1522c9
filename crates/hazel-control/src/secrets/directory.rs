//! A machine's key directory: what makes a deployment's own directory useless to whoever copies it.
//!
//! ```text
//! machine.key store.key admin.pem tenant.pem ROLE.trust progress/NAME
//! record = number:u64 digest[32] checksum[32]      little-endian; BLAKE3
//! ```

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use hazel_service::files::{self, FileError};
use nix::fcntl::OFlag;

use crate::{KeySource, Role};

const MACHINE_KEY: &str = "machine.key";
const PROGRESS: &str = "progress";
const UNFINISHED: &str = "unfinished";
/// Starts a file that stands for a credential in the key directory. It is no link, since some copies follow those.
const REFERENCE: &str =
    "This credential is kept apart. To use it on another machine, copy this file instead:\n";

/// A directory on storage that is trusted, apart from its deployment's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyDirectory(pub PathBuf);

impl KeyDirectory {
    /// The one that a machine key is said to be in. It may not exist.
    pub fn named_by(machine_key: &KeySource) -> Option<Self> {
        let KeySource::File(file) = machine_key else { return None };
        file.parent().filter(|_| file.ends_with(MACHINE_KEY)).map(|dir| Self(dir.into()))
    }

    /// The one that a machine key really is in, so that no link in the settings can part the key from the records.
    pub(crate) fn around(machine_key: &KeySource) -> Option<Self> {
        let found = Self::named_by(&KeySource::File(machine_key.file()?.canonicalize().ok()?))?;
        found.records().is_dir().then_some(found)
    }

    /// Where its machine key is.
    pub fn machine_key(&self) -> KeySource {
        KeySource::File(self.0.join(MACHINE_KEY))
    }

    /// Where it has the credential of an admin or a tenant.
    pub fn credential(&self, role: Role) -> PathBuf {
        self.0.join(format!("{role}.pem"))
    }

    /// The contents of a file that stands for that credential.
    pub fn reference(&self, role: Role) -> String {
        format!("{REFERENCE}{}\n", self.credential(role).display())
    }

    /// The credential that a file stands for, if it is such a file.
    pub fn referred_to_by(file: &Path) -> Option<PathBuf> {
        let text = files::read_secret(file.is_file().then_some(file)?, 8 << 10).ok()?;
        Some(str::from_utf8(&text).ok()?.strip_prefix(REFERENCE)?.strip_suffix('\n')?.into())
    }

    /// The directory of its records of progress.
    pub fn records(&self) -> PathBuf {
        self.0.join(PROGRESS)
    }

    /// Durably makes it, with no keys, if it is not there.
    pub fn ensure(&self) -> Result<(), FileError> {
        files::ensure_dirs(&self.records(), 0o700)
    }

    /// A file that is there while keys are being moved in. No service starts meanwhile.
    pub fn unfinished_mark(&self) -> PathBuf {
        self.0.join(UNFINISHED)
    }

    /// Opens the record with this name. A new one is empty.
    pub fn record(&self, name: &str) -> io::Result<Record> {
        let path = self.records().join(name);
        let mut options = File::options();
        // Root may be the one who opens, so a link that the owner has planted must lead nowhere.
        options.read(true).write(true).create(true).mode(0o600).custom_flags(OFlag::O_NOFOLLOW.bits());
        let opened = options.open(&path).and_then(|file| {
            if file.metadata()?.len() == 0 {
                files::hand_over(&file, &self.0)?;
                files::sync_parent(&path)?;
            }
            Ok(file)
        });
        let file =
            opened.map_err(|error| io::Error::new(error.kind(), format!("cannot open {path:?}: {error}")))?;
        Ok(Record { file, path })
    }
}

/// How far something in the deployment's directory has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// It only rises.
    pub number: u64,
    /// Tells apart two things that have the same number.
    pub digest: [u8; 32],
}

/// A file that holds a [`Progress`]. It is written in place, so that it needs no free space, and is shorter than any
/// disk's sector.
#[derive(Debug)]
pub struct Record {
    /// For locking and syncing it.
    pub file: File,
    /// For errors.
    pub path: PathBuf,
}

impl Record {
    /// An empty one reads as zeroes.
    pub fn read(&self) -> io::Result<Progress> {
        let mut bytes = [0; 72];
        let len = self.file.read_at(&mut bytes, 0)?;
        let (mut number, mut digest, mut checksum, mut fields) = ([0; 8], [0; 32], [0; 32], &bytes[..]);
        [&mut number[..], &mut digest, &mut checksum]
            .into_iter()
            .try_for_each(|field| fields.read_exact(field))?;
        if bytes[..len].iter().any(|&byte| byte != 0) && blake3::hash(&bytes[..40]) != checksum {
            let path = &self.path;
            return Err(io::Error::other(format!(
                "{path:?} is damaged; delete it to believe the deployment's directory once"
            )));
        }
        Ok(Progress { number: u64::from_le_bytes(number), digest })
    }

    /// It is durable once the file is synced.
    pub fn write(&self, Progress { number, digest }: Progress) -> io::Result<()> {
        let fields = [&number.to_le_bytes()[..], &digest].concat();
        self.file.write_all_at(&[&fields[..], blake3::hash(&fields).as_bytes()].concat(), 0)
    }
}
