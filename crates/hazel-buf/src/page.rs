//! The unit that buffers are made of.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::ALIGNMENT;

/// Class `n` holds buffers of `2^n` pages. Larger ones go straight back to the allocator.
pub(crate) const CLASSES: usize = 9;

#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, align(4096))]
pub(crate) struct Page([u8; ALIGNMENT]);

impl Page {
    pub(crate) const ZERO: Self = Self([0; ALIGNMENT]);
}
