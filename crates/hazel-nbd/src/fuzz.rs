//! The entry point for the fuzzer.

use std::ops::{ControlFlow, Range};

use futures_lite::future::block_on;
use hazel_buf::{Buf, SharedBuf};
use hazel_rt::serve::{Budget, Pool, Sink};

use crate::handshake::{Conclusion, Handshake, Listing, Terms, Tls};
use crate::transmission::Transmission;
use crate::wire::{Violation, take};
use crate::{Allocation, BLOCK_SIZE, Blocks, Error, MAX_TRANSFER};

const SIZES: [u64; 2] = [1 << 20, 1 << 62];
/// One request can ask for more work than a fuzzer has time for.
const MAX_JOBS: usize = 300;

/// Plays a client, in either phase. However its bytes are split, the handshake gives the same answers and offers
/// nothing before TLS. An export sees only calls that keep the promises of [`Blocks`].
pub fn client(input: &[u8]) {
    let Some((&[mode, step], script)) = input.split_first_chunk() else { return };
    let (bit, step) = (|index: u8| mode >> index & 1 == 1, usize::from(step) + 1);
    if bit(0) {
        let (tls, bytes) = (if bit(1) { Tls::Due } else { Tls::Unavailable }, options(mode >> 5, script));
        let (whole, split) = (haggle(tls, &bytes, usize::MAX), haggle(tls, &bytes, step));
        assert!(whole.0 == split.0 && (whole.1 == split.1 || whole.1 == Err(Violation::Plaintext)));
        assert!(tls != Tls::Due || !matches!(whole.1, Ok(Some(Conclusion::Chose(..)))));
    } else {
        let size = SIZES[usize::from(bit(1))];
        let terms = Terms { size, is_read_only: bit(2), structured: bit(3), block_status: bit(3) && bit(4) };
        let _ = transmit(terms, if bit(5) { 0 } else { 1 << 20 }, &requests(script), step);
    }
}

/// Mostly well framed, so that the fuzzer spends its time on what is inside.
fn options(flags: u8, mut script: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0, 0, 0, flags];
    while let &[option @ ..0xf0, len] = take(&mut script, 2) {
        let data = take(&mut script, usize::from(len % 64));
        let len = u8::try_from(data.len()).expect("it is short");
        bytes.extend([&b"IHAVEOPT"[..], &[0, 0, 0, option % 16, 0, 0, 0, len], data].concat());
    }
    [&bytes, script].concat()
}

fn requests(mut script: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let &[command @ ..0xf0, flags, shape, a, b, c, d] = take(&mut script, 7) {
        let near =
            [0, 0, SIZES[0], SIZES[1]][usize::from(shape % 4)].wrapping_sub(u64::from(shape & 4) << 14);
        let offset = near.wrapping_add(u64::from(u16::from_le_bytes([a, b])) << ((shape >> 3 & 1) * 12));
        let len = u32::from(u16::from_le_bytes([c, d])) << [0, 0, 4, 16][usize::from(shape >> 4 & 3)];
        bytes.extend([0x25, 0x60, 0x95, 0x13, 0, flags % 32, 0, command % 10]);
        bytes.extend([bytes.len() as u64, offset].map(u64::to_be_bytes).concat());
        bytes.extend(len.to_be_bytes());
        if command % 10 == 1 && bytes.len() < 1 << 20 {
            bytes.resize(bytes.len() + (len as usize).min(1 << 20), 0);
        }
    }
    [&bytes, script].concat()
}

fn haggle(tls: Tls, bytes: &[u8], step: usize) -> (Vec<u8>, Result<Option<Conclusion>, Violation>) {
    let exports = [("a", true), ("b", false)].map(|(name, is_default)| Listing {
        name: name.into(),
        size: SIZES[0],
        is_read_only: !is_default,
        is_default,
        export: (),
    });
    let (mut output, mut outcome) = (Vec::new(), Ok(None));
    let mut handshake = Handshake::new(tls, &mut output);
    for mut input in bytes.chunks(step) {
        while !input.is_empty() && outcome == Ok(None) {
            outcome = handshake.receive(&mut input, &exports, &mut output);
        }
    }
    (output, outcome)
}

fn transmit(terms: Terms, memory_limit: usize, bytes: &[u8], step: usize) -> Result<(), Violation> {
    let mut transmission = Transmission::new(terms, Budget::new(Pool::new(64 << 20), memory_limit), 1000);
    let (mut jobs, mut done) = (Vec::new(), 0);
    for mut input in bytes.chunks(step.max(bytes.len() / 64)) {
        loop {
            while let Some(job) = transmission.next_job(&mut input)? {
                jobs.push(job);
            }
            if let Some((ticket, job)) = jobs.pop() {
                transmission.complete(&ticket, block_on(job.run(&Checker(terms))));
                done += 1;
            } else if transmission.has_output() {
                transmission.take_output();
                transmission.sent(Discard::default());
            } else {
                assert!(input.is_empty(), "the connection is stuck");
                break;
            }
            if done == MAX_JOBS {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// A `Vec` would join the pieces of a long reply, which the real sink never does, and so break the fuzzer's cap on one
/// allocation.
#[derive(Default)]
struct Discard {
    has_bytes: bool,
}

impl Sink for Discard {
    fn copy(&mut self, bytes: &[u8]) {
        self.has_bytes |= !bytes.is_empty();
    }

    fn share(&mut self, bytes: SharedBuf) {
        self.copy(&bytes);
    }

    fn is_empty(&self) -> bool {
        !self.has_bytes
    }
}

/// An export that keeps nothing, and has one bad block.
struct Checker(Terms);

impl Checker {
    fn touch(&self, blocks: Range<u64>) -> Result<(), Error> {
        assert!(!blocks.is_empty() && blocks.end <= self.0.size / BLOCK_SIZE as u64);
        if blocks.contains(&100) { Err(Error::Io) } else { Ok(()) }
    }

    fn change(&self, blocks: Range<u64>) -> Result<(), Error> {
        assert!(!self.0.is_read_only);
        self.touch(blocks)
    }
}

impl Blocks for Checker {
    async fn read(&self, first: u64, count: usize) -> Result<Buf, Error> {
        assert!(count <= MAX_TRANSFER);
        self.touch(first..first + count as u64).map(|()| Buf::recycled(count * BLOCK_SIZE))
    }

    async fn write(&self, first: u64, data: Buf) -> Result<(), Error> {
        assert!(data.len().is_multiple_of(BLOCK_SIZE) && data.len() <= MAX_TRANSFER * BLOCK_SIZE);
        self.change(first..first + (data.len() / BLOCK_SIZE) as u64)
    }

    async fn patch(&self, block: u64, at: usize, bytes: &[u8]) -> Result<(), Error> {
        assert!(!bytes.is_empty() && at + bytes.len() <= BLOCK_SIZE);
        self.change(block..block + 1)
    }

    async fn deallocate(&self, blocks: Range<u64>) -> Result<(), Error> {
        assert!(blocks.end - blocks.start <= 1 << 18);
        self.change(blocks)
    }

    async fn flush(&self) -> Result<(), Error> {
        Ok(())
    }

    async fn map(
        &self,
        blocks: Range<u64>,
        mut note: impl FnMut(u64, Allocation) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let runs = [(1, Allocation::Data), (2, Allocation::Hole), (u64::MAX, Allocation::Data)];
        self.touch(blocks).map(|()| _ = runs.into_iter().try_for_each(|(count, state)| note(count, state)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn client(input in vec(any::<u8>(), 0..400)) {
            super::client(&input);
        }
    }
}
