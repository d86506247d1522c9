//! A copy of the catalog under a passphrase, and the way from it back to a store.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use argon2::{Algorithm, Argon2, Params};
use hazel_catalog::{Catalog, Recipients, Secret, recipient};
use hazel_control::{Envelope, EnvelopeError, SecretBuffer};
use hazel_core::Key;
use hazel_service::{Failure, files};
use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;
use zeroize::Zeroizing;

use crate::audit::{Actor, Audit};
use crate::event::Event;
use crate::kbs::now_micros;
use crate::store::{MAX_CATALOG_LEN, Store};
use crate::vault::Vault;
use crate::{Config, StoreError, store};

/// Twice that of the largest catalog.
const MAX_BACKUP_LEN: usize = 192 << 20;

/// Other files that are worth keeping with the keys, by name.
pub type Attachments = BTreeMap<String, Zeroizing<Vec<u8>>>;

/// Every secret of a store. It needs no store key.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Backup {
    catalog: Catalog,
    attachments: Attachments,
    /// It opens the keys in the disks' labels. The first release's backups have none.
    #[serde(default)]
    key: Option<Secret>,
    /// The other backups that labels are made for, and this one.
    #[serde(default)]
    recipients: Recipients,
}

/// What a restore did to a store.
#[derive(Debug, PartialEq, Eq)]
pub enum Restored {
    /// Nothing: it opens, and has all that the backup can give.
    Intact,
    /// It opens, and has taken in what it lacked.
    Merged,
    /// It has the backup's catalog now.
    Written {
        /// Where the one that did not open was moved to.
        old_catalog: Option<String>,
        /// The store key that was made, since there was none.
        new_key: Option<PathBuf>,
    },
}

impl Backup {
    /// Durably writes a new file, reads it back, and only then has labels made for it. The store may be in use.
    ///
    /// With `retire_older`, no earlier backup opens the labels that are made from now on.
    pub fn create(
        config: &Config,
        attachments: Attachments,
        path: &Path,
        passphrase: &str,
        retire_older: bool,
    ) -> Result<(), Failure> {
        let store = store::open(config)?;
        let vault = Vault::open(store.clone(), config)?;
        let (catalog, key) = (Catalog::clone(&vault.cached()), Secret::random());
        let mut recipients = Recipients::from_receipts(
            &catalog.label_key(),
            &store.receipts().map_err(|error| store.failed(error))?,
        );
        if retire_older {
            recipients.retired = recipients.all.clone();
        }
        recipients.all.insert(recipient(&key.0));
        let mut backup = Self { catalog, attachments, key: Some(key), recipients };
        let passphrase = Zeroizing::new(passphrase.nfc().collect::<String>());
        let sealed = |backup: &Self| envelope(&passphrase).seal(&SecretBuffer::json(backup));
        let reads_back = |backup: &Self| Self::read(path, &passphrase).is_ok_and(|read| read == *backup);
        let differs = || Failure::new(format!("{path:?} does not read back as it was written"));

        files::create(path, &sealed(&backup), 0o600)?;
        let file = std::path::absolute(path)?.display().to_string();
        Audit::new(store.clone()).note(&Actor::owner(), Event::BackedUp { file });
        if !reads_back(&backup) {
            // It must not be taken for a backup, or stand in the way of the next try.
            std::fs::remove_file(path)?;
            return Err(differs());
        }
        backup.note_saved(&*store).map_err(|error| {
            Failure::new(error).context(format!(
                "{path:?} has today's keys, but Hazel cannot note that, so it will not open later ones"
            ))
        })?;

        // A key that was made meanwhile may be in a label that this backup cannot open. No later one can.
        let (_, latest) = vault.current()?;
        let saved: BTreeSet<_> = backup.catalog.fingerprints().collect();
        if latest.fingerprints().any(|key| !saved.contains(&key)) {
            backup.catalog = Catalog::clone(&latest);
            files::replace(path, &sealed(&backup))?;
            return reads_back(&backup).then_some(()).ok_or_else(differs);
        }
        Ok(())
    }

    /// Opens a file.
    pub fn read(path: &Path, passphrase: &str) -> Result<Self, Failure> {
        let unusable = |failure: Failure| failure.context(format!("cannot use the backup {path:?}"));
        let sealed = files::read_secret(path, MAX_BACKUP_LEN).map_err(|error| unusable(error.into()))?;
        // Keyboards differ in how they encode accents, and the first release took a passphrase as it came.
        let forms = [passphrase.nfc().collect(), passphrase.nfd().collect(), passphrase.to_owned()]
            .map(Zeroizing::<String>::new);
        let mut opened = Err(EnvelopeError::Damaged);
        for (_, form) in forms.iter().enumerate().filter(|(index, form)| !forms[..*index].contains(form)) {
            opened = envelope(form).open(&sealed, |text| serde_json::from_slice(text).ok());
            if !matches!(opened, Err(EnvelopeError::WrongSecret(_))) {
                break;
            }
        }
        opened.map_err(|error| unusable(error.into()))
    }

