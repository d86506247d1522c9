//! `replay-log LOG IMAGE SEED` makes IMAGE what a power cut could have left of the device that `dm-log-writes` logged.
//!
//! It stops at a random entry after the first mark, and leaves out some of the writes since the last flush. It prints the
//! last mark that it has passed. The log's format is in Linux's `drivers/md/dm-log-writes.c`.

use std::error::Error;
use std::fs::{self, OpenOptions};
use std::os::unix::fs::FileExt;

const MAGIC: u64 = 0x6a_7366_7773_6872;
const FLUSH: usize = 1;
const FUA: usize = 2;
const DISCARD: usize = 4;
const MARK: usize = 8;

struct Entry<'a> {
    offset: usize,
    flags: usize,
    /// What was written, or a mark's name.
    data: &'a [u8],
}

/// The first four little-endian words.
fn words(bytes: &[u8]) -> [usize; 4] {
    std::array::from_fn(|index| usize::from_le_bytes(bytes.as_chunks().0[index]))
}

fn entries(log: &[u8]) -> Vec<Entry<'_>> {
    let [magic, _version, count, sector_size] = words(log);
    assert_eq!(magic as u64, MAGIC, "it is no log");
    let sector_size = sector_size & 0xffff_ffff;
    let mut rest = &log[sector_size..];
    let next = |_| {
        let head = rest.split_off(..sector_size).expect("the log is whole");
        let [sector, sectors, flags, name_len] = words(head);
        let data = match flags & (DISCARD | MARK) {
            0 => rest.split_off(..sectors * sector_size).expect("the log is whole"),
            _ => &head[size_of::<[usize; 4]>()..][..name_len],
        };
        Entry { offset: sector * sector_size, flags, data }
    };
    (0..count).map(next).collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, log, image, seed] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: replay-log LOG IMAGE SEED".into());
    };
    let (log, mut random) = (fs::read(log)?, fastrand::Rng::with_seed(seed.parse()?));
    let (all, is_mark) = (entries(&log), |entry: &Entry| entry.flags & MARK != 0);
    let first_mark = all.iter().position(is_mark).ok_or("the log has no mark")?;
    let passed = &all[..=random.usize(first_mark..all.len())];
    let flushed = passed.iter().rposition(|entry| entry.flags & FLUSH != 0).unwrap_or(0);
    let image = OpenOptions::new().write(true).open(image)?;
    for (index, entry) in passed.iter().enumerate().filter(|(_, entry)| !is_mark(entry)) {
        if index < flushed || entry.flags & FUA != 0 || random.bool() {
            image.write_all_at(entry.data, entry.offset as u64)?;
        }
    }
    let mark = passed.iter().rfind(|entry| is_mark(entry)).map(|entry| entry.data).unwrap_or_default();
    println!("{}", String::from_utf8_lossy(mark));
    Ok(())
}
