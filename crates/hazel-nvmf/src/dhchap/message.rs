//! The messages that Authentication Send and Authentication Receive carry.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// A message's protocol, and its number there.
pub(super) type Kind = [u8; 2];

pub(super) const NEGOTIATE: Kind = [0, 0x00];
pub(super) const CHALLENGE: Kind = [DHCHAP, 0x01];
pub(super) const REPLY: Kind = [DHCHAP, 0x02];
pub(super) const HOST_ACCEPTED: Kind = [DHCHAP, 0x03];
pub(super) const CONTROLLER_ACCEPTED: Kind = [DHCHAP, 0x04];
pub(super) const CONTROLLER_REFUSED: Kind = [0, 0xf0];
pub(super) const HOST_REFUSED: Kind = [0, 0xf1];

pub(super) const DHCHAP: u8 = 1;
/// The group ID that leaves Diffie-Hellman out.
pub(super) const NO_GROUP: u8 = 0;

/// The first byte of a refusal. The second is its cause, such as the two below.
pub(super) const FAILURE: u8 = 1;
pub(super) const WRONG_SECRET: u8 = 1;
pub(super) const MALFORMED: u8 = 6;

/// What every message starts with.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Header {
    pub(super) kind: Kind,
    reserved: [u8; 2],
    pub(super) transaction: U16,
}

pub(super) fn compose(kind: Kind, transaction: u16, parts: &[&[u8]]) -> Vec<u8> {
    let header = Header { kind, reserved: [0; 2], transaction: transaction.into() };
    [header.as_bytes(), &parts.concat()].concat()
}

/// The offers follow.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Negotiate {
    /// Whether TLS is to follow.
    pub(super) secure_channel: u8,
    pub(super) offers: u8,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Offer {
    pub(super) protocol: u8,
    pub(super) reserved: u8,
    pub(super) hash_count: u8,
    pub(super) group_count: u8,
    pub(super) hashes: [u8; 30],
    pub(super) groups: [u8; 30],
}

/// The challenge follows, and then the controller's public value.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Challenge {
    pub(super) hash_len: u8,
    pub(super) reserved: u8,
    pub(super) hash: u8,
    pub(super) group: u8,
    pub(super) public_len: U16,
    pub(super) sequence: U32,
}

/// The host's response follows, then its own challenge or zeroes, and then its public value.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Reply {
    pub(super) hash_len: u8,
    pub(super) reserved_7: u8,
    pub(super) has_challenge: u8,
    pub(super) reserved_9: u8,
    pub(super) public_len: U16,
    pub(super) sequence: U32,
}

/// The controller's response follows, if it was challenged.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct HostAccepted {
    pub(super) hash_len: u8,
    pub(super) reserved_7: u8,
    pub(super) has_response: u8,
    pub(super) reserved_9: [u8; 7],
}
