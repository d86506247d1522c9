//! What a queue pair tells its owner.

use hazel_buf::Buf;

/// What has happened on a connection. Neither the device nor the peer can change the bytes any more.
#[derive(Debug)]
pub enum Event<'a> {
    /// A message came. If it ended an exposure, that was reported first.
    Received(&'a [u8]),
    /// The oldest message, and all work before it, has reached the peer.
    Sent,
    /// The oldest [read](Batch::read) has all its bytes.
    Read(Buf),
    /// So has the oldest [fetch](Batch::fetch).
    Fetched(&'a [u8]),
    /// An [exposure](Batch::expose) has ended.
    Withdrawn {
        /// Its slot, which is free again.
        slot: usize,
        /// What it holds. The peer need not have written all of it, or any.
        bytes: &'a [u8],
    },
}
