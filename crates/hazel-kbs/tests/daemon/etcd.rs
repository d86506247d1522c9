//! An etcd cluster on loopback. The control benchmark uses it too.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command};

use hazel_control::etcd::{Client, Config, default_prefix};
use hazel_tests::{Port, wait_for};
use tempfile::TempDir;

pub(crate) struct Cluster {
    members: Vec<Member>,
    dir: TempDir,
}

struct Member {
    clients: Port,
    peers: Port,
    process: Option<Child>,
}

impl Cluster {
    pub(crate) fn start(parent: &Path, size: usize) -> Self {
        let members = (0..size).map(|_| Member { clients: Port::free(), peers: Port::free(), process: None });
        let mut this =
            Self { members: members.collect(), dir: TempDir::with_prefix_in("etcd-", parent).unwrap() };
        this.revive();
        this
    }

    pub(crate) fn config(&self) -> Config {
        let endpoints = self.members.iter().map(|member| member.clients.address().into()).collect();
        Config { endpoints, prefix: default_prefix(), tls: None }
    }

    pub(crate) fn kill(&mut self, member: usize) {
        if let Some(mut process) = self.members[member].process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    /// Starts the members that do not run, and waits until each one answers.
    pub(crate) fn revive(&mut self) {
        let all = self.members.iter().enumerate().map(|(number, it)| format!("{number}=http://{}", it.peers));
        let all = all.collect::<Vec<_>>().join(",");
        for (number, member) in self.members.iter_mut().enumerate().filter(|(_, it)| it.process.is_none()) {
            let (clients, peers) = (&member.clients, &member.peers);
            let arguments = format!(
                "--name {number} --data-dir data/{number} --initial-cluster {all} --enable-grpc-gateway=false \
                 --listen-client-urls http://{clients} --advertise-client-urls http://{clients} \
                 --listen-peer-urls http://{peers} --initial-advertise-peer-urls http://{peers}"
            );
            let log = File::create(self.dir.path().join(format!("{number}.log"))).unwrap();
            let process =
                Command::new("etcd").args(arguments.split(' ')).current_dir(&self.dir).stderr(log).spawn();
            member.process = Some(process.expect("this needs Debian's etcd-server"));
        }
        for endpoint in self.config().endpoints {
            let client = Client::new(&Config { endpoints: vec![endpoint], ..self.config() }).unwrap();
            wait_for("etcd", || client.get("any").is_ok());
        }
    }

    /// Kills every member, lets `meanwhile` at the directory with their data, and starts them again.
    pub(crate) fn while_down(&mut self, meanwhile: impl FnOnce(&Path)) {
        (0..self.members.len()).for_each(|member| self.kill(member));
        meanwhile(&self.dir.path().join("data"));
        self.revive();
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for member in 0..self.members.len() {
            self.kill(member);
            if std::thread::panicking() {
                let log =
                    fs::read_to_string(self.dir.path().join(format!("{member}.log"))).unwrap_or_default();
                log.lines().rev().take(5).for_each(|line| eprintln!("etcd {member}: {line}"));
            }
        }
    }
}
