//! The work on a volume's data that its keeper asks of a worker thread, a step at a time.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::join_all;
use hazel_core::{
    Access, CHUNK_SECTORS, Cipher, DeviceId, DirtyRanges, Inspect, IoError, MAX_SECTORS, Query, SealedDevice,
    SetReport, SnapshotAnswer, SnapshotStep, Usage, VolumeId, WINDOW_SECTORS,
};

use zerocopy::little_endian::U64;

use super::copies::Role;
use super::device::{Mirrored, SharedMember};
use super::fan_out::Kind;
use super::repair::CHUNKS_AT_ONCE;
use super::{Link, Thread};
use crate::{Sealing, Striped, VolumeHandle};

const MAX_DIRTY_ANSWERS: usize = 1024;

/// One step of a keeper's work. Sectors are numbered as their stripe has them.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Job {
    /// Flushes the copies on these disks.
    Flush(BTreeSet<DeviceId>),
    /// Waits for the changes under way, which may not have seen a copy's new role, and flushes.
    Drain,
    /// Has each current copy start this round of noting changes, unless they may differ. Its step has a `next` if all have.
    StartRound(u64),
    /// Doubts the sectors in which the last writer may have left the current copies different.
    DoubtDirty,
    /// Counts the written sectors of a stripe.
    Measure { stripe: usize },
    /// Makes a stripe's copies agree in its next window.
    Reconcile { stripe: usize, from: u64 },
    /// The same in the next window where its current copies may differ.
    Settle { stripe: usize, from: u64 },
    /// Reads a stripe's next sectors from all current copies, and mends them.
    Check { stripe: usize, from: u64 },
    /// Makes the volume's idle copy on a disk like a snapshot, in its next window.
    Bring { disk: DeviceId, from: u64 },
    /// Has that disk take the snapshot from that copy.
    Freeze { disk: DeviceId, snapshot: VolumeId },
    /// Returns once any current copy of each stripe has answered.
    Reach,
    /// Takes no more changes, and flushes.
    Close,
}

/// What a [`Job`] has done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Step {
    /// Where to go on, unless it is finished.
    pub next: Option<u64>,
    /// The written sectors that it has passed.
    pub passed: u64,
    /// Those that it has copied or read.
    pub moved: u64,
    /// Those that open in no current copy.
    pub damaged: u64,
    /// Whether hosts have used the volume meanwhile.
    pub was_busy: bool,
}

type Handle<L, C, T> = VolumeHandle<Sealing<Striped<Mirrored<L, T>>, C, T>>;

impl<L: Link, C: Cipher + Clone, T: Thread> Handle<L, C, T> {
    fn stripes(&self) -> &[Mirrored<L, T>] {
        self.device.device.members()
    }

    fn idle_copy(&self, disk: DeviceId) -> Result<(&Mirrored<L, T>, SharedMember<L>), IoError> {
        let find = |stripe| {
            Some((
                stripe,
                Mirrored::members(stripe, &[Role::Idle]).into_iter().find(|it| it.copy.disk == disk)?,
            ))
        };
        self.stripes().iter().find_map(find).ok_or(IoError::Unavailable)
    }

    async fn on_each_stripe(
        &self,
        work: impl AsyncFn(&Mirrored<L, T>) -> Result<(), IoError>,
    ) -> Result<Step, IoError> {
        let outcomes = join_all(self.stripes().iter().map(|stripe| work(stripe))).await;
        outcomes.into_iter().collect::<Result<(), _>>().map(|()| Step::default())
    }

    /// Does one step. With a `snapshot`, that is what is measured, checked or brought.
    pub async fn run(&self, job: Job, snapshot: Option<&Self>) -> Result<Step, IoError> {
        let (requests, source) = (self.common.requests(), snapshot.unwrap_or(self));
        let stripe_of = |stripe: usize| source.stripes().get(stripe).ok_or(IoError::OutOfRange);
        let step = match job {
            Job::Flush(disks) => self.on_each_stripe(async |stripe| stripe.flush_only(&disks).await).await?,
            Job::Drain => {
                drop(self.common.locks.exclude(0..MAX_SECTORS).await);
                let drain = async |stripe: &Mirrored<L, T>| {
                    stripe.await_changes().await;
                    stripe.flush().await.map(drop)
                };
                self.on_each_stripe(drain).await?
            }
            Job::StartRound(number) => {
                let outcomes = join_all(self.stripes().iter().map(|stripe| stripe.start_round(number))).await;
                let have_all = outcomes.into_iter().all(|outcome| outcome == Ok(true));
                Step { next: have_all.then(|| number.wrapping_add(1)), ..Step::default() }
            }
            Job::DoubtDirty => self.on_each_stripe(async |stripe| stripe.doubt_dirty().await).await?,
            Job::Measure { stripe } => Step {
                passed: stripe_of(stripe)?.ask::<Usage>(Query::Usage).await?.allocated.get(),
                ..Step::default()
            },
            Job::Reconcile { stripe, from } => stripe_of(stripe)?.reconcile_window(from, None).await?,
            Job::Settle { stripe, from } => stripe_of(stripe)?.settle(from).await?,
            Job::Check { stripe, from } => stripe_of(stripe)?.check(from).await?,
            Job::Bring { disk, from } => {
                let (own, guest) = self.idle_copy(disk)?;
                let step = stripe_of(own.stripe)?.reconcile_window(from, Some(&guest)).await?;
                own.copies.note(disk, |report| report.resynced += step.moved);
                step
            }
            Job::Freeze { disk, snapshot } => {
                let (own, member) = self.idle_copy(disk)?;
                own.freeze(member, snapshot).await?
            }
            Job::Reach => {
                let ask = |member: SharedMember<L>| async move { member.device.inspect(Query::Usage).await };
                self.on_each_stripe(async |stripe| stripe.on_any(ask).await.map(drop)).await?
            }
            Job::Close => {
                let close = async |stripe: &Mirrored<L, T>| {
                    stripe.copies.is_closed.store(true, SeqCst);
                    stripe.await_changes().await;
                    stripe.flush_only(&stripe.copies.current()).await
                };
                self.on_each_stripe(close).await?
            }
        };
        Ok(Step { was_busy: self.common.requests() != requests, ..step })
    }
}

