//! `hazelctl doctor` and `selftest`.

use std::path::Path;

use hazel_deploy::{doctor, selftest};
use hazel_service::Failure;
use serde::Serialize;

use crate::output::{self, say};
use crate::report;

#[derive(Serialize)]
struct Diagnosis {
    passed: bool,
    checks: Vec<doctor::Finding>,
}

#[derive(Serialize)]
struct Selftest {
    passed: bool,
    ciphers: Vec<selftest::Entry>,
}

pub(crate) fn doctor(dir: Option<&Path>) -> Result<(), Failure> {
    let checks = doctor::diagnose(dir)?;
    let failed = checks.iter().filter(|finding| finding.state == doctor::State::Failed).count();
    if output::is_json() {
        output::print_json(&Diagnosis { passed: failed == 0, checks })?;
    } else {
        checks.iter().for_each(say);
        if dir.is_none() {
            say("note: to check a deployment too, name it with --dir DIR, or set HAZEL_DIR");
        }
    }
    if failed == 0 { Ok(()) } else { Err(Failure::new(format!("{failed} of the checks failed"))) }
}

pub(crate) fn selftest() -> Result<(), Failure> {
    let ciphers = selftest::test_ciphers()?;
    let failed: Vec<_> =
        ciphers.iter().filter(|it| it.state == selftest::State::Failed).map(|it| it.name.clone()).collect();
    if output::is_json() {
        output::print_json(&Selftest { passed: failed.is_empty(), ciphers })?;
    } else {
        ciphers.iter().map(describe_cipher).for_each(say);
    }
    if failed.is_empty() { Ok(()) } else { Err(Failure::new(format!("{} failed", failed.join(" and ")))) }
}

fn describe_cipher(entry: &selftest::Entry) -> String {
    let (name, detail) = (&entry.name, entry.detail.as_deref().unwrap_or("on the CPU"));
    let [seal, open] =
        [entry.seal_bytes_per_second, entry.open_bytes_per_second].map(|it| report::bytes(it.unwrap_or(0)));
    match entry.state {
        selftest::State::Passed => {
            format!("{name}: passed; one thread seals {seal}/s and opens {open}/s ({detail})")
        }
        selftest::State::Failed => format!("{name}: FAILED: {detail}"),
        selftest::State::Absent => format!("{name}: absent: {detail}"),
    }
}
