//! Which contestants meet, on what disk, and with what work.

use std::time::Duration;

use clap::ValueEnum;
use hazel_core::Layout;
use hazel_service::Size;
use serde::Serialize;

use crate::contestant::Kind::{self, *};
use crate::slow_disk::Speed;
use crate::workload::{
    FLUSHED_WRITE, GATHERED_READ, GATHERED_WRITE, HUGE_READ, HUGE_WRITE, LARGE_READ, LARGE_WRITE, MIX,
    ORDERED_READ, ORDERED_WRITE, READ, WRITE, Workload,
};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Experiment {
    /// Each protection level over NVMe-oF, in one process and as three daemons
    Nvme,
    /// The same in memory, where the CPU sets the pace
    Memory,
    /// Large transfers in a file, before and after the gatherer has undone the ageing
    Gathered,
    /// On a loop device held to 3,000 requests and 125 MiB a second, a quarter full; needs root
    Cloud,
    /// The same, 90% full
    CloudFull,
    /// Over NBD, beside nbdkit and QEMU
    Nbd,
    /// The same in memory
    NbdMemory,
    /// Stripes, mirrors and clones over NBD, with requests of up to 1 MiB
    Shapes,
    /// A volume with 512-byte sectors, over NBD
    SmallSectors,
    /// Beside SPDK's target with AES-XTS, under SPDK's own client; needs SPDK_DIR
    Spdk,
    /// The same in memory
    SpdkMemory,
    /// From 1 to 8 connections
    Connections,
    /// In memory, with budgets of a hundredth of the volume's metadata
    Uncached,
    /// On a stand-in for a disk of 500 MB/s; needs FUSE
    Throttled,
    /// A volume striped over 1, 2 and 4 stand-ins for disks of 100 MB/s; needs FUSE
    Scaling,
    /// Disk and anchor on a stand-in whose flushes take 1 ms; needs FUSE
    Flushes,
    /// Random overwrites without a pause
    Sustained,
    /// With a host connected, and no requests
    Idle,
    /// The paper's applications on ext4, over NBD, on the loop device of `cloud`; needs root
    Applications,
}

/// Deep enough to have work for each of four disks.
pub(crate) const STRIPED: [Workload; 2] =
    [Workload { depth: 32, ..LARGE_READ }, Workload { depth: 32, ..LARGE_WRITE }];

pub(crate) const BESIDE_SPDK: [Workload; 6] = [
    ORDERED_READ.through_spdk(),
    ORDERED_WRITE.through_spdk(),
    READ.through_spdk(),
    WRITE.through_spdk(),
    LARGE_READ.through_spdk(),
    LARGE_WRITE.through_spdk(),
];

impl Experiment {
    pub(crate) fn description(self) -> String {
        let value = self.to_possible_value().expect("none is hidden");
        format!("{}: {}", value.get_name(), value.get_help().expect("each has a comment"))
    }

    pub(crate) fn contestants(self) -> &'static [Kind] {
        match self {
            Self::Nvme | Self::Memory => {
                &[UpNone, UpIntegrity, UpFreshness, UpTls, DaemonsNone, DaemonsIntegrity, DaemonsFreshness]
            }
            Self::Nbd | Self::NbdMemory => {
                &[NbdNone, NbdIntegrity, NbdFreshness, NbdkitFile, NbdkitLuks, QemuLuks]
            }
            Self::Shapes => &[NbdNone, NbdFreshness, NbdStriped, NbdMirrored, NbdClone],
            Self::SmallSectors => &[NbdSmallSectors],
            Self::Spdk | Self::SpdkMemory => &[SpdkXts, UpFreshness],
            Self::Gathered | Self::Cloud | Self::CloudFull | Self::Connections | Self::Uncached => {
                &[UpNone, UpFreshness]
            }
            Self::Throttled | Self::Flushes => &[UpNone, UpFreshness, DaemonsNone, DaemonsFreshness],
            Self::Scaling => &[OneDisk, TwoDisks, FourDisks],
            Self::Sustained => &[UpFreshness],
            Self::Idle => &[UpFreshness, DaemonsFreshness],
            Self::Applications => &[NbdNone, NbdFreshness],
        }
    }

    pub(crate) fn workloads(self) -> Vec<Workload> {
        let small = [READ, WRITE, MIX];
        match self {
            Self::Gathered => vec![LARGE_READ, GATHERED_READ, GATHERED_WRITE],
            Self::Cloud => vec![WRITE, WRITE.alone(), READ, LARGE_READ, GATHERED_READ],
            Self::CloudFull => vec![WRITE],
            Self::Nvme | Self::Memory | Self::Nbd | Self::NbdMemory => {
                // The large reads start the gatherer, which would go on during any later workload.
                let last = [FLUSHED_WRITE, LARGE_READ, LARGE_WRITE];
                let alone = [READ.alone(), WRITE.alone()];
                [&[ORDERED_READ, ORDERED_WRITE][..], &small, &alone, &last].concat()
            }
            Self::Shapes => vec![HUGE_READ, HUGE_WRITE, READ, WRITE],
            Self::SmallSectors => {
                [READ, WRITE].into_iter().flat_map(|it| [it, Workload { bytes: 512, ..it }]).collect()
            }
            Self::Spdk | Self::SpdkMemory => BESIDE_SPDK.into(),
            Self::Connections => [1, 2, 4, 8].map(|connections| Workload { connections, ..MIX }).into(),
            Self::Uncached => vec![READ, WRITE],
            Self::Throttled => vec![LARGE_READ, LARGE_WRITE],
            Self::Scaling => STRIPED.into(),
            Self::Flushes => vec![FLUSHED_WRITE],
            Self::Sustained => vec![WRITE],
            Self::Idle | Self::Applications => Vec::new(),
        }
    }

    pub(crate) fn speed(self) -> Option<Speed> {
        match self {
            Self::Throttled => Some(Speed { bytes_a_second: 500e6, flush: Duration::ZERO }),
            Self::Scaling => Some(Speed { bytes_a_second: 100e6, flush: Duration::ZERO }),
            Self::Flushes => Some(Speed { bytes_a_second: f64::INFINITY, flush: Duration::from_millis(1) }),
            _ => None,
        }
    }

    pub(crate) fn is_in_memory(self) -> bool {
        !matches!(
            self,
            Self::Nvme | Self::Gathered | Self::Nbd | Self::Shapes | Self::SmallSectors | Self::Spdk
        )
    }

    /// What percentage of its throttled loop device a volume takes, if it has one.
    pub(crate) fn fullness(self) -> Option<u64> {
        match self {
            Self::Cloud | Self::Applications => Some(25),
            Self::CloudFull => Some(90),
            _ => None,
        }
    }

    /// For the cache and for the pending lists each, unless they keep their defaults.
    pub(crate) fn metadata_budget(self, volume: Size) -> Option<Size> {
        let kib = volume.bytes() / Layout::Plain.set_sectors() as u64 / 100 / 1024;
        (self == Self::Uncached).then(|| Size::new(kib << 10))
    }
}
