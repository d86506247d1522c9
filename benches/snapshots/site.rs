//! A deployment with one volume, under `hazelctl up`.

use std::ops::Deref;

use hazel_service::Size;
use hazel_tests::{Process, Service};
use nix::sys::signal::Signal;

use crate::tools::Tools;

pub(crate) struct Site {
    up: Process,
    tools: Tools,
}

impl Deref for Site {
    type Target = Tools;

    fn deref(&self) -> &Tools {
        &self.tools
    }
}

impl Site {
    /// Its volume `default` is full.
    pub(crate) fn start(size: Size) -> Self {
        let tools = Tools::init(&size.to_string());
        let mut up = tools.0.spawn(Service::Up);
        up.wait_ready();
        tools.fill("hazel");
        Self { up, tools }
    }

    pub(crate) fn stop(&mut self) {
        self.up.signal(Signal::SIGTERM);
        self.up.wait();
    }

    /// Times a command that reads from the disk, until what it wrote is on the disk.
    pub(crate) fn run_cold(&self, line: &str) -> f64 {
        self.run("sync");
        self.run("find . -type f -size +1M -exec dd if={} iflag=nocache count=0 status=none ;");
        self.run(line) + self.run("sync")
    }

    /// A figure of the server's in `/proc`, such as `VmRSS:` in `status`.
    pub(crate) fn counter(&self, file: &str, label: &str) -> f64 {
        self.up.counter(file, label) as f64
    }

    pub(crate) fn disk_bytes(&self) -> f64 {
        self.ask("status").0["disks"][0]["used"].as_f64().expect("the disk is up")
    }
}
