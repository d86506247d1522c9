//! Tells from an image's first and last bytes whether it is raw, and what its contents need of a volume. No I/O.

/// Enough to reach a partition that starts at sector 2048, whichever size the sectors have.
pub(super) const HEAD_LEN: usize = 9 << 20;
pub(super) const TAIL_LEN: u64 = 512;

/// What an image is, if it is not raw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Wrapping {
    pub(super) name: &'static str,
    pub(super) remedy: Remedy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Remedy {
    /// With `qemu-img`, which has this name for the format.
    Convert(&'static str),
    /// With this command, which writes to standard output.
    Decompress(&'static str),
    /// With this command, which makes files.
    Extract(&'static str),
}

/// Each signature with its offset.
const WRAPPINGS: &[(usize, &[u8], &str, Remedy)] = &[
    (0, b"QFI\xfb\0\0\0\x01", "a qcow image", Remedy::Convert("qcow")),
    (0, b"QFI\xfb", "a qcow2 image", Remedy::Convert("qcow2")),
    (0, b"QED\0", "a QED image", Remedy::Convert("qed")),
    (0, b"KDMV", "a VMDK image", Remedy::Convert("vmdk")),
    (0, b"COWD", "a VMDK image", Remedy::Convert("vmdk")),
    (0, b"# Disk DescriptorFile", "a VMDK descriptor", Remedy::Convert("vmdk")),
    (64, b"\x7f\x10\xda\xbe", "a VDI image", Remedy::Convert("vdi")),
    (0, b"vhdxfile", "a VHDX image", Remedy::Convert("vhdx")),
    (0, b"conectix", "a VHD image", Remedy::Convert("vpc")),
    (0, b"WithoutFreeSpace", "a Parallels image", Remedy::Convert("parallels")),
    (0, b"WithouFreSpacExt", "a Parallels image", Remedy::Convert("parallels")),
    (0, b"\x1f\x8b\x08", "compressed with gzip", Remedy::Decompress("gzip -dc")),
    (0, b"\xfd7zXZ\0", "compressed with xz", Remedy::Decompress("xz -dc")),
    (0, b"\x28\xb5\x2f\xfd", "compressed with zstd", Remedy::Decompress("zstd -dc")),
    (0, b"\x50\x2a\x4d\x18", "compressed with zstd", Remedy::Decompress("zstd -dc")),
    (4, b"1AY&SY", "compressed with bzip2", Remedy::Decompress("bzip2 -dc")),
    (0, b"\x04\x22\x4d\x18", "compressed with lz4", Remedy::Decompress("lz4 -dc")),
    (0, b"LZIP\x01", "compressed with lzip", Remedy::Decompress("lzip -dc")),
    (0, b"\x89LZO\0", "compressed with lzop", Remedy::Decompress("lzop -dc")),
    (0, b"PK\x03\x04", "a zip archive", Remedy::Extract("unzip")),
    (0, b"7z\xbc\xaf\x27\x1c", "a 7z archive", Remedy::Extract("7z x")),
    (257, b"ustar", "a tar or OVA archive", Remedy::Extract("tar -xSf")),
];
const FOOTERS: &[(usize, &[u8], &str, Remedy)] = &[
    (0, b"conectix", "a VHD image", Remedy::Convert("vpc")),
    (0, b"koly\0\0\0\x04", "a DMG image", Remedy::Convert("dmg")),
];

pub(super) fn wrapping(head: &[u8], tail: &[u8]) -> Option<Wrapping> {
    [(head, WRAPPINGS), (tail, FOOTERS)].into_iter().find_map(|(bytes, signatures)| {
        let &(.., name, remedy) = signatures.iter().find(|(at, signature, ..)| has(bytes, *at, signature))?;
        Some(Wrapping { name, remedy })
    })
}

/// The partition table or file system at the start of a raw image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Contents {
    pub(super) name: &'static str,
    /// The only size of sector, 512 or 4096, with which Linux can use it, if there is just one.
    pub(super) sector_size: Option<usize>,
    /// An image that is shorter has been cut short.
    pub(super) least_len: u64,
}

/// `len` is the image's, if that is known.
pub(super) fn contents(head: &[u8], len: Option<u64>) -> Option<Contents> {
    // Some file systems end their first sector as an MBR does.
    gpt(head).or_else(|| boot_sector(head)).or_else(|| mbr(head, len)).or_else(|| superblock(head))
}

fn gpt(head: &[u8]) -> Option<Contents> {
    let sector = [512, 4096]
        .into_iter()
        .find(|&at| has(head, at, b"EFI PART") && little(head, at + 24, 8) == Some(1))?;
    let field = |at, len| usize::try_from(little(head, sector + at, len)?).ok();
    let table = head.get(field(72, 8)?.saturating_mul(sector)..).unwrap_or_default();
    let entries = table.chunks_exact(field(84, 4)?.max(128)).take(field(80, 4)?);
    let last = entries.filter(|entry| entry[..16] != [0; 16]).filter_map(|entry| little(entry, 40, 8)).max();
    let least_len = last.map_or(0, |last| last.saturating_add(1).saturating_mul(sector as u64));
    Some(Contents { name: "GPT", sector_size: Some(sector), least_len })
}

/// An MBR does not say what its sectors are. They have 512 bytes, unless the first partition shows otherwise.
fn mbr(head: &[u8], len: Option<u64>) -> Option<Contents> {
    let entries = head.get(446..510)?.chunks(16);
    if !has(head, 510, b"\x55\xaa") || entries.clone().any(|entry| entry[0] & 0x7f != 0) {
        return None;
    }
    // The type 0xee only stands in for a GPT.
    let used = entries.filter(|entry| ![0, 0xee].contains(&entry[4]));
    let spans = used
        .filter_map(|entry| little(entry, 8, 4).zip(little(entry, 12, 4)))
        .filter(|(_, count)| *count > 0);
    let first = usize::try_from(spans.clone().map(|(start, _)| start).min()?).ok()?;
    let end = spans.map(|(start, count)| start + count).max()?;
    let starts_with_data = |sector: usize| {
        head.get(first.saturating_mul(sector)..)
            .is_some_and(|it| boot_sector(it).or_else(|| superblock(it)).is_some())
    };
    // Tools start the first partition at 1 MiB.
    let is_large = !starts_with_data(512)
        && (starts_with_data(4096) || first == 256)
        && len.is_none_or(|len| end * 4096 <= len);
    let sector = if is_large { 4096 } else { 512 };
    Some(Contents { name: "MBR partition table", sector_size: Some(sector), least_len: end * sector as u64 })
}

fn boot_sector(head: &[u8]) -> Option<Contents> {
    let (name, unit, units) = if has(head, 3, b"EXFAT   ") {
        ("exFAT file system", 1 << little(head, 108, 1)?.min(32), little(head, 72, 8)?)
    } else if has(head, 3, b"NTFS    ") {
        ("NTFS file system", little(head, 11, 2)?, little(head, 40, 8)?)
    } else if has(head, 54, b"FAT1") || has(head, 82, b"FAT32") {
        ("FAT file system", little(head, 11, 2)?, little(head, 19, 2)?.max(little(head, 32, 4)?))
    } else {
        return None;
    };
    Some(in_units(name, unit, unit.saturating_mul(units)))
}

fn superblock(head: &[u8]) -> Option<Contents> {
    if has(head, 0, b"XFSB") {
        Some(in_units(
            "XFS file system",
            big(head, 102, 2)?,
            big(head, 4, 4)?.saturating_mul(big(head, 8, 8)?),
        ))
    } else if has(head, 0, b"LUKS\xba\xbe") {
        let is_large = head
            .get(4096..16384)
            .is_some_and(|json| str::from_utf8(json).is_ok_and(|json| json.contains("\"sector_size\":4096")));
        Some(in_units("LUKS volume", if is_large { 4096 } else { 512 }, 0))
    } else if has(head, 1080, b"\x53\xef") && little(head, 1100, 4)? <= 1 {
        let block = 1024 << little(head, 1048, 4).filter(|&shift| shift <= 6)?;
        let high = if little(head, 1120, 4)? & 0x80 == 0 { 0 } else { little(head, 1360, 4)? };
        Some(in_units("ext file system", block, (high << 32 | little(head, 1028, 4)?).saturating_mul(block)))
    } else {
        None
    }
}

/// Something that reads and writes in units of this many bytes, which must be whole sectors.
fn in_units(name: &'static str, unit: u64, least_len: u64) -> Contents {
    Contents { name, sector_size: (unit < 4096).then_some(512), least_len }
}

fn has(bytes: &[u8], at: usize, signature: &[u8]) -> bool {
    bytes.get(at..).is_some_and(|rest| rest.starts_with(signature))
}

fn little(bytes: &[u8], at: usize, len: usize) -> Option<u64> {
    Some(bytes.get(at..at + len)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
}

fn big(bytes: &[u8], at: usize, len: usize) -> Option<u64> {
    Some(bytes.get(at..at + len)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_among_extreme_fields_or_at_the_very_end_causes_no_panic() {
        let gpt: &[u8] = b"EFI PART\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0";
        let signatures = [
            (512, gpt),
            (4096, gpt),
            (510, b"\x55\xaa"),
            (3, b"EXFAT   "),
            (3, b"NTFS    "),
            (82, b"FAT32"),
            (0, b"XFSB"),
            (0, b"LUKS\xba\xbe"),
            (1080, b"\x53\xef"),
        ];
        for ((at, signature), fill) in
            signatures.into_iter().flat_map(|it| [0, 1, 0x80, 0xff].map(|fill| (it, fill)))
        {
            let mut head = vec![fill; 20_000];
            head[at..at + signature.len()].copy_from_slice(signature);
            let found = (at..at + 700).chain([head.len()]).filter_map(|len| contents(&head[..len], None));
            assert!(found.filter_map(|it| it.sector_size).all(|size| size == 512 || size == 4096));
        }
    }
}
