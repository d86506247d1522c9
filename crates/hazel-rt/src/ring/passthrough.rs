//! NVMe commands on a generic device, such as `/dev/ng0n1`.
//!
//! They need entries of twice the usual size. So a thread that sends one gets a second ring, whose descriptor
//! its first ring watches, and other threads pay nothing.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use hazel_buf::{Buf, SharedBuf};
use io_uring::types::Fd;
use io_uring::{IoUring, cqueue, opcode, squeue};

use super::{Entries, OnDrop, Op, Ring, SUBMISSION_ENTRIES, ops};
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

/// A ring, and which entries of its submission queue still have a command in flight.
///
/// When a device's queue is full or frozen, Linux 6.12 reads a command from its entry again later, on another thread. Had
/// the entry been reused, it would run the newer command twice and report the older one as done.
struct Queue {
    ring: Rc<Ring<Large>>,
    /// One for each entry. A command holds a clone until it completes.
    claims: Vec<Rc<()>>,
    next: Cell<usize>,
}

thread_local! {
    /// Each is owned by the task that reaps it, so that it ends with the runtime.
    static QUEUES: RefCell<Vec<Weak<Queue>>> = const { RefCell::new(Vec::new()) };
}

/// A ring whose next entry is free, and the claim on that. A slow command makes others use a further ring, and not wait.
fn free_entry() -> io::Result<(Rc<Ring<Large>>, Rc<()>)> {
    QUEUES.with_borrow_mut(|queues| {
        let is_free = |queue: &Rc<Queue>| Rc::strong_count(&queue.claims[queue.next.get()]) == 1;
        let queue = match queues.iter().filter_map(Weak::upgrade).find(is_free) {
            Some(queue) => queue,
            None => {
                queues.retain(|queue| queue.strong_count() > 0);
                Queue::start().inspect(|queue| queues.push(Rc::downgrade(queue)))?
            }
        };
        let entry = queue.next.replace((queue.next.get() + 1) % queue.claims.len());
        Ok((Rc::clone(&queue.ring), Rc::clone(&queue.claims[entry])))
    })
}

impl Queue {
    fn start() -> io::Result<Rc<Self>> {
        // With no deferred work, since its completions must show while the thread waits on the other ring.
        let uring = IoUring::builder().setup_submit_all().build(SUBMISSION_ENTRIES)?;
        // SAFETY: `uring` keeps its descriptor open while it is being duplicated.
        let descriptor = Arc::new(unsafe { BorrowedFd::borrow_raw(uring.as_raw_fd()) }.try_clone_to_owned()?);
        let claims = (0..uring.params().sq_entries()).map(|_| Rc::default()).collect();
        let ring = Rc::new(Ring {
            uring: RefCell::new(uring),
            slots: RefCell::default(),
            disk_operations: 0.into(),
            transfer_queued_at: None.into(),
        });
        let queue = Rc::new(Self { ring, claims, next: Cell::new(0) });
        spawn(keep_reaping(Rc::clone(&queue), descriptor)).detach();
        Ok(queue)
    }
}

async fn keep_reaping(queue: Rc<Queue>, descriptor: Arc<OwnedFd>) {
    let ring = &queue.ring;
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
    let (ring, claim) = match free_entry() {
        Ok(free) => free,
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
        Op::start_on(Rc::clone(&ring), entry, (Arc::clone(device), claim, data, metadata), OnDrop::Finish)
    };
    // The first of a tick's commands to get here submits them all.
    while !ring.uring.borrow_mut().submission().is_empty() {
        before_sleep().await;
        if !ring.uring.borrow_mut().submission().is_empty() {
            ring.enter(Some(Duration::ZERO));
        }
    }
    let (status, (_, _, data, metadata)) = op.await;
    (status, data, metadata)
}

/// The ID of the namespace that a generic device stands for.
pub(crate) fn namespace_id(device: &File) -> io::Result<u32> {
    // SAFETY: this request takes no argument.
    let id = unsafe { libc::ioctl(device.as_raw_fd(), IOCTL_ID as _) };
    u32::try_from(id).map_err(|_| io::Error::last_os_error())
}

fn explain(error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(libc::EACCES) if crate::kernel_is_before(6, 2) => io::Error::new(
            error.kind(),
            "Linux before 6.2 takes NVMe commands only from a process with CAP_SYS_ADMIN; grant that, or use a newer kernel",
        ),
        _ => error,
    }
}

/// Runs Identify for the structure `kind`, blocking.
pub(crate) fn identify(device: &File, namespace: u32, kind: u8) -> io::Result<Box<[u8; IDENTIFY_LEN]>> {
    let mut data = Buf::zeroed(IDENTIFY_LEN);
    let command = Command { opcode: IDENTIFY, namespace, dwords: [kind.into(), 0, 0] };
    let mut command = command.encode((data.as_mut_ptr().cast_const(), data.len()), (std::ptr::null(), 0));
    // SAFETY: the kernel touches the first 72 bytes of the command, and Identify fills exactly this buffer.
    match unsafe { libc::ioctl(device.as_raw_fd(), IOCTL_ADMIN_CMD as _, command.as_mut_ptr()) } {
        0 => Ok(Box::new(*data.first_chunk().expect("it has that length"))),
        ..0 => Err(explain(io::Error::last_os_error())),
        status => Err(io::Error::other(format!("Identify failed with NVMe status {status:#x}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_not_reused_while_its_command_is_in_flight() {
        let test = async {
            let (first, claim) = free_entry().unwrap();
            let uses_of_first = || (0..1000).filter(|_| Rc::ptr_eq(&free_entry().unwrap().0, &first)).count();
            assert_eq!(uses_of_first(), SUBMISSION_ENTRIES as usize - 1);
            drop(claim);
            assert_eq!((uses_of_first(), QUEUES.with_borrow(Vec::len)), (1000, 2));
        };
        crate::block_on(test).unwrap();
    }
}
