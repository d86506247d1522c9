//! The disks that a store can run on: a file, a block device, an NVMe namespace with metadata, or a file that
//! emulates one.

mod blocks;
mod congestion;
mod emulated;
mod memory;
mod ssd;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) use blocks::mode_for;
use blocks::{Blocks, Purpose};
use congestion::{Congestion, LINGER};
use emulated::Emulated;
use hazel_buf::{Buf, SharedBuf};
use hazel_core::DeviceId;
use hazel_rt::fs::nvme::Namespace;
use hazel_store::{Disk, Metadata};

/// One buffer of `parts`, for a disk that takes no list.
fn joined(parts: &[SharedBuf]) -> SharedBuf {
    if let [only] = parts {
        return only.clone();
    }
    let (mut whole, mut at) = (Buf::recycled(parts.iter().map(|part| part.len()).sum()), 0);
    for part in parts {
        whole[at..at + part.len()].copy_from_slice(part);
        at += part.len();
    }
    whole.freeze()
}

/// A disk that is open, and claimed if it is a device. Nothing has been written to it.
pub(crate) struct Opened {
    /// The descriptor that will do the I/O.
    pub(crate) file: File,
    /// For a namespace that is used through its generic device.
    ssd: Option<Ssd>,
    /// What decides its layout, in words.
    pub(crate) description: String,
}

impl Opened {
    /// Opens an existing disk. A device that is mounted or in use is refused.
    pub(crate) fn at(path: &Path) -> io::Result<Self> {
        Self::open(path, Purpose::Use)
    }

    fn open(path: &Path, purpose: Purpose) -> io::Result<Self> {
        let Some(names) = ssd::Names::of(path) else {
            let file = blocks::open(path, purpose)?;
            let kind = if file.metadata()?.is_file() {
                "a file"
            } else {
                "a block device that is not a whole NVMe namespace"
            };
            return Ok(Self {
                file,
                ssd: None,
                description: format!("{kind} has no metadata beside its sectors"),
            });
        };
        // Commands on the generic device pass by the kernel's claims, so the claim is taken on the other one.
        let claim = names
            .has_block_device()
            .then(|| blocks::open(&names.block_device(path)?, purpose))
            .transpose()?;
        let identified = names.identify(path);
        let description = match &identified {
            Ok((_, identity)) => names.describe(identity),
            Err(error) => {
                format!("the SSD's format is unknown, since its generic device cannot be used: {error}")
            }
        };
        match (identified, claim) {
            (Ok((file, identity)), claim)
                if ssd::has_metadata(&identity) || identity.is_usable() && !names.has_capacity() =>
            {
                let ssd = Ssd {
                    namespace: names.namespace(file.try_clone()?)?,
                    blocks: Arc::new(identity.blocks.into()),
                    _claim: claim.map(Arc::new),
                };
                Ok(Self { file, ssd: Some(ssd), description })
            }
            (_, Some(file)) if names.has_capacity() => Ok(Self { file, ssd: None, description }),
            _ => Err(io::Error::other(format!("Linux cannot use it as a block device, and {description}"))),
        }
    }

    pub(crate) fn namespace(&self) -> Option<&Namespace> {
        self.ssd.as_ref().map(|ssd| &ssd.namespace)
    }

    /// Turns an empty file into one that emulates metadata.
    pub(crate) fn emulate_metadata(&mut self) -> io::Result<()> {
        self.description = "the file emulates an SSD that is formatted 4096+64.\nwarning: that is for tests and measurements: a power cut can make the sectors that were being written unreadable".into();
        emulated::mark(&self.file)
    }

    /// The disk, on a descriptor that shares this one's lock.
    pub(crate) fn disk(&self) -> io::Result<DiskFile> {
        let kind = match &self.ssd {
            Some(ssd) => Kind::Ssd(ssd.clone()),
            None if emulated::is_marked(&self.file)? => {
                Kind::Emulated(Emulated::new(self.file.try_clone()?)?)
            }
            None => Kind::Blocks(Blocks::new(self.file.try_clone()?)?),
        };
        Ok(DiskFile { kind, congestion: Congestion::new(hazel_rt::now()).into() })
    }
}

/// A disk, as a store uses it.
#[derive(Clone)]
pub struct DiskFile {
    kind: Kind,
    congestion: Arc<Congestion>,
}

#[derive(Clone)]
enum Kind {
    Blocks(Blocks),
    Emulated(Emulated),
    Ssd(Ssd),
}

#[derive(Clone)]
struct Ssd {
    namespace: Namespace,
    blocks: Arc<AtomicU64>,
    /// The block device, held so that nothing mounts it.
    _claim: Option<Arc<File>>,
}

impl DiskFile {
    /// Opens an empty file, to be formatted without a deployment around it.
    pub fn scratch(path: &Path, emulate_metadata: bool) -> io::Result<Self> {
        File::create_new(path)?;
        let mut opened = Opened::at(path)?;
        if emulate_metadata {
            opened.emulate_metadata()?;
        }
        opened.disk()
    }

    /// The ID that the disk at `path` carries, if it is one of Hazel's. It may be in use.
    pub async fn device_at(path: &Path) -> io::Result<Option<DeviceId>> {
        hazel_store::device_of(&Opened::open(path, Purpose::Look)?.disk()?).await
    }

    pub(crate) fn is_emulated_at(path: &Path) -> bool {
        path.is_file() && File::open(path).and_then(|file| emulated::is_marked(&file)).unwrap_or(false)
    }

