//! A store on a disk in memory. The store never looks inside seals, so a number stands in for ciphertext.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::{block_on, or};
use hazel_buf::{Buf, SharedBuf};
use hazel_core::{
    Clock, DeviceId, IoError, Key, KeyId, Layout, Protection, SECTOR_SIZE, Seal, SealState, SealedDevice,
    Version, VolumeId,
};
use hazel_store::{
    Anchor, Blueprint, Budgets, Disk, Fault, Gather, Holdings, LastRun, Metadata, OpenError, Store, Volume,
    VolumeSpec,
};
use zeroize::Zeroizing;

/// A block that was written with metadata has that at its end.
pub(crate) type Blocks = BTreeMap<u64, Vec<u8>>;

#[derive(Default)]
pub(crate) struct Media {
    pub(crate) blocks: RefCell<Blocks>,
    pub(crate) length: Cell<u64>,
    pub(crate) capacity: Cell<u64>,
    pub(crate) anchor: RefCell<Vec<u8>>,
    pub(crate) reads: Cell<u64>,
    pub(crate) blocks_read: Cell<u64>,
    /// Makes writes of data fail, after their first block.
    pub(crate) full: Cell<bool>,
    /// How many reads fail before the disk is back.
    pub(crate) outage: Cell<u32>,
    pub(crate) has_metadata: Cell<bool>,
    /// Every block with metadata that the disk was ever asked to write, and where.
    pub(crate) offered: RefCell<Vec<(u64, Vec<u8>)>>,
    /// How many more changes, of the disk or the anchor, succeed.
    pub(crate) changes_left: Cell<Option<u32>>,
    /// What each change since the last flush has replaced.
    pub(crate) unflushed: RefCell<Vec<(u64, Option<Vec<u8>>)>>,
    pub(crate) writes: Cell<u64>,
    pub(crate) flushes: Cell<u64>,
    /// Makes the next read of several blocks get a bit of the first one wrong.
    pub(crate) misreads: Cell<bool>,
    /// What the next start is told.
    pub(crate) lost_power: Cell<bool>,
    pub(crate) starts: Cell<u64>,
    /// What the next start gets in place of [`BUDGETS`].
    pub(crate) budgets: Cell<Option<Budgets>>,
}

#[derive(Clone)]
pub(crate) struct Ram(pub(crate) Rc<Media>);

impl Ram {
    fn change(&self) -> io::Result<()> {
        let left = self.0.changes_left.replace(self.0.changes_left.get().map(|left| left.saturating_sub(1)));
        if left == Some(0) { Err(io::Error::other("the machine is off")) } else { Ok(()) }
    }
}

impl Disk for Ram {
    fn blocks(&self) -> io::Result<u64> {
        Ok(self.0.length.get())
    }

    fn capacity(&self) -> io::Result<u64> {
        Ok(self.0.capacity.get())
    }

    fn is_device(&self) -> bool {
        self.0.capacity.get() < u64::MAX
    }

    fn has_metadata(&self) -> bool {
        self.0.has_metadata.get()
    }

    async fn read(
        &self,
        block: u64,
        mut buf: Buf,
        part: Range<usize>,
        metadata: &mut [Metadata],
    ) -> (io::Result<()>, Buf) {
        if self.0.outage.replace(self.0.outage.get().saturating_sub(1)) > 0 {
            return (Err(io::Error::other("the disk is away")), buf);
        }
        self.0.reads.update(|count| count + 1);
        let (blocks, mut metadata) = (self.0.blocks.borrow(), metadata.iter_mut());
        for (at, bytes) in (block..).zip(buf[part.clone()].chunks_mut(SECTOR_SIZE)) {
            self.0.blocks_read.update(|count| count + 1);
            let (data, rest) =
                blocks.get(&at).map_or(&[0; SECTOR_SIZE][..], |found| found).split_at(SECTOR_SIZE);
            bytes.copy_from_slice(data);
            metadata.next().into_iter().for_each(|metadata| *metadata = rest.try_into().unwrap_or([0; _]));
        }
        if part.len() > SECTOR_SIZE && self.0.misreads.take() {
            buf[part.start + SECTOR_SIZE - 1] ^= 1;
        }
        (Ok(()), buf)
    }

