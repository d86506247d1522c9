//! A gateway, and three servers with one throttled disk each.

use std::fs;
use std::path::Path;

use hazel_service::Size;
use hazel_tests::{Port, Process, Service, wait_for};
use nix::sys::signal::Signal;

use crate::cloud_disk::CloudDisk;
use crate::tools::{Tools, figure, timed};

/// Each server, and its disk.
pub(crate) const NAMES: [&str; 3] = ["a", "b", "c"];

/// It has the volume `two` on the disks `a` and `b`, and `one` on `c`. They are full.
pub(crate) struct Site {
    pub(crate) gateway: Option<Process>,
    pub(crate) servers: [Option<Process>; 3],
    _broker: Process,
    percent: u64,
    pub(crate) disks: [CloudDisk; 3],
    pub(crate) tools: Tools,
}

impl Site {
    pub(crate) fn start(size: Size, percent: u64) -> Self {
        let tools = Tools::init("4M");
        let disk = |name| CloudDisk::new(&tools.root().join(format!("{name}.img")), 4 * size.bytes());
        let disks = NAMES.map(|name| disk(name).expect("root may make a loop device"));
        let mut broker = tools.0.spawn(Service::Kbs);
        broker.wait_ready();
        let mut site =
            Self { gateway: None, servers: Default::default(), _broker: broker, percent, disks, tools };
        site.tools.ask("detach default --force");
        site.start_gateway();
        for (index, name) in NAMES.into_iter().enumerate() {
            site.tools
                .ask(&format!("machine enrol {name} --role remote --out {name} --listen {}", Port::free()));
            site.start_server(index);
            site.tools
                .ask(&format!("--dir {name} disk add {} --name {name}", site.disks[index].device.display()));
        }
        for (volume, placement) in [("one", "--disks c"), ("two", "--disks a,b --copies 2")] {
            site.tools.ask(&format!("volume create {volume} --size {size} {placement}"));
            site.tools.fill(&format!("hazel/{volume}"));
        }
        site
    }

    pub(crate) fn daemon(&self, dir: &str, role: &str) -> Process {
        let mut process =
            Process::spawn(&mut self.tools.tool(&format!("hazel-{role} --config {dir}/{role}.toml")));
        process.wait_ready();
        process
    }

    pub(crate) fn start_gateway(&mut self) {
        self.gateway = Some(self.daemon("hazel", "local"));
    }

    pub(crate) fn start_server(&mut self, index: usize) {
        let server = self.daemon(NAMES[index], "remote");
        self.disks[index].throttle(self.percent, [server.id()].into_iter()).expect("root may set limits");
        self.servers[index] = Some(server);
    }

    pub(crate) fn stop_server(&mut self, index: usize) {
        self.servers[index].take().expect("it runs").stop_with(Signal::SIGTERM);
    }

    /// A figure such as `write/iops` of one run of fio.
    pub(crate) fn measure(&self, volume: &str, options: &str, path: &str) -> f64 {
        figure(&timed(&mut self.tools.fio(&format!("hazel/{volume}"), options)).0, path)
    }

    /// Waits until the copy of `two` on disk `b` has this state.
    pub(crate) fn await_copy(&self, state: &str) {
        wait_for(state, || self.tools.ask("volume show two").0["copies"][1]["state"] == state);
    }

    /// The bytes that were read from a disk, and those written to it, as the kernel counts them.
    pub(crate) fn traffic(&self, index: usize) -> [f64; 2] {
        let device = Path::new("/sys/block").join(self.disks[index].device.file_name().unwrap_or_default());
        let stat = fs::read_to_string(device.join("stat")).expect("it is a block device");
        [2, 6].map(|field| {
            512.0 * stat.split_whitespace().nth(field).and_then(|it| it.parse::<f64>().ok()).expect("a count")
        })
    }
}
