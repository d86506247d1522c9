//! Where the device reports finished work.

use std::ffi::{CStr, c_int};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rdma_sys::*;

use crate::cm::Id;
use crate::{check, made, set_nonblocking};

pub(crate) type Entries = [MaybeUninit<ibv_wc>; 32];

/// The ring may hold this a little longer than its queue lives, so it keeps the device's context open itself.
struct Channel {
    raw: NonNull<ibv_comp_channel>,
    _id: Arc<Id>,
}

// SAFETY: verbs may be called from any thread, at the same time.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is valid, and its descriptor is open until it is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its queue is gone, or else this fails and leaks it.
        unsafe { ibv_destroy_comp_channel(self.raw.as_ptr()) };
    }
}

pub(crate) struct CompletionQueue {
    raw: NonNull<ibv_cq>,
    channel: Arc<Channel>,
}

impl CompletionQueue {
    pub(crate) fn new(id: &Arc<Id>, entries: usize) -> io::Result<Self> {
        static NEXT_VECTOR: AtomicUsize = AtomicUsize::new(0);
        let (context, entries) = (id.context()?, c_int::try_from(entries).map_err(io::Error::other)?);
        // SAFETY: `id` keeps the context valid, and the channel holds `id`.
        unsafe {
            let raw = made("make a completion channel", ibv_create_comp_channel(context.as_ptr()))?;
            let channel = Arc::new(Channel { raw, _id: id.clone() });
            set_nonblocking(raw.as_ref().fd)?;
            // Spreads the interrupts over the CPUs.
            let vectors = usize::try_from((*context.as_ptr()).num_comp_vectors).unwrap_or(0).max(1);
            let vector = c_int::try_from(NEXT_VECTOR.fetch_add(1, Relaxed) % vectors).unwrap_or(0);
            let queue = ibv_create_cq(context.as_ptr(), entries, ptr::null_mut(), raw.as_ptr(), vector);
            Ok(Self { raw: made("make a completion queue", queue)?, channel })
        }
    }

    pub(crate) fn raw(&self) -> *mut ibv_cq {
        self.raw.as_ptr()
    }

    /// Takes the next completions, without a system call.
    pub(crate) fn poll<'a>(&self, room: &'a mut Entries) -> io::Result<&'a [ibv_wc]> {
        let (start, most) = (room.as_mut_ptr().cast(), c_int::try_from(room.len()).unwrap_or(0));
        // SAFETY: the queue is valid, and there is room for that many.
        let count = usize::try_from(unsafe { ibv_poll_cq(self.raw(), most, start) });
        let count = count.map_err(|_| io::Error::other("cannot poll a completion queue"))?;
        // SAFETY: the room started as zeroes, which are valid entries, and the device only writes others.
        Ok(unsafe { std::slice::from_raw_parts(start, count) })
    }

    /// Makes the next completion end a [wait](Self::wait). One that is there already does not.
    pub(crate) fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is valid.
        check("arm a completion queue", unsafe { ibv_req_notify_cq(self.raw(), 0) })
    }

    pub(crate) async fn wait(&self) -> io::Result<()> {
        hazel_rt::readable(&self.channel).await?;
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is valid, and has only this queue. Destroying that waits for the acknowledgement.
        let taken = unsafe {
            let result = ibv_get_cq_event(self.channel.raw.as_ptr(), &raw mut queue, &raw mut context);
            check("read a completion event", result).inspect(|()| ibv_ack_cq_events(queue, 1))
        };
        taken.or_else(|error| if error.kind() == io::ErrorKind::WouldBlock { Ok(()) } else { Err(error) })
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pair is gone, or else this fails and leaks it.
        unsafe { ibv_destroy_cq(self.raw()) };
    }
}

pub(crate) fn outcome(entry: &ibv_wc) -> io::Result<()> {
    if entry.status == ibv_wc_status::IBV_WC_SUCCESS {
        return Ok(());
    }
    // SAFETY: it returns a static string for any value.
    let cause = unsafe { CStr::from_ptr(ibv_wc_status_str(entry.status)) }.to_string_lossy();
    Err(io::Error::other(format!("an RDMA operation failed: {cause}")))
}

/// The key that a received message has invalidated.
pub(crate) fn invalidated_key(entry: &ibv_wc, flag: u32) -> Option<u32> {
    // SAFETY: both variants are plain integers.
    let key = unsafe { entry.imm_data_invalidated_rkey_union.invalidated_rkey };
    (entry.wc_flags & flag != 0).then_some(key)
}
