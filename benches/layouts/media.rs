//! A store's surroundings: a disk that counts, and an anchor in memory.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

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
    /// Whether data sectors and set sectors are thrown away.
    forgetful: bool,
    anchor: RefCell<Vec<u8>>,
    /// Reads and writes, of any length.
    pub(crate) commands: Cell<u64>,
    /// The highest block at which a write began.
    pub(crate) highest: Cell<u64>,
    counter: Cell<u64>,
}

#[derive(Clone)]
pub(crate) struct Media(pub(crate) Rc<State>);

/// A store that is open and maintained.
pub(crate) struct Open {
    media: Media,
    store: Arc<Store<Media, Media>>,
    pub(crate) volume: Volume<Media, Media>,
    maintenance: hazel_rt::Task<Fault>,
}

impl Media {
    pub(crate) async fn format(file: DiskFile, sectors: u64, forgetful: bool) -> Outcome<Self> {
        let layout = if file.has_metadata() { Layout::Inline } else { Layout::Plain };
        let (anchor, commands, highest, counter) = Default::default();
        let media = Self(Rc::new(State { file, forgetful, anchor, commands, highest, counter }));
        let blueprint = Blueprint {
            device: DeviceId::random(),
            secret: Key::random(),
            layout,
            journal_blocks: Blueprint::default_journal_blocks(sectors),
            volumes: vec![VolumeSpec { id: VOLUME, sectors, protection: Protection::Freshness }],
        };
        hazel_store::create(&media, &media, blueprint).await?;
        Ok(media)
    }

    #[expect(clippy::arc_with_non_send_sync, reason = "volumes share their store through an Arc")]
    pub(crate) async fn open(&self, budgets: Budgets) -> Outcome<Open> {
        let store = Arc::new(
            Store::open(self.clone(), self.clone(), budgets, Default::default(), Duration::ZERO).await?,
        );
        let (volume, maintained) = (store.volume(VOLUME).ok_or("the volume is missing")?, store.clone());
        let maintenance = hazel_rt::spawn(async move { maintained.maintain(&WorkerClock).await });
        Ok(Open { media: self.clone(), store, volume, maintenance })
    }

    fn count(&self) -> &DiskFile {
        self.0.commands.update(|commands| commands + 1);
        &self.0.file
    }

    fn keeps(&self, block: u64, data: &[u8]) -> bool {
        self.0.highest.update(|highest| highest.max(block));
        !(self.0.forgetful && (data.starts_with(&[FILL; 8]) || data.starts_with(b"HazelSet")))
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

    async fn read(&self, block: u64, buf: Buf, part: Range<usize>) -> (io::Result<()>, Buf) {
        self.count().read(block, buf, part).await
    }

    async fn write(&self, block: u64, data: SharedBuf) -> io::Result<()> {
        if self.keeps(block, &data) { self.count().write(block, data).await } else { Ok(()) }
    }

    async fn write_durably(&self, block: u64, data: SharedBuf) -> io::Result<()> {
        self.count().write_durably(block, data).await
    }

    fn has_metadata(&self) -> bool {
        self.0.file.has_metadata()
    }

    async fn read_with_metadata(
        &self,
        block: u64,
        buf: Buf,
        part: Range<usize>,
        metadata: &mut [Metadata],
    ) -> (io::Result<()>, Buf) {
        self.count().read_with_metadata(block, buf, part, metadata).await
    }

    async fn write_with_metadata(
        &self,
        block: u64,
        data: SharedBuf,
        metadata: &[Metadata],
    ) -> io::Result<()> {
        if self.keeps(block, &data) {
            self.count().write_with_metadata(block, data, metadata).await
        } else {
            Ok(())
        }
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
