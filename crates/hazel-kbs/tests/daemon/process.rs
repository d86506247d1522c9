//! A child process that does not outlive its test.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Child;

use hazel_service::Address;
use hazel_tests::wait_for;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Killed with SIGKILL when dropped.
pub(crate) struct Process(pub(crate) Child);

impl Process {
    pub(crate) fn ready(&mut self) -> Address {
        let line = BufReader::new(self.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        assert!(line.starts_with("ready"), "{line}");
        line.split(',').next().unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    }

    pub(crate) fn stop(&mut self, signal: Signal) -> Option<i32> {
        kill(Pid::from_raw(self.0.id().cast_signed()), signal).unwrap();
        self.exit_status()
    }

    pub(crate) fn exit_status(&mut self) -> Option<i32> {
        wait_for("it to exit", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }

    pub(crate) fn proc_file(&self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{name}", self.0.id())).unwrap()
    }

    /// The thread that takes signals is the first to start.
    pub(crate) fn wait_for_signal_thread(&self) {
        wait_for("a second thread", || !self.proc_file("status").contains("Threads:\t1\n"));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}
