//! The servers that are compared.

use std::path::Path;
use std::time::Duration;

use clap::ValueEnum;
use hazel_service::Size;
use hazel_tests::{Client, Deployment, Hazel, Mode, Process};
use serde::Serialize;

use crate::nvme;
use crate::workload::{Sample, Workload};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kind {
    UpNone,
    UpIntegrity,
    UpFreshness,
    DaemonsNone,
    DaemonsIntegrity,
    DaemonsFreshness,
}

impl Kind {
    pub(crate) fn name(self) -> String {
        self.to_possible_value().expect("none is hidden").get_name().into()
    }

    fn protection(self) -> &'static str {
        match self {
            Self::UpNone | Self::DaemonsNone => "none",
            Self::UpIntegrity | Self::DaemonsIntegrity => "integrity",
            Self::UpFreshness | Self::DaemonsFreshness => "freshness",
        }
    }

    pub(crate) fn is_baseline(self) -> bool {
        self.protection() == "none"
    }

    fn mode(self) -> Mode {
        match self {
            Self::UpNone | Self::UpIntegrity | Self::UpFreshness => Mode::Up,
            Self::DaemonsNone | Self::DaemonsIntegrity | Self::DaemonsFreshness => Mode::Daemons,
        }
    }

    /// Only the disk goes in `disks`. The anchor stays on the file system of the build.
    pub(crate) fn deploy(self, disks: &Path, size: Size) -> Deployment {
        let disk = disks.join(self.name());
        let disk = disk.to_str().expect("the directory's name is text");
        Deployment::init(&["--size", &size.to_string(), "--protection", self.protection(), "--disk", disk])
    }
}

/// A running server with a full volume.
pub(crate) struct Contestant<'a> {
    pub(crate) kind: Kind,
    client: Client,
    hazel: Hazel<'a>,
}

impl<'a> Contestant<'a> {
    pub(crate) fn start(kind: Kind, deployment: &'a Deployment, size: Size) -> Self {
        eprintln!("filling {size} on {}", kind.name());
        let hazel = deployment.start(kind.mode());
        let (address, subsystem) = hazel.export();
        let client =
            Client::connect(address, hazel_nvmf::host::Options::new(subsystem)).expect("Hazel serves");
        client.run(async |connection| nvme::run(connection.queue(), Workload::FILL, None).await);
        Self { kind, client, hazel }
    }

    pub(crate) fn measure(&self, &workload: &Workload, time: Duration) -> Sample {
        let cpu = || self.hazel.processes().map(Process::cpu_time).sum::<Duration>();
        let before = cpu();
        let sample = self
            .client
            .run(async move |connection| nvme::run(connection.queue(), workload, Some(time)).await);
        let cpu = (cpu() - before).as_secs_f64() * 1e6 / sample.requests as f64;
        Sample { cpu, memory: self.hazel.processes().map(Process::peak_memory).sum(), ..sample }
    }
}
