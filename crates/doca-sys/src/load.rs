//! Finds and opens the two libraries.

use std::path::{Path, PathBuf};

use crate::Api;
use crate::library::{Library, LoadError};

/// Newest first. The last is the link that a development package adds.
const SUFFIXES: [&str; 3] = ["so.3", "so.2", "so"];
const INSTALLED: &str = "/opt/mellanox/doca";

impl Api {
    /// Loads DOCA from the loader's search path, which `LD_LIBRARY_PATH` leads, or else from where NVIDIA
    /// installs it.
    pub fn load() -> Result<Self, LoadError> {
        let installed = Path::new(INSTALLED);
        let debian = installed.join(format!("lib/{}-linux-gnu", std::env::consts::ARCH));
        [PathBuf::new(), debian, installed.join("lib64")]
            .iter()
            .find_map(|directory| Self::search(directory))
            .unwrap_or_else(|| Err(LoadError::Absent(format!("on the library path or in {INSTALLED}"))))
    }

    /// Loads DOCA from one directory.
    pub fn load_from(directory: &Path) -> Result<Self, LoadError> {
        Self::search(directory).unwrap_or_else(|| Err(LoadError::Absent(format!("in {directory:?}"))))
    }

    /// Both libraries must be of one release, so both get one suffix.
    fn search(directory: &Path) -> Option<Result<Self, LoadError>> {
        SUFFIXES.iter().find_map(|suffix| {
            let path = |name: &str| directory.join(format!("libdoca_{name}.{suffix}"));
            let (common, aes_gcm) = (path("common"), path("aes_gcm"));
            match Library::open(&common) {
                Ok(common) => Some(match Library::open(&aes_gcm) {
                    Ok(aes_gcm) => Self::find(&common, &aes_gcm),
                    Err(cause) => Err(LoadError::Unloadable(aes_gcm, cause)),
                }),
                Err(cause) if is_absence(&common, &cause) => None,
                Err(cause) => Some(Err(LoadError::Unloadable(common, cause))),
            }
        })
    }
}

/// `dlopen` explains itself only in words. When a dependency is what it lacks, it names that one first.
fn is_absence(path: &Path, cause: &str) -> bool {
    cause.starts_with(&*path.to_string_lossy()) && cause.ends_with("No such file or directory")
        || path.is_absolute() && !path.exists()
}
