//! Runs the manual's `sh` blocks. Loopback has the addresses that they use, and `swtpm` stands in for the TPM.

use std::process::Command;

use hazel_tests::{Process, binaries, isolated, repository, run, temp_dir};
use nix::sys::signal::Signal;

use crate::attestation::Swtpm;

/// The commands of a page. Each `init` or `up` that starts a block starts a new example.
fn examples(page: &str) -> Vec<Vec<String>> {
    let text = std::fs::read_to_string(repository().join("docs").join(page)).expect("the page exists");
    let mut examples = Vec::<Vec<_>>::new();
    for block in text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next()) {
        if block.starts_with("hazelctl init") || block.starts_with("hazelctl up") {
            examples.push(Vec::new());
        }
        examples
            .last_mut()
            .expect("the page starts with a deployment")
            .extend(block.lines().map(String::from));
    }
    examples
}

fn follow(page: &str) {
    run(Command::new("ip").args(["address", "replace", "192.0.2.1/24", "dev", "lo"])).success();
    let (tpm, examples) = (Swtpm::start(), examples(page));
    assert!(!examples.is_empty());
    for lines in examples {
        let (dir, mut services) = (temp_dir(), Vec::new());
        let state = dir.path().join("state");
        let mut exports =
            format!("PATH={:?}:$PATH; export XDG_STATE_HOME={state:?}; unset \"${{!HAZEL_@}}\"", binaries());
        let etcd = || Process::spawn(Command::new("etcd").current_dir(&dir));
        let _etcd = lines[0]
            .contains("--etcd")
            .then(etcd)
            .inspect(|etcd| etcd.wait_log(&["ready to serve client requests"]));
        for line in lines {
            let line =
                line.replace("--attestation tpm", &format!("--attestation tpm --tpm {}", tpm.socket()));
            let start = |line: &str| {
                Process::spawn(
                    Command::new("bash").args(["-ec", &format!("{exports}; {line}")]).current_dir(&dir),
                )
            };
            match line.strip_suffix(" &") {
                Some(service) => services.push_mut(start(&format!("exec {service}"))).wait_ready(),
                None if line.starts_with("export ") => exports = format!("{exports}; {line}"),
                None => drop(start(&line).wait().success()),
            }
        }
        services.iter_mut().rev().for_each(|service| drop(service.stop_with(Signal::SIGTERM)));
    }
}

#[test]
fn the_commands_for_deploying_work() {
    isolated(|| follow("deploying.md"));
}

#[test]
fn the_commands_for_operating_work() {
    isolated(|| follow("operating.md"));
}

#[test]
fn the_commands_for_settings_tenants_and_attestation_work() {
    isolated(|| ["configuration.md", "tenants.md", "attestation.md"].into_iter().for_each(follow));
}

#[test]
fn the_commands_for_snapshots_and_backups_work() {
    isolated(|| follow("snapshots.md"));
}

#[test]
fn the_commands_for_mirrors_work() {
    isolated(|| follow("mirrors.md"));
}