    /// Whether it opens the keys that labels have got since it was made.
    pub fn opens_labels(&self) -> bool {
        self.key.is_some()
    }

    /// What the keys of all its deployment's archives follow from, also of those that are newer than it.
    pub fn archive_secret(&self) -> Key {
        self.catalog.archive_secret()
    }

    /// The machine key for its broker's machine.
    pub fn machine_key(&self) -> Key {
        self.catalog.authority.machine_key()
    }

    /// Fails if restoring would replace a catalog that may be good, since its store key is absent or wrong.
    pub fn check_store_key(config: &Config) -> Result<(), Failure> {
        let store = store::open(config)?;
        match Vault::open(store.clone(), config) {
            Err(error) if error.is_for_lack_of_key() => Err(Failure::new(format!(
                "{} has a catalog, but its store key is absent or wrong; put the key back, or else give --store-key-lost",
                store.name()
            ))),
            _ => Ok(()),
        }
    }

    /// What was saved with the keys.
    pub fn attachments(&self) -> &Attachments {
        &self.attachments
    }

    /// Adds this catalog to a store's, or gives it to a store that does not open, with a new store key if its file is
    /// gone. It deletes nothing. The disks' labels bring the rest up to date.
    ///
    /// A catalog whose key is absent or wrong may be perfectly good, so it is replaced only if `key_is_lost`.
    pub fn restore(&self, config: &Config, key_is_lost: bool) -> Result<Restored, Failure> {
        let store = store::open(config)?;
        if !config.is_shared() {
            files::ensure_dir(&config.directory, 0o700)?;
        }
        let _claim = store.claim_for_tool()?;
        if !key_is_lost {
            Self::check_store_key(config)?;
        }
        let has_catalog = match Vault::open(store.clone(), config) {
            Ok(vault) => return self.merge_into(&vault, &store),
            Err(StoreError::Missing(_)) => false,
            Err(StoreError::Unreadable(_, EnvelopeError::Damaged | EnvelopeError::OtherKind)) => true,
            Err(error) if error.is_for_lack_of_key() && key_is_lost => true,
            Err(error) => return Err(error.into()),
        };
        let new_key = config.store_key.create_if_missing().map_err(StoreError::Key)?.map(Path::to_owned);
        let key = config.store_key.load().map_err(StoreError::Key)?;
        Audit::new(store.clone()).require(&Actor::owner(), [Event::Restored], store::Urgency::Admin)?;
        let old_catalog =
            has_catalog.then(|| store.set_aside()).transpose().map_err(|error| store.failed(error))?;
        let mut catalog = self.catalog.clone();
        catalog.start_recovery(self.key.as_ref());
        catalog.count_merge(now_micros());
        Vault::create(&*store, &key, &catalog)?;
        self.note_saved(&*store)?;
        Ok(Restored::Written { old_catalog, new_key })
    }

    fn merge_into(&self, vault: &Vault, store: &Arc<dyn Store>) -> Result<Restored, Failure> {
        let (name, (stamp, present)) = (store.name(), vault.current()?);
        if present.authority != self.catalog.authority {
            return Err(Failure::new(format!(
                "the key store {name} opens, and has other keys than the backup; move it away if you are sure"
            )));
        }
        let mut merged = Catalog::clone(&present);
        merged.merge_backup(&self.catalog, self.key.as_ref());
        let is_intact = merged == *present;
        if !is_intact {
            merged.count_merge(now_micros());
            Audit::new(store.clone()).require(&Actor::owner(), [Event::Restored], store::Urgency::Admin)?;
            if !vault.replace(stamp, merged, MAX_CATALOG_LEN, store::Urgency::Admin)? {
                return Err(Failure::new(format!(
                    "a broker has changed the key store {name} meanwhile; run this again"
                )));
            }
        }
        vault.erase_destroyed_keys()?;
        self.note_saved(&**store)?;
        Ok(if is_intact { Restored::Intact } else { Restored::Merged })
    }

    fn note_saved(&self, store: &dyn Store) -> Result<(), StoreError> {
        let mut receipts = self.recipients.receipts(&self.catalog.label_key());
        if self.key.is_none() {
            receipts.extend(self.catalog.fingerprints().map(|(_, name)| name));
        }
        store.add_receipts(&receipts).map_err(|error| store.failed(error))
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
