//! Adding a snapshot. The manifest first lists it as unfinished, so that its objects are kept and a later push can resume.

use std::ops::Range;
use std::pin::pin;

use futures_util::{StreamExt, TryStreamExt, stream};
use hazel_catalog::Refusal;
use hazel_core::{SECTOR_SIZE, VolumeId};
use hazel_service::Failure;

use crate::manifest::{Entry, Snapshot};
use crate::objects::{self, Listing, Objects, Part};
use crate::segment::{Batch, Index, MAX_LAYERS, Pack, Root, Run, SECTORS, SEGMENT_BYTES};
use crate::{Archive, Registry, SEGMENTS_AT_ONCE};

/// Indexes are small, so their round trips are what counts.
const INDEXES_AT_ONCE: usize = 16;

/// A snapshot's verified data. With `since`, only what differs from that snapshot.
pub trait Source {
    /// Those of these snapshots that it can be compared with, best first.
    async fn bases(&self, archived: &[VolumeId]) -> Result<Vec<VolumeId>, Failure>;

    /// The first byte from `offset` on that a read may return, if there is any.
    async fn next_change(&self, offset: u64, since: Option<VolumeId>) -> Result<Option<u64>, Failure>;

    /// It fails if any sector is damaged.
    async fn read(&self, range: Range<u64>, since: Option<VolumeId>) -> Result<Changes, Failure>;
}

/// What a [`Source`] has in a range.
#[derive(Default)]
pub struct Changes {
    /// In order.
    pub written: Vec<Run>,
    /// The offsets of the sectors that the other snapshot has, and this one has not.
    pub trimmed: Vec<u64>,
}

/// What a push has done. Sizes are in bytes.
#[derive(Clone, Debug, Default)]
pub struct Pushed {
    /// The snapshot that it has built on.
    pub base: Option<Snapshot>,
    /// From the snapshot.
    pub read: u64,
    /// To the place.
    pub sent: u64,
    /// What an earlier push had sent already.
    pub resumed: u64,
    /// Whether the archive had all of it already.
    pub was_there: bool,
}

impl<R: Registry> Archive<R> {
    /// Sends what differs from a snapshot that the archive has, or with `is_full` all of it anew. `progress` hears of offsets.
    pub async fn push(
        &mut self,
        snapshot: &Snapshot,
        source: &impl Source,
        is_full: bool,
        progress: impl FnMut(u64),
    ) -> Result<Pushed, Failure> {
        let is_usable = |it: &&Entry| it.is_finished() && it.snapshot.size <= snapshot.size && !is_full;
        let pinned = self.entries().iter().filter_map(|it| it.base.as_deref());
        let candidates =
            Vec::from_iter(self.entries().iter().chain(pinned).filter(is_usable).map(|it| it.snapshot.id));
        let (bases, batch) = (source.bases(&candidates).await?, Batch::random());
        let entry = self.commit(|entries| begin(entries, snapshot, &bases, is_full, batch)).await?;
        if entry.is_finished() {
            return Ok(Pushed { was_there: true, ..Pushed::default() });
        }
        let pushed = match send(self.objects(), &entry, source, progress).await {
            Err(failure)
                if failure.is_tampering() && self.has_lost_any(std::slice::from_ref(&entry)).await? =>
            {
                return Err(overtaken());
            }
            outcome => outcome?,
        };
        self.commit(|entries| finish(entries, &entry, pushed.sent + pushed.resumed)).await.map(|()| pushed)
    }
}

fn overtaken() -> Failure {
    Refusal::conflict("another command has forgotten this push meanwhile, or begun it anew").into()
}

