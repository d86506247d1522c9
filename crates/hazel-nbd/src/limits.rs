//! What a server lets its clients take.

use std::time::Duration;

use crate::ServerError;

/// The limits of a server. A client that passes one is refused or cut off, and the others are still served.
///
/// A client that is idle between requests may stay for ever, and holds an 8 KiB buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Open connections, over all listeners. Default 1024.
    pub connections: usize,
    /// Time from accepting a connection until it has chosen an export. Default 10 s.
    pub handshake_time: Duration,
    /// Time to finish a request's header once it has begun, and to deliver each 128 KiB of a write. Default 10 s.
    pub receive_time: Duration,
    /// Time for a client to take one batch of replies. Default 20 s.
    pub send_time: Duration,
    /// Memory that the requests of one connection hold, from their arrival until their replies are sent. Further
    /// requests, and the rest of a large one, wait. Default 8 MiB.
    ///
    /// A simple reply cannot report an error once it has begun, so without structured replies a read is held
    /// whole. A larger one than this, of up to 32 MiB, runs alone on its connection.
    pub connection_buffered_bytes: usize,
    /// The same over all connections, at least 64 MiB. Once half is taken, each connection gets one transfer at a
    /// time, so a few stalled clients cannot starve the rest. A connection may always hold 16 KiB, even past
    /// this. Default 128 MiB.
    pub buffered_bytes: usize,
    /// Who may change an export side by side. Default [`Writers::ManyIfLocal`].
    pub writers: Writers,
}

/// Which connections may change one export side by side. Any other is closed, rather than make a change after a
/// newer connection has made one, since it may be one that its client has given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writers {
    /// None.
    One,
    /// Those over loopback or a Unix socket, of which the kernel says when their clients have closed them.
    ManyIfLocal,
    /// All. The changes of a half-dead connection can then land on top of newer ones.
    Many,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 1024,
            handshake_time: Duration::from_secs(10),
            receive_time: Duration::from_secs(10),
            send_time: Duration::from_secs(20),
            connection_buffered_bytes: 8 << 20,
            buffered_bytes: 128 << 20,
            writers: Writers::ManyIfLocal,
        }
    }
}

impl Limits {
    pub(crate) fn check(&self) -> Result<(), ServerError> {
        let sane = |time| (Duration::from_millis(100)..=Duration::from_secs(86_400)).contains(&time);
        let times = [self.handshake_time, self.receive_time, self.send_time];
        let rules = [
            (self.connections > 0, "connections must be at least 1"),
            (times.into_iter().all(sane), "each time must be from 100 ms to one day"),
            (self.buffered_bytes >= 64 << 20, "buffered_bytes must be at least 64 MiB"),
        ];
        match rules.into_iter().find(|(kept, _)| !kept) {
            Some((_, rule)) => Err(ServerError::InvalidLimits(rule)),
            None => Ok(()),
        }
    }
}
