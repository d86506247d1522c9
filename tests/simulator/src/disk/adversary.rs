//! Somebody who owns the disk, and remembers all that it ever held.

use std::collections::BTreeMap;
use std::mem::discriminant;

use hazel_core::SECTOR_SIZE;

use super::SimDisk;
use super::platter::{Bytes, Version};
use super::stamps::Replay;
use crate::checker::Role;
use crate::executor::note;
use crate::totals::Event;

const KINDS: [Role; 5] = [Role::Data(0, 0), Role::Set(0, 0), Role::Page(0, 0), Role::Journal, Role::Root];

#[derive(Clone)]
struct DiskCopy {
    taken: u64,
    blocks: BTreeMap<u64, Bytes>,
}

pub(crate) struct Adversary {
    disk: SimDisk,
    copies: Vec<DiskCopy>,
}

impl Adversary {
    pub(crate) fn new(disk: SimDisk) -> Self {
        Self { disk, copies: Vec::new() }
    }

    pub(crate) fn copy_disk(&mut self) {
        let blocks = self.targets(|_| true).into_iter().map(|at| (at, self.current(at))).collect();
        self.copies.push(DiskCopy { taken: self.disk.sim.tick(), blocks });
    }

    /// Does one kind of harm. `stopped` says that no server is running.
    pub(crate) fn strike(&self, stopped: bool) {
        match self.disk.sim.random.within(0..20) {
            0..3 => self.roll_back(|_| true, stopped),
            3..5 => self.roll_back(|role| matches!(role, Role::Data(..) | Role::Set(..)), false),
            5 => self.roll_back(|role| !role.is_vital(), false),
            6 => {
                let kinds: Vec<_> = KINDS.iter().filter(|_| self.disk.sim.random.one_in(2)).collect();
                self.roll_back(|role| kinds.iter().any(|kind| is_like(role, **kind)), false);
            }
            7 if stopped => self.wipe(),
            _ => (0..self.disk.sim.random.scale(4)).for_each(|_| _ = self.harm_block()),
        }
    }

    /// Puts old sectors back with their stamps, and returns the volumes and sectors that they pose as.
    pub(crate) fn replay_stamps(&self) -> Vec<(usize, u64)> {
        let sim = &self.disk.sim;
        let mut replays = self.disk.stamps.borrow().replays(sim, &self.disk.platter.borrow());
        let (odds, length) = (sim.random.pick(&[1, 1, 4]), self.disk.platter.borrow().length);
        replays.retain(|replay| replay.block < length && sim.random.one_in(odds));
        for Replay { block, address: (volume, sector), bytes, kinds } in &replays {
            self.disk
                .platter
                .borrow_mut()
                .blocks
                .entry(*block)
                .or_default()
                .role
                .get_or_insert(Role::Data(*volume, *sector));
            self.replace(*block, Bytes::Data(bytes.clone()));
            kinds.iter().for_each(|kind| sim.count(*kind));
        }
        replays.into_iter().map(|replay| replay.address).collect()
    }

    /// Swaps versions of one sector, set sector or leaf page, such as a snapshot's and its volume's.
    pub(crate) fn swap_relatives(&self) -> Option<()> {
        let (sim, random) = (&self.disk.sim, &self.disk.sim.random);
        let kind = random.pick(&KINDS[..3]);
        let at = random.pick_any(&self.targets(|role| is_like(role, kind)))?;
        let (role, ours) = (self.disk.platter.borrow().blocks[&at].role?, self.current(at));
        let versions = self.targets(|other| other == role);
        let others: Vec<_> = versions.iter().map(|&it| self.current(it)).filter(|it| *it != ours).collect();
        let theirs = random.pick_any(&others)?;
        sim.count(Event::RelativesSwapped);
        // A leaf page has two copies.
        for at in versions {
            match self.current(at) {
                held if held == ours => self.replace(at, theirs.clone()),
                held if held == theirs => self.replace(at, ours.clone()),
                _ => {}
            }
        }
        Some(())
    }

    /// Hides the newest block of the journal, which a recovery forgives unless it is anchored.
    pub(crate) fn cut_journal(&self) {
        self.replace(self.disk.last_journal_block.get(), Bytes::Hole);
    }

    /// What an operator does with a refused disk: puts back the genuine header, top of the tree and journal.
    pub(crate) fn restore_vitals(&self) {
        note!(self.disk.sim, "operator: restores the header, the top of the tree and the journal");
        let mut platter = self.disk.platter.borrow_mut();
        platter.truncated = None;
        for block in platter.blocks.values_mut().filter(|block| block.role.is_some_and(Role::is_vital)) {
            if let Some(genuine) = block.durable.genuine.take() {
                block.durable.bytes = genuine;
            }
        }
        self.disk.checker.vitals_restored();
    }