    /// Asks a device for its size again, in blocks. A file has none, as it grows on demand.
    pub(crate) fn measure(&self) -> io::Result<Option<u64>> {
        if let Kind::Ssd(ssd) = &self.kind {
            ssd.blocks.fetch_max(ssd.namespace.measure()?, Ordering::Relaxed);
        }
        self.is_device().then(|| self.capacity()).transpose()
    }

    /// Makes later reads show what the device holds. After a failed write-back, the page cache shows more.
    pub(crate) async fn forget_cache(&self) -> io::Result<()> {
        match &self.kind {
            Kind::Blocks(file) | Kind::Emulated(Emulated { file, .. }) => file.forget_cache().await,
            Kind::Ssd(ssd) => ssd.namespace.flush().await,
        }
    }
}

/// The futures of the other kinds are boxed where requests meet them, so that a file's do not grow.
impl Disk for DiskFile {
    fn blocks(&self) -> io::Result<u64> {
        match &self.kind {
            Kind::Blocks(blocks) => blocks.blocks(),
            Kind::Emulated(emulated) => emulated.file.blocks().map(Emulated::held_by),
            Kind::Ssd(ssd) => Ok(ssd.blocks.load(Ordering::Relaxed)),
        }
    }

    fn capacity(&self) -> io::Result<u64> {
        match &self.kind {
            Kind::Blocks(blocks) => blocks.capacity(),
            Kind::Emulated(emulated) => emulated.file.capacity().map(Emulated::held_by),
            Kind::Ssd(_) => self.blocks(),
        }
    }

    fn is_device(&self) -> bool {
        match &self.kind {
            Kind::Blocks(blocks) => blocks.is_device(),
            Kind::Emulated(_) => false,
            Kind::Ssd(_) => true,
        }
    }

    fn has_metadata(&self) -> bool {
        match &self.kind {
            Kind::Blocks(_) => false,
            Kind::Emulated(_) => true,
            Kind::Ssd(ssd) => ssd::has_metadata(ssd.namespace.identity()),
        }
    }

    async fn read(
        &self,
        block: u64,
        buf: Buf,
        part: Range<usize>,
        metadata: &mut [Metadata],
    ) -> (io::Result<()>, Buf) {
        match &self.kind {
            Kind::Blocks(blocks) => blocks.read(block, buf, part).await,
            Kind::Emulated(emulated) => Box::pin(emulated.read(block, buf, part, metadata)).await,
            Kind::Ssd(ssd) => Box::pin(ssd.namespace.read(block, buf, part, metadata)).await,
        }
    }

    async fn write(&self, block: u64, parts: &[SharedBuf], metadata: &[Metadata]) -> io::Result<()> {
        let began = hazel_rt::now();
        let outcome = match &self.kind {
            Kind::Blocks(blocks) => blocks.write(block, parts).await,
            Kind::Emulated(emulated) => Box::pin(emulated.write(block, joined(parts), metadata)).await,
            Kind::Ssd(ssd) => Box::pin(ssd.namespace.write(block, joined(parts), metadata, false)).await,
        };
        self.congestion.note_write(began, hazel_rt::now());
        outcome
    }

    fn linger(&self) -> Option<impl Future<Output = ()>> {
        self.congestion.is_present(hazel_rt::now()).then(|| hazel_rt::sleep(LINGER))
    }

    async fn write_cached(&self, block: u64, data: SharedBuf) -> io::Result<()> {
        match &self.kind {
            Kind::Blocks(blocks) => blocks.write_cached(block, data).await,
            Kind::Emulated(emulated) => Box::pin(emulated.write_cached(block, data)).await,
            Kind::Ssd(_) => Box::pin(self.write(block, &[data], &[])).await,
        }
    }

    async fn flush(&self) -> io::Result<()> {
        match &self.kind {
            Kind::Blocks(file) | Kind::Emulated(Emulated { file, .. }) => file.flush().await,
            Kind::Ssd(ssd) => Box::pin(ssd.namespace.flush()).await,
        }
    }

    async fn grow(&self, blocks: u64) -> io::Result<()> {
        match &self.kind {
            Kind::Blocks(file) => file.grow(blocks).await,
            Kind::Emulated(emulated) => emulated.grow(blocks).await,
            Kind::Ssd(_) => Ok(()),
        }
    }

    async fn reserve(&self, blocks: Range<u64>) -> io::Result<()> {
        match &self.kind {
            Kind::Blocks(file) => file.reserve(blocks).await,
            Kind::Emulated(emulated) => emulated.reserve(blocks).await,
            Kind::Ssd(_) => Ok(()),
        }
    }

    async fn zero(&self, blocks: Range<u64>) -> io::Result<()> {
        match &self.kind {
            Kind::Blocks(file) => file.zero(blocks).await,
            Kind::Emulated(emulated) => emulated.zero(blocks).await,
            Kind::Ssd(ssd) => ssd.namespace.write_zeroes(blocks).await,
        }
    }

    async fn discard(&self, blocks: Range<u64>) {
        match &self.kind {
            Kind::Blocks(file) => file.discard(blocks).await,
            Kind::Emulated(emulated) => emulated.discard(blocks).await,
            Kind::Ssd(ssd) => {
                if let Err(error) = ssd.namespace.deallocate(blocks).await {
                    tracing::debug!(%error, "cannot release the space of deallocated sectors");
                }
            }
        }
    }
}
