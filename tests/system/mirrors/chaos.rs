//! Three brokers on etcd, three servers and two gateways, each in a network namespace, which are killed, frozen and cut off.
//!
//! It runs for a minute. `HAZEL_CHAOS_SECONDS` and `HAZEL_CHAOS_SEED` change that.

use std::process::Command;
use std::time::{Duration, Instant};

use fastrand::Rng;
use hazel_nvmf::host::Error;
use hazel_tests::{Client, Deployment, Load, Mix, Model, Process, binaries, isolated, run, wait_for};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::ctl::{AS_TENANT, column, host_options, shell};
use crate::mishaps::setting;

/// The first broker has the deployment's own directory. A machine's address ends in its place here, from 1.
const MACHINES: [(&str, &str); 8] = [
    ("hazel", "kbs"),
    ("k2", "kbs"),
    ("k3", "kbs"),
    ("s1", "remote"),
    ("s2", "remote"),
    ("s3", "remote"),
    ("g1", "local"),
    ("g2", "local"),
];
const LONGEST_FAULT: u64 = 12;

fn address(machine: usize, port: u16) -> String {
    format!("192.0.2.{}:{port}", machine + 1)
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Freeze,
    Cut,
}

struct Cluster {
    /// A broker's machine has a member of etcd too, which it reaches on its own loopback.
    processes: [Vec<Process>; 8],
    deployment: Deployment,
}

impl Cluster {
    fn on(&self, machine: usize, program: impl AsRef<std::ffi::OsStr>, arguments: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/run/netns/{}", MACHINES[machine].0)).arg(program);
        command.args(arguments.split_whitespace()).current_dir(self.deployment.root());
        command.env("XDG_STATE_HOME", self.deployment.state());
        command
    }

    /// Runs `hazelctl` on a machine, and returns what it prints with `--json`.
    fn ctl(&self, machine: usize, line: &str) -> Value {
        let line = format!("--dir {} {line} --json", MACHINES[machine].0);
        let exit = run(&mut self.on(machine, binaries().join("hazelctl"), &line)).success();
        serde_json::from_str(&exit.stdout).expect("JSON")
    }

    fn start_etcd(&mut self, machine: usize) {
        let members = [0, 1, 2].map(|it| format!("{it}=http://{}", address(it, 2380))).join(",");
        let peers = format!("http://{}", address(machine, 2380));
        let options = format!(
            "--name {machine} --listen-peer-urls {peers} --initial-advertise-peer-urls {peers} --initial-cluster {members}"
        );
        let etcd = Process::spawn(&mut self.on(machine, "etcd", &options));
        self.processes[machine].push(etcd);
    }

    fn await_etcd(&self, machine: usize) {
        wait_for("etcd", || run(&mut self.on(machine, "etcdctl", "endpoint health")).status.success());
    }

    fn start_service(&mut self, machine: usize) -> &mut Process {
        let (name, role) = MACHINES[machine];
        let (program, options) =
            (binaries().join(format!("hazel-{role}")), format!("--config {name}/{role}.toml"));
        let service = Process::spawn(&mut self.on(machine, program, &options));
        self.processes[machine].push_mut(service)
    }

    fn start() -> Self {
        let mut cluster = Self { processes: Default::default(), deployment: Deployment::planned() };
        let names = MACHINES.map(|(name, _)| name).join(" ");
        shell(&cluster.deployment, &crate::bundles::network(&names));
        (0..3).for_each(|machine| cluster.start_etcd(machine));
        (0..3).for_each(|machine| cluster.await_etcd(machine));
        let init = format!("init hazel --size 4M --etcd 127.0.0.1:2379 --kbs-listen {}", address(0, 7400));
        run(&mut cluster.on(0, binaries().join("hazelctl"), &init)).success();
        cluster.start_service(0).wait_ready();
        for (machine, (name, role)) in MACHINES.into_iter().enumerate().skip(1) {
            let (deployment, listen) = (&cluster.deployment, address(machine, 7400));
            cluster.ctl(0, &format!("machine enrol {name} --role {role} --out {name} --listen {listen}"));
            if role != "kbs" {
                let brokers = [0, 1, 2].map(|it| address((machine + it) % 3, 7400));
                deployment.set(&format!("../{name}/{role}.toml"), "kbs", brokers.to_vec());
            }
            cluster.start_service(machine).wait_ready();
            if role == "remote" {
                cluster.ctl(machine, &format!("disk add {name}/disk.img --name {name} --size 128M"));
            }
        }
        cluster
    }

    fn set_link(&self, machine: usize, state: &str) {
        shell(&self.deployment, &format!("ip link set to-{} {state}", MACHINES[machine].0));
    }

