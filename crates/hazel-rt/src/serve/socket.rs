//! Moves bytes between a socket and a protocol's state machine.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::task::{Poll, Waker};

use hazel_buf::{Buf, SharedBuf};
use nix::sys::socket::{self, Shutdown};

use crate::net::{SendBatch, Stream};

/// All that an idle connection holds. One 4 KiB block fits with its headers.
const WAITING_LEN: usize = 8 << 10;
/// The large buffer that [`receive`] borrows.
pub const BURST_LEN: usize = 256 << 10;
/// Replies with this much data are sent before more are made. If all the large reads that end together were answered
/// together, the disk, the thread and the client would take turns instead of working side by side.
pub const BATCH_LEN: usize = 256 << 10;
/// The burst when memory is short.
const LEAN_BURST_LEN: usize = 16 << 10;
/// Leaves the other connections of the thread their turn.
const BURSTS_PER_TICK: usize = 2;

/// Where encoded bytes wait to be sent.
pub trait Sink {
    /// Appends a few bytes.
    fn copy(&mut self, bytes: &[u8]);
    /// Appends data that is worth not copying.
    fn share(&mut self, bytes: SharedBuf);
    /// Whether there is nothing to send.
    fn is_empty(&self) -> bool;
}

impl Sink for Vec<u8> {
    fn copy(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }

    fn share(&mut self, bytes: SharedBuf) {
        self.extend_from_slice(&bytes);
    }

    fn is_empty(&self) -> bool {
        Self::is_empty(self)
    }
}

impl Sink for SendBatch {
    fn copy(&mut self, bytes: &[u8]) {
        self.push_bytes(bytes);
    }

    fn share(&mut self, bytes: SharedBuf) {
        self.push_shared(bytes);
    }

    fn is_empty(&self) -> bool {
        Self::is_empty(self)
    }
}

/// Passes everything that arrives to `consume`, until the stream ends.
///
/// Only a small buffer waits in the kernel. When it fills, the rest is fetched in the same tick into a large
/// one, which the thread's connections take turns with. `borrow` may veto that.
pub async fn receive<Loan>(
    stream: &Stream,
    borrow: impl Fn() -> Option<Loan>,
    mut consume: impl AsyncFnMut(&[u8]),
) -> io::Result<()> {
    let mut waiting = Buf::recycled(WAITING_LEN);
    loop {
        let received;
        (received, waiting) = stream.recv(waiting, 0).await;
        match received? {
            0 => return Ok(()),
            len @ ..WAITING_LEN => consume(&waiting[..len]).await,
            _ => {
                consume(&waiting).await;
                let loan = borrow();
                let mut burst = Buf::recycled(if loan.is_some() { BURST_LEN } else { LEAN_BURST_LEN });
                for _ in 0..BURSTS_PER_TICK {
                    let len = stream.recv_now(&mut burst)?;
                    consume(&burst[..len]).await;
                    if len < burst.len() {
                        break;
                    }
                }
            }
        }
    }
}

/// Lets the peer see the end of the stream, while its own bytes still arrive.
pub fn finish_sending(stream: &Stream) {
    // This fails only if the connection has ended already.
    let _ = socket::shutdown(stream.as_fd().as_raw_fd(), Shutdown::Write);
}

/// Wakes one task of the same thread. A signal raised while the task is busy is kept for it.
#[derive(Default)]
pub struct Signal {
    raised: Cell<bool>,
    waiter: Cell<Option<Waker>>,
}

impl Signal {
    /// Ends the current wait, or else the next.
    pub fn raise(&self) {
        self.raised.set(true);
        if let Some(waiter) = self.waiter.take() {
            waiter.wake();
        }
    }

    /// Waits until the signal is raised, and lowers it.
    pub async fn wait(&self) {
        poll_fn(|cx| {
            if self.raised.replace(false) {
                return Poll::Ready(());
            }
            self.waiter.set(Some(cx.waker().clone()));
            Poll::Pending
        })
        .await;
    }
}
