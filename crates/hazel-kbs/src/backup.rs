//! A copy of the catalog under a passphrase, and the way from it back to a store.
//!
//! ```text
//! backup     = catalog count:u32 attachment*      in an envelope
//! attachment = name length:u32 byte*
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use hazel_control::{Caller, Role};
use hazel_core::random_bytes;
use hazel_service::{Failure, files};
use zeroize::Zeroizing;

use crate::audit::{Audit, Event};
use crate::catalog::Catalog;
use crate::catalog_file::{CATALOG_FILE, create_catalog, lock, read_catalog};
use crate::codec::{Reader, Writer};
use crate::envelope::{self, Envelope, EnvelopeError};
use crate::{Config, StoreError, receipts};

const OPERATOR: Caller = Caller::here(Role::Admin);

/// Other files that are worth keeping with the keys, by names of at most 255 bytes.
pub type Attachments = BTreeMap<String, Zeroizing<Vec<u8>>>;

/// Every secret of a store. It needs no store key.
#[derive(PartialEq, Eq)]
pub struct Backup {
    catalog: Catalog,
    attachments: Attachments,
}

/// What a restore did to a store.
#[derive(Debug, PartialEq, Eq)]
pub enum Restored {
    /// Nothing: it opens, and has every key of the backup.
    Intact,
    /// It has the backup's catalog now.
    Written {
        /// Where the one that did not open was moved to.
        old_catalog: Option<PathBuf>,
        /// The store key that was made, since there was none.
        new_key: Option<PathBuf>,
    },
}

impl Backup {
    /// Durably writes a new file, reads it back, and only then notes the store's keys as saved. The store may be in use.
    pub fn create(
        config: &Config,
        attachments: Attachments,
        path: &Path,
        passphrase: &str,
    ) -> Result<(), Failure> {
        let backup = Self { catalog: read_catalog(config)?.0, attachments };
        files::create(path, &Envelope::Backup { passphrase }.seal(&backup.encode()), 0o600)?;
        Audit::new(&config.store)
            .note(OPERATOR, Event::BackedUp { file: std::path::absolute(path)?.display().to_string() });
        if Self::read(path, passphrase)? != backup {
            return Err(Failure::new(format!("{path:?} does not read back as it was written")));
        }
        receipts::write(&config.store, &backup.catalog).map_err(|error| {
            Failure::new(error).context(format!("{path:?} is a good backup, but Hazel cannot note that"))
        })
    }

    /// Opens a file.
    pub fn read(path: &Path, passphrase: &str) -> Result<Self, Failure> {
        let unusable = |failure: Failure| failure.context(format!("cannot use the backup {path:?}"));
        let sealed = files::read_secret(path, envelope::MAX_LEN).map_err(|error| unusable(error.into()))?;
        Envelope::Backup { passphrase }.open(&sealed, Self::decode).map_err(|error| unusable(error.into()))
    }

    /// What was saved with the keys.
    pub fn attachments(&self) -> &Attachments {
        &self.attachments
    }

    /// Gives a store that does not open this catalog, and a new store key if its file is gone. It deletes nothing.
    ///
    /// A catalog whose key is absent or wrong may be perfectly good, so it is replaced only if `key_is_lost`.
    pub fn restore(&self, config: &Config, key_is_lost: bool) -> Result<Restored, Failure> {
        let store = &config.store;
        files::ensure_dir(store, 0o700)?;
        let _lock = lock(store)?;
        let has_catalog = match read_catalog(config) {
            Ok((present, _)) if self.adds_keys_to(&present) => {
                return Err(Failure::new(format!(
                    "the key store {store:?} opens, and has other keys than the backup; move it away if you are sure"
                )));
            }
            Ok(_) => {
                receipts::write(store, &self.catalog)?;
                return Ok(Restored::Intact);
            }
            Err(StoreError::Missing(_)) => false,
            Err(StoreError::Unreadable(_, EnvelopeError::Damaged | EnvelopeError::OtherKind)) => true,
            Err(StoreError::Unreadable(_, EnvelopeError::WrongSecret(_)) | StoreError::MissingKey(_)) => {
                if !key_is_lost {
                    return Err(Failure::new(format!(
                        "{store:?} has a catalog, but its store key is absent or wrong; put the key back, or else give --store-key-lost"
                    )));
                }
                true
            }
            Err(error) => return Err(error.into()),
        };
        let new_key = config.store_key.create_if_missing()?;
        let key = config.store_key.load()?;
        Audit::new(store).require(OPERATOR, Event::Restored)?;
        let old_catalog = has_catalog.then(|| set_aside(store)).transpose()?;
        create_catalog(store, &self.catalog, &key)?;
        receipts::write(store, &self.catalog)?;
        Ok(Restored::Written { old_catalog, new_key })
    }

    fn adds_keys_to(&self, catalog: &Catalog) -> bool {
        let present: BTreeSet<_> = catalog.fingerprints().collect();
        self.catalog.fingerprints().any(|key| !present.contains(&key))
    }

    fn encode(&self) -> Zeroizing<Vec<u8>> {
        let mut out = Writer::default();
        out.catalog(&self.catalog);
        out.list(self.attachments.iter(), |out, (name, contents)| {
            out.name(name);
            out.bytes(&u32::try_from(contents.len()).expect("an attachment is small").to_le_bytes());
            out.bytes(contents);
        });
        out.0
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let mut input = Reader(bytes);
        let catalog = input.catalog()?;
        let attachments = input.list(|input| {
            let (name, len) = (input.name()?, usize::try_from(input.u32()?).ok()?);
            Some((name.into(), input.0.split_off(..len)?.to_vec().into()))
        })?;
        input.0.is_empty().then(|| Self { catalog, attachments: attachments.into_iter().collect() })
    }
}

fn set_aside(store: &Path) -> Result<PathBuf, Failure> {
    let aside = store.join(format!("{CATALOG_FILE}.old-{:016x}", u64::from_le_bytes(random_bytes())));
    fs::rename(store.join(CATALOG_FILE), &aside)
        .map_err(|error| Failure::new(error).context(format!("cannot move the catalog to {aside:?}")))?;
    Ok(aside)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Spelt out from the grammar, since stored backups depend on it.
    #[test]
    fn the_stored_form_is_fixed_and_no_part_of_it_passes() {
        let stored = b"\0\0\0\0\x02\0\0\0\x01a\x03\0\0\0one\x03b/c\0\0\0\0";
        let backup = Backup::decode(stored).unwrap();
        let found = backup.attachments.iter().map(|(name, contents)| (name.as_str(), contents.as_slice()));
        assert!(found.eq([("a", &b"one"[..]), ("b/c", b"")]));
        assert_eq!(*backup.encode(), stored);
        assert!((0..stored.len()).all(|len| Backup::decode(&stored[..len]).is_none()));
    }
}
