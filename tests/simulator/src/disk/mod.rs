//! A disk that reorders, tears, stalls, fails and fills up.

mod adversary;
mod audit;
mod interface;
mod platter;
mod stamps;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::{Deref, Range};
use std::rc::Rc;
use std::time::Duration;

pub(crate) use adversary::Adversary;
use hazel_buf::SharedBuf;
use hazel_core::{Layout, SECTOR_SIZE};
use hazel_store::Metadata;
use platter::{Bytes, Platter};
use stamps::Stamps;

use crate::checker::{Checker, Role};
use crate::executor::{Sim, note};
use crate::plan::{JOURNAL_START, Plan, is_untracked};
use crate::totals::Event;

/// The store asks three times, so a block that failed more often would count as damaged.
const MAX_FAILED_READS: u8 = 2;
pub(crate) const LONGEST_STALL: Duration = Duration::from_secs(30);

/// A fault that strikes some of the next few operations of one kind.
#[derive(Default)]
pub(crate) struct Trouble {
    left: Cell<u64>,
    odds: Cell<u64>,
}

impl Trouble {
    pub(crate) fn arm(&self, sim: &Sim, most: u64) {
        self.left.set(sim.random.scale(most));
        self.odds.set(sim.random.scale(16));
    }

    #[cfg(test)]
    pub(crate) fn strike_next(&self) {
        self.left.set(1);
        self.odds.set(1);
    }

    pub(crate) fn disarm(&self) {
        self.left.set(0);
    }

    pub(crate) fn strikes(&self, sim: &Sim) -> bool {
        let strikes = self.left.get() > 0 && sim.random.one_in(self.odds.get());
        self.left.update(|left| left - u64::from(strikes));
        strikes
    }
}

#[derive(Default)]
pub(crate) struct DiskFaults {
    pub(crate) reads: Trouble,
    pub(crate) writes: Trouble,
    pub(crate) flushes: Trouble,
    pub(crate) stalls: Trouble,
    pub(crate) full: Cell<bool>,
    /// Every write of a block with this role fails, and changes nothing.
    pub(crate) refused: Cell<Option<Role>>,
}

pub(crate) struct Drive {
    sim: Rc<Sim>,
    checker: Rc<Checker>,
    latency: Duration,
    is_congested: bool,
    is_device: bool,
    has_metadata: bool,
    keeps_history: bool,
    journal: Range<u64>,
    /// For each volume, whether its sectors are overwritten in place.
    untracked: Vec<bool>,
    /// The blocks that the anchor needs as they are, if it was audited.
    anchored: RefCell<BTreeSet<u64>>,
    pub(crate) stamps: RefCell<Stamps>,
    platter: RefCell<Platter>,
    pub(crate) faults: DiskFaults,
    /// Counts everything that was asked of it that could change it.
    pub(crate) changes: Cell<u64>,
    /// Whether metadata was written since the anchor last was.
    pub(crate) checkpointing: Cell<bool>,
    last_journal_block: Cell<u64>,
    /// Whether a failed flush has dropped changes, and the server has yet to record that.
    pub(crate) has_unrecorded_loss: Cell<bool>,
}

#[derive(Clone)]
pub(crate) struct SimDisk(Rc<Drive>);

impl Deref for SimDisk {
    type Target = Drive;

    fn deref(&self) -> &Drive {
        &self.0
    }
}

/// Lands some of a change if its service dies while it is in flight.
struct InFlight<F: Fn(bool)>(Option<F>);

impl<F: Fn(bool)> Drop for InFlight<F> {
    fn drop(&mut self) {
        if let Some(land) = self.0.take() {
            land(false);
        }
    }
}

impl SimDisk {
    pub(crate) fn new(sim: Rc<Sim>, checker: Rc<Checker>, plan: &Plan) -> Self {
        Self(Rc::new(Drive {
            sim,
            checker,
            latency: plan.disk_latency,
            is_congested: plan.is_congested,
            is_device: plan.room.is_some(),
            journal: JOURNAL_START..JOURNAL_START + plan.journal_blocks,
            untracked: plan
                .volumes
                .iter()
                .map(|volume| is_untracked(plan.layout, volume.spec.protection))
                .collect(),
            anchored: RefCell::default(),
            has_metadata: plan.layout == Layout::Inline,
            stamps: Stamps::new(plan).into(),
            keeps_history: plan.faults.hostile_disk,
            platter: Platter::new(plan.device_blocks().unwrap_or(0)).into(),
            faults: DiskFaults::default(),
            changes: Cell::default(),
            checkpointing: Cell::default(),
            last_journal_block: Cell::default(),
            has_unrecorded_loss: Cell::default(),
        }))
    }
}

