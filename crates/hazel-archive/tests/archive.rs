//! Seeded histories of pushes, cuts and forgets, in a directory and against a model.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use futures_util::future::join;
use hazel_archive::{Archive, Changes, Intent, Place, Registry, Run, Snapshot, Source};
use hazel_catalog::{ArchiveRecord, Refusal, Settings};
use hazel_core::{ArchiveId, Key, SECTOR_SIZE, VolumeId};
use hazel_service::Failure;

const SECTOR: u64 = SECTOR_SIZE as u64;
const SEGMENT_SECTORS: u64 = 4096;
const SIZE: u64 = 3 * SEGMENT_SECTORS * SECTOR;

/// The byte that fills each sector that is written, by its offset.
type Image = BTreeMap<u64, u8>;

#[derive(Default)]
struct Broker(RefCell<BTreeMap<ArchiveId, ArchiveRecord>>);

impl Registry for &Broker {
    async fn keys(&self, _: ArchiveId, _: Option<&[u8; 32]>) -> Result<[Key; 2], Failure> {
        Ok([1, 2].map(|byte| Key::from_bytes(&[byte; 32])))
    }

    async fn records(&self) -> Result<Vec<ArchiveRecord>, Failure> {
        Ok(self.0.borrow().values().cloned().collect())
    }

    async fn record(&self, new: ArchiveRecord, after: Option<String>) -> Result<(), Failure> {
        let mut records = self.0.borrow_mut();
        if records.get(&new.id).is_some_and(|old| Some(&old.digest) != after.as_ref()) {
            return Err(Refusal::conflict("another writer was first").into());
        }
        records.insert(new.id, new);
        Ok(())
    }
}

/// One of several images, whose reads fail after so many.
struct Cut<'a> {
    images: &'a [Image],
    own: usize,
    reads_left: Cell<u32>,
}

fn id(image: usize) -> VolumeId {
    VolumeId::from_bytes((image as u128).to_le_bytes())
}

fn index(id: VolumeId) -> usize {
    id.to_bytes()[0].into()
}

impl Cut<'_> {
    fn changes(&self, range: Range<u64>, since: Option<VolumeId>) -> BTreeMap<u64, Option<u8>> {
        let (own, blank) = (&self.images[self.own], Image::new());
        let old = since.map_or(&blank, |since| &self.images[index(since)]);
        let offsets = own.range(range.clone()).chain(old.range(range)).map(|(offset, _)| offset);
        offsets.filter(|it| own.get(it) != old.get(it)).map(|it| (*it, own.get(it).copied())).collect()
    }
}

impl Source for Cut<'_> {
    async fn bases(&self, archived: &[VolumeId]) -> Result<Vec<VolumeId>, Failure> {
        Ok(archived.iter().rev().copied().filter(|&it| it != id(self.own)).collect())
    }

    async fn next_change(&self, offset: u64, since: Option<VolumeId>) -> Result<Option<u64>, Failure> {
        Ok(self.changes(offset..SIZE, since).into_keys().next())
    }

    async fn read(&self, range: Range<u64>, since: Option<VolumeId>) -> Result<Changes, Failure> {
        self.reads_left.set(self.reads_left.get().checked_sub(1).ok_or_else(|| Failure::new("it is cut"))?);
        let mut changes = Changes::default();
        for (offset, byte) in self.changes(range, since) {
            match byte {
                Some(byte) => changes.written.push(Run { offset, data: vec![byte; SECTOR_SIZE].into() }),
                None => changes.trimmed.push(offset),
            }
        }
        Ok(changes)
    }
}

struct Rig {
    dir: tempfile::TempDir,
    broker: Broker,
    images: Vec<Image>,
}

impl Rig {
    fn new(images: Vec<Image>) -> Self {
        Self { dir: tempfile::tempdir().expect("a directory"), broker: Broker::default(), images }
    }

    async fn open(&self) -> Archive<&Broker> {
        let (place, intent) =
            (Place::Directory(self.dir.path().into()), Intent { create: true, accept_older: false });
        Archive::open(&place, &self.broker, intent).await.expect("it opens")
    }

