//! The tenant connects over NVMe/TCP.

use std::path::PathBuf;
use std::process::Command;

use hazel_tests::{binaries, repository, temp_dir};

use crate::{passes, passes_with};

/// The directory of tools that a script prints.
fn fetched(script: &str, arguments: &[&str]) -> PathBuf {
    let output =
        Command::new(repository().join("scripts").join(script)).args(arguments).output().expect("it runs");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stdout).trim_end().into()
}

#[test]
fn stock_tools_and_ext4_work() {
    passes("stock-tools.sh", "2G", 256, "");
}

#[test]
fn ext4_under_load_survives_a_kill_of_each_service() {
    passes("crashes.sh", "2G", 16, "");
}

#[test]
fn writing_four_times_the_memory_through_the_page_cache_does_not_deadlock() {
    // Hazel locks its code in memory, and unoptimised that takes 50 MiB of this.
    passes("write-back.sh", "176M", 1024, "");
}

#[test]
fn postgresql_recovers_in_another_deployment_from_snapshots_that_were_taken_under_load() {
    passes("database.sh", "3G", 1, "");
}

#[test]
fn the_oldest_kernel_serves_itself_without_crashing() {
    passes_with(|guest| guest.args(["--kernel", "6.1"]), &[], "oldest-kernel.sh", "2G", 256, ",ms=64");
}

#[test]
fn the_inline_layout_works_on_an_ssd_with_metadata() {
    passes("inline.sh", "2G", 256, ",ms=64");
}

#[test]
fn hosts_and_hazel_prove_themselves_with_dh_hmac_chap() {
    passes("hosts.sh", "2G", 1, "");
}

#[test]
fn off_loopback_linux_connects_over_tls_or_not_at_all() {
    passes_with(
        |guest| guest.env("GUEST_CPUS", "1"),
        &[&fetched("fetch-tls-tools", &[])],
        "tls.sh",
        "2G",
        1,
        "",
    );
}

#[test]
fn the_csi_driver_passes_csi_sanity_and_formats_only_what_is_blank() {
    let [tls, sanity] = [fetched("fetch-tls-tools", &[]), fetched("fetch-kubernetes-tools", &["sanity"])];
    passes_with(|guest| guest.env("GUEST_CPUS", "1"), &[&tls, &sanity], "csi.sh", "2G", 1, "");
}

#[test]
fn a_virtual_machine_that_is_reverted_repeats_no_nonce() {
    let (files, script) = (temp_dir(), repository().join("tests/guest/revert.sh"));
    let output = Command::new(script).arg(binaries()).current_dir(&files).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

#[test]
fn no_plaintext_reaches_swap_under_a_small_limit_on_locked_memory() {
    passes_with(|guest| guest.env("GUEST_CPUS", "1"), &[], "swap.sh", "2G", 128, "");
}

#[test]
fn daemons_attest_with_a_tpm_and_volumes_appear_grow_and_have_small_sectors() {
    passes_with(|guest| guest.arg("--tpm").env("GUEST_CPUS", "1"), &[], "volumes.sh", "2G", 1, "");
}

#[test]
fn limits_and_outages_are_pauses_even_without_multipath() {
    passes_with(|guest| guest.env("GUEST_APPEND", "nvme_core.multipath=N"), &[], "pauses.sh", "2G", 1, "");
}

#[test]
fn a_write_that_linux_repeats_through_another_gateway_never_lands_late() {
    passes("shared.sh", "2G", 1, "");
}

#[test]
fn ext4_under_load_sees_no_error_while_a_server_and_then_the_active_gateway_are_killed() {
    passes("mirrors.sh", "2G", 16, "");
}
