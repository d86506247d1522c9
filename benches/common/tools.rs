//! The programs that a benchmark runs beside a deployment.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use hazel_tests::{Deployment, FioReport, command};
use serde_json::Value;

pub(crate) const MIB: f64 = 1_048_576.0;

pub(crate) fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// Runs a command to its end, and returns its output and its seconds.
pub(crate) fn timed(command: &mut Command) -> (String, f64) {
    let started = Instant::now();
    let (output, seconds) = (command.output().expect("it is installed"), started.elapsed().as_secs_f64());
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    (String::from_utf8_lossy(&output.stdout).into(), seconds)
}

/// A figure from fio's output.
pub(crate) fn figure(output: &str, path: &str) -> f64 {
    FioReport::parse(output).figure(path).expect("fio has that figure")
}

/// A deployment whose volumes are served on the socket `hazel.sock`.
pub(crate) struct Tools(pub(crate) Deployment);

impl Tools {
    /// Its volume `default` has this size.
    pub(crate) fn init(size: &str) -> Self {
        let deployment = Deployment::planned();
        let socket = format!("unix:{}", deployment.root().join("hazel.sock").display());
        deployment.try_init(&["--size", size, "--nbd", &socket]).success();
        Self(deployment)
    }

    pub(crate) fn root(&self) -> &Path {
        self.0.root()
    }

    /// A command line whose words have no spaces.
    pub(crate) fn tool(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut tool = match words.next().expect("a program") {
            own if own.starts_with("hazel") => command(own),
            other => Command::new(other),
        };
        tool.args(words).current_dir(self.root()).env("HAZEL_DIR", &self.0.dir);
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

    /// fio on the socket `SERVER.sock`, for `SERVER` or `SERVER/EXPORT`.
    pub(crate) fn fio(&self, target: &str, options: &str) -> Command {
        let (server, export) = target.split_once('/').unwrap_or((target, ""));
        self.tool(&format!(
            "fio --name=load --ioengine=nbd --uri=nbd+unix:///{export}?socket={server}.sock --output-format=json --randrepeat=0 {options}"
        ))
    }

    /// Writes all of a volume in order, with data that neither compresses nor repeats.
    pub(crate) fn fill(&self, target: &str) {
        timed(&mut self.fio(target, "--rw=write --bs=128k --iodepth=8 --refill_buffers --end_fsync=1"));
    }
}
