//! Runs that migrate a disk of format 1, under crashes and a failing disk. No sector may change.

use std::rc::Rc;
use std::sync::Arc;

use futures_lite::future::or;
use hazel_buf::Buf;
use hazel_core::{KeyId, Layout, Protection, SECTOR_SIZE, Seal, SealedDevice, Version, VolumeId};
use hazel_store::{LastRun, OpenError, Store};

use crate::anchor::SimAnchor;
use crate::disk::SimDisk;
use crate::executor::note;
use crate::format_1::{Ending, OldDisk};
use crate::plan::{Faults, JOURNAL_START, Plan};
use crate::random::Random;
use crate::totals::Event;
use crate::world::World;

/// One seed in this many is such a run.
const ODDS: u64 = 50;
const JOURNAL_BLOCKS: u64 = 32;

type SimStore = Arc<Store<SimDisk, SimAnchor>>;

/// The disk that this seed migrates, if any.
pub(crate) fn draw(random: &Random, layout: Layout) -> Option<OldDisk> {
    random.one_in(ODDS).then(|| OldDisk::load(layout, random.pick(&Ending::ALL)))
}

/// Fits a plan to that disk, which no gateway uses.
pub(crate) fn plan_for(old: &OldDisk, plan: Plan) -> Plan {
    Plan {
        layout: old.layout,
        one_process: false,
        volumes: Vec::new(),
        journal_blocks: JOURNAL_BLOCKS,
        room: old.is_full.then(|| old.length - JOURNAL_START - JOURNAL_BLOCKS),
        faults: Faults::default(),
        ..plan
    }
}

fn seal_of(value: u64) -> Seal {
    Seal::new(Version { generation: 0, key_id: KeyId(0), counter: value }, u128::from(value).to_le_bytes())
}

fn data_of(value: u64) -> Vec<u8> {
    value.to_le_bytes().repeat(SECTOR_SIZE / 8)
}

impl World {
    pub(crate) async fn check_migration(self: &Rc<Self>, old: &OldDisk) -> Result<(), String> {
        let (sim, random, disk) = (&self.sim, &self.sim.random, &self.disk.faults);
        self.disk.install(old.length, &old.blocks);
        self.anchor.install(&old.anchor);
        let troubles = [&disk.reads, &disk.writes, &disk.flushes, &self.anchor.failures];
        for _ in 0..random.within(1..12) {
            troubles.iter().filter(|_| random.one_in(6)).for_each(|trouble| trouble.arm(sim, 2));
            self.interrupt_migration().await;
        }
        troubles.iter().for_each(|trouble| trouble.disarm());

        let mut values = old.values.clone();
        let store = self.migrate().await.map_err(|error| format!("the migration failed: {error}"))?;
        let overwrite = async {
            for [volume, sector, value] in values.iter_mut().filter(|it| it[2] != 0 && random.one_in(64)) {
                *value += 1;
                let (volume, data) = (volume_of(&store, *volume)?, Buf::copy_from(&data_of(*value)).freeze());
                let written = volume.write(*sector, data, &[seal_of(*value)]).await;
                written.map_err(|error| format!("a migrated disk refused an overwrite: {error}"))?;
            }
            store.close().await.map_err(|error| error.to_string())
        };
        or(overwrite, async { Err(store.maintain(&self.clock()).await.to_string()) }).await?;
        self.disk.cut_power();
        self.anchor.cut_power();

        let store = self.migrate().await.map_err(|error| format!("a migrated disk did not open: {error}"))?;
        for [index, sector, value] in values {
            let (volume, mut seal) = (volume_of(&store, index)?, [Seal::LOST]);
            let data = volume.read(sector, &mut seal).await.map_err(|error| error.to_string())?;
            let has_seal = value != 0 && volume.spec().protection != Protection::None;
            if data[..] != data_of(value) || seal == [Seal::LOST] || has_seal && seal != [seal_of(value)] {
                return Err(format!("a migration has lost sector {sector} of volume {index}"));
            }
        }
        sim.count(Event::Migration);
        Ok(())
    }

    /// Starts a server, and kills it or cuts its power soon after.
    async fn interrupt_migration(self: &Rc<Self>) {
        let has_ended = Rc::new(std::cell::Cell::new(false));
        let ended = has_ended.clone();
        self.spawn(self.server_owner(), async move |world| {
            match world.migrate().await {
                Ok(_) | Err(OpenError::Disk(_) | OpenError::Anchor(_) | OpenError::Stopped(_)) => {}
                Err(error) => world.sim.fail(format!("a false alarm: the disk was refused: {error}")),
            }
            ended.set(true);
        });
        for _ in 0..self.sim.random.scale(8) {
            self.bide().await;
        }
        if !has_ended.get() {
            self.sim.count(Event::CrashInMigration);
        }
        note!(self.sim, "nemesis: kills the server");
        self.sim.kill(self.server_owner());
        if self.sim.random.one_in(2) {
            note!(self.sim, "nemesis: cuts the power");
            self.disk.cut_power();
            self.anchor.cut_power();
        }
    }

    #[expect(clippy::arc_with_non_send_sync, reason = "volumes share their store through an Arc")]
    async fn migrate(&self) -> Result<SimStore, OpenError> {
        let (disk, anchor) = (self.disk.clone(), self.anchor.clone());
        let entropy = u64::from_le_bytes(self.sim.random.bytes());
        Ok(Arc::new(Store::open(disk, anchor, self.plan.budgets, LastRun::default(), entropy).await?))
    }
}

fn volume_of(store: &SimStore, index: u64) -> Result<hazel_store::Volume<SimDisk, SimAnchor>, String> {
    let volume = u8::try_from(index + 1).ok().and_then(|byte| store.volume(VolumeId::from_bytes([byte; 16])));
    volume.ok_or_else(|| format!("a migration has lost volume {index}"))
}
