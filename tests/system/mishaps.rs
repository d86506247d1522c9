//! An operator's mishaps at random, on real processes: each read is right or refused, and putting things right
//! brings all data back.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use fastrand::Rng;
use hazel_tests::{Client, Deployment, Mode, Process, Service, Stamp, wait_for};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::ctl::{connect, ctl, ok, open, shell, typed, with_passphrase};

/// The sectors that are used, which lie in several sets and stripes.
const SECTORS: [u64; 6] = [0, 1, 70, 143, 144, 700];
const DISKS: [&str; 2] = ["disk.img", "b.img"];
const KEPT_COPIES: usize = 6;
/// How long the services get to serve what they can.
const SETTLING: Duration = Duration::from_secs(3);

struct Operator {
    deployment: Deployment,
    rng: Rng,
    /// What each volume's sectors hold, by its ID. Those that were deleted stay, since an old catalog lists them.
    model: BTreeMap<String, [Stamp; SECTORS.len()]>,
    /// The names and IDs of those that exist.
    volumes: BTreeMap<String, String>,
    last_stamp: Stamp,
    copies: usize,
    backups: usize,
    /// How many volumes were read rightly, and how many refused, while something was wrong.
    outcomes: [usize; 2],
}

pub(crate) fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

impl Operator {
    fn new(seed: u64) -> Self {
        let deployment = Deployment::init(&["--size", "4M"]);
        ok(&deployment, "disk add hazel/b.img --name b --size 16M");
        ok(&deployment, "volume create other --size 4M --disks b");
        ok(&deployment, "volume create wide --size 4M --disks disk0,b");
        with_passphrase(&deployment, "backup backup0");
        let (model, volumes) = Default::default();
        Self {
            deployment,
            rng: Rng::with_seed(seed),
            model,
            volumes,
            last_stamp: 0,
            copies: 0,
            backups: 1,
            outcomes: [0; 2],
        }
    }

    fn shell(&self, script: &str) {
        println!("$ {script}");
        shell(&self.deployment, script);
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        self.rng.choice(choices).expect("there is a choice").clone()
    }

    fn start(&mut self) -> Vec<(Service, Process)> {
        let mut services = self.pick(&Mode::ALL).services().to_vec();
        self.rng.shuffle(&mut services);
        println!("starting {services:?}");
        services.into_iter().map(|service| (service, self.deployment.spawn(service))).collect()
    }

