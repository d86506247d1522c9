//! What the anchor holds: the little that is needed to tell whether the disk is the latest one.

use hazel_core::{DeviceId, Key};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};
use zeroize::Zeroizing;

use super::geometry::Slot;
use super::journal::Point;
use super::{Mac, VERSION};
use crate::OpenError;

const MAGIC: [u8; 8] = *b"HazelAnc";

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

/// What an anchor says, without its secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AnchorSummary {
    /// Its disk.
    pub device: DeviceId,
    /// Rises at every start.
    pub epoch: u64,
    /// The journal position of the last flush. It never falls within an epoch.
    pub position: u64,
    /// Its record of salvages.
    pub salvages: Salvages,
}

impl AnchorSummary {
    /// Reads an anchor's bytes.
    pub fn of(bytes: &[u8]) -> Result<Self, OpenError> {
        let AnchorState { device, epoch, flushed, salvages, .. } = AnchorState::decode(bytes)?;
        Ok(Self { device, epoch, position: flushed.position, salvages })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    pub(crate) root: Mac,
    /// Where its directory is.
    pub(crate) slot: Slot,
    /// It holds every record before this point, and perhaps some after it.
    pub(crate) replay_from: Point,
    /// How many different checkpoints came before it at that point, as changes to the table of volumes do.
    pub(crate) repeats: u16,
}

impl Checkpoint {
    /// The one after this.
    pub(crate) fn next(self, root: Mac, slot: Slot, replay_from: Point) -> Self {
        let repeats = match replay_from.position == self.replay_from.position {
            true => self.repeats.saturating_add((root != self.root).into()),
            false => 0,
        };
        Self { root, slot, replay_from, repeats }
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Preamble {
    magic: [u8; 8],
    version: U32,
}

/// The secret follows, so that it is never copied onto the stack with the rest.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Fields {
    slot: u8,
    repeats: U16,
    reserved: u8,
    device: [u8; 16],
    epoch: U64,
    root: Mac,
    replay_position: U64,
    replay_chain: Mac,
    flushed_position: U64,
    flushed_chain: Mac,
    salvages: U64,
    last_salvage: U64,
}

impl AnchorState {
    pub(crate) fn encode(&self) -> Zeroizing<Vec<u8>> {
        let preamble = Preamble { magic: MAGIC, version: VERSION.into() };
        let fields = Fields {
            slot: self.checkpoint.slot as u8,
            repeats: self.checkpoint.repeats.into(),
            reserved: 0,
            device: self.device.to_bytes(),
            epoch: self.epoch.into(),
            root: self.checkpoint.root,
            replay_position: self.checkpoint.replay_from.position.into(),
            replay_chain: self.checkpoint.replay_from.chain,
            flushed_position: self.flushed.position.into(),
            flushed_chain: self.flushed.chain,
            salvages: self.salvages.count.into(),
            last_salvage: self.salvages.last.into(),
        };
        Zeroizing::new([preamble.as_bytes(), fields.as_bytes(), self.secret.expose()].concat())
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, OpenError> {
        let (preamble, rest) = Preamble::ref_from_prefix(bytes).map_err(|_| OpenError::NotAnAnchor)?;
        if preamble.magic != MAGIC {
            return Err(OpenError::NotAnAnchor);
        }
        if preamble.version != VERSION {
            return Err(OpenError::UnknownFormat { what: "anchor", version: preamble.version.get() });
        }
        Self::decode_fields(rest).ok_or(OpenError::NotAnAnchor)
    }

    fn decode_fields(bytes: &[u8]) -> Option<Self> {
        let (fields, secret) = Fields::ref_from_prefix(bytes).ok()?;
        Some(Self {
            device: DeviceId::from_bytes(fields.device),
            secret: Key::from_bytes(secret.try_into().ok()?),
            epoch: fields.epoch.get(),
            checkpoint: Checkpoint {
                root: fields.root,
                repeats: fields.repeats.get(),
                slot: Slot::from_code(fields.slot)?,
                replay_from: Point { position: fields.replay_position.get(), chain: fields.replay_chain },
            },
            flushed: Point { position: fields.flushed_position.get(), chain: fields.flushed_chain },
            salvages: Salvages { count: fields.salvages.get(), last: fields.last_salvage.get() },
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_round_trips_and_names_a_newer_version(macs: [Mac; 4], numbers: [u64; 3], cut in 0..152usize) {
            let state = AnchorState {
                device: DeviceId::from_bytes(macs[0]),
                secret: Key::from_bytes(&[5; 32]),
                epoch: numbers[0],
                checkpoint: Checkpoint {
                    root: macs[1],
                    slot: Slot::B, repeats: 7,
                    replay_from: Point { position: numbers[1], chain: macs[2] },
                },
                flushed: Point { position: numbers[2], chain: macs[3] },
                salvages: Salvages { count: numbers[1], last: numbers[0] },
            };
            let mut bytes = state.encode();
            prop_assert_eq!(AnchorState::decode(&bytes).unwrap(), state);
            prop_assert!(matches!(AnchorState::decode(&bytes[..cut]), Err(OpenError::NotAnAnchor)));
            bytes[8] = 2;
            let newer = matches!(AnchorState::decode(&bytes), Err(OpenError::UnknownFormat { version: 2, .. }));
            prop_assert!(newer);
        }
    }
}
