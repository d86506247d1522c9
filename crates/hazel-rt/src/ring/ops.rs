//! A safe function for each kernel operation. Each makes one attempt, so transfers may be short.
//!
//! Every operation holds a reference to its descriptor, so the number cannot be closed and reused while an
//! entry names it.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hazel_buf::{Buf, SharedBuf};
use io_uring::types::{Fd, FsyncFlags};
use io_uring::{opcode, squeue};
use socket2::{SockAddr, Socket};

use super::{OnDrop, Op};
use crate::{SendBatch, executor, timeout};

const IOV_MAX: usize = libc::UIO_MAXIOV as usize;

/// How the kernel first tries a read or a write.
#[derive(Clone, Copy)]
pub(crate) enum Issue {
    /// On this thread, without waiting.
    AtOnce,
    /// On a thread of its own, where it may wait for room in a device's queue.
    MayWait,
}

impl Issue {
    fn flags(self) -> squeue::Flags {
        match self {
            Self::AtOnce => squeue::Flags::empty(),
            Self::MayWait => squeue::Flags::ASYNC,
        }
    }
}

fn raw(fd: &impl AsFd) -> Fd {
    Fd(fd.as_fd().as_raw_fd())
}

fn iovec(piece: &[u8]) -> libc::iovec {
    libc::iovec { iov_base: piece.as_ptr().cast_mut().cast(), iov_len: piece.len() }
}

/// Cuts a length to what one entry can carry, keeping it aligned for direct I/O.
fn entry_len(bytes: &[u8]) -> u32 {
    u32::try_from(bytes.len()).unwrap_or(1 << 30)
}

pub(crate) async fn read(
    fd: &Arc<impl AsFd + 'static>,
    mut buf: Buf,
    part: Range<usize>,
    offset: u64,
    issue: Issue,
) -> (io::Result<usize>, Buf) {
    let target = &mut buf[part];
    let len = entry_len(target);
    let entry =
        opcode::Read::new(raw(fd), target.as_mut_ptr(), len).offset(offset).build().flags(issue.flags());
    // SAFETY: the target lies in `buf`, which has one owner and whose bytes do not move with it.
    let op = unsafe { Op::start(entry, (Arc::clone(fd), buf), OnDrop::Finish) };
    let (result, (_, buf)) = op.transferring(len).await;
    (result, buf)
}

pub(crate) async fn write(
    file: &Arc<std::fs::File>,
    data: SharedBuf,
    offset: u64,
    issue: Issue,
) -> io::Result<usize> {
    let len = entry_len(&data);
    let entry = opcode::Write::new(raw(file), data.as_ptr(), len).offset(offset).build().flags(issue.flags());
    // SAFETY: the bytes of `data` neither move nor change while a view of them exists.
    unsafe { Op::start(entry, (Arc::clone(file), data), OnDrop::Finish) }.transferring(len).await.0
}

/// Writes the start of `parts`, side by side.
pub(crate) async fn write_parts(
    file: &Arc<std::fs::File>,
    parts: Vec<SharedBuf>,
    offset: u64,
) -> io::Result<usize> {
    let pieces: Vec<_> = parts.iter().take(IOV_MAX).map(|part| iovec(part)).collect();
    let count = u32::try_from(pieces.len()).expect("IOV_MAX is small");
    let entry = opcode::Writev::new(raw(file), pieces.as_ptr(), count).offset(offset).build();
    // SAFETY: the list of pieces and their bytes are on the heap, owned by `pieces` and `parts`. The kernel only
    // reads them.
    unsafe { Op::start(entry, (Arc::clone(file), parts, pieces), OnDrop::Finish) }.await.0
}

pub(crate) async fn sync_data(file: &Arc<std::fs::File>) -> io::Result<()> {
    let entry = opcode::Fsync::new(raw(file)).flags(FsyncFlags::DATASYNC).build();
    // SAFETY: the entry refers only to the descriptor.
    unsafe { Op::start(entry, Arc::clone(file), OnDrop::Finish) }.await.0.map(drop)
}

pub(crate) async fn fallocate(file: &Arc<std::fs::File>, mode: i32, offset: u64, len: u64) -> io::Result<()> {
    let entry = opcode::Fallocate::new(raw(file), len).offset(offset).mode(mode).build();
    // SAFETY: the entry refers only to the descriptor.
    unsafe { Op::start(entry, Arc::clone(file), OnDrop::Finish) }.await.0.map(drop)
}

pub(crate) async fn accept(listener: &Arc<Socket>) -> io::Result<OwnedFd> {
    fn adopt(result: i32) -> Option<OwnedFd> {
        // SAFETY: a successful accept returns a new descriptor, and each result gets here only once.
        (result >= 0).then(|| unsafe { OwnedFd::from_raw_fd(result) })
    }
    let no_address = std::ptr::null_mut();
    let entry = opcode::Accept::new(raw(listener), no_address, no_address.cast()).flags(libc::SOCK_CLOEXEC);
    let on_drop = OnDrop::CancelOrDiscard(|result| drop(adopt(result)));
    // SAFETY: the entry refers only to the descriptor, as it asks for no address.
    let accepted = unsafe { Op::start(entry.build(), Arc::clone(listener), on_drop) }.await.0?;
    Ok(i32::try_from(accepted).ok().and_then(adopt).expect("a successful result is a non-negative i32"))
}

