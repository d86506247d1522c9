//! TLS 1.3 with pre-shared keys, as the NVMe/TCP standard has it. No I/O.

mod hello;
mod key;
mod session;

pub use self::key::{BadPsk, Psk, TlsKey};
pub(crate) use self::session::{Peer, Session, TlsError, prepare};

/// Whether a connection that starts with these bytes speaks TLS. An NVMe/TCP one starts with a zero.
pub(crate) fn starts_handshake(first_bytes: &[u8]) -> bool {
    const HANDSHAKE_RECORD: u8 = 22;
    first_bytes.first() == Some(&HANDSHAKE_RECORD)
}
