//! The gatherer, which writes a scattered set again in order. On the `inline` layout that also makes it whole.
//!
//! It has no key, and a misread that it copied would replace the only good block. So it moves only sectors whose
//! checksums fit. It journals a move like a write, and a recovery keeps the old block unless the new one is there.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hazel_core::{Access, Clock, Layout, MAX_TRANSFER, SECTOR_SIZE, Seal};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::format::geometry::{Piece, SetKey, set_sectors};
use crate::format::set_sector::{Entry, SetSector, checksum};
use crate::format::stamp;
use crate::media::{bytes, stretches};
use crate::volume::VolumeState;
use crate::write::{self, Batch};
use crate::{Anchor, Disk, Fault, Store};

/// A set that finds its list full is noticed again later.
const MAX_SETS: usize = 1 << 16;
/// How long a disk must have had no request to count as idle.
pub(crate) const IDLE_TIME: Duration = Duration::from_secs(60);
/// Beside requests, it rests this many times as long as it has worked.
const REST_FACTOR: u32 = 3;

/// When and how fast sets are gathered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gather {
    /// On the `inline` layout, a set is due after this many reads of its set sector with no change in between.
    pub slow_reads: u8,
    /// The most bytes of sets to go through in a second.
    pub rate: NonZero<u64>,
}

impl Gather {
    /// The usual policy: a set is due once its slow reads have cost about as many I/Os as gathering it does.
    pub fn at(rate: NonZero<u64>) -> Self {
        Self { slow_reads: 32, rate }
    }
}

pub(crate) struct Gatherer {
    policy: Option<Gather>,
    lists: Mutex<Lists>,
    listed: Notify,
    was_busy: AtomicBool,
}

#[derive(Default)]
struct Lists {
    /// Those that reads have asked for.
    wanted: BTreeSet<SetKey>,
    when_idle: BTreeSet<SetKey>,
}

/// Whether reading this many sectors in order takes so many I/Os that it is worth avoiding.
pub(crate) fn is_scattered(stretches: usize, sectors: usize) -> bool {
    stretches > 1 + sectors / 16
}

impl Gatherer {
    pub(crate) fn new(policy: Option<Gather>) -> Self {
        Self { policy, lists: Mutex::default(), listed: Notify::new(), was_busy: false.into() }
    }

    #[inline]
    pub(crate) fn note_request(&self) {
        if !self.was_busy.load(Relaxed) {
            self.was_busy.store(true, Relaxed);
        }
    }

    fn list(&self, set: SetKey, choose: impl FnOnce(&mut Lists) -> &mut BTreeSet<SetKey>) {
        let mut lists = self.lists.lock();
        let list = choose(&mut lists);
        if self.policy.is_some() && list.len() < MAX_SETS && list.insert(set) {
            self.listed.notify_waiters();
        }
    }

    pub(crate) fn ask(&self, set: SetKey) {
        self.list(set, |lists| &mut lists.wanted);
    }

    pub(crate) fn ask_after_slow_reads(&self, set: SetKey, count: u8) {
        if self.policy.is_some_and(|policy| count >= policy.slow_reads) {
            self.ask(set);
        }
    }

    /// Looks at a set that has just been folded. One that is mostly unwritten is seldom read in order.
    pub(crate) fn consider_when_idle(&self, set: SetKey, sector: &SetSector, is_whole: bool) {
        if self.policy.is_some() && !is_whole {
            let blocks: Vec<_> =
                sector.entries(set.page.layout).filter_map(|entry| entry.data_block()).collect();
            if 2 * blocks.len() > set.page.layout.set_sectors()
                && is_scattered(stretches(&blocks).count(), blocks.len())
            {
                self.list(set, |lists| &mut lists.when_idle);
            }
        }
    }

    /// Waits for the next set that is due. `is_idle` says whether the disk was idle before the last one.
    async fn next<D, A>(
        &self,
        store: &Store<D, A>,
        clock: &impl Clock,
        is_idle: &mut bool,
    ) -> Result<SetKey, Fault> {
        let health = &store.media.health;
        loop {
            *is_idle &= !self.was_busy.swap(false, Relaxed);
            let has_any = || {
                Some(self.lists.lock())
                    .filter(|it| !it.wanted.is_empty() || !it.when_idle.is_empty())
                    .map(drop)
            };
            *is_idle &= has_any().is_some();
            health.until(&self.listed, has_any).await?;
            let pop = |is_idle: bool| {
                let mut lists = self.lists.lock();
                let set = lists
                    .wanted
                    .pop_first()
                    .or_else(|| lists.when_idle.first().copied().filter(|_| is_idle))?;
                lists.when_idle.remove(&set);
                Some(set)
            };
            if let Some(set) = pop(*is_idle) {
                return Ok(set);
            }
            match clock.timeout(IDLE_TIME, health.until(&self.listed, || pop(false))).await {
                Ok(set) => return set,
                Err(_) => *is_idle = true,
            }
        }
    }
}

