//! The cipher that a worker thread uses.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use hazel_buf::Buf;
use hazel_core::{Cipher, Key, Nonce, OpenJob, SECTOR_SIZE, SoftwareCipher, SoftwareKey, Tag};

use crate::Error;
use crate::device::{Context, Direction, SectorKey, Transfer};
use crate::queue::{Queue, Request, Sector, SectorSlot, drive};

/// A forged sector may take down every other task in flight, so this is well above their number.
const MAX_STRIKES: u32 = 1024;

/// One thread's cipher: an accelerator for as long as it has one that works, and the CPU for all else.
///
/// Clones share the device. A key belongs to the cipher that loaded it, and to its clones.
#[derive(Clone)]
pub struct HybridCipher {
    cpu: SoftwareCipher,
    offload: Option<Rc<Offload>>,
}

struct Offload {
    queue: Rc<RefCell<Queue>>,
    redone: Cell<u64>,
    _driver: hazel_rt::Task<()>,
}

/// A key for both the accelerator and the CPU. Both copies go with its last clone.
#[derive(Clone)]
pub struct HybridKey {
    cpu: SoftwareKey,
    device: Option<Rc<SectorKey>>,
}

impl HybridKey {
    fn sector(&self, nonce: Nonce, tag: Tag) -> Sector {
        let key = self.device.clone().expect("the key was loaded by this cipher");
        Sector { key, nonce, tag: Cell::new(tag), done: Cell::new(false) }
    }
}

/// What the device made of a request.
struct Attempt {
    source: Buf,
    output: Buf,
    sectors: Vec<Option<Sector>>,
}

fn bytes_of(sector: usize) -> Range<usize> {
    sector * SECTOR_SIZE..(sector + 1) * SECTOR_SIZE
}

impl Offload {
    async fn attempt(&self, direction: Direction, source: Buf, sectors: Vec<Option<Sector>>) -> Attempt {
        assert_eq!(source.len(), sectors.len() * SECTOR_SIZE, "a part of a sector would be left as it is");
        let request = Request::new(direction, Transfer::new(source), sectors);
        self.queue.borrow_mut().push(&request);
        request.settled().await;
        let (transfer, sectors) = request.take_apart();
        let (source, output) = Rc::try_unwrap(transfer).map(Transfer::finish).unwrap_or_else(|held| {
            // A device that was given up may yet write to the output, so all is done again elsewhere.
            sectors.iter().flatten().for_each(|sector| sector.done.set(false));
            (Buf::copy_from(held.source()), Buf::recycled(held.source().len()))
        });
        Attempt { source, output, sectors }
    }

    /// Counts the sectors of a request that had nothing wrong with them, and that the device still failed.
    fn note_redone(&self, sectors: u64) {
        if sectors == 0 {
            return;
        }
        self.redone.set(self.redone.get() + sectors);
        let mut queue = self.queue.borrow_mut();
        tracing::debug!(sectors, cause = ?queue.last_failure, "the CPU did what the DOCA device failed to");
        queue.strikes += 1;
        if queue.strikes == MAX_STRIKES {
            let fault = queue.last_failure.clone().unwrap_or(Error::Fault("the device fails every task"));
            queue.give_up(fault);
        }
    }
}

impl HybridCipher {
    /// A cipher with no accelerator.
    pub fn on_cpu(cpu: SoftwareCipher) -> Self {
        Self { cpu, offload: None }
    }

    pub(crate) fn on_device(context: Context<SectorSlot>) -> Result<Self, Error> {
        let notifications = Arc::new(context.notifications()?);
        let queue = Rc::new(RefCell::new(Queue::new(context)));
        let driver = hazel_rt::spawn(drive(Rc::downgrade(&queue), notifications));
        let offload = Offload { queue, redone: Cell::new(0), _driver: driver };
        Ok(Self { cpu: SoftwareCipher::default(), offload: Some(Rc::new(offload)) })
    }

    /// Fails if the CPU has had to stand in for the accelerator, which the results alone never show.
    pub fn check_device_did_all(&self) -> Result<(), Error> {
        let Some(offload) = &self.offload else { return Ok(()) };
        let queue = offload.queue.borrow();
        let failure = queue.fault().or(queue.last_failure.as_ref().filter(|_| offload.redone.get() > 0));
        failure.cloned().map_or(Ok(()), Err)
    }

