//! Once warm, neither end allocates for a command.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::net::TcpListener;
use std::rc::Rc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use futures_lite::future::yield_now;
use hazel_buf::Buf;
use hazel_nvmf::host::{Controller, IoQueue, Options};
use hazel_nvmf::target::{
    Access, BLOCK_SIZE, BlockQueue, BlockService, ControllerHandle, Limits, Namespace, Target,
};
use hazel_nvmf::{Nqn, Status, Uuid};
use hazel_rt::Workers;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promises about `layout` are the ones that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `alloc` above, and so from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Reads complete at once, and writes have to be polled again.
struct Null;

impl BlockService for Null {
    type Queue = Self;

    fn open_queue(&self, _: &ControllerHandle) -> Result<Self, Status> {
        Ok(Self)
    }
}

impl BlockQueue for Null {
    async fn read(&self, _: u64, count: u32) -> Result<Buf, Status> {
        Ok(Buf::zeroed(count as usize * BLOCK_SIZE))
    }

    async fn write(&self, _: u64, _: Buf, _: bool) -> Result<(), Status> {
        self.flush().await
    }

    async fn flush(&self) -> Result<(), Status> {
        yield_now().await;
        Ok(())
    }

    async fn deallocate(&self, _: u64, _: u32) -> Result<(), Status> {
        self.flush().await
    }
}

/// Runs 20,000 commands, 16 at a time.
async fn load(queue: &Rc<IoQueue>) {
    let user = |queue: Rc<IoQueue>| async move {
        for _ in 0..625 {
            let data = queue.read(0, 1).await.expect("a read");
            queue.write(0, data, false).await.expect("a write");
        }
    };
    for task in [(); 16].map(|()| hazel_rt::spawn(user(queue.clone()))) {
        task.await;
    }
}

#[test]
fn commands_allocate_nothing() {
    let workers = Workers::start("target", 1).unwrap();
    let target = Target::new(Limits::default(), workers.handles()).unwrap();
    let uuid = Uuid::from_u128(1);
    let subsystem = target.add_subsystem(Nqn::from_uuid(uuid), Access::ANY_HOST).unwrap();
    subsystem.serve_blocks(Namespace { uuid, blocks: 1, metadata_size: 0 }, Null).unwrap();
    let address = target.listen(TcpListener::bind("127.0.0.1:0").unwrap()).unwrap();
    let allocations = hazel_rt::block_on(async {
        let controller = Controller::connect(address, Options::new(Nqn::from_uuid(uuid))).await.unwrap();
        let queue = Rc::new(controller.ticket().open(1).await.unwrap());
        load(&queue).await;
        let before = ALLOCATIONS.load(Relaxed);
        load(&queue).await;
        ALLOCATIONS.load(Relaxed) - before
    });
    // What remains is the test's own tasks, timers, and pools that meet a new peak.
    let allocations = allocations.unwrap();
    assert!(allocations < 400, "{allocations} allocations");
}
