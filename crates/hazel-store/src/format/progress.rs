//! The progress block, in which a disk names its last anchored checkpoint.
//!
//! The anchor shows when a disk is old. This shows when the anchor is: its checkpoint may still look whole, while
//! the journal that led on from there has been overwritten.

use hazel_core::SECTOR_SIZE;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::anchor::AnchorState;
use super::{Keys, Mac, VERSION};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Progress {
    pub(crate) epoch: u64,
    position: u64,
    repeats: u16,
    pub(crate) root: Mac,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Block {
    mac: Mac,
    version: U32,
    epoch: U64,
    position: U64,
    repeats: U16,
    root: Mac,
    reserved: [u8; SECTOR_SIZE - 54],
}

impl Progress {
    pub(crate) fn of(AnchorState { epoch, checkpoint, .. }: &AnchorState) -> Self {
        let (position, repeats) = (checkpoint.replay_from.position, checkpoint.repeats);
        Self { epoch: *epoch, position, repeats, root: checkpoint.root }
    }

    /// Sorts checkpoints from old to new.
    pub(crate) fn order(self) -> impl Ord {
        (self.epoch, self.position, self.repeats)
    }

    pub(crate) fn encode(self, keys: &Keys) -> [u8; SECTOR_SIZE] {
        let mut block: [u8; SECTOR_SIZE] = zerocopy::transmute!(Block {
            mac: Mac::default(),
            version: VERSION.into(),
            epoch: self.epoch.into(),
            position: self.position.into(),
            repeats: self.repeats.into(),
            root: self.root,
            reserved: [0; _],
        });
        keys.progress.sign(&mut block);
        block
    }

    pub(crate) fn check(keys: &Keys, bytes: &[u8; SECTOR_SIZE]) -> Option<Self> {
        let block: &Block = zerocopy::transmute_ref!(bytes);
        (keys.progress.verify(bytes) && block.version == VERSION).then(|| Self {
            epoch: block.epoch.get(),
            position: block.position.get(),
            repeats: block.repeats.get(),
            root: block.root,
        })
    }
}
