//! A stock Linux kernel as the tenant, in a QEMU guest. The checks are in the scripts beside this file.

mod disks;
#[cfg(feature = "rdma")]
mod package;
#[cfg(feature = "rdma")]
mod rdma;
mod tcp;

use std::path::Path;
use std::process::Command;

use hazel_tests::{binaries, repository, temp_dir};

/// Runs `script` in a guest with this much memory and a blank SSD, which takes options such as `,ms=64`.
fn passes(script: &str, memory: &str, ssd_mib: u64, ssd_options: &str) {
    passes_with(|guest| guest, &[], script, memory, ssd_mib, ssd_options);
}

/// The same, with further options for the guest and further arguments for the script.
fn passes_with(
    configure: fn(&mut Command) -> &mut Command,
    arguments: &[&Path],
    script: &str,
    memory: &str,
    ssd_mib: u64,
    ssd_options: &str,
) {
    let quoted = |path: &Path| format!("'{}'", path.display().to_string().replace('\'', r"'\''"));
    let files = temp_dir();
    std::fs::File::create(files.path().join("ssd"))
        .and_then(|ssd| ssd.set_len(ssd_mib << 20))
        .expect("a file");
    let this_program = std::env::current_exe().expect("the test has a path");
    let path = repository().join("tests/guest").join(script);
    let words = [&path, binaries(), &this_program].into_iter().chain(arguments.iter().copied());
    let commands = words.map(quoted).collect::<Vec<_>>().join(" ");
    let mut guest = Command::new(repository().join("scripts/guest"));
    configure(&mut guest);
    guest.args(["--nvme", &format!("ssd{ssd_options}"), "--timeout", "1500", "--", &commands]);
    let output = guest.current_dir(&files).env("GUEST_MEM", memory).output().expect("the script runs");
    let stdout = String::from_utf8_lossy(&output.stdout);
    println!("{stdout}{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && stdout.contains("s] passed"), "{script}: {}", output.status);
}
