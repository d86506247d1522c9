//! A store on a disk in memory. The store never looks inside seals, so a number stands in for ciphertext.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::{block_on, or};
use hazel_buf::{Buf, SharedBuf};
use hazel_core::{
    Clock, DeviceId, IoError, Key, KeyId, Protection, SECTOR_SIZE, Seal, SealState, SealedDevice, Version,
    VolumeId,
};
use hazel_store::{Anchor, Budgets, Disk, Fault, Layout, OpenError, Store, Volume, VolumeSpec};
use zeroize::Zeroizing;

pub(crate) type Blocks = BTreeMap<u64, Vec<u8>>;

#[derive(Default)]
pub(crate) struct Media {
    pub(crate) blocks: RefCell<Blocks>,
    pub(crate) length: Cell<u64>,
    pub(crate) capacity: Cell<u64>,
    pub(crate) anchor: RefCell<Vec<u8>>,
    pub(crate) blocks_read: Cell<u64>,
    /// Makes ordinary writes fail, after their first block.
    pub(crate) full: Cell<bool>,
    /// How many reads fail before the disk is back.
    pub(crate) outage: Cell<u32>,
}

#[derive(Clone)]
pub(crate) struct Ram(Rc<Media>);

impl Disk for Ram {
    fn blocks(&self) -> io::Result<u64> {
        Ok(self.0.length.get())
    }

    fn capacity(&self) -> io::Result<u64> {
        Ok(self.0.capacity.get())
    }

    async fn read(&self, block: u64, mut buf: Buf, part: Range<usize>) -> (io::Result<()>, Buf) {
        if self.0.outage.replace(self.0.outage.get().saturating_sub(1)) > 0 {
            return (Err(io::Error::other("the disk is away")), buf);
        }
        for (at, bytes) in (block..).zip(buf[part].chunks_mut(SECTOR_SIZE)) {
            self.0.blocks_read.update(|count| count + 1);
            bytes.copy_from_slice(self.0.blocks.borrow().get(&at).map_or(&[0; SECTOR_SIZE], |found| found));
        }
        (Ok(()), buf)
    }

    async fn write(&self, block: u64, data: SharedBuf) -> io::Result<()> {
        if self.0.full.get() {
            self.write_durably(block, data.slice(0..SECTOR_SIZE)).await?;
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.write_durably(block, data).await
    }

    async fn write_durably(&self, block: u64, data: SharedBuf) -> io::Result<()> {
        assert!(block + (data.len() / SECTOR_SIZE) as u64 <= self.0.length.get());
        self.0.blocks.borrow_mut().extend((block..).zip(data.chunks(SECTOR_SIZE).map(Vec::from)));
        Ok(())
    }

    async fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    async fn grow(&self, blocks: u64) -> io::Result<()> {
        assert!(blocks <= self.0.capacity.get());
        self.0.length.update(|length| length.max(blocks));
        Ok(())
    }

    async fn reserve(&self, _: Range<u64>) -> io::Result<()> {
        Ok(())
    }

    async fn zero(&self, blocks: Range<u64>) -> io::Result<()> {
        self.discard(blocks).await;
        Ok(())
    }

    async fn discard(&self, blocks: Range<u64>) {
        self.0.blocks.borrow_mut().extract_if(blocks, |_, _| true).for_each(drop);
    }
}

impl Anchor for Ram {
    async fn load(&self) -> io::Result<Zeroizing<Vec<u8>>> {
        Ok(self.0.anchor.borrow().clone().into())
    }

    async fn store(&self, bytes: &[u8]) -> io::Result<()> {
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

    async fn sleep(&self, _: Duration) {
        std::future::pending().await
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

fn volume_id(index: usize) -> VolumeId {
    VolumeId::from_bytes([u8::try_from(index).expect("few volumes"); 16])
}

#[expect(clippy::arc_with_non_send_sync, reason = "volumes share their store through an Arc")]
pub(crate) fn open(media: &Rc<Media>) -> Result<Rig, OpenError> {
    let budgets = Budgets { cache: 2 * SECTOR_SIZE, pending: 16 << 10, hashers: 0 };
    let store = Arc::new(block_on(Store::open(Ram(media.clone()), Ram(media.clone()), budgets, None))?);
    let maintained = store.clone();
    let maintenance = RefCell::new(Box::pin(async move { maintained.maintain(&Stopped).await }) as _);
    Ok(Rig { media: media.clone(), store, maintenance })
}

impl Rig {
    pub(crate) fn new(capacity: u64, volumes: &[(u64, Protection)]) -> Self {
        let ram = Ram(Rc::new(Media { capacity: capacity.into(), ..Media::default() }));
        let spec = |(index, &(sectors, protection))| VolumeSpec { id: volume_id(index), sectors, protection };
        let volumes = volumes.iter().enumerate().map(spec).collect();
        let layout =
            Layout { device: DeviceId::random(), secret: Key::random(), journal_blocks: 32, volumes };
        block_on(hazel_store::create(&ram, &ram, layout)).expect("the layout is valid");
        open(&ram.0).expect("a new disk opens")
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
        let seal = Seal::new(Version { generation: 0, key_id: KeyId(0), counter: value }, [0; 16]);
        let seals: Vec<_> = sectors.clone().map(|_| seal).collect();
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
                SealState::Sealed(version, _) if version.counter == value => Read::Value(value),
                SealState::Sealed(..) | SealState::Lost => Read::Refused,
            }
        };
        seals.iter().zip(data.chunks(SECTOR_SIZE)).map(judge).collect()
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
