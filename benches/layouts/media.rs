//! What a store runs on: a disk that counts, and an anchor in memory.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use hazel_buf::{Buf, SharedBuf};
use hazel_core::{
    DeviceId, Key, KeyId, Layout, Protection, SECTOR_SIZE, Seal, SealedDevice, Version, VolumeId,
};
use hazel_remote::DiskFile;
use hazel_service::WorkerClock;
use hazel_store::{Anchor, Blueprint, Budgets, Disk, Fault, Metadata, Store, Volume, VolumeSpec};
use zeroize::Zeroizing;

use crate::Outcome;

const VOLUME: VolumeId = VolumeId::from_bytes([1; 16]);
/// What every data sector is filled with.
const FILL: u8 = 0xA5;

pub(crate) struct State {
    file: DiskFile,
    /// Whether data sectors are thrown away.
    forgetful: bool,
    anchor: RefCell<Vec<u8>>,
    /// Reads and writes, of any length.
    pub(crate) commands: Cell<u64>,
    pub(crate) blocks_written: Cell<u64>,

    counter: Cell<u64>,
}

#[derive(Clone)]
pub(crate) struct Media(pub(crate) Rc<State>);

/// A store that is open and maintained.
pub(crate) struct Open {
    media: Media,
    pub(crate) store: Arc<Store<Media, Media>>,
    pub(crate) volume: Volume<Media, Media>,
    maintenance: hazel_rt::Task<Fault>,
}

impl Media {
    pub(crate) async fn format(file: DiskFile, sectors: u64, forgetful: bool) -> Outcome<Self> {
        let layout = if file.has_metadata() { Layout::Inline } else { Layout::Plain };
        let (anchor, commands, blocks_written, counter) = Default::default();
        let media = Self(Rc::new(State { file, forgetful, anchor, commands, blocks_written, counter }));
        let blueprint = Blueprint::new(DeviceId::random(), Key::random(), layout, sectors);
        hazel_store::create(&media, &media, blueprint).await?;
        let budgets = Budgets { cache: 0, pending: 1 << 20, gather: None };
        let store =
            Store::open(media.clone(), media.clone(), budgets, Default::default(), fastrand::u64(..)).await?;
        store.provide(&[VolumeSpec { id: VOLUME, sectors, protection: Protection::Freshness }]).await?;
        store.close().await?;
        Ok(media)
    }

    #[expect(clippy::arc_with_non_send_sync, reason = "volumes share their store through an Arc")]
    pub(crate) async fn open(&self, budgets: Budgets) -> Outcome<Open> {
        let store = Arc::new(
            Store::open(self.clone(), self.clone(), budgets, Default::default(), fastrand::u64(..)).await?,
        );
        let (volume, maintained) = (store.volume(VOLUME).ok_or("the volume is missing")?, store.clone());
        let maintenance = hazel_rt::spawn(async move { maintained.maintain(&WorkerClock).await });
        Ok(Open { media: self.clone(), store, volume, maintenance })
    }

    fn count(&self) -> &DiskFile {
        self.0.commands.update(|commands| commands + 1);
        &self.0.file
    }

    fn keeps(&self, data: &[u8]) -> bool {
        !(self.0.forgetful && data.starts_with(&[FILL; 8]))
    }
}

impl Open {
    /// Writes a new version of some sectors.
    pub(crate) async fn write(&self, first: u64, count: usize) -> Outcome<()> {
        self.media.0.counter.update(|counter| counter + 1);
        let version = Version { generation: 0, key_id: KeyId(0), counter: self.media.0.counter.get() };
        let mut data = Buf::recycled(count * SECTOR_SIZE);
        data.fill(FILL);
        Ok(self.volume.write(first, data.freeze(), &vec![Seal::new(version, [0; 16]); count]).await?)
    }

    pub(crate) async fn close(self) -> Outcome<()> {
        self.store.close().await?;
        self.maintenance.await;
        Ok(())
    }
}

impl Disk for Media {
    fn blocks(&self) -> io::Result<u64> {
        self.0.file.blocks()
    }

    fn capacity(&self) -> io::Result<u64> {
        self.0.file.capacity()
    }

    fn is_device(&self) -> bool {
        self.0.file.is_device()
    }

    fn has_metadata(&self) -> bool {
        self.0.file.has_metadata()
    }

    async fn read(
        &self,
        block: u64,
        buf: Buf,
        part: Range<usize>,
        metadata: &mut [Metadata],
    ) -> (io::Result<()>, Buf) {
        self.count().read(block, buf, part, metadata).await
    }

    async fn write(&self, block: u64, parts: &[SharedBuf], metadata: &[Metadata]) -> io::Result<()> {
        let bytes: usize = parts.iter().map(|part| part.len()).sum();
        self.0.blocks_written.update(|blocks| blocks + (bytes / SECTOR_SIZE) as u64);
        if self.keeps(&parts[0]) { self.count().write(block, parts, metadata).await } else { Ok(()) }
    }

    async fn write_cached(&self, block: u64, data: SharedBuf) -> io::Result<()> {
        self.0.file.write_cached(block, data).await
    }

    async fn flush(&self) -> io::Result<()> {
        self.0.file.flush().await
    }

    async fn grow(&self, blocks: u64) -> io::Result<()> {
        self.0.file.grow(blocks).await
    }

    async fn reserve(&self, blocks: Range<u64>) -> io::Result<()> {
        if self.0.forgetful { Ok(()) } else { self.0.file.reserve(blocks).await }
    }

    async fn zero(&self, blocks: Range<u64>) -> io::Result<()> {
        self.0.file.zero(blocks).await
    }

    async fn discard(&self, blocks: Range<u64>) {
        self.0.file.discard(blocks).await;
    }
}

impl Anchor for Media {
    async fn load(&self) -> io::Result<Zeroizing<Vec<u8>>> {
        Ok(self.0.anchor.borrow().clone().into())
    }

    async fn store(&self, bytes: &[u8]) -> io::Result<()> {
        self.0.anchor.replace(bytes.into());
        Ok(())
    }
}
