//! The two ways to keep sectors on a disk.

use std::fmt;

/// Where a disk keeps the tags of its sectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layout {
    /// In the set sectors. Any file or block device can do that.
    Plain,
    /// In the 64 bytes of metadata that the disk writes atomically with each sector.
    Inline,
}

impl Layout {
    /// Both of them.
    pub const ALL: [Self; 2] = [Self::Plain, Self::Inline];

    /// Data sectors in a set. Each is a whole number of the largest transfers.
    #[inline]
    pub const fn set_sectors(self) -> usize {
        match self {
            Self::Plain => 96,
            Self::Inline => 224,
        }
    }

    /// The byte that stands for this layout on disks and links.
    pub const fn code(self) -> u8 {
        match self {
            Self::Plain => 1,
            Self::Inline => 2,
        }
    }

    /// The reverse of [`code`](Self::code).
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|layout| layout.code() == code)
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Plain => "plain",
            Self::Inline => "inline",
        })
    }
}
