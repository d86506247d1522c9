//! A deployment with one volume, and the programs that are run beside it.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use hazel_service::Size;
use hazel_tests::{Deployment, FioReport, Process, Service, command};
use serde_json::Value;

pub(crate) const MIB: f64 = 1_048_576.0;

pub(crate) struct Site {
    up: Process,
    deployment: Deployment,
}

/// Runs a command to its end, and returns its output and its seconds.
pub(crate) fn timed(command: &mut Command) -> (String, f64) {
    let started = Instant::now();
    let (output, seconds) = (command.output().expect("it is installed"), started.elapsed().as_secs_f64());
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    (String::from_utf8_lossy(&output.stdout).into(), seconds)
}

impl Site {
    /// Its volume `default` is full, and is served on the socket `hazel.sock`.
    pub(crate) fn start(size: Size) -> Self {
        let deployment = Deployment::planned();
        let socket = format!("unix:{}", deployment.root().join("hazel.sock").display());
        deployment.try_init(&["--size", &size.to_string(), "--nbd", &socket]).success();
        let mut up = deployment.spawn(Service::Up);
        up.wait_ready();
        let site = Self { up, deployment };
        site.fill("hazel");
        site
    }

    pub(crate) fn root(&self) -> &Path {
        self.deployment.root()
    }

    /// A command line whose words have no spaces.
    pub(crate) fn tool(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut tool = match words.next().expect("a program") {
            "hazelctl" => command("hazelctl"),
            other => Command::new(other),
        };
        tool.args(words).current_dir(self.root()).env("HAZEL_DIR", &self.deployment.dir);
        tool
    }

    pub(crate) fn run(&self, line: &str) -> f64 {
        timed(&mut self.tool(line)).1
    }

    /// What `hazelctl` answers, and its seconds.
    pub(crate) fn ask(&self, line: &str) -> (Value, f64) {
        let (output, seconds) = timed(&mut self.tool(&format!("hazelctl {line} --json")));
        (serde_json::from_str(&output).expect("it prints JSON"), seconds)
    }

    /// fio on the socket `SERVER.sock`.
    pub(crate) fn fio(&self, server: &str, options: &str) -> Command {
        self.tool(&format!(
            "fio --name=load --ioengine=nbd --uri=nbd+unix:///?socket={server}.sock --output-format=json --randrepeat=0 {options}"
        ))
    }

    /// Writes all of a volume in order, with data that neither compresses nor repeats.
    pub(crate) fn fill(&self, server: &str) {
        timed(&mut self.fio(server, "--rw=write --bs=128k --iodepth=8 --refill_buffers --end_fsync=1"));
    }

    /// A figure of the server's in `/proc`, such as `VmRSS:` in `status`.
    pub(crate) fn counter(&self, file: &str, label: &str) -> f64 {
        self.up.counter(file, label) as f64
    }

    pub(crate) fn disk_bytes(&self) -> f64 {
        self.ask("status").0["disks"][0]["used"].as_f64().expect("the disk is up")
    }
}

/// A figure from fio's output.
pub(crate) fn figure(output: &str, path: &str) -> f64 {
    FioReport::parse(output).figure(path).expect("fio has that figure")
}
