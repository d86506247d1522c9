//! The refresher of the `inline` layout, which brings much-read sets back to the fast path.
//!
//! It writes sectors again as they are, with the same ciphertext and seal under a new stamp, and journals that
//! as an ordinary write. So it needs no key and no rule of its own, and whichever copy outlives a crash or a
//! failed write is the right one.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::num::NonZero;
use std::time::Duration;

use hazel_core::{Access, Clock, Layout, MAX_TRANSFER, SECTOR_SIZE, Seal};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::format::geometry::{Piece, SetKey};
use crate::format::journal::Record;
use crate::format::stamp::{Authentic, own_seal};
use crate::media::read_sectors;
use crate::volume::write_entries;
use crate::{Anchor, Disk, Fault, Store};

/// A set that finds the queue full asks again at its next slow read.
const QUEUE_LEN: usize = 64;
/// A disk may leave a block unreadable when it fails to write it, and only the refresher still has the bytes.
const WRITE_ATTEMPTS: usize = 3;

/// When and how fast sets are refreshed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refresh {
    /// A set is due after this many slow reads that a refresh would have saved, with no overwrite in between.
    pub slow_reads: u8,
    /// The most bytes of sets to go through in a second.
    pub rate: NonZero<u64>,
}

impl Refresh {
    /// The usual policy: a set is due once its slow reads have cost about as many I/Os as refreshing it does.
    pub fn at(rate: NonZero<u64>) -> Self {
        Self { slow_reads: 32, rate }
    }
}

/// The sets that are due.
pub(crate) struct Refresher {
    policy: Option<Refresh>,
    queue: Mutex<VecDeque<SetKey>>,
    queued: Notify,
}

impl Refresher {
    pub(crate) fn new(policy: Option<Refresh>) -> Self {
        Self { policy, queue: Mutex::default(), queued: Notify::new() }
    }

    pub(crate) fn consider(&self, set: SetKey, slow_reads: u8) {
        if self.policy.is_some_and(|policy| slow_reads >= policy.slow_reads) {
            let mut queue = self.queue.lock();
            if queue.len() < QUEUE_LEN && !queue.contains(&set) {
                queue.push_back(set);
                self.queued.notify_one();
            }
        }
    }

    /// The set whose turn it is, and the pause that it costs. It stays in the queue meanwhile.
    async fn next(&self) -> (SetKey, Duration) {
        const SET_BYTES: u64 = (Layout::Inline.set_sectors() * SECTOR_SIZE) as u64;
        loop {
            let first = self.queue.lock().front().copied();
            match first.zip(self.policy) {
                Some((set, policy)) => {
                    return (set, Duration::from_nanos(SET_BYTES * 1_000_000_000 / policy.rate));
                }
                None => self.queued.notified().await,
            }
        }
    }
}

impl<D: Disk, A: Anchor> Store<D, A> {
    pub(crate) async fn keep_refreshing(&self, clock: &impl Clock) -> Result<Infallible, Fault> {
        loop {
            let next = async { Ok(self.refresher.next().await) };
            let (set, pause) =
                futures_lite::future::or(async { Err(self.journal.stopped().await) }, next).await?;
            let (mut from, end) = (0, set.whole().within.end);
            while from < end {
                let piece = Piece { set, within: from..end.min(from + MAX_TRANSFER) };
                // Going on would put more sound data at risk, only to save time.
                let Some(next) = self.refresh_run(piece).await? else {
                    return Err(self.journal.stopped().await);
                };
                from = next;
                // On a disk that never makes us wait, the thread's other tasks would otherwise starve.
                futures_lite::future::yield_now().await;
            }
            self.shards.with(set.page, |page| page.floors().map(|floors| floors.cool(set.entry)));
            self.refresher.queue.lock().pop_front();
            let _ = clock.timeout(pause, self.journal.stopped()).await;
        }
    }

    /// Refreshes the first run of sound sectors in `piece`, and returns where to go on, unless the disk would
    /// not write them.
    async fn refresh_run(&self, piece: Piece) -> Result<Option<usize>, Fault> {
        let admission = self.journal.admit().await?;
        let _lock = self.shards.lock(piece.set.page, piece.sectors(), Access::Exclusive).await;
        let seals = &mut [Seal::LOST; MAX_TRANSFER][..piece.within.len()];
        self.checked_seals(&piece, seals).await;
        let (Some(placement), Some(skipped)) =
            (self.placement(piece.set), seals.iter().position(Seal::has_data))
        else {
            return Ok(Some(piece.within.end));
        };
        let written = piece.part(skipped, seals[skipped..].iter().take_while(|seal| seal.has_data()).count());
        let block = self.geometry.blocks(placement.extent, &written).start;
        let Ok((data, metadata)) =
            read_sectors(&self.disk, Layout::Inline, block, written.within.len()).await
        else {
            return Ok(Some(written.within.end));
        };

        // A sector that is stale, damaged or misread is left as it is on the disk.
        let sound = |(index, data): (usize, &[u8])| {
            Authentic::check(&self.keys, written.address(index), &metadata[index])
                .filter(|found| found.has_version_of(&seals[skipped + index]) && found.fits(data))
        };
        let count = data.chunks(SECTOR_SIZE).enumerate().map_while(sound).count();
        if count == 0 {
            return Ok(Some(written.within.start + 1));
        }
        let (run, data) = (written.part(0, count), data.freeze().slice(0..count * SECTOR_SIZE));
        let seals: Vec<_> = metadata[..count].iter().map(own_seal).collect();
        let entries = &write_entries(&data, &seals)[..count];
        let record =
            Record::Write { volume: run.set.page.volume, first: run.sectors().start, placement, entries };
        let record = self.log(&admission, &record).await?;

        let position = record.id().position;
        let mut outcome = Ok(());
        for _ in 0..WRITE_ATTEMPTS {
            outcome = self.write_stamped(&run, block, position, data.clone(), &seals).await;
            if outcome.is_ok() {
                break;
            }
        }
        if let Err(error) = &outcome {
            tracing::error!(
                volume = run.set.page.volume, sectors = ?run.sectors(), %error,
                "cannot rewrite sectors, so the refresher is off until the next start; run a scrub"
            );
        }
        // Landed or not, the new stamps exist, and they are for the current versions.
        let growth = self.shards.with(run.set.page, |page| page.write(&run, position, seals.into_iter(), 0));
        self.journal.finish(record, None, growth.unwrap_or(0));
        Ok(outcome.is_ok().then_some(run.within.end))
    }
}
