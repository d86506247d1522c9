//! Salvage of a real disk, whose anchor file may be gone.

use std::io;

use hazel_control::{AnchorMark, Identity};
use hazel_core::{DeviceId, Key};
use hazel_service::Failure;
use hazel_store::{Anchor, Budgets, OpenError, Salvage};

use crate::anchor_file::{AnchorFile, Condition};
use crate::device::{lock_anchor, lock_disk};
use crate::disk_file::DiskFile;
use crate::search::Search;
use crate::{Config, DiskPaths};

/// A locked disk that has been examined, and not changed.
pub struct Examined {
    /// What was found. Check its volumes before committing.
    pub salvage: Salvage<DiskFile>,
    anchor: Option<AnchorFile>,
    place: DiskPaths,
    identity: Identity,
}

impl Examined {
    /// Examines the disk of `device`, given its secret. It needs a `hazel-rt` runtime.
    pub async fn examine(
        config: &Config,
        identity: Identity,
        place: DiskPaths,
        device: DeviceId,
        secret: Key,
    ) -> Result<Self, Failure> {
        // Other devices are left out: one of them may be an old copy, which nobody meant to salvage.
        let search = Search { places: &DiskPaths::all(config)?, identity: &identity, all_devices: false };
        let place = search.locate(&place, device).await?;
        Self::at(place, identity, device, secret, config.budgets()).await
    }

    /// The same for a disk that is known to be at this place.
    pub(crate) async fn at(
        place: DiskPaths,
        identity: Identity,
        device: DeviceId,
        secret: Key,
        budgets: Budgets,
    ) -> Result<Self, Failure> {
        let disk = lock_disk(&place)?;
        let (mut anchor, mut state) = (None, None);
        if place.anchor.try_exists()? {
            state = match anchor.insert(lock_anchor(&place, &identity)?).load().await {
                Err(error) if error.kind() == io::ErrorKind::InvalidData => None,
                loaded => Some(loaded.map_err(|error| place.explain(OpenError::Anchor(error)))?),
            };
        }
        disk.forget_cache().await?;
        let salvage =
            Salvage::examine(disk, state.as_ref().map(|state| &state[..]), device, secret, budgets).await;
        let salvage = salvage.map_err(|error| match error {
            OpenError::Refused(refusal) => {
                Failure::tampering(refusal).context(format!("cannot salvage {:?}", place.disk))
            }
            other => place.explain(other),
        })?;
        Ok(Self { salvage, anchor, place, identity })
    }

    /// Whether a gateway or the key directory has shown that its anchor was rolled back.
    pub fn went_back(&self) -> bool {
        self.anchor.as_ref().is_some_and(|anchor| anchor.condition().went_back || anchor.is_old_copy())
    }

    /// What its anchor would show the broker.
    pub fn mark(&self) -> AnchorMark {
        self.anchor.as_ref().map(AnchorFile::mark).unwrap_or_default()
    }

    /// Writes the salvaged state and anchors it, in the run that the broker gave for that. `now` is in seconds
    /// since 1970.
    pub async fn commit(self, run: u64, now: u64) -> Result<(), Failure> {
        let Self { salvage, anchor, place, identity } = self;
        let state = salvage.commit(now).await.map_err(|error| place.explain(error))?;
        let anchor = anchor.map_or_else(|| AnchorFile::create(&place.anchor, &identity), Ok)?;
        anchor.set_run(Some(run));
        anchor.supersede_copies();
        anchor.set_condition(|condition| *condition = Condition::default());
        anchor.store(&state).await.map_err(|error| place.explain(OpenError::Anchor(error)))?;
        place.end_outage();
        Ok(())
    }
}
