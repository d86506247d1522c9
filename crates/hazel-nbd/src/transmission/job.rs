//! One call to an export.

use std::ops::{ControlFlow, Range};

use futures_lite::future::yield_now;
use hazel_buf::{Buf, SharedBuf};

use super::request::{Action, BLOCK, blocks_of, len_of};
use crate::wire::{Extent, state, wire_len};
use crate::{Allocation, BLOCK_SIZE, Blocks, Error};

const MAX_EXTENTS: usize = 1024;
static ZEROES: [u8; BLOCK_SIZE] = [0; _];

/// One piece of a request.
#[derive(Debug)]
pub(crate) struct Job {
    pub(super) action: Action,
    pub(super) bytes: Range<u64>,
    /// Empty, except for a write.
    pub(super) payload: Buf,
}

pub(crate) enum Done {
    Nothing,
    Data(SharedBuf),
    Extents(Vec<Extent>),
}

impl Job {
    pub(crate) fn is_change(&self) -> bool {
        matches!(self.action, Action::Write | Action::WriteZeroes | Action::Deallocate)
    }

    /// What such a job counts for under a limit on bytes. A part of a block is as much work as all of it.
    pub(super) fn moved_len(action: Action, bytes: &Range<u64>) -> usize {
        match action {
            Action::Read | Action::Write | Action::WriteZeroes => len_of(&blocks_of(bytes)) * BLOCK_SIZE,
            Action::Deallocate | Action::Flush | Action::Map { .. } => 0,
        }
    }

    /// The most memory that such a job and its result take.
    pub(super) fn buffer_len(action: Action, bytes: &Range<u64>) -> usize {
        match action {
            Action::Flush => 0,
            Action::Deallocate => BLOCK_SIZE,
            Action::Map { .. } => MAX_EXTENTS * size_of::<Extent>(),
            // Buffers come in these sizes.
            _ => len_of(&blocks_of(bytes)).next_power_of_two() * BLOCK_SIZE,
        }
    }

    pub(crate) async fn run(self, export: &impl Blocks) -> Result<Done, Error> {
        let Self { action, bytes, payload } = self;
        let (blocks, at, len) = (blocks_of(&bytes), (bytes.start % BLOCK) as usize, len_of(&bytes));
        if matches!(action, Action::WriteZeroes | Action::Deallocate | Action::Map { .. }) {
            // These are much work for few bytes on the wire, so no socket would make them give up the thread.
            yield_now().await;
        }
        match action {
            Action::Read => {
                let data = export.read(blocks.start, len_of(&blocks)).await?.freeze();
                let is_whole = data.len() == len_of(&blocks) * BLOCK_SIZE;
                let data = is_whole.then_some(data).ok_or(Error::Io)?;
                return Ok(Done::Data(if len == data.len() { data } else { data.slice(at..at + len) }));
            }
            Action::Map { only_one } => {
                let limit = if only_one { 1 } else { MAX_EXTENTS };
                let mut map = Map { rest: bytes, limit, extents: Vec::new() };
                export.map(blocks, |count, allocation| map.note(count, allocation)).await?;
                // A reply must make progress, and "data" is never wrong.
                if map.extents.is_empty() {
                    map.extents.push(Extent { len: wire_len(len), state: 0.into() });
                }
                return Ok(Done::Extents(map.extents));
            }
            Action::Flush => export.flush().await?,
            Action::Write if len < BLOCK_SIZE => export.patch(blocks.start, at, &payload).await?,
            _ if len < BLOCK_SIZE => export.patch(blocks.start, at, &ZEROES[..len]).await?,
            Action::Write => export.write(blocks.start, payload).await?,
            Action::WriteZeroes => export.write(blocks.start, Buf::zeroed(len)).await?,
            Action::Deallocate => export.deallocate(blocks).await?,
        }
        Ok(Done::Nothing)
    }
}

/// Joins blocks into extents of bytes.
struct Map {
    rest: Range<u64>,
    limit: usize,
    extents: Vec<Extent>,
}

impl Map {
    fn note(&mut self, count: u64, allocation: Allocation) -> ControlFlow<()> {
        let state = match allocation {
            Allocation::Hole => state::HOLE | state::ZERO,
            Allocation::Data => 0,
        };
        let end = (self.rest.start / BLOCK).saturating_add(count).saturating_mul(BLOCK);
        let run = self.rest.start..end.clamp(self.rest.start, self.rest.end);
        let (len, is_full) = (wire_len(len_of(&run)), self.extents.len() == self.limit);
        self.rest.start = run.end;
        match self.extents.last_mut() {
            _ if run.is_empty() => {}
            Some(last) if last.state == state => last.len += len,
            _ if is_full => self.rest.start = self.rest.end,
            _ => self.extents.push(Extent { len, state: state.into() }),
        }
        if self.rest.is_empty() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}