    fn inflict(&mut self, machine: usize, fault: Fault) {
        match fault {
            Fault::Kill => self.processes[machine].clear(),
            Fault::Freeze => self.processes[machine].iter_mut().for_each(|it| it.signal(Signal::SIGSTOP)),
            // It keeps its carrier, so nobody is told.
            Fault::Cut => self.set_link(machine, "nomaster"),
        }
    }

    fn undo(&mut self, machine: usize, fault: Fault) {
        match fault {
            Fault::Kill => {
                if MACHINES[machine].1 == "kbs" {
                    self.start_etcd(machine);
                    self.await_etcd(machine);
                }
                self.start_service(machine);
            }
            Fault::Freeze => self.processes[machine].iter_mut().for_each(|it| it.signal(Signal::SIGCONT)),
            Fault::Cut => self.set_link(machine, "master switch"),
        }
    }

    /// The broker that is asked may have only just started.
    fn are_copies_current(&self) -> bool {
        let shown =
            run(&mut self.on(0, binaries().join("hazelctl"), "--dir hazel volume show m --json")).stdout;
        serde_json::from_str::<Value>(&shown)
            .is_ok_and(|shown| column(&shown["copies"], "state") == json!(["current"; 3].as_slice()))
    }
}

/// A verifying host with two paths, which turns to the other whenever it loses one.
struct Host {
    model: Model,
    paths: [Value; 2],
    used: Option<(Load, Client)>,
    switches: usize,
    longest_pause: Duration,
}

impl Host {
    fn connect(&self) -> Option<Client> {
        let (address, mut options) = host_options(&self.paths[self.switches % 2]);
        // Linux's own.
        options.keep_alive_timeout = Duration::from_secs(5);
        options.connect_timeout = Duration::from_secs(5);
        Client::connect(address, options).ok()
    }

    fn finish_load(&mut self) {
        for error in self.used.take().into_iter().flat_map(|(load, _client)| load.finish()) {
            assert!(!matches!(error, Error::Failed(_)), "a request got an error: {error}");
        }
    }

    /// Returns once some more requests have succeeded.
    fn advance(&mut self) {
        let began = Instant::now();
        wait_for("a path that serves", || {
            if self.used.is_none() {
                self.used = self.connect().map(|client| (self.model.load(&client, Mix::Everything), client));
            }
            let has_advanced = self.used.as_ref().is_some_and(|(load, _)| load.try_advance(50));
            if !has_advanced {
                self.finish_load();
                self.switches += 1;
            }
            has_advanced
        });
        self.longest_pause = self.longest_pause.max(began.elapsed());
    }

    fn work_for(&mut self, time: Duration) {
        let began = Instant::now();
        self.advance();
        while began.elapsed() < time {
            self.advance();
        }
    }
}

#[test]
fn a_host_sees_no_error_while_machines_are_killed_frozen_and_cut_off() {
    isolated(|| {
        let (mut cluster, seed) = (Cluster::start(), setting("HAZEL_CHAOS_SEED", 1));
        cluster.ctl(
            6,
            &format!("{AS_TENANT} volume create m --size 32M --copies 3 --disks s1,s2,s3 --detached"),
        );
        cluster.ctl(0, "volume limit m --iops 500");
        let attach = format!("{AS_TENANT} attach m --host nqn.2026-01.test:host");
        let paths = [cluster.ctl(6, &attach), cluster.ctl(7, &format!("{attach} --standby"))];
        let model = Model::new(seed, 8192);
        let mut host = Host { model, paths, used: None, switches: 0, longest_pause: Duration::ZERO };
        let (mut rng, began, mut count) = (Rng::with_seed(seed), Instant::now(), 0);
        host.advance();
        while began.elapsed().as_secs() < setting("HAZEL_CHAOS_SECONDS", 60) {
            // One machine of each kind may be down at once, and the host must be served meanwhile. The gateway is mostly its own.
            let mut victims =
                [rng.usize(0..3), rng.usize(3..6), 6 + (host.switches + usize::from(rng.u8(..4) == 0)) % 2];
            rng.shuffle(&mut victims);
            let mut faults = Vec::new();
            for &machine in &victims[..rng.usize(1..=3)] {
                let fault = [Fault::Kill, Fault::Freeze, Fault::Cut][rng.usize(..3)];
                println!("{:?}: {fault:?} {}", began.elapsed(), MACHINES[machine].0);
                cluster.inflict(machine, fault);
                faults.push((machine, fault));
                if rng.bool() {
                    host.advance();
                }
            }
            host.work_for(Duration::from_secs(rng.u64(..=LONGEST_FAULT)));
            count += faults.len();
            faults.into_iter().for_each(|(machine, fault)| cluster.undo(machine, fault));
            wait_for("all copies to be current", || {
                host.work_for(Duration::from_secs(1));
                cluster.are_copies_current()
            });
        }
        host.finish_load();
        host.model.check(&host.connect().expect("the last path still serves"));
        println!("{count} faults, {} changes of path, longest pause {:?}", host.switches, host.longest_pause);
    });
}
