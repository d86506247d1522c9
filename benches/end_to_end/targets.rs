//! The speed that Hazel aims for, held against a run. Whatever the run left out is left out here.

use std::hint::black_box;
use std::time::Instant;

use futures_lite::future::block_on;
use hazel_buf::Buf;
use hazel_core::{Cipher, Key, KeyId, SECTOR_SIZE, SoftwareCipher, Version};

use crate::contestant::Kind::{self, *};
use crate::experiment::Experiment::{
    self, Cloud, CloudFull, Flushes, Gathered, Memory, Nbd, NbdMemory, Nvme, Scaling, Spdk, SpdkMemory,
    Sustained, Throttled, Uncached,
};
use crate::experiment::{BESIDE_SPDK, STRIPED};
use crate::results::{Results, Row};
use crate::steal;
use crate::workload::{
    FLUSHED_WRITE, GATHERED_READ, GATHERED_WRITE, LARGE_READ, LARGE_WRITE, ORDERED_READ, ORDERED_WRITE, READ,
    Sample, WRITE, Workload,
};

#[derive(Clone, Copy)]
enum Goal {
    Rate(f64),
    /// The most CPU time that it may add, in multiples of the cipher's own.
    AddedCiphers(f64),
    AddedMicros(f64),
    LatencyTimes(f64),
}

const EACH: &[Workload] = &[READ, WRITE, ORDERED_READ, ORDERED_WRITE];
const LARGE: &[Workload] = &[LARGE_READ, LARGE_WRITE];
const TARGETS: &[(Experiment, &[Workload], Kind, Kind, Goal)] = &[
    (Nvme, &[WRITE], UpFreshness, UpNone, Goal::Rate(1.0)),
    (Nvme, &[WRITE.alone()], UpFreshness, UpNone, Goal::Rate(0.7)),
    (Nvme, &[FLUSHED_WRITE], UpFreshness, UpNone, Goal::Rate(0.5)),
    (Nvme, &[ORDERED_WRITE, LARGE_WRITE], UpFreshness, UpNone, Goal::Rate(0.9)),
    (Nvme, &[READ, ORDERED_READ], UpFreshness, UpNone, Goal::Rate(0.95)),
    (Cloud, &[WRITE], UpFreshness, UpNone, Goal::Rate(4.0)),
    (Gathered, &[GATHERED_READ, GATHERED_WRITE], UpFreshness, UpNone, Goal::Rate(0.9)),
    (Cloud, &[WRITE.alone(), GATHERED_READ], UpFreshness, UpNone, Goal::Rate(0.9)),
    (CloudFull, &[WRITE], UpFreshness, UpNone, Goal::Rate(0.9)),
    (Memory, &[WRITE], UpFreshness, UpNone, Goal::Rate(0.95)),
    (SpdkMemory, &BESIDE_SPDK, UpFreshness, SpdkXts, Goal::Rate(1.3)),
    (Spdk, &[READ.through_spdk(), WRITE.through_spdk()], UpFreshness, SpdkXts, Goal::Rate(1.0)),
    (
        Spdk,
        &[ORDERED_READ.through_spdk(), ORDERED_WRITE.through_spdk()],
        UpFreshness,
        SpdkXts,
        Goal::Rate(0.9),
    ),
    (Spdk, &[LARGE_READ.through_spdk(), LARGE_WRITE.through_spdk()], UpFreshness, SpdkXts, Goal::Rate(0.9)),
    (NbdMemory, &[READ], NbdFreshness, NbdkitLuks, Goal::Rate(2.1)),
    (NbdMemory, &[WRITE], NbdFreshness, NbdkitLuks, Goal::Rate(2.6)),
    (NbdMemory, &[ORDERED_READ], NbdFreshness, NbdkitLuks, Goal::Rate(3.0)),
    (NbdMemory, &[ORDERED_WRITE], NbdFreshness, NbdkitLuks, Goal::Rate(3.2)),
    (Nbd, &[WRITE.alone()], NbdFreshness, QemuLuks, Goal::Rate(1.0)),
    (Nbd, &[WRITE], NbdFreshness, QemuLuks, Goal::Rate(3.0)),
    (Memory, &[ORDERED_READ], UpFreshness, UpNone, Goal::AddedCiphers(1.2)),
    (Memory, &[ORDERED_WRITE], UpFreshness, UpNone, Goal::AddedCiphers(1.5)),
    (Uncached, &[READ], UpFreshness, UpNone, Goal::Rate(0.5)),
    (Nvme, EACH, DaemonsFreshness, UpFreshness, Goal::Rate(0.7)),
    (Memory, EACH, DaemonsFreshness, UpFreshness, Goal::Rate(0.7)),
    (Throttled, LARGE, UpFreshness, UpNone, Goal::Rate(0.97)),
    (Throttled, LARGE, DaemonsFreshness, DaemonsNone, Goal::Rate(0.97)),
    (Scaling, &STRIPED, FourDisks, OneDisk, Goal::Rate(3.6)),
    (Memory, &[READ.alone()], UpFreshness, UpNone, Goal::AddedMicros(3.0)),
    (Memory, &[READ.alone()], DaemonsFreshness, DaemonsNone, Goal::AddedMicros(3.0)),
    (Flushes, &[FLUSHED_WRITE], UpFreshness, UpNone, Goal::LatencyTimes(2.1)),
    (Flushes, &[FLUSHED_WRITE], DaemonsFreshness, DaemonsNone, Goal::LatencyTimes(2.1)),
];

