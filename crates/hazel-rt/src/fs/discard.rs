//! The discard request of a block device. Punching a hole there would write zeroes instead, or do nothing.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

const BLKDISCARD: libc::Ioctl = libc::_IO(0x12, 119);

pub(super) fn discard(device: &File, offset: u64, len: u64) -> io::Result<()> {
    let range = [offset, len];
    // SAFETY: the request reads two `u64` from the pointer, and keeps nothing.
    let result = unsafe { libc::ioctl(device.as_raw_fd(), BLKDISCARD, range.as_ptr()) };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}
