//! A copy of the catalog under a passphrase, and the way from it back to a store.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use argon2::{Algorithm, Argon2, Params};
use hazel_control::{Envelope, EnvelopeError, KeySourceError, SecretBuffer};
use hazel_core::Key;
use hazel_service::{Failure, files};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::audit::{Actor, Audit};
use crate::catalog::Catalog;
use crate::event::Event;
use crate::store::{self, MAX_CATALOG_LEN, Store};
use crate::vault::Vault;
use crate::{Config, StoreError};

/// Other files that are worth keeping with the keys, by name.
pub type Attachments = BTreeMap<String, Zeroizing<Vec<u8>>>;

/// Every secret of a store. It needs no store key.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Backup {
    catalog: Catalog,
    attachments: Attachments,
}

/// What a restore did to a store.
#[derive(Debug, PartialEq, Eq)]
pub enum Restored {
    /// Nothing: it opens, and is no older than the backup's keys.
    Intact,
    /// It has the backup's catalog now.
    Written {
        /// Where the one that did not open was moved to.
        old_catalog: Option<String>,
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
        let store = store::open(config)?;
        let catalog = Catalog::clone(&Vault::open(store.clone(), &config.store_key)?.cached());
        let backup = Self { catalog, attachments };
        files::create(path, &envelope(passphrase).seal(&SecretBuffer::json(&backup)), 0o600)?;
        let file = std::path::absolute(path)?.display().to_string();
        Audit::new(store.clone()).note(&Actor::owner(), Event::BackedUp { file });
        if !Self::read(path, passphrase).is_ok_and(|read| read == backup) {
            // It must not be taken for a backup, or stand in the way of the next try.
            std::fs::remove_file(path)?;
            return Err(Failure::new(format!("{path:?} does not read back as it was written")));
        }
        backup.note_saved(&*store).map_err(|error| {
            Failure::new(error).context(format!("{path:?} is a good backup, but Hazel cannot note that"))
        })
    }

    /// Opens a file.
    pub fn read(path: &Path, passphrase: &str) -> Result<Self, Failure> {
        let unusable = |failure: Failure| failure.context(format!("cannot use the backup {path:?}"));
        let sealed = files::read_secret(path, 2 * MAX_CATALOG_LEN).map_err(|error| unusable(error.into()))?;
        envelope(passphrase)
            .open(&sealed, |text| serde_json::from_slice(text).ok())
            .map_err(|error| unusable(error.into()))
    }

    /// What was saved with the keys.
    pub fn attachments(&self) -> &Attachments {
        &self.attachments
    }

    /// Gives a store that does not open this catalog, and a new store key if its file is gone. It deletes nothing.
    ///
    /// A catalog whose key is absent or wrong may be perfectly good, so it is replaced only if `key_is_lost`.
    pub fn restore(&self, config: &Config, key_is_lost: bool) -> Result<Restored, Failure> {
        let store = store::open(config)?;
        if !config.is_shared() {
            files::ensure_dir(&config.directory, 0o700)?;
        }
        let _claim = store.claim_for_tool()?;
        let name = store.name();
        let has_catalog = match Vault::open(store.clone(), &config.store_key).map(|vault| vault.cached()) {
            Ok(present) if self.adds_keys_to(&present) => {
                return Err(Failure::new(format!(
                    "the key store {name} opens, and has other keys than the backup; move it away if you are sure"
                )));
            }
            Ok(_) => return Ok(self.note_saved(&*store).map(|()| Restored::Intact)?),
            Err(StoreError::Missing(_)) => false,
            Err(StoreError::Unreadable(_, EnvelopeError::Damaged | EnvelopeError::OtherKind)) => true,
            Err(
                StoreError::Unreadable(_, EnvelopeError::WrongSecret(_))
                | StoreError::Key(KeySourceError::Missing(_)),
            ) => {
                if !key_is_lost {
                    return Err(Failure::new(format!(
                        "{name} has a catalog, but its store key is absent or wrong; put the key back, or else give --store-key-lost"
                    )));
                }
                true
            }
            Err(error) => return Err(error.into()),
        };
        let new_key = config.store_key.create_if_missing().map_err(StoreError::Key)?.map(Path::to_owned);
        let key = config.store_key.load().map_err(StoreError::Key)?;
        Audit::new(store.clone()).require(&Actor::owner(), [Event::Restored], store::Urgency::Admin)?;
        let old_catalog =
            has_catalog.then(|| store.set_aside()).transpose().map_err(|error| store.failed(error))?;
        Vault::create(&*store, &key, &self.catalog)?;
        self.note_saved(&*store)?;
        Ok(Restored::Written { old_catalog, new_key })
    }

    fn note_saved(&self, store: &dyn Store) -> Result<(), StoreError> {
        store
            .add_receipts(&self.catalog.fingerprints().map(|(_, name)| name).collect())
            .map_err(|error| store.failed(error))
    }

    /// A later catalog may lack keys because they were destroyed.
    fn adds_keys_to(&self, present: &Catalog) -> bool {
        let keys: BTreeSet<_> = present.fingerprints().collect();
        let is_newer = self.catalog.serial > present.serial;
        present.authority != self.catalog.authority
            || is_newer && self.catalog.fingerprints().any(|key| !keys.contains(&key))
    }
}

fn envelope(passphrase: &str) -> Envelope<'_> {
    Envelope::derived(b"HAZELBAK", "passphrase", |salt| stretch(passphrase, salt))
}

fn stretch(passphrase: &str, salt: &[u8; 32]) -> Key {
    let mut key = Zeroizing::new([0; 32]);
    let params = Params::new(64 << 10, 3, 4, None).expect("these are in range");
    let mut memory = Zeroizing::new(vec![argon2::Block::default(); params.block_count()]);
    Argon2::new(Algorithm::Argon2id, argon2::Version::V0x13, params)
        .hash_password_into_with_memory(passphrase.as_bytes(), salt, &mut *key, &mut *memory)
        .expect("the lengths are in range");
    Key::from_bytes(&key)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ciphertext and tag come from Python's `cryptography` and `argon2-cffi`.
    #[test]
    fn the_stored_form_is_fixed() {
        let body = base16ct::lower::decode_vec("e3626f1b253aa945594b07d6d3c7cd5274ba9b198f64").unwrap();
        let covered = [&b"HAZELBAK\x01\0\0\0"[..], &[2; 32], &body].concat();
        let stored = [&covered[..], blake3::hash(&covered).as_bytes()].concat();
        assert_eq!(
            envelope("zwölf Wörter").open(&stored, |contents| Some(contents.to_vec())).unwrap(),
            b"secret"
        );
    }
}
