//! What the anchor holds: the little that is needed to tell whether the disk is the latest one.

use hazel_core::{DeviceId, Key};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};
use zeroize::Zeroizing;

use super::journal::Point;
use super::tree::Pointer;
use super::{Mac, VERSION, take};
use crate::OpenError;

pub(crate) const MAGIC: [u8; 8] = *b"HazelAnc";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct AnchorState {
    pub(crate) device: DeviceId,
    pub(crate) secret: Key,
    /// Raised at every start, so that no journal block of an earlier run fits the chain.
    pub(crate) epoch: u64,
    pub(crate) checkpoint: Checkpoint,
    /// Every record before this point is on the disk, along with its data.
    pub(crate) flushed: Point,
    pub(crate) salvages: Salvages,
}

/// The permanent record that an operator gave up a disk's freshness.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Salvages {
    /// How often.
    pub count: u64,
    /// When last, in seconds since 1970.
    pub last: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    /// Counts checkpoints since the disk was formatted.
    pub(crate) sequence: u64,
    /// A disk that was never opened has none.
    pub(crate) root: Pointer,
    /// It holds exactly the records before this point.
    pub(crate) replay_from: Point,
}

/// The secret follows, so that it is never copied onto the stack with the rest.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Fields {
    device: [u8; 16],
    epoch: U64,
    sequence: U64,
    root: Pointer,
    replay_position: U64,
    replay_chain: Mac,
    flushed_position: U64,
    flushed_chain: Mac,
    salvages: U64,
    last_salvage: U64,
}

/// An anchor's version, and the bytes after that.
pub(crate) fn version_of(mut bytes: &[u8]) -> Result<(u32, &[u8]), OpenError> {
    let version =
        take(&mut bytes).filter(|magic| *magic == MAGIC).and_then(|_: [u8; 8]| take::<U32>(&mut bytes));
    Ok((version.ok_or(OpenError::NotAnAnchor)?.get(), bytes))
}

impl AnchorState {
    pub(crate) fn encode(&self) -> Zeroizing<Vec<u8>> {
        let fields = Fields {
            device: self.device.to_bytes(),
            epoch: self.epoch.into(),
            sequence: self.checkpoint.sequence.into(),
            root: self.checkpoint.root,
            replay_position: self.checkpoint.replay_from.position.into(),
            replay_chain: self.checkpoint.replay_from.chain,
            flushed_position: self.flushed.position.into(),
            flushed_chain: self.flushed.chain,
            salvages: self.salvages.count.into(),
            last_salvage: self.salvages.last.into(),
        };
        Zeroizing::new([&MAGIC[..], &VERSION.to_le_bytes(), fields.as_bytes(), self.secret.expose()].concat())
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, OpenError> {
        match version_of(bytes)? {
            (VERSION, rest) => Self::decode_fields(rest).ok_or(OpenError::NotAnAnchor),
            (version, _) => Err(OpenError::UnknownFormat { what: "anchor", version }),
        }
    }

    fn decode_fields(bytes: &[u8]) -> Option<Self> {
        let (fields, secret) = Fields::ref_from_prefix(bytes).ok()?;
        Some(Self {
            device: DeviceId::from_bytes(fields.device),
            secret: Key::from_bytes(secret.try_into().ok()?),
            epoch: fields.epoch.get(),
            checkpoint: Checkpoint {
                sequence: fields.sequence.get(),
                root: fields.root,
                replay_from: Point { position: fields.replay_position.get(), chain: fields.replay_chain },
            },
            flushed: Point { position: fields.flushed_position.get(), chain: fields.flushed_chain },
            salvages: Salvages { count: fields.salvages.get(), last: fields.last_salvage.get() },
        })
    }
}
