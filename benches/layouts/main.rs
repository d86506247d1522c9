//! Compares the two disk layouts: `cargo bench --workspace --bench layouts -- --help`.
//!
//! It drives the store alone, on one thread, with no cipher and no network. Compare figures within one run only.

#[path = "../../crates/hazel-hmt/tests/support/heap.rs"]
mod heap;
mod locks;
mod media;
mod overhead;
mod sweep;

use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use hazel_core::Layout;
use hazel_service::Size;

type Outcome<T> = Result<T, Box<dyn Error>>;

#[derive(Parser)]
struct Options {
    /// Where the disk files go
    #[arg(long, default_value = "/dev/shm")]
    dir: PathBuf,
    /// The size of each volume in the sweep; 0 skips it
    #[arg(long, default_value = "1G")]
    size: Size,
    /// The length of one measurement, in milliseconds
    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u64).range(1..))]
    millis: u64,
    /// How often each is repeated
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The size of the volume whose overhead is measured, beside one a tenth of that. They take no space; 0 skips them
    #[arg(long, default_value = "20G")]
    span: Size,
    /// Also writes every figure to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Cargo passes this to every benchmark.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Outcome<()> {
    let options = Options::parse();
    let (mut rows, mut overheads) = (Vec::new(), Vec::new());
    let disks = tempfile::TempDir::with_prefix_in("hazel-bench-", &options.dir)?;
    hazel_rt::block_on(locks::run(disks.path()))??;
    if options.size.bytes() > 0 {
        let Options { dir, size, rounds, millis, .. } = &options;
        println!("\nRandom 4 KiB reads of {size} in {dir:?}; medians of {rounds} rounds of {millis} ms.\n");
        rows = hazel_rt::block_on(sweep::run(disks.path(), *size, *rounds, Duration::from_millis(*millis)))??;
    }
    if options.span.bytes() > 0 {
        println!("\nOverhead, and the checkpoint after {} random overwrites.\n", overhead::CHANGES);
        println!(
            "| Layout | Volume | Disk | Memory, MiB per TiB | Once aged | Checkpoint, blocks | ms |\n|---|--:|--:|--:|--:|--:|--:|"
        );
        let spans = [Size::new(options.span.bytes() / 10), options.span];
        for (layout, span) in Layout::ALL.into_iter().flat_map(|layout| spans.map(|span| (layout, span))) {
            let found = hazel_rt::block_on(overhead::measure(layout, span))??;
            println!(
                "| `{layout}` | {span} | {:.2}% | {:.1} | {:.1} | {} | {:.0} |",
                found.disk * 100.0,
                found.memory * 1024.0 * 1024.0,
                found.aged_memory * 1024.0 * 1024.0,
                found.checkpoint_blocks,
                found.checkpoint_seconds * 1e3
            );
            overheads.push(found);
        }
    }
    if let Some(path) = options.json {
        std::fs::write(path, format!("{:#}", serde_json::json!({ "sweep": rows, "overhead": overheads })))?;
    }
    Ok(())
}
