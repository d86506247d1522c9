//! Medians and their spread, as a Markdown table.

use std::path::Path;

use hazel_service::Size;
use hazel_tests::SECTOR;
use serde::Serialize;

use crate::contestant::Kind;
use crate::workload::{Sample, Workload};

#[derive(Serialize)]
pub(crate) struct Row {
    workload: Workload,
    contestant: Kind,
    pub(crate) samples: Vec<Sample>,
}

impl Row {
    pub(crate) fn new(workload: &Workload, contestant: Kind) -> Self {
        Self { workload: *workload, contestant, samples: Vec::new() }
    }

    /// The least, the median and the greatest.
    fn spread(&self, figure: fn(&Sample) -> f64) -> [f64; 3] {
        let mut figures: Vec<_> = self.samples.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        [0, figures.len() / 2, figures.len() - 1].map(|index| figures[index])
    }

    fn median(&self, figure: fn(&Sample) -> f64) -> f64 {
        self.spread(figure)[1]
    }
}

pub(crate) fn print_heading(dir: &Path, size: Size, rounds: u32, seconds: u64) {
    println!("Volumes of {size} in {dir:?}; medians of {rounds} rounds of {seconds} s.\n");
    println!("| Workload | Contestant | IOPS | Spread | Ratio | MB/s | p50 µs | p99 µs | CPU µs | MiB |");
    println!("|---|---|--:|--:|--:|--:|--:|--:|--:|--:|");
}

pub(crate) fn print_rows(rows: &[Row]) {
    let mut baseline = None;
    for (index, row) in rows.iter().enumerate() {
        let [least, iops, most] = row.spread(|sample| sample.iops);
        if row.contestant.is_baseline() {
            baseline = Some(iops);
        }
        let ratio = baseline
            .filter(|_| !row.contestant.is_baseline())
            .map(|baseline| format!("{:.2}", iops / baseline));
        println!(
            "| {} | {} | {iops:.0} | ±{:.0}% | {} | {:.0} | {:.0} | {:.0} | {:.1} | {:.0} |",
            if index == 0 { row.workload.name } else { "" },
            row.contestant.name(),
            (most - least) / iops * 50.0,
            ratio.unwrap_or_default(),
            iops * f64::from(row.workload.sectors) * SECTOR as f64 / 1e6,
            row.median(|sample| sample.p50),
            row.median(|sample| sample.p99),
            row.median(|sample| sample.cpu),
            row.median(|sample| sample.memory as f64 / f64::from(1 << 20)),
        );
    }
}
