//! Disks of format 1, which the store of release 0.1.0 wrote. They are never made again. The simulator uses them too.
//!
//! Each file is gzipped, and its numbers are little-endian `u64`s: the disk's length, the anchor with its length
//! before it, a count of blocks, each block's number, length and bytes, and then a volume, a sector and its value for
//! each sector that was written. The three volumes have `freshness`, `integrity` and no protection. A sector's data is
//! its value over and over, and its seal has that as the counter and as the tag. Volume `n` has an ID of bytes `n + 1`.

use std::collections::BTreeMap;
use std::io::Read;

use hazel_core::Layout;

/// How the release left a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Stopped,
    Killed,
    /// A device with no room left.
    Full,
}

impl Ending {
    pub(crate) const ALL: [Self; 3] = [Self::Stopped, Self::Killed, Self::Full];
}

pub(crate) struct OldDisk {
    pub(crate) layout: Layout,
    pub(crate) length: u64,
    pub(crate) is_full: bool,
    pub(crate) anchor: Vec<u8>,
    /// A block that was written with metadata has that at its end.
    pub(crate) blocks: BTreeMap<u64, Vec<u8>>,
    pub(crate) values: Vec<[u64; 3]>,
}

fn number(bytes: &mut &[u8]) -> u64 {
    u64::from_le_bytes(bytes.split_off(..8).and_then(|it| it.try_into().ok()).expect("the file is whole"))
}

fn counted(bytes: &mut &[u8]) -> Vec<u8> {
    let len = usize::try_from(number(bytes)).ok();
    len.and_then(|len| bytes.split_off(..len)).expect("the file is whole").into()
}

impl OldDisk {
    pub(crate) fn load(layout: Layout, ending: Ending) -> Self {
        let packed: &[u8] = match (layout, ending) {
            (Layout::Plain, Ending::Stopped) => include_bytes!("format-1/plain-stopped.gz"),
            (Layout::Plain, Ending::Killed) => include_bytes!("format-1/plain-killed.gz"),
            (Layout::Plain, Ending::Full) => include_bytes!("format-1/plain-full.gz"),
            (Layout::Inline, Ending::Stopped) => include_bytes!("format-1/inline-stopped.gz"),
            (Layout::Inline, Ending::Killed) => include_bytes!("format-1/inline-killed.gz"),
            (Layout::Inline, Ending::Full) => include_bytes!("format-1/inline-full.gz"),
        };
        let mut unpacked = Vec::new();
        flate2::read::GzDecoder::new(packed).read_to_end(&mut unpacked).expect("the file is whole");
        let bytes = &mut &unpacked[..];
        let (length, anchor) = (number(bytes), counted(bytes));
        let blocks = (0..number(bytes)).map(|_| (number(bytes), counted(bytes))).collect();
        let values: Vec<_> = (0..bytes.len() / 24).map(|_| [(); 3].map(|()| number(bytes))).collect();
        assert!(!values.is_empty());
        Self { layout, length, is_full: ending == Ending::Full, anchor, blocks, values }
    }
}
