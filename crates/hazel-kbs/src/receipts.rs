//! Which keys are in a backup: an empty file for each, named by its fingerprint.
//!
//! They are apart from the catalog so that a backup needs no lock, and never writes to the only copy of the keys.

use std::collections::BTreeSet;
use std::path::Path;

use hazel_core::{Protection, VolumeId};
use hazel_service::files::{self, FileError};

use crate::catalog::Catalog;

const DIR: &str = "backed-up";

/// Makes their directory, if need be.
pub(crate) fn prepare(store: &Path) -> Result<(), FileError> {
    files::ensure_dir(&store.join(DIR), 0o700)
}

/// Notes that a backup has every key of `catalog`.
pub(crate) fn write(store: &Path, catalog: &Catalog) -> Result<(), FileError> {
    prepare(store)?;
    let paths = catalog.fingerprints().map(|(_, name)| store.join(DIR).join(name));
    paths.filter(|path| !path.exists()).try_for_each(|path| files::create(&path, &[], 0o600))
}

/// The volumes that need a key which is in no backup.
pub(crate) fn unsaved(store: &Path, catalog: &Catalog) -> BTreeSet<VolumeId> {
    let lacking = catalog.fingerprints().filter(|(_, name)| !store.join(DIR).join(name).exists());
    let lacking: BTreeSet<_> = lacking.map(|(volume, _)| volume).collect();
    let encrypted = catalog.volumes().filter(|volume| volume.protection != Protection::None);
    encrypted.map(|volume| volume.id).filter(|id| lacking.contains(id)).collect()
}
