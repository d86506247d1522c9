//! A client and an export in memory. The client spells out the protocol's numbers, so that it also checks them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use futures_lite::future::block_on;
use hazel_rt::serve::Pool;

use crate::transmission::*;
use crate::{Allocation, BLOCK_SIZE, Blocks, MAX_TRANSFER};

pub(super) const READ: u16 = 0;
pub(super) const WRITE: u16 = 1;
pub(super) const DISC: u16 = 2;
pub(super) const FLUSH: u16 = 3;
pub(super) const TRIM: u16 = 4;
pub(super) const ZERO: u16 = 6;
pub(super) const STATUS: u16 = 7;
pub(super) const FUA: u16 = 1;
pub(super) const NO_HOLE: u16 = 2;
pub(super) const REQ_ONE: u16 = 8;

#[derive(Default)]
pub(super) struct Memory {
    pub(super) blocks: RefCell<BTreeMap<u64, Vec<u8>>>,
    pub(super) broken: Cell<Option<(u64, Error)>>,
    pub(super) is_dirty: Cell<bool>,
}

impl Memory {
    fn transfer(&self, first: u64, count: usize) -> Result<Range<u64>, Error> {
        assert!((1..=MAX_TRANSFER).contains(&count));
        let blocks = first..first + count as u64;
        self.broken
            .get()
            .filter(|(block, _)| blocks.contains(block))
            .map_or(Ok(blocks), |(_, error)| Err(error))
    }
}

impl Blocks for Memory {
    async fn read(&self, first: u64, count: usize) -> Result<Buf, Error> {
        let block = |index| self.blocks.borrow().get(&index).cloned().unwrap_or_else(|| vec![0; BLOCK_SIZE]);
        Ok(Buf::copy_from(&self.transfer(first, count)?.map(block).collect::<Vec<_>>().concat()))
    }

    async fn write(&self, first: u64, data: Buf) -> Result<(), Error> {
        assert!(data.len().is_multiple_of(BLOCK_SIZE));
        let blocks = self.transfer(first, data.len() / BLOCK_SIZE)?;
        self.blocks.borrow_mut().extend(blocks.zip(data.chunks(BLOCK_SIZE).map(Vec::from)));
        self.is_dirty.set(true);
        Ok(())
    }

    async fn patch(&self, block: u64, at: usize, bytes: &[u8]) -> Result<(), Error> {
        let mut data = self.read(block, 1).await?;
        data[at..][..bytes.len()].copy_from_slice(bytes);
        self.write(block, data).await
    }

    async fn deallocate(&self, blocks: Range<u64>) -> Result<(), Error> {
        assert!((1..=1 << 18).contains(&(blocks.end - blocks.start)));
        self.blocks.borrow_mut().retain(|block, _| !blocks.contains(block));
        self.is_dirty.set(true);
        Ok(())
    }

    async fn flush(&self) -> Result<(), Error> {
        self.is_dirty.set(false);
        Ok(())
    }

