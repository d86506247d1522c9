//! The files of an identity.

use std::io;
use std::path::{Path, PathBuf};

use hazel_attest::{AttestError, AttesterConfig, Kind};
use hazel_core::Key;
use hazel_service::config;
use hazel_service::files::{self, FileError};
use hazel_trust::{Distrust, Role};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{Envelope, EnvelopeError, KeyDirectory, KeySource, KeySourceError};

const MAX_FILE_LEN: usize = 16 << 20;

/// Why an identity was not loaded, stored or proved.
#[derive(Debug, thiserror::Error)]
pub enum IdentityError {
    /// A file cannot be read.
    #[error("cannot read {0:?}")]
    Read(PathBuf, #[source] io::Error),
    /// A file cannot be written.
    #[error(transparent)]
    Write(#[from] FileError),
    /// A file does not hold what it should. The parser's error is left out, as it may quote a key.
    #[error("{0:?} holds no {1}")]
    Malformed(PathBuf, &'static str),
    /// The machine key is not to be had.
    #[error("cannot get the machine key")]
    MachineKey(#[from] KeySourceError),
    /// Its file is not there.
    #[error(
        "the machine key {0:?} is missing, and the deployment's directory is useless without its keys; put them back, or \
     if they are elsewhere now, name that place with `hazelctl move-keys --keys`; if they are lost, run \
     `hazelctl restore BACKUP --store-key-lost`, or on a machine without the broker, enrol this one anew"
    )]
    NoKeys(PathBuf),
    /// A move of the keys was cut short.
    #[error("the keys are being moved to {0:?}; run `hazelctl move-keys` again to finish that")]
    Moving(PathBuf),
    /// The copy of the policy is not the latest.
    #[error(
        "{0:?} is an old copy of the policy; `hazelctl machine update` fetches the present one, with an admin's credential"
    )]
    OldPolicy(PathBuf),
    /// The TPM does not say which is.
    #[error("cannot use the TPM's counter for the copy of the policy")]
    Counter(#[source] AttestError),
    /// A file does not open under the machine key.
    #[error("cannot open {0:?}")]
    Sealed(PathBuf, #[source] EnvelopeError),
    /// The authority's certificate is malformed.
    #[error("{0:?} is not a usable certificate authority")]
    BadAuthority(PathBuf, #[source] rustls::Error),
    /// The certificate is foreign or malformed.
    #[error("certificate {0:?} is not valid under the authority {1:?}")]
    BadCertificate(PathBuf, PathBuf, #[source] rustls::Error),
    /// The certificate was not renewed in time.
    #[error("certificate {0:?} has expired; `hazelctl renew` renews it")]
    Expired(PathBuf),
    /// A new certificate is worth less than the old one.
    #[error("the broker's clock is far behind this machine's, so the certificate {0:?} is kept as it is")]
    BrokerClock(PathBuf),
    /// The key is unusable or belongs to another certificate.
    #[error("{0:?} is not the key of certificate {1:?}")]
    BadKey(PathBuf, PathBuf, #[source] rustls::Error),
    /// The certificate is another program's.
    #[error("certificate {path:?} is for the {found} role, but this program needs {needed}")]
    WrongRole {
        /// The certificate's file.
        path: PathBuf,
        /// The role that it names.
        found: Role,
        /// The role of this program.
        needed: Role,
    },
    /// The hardware gives no evidence.
    #[error("cannot get this machine's evidence")]
    Attest(#[from] AttestError),
    /// The system has no thread left to wait for it.
    #[error("cannot start a thread")]
    Thread(#[source] io::Error),
    /// No peer would accept what it gives.
    #[error("this machine cannot attest")]
    OwnEvidence(#[source] Distrust),
}

/// What a program proves itself with, as a section of a configuration file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IdentityConfig {
    /// The deployment's certificate authority.
    pub ca: PathBuf,
    /// This program's certificate, which it renews in place.
    pub certificate: PathBuf,
    /// The certificate's private key.
    pub key: PathBuf,
    /// What that key, the copy of the policy and any anchors are encrypted under, where no disk is trusted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine_key: Option<KeySource>,
    /// Where its evidence comes from.
    #[serde(default, skip_serializing_if = "is_unattested")]
    pub attestation: AttesterConfig,
}

fn is_unattested(config: &AttesterConfig) -> bool {
    config.kind() == Kind::Certificate
}

/// The files of a service that its machine key covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Private {
    /// Its private key.
    Key,
    /// Its copy of the policy.
    Trust,
}

impl Private {
    /// Both.
    pub const ALL: [Self; 2] = [Self::Key, Self::Trust];
}

impl IdentityConfig {
    /// The usual files of a service in a directory.
    pub fn in_dir(dir: &Path, role: Role) -> Self {
        Self {
            ca: dir.join("ca.pem"),
            certificate: dir.join(format!("{role}.pem")),
            key: dir.join(format!("{role}.key")),
            machine_key: None,
            attestation: AttesterConfig::default(),
        }
    }

    /// A person's credential: one file, with a certificate, then the authority's, and the key anywhere. The file
    /// may also [stand for](KeyDirectory::reference) one.
    pub fn credential(file: &Path) -> Self {
        Self::all_in(&KeyDirectory::referred_to_by(file).unwrap_or_else(|| file.into()))
    }

    pub(super) fn all_in(file: &Path) -> Self {
        Self {
            ca: file.into(),
            certificate: file.into(),
            key: file.into(),
            ..Self::in_dir(file, Role::Admin)
        }
    }

    /// Where these settings point, given that they were written in `config_file`.
    #[must_use]
    pub fn resolve(&self, config_file: &Path) -> Self {
        let [ca, certificate, key] =
            [&self.ca, &self.certificate, &self.key].map(|path| config::resolve(config_file, path));
        Self {
            ca,
            certificate,
            key,
            machine_key: self.machine_key.as_ref().map(|source| source.resolve(config_file)),
            attestation: self.attestation.resolve(&config::resolve(config_file, Path::new(""))),
        }
    }

    /// The directory that its machine key is in, unless that is just a file somewhere.
    pub fn key_directory(&self) -> Option<KeyDirectory> {
        KeyDirectory::around(self.machine_key.as_ref()?)
    }

    /// Where such a file is.
    pub fn path_of(&self, file: Private) -> PathBuf {
        let beside = self.certificate.with_extension("trust");
        match (file, self.key_directory()) {
            (Private::Key, _) => self.key.clone(),
            (Private::Trust, Some(KeyDirectory(dir))) => dir.join(beside.file_name().unwrap_or_default()),
            (Private::Trust, None) => beside,
        }
    }

    /// As [`Identity::machine_key`](super::Identity::machine_key), for files that need not be whole.
    pub fn bound_machine_key(&self) -> Result<Option<Key>, IdentityError> {
        Ok(Vault::open(self, &read(&self.ca)?)?.0)
    }

    /// What such a file would hold without a machine key.
    pub fn read_private(&self, file: Private) -> Result<Zeroizing<Vec<u8>>, IdentityError> {
        Vault(self.bound_machine_key()?).read(file, &self.path_of(file))
    }

    /// Durably makes or replaces it.
    pub fn write_private(&self, file: Private, contents: &[u8]) -> Result<(), IdentityError> {
        Vault(self.bound_machine_key()?).write(file, &self.path_of(file), contents)
    }
}

/// Reads and writes the files that the machine key covers, if there is one.
#[derive(Debug)]
pub(super) struct Vault(pub(super) Option<Key>);

impl Vault {
    /// The key depends on the authority, so that whoever owns the disks cannot put in one of their own.
    pub(super) fn open(config: &IdentityConfig, authority: &[u8]) -> Result<Self, IdentityError> {
        let bind = |source: &KeySource| match source.load() {
            Err(KeySourceError::Missing(file)) => Err(IdentityError::NoKeys(file)),
            key => Ok(key?.derive(&[authority])),
        };
        config.machine_key.as_ref().map(bind).transpose().map(Self)
    }

    fn envelope(&self, file: Private) -> Option<Envelope<'_>> {
        let magic = if file == Private::Key { b"HAZELKEY" } else { b"HAZELTRU" };
        self.0.as_ref().map(|key| Envelope::new(magic, "machine key or authority", key))
    }

    pub(super) fn seal(&self, file: Private, contents: &[u8]) -> Zeroizing<Vec<u8>> {
        self.envelope(file).map_or_else(|| contents.into(), |envelope| envelope.seal(contents)).into()
    }

    pub(super) fn read(&self, file: Private, path: &Path) -> Result<Zeroizing<Vec<u8>>, IdentityError> {
        self.unseal(file, path, read(path)?)
    }

    pub(super) fn unseal(
        &self,
        file: Private,
        path: &Path,
        stored: Zeroizing<Vec<u8>>,
    ) -> Result<Zeroizing<Vec<u8>>, IdentityError> {
        let Some(envelope) = self.envelope(file) else { return Ok(stored) };
        let opened = envelope.open(&stored, |contents| Some(contents.to_vec().into()));
        opened.map_err(|error| IdentityError::Sealed(path.into(), error))
    }

    pub(super) fn write(&self, file: Private, path: &Path, contents: &[u8]) -> Result<(), IdentityError> {
        let sealed = self.seal(file, contents);
        Ok(if path.exists() { files::replace(path, &sealed) } else { files::put(path, &sealed, 0o600) }?)
    }
}

pub(super) fn read(path: &Path) -> Result<Zeroizing<Vec<u8>>, IdentityError> {
    files::read_secret(path, MAX_FILE_LEN).map_err(|error| IdentityError::Read(path.into(), error))
}
