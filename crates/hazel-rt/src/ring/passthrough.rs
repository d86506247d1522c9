//! NVMe commands on a generic device, such as `/dev/ng0n1`.
//!
//! They need entries of twice the usual size. So a thread that sends one gets a second ring, whose descriptor
//! its first ring watches, and other threads pay nothing.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use hazel_buf::{Buf, SharedBuf};
use io_uring::types::Fd;
use io_uring::{IoUring, cqueue, opcode, squeue};

use super::{COMPLETION_ENTRIES, Entries, OnDrop, Op, Ring, SUBMISSION_ENTRIES, ops};
use crate::{before_sleep, sleep, spawn};

// From `linux/nvme_ioctl.h`.
const IOCTL_ID: u32 = 0x4E40;
const IOCTL_ADMIN_CMD: u32 = 0xC048_4E41;
const URING_CMD_IO: u32 = 0xC048_4E80;

const IDENTIFY: u8 = 0x06;
pub(crate) const IDENTIFY_LEN: usize = 4096;

struct Large;

impl Entries for Large {
    type Submission = squeue::Entry128;
    type Completion = cqueue::Entry32;
}

thread_local! {
    /// Owned by the task that reaps it, so that it ends with the runtime.
    static RING: RefCell<Weak<Ring<Large>>> = const { RefCell::new(Weak::new()) };
}

fn ring() -> io::Result<Rc<Ring<Large>>> {
    if let Some(ring) = RING.with_borrow(Weak::upgrade) {
        return Ok(ring);
    }
    // With no deferred work, since its completions must show while the thread waits on the other ring.
    let uring =
        IoUring::builder().setup_cqsize(COMPLETION_ENTRIES).setup_submit_all().build(SUBMISSION_ENTRIES)?;
    // SAFETY: `uring` keeps its descriptor open while it is being duplicated.
    let descriptor = Arc::new(unsafe { BorrowedFd::borrow_raw(uring.as_raw_fd()) }.try_clone_to_owned()?);
    let ring = Rc::new(Ring { uring: RefCell::new(uring), slots: RefCell::default() });
    RING.set(Rc::downgrade(&ring));
    spawn(keep_reaping(Rc::clone(&ring), descriptor)).detach();
    Ok(ring)
}

async fn keep_reaping(ring: Rc<Ring<Large>>, descriptor: Arc<OwnedFd>) {
    loop {
        if ops::readable(&descriptor).await.is_err() {
            sleep(Duration::from_millis(1)).await;
        }
        if ring.uring.borrow_mut().submission().cq_overflow() {
            ring.enter(Some(Duration::ZERO));
        }
        ring.reap();
    }
}

/// What a command is, apart from its buffers.
#[derive(Clone, Copy)]
pub(crate) struct Command {
    pub(crate) opcode: u8,
    pub(crate) namespace: u32,
    /// Dwords 10 to 12.
    pub(crate) dwords: [u32; 3],
}

impl Command {
    /// A `struct nvme_uring_cmd`, which also passes for a `struct nvme_passthru_cmd`.
    fn encode(self, data: (*const u8, usize), metadata: (*const u8, usize)) -> [u8; 80] {
        let mut bytes = [0; 80];
        let mut put = |at: usize, field: &[u8]| bytes[at..at + field.len()].copy_from_slice(field);
        put(0, &[self.opcode]);
        put(4, &self.namespace.to_ne_bytes());
        for ((address, len), address_at, len_at) in [(metadata, 16, 32), (data, 24, 36)] {
            if len > 0 {
                put(address_at, &(address.expose_provenance() as u64).to_ne_bytes());
                put(len_at, &u32::try_from(len).expect("transfers are small").to_ne_bytes());
            }
        }
        put(40, self.dwords.map(u32::to_ne_bytes).as_flattened());
        bytes
    }
}

/// The memory of a command.
pub(crate) enum Data {
    /// The device fills this part of the buffer.
    In(Buf, std::ops::Range<usize>),
    Out(SharedBuf),
}

/// Runs an I/O command, and returns its NVMe status along with its buffers.
///
/// # Safety
/// `data` and `metadata` must be as long as the command makes the device transfer, and `data` must be `In` if
/// the device writes to it.
pub(crate) async unsafe fn execute(
    device: &Arc<File>,
    command: Command,
    mut data: Data,
    mut metadata: Buf,
) -> (io::Result<usize>, Data, Buf) {
    let ring = match ring() {
        Ok(ring) => ring,
        Err(error) => return (Err(error), data, metadata),
    };
    let bytes = match &mut data {
        Data::In(buf, part) => (buf[part.clone()].as_mut_ptr().cast_const(), part.len()),
        Data::Out(bytes) => (bytes.as_ptr(), bytes.len()),
    };
    let command = command.encode(bytes, (metadata.as_mut_ptr().cast_const(), metadata.len()));
    let entry = opcode::UringCmd80::new(Fd(device.as_raw_fd()), URING_CMD_IO).cmd(command).build();
    // SAFETY: the entry points only into these buffers, whose bytes do not move with them. Those that the
    // device writes have one owner.
    let op = unsafe {
        Op::start_on(Rc::clone(&ring), entry, (Arc::clone(device), data, metadata), OnDrop::Finish)
    };
    // The first of a tick's commands to get here submits them all.
    while !ring.uring.borrow_mut().submission().is_empty() {
        before_sleep().await;
        if !ring.uring.borrow_mut().submission().is_empty() {
            ring.enter(Some(Duration::ZERO));
        }
    }
    let (status, (_, data, metadata)) = op.await;
    (status, data, metadata)
}

/// The ID of the namespace that a generic device stands for.
pub(crate) fn namespace_id(device: &File) -> io::Result<u32> {
    // SAFETY: this request takes no argument.
    let id = unsafe { libc::ioctl(device.as_raw_fd(), IOCTL_ID as _) };
    u32::try_from(id).map_err(|_| io::Error::last_os_error())
}

/// Runs Identify for the structure `kind`, blocking.
pub(crate) fn identify(device: &File, namespace: u32, kind: u8) -> io::Result<Box<[u8; IDENTIFY_LEN]>> {
    let mut data = Buf::zeroed(IDENTIFY_LEN);
    let command = Command { opcode: IDENTIFY, namespace, dwords: [kind.into(), 0, 0] };
    let mut command = command.encode((data.as_mut_ptr().cast_const(), data.len()), (std::ptr::null(), 0));
    // SAFETY: the kernel touches the first 72 bytes of the command, and Identify fills exactly this buffer.
    match unsafe { libc::ioctl(device.as_raw_fd(), IOCTL_ADMIN_CMD as _, command.as_mut_ptr()) } {
        0 => Ok(Box::new(*data.first_chunk().expect("it has that length"))),
        ..0 => Err(io::Error::last_os_error()),
        status => Err(io::Error::other(format!("Identify failed with NVMe status {status:#x}"))),
    }
}
