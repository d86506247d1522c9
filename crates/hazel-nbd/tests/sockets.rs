//! A server on real sockets: its limits, its changing exports, its stop, and its use of the allocator.

#![allow(unsafe_code, clippy::unwrap_used)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use futures_lite::future::{block_on, poll_once, yield_now};
use hazel_buf::Buf;
use hazel_nbd::{Allocation, BLOCK_SIZE, Blocks, Error, Export, Limits, Server, ServerError};
use hazel_rt::Worker;

const TIME_LIMIT: Duration = Duration::from_secs(60);
const SHORT: Duration = Duration::from_millis(200);
const READ: u8 = 0;
const WRITE: u8 = 1;
const DISC: u8 = 2;
const FLUSH: u8 = 3;
const TRIM: u8 = 4;
const ZERO: u8 = 6;

struct Counting;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Reads as zeroes and forgets writes. A flush waits until the gate is opened.
#[derive(Clone, Default)]
struct Gated {
    is_open: Arc<AtomicBool>,
    begun: Arc<AtomicUsize>,
    finished: Arc<AtomicUsize>,
}

impl Export for Gated {
    type Blocks = Self;

    fn open(&self, _: Arc<hazel_nbd::Client>) -> Self {
        self.clone()
    }
}

impl Blocks for Gated {
    async fn read(&self, _: u64, count: usize) -> Result<Buf, Error> {
        yield_now().await;
        Ok(Buf::zeroed(count * BLOCK_SIZE))
    }

    async fn write(&self, _: u64, _: Buf) -> Result<(), Error> {
        yield_now().await;
        Ok(())
    }

    async fn patch(&self, _: u64, _: usize, _: &[u8]) -> Result<(), Error> {
        Err(Error::Io)
    }

    async fn deallocate(&self, _: Range<u64>) -> Result<(), Error> {
        Err(Error::Io)
    }

    async fn flush(&self) -> Result<(), Error> {
        self.begun.fetch_add(1, SeqCst);
        while !self.is_open.load(SeqCst) {
            hazel_rt::sleep(Duration::from_millis(5)).await;
        }
        self.finished.fetch_add(1, SeqCst);
        Ok(())
    }

    async fn map(
        &self,
        _: Range<u64>,
        _: impl FnMut(u64, Allocation) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        Ok(())
    }
}

struct Rig {
    server: Server<Gated>,
    export: Gated,
    address: SocketAddr,
    worker: Worker,
}

impl Rig {
    fn new(limits: Limits) -> Self {
        let (worker, export) = (Worker::start("nbd-test").unwrap(), Gated::default());
        let server = Server::new(limits, None, &[worker.handle()]).unwrap();
        server.add("disk", 1 << 20, export.clone()).unwrap();
        server.set_default("disk").unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        server.listen_tcp(listener, None).unwrap();
        Self { server, export, address, worker }
    }

    /// Returns `None` if the server closes the connection instead of greeting.
    fn greeted(&self) -> Option<TcpStream> {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(TIME_LIMIT)).unwrap();
        stream.read_exact(&mut [0; 18]).ok().map(|()| stream)
    }

    /// Sends `early` in one piece with the end of the handshake.
    fn connect(&self, early: &[u8]) -> TcpStream {
        let mut stream = self.greeted().unwrap();
        stream.write_all(&[b"\0\0\0\x03IHAVEOPT\0\0\0\x01\0\0\0\0", early].concat()).unwrap();
        stream.read_exact(&mut [0; 10]).unwrap();
        stream
    }

    /// The size of the export that answers to `name`, if one does.
    fn size_of(&self, name: &str) -> Option<u64> {
        let (mut stream, mut answer) = (self.greeted().unwrap(), [0; 8]);
        stream.write_all(&[&[0, 0, 0, 3], &option(1, name.as_bytes())[..]].concat()).unwrap();
        stream.read_exact(&mut answer).ok().map(|()| u64::from_be_bytes(answer))
    }
}

fn option(number: u32, data: &[u8]) -> Vec<u8> {
    [b"IHAVEOPT", &number.to_be_bytes()[..], &u32::try_from(data.len()).unwrap().to_be_bytes(), data].concat()
}

fn request(command: u8, len: u32) -> Vec<u8> {
    [&[0x25, 0x60, 0x95, 0x13, 0, 0, 0, command][..], &[0; 16], &len.to_be_bytes()].concat()
}

fn expect_success(stream: &mut TcpStream, data_len: usize) {
    let mut reply = vec![0; 16 + data_len];
    stream.read_exact(&mut reply).unwrap();
    assert_eq!(reply[..8], [0x67, 0x44, 0x66, 0x98, 0, 0, 0, 0]);
}

fn expect_end(mut stream: TcpStream) {
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}

fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + TIME_LIMIT;
    while !condition() {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn bad_settings_are_refused() {
    let rig = Rig::new(Limits::default());
    let add = |name, blocks| rig.server.add(name, blocks, Gated::default()).unwrap_err();
    assert_eq!(add("disk", 1), ServerError::NameTaken("disk".into()));
    assert_eq!(add("", 1), ServerError::InvalidName(String::new()));
    assert_eq!(add("huge", 1 << 51), ServerError::TooLarge(1 << 51));
    let new = |limits| Server::<Gated>::new(limits, None, &[]).err().unwrap();
    assert_eq!(new(Limits::default()), ServerError::NoWorkers);
    assert!(matches!(new(Limits { connections: 0, ..Limits::default() }), ServerError::InvalidLimits(_)));
}

#[test]
fn half_a_handshake_is_cut_off() {
    expect_end(Rig::new(Limits { handshake_time: SHORT, ..Limits::default() }).greeted().unwrap());
}

#[test]
fn half_a_request_is_cut_off_but_an_idle_client_stays() {
    let rig = Rig::new(Limits { receive_time: SHORT, ..Limits::default() });
    let mut idle = rig.connect(&[]);
    expect_end(rig.connect(&request(READ, 4096)[..27]));
    expect_end(rig.connect(&request(WRITE, 4096)));
    idle.write_all(&request(READ, 1)).unwrap();
    expect_success(&mut idle, 1);
}

#[test]
fn a_client_that_stops_reading_loses_its_seat() {
    let rig = Rig::new(Limits { connections: 1, send_time: SHORT, ..Limits::default() });
    let mut stalled = rig.connect(&[]);
    assert!(rig.greeted().is_none());
    stalled.write_all(&request(READ, 1 << 20).repeat(200)).unwrap();
    wait_until(|| rig.greeted().is_some());
}

#[test]
fn stalled_readers_leave_memory_for_others() {
    let rig = Rig::new(Limits { buffered_bytes: 64 << 20, send_time: 10 * TIME_LIMIT, ..Limits::default() });
    let mut stalled: Vec<_> = (0..3).map(|_| rig.connect(&request(READ, 31 << 20))).collect();
    expect_success(&mut rig.connect(&request(READ, 128 << 10)), 128 << 10);
    // Only one of these fits at a time, and each must notice when its turn has come.
    std::thread::scope(|scope| {
        stalled.iter_mut().for_each(|stream| _ = scope.spawn(|| expect_success(stream, 31 << 20)));
    });
}

#[test]
fn a_goodbye_waits_for_the_replies() {
    let rig = Rig::new(Limits::default());
    let mut stream = rig.connect(&[request(FLUSH, 0), request(DISC, 0)].concat());
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    wait_until(|| rig.export.begun.load(SeqCst) == 1);
    rig.export.is_open.store(true, SeqCst);
    expect_success(&mut stream, 0);
    expect_end(stream);
}

#[test]
fn a_stop_waits_for_the_requests_of_the_living_and_the_dead() {
    let rig = Rig::new(Limits::default());
    let (mut living, dead) = (rig.connect(&request(FLUSH, 0)), rig.connect(&request(FLUSH, 0).repeat(5)));
    let (idle, greeted) = (rig.connect(&[]), rig.greeted().unwrap());
    wait_until(|| rig.export.begun.load(SeqCst) == 6);
    dead.shutdown(std::net::Shutdown::Write).unwrap();
    expect_end(dead);
    assert!(block_on(poll_once(rig.server.shutdown())).is_none());
    expect_end(idle);
    expect_end(greeted);
    rig.export.is_open.store(true, SeqCst);
    block_on(rig.server.shutdown());
    assert_eq!(rig.export.finished.load(SeqCst), 6);
    expect_success(&mut living, 0);
    expect_end(living);
}

#[test]
fn a_removal_ends_connections_at_once_and_then_waits_for_their_requests() {
    let rig = Rig::new(Limits::default());
    let (busy, idle) = (rig.connect(&request(FLUSH, 0)), rig.connect(&[]));
    rig.server.add("other", 1, Gated::default()).unwrap();
    rig.server.set_default("other").unwrap();
    let mut bystander = rig.connect(&[]);
    wait_until(|| rig.export.begun.load(SeqCst) == 1);
    let mut removed = Box::pin(rig.server.remove(&String::from("disk")));
    expect_end(busy);
    expect_end(idle);
    assert_eq!(rig.size_of("disk"), None);
    assert!(block_on(poll_once(&mut removed)).is_none());
    rig.export.is_open.store(true, SeqCst);
    std::thread::spawn(|| block_on(removed)).join().unwrap();
    assert_eq!((rig.export.finished.load(SeqCst), Arc::strong_count(&rig.export.begun)), (1, 1));
    bystander.write_all(&request(READ, 1)).unwrap();
    expect_success(&mut bystander, 1);
}

#[test]
fn a_removal_waits_neither_for_a_stalled_reader_nor_for_a_handshake() {
    let day = Duration::from_secs(86_400);
    let rig = Rig::new(Limits { handshake_time: day, send_time: day, ..Limits::default() });
    let (mut stalled, mut greeted) =
        (rig.connect(&request(READ, 1 << 20).repeat(200)), rig.greeted().unwrap());
    expect_success(&mut stalled, 0);
    let removed = rig.server.remove("disk");
    hazel_rt::block_on(async { hazel_rt::timeout(TIME_LIMIT, removed).await }).unwrap().unwrap();
    assert_eq!(Arc::strong_count(&rig.export.begun), 1);
    greeted.write_all(&[&[0, 0, 0, 3], &option(1, b"disk")[..]].concat()).unwrap();
    expect_end(greeted);
    assert!(block_on(poll_once(rig.server.remove("disk"))).is_some());
}

#[test]
fn the_empty_name_moves_only_when_it_is_told_to() {
    let rig = Rig::new(Limits::default());
    rig.server.add("other", 1, Gated::default()).unwrap();
    assert_eq!(rig.server.set_default("absent"), Err(ServerError::UnknownName("absent".into())));
    assert_eq!(rig.size_of(""), Some(1 << 32));
    block_on(rig.server.remove("disk"));
    rig.server.add("disk", 2, Gated::default()).unwrap();
    assert_eq!((rig.size_of(""), rig.size_of("disk")), (None, Some(8192)));
    rig.server.set_default("other").unwrap();
    rig.server.set_default("disk").unwrap();
    assert_eq!(rig.size_of(""), Some(8192));
}

#[test]
fn an_export_grows_for_new_connections_and_never_shrinks() {
    let rig = Rig::new(Limits::default());
    rig.server.grow("disk", 1 << 21).unwrap();
    rig.server.grow("disk", 1).unwrap();
    assert_eq!(rig.server.grow("disk", 1 << 51), Err(ServerError::TooLarge(1 << 51)));
    assert_eq!(rig.server.grow("", 1 << 22), Err(ServerError::UnknownName(String::new())));
    assert_eq!(rig.size_of("disk"), Some(1 << 33));
}

#[test]
fn a_read_only_export_refuses_every_change_and_goes_on() {
    let rig = Rig::new(Limits::default());
    rig.server.add_read_only("frozen", 1, Gated::default()).unwrap();
    rig.server.set_default("frozen").unwrap();
    let (mut stream, mut reply) = (rig.connect(&[]), [0; 16]);
    for change in [[request(WRITE, 4096), vec![7; 4096]].concat(), request(TRIM, 1), request(ZERO, 4096)] {
        stream.write_all(&change).unwrap();
        stream.read_exact(&mut reply).unwrap();
        assert_eq!(reply[4..8], [0, 0, 0, 1]);
    }
    stream.write_all(&request(READ, 4096)).unwrap();
    expect_success(&mut stream, 4096);
}

#[test]
fn a_thousand_exports_are_listed() {
    let rig = Rig::new(Limits::default());
    block_on(rig.server.remove("disk"));
    let names: Vec<_> = (0..1000).map(|index| format!("{index:0200}")).collect();
    names.iter().for_each(|name| rig.server.add(name, 1, Gated::default()).unwrap());
    let mut stream = rig.greeted().unwrap();
    stream.write_all(&[vec![0, 0, 0, 3], option(3, &[])].concat()).unwrap();
    let mut replies = vec![0; 1000 * 224 + 20];
    stream.read_exact(&mut replies).unwrap();
    for (reply, name) in replies.chunks(224).zip(&names) {
        assert_eq!(reply[12..], [&[0, 0, 0, 2, 0, 0, 0, 204, 0, 0, 0, 200], name.as_bytes()].concat());
    }
    assert!(replies.ends_with(&[0, 0, 0, 1, 0, 0, 0, 0]));
}

#[test]
fn requests_do_not_allocate() {
    let rig = Rig::new(Limits::default());
    let mut stream = rig.connect(&[]);
    let burst = [request(READ, 4096), request(WRITE, 4096), vec![7; 4096]].concat().repeat(16);
    let mut round = || {
        let allocations = || block_on(rig.worker.handle().spawn(async || ALLOCATIONS.get())).unwrap();
        let before = allocations();
        for _ in 0..20 {
            stream.write_all(&burst).unwrap();
            stream.read_exact(&mut vec![0; 16 * (16 + 4096 + 16)]).unwrap();
        }
        allocations() - before
    };
    // Counting allocates, and so does warming up again after a pause of this thread.
    let fewest = (0..20).map(|_| round()).min().unwrap();
    assert!(fewest < 10, "{fewest} allocations for 640 requests");
}
