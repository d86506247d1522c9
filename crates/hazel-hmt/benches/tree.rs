//! The paper's tree experiment: ten million updates spread over 1 PB, by hasher count and batch size.
//!
//! `cargo bench --workspace --bench tree` runs it; `HAZEL_TREE_UPDATES` sets another number of updates. A *batch* is the
//! updates between two settles, so no hashers with batches of one is a tree that updates its root on every
//! write. Each contestant first fills an empty tree, and prints its rate, the delay from the end of a batch
//! until the root is current, and its memory. Criterion then times overwrites in that full tree.

#[path = "../tests/support/heap.rs"]
mod heap;

use std::hint::black_box;
use std::time::{Duration, Instant};
use std::{env, fs};

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use futures_lite::future::block_on;
use hazel_hmt::{Hash, PAGE_LEAVES, Tree};

const KEY: [u8; 32] = [7; 32];
const PAPER_UPDATES: usize = 10_000_000;
const SETS: u64 = 1_000_000_000_000_000 / (144 * 4096);
const SETS_PER_PAGE: u64 = 192;

/// An update that shares no page with another, and the allocator's share.
const WORST_BYTES_PER_UPDATE: usize = 700;

const HASHERS: [usize; 5] = [0, 1, 2, 4, 8];
const BATCHES: [usize; 4] = [16, 256, 4096, 65_536];

fn available_memory() -> Option<usize> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let line = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(line.split_whitespace().next()?.parse::<usize>().ok()? * 1024)
}

/// How many updates each contestant gets.
fn choose_updates() -> usize {
    let (updates, why) = if let Ok(text) = env::var("HAZEL_TREE_UPDATES") {
        let updates = text.parse().ok().filter(|&updates| updates > 0);
        (updates.expect("HAZEL_TREE_UPDATES must be a positive number"), "HAZEL_TREE_UPDATES says so")
    } else if env::args().any(|argument| argument == "--bench") {
        let fit = available_memory().map_or(PAPER_UPDATES, |bytes| bytes / 2 / WORST_BYTES_PER_UPDATE);
        (fit.clamp(1, PAPER_UPDATES), "more might not fit in half of the available memory")
    } else {
        (256, "this is a test run")
    };
    println!("{updates} updates spread over {SETS} sets of 144 sectors (1 PB)");
    if updates < PAPER_UPDATES {
        println!("scaled down from the paper's {PAPER_UPDATES} updates, because {why}");
    }
    updates
}

/// Uniformly spread sets, the same in every run, placed in pages as the store places them.
fn choose_positions(updates: usize) -> Vec<u64> {
    let mut stream = blake3::Hasher::new().finalize_xof();
    let mut bytes = vec![[0; 8]; updates];
    stream.fill(bytes.as_flattened_mut());
    let sets = bytes.into_iter().map(|bytes| u64::from_le_bytes(bytes) % SETS);
    sets.map(|set| set / SETS_PER_PAGE * PAGE_LEAVES + set % SETS_PER_PAGE).collect()
}

/// Applies one batch, and returns how long the root then took to become current.
fn apply(tree: &Tree, batch: &[u64], round: u128) -> Duration {
    batch.iter().for_each(|&position| tree.set_leaf(position, Hash::from_bytes(round.to_le_bytes())));
    let written = Instant::now();
    black_box(block_on(tree.settle()));
    written.elapsed()
}

fn fill_and_report(hashers: usize, batch: usize, positions: &[u64]) -> Tree {
    let mut delays = Vec::with_capacity(positions.len().div_ceil(batch));
    let heap_before = heap::bytes_in_use();
    let tree = Tree::new(&KEY, hashers).expect("the hashers start");
    let start = Instant::now();
    delays.extend(positions.chunks(batch).map(|batch| apply(&tree, batch, 1)));
    let rate = positions.len() as f64 / start.elapsed().as_secs_f64();
    let mebibytes = heap::bytes_in_use().saturating_sub(heap_before) as f64 / f64::from(1 << 20);

    delays.sort_unstable();
    let [median, p95] = [50, 95].map(|percent| delays[delays.len() * percent / 100]);
    println!(
        "\n{hashers} hashers, batches of {batch}: {rate:.0} updates/s; \
         root current after {median:.1?} (median), {p95:.1?} (p95); {mebibytes:.1} MiB"
    );
    tree
}

fn updates(criterion: &mut Criterion) {
    let positions = choose_positions(choose_updates());
    let batched = HASHERS.into_iter().flat_map(|hashers| BATCHES.map(|batch| (hashers, batch)));
    let mut group = criterion.benchmark_group("updates");
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    for (hashers, batch) in [(0, 1)].into_iter().chain(batched).filter(|&(_, batch)| batch <= positions.len())
    {
        // Filled on first use, so that a contestant that the command line leaves out costs nothing.
        let mut tree = None;
        let mut batches = positions.chunks_exact(batch).cycle().zip(2..);
        group.throughput(Throughput::Elements(batch as u64));
        group.bench_function(BenchmarkId::new(format!("{hashers}-hashers"), batch), |bencher| {
            let tree = tree.get_or_insert_with(|| fill_and_report(hashers, batch, &positions));
            bencher.iter(|| batches.next().map(|(batch, round)| apply(tree, batch, round)));
        });
    }
    group.finish();
}

fn set_hashing(criterion: &mut Criterion) {
    let tree = Tree::new(&KEY, 0).expect("no thread is started");
    let mut group = criterion.benchmark_group("set-hashing");
    group.throughput(Throughput::Bytes(4096));
    group.bench_function("block", |bencher| bencher.iter(|| tree.hash_block(black_box(&[1; 4096]))));
    group.finish();
}

criterion_group!(benches, updates, set_hashing);
criterion_main!(benches);