/// The entry to go on with.
fn begin(
    entries: &mut Vec<Entry>,
    snapshot: &Snapshot,
    bases: &[VolumeId],
    is_full: bool,
    batch: Batch,
) -> Result<Entry, Failure> {
    let is_usable = |entry: &&Entry| match &entry.base {
        _ if entry.is_finished() => !is_full,
        Some(base) => bases.contains(&base.snapshot.id),
        None => true,
    };
    if let Some(entry) = entries.iter().filter(|it| it.snapshot.id == snapshot.id).find(is_usable) {
        return Ok(entry.clone());
    }
    let name = &snapshot.name;
    if entries.iter().any(|it| it.is_finished() && it.snapshot.name == *name && it.snapshot.id != snapshot.id)
    {
        return Err(Refusal::exists(format!(
            "the archive has another snapshot called {name:?}; forget that first"
        ))
        .into());
    }
    entries.retain(|it| it.is_finished() || it.snapshot.name != *name && it.snapshot.id != snapshot.id);
    let base =
        bases.iter().find_map(|&id| entries.iter().find(|it| it.is_finished() && it.snapshot.id == id));
    let entry = Entry { snapshot: snapshot.clone(), added: None, batch, base: base.cloned().map(Box::new) };
    entries.push(entry.clone());
    Ok(entry)
}

fn finish(entries: &mut Vec<Entry>, entry: &Entry, added: u64) -> Result<(), Failure> {
    let own = entries.iter_mut().find(|it| it.batch == entry.batch).ok_or_else(overtaken)?;
    (own.added, own.base) = (own.added.or(Some(added)), None);
    entries.retain(|it| it.batch == entry.batch || it.snapshot.id != entry.snapshot.id);
    Ok(())
}

async fn send(
    objects: &Objects,
    entry: &Entry,
    source: &impl Source,
    mut progress: impl FnMut(u64),
) -> Result<Pushed, Failure> {
    let (listing, base) = (objects::list(&objects.store).await?, entry.base.as_deref());
    let advice = |failure: Failure| match failure.is_tampering() {
        true => {
            failure.context("the snapshot that it builds on is damaged, so only a push with --full can work")
        }
        false => failure,
    };
    let base_root = match base {
        Some(base) => whole_root(objects, base, &listing).await.map_err(advice)?,
        None => Root::default(),
    };
    let (batch, size, since) = (entry.batch, entry.snapshot.size, base.map(|base| base.snapshot.id));
    let sender = Sender { objects, source, listing, base: &base_root, batch, size, since };
    let segments = stream::try_unfold(0, async |offset| {
        let next = if offset < size { source.next_change(offset, since).await? } else { None };
        let segment = next.filter(|&next| next < size).map(|next| next.max(offset) / SEGMENT_BYTES);
        Ok(segment.map(|segment| (segment, (segment + 1) * SEGMENT_BYTES)))
    });
    let mut sending = pin!(segments.map_ok(|segment| sender.segment(segment)).try_buffered(SEGMENTS_AT_ONCE));
    let (mut root, mut pushed) =
        (base_root.clone(), Pushed { base: base.map(|it| it.snapshot.clone()), ..Pushed::default() });
    while let Some(Sent { segment, index, read, sent, resumed }) = sending.try_next().await? {
        match index {
            Some(batch) => root.0.insert(segment, batch),
            None => root.0.remove(&segment),
        };
        (pushed.read, pushed.sent, pushed.resumed) =
            (pushed.read + read, pushed.sent + sent, pushed.resumed + resumed);
        progress(size.min((segment + 1) * SEGMENT_BYTES));
    }
    pushed.sent += objects.put(batch, Part::Root, move |bytes| bytes.extend(root.encode())).await?;
    Ok(pushed)
}

/// A snapshot's root, if its indexes are whole and its packs are listed. A push must not build on what is gone.
async fn whole_root(objects: &Objects, entry: &Entry, listing: &Listing) -> Result<Root, Failure> {
    let root = objects.root(entry).await?;
    let check = async |(&segment, &batch): (&u64, &Batch)| {
        for (batch, needed) in objects.index(batch, segment).await?.layers() {
            let name = objects.name(batch, Part::Pack(segment));
            if listing.get(&name).is_none_or(|&size| objects::sectors_in_pack(size) < needed.count() as u64) {
                return Err(Failure::tampering(format!("object {name} is missing, or cut short")));
            }
        }
        Ok(())
    };
    stream::iter(&root.0).map(check).buffer_unordered(INDEXES_AT_ONCE).try_collect::<()>().await?;
    Ok(root)
}

struct Sender<'a, S> {
    objects: &'a Objects,
    source: &'a S,
    listing: Listing,
    base: &'a Root,
    batch: Batch,
    size: u64,
    since: Option<VolumeId>,
}

