//! Connect, the controller's properties, and the discovery log.

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub(crate) const PROPERTY_SET: u8 = 0x00;
pub(crate) const CONNECT: u8 = 0x01;
pub(crate) const PROPERTY_GET: u8 = 0x04;
pub(crate) const AUTHENTICATION_SEND: u8 = 0x05;
pub(crate) const AUTHENTICATION_RECEIVE: u8 = 0x06;

/// The upper three bytes of dword 10 in those two.
pub(crate) const AUTHENTICATION_PROTOCOL: [u8; 3] = [1, 1, 0xe9];
/// In the result of a Connect.
pub(crate) const MUST_AUTHENTICATE: u64 = 1 << 17;

/// Asks for a new controller, in Connect and in the discovery log.
pub(crate) const ANY_CONTROLLER: u16 = 0xffff;
pub(crate) const ADMIN_QUEUE_DEPTH: u16 = 32;

pub(crate) mod property {
    pub(crate) const CAPABILITIES: u32 = 0x00;
    pub(crate) const VERSION: u32 = 0x08;
    pub(crate) const CONFIGURATION: u32 = 0x14;
    pub(crate) const STATUS: u32 = 0x1c;

    pub(crate) const CONFIGURATION_ENABLE: u32 = 1;
    pub(crate) const CONFIGURATION_SHUTDOWN: u32 = 3 << 14;
    pub(crate) const STATUS_READY: u32 = 1;
    pub(crate) const STATUS_FATAL: u32 = 1 << 1;
    pub(crate) const STATUS_SHUTDOWN: u32 = 3 << 2;
    pub(crate) const STATUS_SHUTDOWN_COMPLETE: u32 = 2 << 2;
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct ConnectData {
    pub(crate) host_id: [u8; 16],
    pub(crate) controller_id: U16,
    reserved_18: [u8; 238],
    pub(crate) subsystem_nqn: [u8; 256],
    pub(crate) host_nqn: [u8; 256],
    reserved_768: [u8; 256],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct DiscoveryHeader {
    pub(crate) generation: U64,
    pub(crate) records: U64,
    reserved_16: [u8; 1008],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct DiscoveryRecord {
    pub(crate) transport: u8,
    pub(crate) address_family: u8,
    pub(crate) subsystem_type: u8,
    pub(crate) requirements: u8,
    pub(crate) port_id: U16,
    pub(crate) controller_id: U16,
    pub(crate) admin_queue_depth: U16,
    reserved_10: [u8; 22],
    pub(crate) service: [u8; 32],
    reserved_64: [u8; 192],
    pub(crate) subsystem_nqn: [u8; 256],
    pub(crate) address: [u8; 256],
    pub(crate) transport_specific: [u8; 256],
}

impl DiscoveryRecord {
    pub(crate) const NVM_SUBSYSTEM: u8 = 2;
    /// In the two lowest bits of `requirements`.
    pub(crate) const SECURE_CHANNEL_REQUIRED: u8 = 1;
    /// In the first byte of `transport_specific`, for TCP.
    pub(crate) const TLS_1_3: u8 = 2;
}

const _: () = assert!(size_of::<ConnectData>() == 1024);
const _: () = assert!(size_of::<DiscoveryHeader>() == 1024 && size_of::<DiscoveryRecord>() == 1024);
