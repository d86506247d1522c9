//! A stock Linux kernel as the tenant, in a QEMU guest. The checks are in the scripts beside this file.

use std::path::Path;
use std::process::Command;

use hazel_tests::{binaries, repository, temp_dir};

/// Runs `script` in a guest with this much memory and a blank SSD.
fn passes(script: &str, memory: &str, ssd_mib: u64) {
    let quoted = |path: &Path| format!("'{}'", path.display().to_string().replace('\'', r"'\''"));
    let files = temp_dir();
    std::fs::File::create(files.path().join("ssd"))
        .and_then(|ssd| ssd.set_len(ssd_mib << 20))
        .expect("a file");
    let commands =
        format!("{} {}", quoted(&repository().join("tests/guest").join(script)), quoted(binaries()));
    let mut guest = Command::new(repository().join("scripts/guest"));
    guest.args(["--nvme", "ssd", "--timeout", "1500", "--", &commands]);
    let output = guest.current_dir(&files).env("GUEST_MEM", memory).output().expect("the script runs");
    let stdout = String::from_utf8_lossy(&output.stdout);
    println!("{stdout}{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && stdout.contains("s] passed"), "{script}: {}", output.status);
}

#[test]
fn stock_tools_and_ext4_work() {
    passes("stock-tools.sh", "2G", 256);
}

#[test]
fn ext4_under_load_survives_a_kill_of_each_service() {
    passes("crashes.sh", "2G", 16);
}

#[test]
fn writing_four_times_the_memory_through_the_page_cache_does_not_deadlock() {
    passes("write-back.sh", "160M", 1024);
}
