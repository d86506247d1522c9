//! The simulator's command line.

use std::num::NonZero;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use hazel_simulator::Layout;

/// Runs Hazel against a lying disk, a hostile network and power cuts, until a promise is broken.
#[derive(Parser)]
struct Options {
    /// plain or inline [default: each seed on both]
    #[arg(long, value_parser = layout)]
    layout: Option<Layout>,
    /// Run this seed alone
    #[arg(long, conflicts_with_all = ["from", "seeds", "minutes", "threads"])]
    seed: Option<u64>,
    /// Print every event of that seed, and the services' logs
    #[arg(long, requires = "seed")]
    trace: bool,
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// Stop after this many seeds
    #[arg(long)]
    seeds: Option<u64>,
    /// Run only the seeds that have mirrors, and count only those in --from and --seeds
    #[arg(long, conflicts_with = "seed")]
    mirrors: bool,
    /// Stop after this many minutes
    #[arg(long)]
    minutes: Option<u32>,
    /// How many seeds run at once [default: one for each core]
    #[arg(long)]
    threads: Option<NonZero<usize>>,
}

fn layout(name: &str) -> Result<Layout, &'static str> {
    Layout::ALL.into_iter().find(|layout| layout.to_string() == name).ok_or("use plain or inline")
}

fn main() -> ExitCode {
    let options = Options::parse();
    if options.trace {
        tracing_subscriber::fmt().without_time().init();
    }
    let layouts = options.layout.as_ref().map_or(&Layout::ALL[..], std::slice::from_ref);
    let failure = match options.seed {
        Some(seed) => layouts.iter().find_map(|&layout| {
            hazel_simulator::run(layout, seed, options.trace)
                .map(|report| println!("{}trace hash on {layout}: {:016x}", report.totals, report.trace_hash))
                .err()
        }),
        None => {
            let seeds = options.from..options.from.saturating_add(options.seeds.unwrap_or(u64::MAX));
            let seeds = seeds.map(|it| if options.mirrors { hazel_simulator::mirror_seed(it) } else { it });
            let cores = std::thread::available_parallelism().unwrap_or(NonZero::<usize>::MIN);
            let limit = options.minutes.map_or(Duration::MAX, |minutes| Duration::from_mins(minutes.into()));
            let started = Instant::now();
            let (totals, failure) =
                hazel_simulator::run_many(layouts, seeds, options.threads.unwrap_or(cores), || {
                    started.elapsed() < limit
                });
            print!("{totals}");
            failure
        }
    };
    failure.map_or(ExitCode::SUCCESS, |failure| {
        eprintln!("{failure}");
        ExitCode::FAILURE
    })
}
