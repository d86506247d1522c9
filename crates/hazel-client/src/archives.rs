//! Pushing snapshots to an archive through a gateway, and pulling them into new volumes.

use std::cell::Cell;
use std::ops::Range;

use hazel_archive::{Archive, Changes, Entry, Intent, Place, Pushed, Registry, Run, Snapshot, Source};
use hazel_catalog::{ArchiveRecord, Change, Name, Refusal, Settings, View, Volume};
use hazel_control::admin::{Extent, Gap};
use hazel_control::{Broker, Fingerprint};
use hazel_core::{ArchiveId, Key, VolumeId};
use hazel_service::Failure;

use crate::reader::OpenSnapshot;
use crate::{AttestedGateway, Client, ImportTarget, ImportWriter, NewVolume};

/// How many snapshots a push tries to compare with, before it sends everything.
const BASES_TRIED: usize = 4;

/// The broker, as it keeps one tenant's archives.
pub struct BrokerRegistry {
    broker: Broker,
    tenant: Fingerprint,
}

impl Registry for BrokerRegistry {
    async fn keys(&self, id: ArchiveId, _: Option<&[u8; 32]>) -> Result<[Key; 2], Failure> {
        Ok(self.broker.archive_keys(id).await?)
    }

    async fn records(&self) -> Result<Vec<ArchiveRecord>, Failure> {
        // No volume has this ID, so the view has none.
        let view = self.broker.view_of(Some(&VolumeId::random().to_string().parse()?)).await?;
        let own = view.tenants.iter().find(|tenant| tenant.key == self.tenant);
        Ok(own.ok_or_else(|| Refusal::denied("only a tenant has archives"))?.archives.clone())
    }

    async fn record(&self, archive: ArchiveRecord, after: Option<String>) -> Result<(), Failure> {
        Ok(self.broker.apply([Change::RecordArchive { archive, after }]).await.map(drop)?)
    }
}

impl Client {
    /// Opens one of this tenant's archives.
    pub async fn open_archive(
        &self,
        place: &Place,
        intent: Intent,
    ) -> Result<Archive<BrokerRegistry>, Failure> {
        let registry =
            BrokerRegistry { broker: self.broker.clone(), tenant: self.identity.public_key().fingerprint() };
        Archive::open(place, registry, intent).await
    }
}

impl AttestedGateway<'_> {
    /// [Pushes](Archive::push) a snapshot.
    pub async fn push(
        &self,
        snapshot: &Volume,
        archive: &mut Archive<impl Registry>,
        is_full: bool,
        progress: impl FnMut(u64),
    ) -> Result<Pushed, Failure> {
        let view = &self.client.view;
        let (Some(record), Some(time)) = (snapshot.snapshot, snapshot.taken_at()) else {
            return Err(Refusal::invalid(format!("{:?} is no finished snapshot", snapshot.name)).into());
        };
        let strict = view.volume_of(snapshot).is_some_and(|volume| volume.settings.strict);
        let described = Snapshot {
            id: snapshot.id,
            name: snapshot.name.clone(),
            of: record.of,
            time,
            size: snapshot.size,
            settings: Settings { read_only: false, strict, ..snapshot.settings },
            is_scheduled: record.is_scheduled,
        };
        let push = async |open: &OpenSnapshot| {
            archive.push(&described, &SnapshotSource { open, view }, is_full, progress).await
        };
        self.with_snapshot(snapshot, push).await
    }

    /// Makes a volume from a snapshot in an archive, whole or not at all. If it is cut, the same call goes on. `progress`
    /// hears of offsets. Returns the volume's ID, and how many bytes an earlier call had pulled.
    pub async fn pull(
        &mut self,
        archive: &mut Archive<impl Registry>,
        entry: &Entry,
        new: NewVolume,
        progress: impl Fn(u64),
    ) -> Result<(VolumeId, u64), Failure> {
        let name: &Name = &new.name;
        if self.client.view.volumes.iter().any(|volume| volume.name == *name) {
            return Err(Refusal::exists(format!("there is a volume {name:?} already")).into());
        }
        let resumed = Cell::new(0);
        let fill = async |writer: &ImportWriter| {
            let take = async |runs: Vec<Run>, end| {
                let extents = runs.into_iter().map(|Run { offset, data }| Extent { offset, data });
                writer.write(extents.collect()).await.map(|()| progress(end))
            };
            let has = async |range, bytes| {
                let has = writer.found_in(range).await? == bytes;
                resumed.update(|sum| sum + u64::from(has) * bytes);
                Ok(has)
            };
            archive.read(entry, has, take).await.map(|()| entry.snapshot.size)
        };
        let target =
            ImportTarget::Resumable(NewVolume { size: entry.snapshot.size, ..new }, entry.snapshot.id);
        self.import(&target, fill).await.map(|id| (id, resumed.get()))
    }
}

struct SnapshotSource<'a> {
    open: &'a OpenSnapshot,
    view: &'a View,
}

impl Source for SnapshotSource<'_> {
    /// Its volume's other snapshots, and those that the volume was cloned from, by how near they are.
    async fn bases(&self, archived: &[VolumeId]) -> Result<Vec<VolumeId>, Failure> {
        let own = &self.open.snapshot;
        let origin = self.view.volume_of(own).and_then(|volume| self.view.volume(volume.origin?));
        let family = |it: &Volume| it.snapshot.map(|snapshot| (snapshot.source, snapshot.of)).unzip();
        let (all, (source, of)) = (self.view.volumes.iter().enumerate(), family(own));
        let position = all.clone().find(|(_, it)| it.id == own.id).map_or(0, |(position, _)| position);
        let rank = |(at, it): (usize, &Volume)| {
            let kinship = [
                family(it).0 == source,
                origin.is_some_and(|origin| origin.id == it.id),
                family(it).1 == of || origin.is_some_and(|origin| family(origin).1 == family(it).1),
            ];
            let kinship = kinship
                .iter()
                .position(|&is_so| is_so)
                .filter(|_| it.id != own.id && archived.contains(&it.id))?;
            Some((kinship, at.abs_diff(position), it.id))
        };
        let mut ranked: Vec<_> = all.filter_map(rank).collect();
        ranked.sort_unstable();
        let mut bases = Vec::new();
        for (.., id) in ranked.into_iter().take(BASES_TRIED) {
            // Only the disks know whether two share data: an import gives a volume all new data under its old name.
            if self.next_change(own.size, Some(id)).await.is_ok() {
                bases.push(id);
            }
        }
        Ok(bases)
    }

    async fn next_change(&self, offset: u64, since: Option<VolumeId>) -> Result<Option<u64>, Failure> {
        Ok(self.open.export(offset, Some(offset), since).await?.next_offset)
    }

    async fn read(&self, range: Range<u64>, since: Option<VolumeId>) -> Result<Changes, Failure> {
        let (mut changes, mut next) = (Changes::default(), Some(range.start));
        while let Some(offset) = next.filter(|offset| range.contains(offset)) {
            let mut part = self.open.export(offset, Some(range.end), since).await?;
            if let Some(Gap { offset, cause, .. }) = part.gaps.first() {
                let name = &self.open.snapshot.name;
                return Err(Failure::tampering(format!(
                    "snapshot {name:?} is damaged at byte {offset}: {cause}"
                )));
            }
            changes
                .written
                .extend(part.extents.into_iter().map(|Extent { offset, data }| Run { offset, data }));
            changes.trimmed.append(&mut part.trimmed);
            next = part.next_offset;
        }
        Ok(changes)
    }
}
