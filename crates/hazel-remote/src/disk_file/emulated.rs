//! A file that emulates an SSD with 64 bytes of metadata a block, for tests and measurements.
//!
//! ```text
//! | mark | group 0 | group 1 | ...        group:  | a record for each block | 65,536 blocks |
//! ```
//!
//! Data takes the same path as in any file. Records go through the page cache, so that a block and its metadata
//! cost the device one I/O, as on such an SSD. While a block is being written, its record has both the old and the
//! new metadata, and the data says which counts. So a write is atomic if it fails or its process is killed, but
//! not in a power cut, which may keep the data and lose the record.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use hazel_buf::{Buf, SharedBuf};
use hazel_core::SECTOR_SIZE;
use hazel_store::Metadata;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::blocks::Blocks;

const MARK: &[u8] = b"Hazel: this file emulates an SSD with sectors of 4096+64 bytes, version 1\n";
const MARK_BLOCKS: u64 = 16;
const BLOCK: u64 = SECTOR_SIZE as u64;
const GROUP_DATA: u64 = 1 << 16;
const GROUP_RECORDS: u64 = GROUP_DATA * size_of::<Record>() as u64 / BLOCK;

/// Its size divides a page, since a kill can cut a write short only between pages.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    current: Metadata,
    /// Counts instead if `writing` is set and the data starts with `prefix`, which tells ciphertexts apart.
    next: Metadata,
    prefix: [u8; 16],
    writing: u8,
    reserved: [u8; 111],
}

impl Record {
    fn settled(current: Metadata) -> Self {
        Self { current, ..Self::new_zeroed() }
    }

    fn metadata(&self, data: &[u8]) -> Metadata {
        if self.writing != 0 && data.starts_with(&self.prefix) { self.next } else { self.current }
    }
}

/// Blocks of one group.
struct Run {
    /// Where they are in the file.
    data: Range<u64>,
    /// The offset of the first one's record.
    records: u64,
    /// Their places among the blocks that were asked for.
    within: Range<usize>,
}

impl Run {
    fn bytes(&self, base: usize) -> Range<usize> {
        base + self.within.start * SECTOR_SIZE..base + self.within.end * SECTOR_SIZE
    }
}

fn runs(blocks: Range<u64>) -> impl Iterator<Item = Run> {
    let (mut next, mut done) = (blocks.start, 0);
    std::iter::from_fn(move || {
        let (group, index) =
            (MARK_BLOCKS + next / GROUP_DATA * (GROUP_RECORDS + GROUP_DATA), next % GROUP_DATA);
        let count = (GROUP_DATA - index).min(blocks.end.checked_sub(next).filter(|&left| left > 0)?);
        let (start, within) = (group + GROUP_RECORDS + index, done..done + usize::try_from(count).ok()?);
        (next, done) = (next + count, within.end);
        Some(Run {
            data: start..start + count,
            records: group * BLOCK + index * size_of::<Record>() as u64,
            within,
        })
    })
}

fn span(block: u64, bytes: usize) -> Range<u64> {
    block..block + (bytes / SECTOR_SIZE) as u64
}

pub(super) fn is_marked(file: &File) -> io::Result<bool> {
    let mut start = [0; MARK.len()];
    Ok(file.metadata()?.is_file() && file.read_at(&mut start, 0)? == MARK.len() && start == MARK)
}

pub(super) fn mark(file: &File) -> io::Result<()> {
    file.write_all_at(MARK, 0)
}

/// Its methods are those of [`hazel_store::Disk`].
#[derive(Clone)]
pub(super) struct Emulated {
    pub(super) file: Blocks,
}

impl Emulated {
    pub(super) fn new(file: File) -> io::Result<Self> {
        Ok(Self { file: Blocks::new(file)? })
    }

    /// How many blocks a file of this many holds.
    pub(super) fn held_by(file_blocks: u64) -> u64 {
        let (groups, size) = (file_blocks.saturating_sub(MARK_BLOCKS), GROUP_RECORDS + GROUP_DATA);
        groups / size * GROUP_DATA + (groups % size).saturating_sub(GROUP_RECORDS)
    }

    async fn load(&self, run: &Run) -> io::Result<Vec<Record>> {
        let mut records = vec![Record::new_zeroed(); run.within.len()];
        let len = records.as_bytes().len();
        let (read, bytes) = self.file.cached.read_at(Buf::recycled(len), 0..len, run.records).await;
        let read = read?;
        records.as_mut_bytes()[..read].copy_from_slice(&bytes[..read]);
        Ok(records)
    }

    async fn save(&self, run: &Run, records: &[Record]) -> io::Result<()> {
        self.file.cached.write_at(Buf::copy_from(records.as_bytes()).freeze(), run.records).await
    }

    pub(super) async fn read(
        &self,
        block: u64,
        mut buf: Buf,
        part: Range<usize>,
        metadata: &mut [Metadata],
    ) -> (io::Result<()>, Buf) {
        for run in runs(span(block, part.len())) {
            let mut result;
            (result, buf) = self.file.read(run.data.start, buf, run.bytes(part.start)).await;
            if let (Ok(()), Some(metadata)) = (&result, metadata.get_mut(run.within.clone())) {
                result = self.load(&run).await.map(|records| {
                    let found = records.iter().zip(buf[run.bytes(part.start)].chunks(SECTOR_SIZE));
                    metadata
                        .iter_mut()
                        .zip(found)
                        .for_each(|(to, (record, data))| *to = record.metadata(data));
                });
            }
            if result.is_err() {
                return (result, buf);
            }
        }
        (Ok(()), buf)
    }

