//! The fixed seeds that every change must pass.

use std::num::NonZero;

const SEEDS: u64 = 2000;

#[test]
fn fixed_seeds_keep_every_promise_and_meet_every_kind_of_fault() {
    let cores = std::thread::available_parallelism().unwrap_or(NonZero::<usize>::MIN);
    let (totals, failure) = hazel_simulator::run_many(0..SEEDS, cores, || true);
    println!("{totals}");
    if let Some(failure) = failure {
        panic!("{failure}");
    }
    assert_eq!(totals.missing(), [""; 0], "these never happened");
}

#[test]
fn a_seed_always_runs_the_same_way() {
    let run = |seed| hazel_simulator::run(seed, false).unwrap_or_else(|failure| panic!("{failure}"));
    let first: Vec<_> = (0..40).map(run).collect();
    // Another thread and another order, so that nothing carries over unnoticed.
    let again = std::thread::spawn(move || (0..40).rev().map(run).collect::<Vec<_>>()).join().unwrap();
    assert!(first.iter().eq(again.iter().rev()));
    assert!(first.windows(2).all(|pair| pair[0].trace_hash != pair[1].trace_hash));
}