    fn end(&mut self, process: &mut Process) {
        let signal = self.pick(&[Signal::SIGTERM, Signal::SIGKILL]);
        // It may end by itself at any moment, and stays our child until it is waited for.
        if process.is_running() {
            let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(process.id().cast_signed()), signal);
        }
        assert!(!process.wait().stderr.contains("panicked"));
    }

    fn stop(&mut self, mut services: Vec<(Service, Process)>) {
        self.rng.shuffle(&mut services);
        services.iter_mut().for_each(|(_, process)| self.end(process));
    }

    /// The volumes that `status` shows, or none if it shows nothing.
    fn shown(&self) -> Vec<Value> {
        let status = serde_json::from_str::<Value>(&ctl(&self.deployment, "status --json").stdout);
        status.ok().and_then(|status| status["volumes"].as_array().cloned()).unwrap_or_default()
    }

    /// Learns which volumes exist, since a command that was killed may or may not have taken effect.
    fn list(&mut self) {
        let listed = crate::ctl::json(&self.deployment, "volume list")["volumes"].take();
        let text = |volume: &Value, field: &str| volume[field].as_str().expect("text").to_owned();
        let volumes = listed.as_array().expect("a list").iter();
        self.volumes = volumes.map(|volume| (text(volume, "name"), text(volume, "id"))).collect();
        self.volumes.values().for_each(|id| _ = self.model.entry(id.clone()).or_default());
        assert!(["default", "other", "wide"].iter().all(|name| self.volumes.contains_key(*name)), "{listed}");
    }

    /// Returns whether every read was answered.
    fn read(&self, id: &str, client: &Client) -> bool {
        let read = |(sector, expected): (u64, Stamp)| {
            let found = client.read(sector..sector + 1);
            found.inspect(|found| assert_eq!(found[0], expected, "in sector {sector} of volume {id}")).is_ok()
        };
        SECTORS.into_iter().zip(self.model[id]).map(read).fold(true, |all, one| all & one)
    }

    fn write(&mut self, id: &str, client: &Client) {
        let index = self.rng.usize(..SECTORS.len());
        self.last_stamp += 1;
        client.write(SECTORS[index]..SECTORS[index] + 1, self.last_stamp).expect("a write");
        // Only a flushed write is proof against a disk and an anchor that go back together.
        client.flush().expect("a flush");
        self.model.get_mut(id).expect("it is known")[index] = self.last_stamp;
    }

    fn use_all(&mut self) {
        // It is on both disks, so a catalog that was restored has then caught up with both labels.
        // A disk that went missing after a kill may have lost its cache. Every write here is flushed, and is checked.
        wait_for("the broker", || ctl(&self.deployment, "attach wide --accept-loss").status.success());
        self.list();
        for (name, id) in self.volumes.clone() {
            wait_for("an attachment", || {
                ctl(&self.deployment, &format!("attach {name} --accept-loss")).status.success()
            });
            let client = open(&self.deployment, &name);
            assert!(self.read(&id, &client), "a read of {name} was refused although all is right");
            self.write(&id, &client);
        }
    }

    fn command(&mut self) {
        let spare = format!("spare{}", self.rng.u8(..2));
        let line = match (self.rng.u8(..6), self.volumes.contains_key(&spare)) {
            (0..3, false) => format!("volume create {spare} --size 4M"),
            (0..3, true) => {
                ok(&self.deployment, &format!("detach {spare} --force"));
                format!("volume delete {spare} --yes")
            }
            (3, _) => format!("volume rotate {} --reseal", self.pick(&["default", "other", "wide"])),
            (4, _) => format!("detach {}", self.pick(&["default", "other", "wide"])),
            _ => self.pick(&["scrub", "volume export wide -", "volume resize other --size 8M"]).into(),
        };
        let time_limit = self.rng.bool().then(|| Duration::from_millis(self.rng.u64(..150)));
        println!("hazelctl {line}, killed after {time_limit:?}");
        let mut process = Process::spawn(&mut typed(&self.deployment, &line));
        match time_limit {
            Some(time_limit) => thread::sleep(time_limit),
            None => drop(process.wait()),
        }
    }

    /// A run in which nothing is wrong, apart from restarts and commands that are cut short.
    fn work(&mut self) {
        let mut services = self.start();
        self.use_all();
        self.command();
        let index = self.rng.usize(..services.len());
        let (service, process) = &mut services[index];
        println!("restarting {service:?}");
        self.end(process);
        *process = self.deployment.spawn(*service);
        self.use_all();
        self.stop(services);
    }

    /// The files and directories of a copy, apart from the insides of the broker's database.
    fn parts(&self, copy: &str) -> Vec<String> {
        let (root, mut parts, mut dirs) =
            (self.deployment.root().join(copy), Vec::new(), vec![PathBuf::new()]);
        while let Some(dir) = dirs.pop() {
            for entry in fs::read_dir(root.join(&dir)).expect("a directory").flatten() {
                let part = dir.join(entry.file_name());
                parts.push(part.display().to_string());
                dirs.extend((entry.path().is_dir() && !part.ends_with("leases")).then_some(part));
            }
        }
        // Most files never change, so those that do get more than their share.
        let changing = [
            "disk.img",
            "b.img",
            "trusted",
            "trusted/anchor",
            "trusted/disks",
            "trusted/kbs",
            "trusted/kbs/catalog",
        ];
        parts.extend(changing.repeat(4).into_iter().map(String::from));
        parts.sort();
        parts
    }

    /// Makes one mistake, and returns the script that puts it right.
    fn blunder(&mut self) -> String {
        // The last copy is the present state, and so no mistake.
        let copy =
            format!("copy{}", self.rng.usize(self.copies.saturating_sub(KEPT_COPIES)..self.copies - 1));
        let part = self.pick(&self.parts(&copy));
        let [one, other] = if self.rng.bool() { DISKS } else { [DISKS[1], DISKS[0]] };
        let swap = format!("cd hazel; mv {one} spare; mv {other} {one}; mv spare {other}");
        let aside = format!("[ ! -e hazel/{part} ] || mv hazel/{part} right");
        let back =
            format!("[ ! -e right -a ! -L right ] || {{ rm -rf hazel/{part}; mv right hazel/{part}; }}");
        let (mistake, remedy) = match self.rng.u8(..10) {
            0 => (swap.clone(), swap),
            1 => (
                format!("mv hazel/{one} right; mv hazel/{other} hazel/{one}"),
                format!("mv hazel/{one} hazel/{other}; mv right hazel/{one}"),
            ),
            2 | 3 => (aside, back),
            _ => (format!("{aside}; cp -a {copy}/{part} hazel/{part}"), back),
        };
        self.shell(&mistake);
        remedy
    }

    /// Restores one or two backups of any age, perhaps after losing the broker's whole store.
    fn restore(&mut self, is_store_lost: bool) {
        if is_store_lost {
            self.shell("rm -r hazel/trusted/kbs");
        }
        for _ in 0..self.rng.usize(1..=2) {
            let line = format!("restore backup{}", self.rng.usize(..self.backups));
            println!("hazelctl {line}");
            with_passphrase(&self.deployment, &line);
        }
    }

    /// A run in which something is wrong.
    fn suffer(&mut self) {
        let (mut services, started) = (self.start(), Instant::now());
        let is_online = |volume: &Value| volume["state"] == "online";
        let shown = loop {
            let shown = self.shown();
            let has_ended = services.iter_mut().any(|(_, process)| !process.is_running());
            if has_ended || started.elapsed() > SETTLING || !shown.is_empty() && shown.iter().all(is_online) {
                break shown;
            }
        };
        let mut served = 0;
        for volume in shown.iter().filter(|volume| is_online(volume)) {
            let (id, port) =
                (volume["id"].as_str().expect("an ID"), self.deployment.listen.address().port().to_string());
            let words =
                serde_json::json!({"connect": [["-a", "127.0.0.1", "-s", port, "-n", volume["nqn"]]]});
            self.model.entry(id.into()).or_default();
            if let Ok(client) = connect(&words)
                && self.read(id, &client)
            {
                self.write(id, &client);
                served += 1;
            }
        }
        println!("{served} volume(s) were served");
        self.outcomes[0] += served;
        self.outcomes[1] += self.volumes.len().saturating_sub(served);
        self.stop(services);
    }
}

