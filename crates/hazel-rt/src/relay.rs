//! Receives from a socket in a way that a bug of Linux before 6.5 cannot turn into a crash of the kernel.
//!
//! There, the kernel's NVMe/TCP host hands a socket the very pages of a write, and joins huge pages that happen to be
//! adjacent. If the peer is on the same machine, `recv` copies from those pages, and `CONFIG_HARDENED_USERCOPY` takes
//! a copy across their border for an overflow: `kernel BUG at mm/usercopy.c`. No size of receive avoids that, since the
//! border can lie anywhere in the stream. Splicing into a file copies a page at a time, and is not checked.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::num::NonZero;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::LazyLock;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use socket2::Socket;

const LEN: NonZero<usize> = NonZero::new(256 << 10).expect("it is not zero");

/// Whether this kernel has the bug.
pub(crate) static IS_NEEDED: LazyLock<bool> = LazyLock::new(|| crate::kernel_is_before(6, 5));

thread_local! {
    static RELAY: RefCell<Option<Relay>> = const { RefCell::new(None) };
}

/// A pipe, which is empty between calls, and a file in memory.
struct Relay {
    pipe: (OwnedFd, OwnedFd),
    file: File,
    /// Never read. It makes `mlockall` keep the file, and so its plaintext, out of swap.
    mapping: NonNull<libc::c_void>,
}

/// Makes this thread's relay, if it has none. A connection that could not get one is refused at once.
pub(crate) fn prepare() -> io::Result<()> {
    with_relay(|_| Ok(()))
}

/// Takes what has arrived on a socket that does not block. It returns 0 only at the end of the stream.
pub(crate) fn receive(socket: &Socket, into: &mut [u8]) -> io::Result<usize> {
    let wanted = into.len().min(LEN.get());
    let len = with_relay(|relay| {
        Ok(splice(socket, None, &relay.pipe.1, None, wanted, SpliceFFlags::SPLICE_F_NONBLOCK)?)
    })?;
    // Bytes that stayed in the pipe would reach the next connection.
    with_relay(|relay| relay.empty_into(&mut into[..len])).inspect_err(|_| drop(RELAY.take())).map(|()| len)
}

fn with_relay<T>(work: impl FnOnce(&Relay) -> io::Result<T>) -> io::Result<T> {
    RELAY.with_borrow_mut(|relay| match relay {
        Some(relay) => work(relay),
        None => work(relay.insert(Relay::new()?)),
    })
}

impl Relay {
    fn new() -> io::Result<Self> {
        let pipe = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        // Where a user's limit forbids this, receives are only smaller.
        let _ = fcntl(&pipe.1, FcntlArg::F_SETPIPE_SZ(LEN.get().try_into().unwrap_or_default()));
        let file = File::from(memfd_create("hazel-relay", MFdFlags::MFD_CLOEXEC)?);
        file.write_all_at(&vec![0; LEN.get()], 0)?;
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_POPULATE;
        // SAFETY: the kernel chooses the address, and nothing ever reads or writes there.
        let mapping = unsafe { mmap(None, LEN, ProtFlags::PROT_READ, flags, &file, 0) }?;
        Ok(Self { pipe, file, mapping })
    }

    fn empty_into(&self, into: &mut [u8]) -> io::Result<()> {
        let mut moved = 0;
        while moved < into.len() {
            let mut at = i64::try_from(moved).map_err(io::Error::other)?;
            match splice(
                &self.pipe.0,
                None,
                &self.file,
                Some(&mut at),
                into.len() - moved,
                SpliceFFlags::empty(),
            ) {
                Ok(0) | Err(Errno::EAGAIN) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) => moved += count,
                Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.file.read_exact_at(into, 0)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and nothing refers to it.
        let _ = unsafe { munmap(self.mapping, LEN.get()) };
    }
}
