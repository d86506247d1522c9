//! The hop between `hazel-local` and `hazel-remote`: NVMe over Fabrics with 64 bytes of metadata a sector, and
//! a MAC on every command and reply. Nothing here does I/O.
//!
//! Each volume has a session, and those on one disk [share](QueueName) an NVMe controller. A session starts with a TLS handshake carried by Security Send and Security
//! Receive, so it needs no second port and works over any transport. Inside that, a [`Hello`] names the volume
//! and a [`Welcome`] answers it. Each comes with its sender's evidence. The session's secret is exported from TLS, and is good for that volume alone.

mod client;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod greeting;
mod server;
mod sharing;
mod tunnel;
mod wire;

pub use client::{Broken, Client, Transport};
pub use greeting::{Hello, Hosts, Resume, SessionRefusal, VolumeFacts, Welcome, WriterName};
use hazel_nvmf::{Nqn, Uuid};
pub use server::{Server, Violation};
pub use sharing::{
    BYTES_PER_SLOT, HANDSHAKES, QUEUES_PER_THREAD, QueueName, SESSION_DEPTH, SHARED_QUEUE_DEPTH,
    SessionNumber,
};
pub use tunnel::{ClientTunnel, Greeting, ServerTunnel, TunnelError};
pub use wire::{METADATA_SIZE, Round, is_flush, round_of};

/// The SECP field of the commands that carry the handshake. It is a vendor-specific value, and another one means another release.
pub const SECURITY_PROTOCOL: u8 = 0xF1;
/// The most that one of those commands carries.
pub const SECURITY_CHUNK: usize = 8192;

/// The subsystem that serves the hop on a device. A session picks its volume in its [`Hello`].
pub fn subsystem(device: hazel_core::DeviceId) -> Nqn {
    Nqn::from_uuid(Uuid::from_bytes(device.to_bytes()))
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