impl Drive {
    /// Gives it the blocks that an earlier release has stored.
    pub(crate) fn install(&self, length: u64, blocks: &BTreeMap<u64, Vec<u8>>) {
        let mut platter = self.platter.borrow_mut();
        platter.resize(length);
        for (at, bytes) in blocks {
            platter.blocks.entry(*at).or_default().durable.bytes = Bytes::Data(bytes[..].into());
        }
    }

    pub(crate) fn cut_power(&self) {
        let mut platter = self.platter.borrow_mut();
        for role in platter.lose_cache(&self.sim, |role| self.may_tear(role)) {
            note!(self.sim, "disk: loses a change to {role:?}");
            self.sim.count(Event::BlockLost);
        }
        platter.lose_growth(&self.sim.random);
    }

    /// A device without metadata may have sectors of 512 bytes. A volume with no protection is then torn as any disk
    /// is, which the checker has no model of.
    fn may_tear(&self, role: Option<Role>) -> bool {
        !self.has_metadata && !matches!(role, Some(Role::Data(volume, _)) if self.untracked[volume])
    }

    fn check_unanchored(&self, at: u64) {
        if self.anchored.borrow().contains(&at) {
            self.sim.fail(format!("block {at} was changed while the anchor needs it"));
        }
    }

    /// What an operator does with a block device that is too small.
    pub(crate) fn enlarge(&self) {
        if self.is_device {
            self.platter.borrow_mut().resize(1 << 14);
        }
    }

    pub(crate) async fn delay(&self) {
        let random = &self.sim.random;
        if self.faults.stalls.strikes(&self.sim) {
            self.sim.count(Event::Stall);
            self.sim.sleep(LONGEST_STALL / (1 << random.within(0..14))).await;
        } else {
            self.sim.sleep(random.duration(self.latency) - Duration::from_micros(1)).await;
        }
    }

    fn role_of(&self, at: u64, block: &[u8]) -> Role {
        let volume = self.checker.family(block[12].into());
        let index = u64::from_le_bytes(block[16..24].try_into().expect("eight bytes"));
        // The store's own blocks are mostly zeroes, and so may have the fingerprint of some data.
        let is_data = at >= self.journal.end
            && !matches!(
                &block[..8],
                b"HazelSet" | b"HazelLef" | b"HazelNod" | b"HazelTab" | b"HazelMap" | b"HazelTop"
            );
        match (self.checker.secrecy.origin(block).filter(|_| is_data), &block[..8]) {
            (Some((volume, sector)), _) => Role::Data(volume, sector),
            (None, _) if self.journal.contains(&at) => Role::Journal,
            (None, b"HazelSet") => Role::Set(volume, index),
            (None, b"HazelLef") => Role::Page(volume, index),
            (None, magic) if at < JOURNAL_START || magic.starts_with(b"Hazel") => Role::Root,
            (None, _) => Role::Filler,
        }
    }

    /// Takes its time over a change, and calls `land` with whether all of it is to land.
    async fn change(&self, land: impl Fn(bool)) -> io::Result<()> {
        self.changes.update(|changes| changes + 1);
        let mut in_flight = InFlight(Some(&land));
        self.delay().await;
        if self.faults.writes.strikes(&self.sim) {
            note!(self.sim, "disk: fails a change");
            self.sim.count(Event::WriteFailed);
            self.checker.glitch(|glitches| glitches.failed_writes += 1);
            return Err(io::Error::other("the disk failed a write"));
        }
        in_flight.0 = None;
        land(true);
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.faults.full.get() && !self.is_device
    }

    fn out_of_space(&self) -> io::Error {
        note!(self.sim, "disk: is full");
        self.sim.count(Event::DiskFull);
        io::ErrorKind::StorageFull.into()
    }

