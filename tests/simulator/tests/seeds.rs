//! The fixed seeds that every change must pass.

use std::num::NonZero;

use hazel_simulator::Layout;

const SEEDS: u64 = 2000;

fn keeps_every_promise_and_meets_every_kind_of_fault(layout: Layout) {
    let cores = std::thread::available_parallelism().unwrap_or(NonZero::<usize>::MIN);
    let (totals, failure) = hazel_simulator::run_many(&[layout], 0..SEEDS, cores, || true);
    println!("{totals}");
    if let Some(failure) = failure {
        panic!("{failure}");
    }
    assert_eq!(totals.missing(layout), [""; 0], "these never happened");
}

#[test]
fn fixed_seeds_pass_on_the_plain_layout() {
    keeps_every_promise_and_meets_every_kind_of_fault(Layout::Plain);
}

#[test]
fn fixed_seeds_pass_on_the_inline_layout() {
    keeps_every_promise_and_meets_every_kind_of_fault(Layout::Inline);
}

/// In this seed, snapshots fill the disk, which then refuses a resend while the log has no room.
#[test]
fn a_write_fails_if_only_freeing_space_could_make_room_in_the_log() {
    hazel_simulator::run(Layout::Inline, 58_683, false).unwrap_or_else(|failure| panic!("{failure}"));
}

/// In this seed, damaged sectors keep a set scattered, however often the rest of it is moved.
#[test]
fn an_idle_disk_does_not_gather_a_damaged_set_for_ever() {
    hazel_simulator::run(Layout::Plain, 86_628, false).unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn a_seed_always_runs_the_same_way() {
    let runs = || (0..30).flat_map(|seed| Layout::ALL.map(|layout| (layout, seed)));
    let run = |(layout, seed)| {
        hazel_simulator::run(layout, seed, false).unwrap_or_else(|failure| panic!("{failure}"))
    };
    let first: Vec<_> = runs().map(run).collect();
    // Another thread and another order, so that nothing carries over unnoticed.
    let again = std::thread::spawn(move || runs().rev().map(run).collect::<Vec<_>>()).join().unwrap();
    assert!(first.iter().eq(again.iter().rev()));
    assert!(first.windows(2).all(|pair| pair[0].trace_hash != pair[1].trace_hash));
}

/// In this seed, a takeover fences a gateway off while it opens the copies, and a restored broker then forgets that.
#[test]
fn a_gateway_links_its_copies_again_if_they_fail_before_it_serves() {
    hazel_simulator::run(Layout::Plain, 232_229, false).unwrap_or_else(|failure| panic!("{failure}"));
}

/// In this seed, a gateway that is cut off from the broker loses a volume with one copy, and gets it back once that is stale.
#[test]
fn a_gateway_serves_no_copy_on_the_word_of_an_old_list() {
    hazel_simulator::run(Layout::Inline, 717_685, false).unwrap_or_else(|failure| panic!("{failure}"));
}

/// In this seed, a gateway that is cut off from the broker takes a current copy, which has lost a write, for a stale one.
#[test]
fn an_old_list_cannot_make_a_current_copy_forget_its_loss() {
    hazel_simulator::run(Layout::Plain, 200_461, false).unwrap_or_else(|failure| panic!("{failure}"));
}

/// In these seeds, the broker is restored just after it has removed a copy.
#[test]
fn a_copy_is_removed_again_if_a_restored_broker_brings_it_back() {
    for seed in [192_477, 325_005, 393_533] {
        hazel_simulator::run(Layout::Plain, seed, false).unwrap_or_else(|failure| panic!("{failure}"));
    }
}

/// In this seed, more reads wait for a new session than the replay window is wide.
#[test]
fn a_burst_of_commands_is_not_taken_for_a_replay() {
    hazel_simulator::run(Layout::Inline, 19_008_489, false).unwrap_or_else(|failure| panic!("{failure}"));
}
