//! Files as an adversary sees them. Holes are skipped, so that sparse disks are cheap to look at.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::unistd::{Whence, lseek};

use crate::SECTOR;

const BLOCK: u64 = SECTOR as u64;

/// The bytes of one block of a disk.
pub type Block = Vec<u8>;

/// Ciphertext has about 16 zero bytes in a block, and metadata many more, unless it is full of hashes or records.
pub fn is_ciphertext(block: &Block) -> bool {
    let (is_of_tree, is_of_journal) = (block.starts_with(b"Hazel"), block[48..52] == [2, 0, 0, 0]);
    !is_of_tree && !is_of_journal && block.iter().filter(|&&byte| byte == 0).nth(60).is_none()
}

/// A file of 4096-byte blocks.
pub struct Disk(PathBuf);

impl Disk {
    /// The file at `path`.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// Its path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The bytes that it takes on its file system.
    pub fn allocated(&self) -> u64 {
        self.0.metadata().expect("the disk exists").blocks() * 512
    }

    /// Every block that is not all zeroes, by number. A last, partial one is filled up with zeroes.
    pub fn blocks(&self) -> BTreeMap<u64, Block> {
        let file = File::open(&self.0).expect("the disk exists");
        let seek = |offset: u64, whence| lseek(&file, offset.cast_signed(), whence).map(i64::cast_unsigned);
        let (mut blocks, mut next) = (BTreeMap::new(), 0);
        while let Ok(start) = seek(next * BLOCK, Whence::SeekData) {
            next =
                seek(start, Whence::SeekHole).expect("a file ends with a hole").div_ceil(BLOCK).max(next + 1);
            for number in start / BLOCK..next {
                let mut block = vec![0; SECTOR];
                file.read_at(&mut block, number * BLOCK).expect("a readable disk");
                if block != [0; SECTOR] {
                    blocks.insert(number, block);
                }
            }
        }
        blocks
    }

    /// The blocks that hold ciphertext, current or not.
    pub fn ciphertext(&self) -> BTreeMap<u64, Block> {
        self.blocks().into_iter().filter(|(_, block)| is_ciphertext(block)).collect()
    }

    /// The ciphertext that `write` brings, in the order of its blocks.
    pub fn written_by(&self, write: impl FnOnce()) -> Vec<(u64, Block)> {
        let before = self.ciphertext();
        write();
        self.ciphertext().into_iter().filter(|(number, block)| before.get(number) != Some(block)).collect()
    }

    /// Overwrites a block. Linux writes it back before it lets direct I/O touch it.
    pub fn put(&self, number: u64, block: &[u8]) {
        let file = OpenOptions::new().write(true).open(&self.0).expect("the disk exists");
        file.write_all_at(block, number * BLOCK).expect("a writable disk");
    }

    /// Puts back what [`blocks`](Self::blocks) gave earlier, in place, and zeroes all other blocks.
    pub fn restore(&self, old: &BTreeMap<u64, Block>) {
        let (file, now) =
            (OpenOptions::new().write(true).open(&self.0).expect("the disk exists"), self.blocks());
        for number in now.keys().chain(old.keys()).filter(|number| now.get(number) != old.get(number)) {
            let block = old.get(number).map_or(&[0; SECTOR][..], Vec::as_slice);
            file.write_all_at(block, number * BLOCK).expect("a writable disk");
        }
    }
}

/// The names, modes and contents of everything under a directory.
pub struct Snapshot(BTreeMap<PathBuf, Entry>);

#[derive(PartialEq)]
struct Entry {
    mode: u32,
    /// A file's length and blocks.
    content: Option<(u64, BTreeMap<u64, Block>)>,
}

impl Snapshot {
    /// Reads all of `root`.
    pub fn of(root: &Path) -> Self {
        let (mut entries, mut paths) = (BTreeMap::new(), vec![root.to_owned()]);
        while let Some(path) = paths.pop() {
            let metadata = path.symlink_metadata().expect("the path exists");
            if metadata.is_dir() {
                paths.extend(
                    fs::read_dir(&path).expect("a directory").map(|entry| entry.expect("an entry").path()),
                );
            }
            let content = metadata.is_file().then(|| (metadata.len(), Disk::at(&path).blocks()));
            entries.insert(path, Entry { mode: metadata.mode(), content });
        }
        Self(entries)
    }

    /// The paths that were made, removed or changed.
    pub fn differences(&self, other: &Self) -> BTreeSet<PathBuf> {
        let paths = self.0.keys().chain(other.0.keys());
        paths.filter(|&path| self.0.get(path) != other.0.get(path)).cloned().collect()
    }
}
