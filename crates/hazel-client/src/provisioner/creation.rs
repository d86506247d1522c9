//! Making a volume unless it is there: blank, or as a copy of a snapshot or of another volume.

use std::ops::RangeInclusive;

use hazel_catalog::{Change, Limits, Name, Refusal, Settings, Volume};
use hazel_core::VolumeId;
use hazel_service::{Failure, Size};

use super::Provisioner;
use crate::NewVolume;

/// Starts the name of a snapshot that is taken only to clone its volume.
const FOR_CLONE: &str = "for-clone-";

/// What a volume starts as a copy of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// A snapshot.
    Snapshot(VolumeId),
    /// A volume, as it is now.
    Volume(VolumeId),
}

/// A volume that is to exist.
#[derive(Clone, Debug)]
pub struct WantedVolume {
    /// It tells a repeated request from a new one.
    pub name: Name,
    /// The sizes that will do, in multiples of 4096. It gets the least, or its source's if that is more.
    pub sizes: RangeInclusive<u64>,
    /// How it behaves. A copy must have its source's protection and sector size.
    pub settings: Settings,
    /// From 1 to 3.
    pub copies: u8,
    /// Each applies where it is lower than the tenant's own.
    pub limits: Limits,
    /// Without one it is blank.
    pub source: Option<Source>,
}

impl WantedVolume {
    fn is_met_by(&self, volume: &Volume) -> bool {
        let has_source = match self.source {
            None => volume.origin.is_none(),
            Some(Source::Snapshot(id)) => volume.origin == Some(id),
            // The snapshot that would tell which is gone.
            Some(Source::Volume(_)) => volume.origin.is_some(),
        };
        has_source
            && self.sizes.contains(&volume.size)
            && (volume.settings, volume.placement.wanted) == (self.settings, self.copies)
            && volume.limits == volume.limits.within(self.limits)
    }

    fn check_source(&self, source: &Volume) -> Result<(), Refusal> {
        let (name, fixed) = (&source.name, |it: Settings| (it.protection, it.small_sectors));
        if fixed(source.settings) != fixed(self.settings) {
            return Err(Refusal::invalid(format!(
                "a copy of {name:?} must have its protection and its sector size"
            )));
        }
        match source.size <= *self.sizes.end() {
            true => Ok(()),
            false => {
                Err(Refusal::invalid(format!("a copy of {name:?} needs at least {}", Size::new(source.size))))
            }
        }
    }

    fn snapshot_name(&self) -> Name {
        let hash = blake3::hash(self.name.as_str().as_bytes()).to_hex();
        format!("{FOR_CLONE}{}", &hash[..16]).parse().expect("it is short and plain")
    }
}

impl Provisioner {
    /// Returns the volume of this name, which it makes if need be. It refuses one that differs from what is wanted.
    pub async fn ensure_volume(&mut self, wanted: &WantedVolume) -> Result<Volume, Failure> {
        let present = self.volumes().find(|it| it.name == wanted.name).cloned();
        let volume = match present {
            Some(same) if wanted.is_met_by(&same) => same,
            Some(other) => {
                let cause = format!("volume {:?} exists, with another size, source or settings", other.name);
                return Err(Refusal::exists(cause).into());
            }
            None => self.create(wanted).await?,
        };
        if let Some(Source::Volume(id)) = wanted.source
            && let Ok(source) = self.volume(id)
        {
            self.delete_leftover_snapshots(&source).await?;
        }
        Ok(volume)
    }

    /// One change of the catalog does it all, so a volume that exists is never half made.
    async fn create(&mut self, wanted: &WantedVolume) -> Result<Volume, Failure> {
        let WantedVolume { name, settings, copies, .. } = wanted.clone();
        let snapshot = match wanted.source {
            None => None,
            Some(Source::Snapshot(id)) => Some(self.snapshot(id)?),
            Some(Source::Volume(id)) => {
                wanted.check_source(&self.volume(id)?)?;
                Some(self.ensure_snapshot(id, &wanted.snapshot_name()).await?)
            }
        };
        let new = NewVolume { settings, copies, ..NewVolume::new(name.clone(), *wanted.sizes.start()) };
        let (volume, mut changes) = (new.id, vec![new.creation()]);
        if let Some(snapshot) = snapshot {
            wanted.check_source(&snapshot)?;
            changes = vec![
                Change::CloneSnapshot { id: volume, snapshot: snapshot.id, name },
                Change::GrowVolume { volume, size: new.size.max(snapshot.size) },
                Change::SetSettings { volume, strict: settings.strict, read_only: settings.read_only },
                Change::SetCopies { volume, copies, disks: Vec::new() },
            ];
        }
        changes.push(Change::SetLimits { volume, limits: self.tenant.limits.within(wanted.limits) });
        self.client.apply(changes).await?;
        Ok(self.client.volume_by_id(volume)?)
    }

    /// Deletes the snapshots that were taken to clone a volume.
    pub(super) async fn delete_leftover_snapshots(&mut self, volume: &Volume) -> Result<(), Failure> {
        let start = format!("{}@{FOR_CLONE}", volume.name.as_str());
        let leftovers =
            self.client.view.snapshots_of(volume).filter(|it| it.name.as_str().starts_with(&start));
        for id in Vec::from_iter(leftovers.map(|it| it.id)) {
            self.client.delete_volume(id).await?;
        }
        Ok(())
    }
}
