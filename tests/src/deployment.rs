//! A deployment in a temporary directory, with ports of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hazel_control::{IdentityConfig, KeyDirectory, Role};
use tempfile::TempDir;

use crate::{Disk, Exit, Port, Process, Snapshot, command, run, temp_dir};

const BROKER_RECORDS: [&str; 3] = ["kbs/audit", "kbs/leases", "kbs/witness"];

/// A process that serves a deployment, or a part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// `hazelctl up`.
    Up,
    /// `hazel-kbs`.
    Kbs,
    /// `hazel-remote`.
    Remote,
    /// `hazel-local`.
    Local,
}

/// A way to run a deployment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// One process.
    Up,
    /// Three.
    Daemons,
}

impl Mode {
    /// Both ways.
    pub const ALL: [Self; 2] = [Self::Up, Self::Daemons];

    /// Its processes, in the order that starts them fastest.
    pub fn services(self) -> &'static [Service] {
        match self {
            Self::Up => &[Service::Up],
            Self::Daemons => &[Service::Kbs, Service::Remote, Service::Local],
        }
    }
}

/// A deployment's directory and ports. Dropping it removes the directory.
pub struct Deployment {
    /// What the programs get as DIR. A test that moves the directory changes this.
    pub dir: PathBuf,
    /// Where tenants connect.
    pub listen: Port,
    /// Where `hazel-kbs` listens.
    pub kbs: Port,
    /// Where `hazel-remote` listens.
    pub remote: Port,
    root: TempDir,
}

impl Deployment {
    /// Chooses a directory and ports, and makes nothing.
    pub fn planned() -> Self {
        let root = temp_dir();
        Self {
            dir: root.path().join("hazel"),
            listen: Port::free(),
            kbs: Port::free(),
            remote: Port::free(),
            root,
        }
    }

    /// Runs `hazelctl init` with `options`.
    #[track_caller]
    pub fn init(options: &[&str]) -> Self {
        let deployment = Self::planned();
        deployment.try_init(options).success();
        deployment
    }

    /// Runs `hazelctl init` on a planned deployment.
    pub fn try_init(&self, options: &[&str]) -> Exit {
        run(&mut self.making("init", options))
    }

    /// `hazelctl VERB DIR` with `options`, and this deployment's port for each that they leave out.
    pub fn making(&self, verb: &str, options: &[&str]) -> Command {
        let mut hazelctl = command("hazelctl");
        hazelctl.arg(verb).arg(&self.dir).args(options).env("XDG_STATE_HOME", self.state());
        for (flag, port) in
            [("--listen", &self.listen), ("--kbs-listen", &self.kbs), ("--remote-listen", &self.remote)]
        {
            if !options.contains(&flag) {
                hazelctl.args([flag, &port.to_string()]);
            }
        }
        hazelctl
    }

    /// The command that runs a service.
    pub fn command(&self, service: Service) -> Command {
        let (program, argument, path) = match service {
            Service::Up => ("hazelctl", "up", self.dir.clone()),
            Service::Kbs => ("hazel-kbs", "--config", self.dir.join("kbs.toml")),
            Service::Remote => ("hazel-remote", "--config", self.dir.join("remote.toml")),
            Service::Local => ("hazel-local", "--config", self.dir.join("local.toml")),
        };
        let mut command = command(program);
        command.arg(argument).arg(path);
        command
    }

    /// Starts a service, and does not wait for it.
    pub fn spawn(&self, service: Service) -> Process {
        Process::spawn(&mut self.command(service))
    }

    /// Changes a top-level setting in a file such as `local.toml`.
    pub fn set(&self, file: &str, key: &str, value: impl Into<toml::Value>) {
        let path = self.dir.join(file);
        let mut table: toml::Table = fs::read_to_string(&path).expect("a config file").parse().expect("TOML");
        table.insert(key.into(), value.into());
        fs::write(path, table.to_string()).expect("a writable config file");
    }

    /// The temporary directory around [`dir`](Self::dir), where a test may keep other files.
    pub fn root(&self) -> &Path {
        self.root.path()
    }

    /// What `init` and other commands get as `XDG_STATE_HOME`.
    pub fn state(&self) -> PathBuf {
        self.root().join("state")
    }

    /// The key directory that its broker's or its gateway's settings name.
    pub fn keys(&self) -> PathBuf {
        let settings =
            ["kbs.toml", "local.toml"].iter().find_map(|file| fs::read_to_string(self.dir.join(file)).ok());
        let settings: toml::Table = settings.expect("a config file").parse().expect("TOML");
        let machine_key = Path::new(settings["identity"]["machine_key"]["file"].as_str().expect("a path"));
        machine_key.parent().expect("a directory").into()
    }

    /// The files of one of its services.
    pub fn identity(&self, role: Role) -> IdentityConfig {
        let machine_key = Some(KeyDirectory(self.keys()).machine_key());
        IdentityConfig { machine_key, ..IdentityConfig::in_dir(&self.dir.join("trusted"), role) }
    }

    /// `disk.img`.
    pub fn disk(&self) -> Disk {
        Disk::at(self.dir.join("disk.img"))
    }

    /// Runs `action`, and checks that it leaves everything under [`root`](Self::root) as it was.
    #[track_caller]
    pub fn unchanged_by<T>(&self, action: impl FnOnce() -> T) -> T {
        self.unchanged_apart_from(&[], action)
    }

    /// The same for an action that starts or asks the broker, which keeps a record of that.
    #[track_caller]
    pub fn only_recorded<T>(&self, action: impl FnOnce() -> T) -> T {
        self.unchanged_apart_from(&BROKER_RECORDS, action)
    }

    /// The same for a start that finds its first disk unusable, and leaves word of that beside the anchor.
    #[track_caller]
    pub fn only_noted<T>(&self, action: impl FnOnce() -> T) -> T {
        self.unchanged_apart_from(&[&BROKER_RECORDS[..], &["anchor.outage"]].concat(), action)
    }

    #[track_caller]
    fn unchanged_apart_from<T>(&self, records: &[&str], action: impl FnOnce() -> T) -> T {
        let before = Snapshot::of(self.root());
        let outcome = action();
        let mut changed = before.differences(&Snapshot::of(self.root()));
        changed
            .retain(|path| !records.iter().any(|name| path.starts_with(self.dir.join("trusted").join(name))));
        assert!(changed.is_empty(), "these have changed: {changed:?}");
        outcome
    }
}