    async fn push(&self, own: usize, reads: u32, is_full: bool) -> Result<(), Failure> {
        let snapshot = Snapshot {
            id: id(own),
            name: format!("volume@{own}").parse()?,
            of: id(0),
            time: own as u64,
            size: SIZE,
            settings: Settings::default(),
            is_scheduled: false,
        };
        let source = Cut { images: &self.images, own, reads_left: reads.into() };
        self.open().await.push(&snapshot, &source, is_full, drop).await.map(drop)
    }

    async fn forget(&self, is_meant: impl Fn(usize) -> bool) {
        let mut archive = self.open().await;
        let meant =
            Vec::from_iter(archive.entries().iter().filter(|it| is_meant(index(it.snapshot.id))).cloned());
        archive.forget(&meant).await.expect("the manifest is written");
        archive.prune().await.expect("nothing is damaged");
    }

    /// Reads every snapshot that is finished, and returns which those are.
    async fn check(&self) -> Vec<usize> {
        let mut archive = self.open().await;
        let finished = Vec::from_iter(archive.entries().iter().filter(|it| it.is_finished()).cloned());
        for entry in &finished {
            let found = RefCell::new(Image::new());
            let take = async |runs: Vec<Run>, _| {
                for Run { offset, data } in runs {
                    let bytes = data.chunks(SECTOR_SIZE).map(|sector| sector[SECTOR_SIZE - 1]);
                    found.borrow_mut().extend((offset..).step_by(SECTOR_SIZE).zip(bytes));
                }
                Ok(())
            };
            archive.read(entry, async |_, _| Ok(false), take).await.expect("it is whole");
            let mut expected = self.images[index(entry.snapshot.id)].clone();
            expected.retain(|_, byte| *byte != 0);
            assert_eq!(found.into_inner(), expected);
        }
        finished.iter().map(|it| index(it.snapshot.id)).collect()
    }
}

fn history(rng: &mut Rng, count: usize) -> Vec<Image> {
    let mut image = Image::new();
    let next = |_| {
        for _ in 0..rng.u32(..24) {
            let offset = (rng.u64(..3) * SEGMENT_SECTORS + rng.u64(..12) * 372) * SECTOR;
            if rng.u8(..4) == 0 {
                image.remove(&offset)
            } else {
                image.insert(offset, rng.u8(..20))
            };
        }
        image.clone()
    };
    (0..count).map(next).collect()
}

#[tokio::test]
async fn every_finished_snapshot_reads_as_it_was_whatever_is_cut_forgotten_or_done_at_once() {
    for seed in 0..10 {
        let mut rng = Rng::with_seed(seed);
        let rig = Rig::new(history(&mut rng, 8));
        for _ in 0..16 {
            let (one, other, reads) = (rng.usize(..8), rng.usize(..8), rng.u32(..8));
            let (pushing, is_forgetting) = (rig.push(one, reads, rng.u8(..8) == 0), rng.bool());
            let beside = async {
                if is_forgetting {
                    rig.forget(|it| it == other).await
                } else {
                    _ = rig.push(other, 9, false).await
                }
            };
            let (pushed, ()) = join(pushing, beside).await;
            assert!(!pushed.as_ref().is_err_and(Failure::is_tampering), "seed {seed}: {pushed:?}");
            let finished = rig.check().await;
            assert!(one == other || reads < 3 || finished.contains(&one), "seed {seed}: {pushed:?}");
        }
        rig.forget(|_| true).await;
        let folders = rig.dir.path().join("objects").read_dir().unwrap();
        assert_eq!(folders.flat_map(|it| it.unwrap().path().read_dir().unwrap()).count(), 0, "seed {seed}");
    }
}

#[tokio::test]
async fn a_long_chain_of_small_changes_stays_readable() {
    let rig = Rig::new(
        (0..70).map(|count| (0..=count).map(|it| (u64::from(it) * SECTOR, it + 1)).collect()).collect(),
    );
    for image in 0..70 {
        rig.push(image, 1, false).await.unwrap();
    }
    rig.forget(|it| it < 62).await;
    assert_eq!(rig.check().await, Vec::from_iter(62..70));
}
