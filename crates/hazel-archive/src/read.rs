//! Reading a snapshot back, and verifying all that an archive holds.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::pin::pin;

use futures_util::{StreamExt, TryStreamExt, stream};
use hazel_catalog::{Name, Refusal};
use hazel_core::SECTOR_SIZE;
use hazel_service::Failure;
use serde::Serialize;

use crate::manifest::Entry;
use crate::objects::Objects;
use crate::segment::{Batch, Bitmap, Root, Run, SEGMENT_BYTES};
use crate::{Archive, Registry, SEGMENTS_AT_ONCE};

/// What a verification has found.
#[derive(Debug, Default, Serialize)]
pub struct Verified {
    /// How many snapshots it has gone through.
    pub snapshots: usize,
    /// The bytes of data that were whole. What snapshots share counts once.
    pub checked: u64,
    /// One for each object.
    pub damage: Vec<Damage>,
}

/// An object that was changed, or is missing.
#[derive(Debug, Serialize)]
pub struct Damage {
    /// Which, and how.
    pub problem: String,
    /// Those that cannot be pulled because of it.
    pub snapshots: Vec<Name>,
}

/// By segment and batch, the positions of the roots that name that index.
pub(crate) type Indexes = BTreeMap<u64, BTreeMap<Batch, Vec<usize>>>;

pub(crate) fn add_root(indexes: &mut Indexes, position: usize, root: Root) {
    for (segment, batch) in root.0 {
        indexes.entry(segment).or_default().entry(batch).or_default().push(position);
    }
}

/// Damage, with the positions of the entries that it affects.
#[derive(Default)]
struct Findings(Vec<(String, BTreeSet<usize>)>);

impl Findings {
    /// Passes on any failure that is no damage.
    fn note<T>(
        &mut self,
        outcome: Result<T, Failure>,
        affected: impl IntoIterator<Item = usize>,
    ) -> Result<Option<T>, Failure> {
        match outcome {
            Err(failure) if failure.is_tampering() => {
                self.0.push((failure.to_string(), affected.into_iter().collect()));
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}

impl<R: Registry> Archive<R> {
    /// Gives `take` all of a snapshot that is not zeroes, a segment at a time, with the offset that this ends at. It leaves
    /// out a segment if the caller `has` that already, given its range and how many of its bytes are data.
    pub async fn read(
        &mut self,
        entry: &Entry,
        has: impl AsyncFn(Range<u64>, u64) -> Result<bool, Failure>,
        take: impl AsyncFn(Vec<Run>, u64) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let objects = self.objects();
        let copy = async |(segment, batch): (u64, Batch)| {
            let (layers, mut runs) = (objects.index(batch, segment).await?.layers(), Vec::new());
            let end = entry.snapshot.size.min((segment + 1) * SEGMENT_BYTES);
            let bytes = layers.values().map(Bitmap::count).sum::<usize>() * SECTOR_SIZE;
            if has(segment * SEGMENT_BYTES..end, bytes as u64).await? {
                return take(runs, end).await;
            }
            for (batch, wanted) in layers {
                runs.append(&mut objects.pack(batch, segment, move |pack| pack.runs(segment, wanted)).await?);
            }
            runs.sort_by_key(|run| run.offset);
            take(runs, end).await
        };
        let reading = async {
            stream::iter(objects.root(entry).await?.0)
                .map(copy)
                .buffer_unordered(SEGMENTS_AT_ONCE)
                .try_collect::<()>()
                .await
        };
        match reading.await {
            Err(failure)
                if failure.is_tampering() && self.has_lost_any(std::slice::from_ref(entry)).await? =>
            {
                Err(Refusal::conflict("the snapshot was forgotten meanwhile").into())
            }
            outcome => outcome,
        }
    }

    /// Reads every object that these snapshots need. `progress` hears of the bytes that are done, and of how many there are.
    pub async fn verify(
        &mut self,
        entries: &[Entry],
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Verified, Failure> {
        let (objects, mut indexes, mut findings) =
            (self.objects().clone(), Indexes::new(), Findings::default());
        for (position, entry) in entries.iter().enumerate() {
            if let Some(root) = findings.note(objects.root(entry).await, [position])? {
                add_root(&mut indexes, position, root);
            }
        }
        let checks = stream::iter(&indexes).map(|(&segment, users)| verify_segment(&objects, segment, users));
        let (mut checks, mut checked) = (pin!(checks.buffered(SEGMENTS_AT_ONCE).enumerate()), 0);
        while let Some((done, outcome)) = checks.next().await {
            let (bytes, Findings(mut found)) = outcome?;
            findings.0.append(&mut found);
            checked += bytes;
            progress((done as u64 + 1) * SEGMENT_BYTES, indexes.len() as u64 * SEGMENT_BYTES);
        }
        if !findings.0.is_empty() {
            self.reload().await?;
        }
        // What was forgotten meanwhile may rightly be gone.
        let damage = findings.0.into_iter().filter_map(|(problem, affected)| {
            let kept = affected
                .into_iter()
                .map(|position| &entries[position])
                .filter(|it| self.entries().contains(it));
            let snapshots = Vec::from_iter(kept.map(|entry| entry.snapshot.name.clone()));
            (!snapshots.is_empty()).then_some(Damage { problem, snapshots })
        });
        Ok(Verified { snapshots: entries.len(), checked, damage: damage.collect() })
    }
}

async fn verify_segment(
    objects: &Objects,
    segment: u64,
    indexes: &BTreeMap<Batch, Vec<usize>>,
) -> Result<(u64, Findings), Failure> {
    let (mut findings, mut packs, mut checked) =
        (Findings::default(), BTreeMap::<_, (Bitmap, Vec<usize>)>::new(), 0);
    for (&batch, users) in indexes {
        let index = findings.note(objects.index(batch, segment).await, users.clone())?;
        for (batch, wanted) in index.iter().flat_map(|index| index.layers()) {
            let (needed, all_users) = packs.entry(batch).or_default();
            needed.add(&wanted);
            all_users.extend(users);
        }
    }
    for (batch, (needed, users)) in packs {
        let count = objects
            .pack(batch, segment, move |pack| pack.present.covers(&needed).then(|| needed.count()))
            .await;
        checked += (findings.note(count, users)?.unwrap_or(0) * SECTOR_SIZE) as u64;
    }
    Ok((checked, findings))
}
