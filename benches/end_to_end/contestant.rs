//! The servers that are compared.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::ValueEnum;
use hazel_nvmf::host::Options;
use hazel_service::Size;
use hazel_tests::{Client, Deployment, Hazel, Mode, Process};
use serde::Serialize;

use crate::peer::{self, Peer};
use crate::workload::{Sample, Workload};
use crate::{fio, nvme};

/// `up` and `daemons` are reached over NVMe/TCP. `nbd` is `up` reached over NBD, as the peers are.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kind {
    UpNone,
    UpIntegrity,
    UpFreshness,
    DaemonsNone,
    DaemonsIntegrity,
    DaemonsFreshness,
    NbdNone,
    NbdIntegrity,
    NbdFreshness,
    NbdkitFile,
    NbdkitLuks,
    QemuLuks,
}

impl Kind {
    pub(crate) fn name(self) -> String {
        self.to_possible_value().expect("none is hidden").get_name().into()
    }

    pub(crate) fn is_baseline(self) -> bool {
        matches!(self, Self::UpNone | Self::DaemonsNone | Self::NbdNone | Self::NbdkitFile)
    }

    fn peer(self) -> Option<Peer> {
        match self {
            Self::NbdkitFile => Some(Peer::NbdkitFile),
            Self::NbdkitLuks => Some(Peer::NbdkitLuks),
            Self::QemuLuks => Some(Peer::QemuLuks),
            _ => None,
        }
    }

    fn socket(self, disks: &Path) -> Option<PathBuf> {
        (self.peer().is_some() || self.name().starts_with("nbd-")).then(|| disks.join(self.name() + ".sock"))
    }

    /// Only the disk goes in `disks`. The anchor stays on the file system of the build.
    pub(crate) fn deploy(self, disks: &Path, size: Size) -> Option<Deployment> {
        let name = self.name();
        let (_, protection) = name.split_once('-').filter(|_| self.peer().is_none())?;
        let mut options = vec![
            format!("--size={size}"),
            format!("--protection={protection}"),
            format!("--disk={}", disks.join(&name).display()),
        ];
        options.extend(self.socket(disks).map(|socket| format!("--nbd=unix:{}", socket.display())));
        Some(Deployment::init(&options.iter().map(String::as_str).collect::<Vec<_>>()))
    }
}

enum Door {
    Nvme(Client),
    Nbd(PathBuf),
}

/// A running server with a full volume.
pub(crate) struct Contestant<'a> {
    pub(crate) kind: Kind,
    door: Door,
    hazel: Option<Hazel<'a>>,
    peer: Option<Process>,
}

impl<'a> Contestant<'a> {
    pub(crate) fn start(kind: Kind, deployment: Option<&'a Deployment>, disks: &Path, size: Size) -> Self {
        eprintln!("filling {size} on {}", kind.name());
        let mode = if kind.name().starts_with("daemons") { Mode::Daemons } else { Mode::Up };
        let (hazel, mut peer) = (deployment.map(|deployment| deployment.start(mode)), None);
        let door = if let Some(socket) = kind.socket(disks) {
            peer::install_tools();
            peer = kind.peer().map(|peer| peer.start(disks, &kind.name(), size, &socket));
            Door::Nbd(socket)
        } else {
            let (address, subsystem) = hazel.as_ref().expect("only Hazel is reached over NVMe").export();
            Door::Nvme(Client::connect(address, Options::new(subsystem)).expect("Hazel serves"))
        };
        let contestant = Self { kind, door, hazel, peer };
        contestant.run(Workload::FILL, None);
        contestant
    }

    fn run(&self, workload: Workload, time: Option<Duration>) -> Sample {
        match &self.door {
            Door::Nvme(client) => {
                client.run(async move |connection| nvme::run(connection.queue(), workload, time).await)
            }
            Door::Nbd(socket) => fio::run_on(socket, workload, time),
        }
    }

    fn processes(&self) -> impl Iterator<Item = &Process> {
        self.hazel.iter().flat_map(Hazel::processes).chain(&self.peer)
    }

    pub(crate) fn measure(&self, workload: Workload, time: Duration) -> Sample {
        let cpu = || self.processes().map(Process::cpu_time).sum::<Duration>();
        let (before, sample) = (cpu(), self.run(workload, Some(time)));
        let cpu = (cpu() - before).as_secs_f64() * 1e6 / sample.requests as f64;
        Sample { cpu, memory: self.processes().map(Process::peak_memory).sum(), ..sample }
    }
}
