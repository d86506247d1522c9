//! What a seed decides before it starts: the deployment, its budgets and the kinds of fault.

use std::collections::BTreeSet;
use std::num::NonZero;
use std::ops::Range;
use std::time::Duration;

use hazel_core::{DeviceId, Layout, Protection, SECTOR_SIZE, VolumeId};
use hazel_store::{Budgets, Gather, VolumeSpec};

use crate::random::Random;

pub(crate) const DEVICE: DeviceId = DeviceId::from_bytes([0xD; 16]);
/// The header and the ring come before it.
pub(crate) const JOURNAL_START: u64 = 512;
/// The fewest blocks that a disk can have after its journal.
pub(crate) const LEAST_ROOM: u64 = 192;

pub(crate) const fn set_span(layout: Layout) -> u64 {
    layout.set_sectors() as u64
}

/// The sectors that one leaf page describes.
pub(crate) fn page_span(layout: Layout) -> u64 {
    set_span(layout) * if layout == Layout::Plain { 176 } else { 112 }
}

/// Whether volumes of this level do without journalled writes and set sectors.
pub(crate) fn is_untracked(layout: Layout, protection: Protection) -> bool {
    protection == Protection::None || (layout, protection) == (Layout::Inline, Protection::Integrity)
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) layout: Layout,
    /// Its place in a cluster.
    pub(crate) member: usize,
    /// What the checker and the windows count in.
    pub(crate) block_size: usize,
    /// As `hazelctl up` runs them, and otherwise as three daemons.
    pub(crate) one_process: bool,
    pub(crate) volumes: Vec<VolumePlan>,
    /// Whether an operator takes snapshots, and replaces volumes with copies of them.
    pub(crate) has_snapshots: bool,
    pub(crate) workers: usize,
    pub(crate) tenants: u64,
    pub(crate) journal_blocks: u64,
    pub(crate) region_blocks: u64,
    /// How many blocks a block device has after its journal. Without it the disk is a file.
    pub(crate) room: Option<u64>,
    pub(crate) budgets: Budgets,
    pub(crate) resend_budget: usize,
    pub(crate) lease_size: u64,
    pub(crate) time_limit: Duration,
    pub(crate) disk_latency: Duration,
    /// Whether disks say that they are short of requests.
    pub(crate) is_congested: bool,
    pub(crate) network_latency: Duration,
    /// One request in this many is a flush, and likewise for the others.
    pub(crate) flush_odds: u64,
    pub(crate) trim_odds: u64,
    pub(crate) longest_transfer: u64,
    pub(crate) faults: Faults,
}

/// Every run has kills, power cuts and stalls. The fewer of these it adds, the less the checker forgives.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Faults {
    pub(crate) lossy_network: bool,
    pub(crate) hostile_network: bool,
    pub(crate) failing_disk: bool,
    pub(crate) full_disk: bool,
    pub(crate) hostile_disk: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct VolumePlan {
    pub(crate) spec: VolumeSpec,
    pub(crate) strict: bool,
    /// The few sectors that tenants use, so that they keep meeting.
    pub(crate) windows: Vec<Range<u64>>,
}

impl VolumePlan {
    fn draw(random: &Random, layout: Layout, number: u8) -> Self {
        let (set, page) = (set_span(layout), page_span(layout));
        let protection = match random.within(0..8) {
            0 => Protection::None,
            1 => Protection::Integrity,
            _ => Protection::Freshness,
        };
        let sectors = random.pick(&[3 * set, page + 2 * set, 2 * page + set]) + random.within(50..100);
        let window = |_| {
            let len = random.pick(&[2, 4, 8, 8, 16, 40]);
            let edge = random.pick(&[0, set, 2 * set, 3 * set, page, page + set, 2 * page, sectors]);
            let start = edge.saturating_sub(random.within(0..len + 1)).min(sectors - len);
            start..start + len
        };
        Self {
            spec: VolumeSpec { id: VolumeId::from_bytes([number; 16]), sectors, protection },
            strict: random.one_in(8),
            windows: (0..random.within(1..5)).map(window).collect(),
        }
    }

    pub(crate) fn sectors(&self) -> impl Iterator<Item = u64> {
        self.windows.iter().cloned().flatten()
    }

