//! What the contestants are asked to do, and what is measured.

use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
pub(crate) struct Workload {
    pub(crate) name: &'static str,
    pub(crate) sectors: u32,
    pub(crate) depth: usize,
    pub(crate) read_percent: u8,
    pub(crate) random: bool,
    pub(crate) flush_each: bool,
}

impl Workload {
    pub(crate) const FILL: Self = Self::sequential("128K sequential write, depth 8", 0);

    pub(crate) const ALL: [Self; 9] = [
        Self::random("4K random read, depth 32", 32, 100),
        Self::random("4K random write, depth 32", 32, 0),
        Self::random("4K random 70/30, depth 32", 32, 70),
        Self::sequential("128K sequential read, depth 8", 100),
        Self::FILL,
        Self::random("4K random read, depth 1", 1, 100),
        Self::random("4K random write, depth 1", 1, 0),
        Self::random("4K random 70/30, depth 1", 1, 70),
        Self { flush_each: true, ..Self::random("4K write and flush, depth 1", 1, 0) },
    ];

    const fn random(name: &'static str, depth: usize, read_percent: u8) -> Self {
        Self { name, sectors: 1, depth, read_percent, random: true, flush_each: false }
    }

    const fn sequential(name: &'static str, read_percent: u8) -> Self {
        Self { name, sectors: 32, depth: 8, read_percent, random: false, flush_each: false }
    }
}

/// One measurement. Times are in microseconds.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct Sample {
    pub(crate) requests: u64,
    pub(crate) iops: f64,
    pub(crate) p50: f64,
    pub(crate) p99: f64,
    /// Over all the server's processes, for each request.
    pub(crate) cpu: f64,
    /// The most that they have had resident so far, in bytes.
    pub(crate) memory: u64,
}