pub(crate) async fn connect(socket: &Arc<Socket>, address: SockAddr) -> io::Result<()> {
    let address = Arc::new(address);
    let entry = opcode::Connect::new(raw(socket), address.as_ptr().cast(), address.len()).build();
    // SAFETY: the address is on the heap, and the kernel only reads it.
    unsafe { Op::start(entry, (Arc::clone(socket), address), OnDrop::Cancel) }.await.0.map(drop)
}

/// Waits on this thread's ring until `fd` is readable, or has an error to report. Dropping the future loses
/// nothing.
pub async fn readable(fd: &Arc<impl AsFd + 'static>) -> io::Result<()> {
    let entry = opcode::PollAdd::new(raw(fd), libc::POLLIN as u32).build();
    // SAFETY: the entry refers only to the descriptor.
    unsafe { Op::start(entry, Arc::clone(fd), OnDrop::Cancel) }.await.0.map(drop)
}

pub(crate) async fn recv(socket: &Arc<Socket>, mut buf: Buf, at: usize) -> (io::Result<usize>, Buf) {
    let target = &mut buf[at..];
    let len = entry_len(target);
    let entry = opcode::Recv::new(raw(socket), target.as_mut_ptr(), len).build();
    // SAFETY: the target lies in `buf`, which has one owner and whose bytes do not move with it.
    let (result, (_, buf)) = unsafe { Op::start(entry, (Arc::clone(socket), buf), OnDrop::Cancel) }.await;
    (result, buf)
}

/// The arguments of a `sendmsg`. They are boxed so that they stay put, and pooled so that an idle connection
/// holds none.
struct Message {
    header: libc::msghdr,
    pieces: Vec<libc::iovec>,
}

thread_local! {
    #[expect(clippy::vec_box, reason = "the allocations are what is being kept")]
    static SPARE_MESSAGES: RefCell<Vec<Box<Message>>> = const { RefCell::new(Vec::new()) };
}

impl Message {
    fn describing(batch: &SendBatch) -> Box<Self> {
        let mut message = SPARE_MESSAGES.with_borrow_mut(Vec::pop).unwrap_or_else(|| {
            // SAFETY: a `msghdr` holds only integers and raw pointers, for which zero is valid.
            Box::new(Self { header: unsafe { std::mem::zeroed() }, pieces: Vec::new() })
        });

        message.pieces.clear();
        message.pieces.extend(batch.unsent().take(IOV_MAX).map(iovec));
        message.header.msg_iov = message.pieces.as_mut_ptr();
        message.header.msg_iovlen = message.pieces.len() as _;
        message
    }
}

/// Sends the start of what is unsent in `batch`, or fails with `TimedOut` if no byte is taken within `limit`.
pub(crate) async fn send(
    socket: &Arc<Socket>,
    batch: SendBatch,
    limit: Option<Duration>,
) -> (io::Result<usize>, SendBatch) {
    let message = Message::describing(&batch);
    let entry = match (message.pieces.len(), batch.unsent().next()) {
        (1, Some(only)) => {
            opcode::Send::new(raw(socket), only.as_ptr(), entry_len(only)).flags(libc::MSG_NOSIGNAL).build()
        }
        _ => opcode::SendMsg::new(raw(socket), &raw const message.header)
            .flags(libc::MSG_NOSIGNAL as u32)
            .build(),
    };
    // SAFETY: the header, the list of pieces and their bytes are all on the heap, owned by `message` and
    // `batch`. The kernel only reads them.
    let op = unsafe { Op::start(entry, (Arc::clone(socket), batch, message), OnDrop::Cancel) };
    let (result, (_, batch, message)) = match limit {
        Some(limit) => finish_within(limit, op).await,
        None => op.await,
    };
    SPARE_MESSAGES.with_borrow_mut(|spare| spare.push(message));
    (result, batch)
}

/// Unlike dropping the operation, this returns its resources, and its result if that beat the cancellation.
async fn finish_within<R: Unpin>(limit: Duration, mut op: Op<R>) -> (io::Result<usize>, R) {
    if let Ok(finished) = timeout(limit, &mut op).await {
        return finished;
    }
    op.cancel();
    match op.await {
        (Err(error), resources) if matches!(error.raw_os_error(), Some(libc::ECANCELED | libc::EINTR)) => {
            (Err(io::Error::new(io::ErrorKind::TimedOut, "the peer stopped reading")), resources)
        }
        finished => finished,
    }
}

impl<R> Op<R> {
    /// # Safety
    /// `resources` must keep alive the descriptor and all the memory that `entry` refers to, at addresses
    /// that stay the same when it moves. Nothing else may touch memory that the kernel writes.
    unsafe fn start(entry: squeue::Entry, resources: R, on_drop: OnDrop) -> Self {
        // SAFETY: the caller makes the same promise.
        unsafe { Self::start_on(Rc::clone(&executor::current().ring), entry, resources, on_drop) }
    }
}