    async fn map(
        &self,
        blocks: Range<u64>,
        mut note: impl FnMut(u64, Allocation) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let allocation = |block| {
            if self.blocks.borrow().contains_key(&block) { Allocation::Data } else { Allocation::Hole }
        };
        let _ = blocks.map(allocation).try_for_each(|allocation| note(1, allocation));
        Ok(())
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Answer {
    pub(super) error: u32,
    /// By offset.
    pub(super) chunks: BTreeMap<u64, Vec<u8>>,
    pub(super) extents: Vec<(u32, u32)>,
    pub(super) is_done: bool,
}

impl Answer {
    /// The data, which must start at `offset` and have no gap.
    pub(super) fn data(&self, offset: u64) -> Vec<u8> {
        assert_eq!((self.error, self.is_done), (0, true));
        let mut data = Vec::new();
        for (at, chunk) in &self.chunks {
            assert_eq!(*at, offset + data.len() as u64);
            data.extend(chunk);
        }
        data
    }
}

pub(super) struct Rig {
    pub(super) transmission: Transmission<Vec<u8>>,
    pub(super) memory: Memory,
    pub(super) input: Vec<u8>,
    pub(super) jobs: Vec<(Ticket, Job)>,
    /// By cookie.
    pub(super) answers: Vec<Answer>,
    asked: Vec<(u16, u64, u32)>,
    /// Decides how the input is split, and in which order jobs finish.
    pub(super) seed: u32,
}

fn number<const N: usize>(bytes: &mut &[u8]) -> [u8; N] {
    wire::take(bytes, N).try_into().unwrap()
}

impl Rig {
    pub(super) fn new(size: u64, structured: bool, memory_limit: usize) -> Self {
        let terms = Terms { size, is_read_only: false, structured, block_status: structured };
        let transmission = Transmission::new(terms, Budget::new(Pool::new(64 << 20), memory_limit), 1000);
        let (memory, input, jobs, answers, asked) = Default::default();
        Self { transmission, memory, input, jobs, answers, asked, seed: 0 }
    }

    fn random(&mut self, below: usize) -> usize {
        self.seed = self.seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (self.seed >> 8) as usize % below
    }

    /// Queues a request, and returns its cookie.
    pub(super) fn queue(&mut self, command: u16, flags: u16, offset: u64, len: u32, payload: &[u8]) -> usize {
        let cookie = self.asked.len();
        self.input.extend([0x25, 0x60, 0x95, 0x13]);
        self.input.extend([flags, command].map(u16::to_be_bytes).concat());
        self.input.extend([cookie as u64, offset].map(u64::to_be_bytes).concat());
        self.input.extend(len.to_be_bytes());
        self.input.extend(payload);
        self.asked.push((command, offset, len));
        self.answers.push(Answer::default());
        cookie
    }

    /// Offers up to `most` bytes of the input.
    pub(super) fn feed(&mut self, most: usize) -> Result<(), Violation> {
        let offered = most.min(self.input.len());
        let mut input = &self.input[..offered];
        while let Some(job) = self.transmission.next_job(&mut input)? {
            self.jobs.push(job);
        }
        self.input.drain(..offered - input.len());
        Ok(())
    }

    pub(super) fn finish_a_job(&mut self) {
        let index = self.random(self.jobs.len());
        let (ticket, job) = self.jobs.swap_remove(index);
        self.transmission.complete(&ticket, block_on(job.run(&self.memory)));
    }

    /// Runs until every request has its answer.
    pub(super) fn settle(&mut self) {
        for _ in 0..100_000 {
            let most = 1 << self.random(19);
            self.feed(most).unwrap();
            if !self.jobs.is_empty() && self.random(3) > 0 {
                self.finish_a_job();
            }
            if self.transmission.has_output() && self.random(3) == 0 {
                let output = self.transmission.take_output();
                let mut rest = &output[..];
                while !rest.is_empty() {
                    self.parse_reply(&mut rest);
                }
                self.transmission.sent(Vec::new());
            }
            if self.input.is_empty() && self.transmission.is_idle() {
                return;
            }
        }
        panic!("the connection is stuck");
    }

    pub(super) fn ask(&mut self, command: u16, flags: u16, offset: u64, len: u32, payload: &[u8]) -> &Answer {
        let cookie = self.queue(command, flags, offset, len, payload);
        self.settle();
        assert!(self.answers[cookie].is_done);
        &self.answers[cookie]
    }

    fn parse_reply(&mut self, rest: &mut &[u8]) {
        let word = |bytes: &mut &[u8]| u32::from_be_bytes(number(bytes));
        let (magic, second) = (word(rest), word(rest));
        let cookie = usize::try_from(u64::from_be_bytes(number(rest))).unwrap();
        let (answer, (command, offset, len)) = (&mut self.answers[cookie], self.asked[cookie]);
        let structured = self.transmission.terms.structured;
        assert!(!answer.is_done);
        if magic == 0x6744_6698 {
            (answer.error, answer.is_done) = (second, true);
            assert!(!(structured && command == READ));
            if command == READ && second == 0 {
                answer.chunks.insert(offset, rest.split_off(..len as usize).unwrap().to_vec());
            }
            return;
        }
        assert_eq!((magic, structured), (0x668e_33ef, true));
        answer.is_done = second >> 16 == 1;
        let len = word(rest) as usize;
        let mut body = rest.split_off(..len).unwrap();
        match second & 0xFFFF {
            1 => {
                assert!(answer.chunks.insert(u64::from_be_bytes(number(&mut body)), body.to_vec()).is_none())
            }
            5 => {
                assert_eq!(word(&mut body), 1);
                answer.extents = body.chunks(8).map(|mut pair| (word(&mut pair), word(&mut pair))).collect();
            }
            0x8001 => {
                answer.error = word(&mut body);
                assert_eq!(usize::from(u16::from_be_bytes(number(&mut body))), body.len());
            }
            other => panic!("a chunk of type {other}"),
        }
    }
}