    fn current(&self, at: u64) -> Bytes {
        self.disk.platter.borrow().blocks[&at].current().clone()
    }

    /// Blocks that were written and can be read.
    fn targets(&self, wanted: impl Fn(Role) -> bool) -> Vec<u64> {
        let platter = self.disk.platter.borrow();
        let blocks = platter.blocks.iter().filter(|(_, block)| *block.current() != Bytes::Unreadable);
        blocks.filter(|(_, block)| block.role.is_some_and(&wanted)).map(|(at, _)| *at).collect()
    }

    fn replace(&self, at: u64, bytes: Bytes) {
        let mut platter = self.disk.platter.borrow_mut();
        let block = platter.blocks.entry(at).or_default();
        let Some(role) = block.role.filter(|_| *block.current() != bytes) else { return };
        note!(self.disk.sim, "adversary: changes block {at}, which is {role:?}");
        block.persist(block.cached.len());
        let Version { bytes: old, genuine } = std::mem::take(&mut block.durable);
        block.durable = Version { bytes, genuine: genuine.or(Some(old)) };
        self.disk.checker.tampered_with(role);
    }

    fn harm_block(&self) -> Option<()> {
        let (sim, random) = (&self.disk.sim, &self.disk.sim.random);
        let kind = random.pick(&KINDS);
        let alike = self.targets(|role| is_like(role, kind));
        // Only the newest journal blocks can be harmed without losing the disk.
        let newest = self.disk.last_journal_block.get().saturating_sub(random.within(0..3));
        let at =
            if alike.contains(&newest) && random.one_in(2) { newest } else { random.pick_any(&alike)? };
        let old = self.current(at);
        let (event, new) = match random.within(0..7) {
            0 | 1 => (Event::BlockFlipped, self.flipped(&old)),
            2 => (Event::BlockZeroed, Bytes::Hole),
            3 => (Event::BlockRotted, Bytes::Unreadable),
            4 => {
                let other =
                    random.pick(&if random.one_in(4) { self.targets(|_| true) } else { alike.clone() });
                let theirs = self.current(other);
                self.replace(other, old.clone());
                (Event::BlockSwapped, theirs)
            }
            _ => (Event::BlockReplayed, random.pick_any(&self.disk.platter.borrow().blocks[&at].history)?),
        };
        note!(sim, "adversary: {event:?}");
        sim.count(event);
        if matches!(kind, Role::Page(..) | Role::Root) && !random.one_in(3) {
            let mirrors = alike.into_iter().filter(|&mirror| self.current(mirror) == old);
            mirrors.for_each(|mirror| self.replace(mirror, new.clone()));
        }
        self.replace(at, new);
        Some(())
    }

    fn flipped(&self, old: &Bytes) -> Bytes {
        let random = &self.disk.sim.random;
        let mut bytes = if let Bytes::Data(bytes) = old { bytes.to_vec() } else { vec![0; SECTOR_SIZE] };
        if bytes.len() > SECTOR_SIZE && random.one_in(2) {
            random.flip_bit(&mut bytes[SECTOR_SIZE..]);
        } else {
            // Most formats keep what matters at the start.
            random.flip_bit(&mut bytes[..random.pick(&[8, 128, 512, SECTOR_SIZE])]);
        }
        Bytes::Data(bytes.into())
    }

    fn roll_back(&self, wanted: impl Fn(Role) -> bool, whole_and_stopped: bool) {
        let sim = &self.disk.sim;
        let Some(copy) = sim.random.pick_any(&self.copies) else { return };
        note!(sim, "adversary: rolls back to tick {}", copy.taken);
        sim.count(Event::Rollback);
        for at in self.targets(wanted) {
            self.replace(at, copy.blocks.get(&at).cloned().unwrap_or_default());
        }
        if whole_and_stopped {
            self.disk.checker.rolled_back(copy.taken);
        }
    }

    fn wipe(&self) {
        let sim = &self.disk.sim;
        sim.count(Event::Wipe);
        if sim.random.one_in(2) {
            note!(sim, "adversary: blanks the disk");
            self.targets(|_| true).into_iter().for_each(|at| self.replace(at, Bytes::Hole));
        } else {
            note!(sim, "adversary: truncates the disk");
            // It ends before a block that the anchored state needs: the journal's last, at the latest.
            self.disk.platter.borrow_mut().truncated = Some(sim.random.within(0..528));
        }
        self.disk.checker.wiped();
    }
}

fn is_like(role: Role, kind: Role) -> bool {
    discriminant(&role) == discriminant(&kind)
}
