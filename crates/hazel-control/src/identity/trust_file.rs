//! A service's copy of the policy, by which it judges the broker at its next start.
//!
//! An old copy could let in a broker that is no longer accepted. So the file is in the key directory, if there is one.
//! Where the machine key is sealed to a TPM, the file has a count that must keep up with a counter there.

use std::path::PathBuf;

use hazel_attest::Tpm;
use hazel_trust::{Role, Trust};
use serde::{Deserialize, Serialize};

use super::files::{Private, Vault};
use super::{IdentityConfig, IdentityError};
use crate::{EnvelopeError, KeySource, SecretBuffer};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    trust: T,
    /// Zero where there is no counter, and in the first release's files.
    #[serde(default)]
    count: u64,
}

#[derive(Debug)]
pub(super) struct TrustFile {
    pub(super) path: PathBuf,
    counter: Option<(Tpm, u32)>,
}

impl TrustFile {
    pub(super) fn of(config: &IdentityConfig, vault: &Vault, role: Role) -> Self {
        let counter = match (&config.machine_key, &vault.0) {
            (Some(KeySource::Tpm { device, .. }), Some(key)) => {
                let [a, b, c, d, ..] = *key.derive(&[b"counter of ", role.to_string().as_bytes()]).expose();
                Some((device.clone(), u32::from_le_bytes([a, b, c, d])))
            }
            _ => None,
        };
        Self { path: config.path_of(Private::Trust), counter }
    }

    fn read_stored(&self, vault: &Vault) -> Result<Stored<Trust>, IdentityError> {
        let text = vault.read(Private::Trust, &self.path)?;
        if let Ok(Stored::<serde::de::IgnoredAny> { version, .. }) = serde_json::from_slice(&text)
            && version > VERSION
        {
            return Err(IdentityError::Sealed(self.path.clone(), EnvelopeError::NewerVersion(version)));
        }
        let stored = serde_json::from_slice::<Stored<Trust>>(&text).ok().filter(|it| it.version == VERSION);
        stored.ok_or_else(|| IdentityError::Malformed(self.path.clone(), "policy of format version 1"))
    }

    /// Also says whether it is the latest.
    pub(super) fn read(&self, vault: &Vault) -> Result<(Trust, bool), IdentityError> {
        let Stored { trust, count, .. } = self.read_stored(vault)?;
        let Some((tpm, name)) = &self.counter else { return Ok((trust, true)) };
        let counter = tpm.counter(*name).map_err(IdentityError::Counter)?;
        Ok((trust, counter.map_or(count == 0, |counter| count >= counter)))
    }

    /// Whether writing `trust` would change nothing.
    pub(super) fn has(&self, vault: &Vault, trust: &Trust) -> bool {
        self.read_stored(vault).is_ok_and(|it| it.trust == *trust && (it.count > 0 || self.counter.is_none()))
    }

    pub(super) fn write(&self, vault: &Vault, trust: &Trust) -> Result<(), IdentityError> {
        let write = |count| {
            vault.write(
                Private::Trust,
                &self.path,
                &SecretBuffer::json(&Stored { version: VERSION, trust, count }),
            )
        };
        let Some((tpm, name)) = &self.counter else { return write(0) };
        let raise = || tpm.raise_counter(*name).map_err(IdentityError::Counter);
        let mut counter = tpm.counter(*name).map_err(IdentityError::Counter)?.map_or_else(raise, Ok)?;
        // The file goes first, so that a crash leaves one that counts. A write that was cut short earlier may have left
        // another with the next count, which the second round outdates.
        for _ in 0..2 {
            write(counter.saturating_add(1))?;
            counter = raise()?;
        }
        Ok(())
    }
}
