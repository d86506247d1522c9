//! What a volume is.

use hazel_core::{Protection, VolumeId};

/// What a volume is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VolumeSpec {
    /// Its ID.
    pub id: VolumeId,
    /// Its size.
    pub sectors: u64,
    /// With [`Protection::None`], the store ignores seals and overwrites sectors in place. With
    /// [`Protection::Integrity`], a flush does not wait for the anchor, and on the `inline` layout sectors are
    /// overwritten in place too.
    pub protection: Protection,
}