impl<L: Link, T: Thread> Mirrored<L, T> {
    /// Returns once the changes and repairs that are under way have ended.
    async fn await_changes(&self) {
        drop(self.shared().locks.lock(0..u64::MAX, Access::Exclusive).await);
    }

    async fn flush_only(&self, disks: &BTreeSet<DeviceId>) -> Result<(), IoError> {
        let mut members = self.current();
        members.retain(|member| disks.contains(&member.copy.disk));
        let flush = |member: SharedMember<L>| async move { member.device.flush().await.map(drop) };
        self.fan_out(&members, Kind::Change, flush).await.into_iter().collect()
    }

    /// Returns false if the copies may differ.
    async fn start_round(&self, number: u64) -> Result<bool, IoError> {
        if self.sole().is_some() {
            return Ok(true);
        }
        self.await_changes().await;
        if !self.shared().doubts.lock().sectors.is_empty() {
            return Ok(false);
        }
        self.flush_copies().await?;
        self.ask_all::<U64>(self.current(), Query::StartRound(number)).await.map(|_| true)
    }

    async fn doubt_dirty(&self) -> Result<(), IoError> {
        for member in self.current() {
            let mut next = Some(0);
            // A server that lists more than it can have is not listened to for ever.
            for _ in 0..MAX_DIRTY_ANSWERS {
                let Some(from) = next else { break };
                let answer: DirtyRanges = member.device.ask(Query::Dirty(from)).await?;
                answer.ranges().for_each(|sectors| self.copies.doubt(self.stripe, sectors));
                next = answer.next(from);
            }
            next.into_iter().for_each(|from| self.copies.doubt(self.stripe, from..MAX_SECTORS));
        }
        Ok(())
    }

    async fn settle(&self, from: u64) -> Result<Step, IoError> {
        let chunks: Vec<_> = {
            let doubts = &mut self.shared().doubts.lock().sectors;
            // A copy that joins later is compared throughout.
            if self.sole().is_some() {
                doubts.clear();
            }
            let chunks_of =
                |it: &Range<u64>| it.start.max(from) / CHUNK_SECTORS..it.end.div_ceil(CHUNK_SECTORS);
            let chunks = doubts.overlapping(from..u64::MAX).flat_map(chunks_of);
            chunks.take(CHUNKS_AT_ONCE).map(|chunk| chunk * CHUNK_SECTORS).collect()
        };
        let Some((&first, &last)) = chunks.first().zip(chunks.last()) else { return Ok(Step::default()) };
        // Digests pay off only where doubts are dense, and they skip what was never written.
        if chunks.len() == CHUNKS_AT_ONCE && last - first < WINDOW_SECTORS {
            return self.reconcile_window(first, None).await;
        }
        let moved = self.reconcile_chunks(chunks, None).await?;
        Ok(Step { next: Some(last + CHUNK_SECTORS), moved, ..Step::default() })
    }

    async fn check(&self, from: u64) -> Result<Step, IoError> {
        let mut step = Step { next: Some(from), ..Step::default() };
        while let Some(next) = step.next.filter(|next| next - from < WINDOW_SECTORS) {
            let set = self.ask::<SetReport>(Query::NextSet(next)).await?;
            step.next = set.end().filter(|&end| end > next);
            if step.next.is_some() {
                self.inspect(Query::CheckSet(set.first.get())).await?;
            }
            let runs = set.written_runs();
            for (run, mended) in
                runs.iter().zip(join_all(runs.iter().map(|run| self.mend(run.clone()))).await)
            {
                let mended = Some(mended?).filter(|mended| mended.are_alike).ok_or(IoError::WriteFailed)?;
                (step.passed, step.damaged) =
                    (step.passed + run.end - run.start, step.damaged + mended.damaged());
            }
        }
        Ok(Step { moved: step.passed, ..step })
    }

    /// Its step has a `next` while the disk's server has yet to expect the snapshot.
    async fn freeze(&self, member: SharedMember<L>, snapshot: VolumeId) -> Result<Step, IoError> {
        let take = |member: SharedMember<L>| async move {
            let step = async |step| {
                member.device.ask::<SnapshotAnswer>(Query::Snapshot(step, snapshot.short())).await
            };
            // An earlier attempt may have come this far.
            if step(SnapshotStep::Commit).await? == SnapshotAnswer::DONE {
                return Ok(true);
            }
            for next in [SnapshotStep::Prepare, SnapshotStep::Freeze, SnapshotStep::Commit] {
                if step(next).await? != SnapshotAnswer::DONE {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        let is_taken = self.fan_out(&[member], Kind::Question, take).await.remove(0)?;
        Ok(Step { next: (!is_taken).then_some(0), ..Step::default() })
    }
}