    async fn write(&self, first: u64, parts: &[SharedBuf], metadata: &[Metadata]) -> io::Result<()> {
        self.change()?;
        self.0.writes.update(|count| count + 1);
        let join =
            |(index, data): (usize, &[u8])| [data, metadata.get(index).map_or(&[], |it| &it[..])].concat();
        let blocks: Vec<_> =
            (first..).zip(parts.iter().flat_map(|it| it.chunks(SECTOR_SIZE)).enumerate().map(join)).collect();
        self.0.offered.borrow_mut().extend(blocks.iter().take(metadata.len()).cloned());
        let fails = self.0.full.get() && first >= REGIONS_START && !parts[0].starts_with(b"Hazel");
        for (at, block) in blocks.into_iter().take(if fails { 1 } else { usize::MAX }) {
            assert!(at < self.0.length.get());
            self.0.unflushed.borrow_mut().push((at, self.0.blocks.borrow_mut().insert(at, block)));
        }
        if fails { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    async fn flush(&self) -> io::Result<()> {
        self.0.flushes.update(|count| count + 1);
        self.change().map(|()| self.0.unflushed.borrow_mut().clear())
    }

    async fn grow(&self, blocks: u64) -> io::Result<()> {
        assert!(blocks <= self.0.capacity.get());
        self.0.length.update(|length| length.max(blocks));
        Ok(())
    }

    async fn reserve(&self, _: Range<u64>) -> io::Result<()> {
        futures_lite::future::yield_now().await;
        Ok(())
    }

    async fn zero(&self, blocks: Range<u64>) -> io::Result<()> {
        self.change()?;
        self.discard(blocks).await;
        Ok(())
    }

    async fn discard(&self, blocks: Range<u64>) {
        if self.0.changes_left.get() != Some(0) {
            let all = &mut *self.0.blocks.borrow_mut();
            self.0
                .unflushed
                .borrow_mut()
                .extend(all.extract_if(blocks, |_, _| true).map(|(at, old)| (at, Some(old))));
        }
    }
}

impl Anchor for Ram {
    async fn load(&self) -> io::Result<Zeroizing<Vec<u8>>> {
        Ok(self.0.anchor.borrow().clone().into())
    }

    async fn store(&self, bytes: &[u8]) -> io::Result<()> {
        self.change()?;
        self.0.anchor.replace(bytes.into());
        Ok(())
    }
}

/// A clock on which no time passes, so only explicit flushes anchor anything.
struct Stopped;

impl Clock for Stopped {
    fn now(&self) -> Duration {
        Duration::ZERO
    }

    async fn sleep(&self, time: Duration) {
        if !time.is_zero() {
            std::future::pending().await
        }
    }
}

pub(crate) struct Rig {
    pub(crate) media: Rc<Media>,
    pub(crate) store: Arc<Store<Ram, Ram>>,
    maintenance: RefCell<Pin<Box<dyn Future<Output = Fault>>>>,
}

/// What a sector reads as, once its data has been compared with its seal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Read {
    Value(u64),
    Refused,
}

/// No time passes, so the gatherer does one set each time the store is opened.
pub(crate) const BUDGETS: Budgets = Budgets {
    cache: 2 * SECTOR_SIZE,
    pending: 16 << 10,
    gather: Some(Gather { slow_reads: 1, rate: NonZero::<u64>::MIN }),
};
pub(crate) const REGIONS_START: u64 = 512 + 32;
pub(crate) const DEVICE_SECRET: [u8; 32] = [9; 32];

/// The sectors of a set, and those that one leaf page describes.
pub(crate) fn spans(layout: Layout) -> (u64, u64) {
    let set = layout.set_sectors() as u64;
    (set, set * if layout == Layout::Plain { 176 } else { 112 })
}

pub(crate) fn seal_of(value: u64) -> Seal {
    Seal::new(Version { generation: 0, key_id: KeyId(0), counter: value }, u128::from(value).to_le_bytes())
}

pub(crate) fn volume_id(index: usize) -> VolumeId {
    VolumeId::from_bytes([u8::try_from(index + 1).expect("few volumes"); 16])
}

#[expect(clippy::arc_with_non_send_sync, reason = "volumes share their store through an Arc")]
pub(crate) fn open(media: &Rc<Media>) -> Result<Rig, OpenError> {
    let store = Arc::new(block_on(Store::open(
        Ram(media.clone()),
        Ram(media.clone()),
        media.budgets.get().unwrap_or(BUDGETS),
        LastRun { acknowledged: None, may_have_lost_cache: media.lost_power.take() },
        media.starts.replace(media.starts.get() + 1) << 32,
    ))?);
    let maintained = store.clone();
    let maintenance = RefCell::new(Box::pin(async move { maintained.maintain(&Stopped).await }) as _);
    Ok(Rig { media: media.clone(), store, maintenance })
}

impl Rig {
    pub(crate) fn new(layout: Layout, capacity: u64, volumes: &[(u64, Protection)]) -> Self {
        let has_metadata = (layout == Layout::Inline).into();
        let ram = Ram(Rc::new(Media { capacity: capacity.into(), has_metadata, ..Media::default() }));
        let spec = |(index, &(sectors, protection))| VolumeSpec { id: volume_id(index), sectors, protection };
        let volumes = volumes.iter().enumerate().map(spec).collect::<Vec<_>>();
        let secret = Key::from_bytes(&DEVICE_SECRET);
        let blueprint =
            Blueprint { device: DeviceId::random(), secret, layout, journal_blocks: 32, region_blocks: 256 };
        block_on(hazel_store::create(&ram, &ram, blueprint)).expect("the blueprint is valid");
        let rig = open(&ram.0).expect("a new disk opens");
        assert_eq!(rig.run(rig.store.provide(&volumes)).expect("the disk works"), []);
        rig
    }

