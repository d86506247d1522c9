//! A child process whose output is kept, and which never outlives its test.

#![allow(unsafe_code)]

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use crate::wait_for;

/// How soon a service has promised to be gone after a signal.
const STOP_TIME: Duration = Duration::from_secs(10);

/// Runs a command to its end.
pub fn run(command: &mut Command) -> Exit {
    Process::spawn(command).wait()
}

/// A running program. Dropping it kills it, and a failing test prints its output.
pub struct Process {
    name: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    /// Starts `command`. It is also killed when the calling thread ends, however that happens.
    pub fn spawn(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().expect("a temporary file"));
        let reopen = |file: &NamedTempFile| file.reopen().expect("the file exists");
        command.stdin(Stdio::null()).stdout(reopen(&stdout)).stderr(reopen(&stderr));
        // SAFETY: between fork and exec this makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        let name = format!("{command:?}");
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        Self { name, child, stdout, stderr }
    }

    /// Its process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        text(&self.stdout)
    }

    /// Its standard error so far, which is a service's log.
    pub fn log(&self) -> String {
        text(&self.stderr)
    }

    /// Whether it has not ended yet.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("it is our child").is_none()
    }

    /// Whether it has printed a line that starts with `ready`.
    pub fn is_ready(&self) -> bool {
        self.stdout().lines().any(|line| line.starts_with("ready"))
    }

    /// Waits until it [is ready](Self::is_ready).
    #[track_caller]
    pub fn wait_ready(&mut self) {
        wait_for("a line that starts with `ready`", || !self.is_running() || self.is_ready());
        assert!(self.is_running(), "{} ended instead of serving", self.name);
    }

    /// Waits for a line in its log that has all of `words`.
    #[track_caller]
    pub fn wait_log(&self, words: &[&str]) {
        let has_all = |line: &str| words.iter().all(|word| line.contains(word));
        wait_for(&format!("{words:?} in the log"), || self.log().lines().any(has_all));
    }

    /// Sends it a signal.
    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "{} has ended by itself", self.name);
        kill(Pid::from_raw(self.child.id().cast_signed()), signal).expect("it is our child");
        if signal == Signal::SIGSTOP {
            // Its threads go on working until one of them has been scheduled to take the signal.
            let path = format!("/proc/{}/status", self.id());
            let status = || std::fs::read_to_string(&path).expect("it is our child");
            crate::wait_for("a process to stop", || status().contains("State:\tT"));
        }
    }

    /// Waits for it to end.
    #[track_caller]
    pub fn wait(&mut self) -> Exit {
        wait_for("a process to end", || !self.is_running());
        Exit { status: self.child.wait().expect("it has ended"), stdout: self.stdout(), stderr: self.log() }
    }

    /// Ends it with `signal`, and checks that it exits with status 0 within 10 s.
    #[track_caller]
    pub fn stop_with(&mut self, signal: Signal) -> Exit {
        let start = Instant::now();
        self.signal(signal);
        let exit = self.wait().success();
        assert!(start.elapsed() < STOP_TIME, "{} took {:?} to stop", self.name, start.elapsed());
        exit
    }

    /// The most memory that it has had resident, in bytes.
    pub fn peak_memory(&self) -> u64 {
        self.counter("status", "VmHWM:") << 10
    }

    /// What it has read with system calls, in bytes. That includes a disk on tmpfs, but nothing on io_uring.
    /// Services forbid inspection, so this needs an [`isolated`](crate::isolated) test.
    pub fn bytes_read(&self) -> u64 {
        self.counter("io", "rchar:")
    }

    /// The processor time that all its threads have used.
    pub fn cpu_time(&self) -> Duration {
        let clock = clock_getcpuclockid(Pid::from_raw(self.id().cast_signed())).expect("it is running");
        clock.now().expect("it is running").into()
    }

    /// The number after `label` in one of its files in `/proc`.
    pub fn counter(&self, file: &str, label: &str) -> u64 {
        let text = self.proc_file(file);
        let value = text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next());
        value.and_then(|value| value.parse().ok()).unwrap_or_else(|| panic!("no {label} in {text}"))
    }

    fn proc_file(&self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{name}", self.child.id())).expect("a readable file in /proc")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let status = self.child.try_wait();
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("---- {} ({status:?})\n{}{}", self.name, self.stdout(), self.log());
        }
    }
}

fn text(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}

/// How a program ended.
#[derive(Debug)]
pub struct Exit {
    /// Its exit status.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Exit {
    /// Checks that the status is 0.
    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.status.success(), "{}\n{}{}", self.status, self.stdout, self.stderr);
        self
    }

    /// Checks that the status is `code`, and that standard error has all of `words`.
    #[track_caller]
    pub fn failure(self, code: i32, words: &[&str]) -> Self {
        let as_expected =
            self.status.code() == Some(code) && words.iter().all(|word| self.stderr.contains(word));
        assert!(
            as_expected,
            "expected status {code} and {words:?}, got {}\n{}{}",
            self.status, self.stdout, self.stderr
        );
        self
    }
}
