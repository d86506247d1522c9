//! One shared library, and why it may not load.

use std::error::Error;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

/// Why DOCA cannot be called.
#[derive(Clone, Debug, thiserror::Error)]
pub enum LoadError {
    /// No place that was searched has it.
    #[error("DOCA is not installed: there is no libdoca_common.so {0}")]
    Absent(String),
    /// A library, or one that it needs, is missing or broken.
    #[error("cannot load {0:?}: {1}")]
    Unloadable(PathBuf, String),
    /// It is not a release that these declarations fit.
    #[error("{0:?} has no {1}; DOCA 2.5 or later is needed")]
    MissingCall(PathBuf, String),
}

/// Never unloaded: its functions are copied out, and it may have started threads.
pub(crate) struct Library {
    path: PathBuf,
    handle: ManuallyDrop<libloading::Library>,
}

impl Library {
    pub(crate) fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: this runs the initialisers of a library that the machine's owner installed as DOCA.
        match unsafe { libloading::Library::new(path) } {
            Ok(handle) => Ok(Self { path: path.into(), handle: ManuallyDrop::new(handle) }),
            Err(error) => Err(error.source().unwrap_or(&error).to_string()),
        }
    }

    /// The first of `names` that the library has.
    ///
    /// # Safety
    /// `F` must be that function's type.
    pub(crate) unsafe fn function<F: Copy>(&self, names: &[String]) -> Result<F, LoadError> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let found = names.iter().find_map(|name| unsafe { self.handle.get::<F>(name.as_str()) }.ok());
        found
            .map(|symbol| *symbol)
            .ok_or_else(|| LoadError::MissingCall(self.path.clone(), names.join(" or ")))
    }
}
