//! Reliable RDMA connections on `hazel-rt`, over InfiniBand or RoCE. Without the `rdma` feature this is empty.
//!
//! A [`QueuePair`] owns every verbs object of its connection and all memory that the device may touch for it.
//! Callers see bytes only while neither the device nor the peer can change them.
//!
//! Each peer has a protection domain of its own, in which nothing has remote access but what a caller
//! [exposes](Batch::expose).
#![cfg(feature = "rdma")]
#![allow(unsafe_code)]

mod batch;
mod cm;
mod completion;
mod connect;
mod device;
mod domain;
mod event;
mod exposure;
mod listener;
mod queue_pair;
mod region;
mod shape;

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

pub use crate::batch::Batch;
pub use crate::connect::{ConnectError, connect};
pub use crate::device::{check_device, local_address};
pub use crate::event::Event;
pub use crate::exposure::Access;
pub use crate::listener::{Listener, Request};
pub use crate::queue_pair::QueuePair;
pub use crate::shape::Shape;

/// Memory that the other end has exposed, or that this end has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// Where it starts.
    pub address: u64,
    /// What grants access to it.
    pub key: u32,
    /// Its size in bytes.
    pub len: usize,
}

fn failed(action: &str, error: io::Error) -> io::Error {
    let hint = match error.raw_os_error() {
        Some(libc::ENOMEM) => "; RDMA needs locked memory (`ulimit -l unlimited`, LimitMEMLOCK=infinity)",
        _ => "",
    };
    io::Error::new(error.kind(), format!("cannot {action}: {error}{hint}"))
}

/// For calls that return null and set `errno`.
fn made<T>(action: &str, object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| failed(action, io::Error::last_os_error()))
}

/// For calls that return an error number, or return -1 and set `errno`.
fn check(action: &str, result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        ..0 => Err(failed(action, io::Error::last_os_error())),
        _ => Err(failed(action, io::Error::from_raw_os_error(result))),
    }
}

fn set_nonblocking(fd: c_int) -> io::Result<()> {
    // SAFETY: this command takes an integer, and touches no memory.
    check("configure an RDMA channel", unsafe { libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK) })
}
