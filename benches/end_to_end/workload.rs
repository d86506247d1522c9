//! What the contestants are asked to do, and what is measured.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
pub(crate) struct Workload {
    pub(crate) bytes: u32,
    /// Requests in flight on each connection.
    pub(crate) depth: usize,
    pub(crate) connections: usize,
    pub(crate) read_percent: u8,
    pub(crate) random: bool,
    pub(crate) flush_each: bool,
    /// Whether `spdk_nvme_perf` makes the load, instead of Hazel's own host.
    pub(crate) from_spdk: bool,
    pub(crate) stage: Stage,
}

/// How a volume's data lies on its disk. Each volume goes through these in turn.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Stage {
    /// It has been written in order twice, so a file has grown as far as it will.
    Filled,
    /// Then overwritten at random.
    Aged,
    /// Then read in order, and left to the gatherer.
    Gathered,
}

pub(crate) const READ: Workload = Workload {
    bytes: 4 << 10,
    depth: 32,
    connections: 1,
    read_percent: 100,
    random: true,
    flush_each: false,
    from_spdk: false,
    stage: Stage::Aged,
};
pub(crate) const WRITE: Workload = Workload { read_percent: 0, ..READ };
pub(crate) const MIX: Workload = Workload { read_percent: 70, ..READ };
pub(crate) const LARGE_READ: Workload = Workload { bytes: 128 << 10, depth: 8, random: false, ..READ };
pub(crate) const LARGE_WRITE: Workload = Workload { read_percent: 0, ..LARGE_READ };
pub(crate) const ORDERED_READ: Workload = Workload { stage: Stage::Filled, ..LARGE_READ };
pub(crate) const ORDERED_WRITE: Workload = Workload { stage: Stage::Filled, ..LARGE_WRITE };
pub(crate) const HUGE_READ: Workload = Workload { bytes: 1 << 20, depth: 4, ..ORDERED_READ };
pub(crate) const HUGE_WRITE: Workload = Workload { read_percent: 0, ..HUGE_READ };
pub(crate) const GATHERED_READ: Workload = Workload { stage: Stage::Gathered, ..LARGE_READ };
pub(crate) const GATHERED_WRITE: Workload = Workload { stage: Stage::Gathered, ..LARGE_WRITE };
pub(crate) const FLUSHED_WRITE: Workload = Workload { flush_each: true, ..WRITE.alone() };

impl Workload {
    pub(crate) const fn alone(self) -> Self {
        Self { depth: 1, ..self }
    }

    pub(crate) const fn through_spdk(self) -> Self {
        Self { from_spdk: true, ..self }
    }

    /// The whole sectors that a request touches.
    pub(crate) fn sectors(self) -> u32 {
        self.bytes.div_ceil(4 << 10)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}K ", f64::from(self.bytes) / 1024.0)?;
        match self.read_percent {
            100 => write!(f, "read")?,
            0 => write!(f, "write")?,
            reads => write!(f, "{reads}/{}", 100 - reads)?,
        }
        write!(f, "{}, depth {}", if self.flush_each { " and flush" } else { "" }, self.depth)?;
        if self.connections > 1 {
            write!(f, " × {} connections", self.connections)?;
        }
        f.write_str(match self.stage {
            Stage::Filled => ", before ageing",
            Stage::Aged => "",
            Stage::Gathered => ", once gathered",
        })?;
        f.write_str(if self.from_spdk { ", from SPDK" } else { "" })
    }
}

/// One measurement. Times are in microseconds.
#[derive(Clone, Default, Serialize)]
pub(crate) struct Sample {
    pub(crate) requests: f64,
    pub(crate) iops: f64,
    pub(crate) p50: Option<f64>,
    pub(crate) p99: Option<f64>,
    /// Over all the server's processes, for each request.
    pub(crate) cpu: Option<f64>,
    /// The most that they have had resident so far, in MiB.
    pub(crate) memory: Option<f64>,
    /// The disk's reads and writes for each request.
    pub(crate) ios: Option<f64>,
    /// Each whole second by itself. Only Hazel's own host keeps these.
    pub(crate) seconds: Vec<Second>,
    /// The share of each whole second's CPU time that a hypervisor took.
    pub(crate) stolen: Vec<f64>,
}

#[derive(Clone, Copy, Serialize)]
pub(crate) struct Second {
    pub(crate) requests: u64,
    pub(crate) p50: f64,
    pub(crate) p99: f64,
    pub(crate) max: f64,
}
