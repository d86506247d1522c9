//! The speed that Hazel aims for, held against a run. Whatever the run left out is left out here.

use std::hint::black_box;
use std::time::Instant;

use futures_lite::future::block_on;
use hazel_buf::Buf;
use hazel_core::{Cipher, Key, KeyId, SECTOR_SIZE, SoftwareCipher, Version};

use crate::contestant::Kind::{self, *};
use crate::experiment::Experiment::{
    self, Cloud, CloudFull, Flushes, Gathered, Memory, Nbd, Nvme, Scaling, Spdk, Sustained, Throttled,
};
use crate::experiment::STRIPED;
use crate::results::{Results, Row};
use crate::steal;
use crate::workload::{
    FLUSHED_WRITE, GATHERED_READ, GATHERED_WRITE, LARGE_READ, LARGE_WRITE, MIX, ORDERED_READ, ORDERED_WRITE,
    READ, Sample, WRITE, Workload,
};

#[derive(Clone, Copy)]
enum Goal {
    Rate(f64),
    /// The same, unless the baseline is so fast that the cipher's time alone would break the ratio. Then the
    /// added CPU time may be twice the cipher's.
    RateOrCipher(f64),
    AddedMicros(f64),
    LatencyTimes(f64),
}

const SMALL: &[Workload] = &[READ, WRITE, MIX];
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
    (Nbd, &[READ, WRITE], NbdFreshness, NbdkitLuks, Goal::Rate(1.1)),
    (Nbd, LARGE, NbdFreshness, NbdkitLuks, Goal::Rate(1.5)),
    (Nbd, &[READ, WRITE], NbdFreshness, NbdkitFile, Goal::Rate(0.95)),
    (Nbd, &[READ, WRITE, LARGE_READ, LARGE_WRITE], NbdNone, NbdkitFile, Goal::Rate(1.0)),
    (Spdk, &[READ, Workload { from_spdk: true, ..READ }], UpFreshness, SpdkRam, Goal::Rate(0.8)),
    (Nbd, SMALL, NbdFreshness, NbdNone, Goal::RateOrCipher(0.85)),
    (Nvme, SMALL, DaemonsFreshness, DaemonsNone, Goal::RateOrCipher(0.85)),
    (Nbd, LARGE, NbdFreshness, NbdNone, Goal::RateOrCipher(0.7)),
    (Nvme, LARGE, DaemonsFreshness, DaemonsNone, Goal::RateOrCipher(0.7)),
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
        Goal::RateOrCipher(least) if ratio < least => {
            let cpu = other.median(|sample| sample.cpu)?;
            if cpu / (cpu + cipher) >= least {
                return judge(Goal::Rate(least), own, other, cipher);
            }
            let (added, most) = (own.beside(other, |own, other| Some(own.cpu? - other.cpu?))?, 2.0 * cipher);
            let goal = format!("{least}×, which the cipher alone breaks; so ≤ {most:.1} µs more CPU");
            (goal, format!("{ratio:.2}×, {added:.1} µs"), added <= most)
        }
        Goal::Rate(least) | Goal::RateOrCipher(least) => {
            (format!("≥ {least}×"), format!("{ratio:.2}×"), ratio >= least)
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
            let cipher = results.cipher * f64::from(workload.sectors);
            let rows = results.row(experiment, workload, own).zip(results.row(experiment, workload, other));
            let disk = match experiment {
                Throttled => ", 500 MB/s",
                Memory => ", in memory",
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
