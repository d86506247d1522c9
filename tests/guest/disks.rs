//! Disks that make Hazel wait.

use std::process::Command;
use std::time::Duration;

use hazel_rt::fs::{File, Mode};
use hazel_rt::{block_on, sleep, spawn, timeout};
use hazel_tests::run;

use crate::passes;

#[test]
fn a_disk_that_is_busy_is_reset_or_stalls_only_makes_its_own_requests_wait() {
    passes("busy-disks.sh", "2G", 256, ",ms=64");
}

#[test]
#[ignore = "it needs the devices of busy-disks.sh, which runs it"]
fn a_stalled_disk_leaves_kernel_threads_for_the_others() {
    let dmsetup = |action| run(Command::new("dmsetup").args([action, "--noudevsync", "striped"])).success();
    let open = |path| File::from_std(std::fs::File::open(path).expect("a device"), Mode::Ring);
    let (stalled, other) = (open("/dev/dm-0"), open("/dev/nvme0n1"));
    dmsetup("suspend");
    let test = async {
        let flush = |file: File| spawn(async move { file.sync_data().await });
        let flushes: Vec<_> = std::iter::repeat_n(stalled, 100).map(flush).collect();
        sleep(Duration::from_millis(100)).await;
        let outcome = timeout(Duration::from_secs(30), other.sync_data()).await;
        let were_stalled = flushes.iter().all(|flush| !flush.is_finished());
        dmsetup("resume");
        outcome.expect("the other disk does not wait").expect("a flush");
        assert!(were_stalled);
        for flush in flushes {
            flush.await.expect("a flush");
        }
    };
    block_on(test).expect("io_uring works");
}

#[test]
fn devices_that_are_renamed_shrink_or_freeze_hold_up_no_other_volume() {
    passes("sick-disks.sh", "2G", 1, "");
}

#[test]
fn ext4_comes_through_the_states_that_a_power_cut_leaves() {
    let replay = std::path::Path::new(env!("CARGO_BIN_EXE_replay-log"));
    crate::passes_with(|guest| guest, &[replay], "power-cuts.sh", "1G", 16, "");
}
