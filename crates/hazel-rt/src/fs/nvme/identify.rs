//! What a namespace and its controller say of themselves, with no I/O. The offsets are those of the NVMe base
//! and NVM command set specifications.

use super::BLOCK_SIZE;
use crate::ring::passthrough::IDENTIFY_LEN;

type Identify = [u8; IDENTIFY_LEN];

/// One way in which a namespace can be formatted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    /// What `nvme format --lbaf` calls it.
    pub index: u8,
    /// The bytes of data in a block.
    pub block_size: usize,
    /// The bytes of metadata beside them.
    pub metadata_size: usize,
}

/// A namespace, as it is formatted now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Its size.
    pub blocks: u64,
    /// How many of those hold anything. Many controllers count them all.
    pub used_blocks: u64,
    /// Its format.
    pub format: Format,
    /// All the formats that it offers.
    pub formats: Vec<Format>,
    /// Whether each block's metadata follows its data in one buffer.
    pub interleaved: bool,
    /// Whether it can keep metadata in a buffer of its own.
    pub offers_separate: bool,
    /// Whether the controller uses part of the metadata for protection information.
    pub has_protection_information: bool,
    pub(super) can_deallocate: bool,
    pub(super) can_write_zeroes: bool,
    /// The most bytes in one command.
    pub(super) transfer_limit: usize,
    is_qemu: bool,
}

impl Identity {
    /// Returns `None` if the format in use is not one that it offers, as for a namespace that is not active.
    pub(super) fn parse(namespace: &Identify, controller: &Identify) -> Option<Self> {
        let (format_count, flbas, capabilities, protection) =
            (namespace[25], namespace[26], namespace[27], namespace[29]);
        let format = |(index, entry): (u8, &[u8; 4])| {
            let metadata_size = u16::from_le_bytes([entry[0], entry[1]]).into();
            // An exponent of zero marks a format that is not available.
            (9..=24).contains(&entry[2]).then(|| Format { index, block_size: 1 << entry[2], metadata_size })
        };
        let formats: Vec<_> =
            (0..=format_count).zip(namespace[128..384].as_chunks().0).filter_map(format).collect();
        let current = flbas & 0xF | if format_count >= 16 { flbas >> 1 & 0x30 } else { 0 };
        let (mdts, optional_commands) = (controller[77], controller[520]);
        Some(Self {
            blocks: u64::from_le_bytes(*namespace.first_chunk()?),
            used_blocks: u64::from_le_bytes(*namespace[16..].first_chunk()?),
            format: *formats.iter().find(|format| format.index == current)?,
            formats,
            interleaved: flbas & 0x10 != 0,
            offers_separate: capabilities & 2 != 0,
            has_protection_information: protection & 7 != 0,
            can_deallocate: optional_commands & 4 != 0,
            can_write_zeroes: optional_commands & 8 != 0,
            // It counts the controller's smallest pages, which have at least 4 KiB.
            transfer_limit: if (1..=16).contains(&mdts) { 4096 << mdts } else { usize::MAX },
            is_qemu: controller[24..].starts_with(b"QEMU NVMe Ctrl"),
        })
    }

    /// Whether a [`Namespace`](super::Namespace) can use it: blocks of 4096 bytes, whose metadata is the host's alone.
    pub fn is_usable(&self) -> bool {
        self.format.block_size == BLOCK_SIZE
            && !self.has_protection_information
            && self.blocks_at_once(usize::MAX) > 0
    }

    /// The bytes that each block takes in a command's data buffer, and in its metadata buffer.
    pub(super) fn strides(&self) -> (usize, usize) {
        let Format { block_size, metadata_size, .. } = self.format;
        if self.interleaved { (block_size + metadata_size, 0) } else { (block_size, metadata_size) }
    }

    /// How many blocks fit one command, if the kernel takes up to `kernel_limit` bytes.
    pub(super) fn blocks_at_once(&self, kernel_limit: usize) -> usize {
        let (data, metadata) = self.strides();
        // A metadata buffer must be contiguous in physical memory, which only a single page is sure to be.
        let by_metadata = 4096_usize.checked_div(metadata).unwrap_or(usize::MAX);
        (self.transfer_limit.min(kernel_limit) / data).min(by_metadata).min(64)
    }

