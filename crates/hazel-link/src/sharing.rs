//! How the sessions of many volumes share one NVMe controller.

use hazel_nvmf::Command;

/// The most I/O queues that one thread of a gateway opens to a disk. Up to this many volumes have one each.
pub const QUEUES_PER_THREAD: u16 = 4;
/// The commands that such a queue holds over TCP. Over RDMA each entry takes locked memory, so there it has those of one session.
pub const SHARED_QUEUE_DEPTH: u16 = 512;
/// The most of them that one session may have outstanding, unless that is more than half of the queue.
pub const SESSION_DEPTH: u16 = 128;
/// A longer command counts as one for each so many bytes, so that no session takes all the memory of the server's queue.
pub const BYTES_PER_SLOT: usize = 32 << 10;
/// The handshakes that a controller runs at once until one of them has shown a certificate, and from then on.
pub const HANDSHAKES: [usize; 2] = [4, 16];

/// Tells a controller's sessions apart. It is the SPSP field of the commands that carry a session's handshake.
pub type SessionNumber = u16;

/// One queue of one session, as a command's namespace ID names it.
///
/// No MAC covers that field. Each such queue has keys of its own, so a command that is sent to another fails its check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueName {
    /// Whose it is.
    pub session: SessionNumber,
    /// The number that its keys are derived from. It is not the ID of the NVMe queue that carries it.
    pub queue: u16,
}

impl QueueName {
    /// The one that a command is for.
    pub fn of(command: &Command) -> Self {
        let [session, queue]: [zerocopy::big_endian::U16; 2] =
            zerocopy::transmute!(command.namespace().to_be_bytes());
        Self { session: session.get(), queue: queue.get() }
    }

    /// Addresses a command to it.
    pub fn address(self, command: Command) -> Command {
        command.with_dword(1, u32::from(self.session) << 16 | u32::from(self.queue))
    }
}
