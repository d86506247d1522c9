//! The Debian package, under systemd.

use std::path::Path;
use std::process::Command;

use hazel_tests::{binaries, repository, run, temp_dir};

use crate::passes_with;

#[test]
fn the_package_serves_and_recovers_under_systemd() {
    let output = temp_dir();
    let mut package = Command::new(repository().join("scripts/package"));
    package.arg("--fast").arg("--binaries").arg(binaries()).arg("--output").arg(output.path());
    let package = run(&mut package).success().stdout;
    // One CPU is quicker to emulate than two.
    let configure: fn(&mut Command) -> &mut Command =
        |guest| guest.args(["--systemd", "--tpm"]).env("GUEST_CPUS", "1");
    passes_with(configure, &[Path::new(package.trim_end())], "package.sh", "2G", 512, ",ms=64");
}
