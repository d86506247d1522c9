//! Keeps the audit trail in etcd within a budget, since a full cluster refuses every write.
//!
//! Several brokers add to the trail, so none knows its size. Each measures it anew after it has added a share of
//! the budget itself, and deletes the oldest records, a slice at a time.

use std::collections::VecDeque;
use std::io;

use hazel_control::etcd::{Client, Entry, Operation};

/// A broker measures after writing this fraction of the budget.
pub(super) const SHARES: u64 = 8;
/// The trail is cut in steps of this fraction.
const SLICES: u64 = 32;
/// About what etcd needs for a key besides its value: the name, and its pages and index.
pub(super) const KEY_OVERHEAD: u64 = 256;
/// So many of the largest pieces still fit one answer.
const PAGE: i64 = 384;

/// Consecutive records.
#[derive(Default)]
struct Slice {
    last_key: String,
    bytes: u64,
    records: u64,
}

impl Slice {
    fn add(&mut self, Entry { key, value, .. }: Entry) {
        self.bytes += value.len() as u64 + KEY_OVERHEAD;
        self.records += value.iter().filter(|&&byte| byte == b'\n').count() as u64;
        self.last_key = key;
    }
}

/// Deletes the oldest records between two keys until the rest fit. Returns how many, and the revision that made.
pub(super) fn trim(
    client: &Client,
    [start, end]: [String; 2],
    budget: u64,
) -> io::Result<Option<(u64, i64)>> {
    let (mut kept, mut open, mut from) = (VecDeque::<Slice>::new(), Slice::default(), start.clone());
    let (mut dropped, mut revision) = (0, None);
    loop {
        let page = client.range(&from, &end, PAGE)?;
        let Some(last) = page.last() else { return Ok(revision.map(|revision| (dropped, revision))) };
        from = format!("{}\0", last.key);
        for entry in page {
            let ends_a_record = entry.value.ends_with(b"\n");
            open.add(entry);
            if ends_a_record && open.bytes >= budget / SLICES {
                kept.push_back(std::mem::take(&mut open));
            }
        }
        while kept.len() > 1
            && open.bytes + kept.iter().map(|slice| slice.bytes).sum::<u64>() > budget
            && let Some(oldest) = kept.pop_front()
        {
            revision =
                client.transact(None, vec![Operation::Delete(start.clone(), oldest.last_key + "\0")])?;
            dropped += oldest.records;
        }
    }
}
