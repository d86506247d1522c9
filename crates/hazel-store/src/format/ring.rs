//! The ring, in which a disk names its last few anchored checkpoints.
//!
//! The anchor shows when a disk is old. This shows when the anchor is, and gives a salvage its roots.

use hazel_core::SECTOR_SIZE;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::anchor::AnchorState;
use super::tree::Pointer;
use super::{Block, Keys, Mac};

pub(crate) const SLOTS: u64 = 4;

/// Where the entry with this sequence number goes.
pub(crate) fn mirrors(sequence: u64) -> [u64; 2] {
    [320, 368].map(|start| start + sequence % SLOTS)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct RingEntry {
    pub(crate) sequence: U64,
    pub(crate) epoch: U64,
    /// Where replay starts.
    pub(crate) position: U64,
    pub(crate) root: Pointer,
}

const LEN: usize = size_of::<Mac>() + size_of::<RingEntry>();

impl RingEntry {
    pub(crate) fn of(AnchorState { epoch, checkpoint, .. }: &AnchorState) -> Self {
        let (sequence, position) = (checkpoint.sequence.into(), checkpoint.replay_from.position.into());
        Self { sequence, epoch: (*epoch).into(), position, root: checkpoint.root }
    }

    pub(crate) fn encode(self, keys: &Keys) -> Block {
        let mut block = [0; SECTOR_SIZE];
        block[size_of::<Mac>()..LEN].copy_from_slice(self.as_bytes());
        keys.ring.sign(&mut block[..LEN]);
        block
    }

    pub(crate) fn check(keys: &Keys, block: &Block) -> Option<Self> {
        Self::read_from_bytes(&block[size_of::<Mac>()..LEN]).ok().filter(|_| keys.ring.verify(&block[..LEN]))
    }
}
