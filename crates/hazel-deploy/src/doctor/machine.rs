//! Checks of the kernel and the processor.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::keys::PACKAGED_DIR;
use hazel_rt::StartError;
use hazel_service::Failure;
use nix::sys::resource::{Resource, getrlimit};

use super::finding::{Check, Finding};
use super::site::Site;

const IO_URING: Check = Check("io_uring");
const LOCKED_MEMORY: Check = Check("locked memory");
const CPU: Check = Check("cpu");

pub(super) fn io_uring() -> Finding {
    match hazel_rt::probe() {
        Ok(()) => IO_URING.ok("it works"),
        Err(StartError::Blocked(error)) => {
            let fix = match read_proc("sys/kernel/io_uring_disabled").trim() {
                "1" | "2" => "run `sysctl kernel.io_uring_disabled=0`, and put that setting in /etc/sysctl.d",
                _ => {
                    "allow io_uring_setup, io_uring_enter and io_uring_register in the seccomp profile, which \
                     Docker's default does not, and use a kernel built with CONFIG_IO_URING"
                }
            };
            IO_URING.failed(format!("it is blocked or missing: {error}"), fix)
        }
        Err(StartError::KernelTooOld) => {
            IO_URING.failed("this kernel's is too old", "boot Linux 6.1 or later")
        }
        Err(error) => IO_URING.failed(error.to_string(), "raise those limits, or free some memory"),
    }
}

pub(super) fn locked_memory(site: &Site) -> Result<Finding, Failure> {
    if site.dir.as_deref() == Some(Path::new(PACKAGED_DIR)) && units_lift_the_limit() {
        return Ok(LOCKED_MEMORY.ok("the systemd units lift the limit"));
    }
    // Doing as a service does takes in capabilities and namespaces too.
    hazel_service::harden()?;
    let status = read_proc("self/status");
    let locked = status.lines().find_map(|line| line.strip_prefix("VmLck:")?.split_whitespace().next());
    if locked.is_some_and(|kib| kib != "0") {
        return Ok(LOCKED_MEMORY.ok("all memory can be locked"));
    }
    let limit = indicatif::BinaryBytes(getrlimit(Resource::RLIMIT_MEMLOCK)?.1);
    let risk = match (site.uses_rdma(), read_proc("swaps").lines().count() > 1) {
        (true, _) => "RDMA connections fail once their buffers reach that",
        (_, true) => "swap is on, so the buffers are cut down to that, and a library's copies may be swapped",
        _ => return Ok(LOCKED_MEMORY.ok(format!("the limit is {limit}, which does without swap and RDMA"))),
    };
    Ok(LOCKED_MEMORY.warning(
        format!("the limit is {limit}, and {risk}"),
        "start Hazel after `ulimit -l unlimited`, or from a unit with LimitMEMLOCK=infinity",
    ))
}

fn units_lift_the_limit() -> bool {
    let shown =
        Command::new("systemctl").args(["show", "--value", "-p", "LimitMEMLOCK", "hazel.service"]).output();
    shown.is_ok_and(|shown| shown.stdout == b"infinity\n")
}

pub(super) fn cpu() -> Finding {
    judge_cpu(&cpu_features())
}

struct Feature {
    name: &'static str,
    is_present: bool,
    /// Without it, each sector takes several times as long.
    is_needed: bool,
}

#[cfg(target_arch = "x86_64")]
fn cpu_features() -> Vec<Feature> {
    vec![
        Feature { name: "aes", is_present: is_x86_feature_detected!("aes"), is_needed: true },
        Feature { name: "pclmulqdq", is_present: is_x86_feature_detected!("pclmulqdq"), is_needed: true },
        Feature { name: "sse4.2", is_present: is_x86_feature_detected!("sse4.2"), is_needed: true },
        Feature { name: "avx2", is_present: is_x86_feature_detected!("avx2"), is_needed: false },
        Feature { name: "vaes", is_present: is_x86_feature_detected!("vaes"), is_needed: false },
        Feature { name: "avx512f", is_present: is_x86_feature_detected!("avx512f"), is_needed: false },
    ]
}

#[cfg(target_arch = "aarch64")]
fn cpu_features() -> Vec<Feature> {
    use std::arch::is_aarch64_feature_detected;
    vec![
        Feature { name: "aes", is_present: is_aarch64_feature_detected!("aes"), is_needed: true },
        Feature { name: "pmull", is_present: is_aarch64_feature_detected!("pmull"), is_needed: true },
        Feature { name: "crc", is_present: is_aarch64_feature_detected!("crc"), is_needed: true },
    ]
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn cpu_features() -> Vec<Feature> {
    vec![Feature { name: "AES instructions that Hazel knows", is_present: false, is_needed: true }]
}

fn judge_cpu(features: &[Feature]) -> Finding {
    let names = |wanted: fn(&&Feature) -> bool| {
        features.iter().filter(wanted).map(|feature| feature.name).collect::<Vec<_>>().join(", ")
    };
    match names(|feature| feature.is_needed && !feature.is_present).as_str() {
        "" => CPU.ok(format!("it has {}", names(|feature| feature.is_present))),
        missing => CPU.warning(
            format!("it lacks {missing}, so Hazel will be several times slower"),
            "in a virtual machine, pass the host's processor through (`-cpu host`); otherwise enable AES in the firmware",
        ),
    }
}

fn read_proc(name: &str) -> String {
    fs::read_to_string(format!("/proc/{name}")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_needed_feature_is_missed() {
        let judged = |has_aes| {
            let aes = Feature { name: "aes", is_present: has_aes, is_needed: true };
            judge_cpu(&[aes, Feature { name: "vaes", is_present: false, is_needed: false }]).to_string()
        };
        assert_eq!(judged(true), "ok       cpu: it has aes");
        assert!(judged(false).starts_with("warning  cpu: it lacks aes, so"));
    }
}
