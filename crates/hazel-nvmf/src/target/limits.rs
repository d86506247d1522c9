//! What a target lets its peers take.

use std::time::Duration;

use super::{BLOCK_SIZE, TargetError};
use crate::Transport;

/// The limits of a target. A peer that passes one is refused or cut off, and the others are still served.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Open connections, over all listeners. Each queue is one. Default 2048.
    pub connections: usize,
    /// Open RDMA connections from one address. Each takes memory on the device, and about 0.5 MiB of locked memory
    /// at the default depth. Default 512.
    pub rdma_connections_per_peer: usize,
    /// I/O queues of one controller. Default 64.
    pub io_queues: u16,
    /// Outstanding commands on one I/O queue, from 2 to 1024. Default 128.
    pub queue_depth: u16,
    /// Data bytes of one command, not counting metadata: a power of two from 8 KiB to 1 MiB. Default 128 KiB.
    pub transfer_bytes: usize,
    /// Data bytes that may come with an I/O command, not counting metadata: a multiple of 4096. A larger write
    /// waits a round trip to be asked for its data. Default 128 KiB. Over RDMA it is at most 4096.
    pub in_capsule_bytes: usize,
    /// Time from accepting a connection to its successful Connect, authentication included. Default 10 s.
    pub handshake_time: Duration,
    /// Time to finish a PDU once it has begun, and to deliver data once it is asked for. Default 10 s.
    pub receive_time: Duration,
    /// Time for a host to take one batch of replies. Default 20 s.
    pub send_time: Duration,
    /// The keep-alive timeout of a controller whose host asks for none. Default 120 s.
    pub idle_time: Duration,
    /// Memory that the commands of one queue hold, from their arrival until their replies are sent. Further
    /// commands wait in the socket. Default 8 MiB.
    pub queue_buffered_bytes: usize,
    /// The same over all queues. Once half is taken, each queue gets one large command at a time, so a few
    /// stalled hosts cannot starve the rest. A queue may always hold 16 KiB, even past this. Default 128 MiB.
    pub buffered_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 2048,
            rdma_connections_per_peer: 512,
            io_queues: 64,
            queue_depth: 128,
            transfer_bytes: 128 << 10,
            in_capsule_bytes: 128 << 10,
            handshake_time: Duration::from_secs(10),
            receive_time: Duration::from_secs(10),
            send_time: Duration::from_secs(20),
            idle_time: Duration::from_secs(120),
            queue_buffered_bytes: 8 << 20,
            buffered_bytes: 128 << 20,
        }
    }
}

impl Limits {
    pub(super) fn check(&self) -> Result<(), TargetError> {
        let transfer = self.transfer_bytes;
        let sane = |time| (Duration::from_millis(10)..=Duration::from_secs(86_400)).contains(&time);
        let times = [self.handshake_time, self.receive_time, self.send_time, self.idle_time];
        let rules = [
            (self.connections > 0, "connections must be at least 1"),
            (self.rdma_connections_per_peer > 0, "rdma_connections_per_peer must be at least 1"),
            ((1..=1024).contains(&self.io_queues), "io_queues must be from 1 to 1024"),
            ((2..=1024).contains(&self.queue_depth), "queue_depth must be from 2 to 1024"),
            (
                transfer.is_power_of_two() && (8 << 10..=1 << 20).contains(&transfer),
                "transfer_bytes must be a power of two from 8 KiB to 1 MiB",
            ),
            (self.in_capsule_bytes.is_multiple_of(BLOCK_SIZE), "in_capsule_bytes must be a multiple of 4096"),
            (times.into_iter().all(sane), "each time must be from 10 ms to one day"),
            (self.buffered_bytes / 16 >= transfer, "buffered_bytes must be at least 16 times transfer_bytes"),
        ];
        match rules.into_iter().find(|(kept, _)| !kept) {
            Some((_, rule)) => Err(TargetError::InvalidLimits(rule)),
            None => Ok(()),
        }
    }

    /// The most that one command moves, with `metadata_size` bytes after each block.
    pub(super) fn transfer_len(&self, metadata_size: usize) -> usize {
        self.transfer_bytes / BLOCK_SIZE * (BLOCK_SIZE + metadata_size)
    }

    /// The same for data in a capsule, whose size is advertised in units of 16 bytes.
    pub(super) fn in_capsule_len(&self, transport: Transport, metadata_size: usize) -> usize {
        let most = match transport {
            Transport::Tcp => self.transfer_bytes,
            // Every entry of a queue needs room for it, all the time.
            Transport::Rdma => BLOCK_SIZE,
        };
        let blocks = self.in_capsule_bytes.min(most) / BLOCK_SIZE;
        (blocks * (BLOCK_SIZE + metadata_size)).next_multiple_of(16)
    }
}