    /// Opens the disk again without closing it, as after a kill.
    pub(crate) fn reopen(&mut self) {
        *self = open(&self.media).expect("a crash is no tampering");
    }

    pub(crate) fn restart(&mut self) {
        self.run(self.store.close()).expect("the disk works");
        self.reopen();
    }

    pub(crate) fn volume(&self, index: usize) -> Volume<Ram, Ram> {
        self.store.volume(volume_id(index)).expect("the volume exists")
    }

    /// Runs a request with the store's maintenance beside it.
    pub(crate) fn run<T>(&self, request: impl Future<Output = T>) -> T {
        let mut maintenance = self.maintenance.borrow_mut();
        block_on(or(request, async { panic!("the store stopped: {}", maintenance.as_mut().await) }))
    }

    /// Fills each sector with `value`, which must not be zero.
    pub(crate) fn write(&self, volume: usize, sectors: Range<u64>, value: u64) -> Result<(), IoError> {
        let seals: Vec<_> = sectors.clone().map(|_| seal_of(value)).collect();
        let data = Buf::copy_from(&value.to_le_bytes().repeat(seals.len() * SECTOR_SIZE / 8));
        self.run(self.volume(volume).write(sectors.start, data.freeze(), &seals))
    }

    pub(crate) fn read(&self, volume: usize, sectors: Range<u64>) -> Vec<Read> {
        let volume = self.volume(volume);
        let mut seals: Vec<_> = sectors.clone().map(|_| Seal::LOST).collect();
        let data = self.run(volume.read(sectors.start, &mut seals)).expect("the disk can be read");
        let judge = |(seal, sector): (&Seal, &[u8])| {
            let value = u64::from_le_bytes(*sector.last_chunk().expect("a whole sector"));
            match seal.state() {
                SealState::Unwritten => Read::Value(value),
                SealState::Sealed(..) if volume.spec().protection == Protection::None => Read::Value(value),
                SealState::Sealed(..) if value >> 58 == 0 && *seal == seal_of(value) => Read::Value(value),
                SealState::Sealed(..) | SealState::Lost => Read::Refused,
            }
        };
        seals.iter().zip(data.chunks(SECTOR_SIZE)).map(judge).collect()
    }

    /// Checks that no block has two owners, is free while in use, or has leaked. Returns those that the tree names.
    pub(crate) fn audit(&self) -> Vec<u64> {
        let holdings = block_on(Holdings::of(Ram(self.media.clone()), &self.media.anchor.borrow()));
        let Holdings { mut named, listed, may_leak, .. } = holdings.expect("the disk is sound");
        named.sort_unstable();
        assert_eq!((&named, may_leak), (&listed, false));
        named
    }

    /// Those of the blocks with this magic number that are in use.
    pub(crate) fn live(&self, magic: &[u8]) -> Vec<u64> {
        let named = self.audit();
        self.blocks_starting_with(magic).into_iter().filter(|block| named.contains(block)).collect()
    }

    /// The blocks that carry one of the formats' magic numbers.
    pub(crate) fn blocks_starting_with(&self, magic: &[u8]) -> Vec<u64> {
        self.media
            .blocks
            .borrow()
            .iter()
            .filter(|(_, block)| block.starts_with(magic))
            .map(|(at, _)| *at)
            .collect()
    }

    pub(crate) fn flip(&self, blocks: &[u64]) {
        for block in blocks {
            self.media.blocks.borrow_mut().get_mut(block).expect("a written block")[70] ^= 1;
        }
    }
}