#[test]
fn each_read_is_right_or_refused_and_putting_things_right_brings_all_data_back() {
    let (seed, seconds) = (setting("HAZEL_MISHAP_SEED", 1), setting("HAZEL_MISHAP_SECONDS", 60));
    let (mut operator, started, mut mishaps) = (Operator::new(seed), Instant::now(), 0);
    // A busy machine may get through few rounds, and those must still show both outcomes.
    while started.elapsed().as_secs() < seconds || operator.outcomes.contains(&0) {
        operator.work();
        operator.shell(&format!("cp -a hazel copy{}", operator.copies));
        operator.copies.checked_sub(KEPT_COPIES).inspect(|old| operator.shell(&format!("rm -r copy{old}")));
        operator.copies += 1;
        if operator.copies > 1 {
            let remedy = operator.blunder();
            operator.suffer();
            operator.shell(&remedy);
            mishaps += 1;
        }
        match operator.rng.u8(..6) {
            0 => {
                with_passphrase(&operator.deployment, &format!("backup backup{}", operator.backups));
                operator.backups += 1;
            }
            choice @ 1..4 => operator.restore(choice > 1),
            _ => {}
        }
    }
    operator.work();
    let [served, refused] = operator.outcomes;
    println!(
        "seed {seed}: {mishaps} mishaps, in which volumes were served rightly {served} times, and refused {refused}"
    );
}
