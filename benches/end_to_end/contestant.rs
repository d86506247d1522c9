//! The servers that are compared.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::ValueEnum;
use hazel_nvmf::{Credentials, Nqn, Psk, TlsKey};
use hazel_service::Size;
use hazel_tests::{Deployment, Hazel, Mode, Port, Process};
use nix::sys::signal::Signal;
use serde::Serialize;

use crate::nvme::{self, Target};
use crate::options::Options;
use crate::peer::Peer;
use crate::site::{Shape, Site, hazelctl};
use crate::workload::{LARGE_READ, LARGE_WRITE, Sample, WRITE, Workload};
use crate::{fio, spdk};

/// `up` and `daemons` are reached over NVMe-oF. `nbd` is `up` reached over NBD, as nbdkit and QEMU are.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kind {
    UpNone,
    UpIntegrity,
    UpFreshness,
    /// Full protection, and TLS on the tenant's link
    UpTls,
    DaemonsNone,
    DaemonsIntegrity,
    DaemonsFreshness,
    NbdNone,
    NbdIntegrity,
    NbdFreshness,
    /// These four have full protection too. This one has two disks
    NbdStriped,
    /// Two copies
    NbdMirrored,
    /// A clone of the full volume
    NbdClone,
    /// 512-byte sectors
    NbdSmallSectors,
    /// These three are daemons with full protection
    OneDisk,
    TwoDisks,
    FourDisks,
    NbdkitFile,
    NbdkitLuks,
    QemuLuks,
    /// SPDK's target, with AES-XTS on a file
    SpdkXts,
    /// The one that --overwrite-target names
    Target,
}

impl Kind {
    pub(crate) fn name(self) -> String {
        self.to_possible_value().expect("none is hidden").get_name().into()
    }

    /// Whether the rows that follow it are compared with it.
    pub(crate) fn is_baseline(self) -> bool {
        matches!(self, Self::UpNone | Self::DaemonsNone | Self::NbdNone | Self::SpdkXts | Self::OneDisk)
    }

    /// Absent if it has the volume that `init` makes.
    fn shape(self) -> Option<Shape> {
        match self {
            Self::OneDisk => Some((1, &[])),
            Self::TwoDisks | Self::NbdStriped => Some((2, &[])),
            Self::FourDisks => Some((4, &[])),
            Self::NbdMirrored => Some((2, &["--copies=2"])),
            Self::NbdSmallSectors => Some((1, &["--sector-size=512"])),
            _ => None,
        }
    }

    fn peer(self) -> Option<Peer> {
        match self {
            Self::NbdkitFile => Some(Peer::NbdkitFile),
            Self::NbdkitLuks => Some(Peer::NbdkitLuks),
            Self::QemuLuks => Some(Peer::QemuLuks),
            _ => None,
        }
    }

    /// Hazel's level of protection, unless this is another server.
    pub(crate) fn protection(self) -> Option<&'static str> {
        match self {
            Self::NbdkitFile | Self::NbdkitLuks | Self::QemuLuks | Self::SpdkXts | Self::Target => None,
            Self::UpNone | Self::DaemonsNone | Self::NbdNone => Some("none"),
            Self::UpIntegrity | Self::DaemonsIntegrity | Self::NbdIntegrity => Some("integrity"),
            _ => Some("freshness"),
        }
    }

    fn socket(self, site: &Site) -> Option<PathBuf> {
        let has_one = self.peer().is_some() || self.name().starts_with("nbd-");
        has_one.then(|| site.dir().join(self.name() + ".sock"))
    }

    /// The anchor stays on the file system of the build, unless the site has a slow disk.
    pub(crate) fn deploy(
        self,
        site: &mut Site,
        disk: &Path,
        size: Size,
        options: &Options,
    ) -> Option<Deployment> {
        let deployment = Deployment::planned();
        let at = |port: &Port| format!("{}:{}", options.address, port.address().port());
        let mut arguments = vec![
            format!("--size={size}"),
            format!("--protection={}", self.protection()?),
            format!("--disk={}", disk.display()),
            format!("--allow-host={}", nvme::HOST),
            "--allow-plaintext".into(),
            "--listen".into(),
            at(&deployment.listen),
            "--remote-listen".into(),
            at(&deployment.remote),
        ];
        arguments.extend(self.socket(site).map(|socket| format!("--nbd=unix:{}", socket.display())));
        deployment.try_init(&arguments.iter().map(String::as_str).collect::<Vec<_>>()).success();
        match self.shape() {
            Some(shape) => site.reshape(&deployment, &self.name(), shape, size),
            None => site.slow_down(&deployment, &self.name()),
        }
        Some(deployment)
    }
}

/// Gives the benchmark's host secrets, and returns the key that follows from them.
fn tls_key(deployment: &Deployment, subsystem: &Nqn) -> Psk {
    let printed = hazelctl(deployment, &["host", "allow", nvme::HOST, "--print-secrets"]);
    let mut secrets = printed.split_whitespace().filter_map(|word| word.parse().ok());
    let (host, controller) = secrets.next().zip(secrets.next()).expect("two secrets");
    let credentials = Credentials::new(host, controller).expect("they differ");
    TlsKey::of(&credentials).psk(&nvme::HOST.parse().expect("it is an NQN"), subsystem)
}

