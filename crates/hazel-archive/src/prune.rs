//! Forgetting snapshots, and freeing what no other one needs.
//!
//! It needs no lock. The objects are listed before the manifest is read, so each one's push is known to that manifest. A push
//! that begins later builds on a snapshot which that manifest has, and so needs nothing more than that one does.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, TryStreamExt, stream};
use hazel_service::Failure;

use crate::manifest::Entry;
use crate::objects::{self, Listing, ObjectName, Objects, Part};
use crate::read::{Indexes, add_root};
use crate::segment::{Batch, Bitmap, Pack};
use crate::{Archive, Registry, SEGMENTS_AT_ONCE};

/// A pack is rewritten once more than one of so many of its sectors is needed by nothing.
const SLACK: u64 = 8;
const DELETES_AT_ONCE: usize = 16;

impl<R: Registry> Archive<R> {
    /// Takes these out of the manifest. Their space stays taken until the next [prune](Self::prune).
    pub async fn forget(&mut self, forgotten: &[Entry]) -> Result<(), Failure> {
        self.commit(|entries| {
            entries.retain(|entry| forgotten.iter().all(|it| it.batch != entry.batch));
            Ok(())
        })
        .await
    }

    /// Frees what no snapshot needs, and returns how many bytes that was. If it is cut short, the next one goes on.
    pub async fn prune(&mut self) -> Result<u64, Failure> {
        loop {
            let listing = objects::list(&self.objects().store).await?;
            self.reload().await?;
            // An unrecorded manifest could still be withdrawn, and the one before it may need more.
            self.commit(|_| Ok(())).await?;
            let entries = self.entries().to_vec();
            match prune(self.objects(), &entries, &listing).await {
                Err(failure) if failure.is_tampering() && self.has_lost_any(&entries).await? => {}
                outcome => return outcome,
            }
        }
    }
}

async fn prune(objects: &Objects, entries: &[Entry], listing: &Listing) -> Result<u64, Failure> {
    let unfinished: BTreeSet<_> = entries.iter().filter(|it| !it.is_finished()).map(|it| it.batch).collect();
    let (mut indexes, mut needed) = (Indexes::new(), BTreeSet::new());
    for entry in entries.iter().filter_map(|it| if it.is_finished() { Some(it) } else { it.base.as_deref() })
    {
        add_root(&mut indexes, 0, objects.root(entry).await?);
        needed.insert(objects.name(entry.batch, Part::Root));
    }
    let shrinking = stream::iter(&indexes)
        .map(|(&segment, users)| shrink(objects, listing, segment, users.keys().copied()));
    let (mut shrinking, mut freed) = (shrinking.buffer_unordered(SEGMENTS_AT_ONCE), 0_u64);
    while let Some((names, bytes)) = shrinking.try_next().await? {
        needed.extend(names);
        freed = freed.saturating_add(bytes);
    }
    let garbage =
        listing.iter().filter(|(name, _)| !needed.contains(name) && !unfinished.contains(&name.batch));
    let delete = async |(name, _): (&ObjectName, _)| objects.store.delete(&name.to_string()).await;
    stream::iter(garbage.clone()).map(delete).buffer_unordered(DELETES_AT_ONCE).try_collect::<()>().await?;
    objects.delete_partial_files();
    Ok(garbage.map(|(_, size)| *size).fold(freed, u64::saturating_add))
}

/// Rewrites a segment's packs without what none of these indexes needs. Returns the objects that stay, and the bytes freed.
///
/// A pack keeps its name. Whichever form of it a reader gets, each sector in it is the same.
async fn shrink(
    objects: &Objects,
    listing: &Listing,
    segment: u64,
    indexes: impl Iterator<Item = Batch>,
) -> Result<(Vec<ObjectName>, u64), Failure> {
    let (mut names, mut packs, mut freed) = (Vec::new(), BTreeMap::<_, Bitmap>::new(), 0_u64);
    for batch in indexes {
        names.push(objects.name(batch, Part::Index(segment)));
        for (batch, wanted) in objects.index(batch, segment).await?.layers() {
            packs.entry(batch).or_default().add(&wanted);
        }
    }
    for (batch, needed) in packs {
        let name = *names.push_mut(objects.name(batch, Part::Pack(segment)));
        let size = listing.get(&name).copied().unwrap_or(0);
        let stored = objects::sectors_in_pack(size);
        if stored.saturating_sub(needed.count() as u64) > stored / SLACK {
            let smaller = move |pack: Pack| {
                let mut bytes = Vec::new();
                Pack::encode(pack.sectors(needed), &mut bytes);
                pack.present.covers(&needed).then_some(bytes)
            };
            let smaller = objects.pack(batch, segment, smaller).await?;
            freed = freed.saturating_add(size.saturating_sub(
                objects.put(batch, Part::Pack(segment), |bytes| bytes.extend(smaller)).await?,
            ));
        }
    }
    Ok((names, freed))
}