    /// Whether it has an accelerator that has not been given up.
    pub fn is_accelerated(&self) -> bool {
        self.working_device().is_some()
    }

    fn working_device(&self) -> Option<&Offload> {
        self.offload.as_deref().filter(|offload| offload.queue.borrow().fault().is_none())
    }

    async fn seal_on(
        &self,
        offload: &Offload,
        key: &HybridKey,
        nonce: impl Fn(usize) -> Nonce,
        plaintext: Buf,
        tags: &mut [Tag],
    ) -> Buf {
        let sectors = (0..tags.len()).map(|index| Some(key.sector(nonce(index), Tag::default()))).collect();
        let Attempt { source, mut output, sectors } =
            offload.attempt(Direction::Seal, plaintext, sectors).await;
        let mut redone = 0;
        for (index, sector) in sectors.iter().flatten().enumerate() {
            if sector.done.get() {
                tags[index] = sector.tag.get();
                continue;
            }
            // The nonce meets the same plaintext again, and the device's attempt never leaves the process.
            let (plaintext, tag) = (Buf::copy_from(&source[bytes_of(index)]), &mut tags[index..=index]);
            let sealed = self.cpu.seal(&key.cpu, |_| sector.nonce, plaintext, tag).await;
            output[bytes_of(index)].copy_from_slice(&sealed);
            redone += 1;
        }
        offload.note_redone(redone);
        output
    }

    async fn open_on(
        &self,
        offload: &Offload,
        job: impl Fn(usize) -> Option<OpenJob<HybridKey>>,
        ciphertext: Buf,
    ) -> Result<Buf, usize> {
        let sector = |index| job(index).map(|job| job.key.sector(job.nonce, job.tag));
        let sectors = (0..ciphertext.len() / SECTOR_SIZE).map(sector).collect();
        let Attempt { source, mut output, sectors } =
            offload.attempt(Direction::Open, ciphertext, sectors).await;
        let mut redone = 0;
        for (index, sector) in sectors.iter().enumerate() {
            match sector {
                None => output[bytes_of(index)].fill(0),
                Some(sector) if sector.done.get() => {}
                // DOCA's status does not tell a forged sector from its neighbours, or from a fault.
                Some(_) => {
                    let ciphertext = Buf::copy_from(&source[bytes_of(index)]);
                    let opened = self.cpu.open(|_| job(index).map(for_cpu), ciphertext).await;
                    output[bytes_of(index)].copy_from_slice(&opened.map_err(|_| index)?);
                    redone += 1;
                }
            }
        }
        offload.note_redone(redone);
        Ok(output)
    }
}

fn for_cpu(OpenJob { key, nonce, tag }: OpenJob<HybridKey>) -> OpenJob<SoftwareKey> {
    OpenJob { key: key.cpu, nonce, tag }
}

/// The accelerator's futures are boxed, so that a machine without one does not carry them in every request.
impl Cipher for HybridCipher {
    type Key = HybridKey;

    fn load_key(&self, key: &Key) -> HybridKey {
        HybridKey {
            cpu: self.cpu.load_key(key),
            device: self.offload.as_ref().map(|_| SectorKey::new(key.clone())),
        }
    }

    async fn seal(
        &self,
        key: &HybridKey,
        nonce: impl Fn(usize) -> Nonce,
        plaintext: Buf,
        tags: &mut [Tag],
    ) -> Buf {
        match self.working_device() {
            Some(offload) => Box::pin(self.seal_on(offload, key, nonce, plaintext, tags)).await,
            None => self.cpu.seal(&key.cpu, nonce, plaintext, tags).await,
        }
    }

    async fn open(
        &self,
        job: impl Fn(usize) -> Option<OpenJob<HybridKey>>,
        ciphertext: Buf,
    ) -> Result<Buf, usize> {
        match self.working_device() {
            Some(offload) => Box::pin(self.open_on(offload, job, ciphertext)).await,
            None => self.cpu.open(|index| job(index).map(for_cpu), ciphertext).await,
        }
    }
}
