//! Finds the sectors in which two relatives differ. No two writes have the same version, so it compares those.

use std::ops::Range;

use hazel_core::{IoError, Relative, Seal, SealState, SetReport};
use zerocopy::FromZeros;

use super::pages;
use crate::format::geometry::{PageKey, Piece, SetKey, page_sets};
use crate::format::leaf_page::Leaf;
use crate::volume::VolumeState;
use crate::{Disk, Store};

/// Answers [`Query::NextChange`](hazel_core::Query::NextChange).
pub(crate) async fn next_change<D: Disk, A>(
    store: &Store<D, A>,
    volume: &VolumeState,
    from: u64,
    since: Relative,
) -> Result<SetReport, IoError> {
    let other = store.table.relative(volume, since.id).ok_or(IoError::OutOfRange)?;
    // Always in this order, so that two comparisons cannot wait for each other.
    let (older, newer) = if other.number < volume.number { (&*other, volume) } else { (volume, &*other) };
    let loaded = [pages::load(store, older).await, pages::load(store, newer).await];
    store.media.health.check()?;
    if loaded.iter().any(Result::is_err) {
        return Err(IoError::OutOfRange);
    }
    let report =
        search(store, [volume.number, other.number], from..volume.spec().sectors, since.by_block).await;
    // One that was deleted meanwhile may have looked blank.
    other.check_open().and(volume.check_open()).map(|()| report).map_err(|_| IoError::OutOfRange)
}

async fn search<D: Disk, A>(
    store: &Store<D, A>,
    volumes: [u32; 2],
    Range { start: mut from, end }: Range<u64>,
    by_block: bool,
) -> SetReport {
    let (map, layout) = (&store.map, store.media.layout());
    while from < end {
        let next = volumes.iter().filter_map(|&it| map.next_page(PageKey::of(layout, it, from)));
        let Some(index) = next.map(|key| key.index).min() else { break };
        let keys = volumes.map(|volume| PageKey { volume, index, layout });
        let wanted = Piece::starting_at(layout, volumes[0], from, 1).set;
        let [own, theirs] = keys.map(|key| {
            let leaves =
                map.with(key, |page| (0..page_sets(layout)).map(|entry| page.sole_leaf(entry)).collect());
            leaves.unwrap_or_else(|| vec![Some(None); page_sets(layout)])
        });
        for entry in (0..page_sets(layout)).filter(|&entry| SetKey { page: keys[0], entry } >= wanted) {
            let is_shared =
                own[entry] == theirs[entry] && own[entry].is_some_and(|it| it != Some(Leaf::LOST));
            if !is_shared
                && let Some(report) =
                    compare(store, keys.map(|page| SetKey { page, entry }), end, by_block).await
            {
                return report;
            }
        }
        from = keys[0].sectors().end;
        // On a disk that never makes us wait, the thread's other tasks would otherwise starve.
        futures_lite::future::yield_now().await;
    }
    SetReport::new_zeroed()
}

/// Absent if the two sets are the same before the sector `end`.
async fn compare<D: Disk, A>(
    store: &Store<D, A>,
    sets: [SetKey; 2],
    end: u64,
    by_block: bool,
) -> Option<SetReport> {
    let [own, theirs] = sets.map(SetKey::whole);
    let (sectors, mut report) = (own.sectors().start..own.sectors().end.min(end), SetReport::new_zeroed());
    let [own, theirs] = [&own, &theirs].map(|piece| store.map.entries(&store.media, piece));
    let (own, theirs) = futures_lite::future::zip(own, theirs).await;
    for (index, (own, theirs)) in own.iter().zip(theirs).take(sectors.clone().count()).enumerate() {
        let differs = own.seal.untagged() != theirs.seal.untagged()
            || own.seal.state() == SealState::Lost
            || by_block && own.address != theirs.address;
        let bits = if own.seal == Seal::UNWRITTEN { &mut report.trimmed } else { &mut report.written };
        bits[index / 8] |= u8::from(differs) << (index % 8);
    }
    (report.first, report.sectors) = (sectors.start.into(), (sectors.count() as u64).into());
    ([report.written, report.trimmed] != [[0; _]; 2]).then_some(report)
}
