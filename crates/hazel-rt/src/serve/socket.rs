//! What a protocol's state machine needs to send bytes on a socket.

use std::cell::Cell;
use std::future::poll_fn;
use std::os::fd::{AsFd, AsRawFd};
use std::task::{Poll, Waker};

use hazel_buf::SharedBuf;
use nix::sys::socket::{self, Shutdown};

use crate::net::{SendBatch, Stream};

/// Replies with this much data are sent before more are made. If all the large reads that end together were answered
/// together, the disk, the thread and the client would take turns instead of working side by side.
pub const BATCH_LEN: usize = 256 << 10;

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
