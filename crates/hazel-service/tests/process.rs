//! How `run_main` ends a process. It must own the main thread, so this test has no harness and runs
//! itself as each misbehaving service.
#![allow(clippy::unwrap_used)]

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, Output, Stdio};
use std::{env, thread};

use hazel_service::{Failure, announce, harden, run_main};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const BEHAVIOUR: &str = "HAZEL_TEST_BEHAVIOUR";

fn main() -> ExitCode {
    if let Ok(behaviour) = env::var(BEHAVIOUR) {
        return service(&behaviour);
    }
    let (output, stderr) = run("panics on a thread", None);
    assert_eq!(output.status.signal(), Some(Signal::SIGABRT as i32), "{stderr}");

    let (output, stderr) = run("finds tampering while stopping", Some(Signal::SIGINT));
    assert_eq!(output.status.code(), Some(3));
    assert!(stderr.contains("sample: cannot stop: the disk is old\n"), "{stderr}");

    let (output, stderr) = run("never stops", Some(Signal::SIGTERM));
    assert_eq!(output.status.code(), Some(0));
    assert!(stderr.contains("stopping takes too long"), "{stderr}");
    ExitCode::SUCCESS
}

fn service(behaviour: &str) -> ExitCode {
    run_main("sample", async |shutdown| {
        harden()?;
        announce("ready");
        match behaviour {
            "panics on a thread" => {
                let _ = thread::spawn(|| panic!("on purpose")).join();
                Ok(())
            }
            "finds tampering while stopping" => {
                shutdown.requested().await;
                Err(Failure::tampering("the disk is old").context("cannot stop"))
            }
            _ => loop {
                thread::park();
            },
        }
    })
}

fn run(behaviour: &str, signal: Option<Signal>) -> (Output, String) {
    let mut child = Command::new(env::current_exe().unwrap())
        .env(BEHAVIOUR, behaviour)
        .env_remove("HAZEL_LOG")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    assert_eq!(BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap(), "ready");
    kill(Pid::from_raw(child.id().cast_signed()), signal).unwrap();
    let output = child.wait_with_output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    (output, stderr)
}
