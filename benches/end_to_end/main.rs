//! Measures whole paths side by side: `cargo bench --bench end_to_end -- --help`.
//!
//! Every contestant's volume is filled first. The contestants then take turns, round after round, so that a
//! noisy machine weighs on all alike. Compare figures within one run only.

mod contestant;
mod fio;
mod nvme;
mod peer;
mod report;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use contestant::{Contestant, Kind};
use hazel_service::Size;
use report::Row;
use workload::Workload;

#[derive(Parser)]
struct Options {
    /// Where the disk files go
    #[arg(long, default_value = "/dev/shm")]
    dir: PathBuf,
    /// The size of each volume
    #[arg(long, default_value = "1G")]
    size: Size,
    /// The length of one measurement
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u64).range(1..))]
    seconds: u64,
    /// How often each is repeated
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Who takes part. Each row is compared with the last contestant before it that has no protection
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "up-none,up-freshness,daemons-none,daemons-freshness"
    )]
    contestants: Vec<Kind>,
    /// Runs only the workloads whose names contain this
    #[arg(long, default_value = "")]
    workloads: String,
    /// Also writes every sample to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Cargo passes this to every benchmark.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let options = Options::parse();
    let disks = tempfile::TempDir::with_prefix_in("hazel-bench-", std::path::absolute(&options.dir)?)?;
    let deployments: Vec<_> =
        options.contestants.iter().map(|kind| kind.deploy(disks.path(), options.size)).collect();
    let contestants: Vec<_> = options
        .contestants
        .iter()
        .zip(&deployments)
        .map(|(kind, it)| Contestant::start(*kind, it.as_ref(), disks.path(), options.size))
        .collect();

    report::print_heading(&options.dir, options.size, options.rounds, options.seconds);
    let mut all_rows = Vec::new();
    for workload in Workload::ALL.iter().filter(|workload| workload.name.contains(&options.workloads)) {
        let mut rows: Vec<_> =
            contestants.iter().map(|contestant| Row::new(workload, contestant.kind)).collect();
        for _ in 0..options.rounds {
            for (row, contestant) in rows.iter_mut().zip(&contestants) {
                row.samples.push(contestant.measure(*workload, Duration::from_secs(options.seconds)));
            }
        }
        report::print_rows(&rows);
        all_rows.extend(rows);
    }
    if let Some(path) = options.json {
        std::fs::write(path, serde_json::to_string_pretty(&all_rows)?)?;
    }
    Ok(())
}
