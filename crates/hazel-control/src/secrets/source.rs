//! A key that other secrets are encrypted under, and where it comes from.

use std::path::{Path, PathBuf};
use std::{env, io};

use hazel_attest::{AttestError, Pcrs, Tpm};
use hazel_core::Key;
use hazel_service::config;
use hazel_service::files::{self, FileError};
use hazel_trust::stored_key;
use serde::{Deserialize, Serialize};

const MAX_SEALED_LEN: usize = 16 << 10;

/// Where a key is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum KeySource {
    /// In a file, as 64 hexadecimal digits.
    File(PathBuf),
    /// In the systemd credential of this name, likewise.
    Credential(String),
    /// In a file that only a TPM can open, and only while some PCRs are as they were.
    Tpm {
        /// The file.
        file: PathBuf,
        /// The TPM.
        #[serde(default)]
        device: Tpm,
        /// The PCRs that a new file is bound to.
        #[serde(default)]
        pcrs: Pcrs,
    },
}

/// Why a key was not loaded or stored.
#[derive(Debug, thiserror::Error)]
pub enum KeySourceError {
    /// Its file is not there.
    #[error("the key {0:?} is missing")]
    Missing(PathBuf),
    /// It cannot be read, or is no key.
    #[error("cannot use the key {0:?}")]
    Unusable(PathBuf, #[source] io::Error),
    /// It is a systemd credential, and this process was given none.
    #[error("the key is the systemd credential {0:?}, but CREDENTIALS_DIRECTORY is not set")]
    NoCredential(String),
    /// The TPM refuses.
    #[error("cannot use the TPM for the key {0:?}")]
    Tpm(PathBuf, #[source] AttestError),
    /// The system refuses to write it.
    #[error(transparent)]
    File(#[from] FileError),
}

impl KeySource {
    /// Where this points, given that it was written in `config_file`.
    #[must_use]
    pub fn resolve(&self, config_file: &Path) -> Self {
        match self {
            Self::File(path) => Self::File(config::resolve(config_file, path)),
            Self::Credential(_) => self.clone(),
            Self::Tpm { file, device, pcrs } => Self::Tpm {
                file: config::resolve(config_file, file),
                device: device.resolve(&config::resolve(config_file, Path::new(""))),
                pcrs: pcrs.clone(),
            },
        }
    }

    /// Its file, unless systemd keeps it.
    pub fn file(&self) -> Option<&Path> {
        match self {
            Self::File(file) | Self::Tpm { file, .. } => Some(file),
            Self::Credential(_) => None,
        }
    }

    /// Reads the key.
    pub fn load(&self) -> Result<Key, KeySourceError> {
        let unusable = |path: &Path, error: io::Error| match error.kind() {
            io::ErrorKind::NotFound if self.file().is_some() => KeySourceError::Missing(path.into()),
            _ => KeySourceError::Unusable(path.into(), error),
        };
        let path = match self {
            Self::File(path) => path.clone(),
            Self::Credential(name) => {
                let directory = env::var_os("CREDENTIALS_DIRECTORY").filter(|it| !it.is_empty());
                Path::new(&directory.ok_or_else(|| KeySourceError::NoCredential(name.clone()))?).join(name)
            }
            Self::Tpm { file, device, .. } => {
                let sealed =
                    files::read_secret(file, MAX_SEALED_LEN).map_err(|error| unusable(file, error))?;
                let key = device.unseal(&sealed).map_err(|error| KeySourceError::Tpm(file.clone(), error))?;
                return Ok(Key::from_bytes(&key));
            }
        };
        let line = files::read_secret_line(&path).map_err(|error| unusable(&path, error))?;
        stored_key::parse(line.trim())
            .ok_or_else(|| unusable(&path, io::Error::other("it must hold 64 hexadecimal digits")))
    }

    /// Makes the key if it belongs in a file that is not there, and then returns that.
    pub fn create_if_missing(&self) -> Result<Option<&Path>, KeySourceError> {
        let Err(KeySourceError::Missing(_)) = self.load() else { return Ok(None) };
        self.create(&Key::random()).map(|()| self.file())
    }

    /// Durably puts `key` into a new file, and checks that it comes back.
    pub fn create(&self, key: &Key) -> Result<(), KeySourceError> {
        match self {
            Self::File(path) => {
                let line = zeroize::Zeroizing::new([stored_key::digits(key).as_bytes(), b"\n"].concat());
                files::create(path, &line, 0o600)?;
            }
            Self::Tpm { file, device, pcrs } => {
                let sealed = device.seal(pcrs, key.expose());
                files::create(
                    file,
                    &sealed.map_err(|error| KeySourceError::Tpm(file.clone(), error))?,
                    0o600,
                )?;
            }
            Self::Credential(_) => {}
        }
        self.load().map(drop)
    }
}