#[derive(Default)]
struct Sent {
    segment: u64,
    /// The batch that has the segment's index, unless that is all zeroes.
    index: Option<Batch>,
    read: u64,
    sent: u64,
    resumed: u64,
}

impl<S: Source> Sender<'_, S> {
    async fn segment(&self, segment: u64) -> Result<Sent, Failure> {
        let Self { objects, batch, .. } = *self;
        match self.sent_earlier(segment).await {
            Ok(Some(resumed)) => return Ok(Sent { segment, index: Some(batch), resumed, ..Sent::default() }),
            Err(failure) if !failure.is_tampering() => return Err(failure),
            _ => {}
        }
        let old_batch = self.base.0.get(&segment).copied();
        let old = match old_batch {
            Some(batch) => objects.index(batch, segment).await?,
            None => Index::default(),
        };
        let since = self.since.filter(|_| old.layers().len() < MAX_LAYERS);
        let (start, mut index) =
            (segment * SEGMENT_BYTES, if since.is_some() { old.clone() } else { Index::default() });
        let Changes { written, trimmed } =
            self.source.read(start..self.size.min(start + SEGMENT_BYTES), since).await?;
        let (mut next, mut read) = (0, 0);
        let disorder = || Failure::new("the gateway has sent a part out of order");
        for offset in trimmed {
            index.set(sector_at(offset, start).ok_or_else(disorder)?, None);
        }
        for (offset, data) in sectors(&written) {
            let sector = sector_at(offset, start)
                .filter(|&it| it >= next && data.len() == SECTOR_SIZE)
                .ok_or_else(disorder)?;
            index.set(sector, has_data(data).then_some(batch));
            (next, read) = (sector + 1, read + SECTOR_SIZE as u64);
        }
        let (layers, mut sent) = (index.layers(), 0);
        if layers.is_empty() || index == old {
            return Ok(Sent { segment, index: old_batch.filter(|_| index == old), read, ..Sent::default() });
        }
        if layers.contains_key(&batch) {
            let encode = move |bytes: &mut _| {
                let with_data = sectors(&written).filter(|(_, data)| has_data(data));
                Pack::encode(
                    with_data.filter_map(|(offset, data)| Some((sector_at(offset, start)?, data))),
                    bytes,
                );
            };
            sent += objects.put(batch, Part::Pack(segment), encode).await?;
        }
        sent += objects.put(batch, Part::Index(segment), move |bytes| bytes.extend(index.encode())).await?;
        Ok(Sent { segment, index: Some(batch), read, sent, resumed: 0 })
    }

    /// How much a push that was cut has stored of a segment, if that is all of it. The place's word is not taken for it.
    async fn sent_earlier(&self, segment: u64) -> Result<Option<u64>, Failure> {
        let Self { objects, batch, .. } = *self;
        let size = |part| self.listing.get(&objects.name(batch, part)).copied();
        let Some(index_size) = size(Part::Index(segment)) else { return Ok(None) };
        let Some(needed) = objects.index(batch, segment).await?.layers().remove(&batch) else {
            return Ok(Some(index_size));
        };
        objects.pack(batch, segment, move |pack| pack.present.covers(&needed).then_some(())).await?;
        Ok(Some(index_size.saturating_add(size(Part::Pack(segment)).unwrap_or(0)).min(2 * SEGMENT_BYTES)))
    }
}

fn sectors(runs: &[Run]) -> impl Iterator<Item = (u64, &[u8])> + Clone {
    runs.iter().flat_map(|run| (run.offset..u64::MAX).step_by(SECTOR_SIZE).zip(run.data.chunks(SECTOR_SIZE)))
}

/// Its number in the segment that begins at `start`.
fn sector_at(offset: u64, start: u64) -> Option<usize> {
    let within = usize::try_from(offset.checked_sub(start)?).ok()?;
    (within.is_multiple_of(SECTOR_SIZE) && within / SECTOR_SIZE < SECTORS).then_some(within / SECTOR_SIZE)
}

fn has_data(sector: &[u8]) -> bool {
    sector != [0; SECTOR_SIZE]
}