    async fn put(&self, first: u64, parts: &[SharedBuf], metadata: &[Metadata]) -> io::Result<()> {
        parts.iter().for_each(|data| self.checker.secrecy.inspect(data, "the disk"));
        let block = |(index, data): (usize, &[u8])| {
            let bytes: Rc<[u8]> =
                metadata.get(index).map_or_else(|| data.into(), |metadata| [data, metadata].concat().into());
            (first + index as u64, self.role_of(first + index as u64, &bytes), bytes)
        };
        let blocks: Vec<_> =
            parts.iter().flat_map(|data| data.chunks(SECTOR_SIZE)).enumerate().map(block).collect();
        if blocks.iter().any(|(_, role, _)| self.faults.refused.get() == Some(*role)) {
            self.checker.glitch(|glitches| glitches.failed_writes += 1);
            return Err(io::Error::other("the disk refused a write"));
        }
        let offered = self.stamps.borrow_mut().offer(&self.sim, &blocks);
        let land = |whole: bool| {
            let odds = self.sim.random.pick(&[1, 2, 2, u64::MAX]);
            for (at, role, bytes) in &blocks {
                if whole || self.sim.random.one_in(odds) {
                    self.land(*at, bytes, *role);
                }
            }
        };
        self.change(land).await?;

        self.stamps.borrow_mut().completed(offered);
        Ok(())
    }

    fn land(&self, at: u64, bytes: &Rc<[u8]>, role: Role) {
        self.check_unanchored(at);
        let mut platter = self.platter.borrow_mut();
        if at >= platter.length {
            self.sim.fail(format!("block {at} was written, past the end of the disk"));
        }
        if self.is_full() && !platter.has_space(at) {
            self.sim.fail(format!("a full disk stopped the store: no space was reserved for {role:?}"));
        }
        note!(self.sim, "disk: block {at} is written as {role:?}");
        self.sim.record(at ^ u64::from_le_bytes(*bytes.first_chunk().expect("a whole block")));
        self.tally(at, role);
        let bytes = Bytes::Data(bytes.clone());
        let block = platter.change(at, bytes.clone(), self.sim.tick());
        // No tenant uses most of these, so the adversary spends no time on them.
        block.role = Some(role).filter(|role| *role != Role::Filler);
        block.history.extend(self.keeps_history.then_some(bytes));
    }

    fn tally(&self, at: u64, role: Role) {
        match role {
            Role::Data(..) | Role::Filler => {}
            Role::Journal => {
                self.sim.count(Event::JournalWrite);
                if at + 8 < self.last_journal_block.replace(at) {
                    self.sim.count(Event::JournalWrap);
                }
            }
            Role::Set(..) | Role::Page(..) | Role::Root => {
                self.sim.count(Event::MetadataWrite);
                self.checkpointing.set(true);
            }
        }
    }

    async fn clear(&self, blocks: Range<u64>, bytes: Bytes) -> io::Result<()> {
        self.change(|whole| {
            note!(self.sim, "disk: blocks {blocks:?} are cleared (all of them: {whole})");
            let mut platter = self.platter.borrow_mut();
            for at in platter.occupied(blocks.clone()) {
                self.check_unanchored(at);
                if whole || self.sim.random.one_in(2) {
                    platter.change(at, bytes.clone(), self.sim.tick());
                }
            }
        })
        .await
    }

    /// Returns whether every block could be read.
    fn copy_out(&self, first: u64, buf: &mut [u8], metadata: &mut [Metadata]) -> bool {
        let (mut platter, alone) = (self.platter.borrow_mut(), buf.len() == SECTOR_SIZE);
        if self.faults.reads.strikes(&self.sim) {
            let failures = &mut platter.blocks.entry(first).or_default().failed_reads;
            if !alone || *failures < MAX_FAILED_READS {
                *failures += u8::from(alone);
                return false;
            }
        }
        let mut metadata = metadata.iter_mut();
        (first..).zip(buf.chunks_mut(SECTOR_SIZE)).all(|(at, out)| {
            let block = platter.blocks.get(&at).filter(|_| platter.truncated.is_none_or(|end| at < end));
            if alone && block.is_some_and(|block| matches!(block.role, Some(Role::Set(..)))) {
                self.sim.count(Event::CacheMiss);
            }
            block.map_or(&Bytes::Hole, |block| block.current()).copy_to(out, metadata.next())
        })
    }
}