pub(crate) enum Interface {
    Nvme(Target),
    /// A socket, and the name of an export.
    Nbd(PathBuf, &'static str),
}

/// A running server with a full volume.
pub(crate) struct Contestant<'a> {
    pub(crate) kind: Kind,
    pub(crate) interface: Interface,
    pub(crate) hazel: Option<Hazel<'a>>,
    peer: Option<Process>,
    site: &'a Site,
    disk: &'a Path,
}

impl<'a> Contestant<'a> {
    pub(crate) fn start(
        kind: Kind,
        (disk, deployment): (&'a Path, Option<&'a Deployment>),
        site: &'a Site,
        size: Size,
        options: &Options,
    ) -> Self {
        eprintln!("filling {size} on {}", kind.name());
        let mode = if ["up-", "nbd-"].iter().any(|it| kind.name().starts_with(it)) {
            Mode::Up
        } else {
            Mode::Daemons
        };
        let hazel = deployment.map(|deployment| deployment.start(mode));
        let (peer, interface) = match (kind.socket(site), &hazel) {
            (Some(socket), _) => {
                crate::install(&["fio"]);
                (
                    kind.peer().map(|peer| peer.start(site.dir(), &kind.name(), size, &socket)),
                    Interface::Nbd(socket, ""),
                )
            }
            (None, Some(hazel)) => {
                let (endpoint, subsystem) = hazel.export();
                let tls = deployment
                    .filter(|_| kind == Kind::UpTls)
                    .map(|deployment| tls_key(deployment, &subsystem));
                (None, Interface::Nvme(Target { endpoint, subsystem, tls }))
            }
            (None, None) if kind == Kind::SpdkXts => {
                let (process, target) = spdk::start_target(site.dir(), disk, size);
                (Some(process), Interface::Nvme(target))
            }
            (None, None) => {
                (None, Interface::Nvme(options.overwrite_target.clone().expect("--overwrite-target")))
            }
        };
        let mut contestant = Self { kind, interface, hazel, peer, site, disk };
        for _ in 0..2 {
            contestant.run(LARGE_WRITE, None);
        }
        if let (Kind::NbdClone, Some(deployment), Interface::Nbd(_, export)) =
            (kind, deployment, &mut contestant.interface)
        {
            *export = "clone";
            hazelctl(deployment, &["snapshot", "create", "default@full"]);
            hazelctl(deployment, &["volume", "clone", "default@full", export]);
        }
        contestant
    }

    /// SPDK's target polls without end, so it is stopped between its turns.
    fn run(&mut self, workload: Workload, time: Option<Duration>) -> Sample {
        let mut poller = self.peer.as_mut().filter(|_| self.kind == Kind::SpdkXts);
        poller.iter_mut().for_each(|poller| poller.signal(Signal::SIGCONT));
        let sample = match (&self.interface, time) {
            (Interface::Nvme(target), Some(time)) if workload.from_spdk => {
                spdk::run_perf(target, workload, time)
            }
            (Interface::Nvme(target), _) => nvme::run(target, workload, time),
            (Interface::Nbd(socket, export), _) => fio::run_on(socket, export, workload, time),
        };
        poller.iter_mut().for_each(|poller| poller.signal(Signal::SIGSTOP));
        sample
    }

    /// Scatters its volume, as long use would.
    pub(crate) fn age(&mut self) {
        self.run(WRITE, None);
    }

    /// Reads its volume in order, and waits until its server has nothing left to do.
    pub(crate) fn gather(&mut self) {
        const LOOK: Duration = Duration::from_secs(2);
        /// Other programs use the same disk now and then.
        const IDLE_IOS: u64 = 50;
        let began = Instant::now();
        self.run(LARGE_READ, None);
        // The gatherer writes all the time that it works, while an idle server's CPU time never quite stands still.
        let mut ios = self.ios();
        while let Some(before) = ios {
            std::thread::sleep(LOOK);
            ios = self.ios().filter(|&now| now > before + IDLE_IOS);
        }
        eprintln!("{} was read and at rest after {:.0?}", self.kind.name(), began.elapsed());
    }

    pub(crate) fn processes(&self) -> impl Iterator<Item = &Process> {
        self.hazel.iter().flat_map(Hazel::processes).chain(&self.peer)
    }

    /// A poller's time says nothing about its work.
    pub(crate) fn cpu_time(&self) -> Option<Duration> {
        let known = !matches!(self.kind, Kind::SpdkXts | Kind::Target);
        known.then(|| self.processes().map(Process::cpu_time).sum())
    }

    /// Only Hazel keeps its sockets out of the system calls that stand for I/Os on tmpfs.
    fn ios(&self) -> Option<u64> {
        self.site.ios(self.disk, self.hazel.as_ref()?.processes())
    }

    pub(crate) fn measure(&mut self, workload: Workload, time: Duration) -> Sample {
        let (cpu, ios) = (self.cpu_time(), self.ios());
        let (sample, stolen) = crate::steal::watch(|| self.run(workload, Some(time)));
        let memory = self.processes().map(Process::peak_memory).sum::<u64>() as f64 / f64::from(1 << 20);
        Sample {
            memory: cpu.map(|_| memory),
            cpu: cpu
                .zip(self.cpu_time())
                .map(|(then, now)| (now - then).as_secs_f64() * 1e6 / sample.requests),
            ios: ios.zip(self.ios()).map(|(then, now)| (now - then) as f64 / sample.requests),
            stolen,
            ..sample
        }
    }
}