    /// The most blocks that the windows and their metadata take.
    fn blocks(&self, layout: Layout) -> u64 {
        let count = |span| self.sectors().map(|sector| sector / span).collect::<BTreeSet<_>>().len() as u64;
        let (sectors, sets) = (count(1), count(set_span(layout)));
        let data = if is_untracked(layout, self.spec.protection) { sets * set_span(layout) } else { sectors };
        data + sets + 2 * count(page_span(layout)) + 2
    }
}

impl Plan {
    pub(crate) fn draw(random: &Random, layout: Layout) -> Self {
        let one_process = random.one_in(3);
        let volumes: Vec<_> =
            (0..random.pick(&[1, 1, 2, 3])).map(|number| VolumePlan::draw(random, layout, number)).collect();
        let blocks: u64 = volumes.iter().map(|volume| volume.blocks(layout)).sum();
        let (hostile, failing) = (random.one_in(2), random.one_in(2));
        let latency = || Duration::from_micros(random.pick(&[2, 50, 1000]));
        // A cached set sector hides the stamps.
        let cached_sets = if layout == Layout::Inline { [0, 0, 1, 64] } else { [1, 1, 2, 64] };
        let gather = || Gather {
            slow_reads: random.pick(&[1, 1, 4]),
            rate: NonZero::new(random.pick(&[1 << 20, 1 << 27, 1 << 33])).expect("it is positive"),
        };
        Self {
            layout,
            member: 0,
            block_size: SECTOR_SIZE,
            one_process,
            volumes,
            has_snapshots: false,
            workers: 1 + random.index(3),
            tenants: random.pick(&[1, 2, 3, 4, 8]),
            journal_blocks: random.pick(&[16, 16, 32, 64]),
            region_blocks: random.pick(&[64, 64, 256, 1024]),
            room: random.one_in(3).then(|| LEAST_ROOM + random.pick(&[0, 1, 4]) * random.within(0..blocks)),
            budgets: Budgets {
                cache: random.pick(&cached_sets) * SECTOR_SIZE,
                pending: random.pick(&[1, 600, 4000, 1 << 20, 1 << 20]),
                gather: (!random.one_in(3)).then(gather),
            },
            resend_budget: random.pick(&[1, 20_000, 200_000, 1 << 24]),
            lease_size: random.pick(&[3, 7, 40, 1000, 1 << 28]),
            time_limit: Duration::from_millis(random.pick(&[700, 3000, 25_000])),
            disk_latency: latency(),
            is_congested: false,
            network_latency: latency(),
            flush_odds: random.pick(&[4, 12, 100]),
            trim_odds: random.pick(&[4, 10, 40]),
            longest_transfer: random.pick(&[2, 8, 32, 32]),
            faults: Faults {
                lossy_network: !one_process && !random.one_in(3),
                hostile_network: !one_process && hostile && random.one_in(2),
                failing_disk: failing && !random.one_in(4),
                full_disk: failing && random.one_in(2),
                hostile_disk: hostile && !random.one_in(4),
            },
        }
    }

    /// The same with snapshots. Its volumes are alike, so that each can become a clone of any.
    pub(crate) fn with_snapshots(mut self) -> Self {
        let first = self.volumes[0].clone();
        for volume in &mut self.volumes {
            volume.spec = VolumeSpec { id: volume.spec.id, protection: Protection::Freshness, ..first.spec };
            volume.windows.clone_from(&first.windows);
        }
        Self { has_snapshots: true, ..self }
    }

    /// The size of a block device.
    pub(crate) fn device_blocks(&self) -> Option<u64> {
        self.room.map(|room| JOURNAL_START + self.journal_blocks + room)
    }

    /// Whether the disk may be too small for all that tenants use. The store keeps 112 blocks in reserve and 18 for its
    /// root, table and free map, and a write of 32 sectors needs up to 46 more until its checkpoint.
    pub(crate) fn is_overcommitted(&self) -> bool {
        let blocks: u64 = self.volumes.iter().map(|volume| volume.blocks(self.layout)).sum();
        self.room.is_some_and(|room| self.has_snapshots || room < blocks + 112 + 18 + 46)
    }
}