/// The microseconds that the default cipher takes to seal a sector which is in the CPU's cache.
pub(crate) fn time_cipher() -> f64 {
    const REPEATS: u32 = 2000;
    let cipher = SoftwareCipher::default();
    // The key is thrown away, so repeating a nonce does no harm.
    let (key, nonce) =
        (cipher.load_key(&Key::random()), Version { generation: 0, key_id: KeyId(0), counter: 0 });
    let time = |_| {
        let (mut data, start) = (Buf::zeroed(SECTOR_SIZE), Instant::now());
        for _ in 0..REPEATS {
            data = block_on(cipher.seal(&key, |_| nonce.nonce(0), data, black_box(&mut [[0; 16]])));
        }
        start.elapsed().as_secs_f64() * 1e6 / f64::from(REPEATS)
    };
    // A slow figure would excuse Hazel, so noise must not count.
    (0..200).map(time).fold(f64::INFINITY, f64::min)
}

/// The goal in words, what was measured, and whether that meets it.
fn judge(goal: Goal, own: &Row, other: &Row, cipher: f64) -> Option<(String, String, bool)> {
    let ratio = own.ratio(other)?;
    Some(match goal {
        Goal::Rate(least) => (format!("≥ {least}×"), format!("{ratio:.2}×"), ratio >= least),
        Goal::AddedCiphers(most) => {
            let added = own.beside(other, |own, other| Some(own.cpu? - other.cpu?))? / cipher;
            (format!("≤ {most}× the cipher's time more"), format!("{added:.2}×"), added <= most)
        }
        Goal::AddedMicros(most) => {
            let added = own.beside(other, |own, other| Some(own.p50? - other.p50?))?;
            (format!("≤ {most} µs more"), format!("{added:.1} µs"), added <= most)
        }
        Goal::LatencyTimes(most) => {
            let times = own.beside(other, |own, other| Some(own.p50? / other.p50?))?;
            (format!("≤ {most}× the latency"), format!("{times:.2}×"), times <= most)
        }
    })
}

pub(crate) fn print(results: &Results) {
    println!("\n## Targets\n\nThe cipher alone takes {:.2} µs a sector.\n", results.cipher);
    println!("| Work | Contestant | Beside | Target | Measured | |\n|---|---|---|---|--:|---|");
    let line = |work: &str, own: Kind, other: &str, (goal, measured, met): (String, String, bool)| {
        let verdict = if met { "met" } else { "**missed**" };
        println!("| {work} | {} | {other} | {goal} | {measured} | {verdict} |", own.name());
    };
    for &(experiment, workloads, own, other, goal) in TARGETS {
        for &workload in workloads {
            let cipher = results.cipher * f64::from(workload.sectors());
            let rows = results.row(experiment, workload, own).zip(results.row(experiment, workload, other));
            let disk = match experiment {
                Throttled => ", 500 MB/s",
                Memory | NbdMemory | SpdkMemory => ", in memory",
                Uncached => ", in memory, uncached",
                Cloud => ", cloud disk",
                CloudFull => ", cloud disk 90% full",
                Scaling => ", 100 MB/s each",
                Flushes => ", 1 ms flushes",
                _ => "",
            };
            if let Some(verdict) = rows.and_then(|(own, other)| judge(goal, own, other, cipher)) {
                line(&format!("{workload}{disk}"), own, &other.name(), verdict);
            }
        }
    }
    if let Some(row) = results.row(Sustained, WRITE, UpFreshness) {
        let (work, Sample { ios, seconds, stolen, .. }) = (format!("{WRITE}, sustained"), &row.samples[0]);
        if let Some(ios) = *ios {
            line(
                &work,
                UpFreshness,
                "the paper's 3",
                ("≤ 1.35 I/Os a write".into(), format!("{ios:.2}"), ios <= 1.35),
            );
        }
        let own_seconds = seconds.iter().zip(stolen).filter(|(_, share)| **share <= steal::NOTICEABLE);
        let longest = own_seconds.map(|(second, _)| second.max / 1e3).fold(0.0, f64::max);
        let goal = "no write over 50 ms, unless a hypervisor paused it".into();
        line(&work, UpFreshness, "", (goal, format!("{longest:.0} ms"), longest <= 50.0));
    }
    for &(kind, percent) in &results.idle {
        line("Idle", kind, "", ("< 1% of a core".into(), format!("{percent:.1}%"), percent < 1.0));
    }
}