    pub(super) async fn write_cached(&self, block: u64, data: SharedBuf) -> io::Result<()> {
        for run in runs(span(block, data.len())) {
            self.file.write_cached(run.data.start, data.slice(run.bytes(0))).await?;
        }
        Ok(())
    }

    /// Without `metadata`, it leaves that as it is.
    pub(super) async fn write(&self, block: u64, data: SharedBuf, metadata: &[Metadata]) -> io::Result<()> {
        for run in runs(span(block, data.len())) {
            let parts = [data.slice(run.bytes(0))];
            let write = self.file.write(run.data.start, &parts);
            let prefix = |index: usize| std::array::from_fn(|at| parts[0][index * SECTOR_SIZE + at]);
            match metadata.get(run.within.clone()) {
                Some(metadata) => self.change(&run, |index| (metadata[index], prefix(index)), write).await?,
                None => write.await?,
            }
        }
        Ok(())
    }

    pub(super) async fn zero(&self, blocks: Range<u64>) -> io::Result<()> {
        for run in runs(blocks) {
            self.change(&run, |_| ([0; _], [0; _]), self.file.zero(run.data.clone())).await?;
        }
        Ok(())
    }

    /// Runs `change_data`, after which each block has the metadata and the prefix that `new` gives.
    async fn change(
        &self,
        run: &Run,
        new: impl Fn(usize) -> (Metadata, [u8; 16]),
        change_data: impl Future<Output = io::Result<()>>,
    ) -> io::Result<()> {
        let mut records = self.load(run).await?;
        for ((index, record), block) in records.iter_mut().enumerate().zip(run.data.clone()) {
            if record.writing != 0 {
                let (result, data) = self.file.read(block, Buf::recycled(SECTOR_SIZE), 0..SECTOR_SIZE).await;
                record.current = result.map(|()| record.metadata(&data))?;
            }
            ((record.next, record.prefix), record.writing) = (new(index), 1);
        }
        self.save(run, &records).await?;
        change_data.await?;
        records.iter_mut().for_each(|record| *record = Record::settled(record.next));
        self.save(run, &records).await
    }

    pub(super) async fn grow(&self, blocks: u64) -> io::Result<()> {
        let last = runs(blocks.saturating_sub(1)..blocks).next();
        self.file.grow(last.map_or(0, |last| last.data.end)).await
    }

    pub(super) async fn reserve(&self, blocks: Range<u64>) -> io::Result<()> {
        for run in runs(blocks) {
            self.file.reserve(run.data).await?;
        }
        Ok(())
    }

    pub(super) async fn discard(&self, blocks: Range<u64>) {
        for run in runs(blocks) {
            self.file.discard(run.data).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_disk(test: impl AsyncFnOnce(&Emulated)) {
        let file = tempfile::tempfile().unwrap();
        mark(&file).unwrap();
        assert!(is_marked(&file).unwrap());
        hazel_rt::block_on(test(&Emulated::new(file).unwrap())).unwrap();
    }

    fn filled(values: &[u8]) -> SharedBuf {
        Buf::copy_from(values.iter().map(|&value| [value; SECTOR_SIZE]).collect::<Vec<_>>().as_flattened())
            .freeze()
    }

    /// The last byte of each of two blocks, and of their metadata.
    async fn pair(disk: &Emulated, block: u64) -> [(u8, u8); 2] {
        let (mut metadata, part) = ([[9; _]; 2], SECTOR_SIZE..3 * SECTOR_SIZE);
        let (result, buf) = disk.read(block, Buf::zeroed(part.end), part, &mut metadata).await;
        result.unwrap();
        [0, 1].map(|index| (buf[(index + 2) * SECTOR_SIZE - 1], metadata[index][63]))
    }

    #[test]
    fn blocks_keep_their_metadata_across_the_border_of_two_groups() {
        with_disk(async |disk| {
            assert_eq!(pair(disk, GROUP_DATA - 1).await, [(0, 0); 2]);
            for blocks in [1, GROUP_DATA, GROUP_DATA + 1] {
                disk.grow(blocks).await.unwrap();
                assert_eq!(Emulated::held_by(disk.file.blocks().unwrap()), blocks);
            }
            disk.write(GROUP_DATA - 1, filled(&[1, 2]), &[[3; _], [4; _]]).await.unwrap();
            assert_eq!(pair(disk, GROUP_DATA - 1).await, [(1, 3), (2, 4)]);
            disk.zero(GROUP_DATA - 2..GROUP_DATA).await.unwrap();
            assert_eq!(pair(disk, GROUP_DATA - 1).await, [(0, 0), (2, 4)]);
        });
    }

    #[test]
    fn writes_that_are_cut_short_leave_each_block_with_its_own_metadata() {
        with_disk(async |disk| {
            let run = runs(0..2).next().unwrap();
            disk.write(0, filled(&[1, 1]), &[[2; _]; 2]).await.unwrap();
            let half =
                async { disk.write(0, filled(&[3]), &[]).await.and(Err(io::Error::other("cut short"))) };
            disk.change(&run, |_| ([4; _], [3; _]), half).await.unwrap_err();
            assert_eq!(pair(disk, 0).await, [(3, 4), (1, 2)]);
            disk.change(&run, |_| ([6; _], [5; _]), async { Err(io::Error::other("cut short")) })
                .await
                .unwrap_err();
            assert_eq!(pair(disk, 0).await, [(3, 4), (1, 2)]);
        });
    }
}
