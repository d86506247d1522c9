//! A target with one namespace in memory, whose commands a test can hold up.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use hazel_buf::{Buf, SharedBuf};
use hazel_nvmf::host::{Controller, Error, IoQueue, Options};
use hazel_nvmf::target::{
    Access, BLOCK_SIZE, BlockQueue, BlockService, ControllerHandle, Limits, Namespace, Presentation,
    Subsystem, Target,
};
use hazel_nvmf::{Command, Nqn, Status, Uuid};
use hazel_rt::{Workers, sleep, timeout};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub(crate) const BLOCKS: u64 = 1024;
/// A write here waits for [`Ram::release`].
pub(crate) const HELD_LBA: u64 = 1000;
/// A read or a patch here fails.
pub(crate) const BAD_LBA: u64 = 1001;

pub(crate) struct Ram {
    bytes: Mutex<Vec<u8>>,
    gate: Semaphore,
    pub(crate) held: AtomicUsize,
    pub(crate) flushes: AtomicUsize,
    pub(crate) patches: AtomicUsize,
    pub(crate) threads: Mutex<Vec<std::thread::ThreadId>>,
}

impl Ram {
    pub(crate) fn release(&self) {
        self.gate.close();
    }

    pub(crate) fn with<T>(&self, lba: u64, len: usize, action: impl FnOnce(&mut [u8]) -> T) -> T {
        action(&mut self.bytes.lock()[usize::try_from(lba).expect("a small LBA") * BLOCK_SIZE..][..len])
    }
}

#[derive(Clone)]
pub(crate) struct RamService(pub(crate) Arc<Ram>);

impl Default for RamService {
    fn default() -> Self {
        Self(Arc::new(Ram {
            bytes: Mutex::new(vec![0; 1024 * BLOCK_SIZE]),
            gate: Semaphore::new(0),
            held: 0.into(),
            flushes: 0.into(),
            patches: 0.into(),
            threads: Mutex::default(),
        }))
    }
}

impl BlockService for RamService {
    type Queue = Self;

    fn open_queue(&self, _: &ControllerHandle) -> Result<Self, Status> {
        self.0.threads.lock().push(std::thread::current().id());
        Ok(self.clone())
    }
}

impl BlockQueue for RamService {
    async fn read(&self, lba: u64, count: u32) -> Result<Buf, Status> {
        assert!((1..=32).contains(&count));
        if lba == BAD_LBA {
            return Err(Status::UNRECOVERED_READ_ERROR);
        }
        Ok(self.0.with(lba, count as usize * BLOCK_SIZE, |bytes| Buf::copy_from(bytes)))
    }

    async fn write(&self, lba: u64, data: Buf, fua: bool) -> Result<(), Status> {
        assert!(data.len().is_multiple_of(BLOCK_SIZE) && (1..=32).contains(&(data.len() / BLOCK_SIZE)));
        if lba == HELD_LBA && self.0.held.fetch_add(1, SeqCst) == 0 {
            let _ = self.0.gate.acquire().await;
        }
        futures_lite::future::yield_now().await;
        self.0.with(lba, data.len(), |bytes| bytes.copy_from_slice(&data));
        if fua { self.flush().await } else { Ok(()) }
    }

    async fn patch(&self, lba: u64, at: usize, bytes: &[u8], fua: bool) -> Result<(), Status> {
        assert!((1..BLOCK_SIZE).contains(&bytes.len()));
        if lba == BAD_LBA {
            return Err(Status::UNRECOVERED_READ_ERROR);
        }
        futures_lite::future::yield_now().await;
        self.0.with(lba, BLOCK_SIZE, |block| block[at..][..bytes.len()].copy_from_slice(bytes));
        self.0.patches.fetch_add(1, SeqCst);
        if fua { self.flush().await } else { Ok(()) }
    }

    async fn flush(&self) -> Result<(), Status> {
        self.0.flushes.fetch_add(1, SeqCst);
        Ok(())
    }

    async fn deallocate(&self, lba: u64, count: u32) -> Result<(), Status> {
        self.0.with(lba, count as usize * BLOCK_SIZE, |bytes| bytes.fill(0));
        Ok(())
    }
}

pub(crate) struct Fixture {
    pub(crate) target: Target,
    pub(crate) subsystem: Subsystem,
    pub(crate) ram: Arc<Ram>,
    pub(crate) address: SocketAddr,
    pub(crate) options: Options,
    pub(crate) workers: Workers,
}

impl Fixture {
    pub(crate) fn new(limits: Limits) -> Self {
        Self::presenting(limits, Presentation::default())
    }

    pub(crate) fn presenting(limits: Limits, presentation: Presentation) -> Self {
        let workers = Workers::start("target", 2).expect("workers");
        let target = Target::new(limits, workers.handles()).expect("valid limits");
        let subsystem = target.add_subsystem(nqn("ram"), Access::ANY_HOST).expect("a new name");
        let service = RamService::default();
        subsystem.serve_blocks_as(namespace(0), presentation, service.clone()).expect("a valid namespace");
        let address = target.listen(TcpListener::bind("127.0.0.1:0").expect("a port")).expect("a listener");
        Self { target, subsystem, ram: service.0, address, options: Options::new(nqn("ram")), workers }
    }

    pub(crate) async fn connect(&self) -> Result<Controller, Error> {
        Controller::connect(self.address, self.options.clone()).await
    }

    pub(crate) async fn open(&self) -> (Controller, IoQueue) {
        let controller = self.connect().await.expect("a controller");
        let queue = controller.ticket().open(1).await.expect("a queue");
        (controller, queue)
    }
}

pub(crate) fn nqn(name: &str) -> Nqn {
    format!("nqn.2026-01.test:{name}").parse().expect("a valid name")
}

pub(crate) fn namespace(metadata_size: u16) -> Namespace {
    Namespace { uuid: Uuid::from_u128(7), blocks: BLOCKS, metadata_size }
}

pub(crate) fn pattern(seed: u64, len: usize) -> Buf {
    let mut data = Buf::recycled(len);
    for (index, word) in (0u64..).zip(data.chunks_mut(8)) {
        word.copy_from_slice(&(seed << 32 | index).to_le_bytes()[..word.len()]);
    }
    data
}

pub(crate) fn run(test: impl Future<Output = ()>) {
    hazel_rt::block_on(async { timeout(Duration::from_secs(120), test).await })
        .expect("a runtime")
        .expect("the test to finish");
}

pub(crate) async fn identify(controller: &Controller, page: u32) -> Buf {
    let command = Command::new(0x06, 1).with_dword(10, page);
    controller.submit(command, SharedBuf::default(), 4096).await.expect("a page").payload.data
}

pub(crate) async fn until(reached: impl Fn() -> bool) {
    while !reached() {
        sleep(Duration::from_millis(5)).await;
    }
}

/// The status that a command or a Connect was refused with.
pub(crate) fn refusal<T>(outcome: Result<T, Error>) -> Status {
    match outcome.map(drop) {
        Err(Error::Failed(status) | Error::Refused(status)) => status,
        other => panic!("expected a refusal, got {other:?}"),
    }
}