pub(crate) async fn keep_gathering<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    clock: &impl Clock,
) -> Result<Infallible, Fault> {
    let (gatherer, mut is_idle) = (&store.gatherer, false);
    loop {
        let set = gatherer.next(store, clock, &mut is_idle).await?;
        let (Some(volume), Some(policy)) = (store.table.numbered(set.page.volume), gatherer.policy) else {
            continue;
        };
        let began = clock.now();
        if volume.is_tracked {
            gather(store, &volume, set).await;
        }
        let (worked, set_bytes) =
            (clock.now().saturating_sub(began), set_sectors(set.page.layout) * SECTOR_SIZE as u64);
        let rest = if gatherer.was_busy.load(Relaxed) { REST_FACTOR * worked } else { Duration::ZERO };
        let pause =
            Duration::from_nanos(set_bytes * 1_000_000_000 / policy.rate).saturating_sub(worked).max(rest);
        store.media.health.sleep(clock, pause).await?;
        // On a disk that never makes us wait, the thread's other tasks would otherwise starve.
        futures_lite::future::yield_now().await;
    }
}

async fn gather<D: Disk, A: Anchor>(store: &Store<D, A>, volume: &Arc<VolumeState>, set: SetKey) {
    let is_inline = set.page.layout == Layout::Inline;
    if is_inline {
        store.runs.close(store, |open| open == set);
        write::open_run(store, volume, set).await;
    }
    for first in set.whole().within.step_by(MAX_TRANSFER) {
        if gather_piece(store, volume, Piece { set, within: first..first + MAX_TRANSFER }).await.is_none() {
            break;
        }
    }
    store.runs.close(store, |open| open == set);
}

/// Returns nothing if the rest of its set is not worth trying.
async fn gather_piece<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    volume: &Arc<VolumeState>,
    piece: Piece,
) -> Option<()> {
    let (media, is_inline) = (&store.media, piece.set.page.layout == Layout::Inline);
    let _lock = store.map.lock(piece.set.page, piece.sectors(), Access::Exclusive).await;
    media.health.check().ok().and(volume.check_open().ok())?;
    let entries = store.map.entries(media, &piece).await;
    let blocks: Vec<_> = entries.iter().map(|entry| entry.data_block().unwrap_or(0)).collect();
    let written_stretches = blocks.split(|&block| block == 0).filter(|it| !it.is_empty()).count();
    match is_inline {
        true => store.runs.is_open(volume.number, piece.sectors().start).then_some(())?,
        false if stretches(&blocks).count() == written_stretches => return Some(()),
        false => {}
    }
    let (data, metadata) = media.try_read_data(&blocks).await?;
    // A sector from before there were checksums has to read the same twice.
    let needs_second = entries.iter().any(|entry| entry.data_block().is_some() && entry.checksum().is_none());
    let second = if needs_second { Some(media.try_read_data(&blocks).await?) } else { None };
    let sound_seal = |(index, entry): (usize, &Entry)| {
        let (sector, own) = (bytes(index..index + 1), metadata.get(index));
        let seal = own.map_or(entry.seal, stamp::own_seal);
        let fits = match (entry.checksum(), &second) {
            (Some(stored), _) => own.map_or(stored, stamp::own_checksum) == checksum(&seal, &data[sector]),
            (None, Some((again, its_metadata))) => {
                again[sector.clone()] == data[sector] && its_metadata.get(index) == own
            }
            (None, None) => false,
        };
        (blocks[index] != 0 && seal.untagged() == entry.seal.untagged() && fits).then_some(seal)
    };
    let seals: Vec<Option<Seal>> = entries.iter().enumerate().map(sound_seal).collect();
    let (data, mut done) = (data.freeze(), 0);
    for part in seals.chunk_by(|one, other| one.is_some() == other.is_some()) {
        let (start, seals) = (done, part.iter().copied().flatten().collect::<Vec<_>>());
        done += part.len();
        if !seals.is_empty() {
            let mut batch =
                Batch::of(volume, &piece.part(start, seals.len()), &data.slice(bytes(start..done)), &seals);
            batch.is_move = true;
            if is_inline {
                batch.commit_in_run(store).await.ok()?.ok()?;
            } else {
                let (promise, _) =
                    write::take_run(store, batch.sectors(), batch.blocks() - batch.sectors()).await?;
                batch.commit(store, promise, None).await.ok()?;
            }
        }
    }
    Some(())
}
