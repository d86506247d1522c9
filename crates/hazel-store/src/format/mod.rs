//! The stored formats, with no I/O. All integers are little-endian.

pub(crate) mod anchor;
pub(crate) mod geometry;
pub(crate) mod header;
pub(crate) mod journal;
pub(crate) mod leaf_page;
pub(crate) mod ring;
pub(crate) mod set_sector;
pub(crate) mod stamp;
pub(crate) mod tree;

use hazel_core::{Key, SECTOR_SIZE};
use subtle::ConstantTimeEq;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The version of every format here. They change together, and the anchor's is checked first.
pub(crate) const VERSION: u32 = 2;

pub(crate) type Block = [u8; SECTOR_SIZE];

/// A 128-bit keyed hash.
pub(crate) type Mac = [u8; 16];

/// The number of a block, in 40 bits. Block 0 is the header's, so zero stands for none.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub(crate) struct Address([u8; 5]);

impl Address {
    pub(crate) const NONE: Self = Self([0; 5]);
    /// No disk is used beyond this many blocks, which is 4 PiB.
    pub(crate) const LIMIT: u64 = 1 << 40;

    #[inline]
    pub(crate) fn new(block: u64) -> Self {
        let [bytes @ .., _, _, _] = block.to_le_bytes();
        Self(bytes)
    }

    #[inline]
    pub(crate) fn block(self) -> Option<u64> {
        let [a, b, c, d, e] = self.0;
        Some(u64::from_le_bytes([a, b, c, d, e, 0, 0, 0])).filter(|&block| block != 0)
    }
}

/// Starts each block of the tree. Its parent holds its hash, so this is only for salvage and for whoever looks at a disk.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Heading {
    pub(crate) magic: [u8; 8],
    version: U32,
    pub(crate) volume: U32,
    /// Its number among its volume's blocks of that kind.
    pub(crate) index: U64,
    /// In a set sector, the journal position of the checkpoint that wrote it.
    pub(crate) position: U64,
    /// In a set sector, where the one before it was.
    pub(crate) previous: Address,
    /// In a set sector, says which snapshot its entries' flags compare it with.
    pub(crate) parent: U32,
    reserved: [u8; 23],
}

impl Heading {
    pub(crate) fn new(magic: [u8; 8], volume: u32, index: u64) -> Self {
        Self {
            magic,
            version: VERSION.into(),
            volume: volume.into(),
            index: index.into(),
            ..Self::new_zeroed()
        }
    }

    /// A block that starts with this and goes on with `parts`.
    pub(crate) fn block(&self, parts: &[&[u8]]) -> Box<Block> {
        let mut bytes = [&[self.as_bytes()], parts].concat().concat();
        bytes.resize(SECTOR_SIZE, 0);
        bytes.try_into().unwrap_or_else(|_| unreachable!("it has just been given that length"))
    }

    /// The heading of a block, and what follows it.
    pub(crate) fn split(block: &Block) -> (&Self, &[u8]) {
        Self::ref_from_prefix(block).unwrap_or_else(|_| unreachable!("a block is longer than its heading"))
    }
}

/// One key for each use of the anchor's secret, so that nothing made for one passes for another.
pub(crate) struct Keys {
    pub(crate) header: MacKey,
    pub(crate) journal: MacKey,
    pub(crate) restart: MacKey,
    pub(crate) tree: MacKey,
    pub(crate) stamp: MacKey,
    pub(crate) ring: MacKey,
    pub(crate) label: MacKey,
}

impl Keys {
    pub(crate) fn derive(secret: &Key) -> Self {
        let key = |purpose| MacKey::derive(secret, purpose);
        Self {
            header: key("header"),
            journal: key("records"),
            restart: key("restart"),
            tree: key("blocks"),
            stamp: key("runs"),
            ring: key("ring"),
            label: key("label"),
        }
    }
}

pub(crate) struct MacKey(pub(crate) Key);

impl MacKey {
    pub(crate) fn derive(secret: &Key, purpose: &str) -> Self {
        Self(secret.derive(&[b"hazel store ", purpose.as_bytes()]))
    }

    pub(crate) fn mac(&self, bytes: &[u8]) -> Mac {
        let hash = blake3::keyed_hash(self.0.expose(), bytes);
        std::array::from_fn(|index| hash.as_bytes()[index])
    }

    /// Puts the MAC of the rest of `bytes` in its first 16.
    pub(crate) fn sign(&self, bytes: &mut [u8]) -> Mac {
        let (slot, rest) = bytes.split_at_mut(size_of::<Mac>());
        let mac = self.mac(rest);
        slot.copy_from_slice(&mac);
        mac
    }

    /// Checks what [`sign`](Self::sign) made.
    pub(crate) fn verify(&self, bytes: &[u8]) -> bool {
        bytes.split_first_chunk().is_some_and(|(mac, rest): (&Mac, _)| self.mac(rest).ct_eq(mac).into())
    }
}

/// Reads a value from the start of `bytes`, and leaves the rest.
pub(crate) fn take<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
    let value;
    (value, *bytes) = T::read_from_prefix(bytes).ok()?;
    Some(value)
}
