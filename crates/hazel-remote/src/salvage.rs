//! Salvage of a real disk, whose anchor file may be gone.

use std::fs::File;
use std::io;

use hazel_core::{DeviceId, Key};
use hazel_service::Failure;
use hazel_store::{Anchor, OpenError, Salvage, Salvages};

use crate::Config;
use crate::anchor_file::AnchorFile;
use crate::device::{Paths, lock_anchor, lock_disk};
use crate::disk_file::DiskFile;

/// A locked disk that has been examined, and not changed.
pub struct Examined {
    /// What was found. Check its volumes before committing.
    pub salvage: Salvage<DiskFile>,
    anchor: Option<AnchorFile>,
    paths: Paths,
}

impl Examined {
    /// Examines the disk of `device`, given its secret. It needs a `hazel-rt` runtime.
    pub async fn examine(config: &Config, device: DeviceId, secret: Key) -> Result<Self, Failure> {
        let paths = Paths::of(config);
        let disk = lock_disk(config)?;
        let (mut anchor, mut state) = (None, None);
        if config.anchor.try_exists()? {
            state = match anchor.insert(lock_anchor(config)?).load().await {
                Err(error) if error.kind() == io::ErrorKind::InvalidData => None,
                loaded => Some(loaded.map_err(|error| paths.explain(OpenError::Anchor(error)))?),
            };
        }
        disk.forget_cache().await?;
        let salvage =
            Salvage::examine(disk, state.as_ref().map(|state| &state[..]), device, secret, config.budgets())
                .await;
        let hopeless = |error| Failure::tampering(error).context(format!("cannot salvage {:?}", config.disk));
        let salvage = salvage.map_err(|error| match error {
            OpenError::Refused(refusal) => hopeless(refusal),
            other => paths.explain(other),
        })?;
        Ok(Self { salvage, anchor, paths })
    }

    /// Writes the salvaged state and anchors it. `now` is in seconds since 1970.
    pub async fn commit(self, now: u64) -> Result<(), Failure> {
        let Self { salvage, anchor, paths } = self;
        let state = salvage.commit(now).await.map_err(|error| paths.explain(error))?;
        let anchor = anchor.map_or_else(|| AnchorFile::create(&paths.anchor), Ok)?;
        anchor.store(&state).await.map_err(|error| paths.explain(OpenError::Anchor(error)))
    }
}

/// The record of salvages in a disk's anchor, which may be in use.
pub fn read_salvages(config: &Config) -> Result<Salvages, Failure> {
    let state = AnchorFile::new(File::open(&config.anchor)?)?.read()?;
    Ok(Salvages::of_anchor(&state)?)
}
