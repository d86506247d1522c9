//! What a subsystem has done since it was served, for the SMART and error logs.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::{Command, Status, opcode};

pub(super) const ERROR_ENTRIES: u8 = 16;
const ERROR_ENTRY_LEN: usize = 64;
/// SMART counts data in thousands of 512 bytes.
const DATA_UNIT: u128 = 512_000;

/// One queue's counts since it last added them to its subsystem's.
#[derive(Default)]
pub(super) struct Tally {
    reads: u64,
    writes: u64,
    blocks_read: u64,
    blocks_written: u64,
}

impl Tally {
    pub(super) fn count_success(&mut self, command: &Command) {
        let (commands, blocks) = match command.opcode() {
            opcode::READ => (&mut self.reads, &mut self.blocks_read),
            opcode::WRITE => (&mut self.writes, &mut self.blocks_written),
            _ => return,
        };
        *commands += 1;
        *blocks += u64::from(command.block_count());
    }
}

#[derive(Default)]
struct Errors {
    total: u64,
    media: u64,
    newest_first: VecDeque<[u8; ERROR_ENTRY_LEN]>,
}

#[derive(Default)]
pub(super) struct Health {
    reads: AtomicU64,
    writes: AtomicU64,
    blocks_read: AtomicU64,
    blocks_written: AtomicU64,
    errors: Mutex<Errors>,
}

impl Health {
    pub(super) fn add(&self, tally: Tally) {
        if tally.reads > 0 {
            self.reads.fetch_add(tally.reads, Relaxed);
            self.blocks_read.fetch_add(tally.blocks_read, Relaxed);
        }
        if tally.writes > 0 {
            self.writes.fetch_add(tally.writes, Relaxed);
            self.blocks_written.fetch_add(tally.blocks_written, Relaxed);
        }
    }

    pub(super) fn record_error(&self, queue_id: u16, command: &Command, status: Status) {
        let mut errors = self.errors.lock();
        errors.total += 1;
        errors.media += u64::from(status.is_media_error());
        let has_lba = command.moves_blocks() || command.opcode() == opcode::WRITE_ZEROES;
        let mut entry = [0; ERROR_ENTRY_LEN];
        entry[0..8].copy_from_slice(&errors.total.to_le_bytes());
        entry[8..10].copy_from_slice(&queue_id.to_le_bytes());
        entry[10..12].copy_from_slice(&command.id().to_le_bytes());
        entry[12..14].copy_from_slice(&status.to_wire().to_le_bytes());
        // No particular field of the command is blamed.
        entry[14..16].fill(0xff);
        entry[16..24].copy_from_slice(&if has_lba { command.lba() } else { 0 }.to_le_bytes());
        entry[24..28].copy_from_slice(&command.namespace().to_le_bytes());
        errors.newest_first.push_front(entry);
        errors.newest_first.truncate(ERROR_ENTRIES.into());
    }

    pub(super) fn error_log(&self) -> Vec<u8> {
        self.errors.lock().newest_first.iter().flatten().copied().collect()
    }

    pub(super) fn smart_log(&self, lba_size: usize) -> Vec<u8> {
        let count = |counter: &AtomicU64| u128::from(counter.load(Relaxed));
        let units = |blocks| (count(blocks) * lba_size as u128).div_ceil(DATA_UNIT);
        let errors = self.errors.lock();
        let mut log = vec![0; 512];
        // All spare capacity is left. The temperature stays zero, as there is no sensor.
        log[3] = 100;
        for (offset, value) in [
            (32, units(&self.blocks_read)),
            (48, units(&self.blocks_written)),
            (64, count(&self.reads)),
            (80, count(&self.writes)),
            (160, errors.media.into()),
            (176, errors.total.into()),
        ] {
            log[offset..offset + 16].copy_from_slice(&value.to_le_bytes());
        }
        log
    }
}