    /// How many of `count` blocks to move in the next command. QEMU 7.2 silently drops part of the metadata
    /// if there are more than 512 bytes of it, and not a multiple of that.
    pub(super) fn safe_count(&self, count: usize) -> usize {
        let bytes = |count: usize| count * self.format.metadata_size;
        let is_safe =
            |&count: &usize| !self.is_qemu || bytes(count) < 512 || bytes(count).is_multiple_of(512);
        (1..=count).rfind(is_safe).unwrap_or(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With the formats that QEMU offers.
    fn identity(flbas: u8, mdts: u8, change: impl FnOnce(&mut Identify)) -> Option<Identity> {
        let (mut namespace, mut controller) = ([0; IDENTIFY_LEN], [0; IDENTIFY_LEN]);
        namespace[..3].copy_from_slice(&[0x0F, 0xFC, 0]);
        namespace[25..28].copy_from_slice(&[7, flbas, 3]);
        for index in 0..8 {
            namespace[128 + 4 * index..][..3].copy_from_slice(&[
                [0, 8, 16, 64][index % 4],
                0,
                [9, 12][index / 4],
            ]);
        }
        (controller[77], controller[520]) = (mdts, 0x5D);
        change(&mut namespace);
        Identity::parse(&namespace, &controller)
    }

    #[test]
    fn it_reads_the_format_and_the_optional_commands() {
        let found = identity(7, 7, |_| {}).unwrap();
        assert_eq!((found.blocks, found.formats.len()), (64_527, 8));
        assert_eq!(found.format, Format { index: 7, block_size: 4096, metadata_size: 64 });
        assert!(found.is_usable() && found.can_deallocate && found.can_write_zeroes && found.offers_separate);
        assert_eq!(found.strides(), (4096, 64));
        assert_eq!(identity(0x17, 7, |_| {}).unwrap().strides(), (4160, 0));
    }

    #[test]
    fn a_command_fits_the_controller_the_kernel_and_one_page_of_metadata() {
        let at_once = |flbas, mdts, kernel| identity(flbas, mdts, |_| {}).unwrap().blocks_at_once(kernel);
        assert_eq!([at_once(7, 5, usize::MAX), at_once(0x17, 5, usize::MAX)], [32, 31]);
        assert_eq!([at_once(7, 0, usize::MAX), at_once(7, 255, 64 << 10)], [64, 16]);
        assert_eq!(identity(7, 0, |bytes| bytes[128 + 28] = 128).unwrap().blocks_at_once(usize::MAX), 32);
    }

    #[test]
    fn only_qemu_gets_its_metadata_in_multiples_of_512_bytes() {
        let other = identity(7, 7, |_| {}).unwrap();
        let qemu = Identity { is_qemu: true, ..other.clone() };
        assert_eq!([1, 7, 8, 10, 31].map(|count| other.safe_count(count)), [1, 7, 8, 10, 31]);
        assert_eq!([1, 7, 8, 10, 31].map(|count| qemu.safe_count(count)), [1, 7, 8, 8, 24]);
    }

    #[test]
    fn small_blocks_protection_information_and_huge_metadata_are_not_usable() {
        assert!(!identity(3, 7, |_| {}).unwrap().is_usable());
        assert!(!identity(7, 7, |bytes| bytes[29] = 1).unwrap().is_usable());
        assert!(!identity(7, 7, |bytes| bytes[128 + 29] = 0xFF).unwrap().is_usable());
    }

    #[test]
    fn the_high_bits_of_the_index_count_only_with_more_than_sixteen_formats() {
        let many = |bytes: &mut Identify| (bytes[25], bytes[128 + 4 * 17 + 2]) = (255, 12);
        assert_eq!(identity(0x21, 7, many).unwrap().format.index, 17);
        assert_eq!(identity(0x21, 7, |_| {}).unwrap().format.index, 1);
    }

    #[test]
    fn no_bytes_cause_a_panic() {
        assert_eq!(identity(8, 7, |_| {}), None);
        for fill in 0..=255 {
            let parsed = Identity::parse(&[fill; IDENTIFY_LEN], &[fill; IDENTIFY_LEN]);
            assert_eq!(parsed.map(|found| found.blocks_at_once(0)), (9..=24).contains(&fill).then_some(0));
        }
    }
}
