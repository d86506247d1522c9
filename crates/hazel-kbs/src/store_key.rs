//! The key that the catalog is encrypted under, and where it comes from.

use std::path::{Path, PathBuf};
use std::{env, io};

use hazel_core::Key;
use hazel_service::{config, files};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::StoreError;

/// Where the store key is. Either way it is 64 hexadecimal digits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StoreKey {
    /// In a file.
    File(PathBuf),
    /// In the systemd credential of this name.
    Credential(String),
}

impl StoreKey {
    pub(crate) fn resolve(&self, config_file: &Path) -> Self {
        match self {
            Self::File(path) => Self::File(config::resolve(config_file, path)),
            Self::Credential(_) => self.clone(),
        }
    }

    pub(crate) fn load(&self) -> Result<Key, StoreError> {
        let path = match self {
            Self::File(path) => path.clone(),
            Self::Credential(name) => {
                let directory = env::var_os("CREDENTIALS_DIRECTORY").filter(|it| !it.is_empty());
                Path::new(&directory.ok_or_else(|| StoreError::NoCredential(name.clone()))?).join(name)
            }
        };
        read(&path).map_err(|error| match (self, error.kind()) {
            (Self::File(_), io::ErrorKind::NotFound) => StoreError::MissingKey(path),
            _ => StoreError::BadKey(path, error),
        })
    }

    /// Makes the key if it belongs in a file that is not there, and then returns that.
    pub(crate) fn create_if_missing(&self) -> Result<Option<PathBuf>, StoreError> {
        let Err(StoreError::MissingKey(path)) = self.load() else { return Ok(None) };
        let mut line = Zeroizing::new([b'\n'; 65]);
        base16ct::lower::encode(Key::random().expose(), &mut *line).expect("it has room");
        files::create(&path, &*line, 0o600)?;
        Ok(Some(path))
    }
}

fn read(path: &Path) -> io::Result<Key> {
    let mut key = Zeroizing::new([0; 32]);
    match base16ct::mixed::decode(files::read_secret_line(path)?.trim(), &mut *key).map(<[u8]>::len) {
        Ok(32) => Ok(Key::from_bytes(&key)),
        _ => Err(io::Error::other("it must hold 64 hexadecimal digits")),
    }
}
