//! Random reads, as the share of sets that have had an overwrite goes from none to all.
//!
//! Each volume is written once. Then one sector is overwritten in that share of its sets, and the store is
//! restarted with a cache of a hundredth of its set sectors.

use std::cell::Cell;
use std::num::NonZero;
use std::path::Path;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use hazel_core::{Inspect, Layout, MAX_TRANSFER, Query, SECTOR_SIZE, Seal, SealedDevice, Usage};
use hazel_remote::DiskFile;
use hazel_service::Size;
use hazel_store::{Budgets, Gather};
use serde::Serialize;

use crate::Outcome;
use crate::media::{Media, Open};

const PERCENTAGES: [u64; 6] = [0, 10, 25, 50, 75, 100];
const QUEUE_DEPTH: usize = 32;
/// The layout, and whether the gatherer runs.
const CONTESTANTS: [(Layout, bool); 3] =
    [(Layout::Inline, false), (Layout::Inline, true), (Layout::Plain, false)];

#[derive(Serialize)]
pub(crate) struct Row {
    overwritten_percent: u64,
    layout: String,
    gatherer: bool,
    /// The reads that were served while the gatherer caught up, before the samples.
    settling: Option<Sample>,
    samples: Vec<Sample>,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Sample {
    reads: u64,
    /// Of the device, the gatherer's included.
    commands: u64,
    seconds: f64,
}

impl Row {
    fn median(&self, figure: fn(&Sample) -> f64) -> f64 {
        let mut figures: Vec<_> = self.samples.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        figures[figures.len() / 2]
    }
}

struct Contestant {
    layout: Layout,
    media: Media,
    sectors: u64,
    budgets: Budgets,
}

impl Contestant {
    async fn new(path: &Path, size: Size, (layout, gatherer): (Layout, bool)) -> Outcome<Self> {
        let sectors = size.bytes().div_ceil((MAX_TRANSFER * SECTOR_SIZE) as u64) * MAX_TRANSFER as u64;
        let cache = usize::try_from(sectors)?.div_ceil(layout.set_sectors() * 100) * SECTOR_SIZE;
        // With no limit on its rate, which would only make it take longer to catch up.
        let gather = gatherer.then(|| Gather::at(NonZero::<u64>::MAX));
        let budgets = Budgets { cache, pending: 64 << 20, gather };
        let media = Media::format(DiskFile::scratch(path, layout == Layout::Inline)?, sectors, false).await?;
        let open = media.open(budgets).await?;
        let writes =
            stream::iter((0..sectors).step_by(MAX_TRANSFER)).map(|first| open.write(first, MAX_TRANSFER));
        writes.buffer_unordered(QUEUE_DEPTH).try_collect::<()>().await?;
        open.close().await?;
        Ok(Self { layout, media, sectors, budgets })
    }

    /// Each share includes the sets of the smaller ones.
    async fn overwrite(&self, percent: u64) -> Outcome<()> {
        let mut firsts: Vec<_> = (0..self.sectors).step_by(self.layout.set_sectors()).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut firsts);
        firsts.truncate(firsts.len() * usize::try_from(percent)? / 100);
        let open = self.media.open(self.budgets).await?;
        stream::iter(firsts)
            .map(|first| open.write(first, 1))
            .buffer_unordered(QUEUE_DEPTH)
            .try_collect::<()>()
            .await?;
        open.close().await
    }

    /// Reads until hardly any read is slow, and restarts, so that no pending list stands in for a stamp.
    async fn settle(&self) -> Outcome<Sample> {
        let (open, mut total, mut slow) = (self.media.open(self.budgets).await?, Sample::default(), 0);
        loop {
            let sample = self.measure(&open, Duration::from_millis(100)).await?;
            total.reads += sample.reads;
            total.commands += sample.commands;
            total.seconds += sample.seconds;
            let before =
                std::mem::replace(&mut slow, open.volume.ask::<Usage>(Query::Usage).await?.slow_reads.get());
            if slow - before <= sample.reads / 1000 {
                return open.close().await.map(|()| total);
            }
        }
    }

    async fn measure(&self, open: &Open, length: Duration) -> Outcome<Sample> {
        let (began, commands, reads) = (Instant::now(), self.media.0.commands.get(), Cell::new(0));
        let reader = async |_| {
            while began.elapsed() < length {
                let seal = &mut [Seal::LOST];
                open.volume.read(fastrand::u64(..self.sectors), seal).await?;
                assert!(seal[0].has_data(), "every sector was written");
                reads.update(|reads| reads + 1);
                // A file in memory never makes a read wait.
                futures_lite::future::yield_now().await;
            }
            Outcome::Ok(())
        };
        try_join_all((0..QUEUE_DEPTH).map(reader)).await?;
        Ok(Sample {
            reads: reads.get(),
            commands: self.media.0.commands.get() - commands,
            seconds: began.elapsed().as_secs_f64(),
        })
    }
}

/// Prints a row of the table for each share.
pub(crate) async fn run(dir: &Path, size: Size, rounds: u32, length: Duration) -> Outcome<Vec<Row>> {
    let (mut contestants, mut all_rows) = (Vec::new(), Vec::new());
    for (number, kind) in CONTESTANTS.into_iter().enumerate() {
        contestants.push(Contestant::new(&dir.join(number.to_string()), size, kind).await?);
    }
    println!(
        "| Overwritten sets | `inline`: I/Os a read | IOPS | With the gatherer: I/Os a read | IOPS | `plain`: I/Os a read | IOPS |"
    );
    println!("|--:|--:|--:|--:|--:|--:|--:|");
    for overwritten_percent in PERCENTAGES {
        let mut rows = Vec::new();
        for contestant in &contestants {
            contestant.overwrite(overwritten_percent).await?;
            let gatherer = contestant.budgets.gather.is_some();
            let settling = if gatherer { Some(contestant.settle().await?) } else { None };
            let row = Row {
                overwritten_percent,
                layout: contestant.layout.to_string(),
                gatherer,
                settling,
                samples: Vec::new(),
            };
            rows.push((row, contestant.media.open(contestant.budgets).await?));
        }
        for _ in 0..rounds {
            for ((row, open), contestant) in rows.iter_mut().zip(&contestants) {
                row.samples.push(contestant.measure(open, length).await?);
            }
        }
        print!("| {overwritten_percent}% |");
        for (row, open) in rows {
            let commands = row.median(|sample| sample.commands as f64 / sample.reads as f64);
            print!(" {commands:.2} | {:.0} |", row.median(|sample| sample.reads as f64 / sample.seconds));
            open.close().await?;
            all_rows.push(row);
        }
        println!();
    }
    Ok(all_rows)
}
