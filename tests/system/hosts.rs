//! `hazelctl host`. The guest's tests take Linux through the authentication itself.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::time::Duration;

use futures_lite::future::or;
use hazel_nvmf::host::{Controller, Error, Options};
use hazel_nvmf::{Secret, Status};
use hazel_tests::{
    Client, Deployment, Exit, Hazel, Mode, Process, Service, Tmpfs, command, isolated, refusal, run, wait_for,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::admin::hazelctl;

const ADDRESS: &str = "192.0.2.1:4420";
const FRIEND: &str = "nqn.2026-01.test:friend";
const OTHER: &str = "nqn.2026-01.test:other";

fn host(deployment: &Deployment, arguments: &[&str]) -> Exit {
    hazelctl(deployment, &[&["host"], arguments].concat())
}

fn connect(hazel: &Hazel, name: &str) -> Result<Client, Status> {
    let (endpoint, subsystem) = hazel.export();
    let host_nqn = name.parse().expect("a valid name");
    let options =
        Options { host_nqn, keep_alive_timeout: hazel_tests::TIME_LIMIT, ..Options::new(subsystem) };
    Client::connect(endpoint, options).map_err(|error| refusal::<()>(Err(error)))
}

fn discovers(hazel: &Hazel, name: &str) -> bool {
    let options = Options { host_nqn: name.parse().expect("a valid name"), ..Options::discovery() };
    let discover = async { Controller::connect(hazel.export().0, options).await?.discover().await };
    !hazel_rt::block_on(discover).expect("io_uring works").expect("discovery is open to all").is_empty()
}

fn listed(deployment: &Deployment) -> Value {
    let listing = host(deployment, &["list", "--json"]).success().stdout;
    assert!(!listing.contains("DHHC"));
    serde_json::from_str::<Value>(&listing).expect("JSON")["hosts"].take()
}

fn secrets(exit: Exit) -> Vec<String> {
    exit.success()
        .stdout
        .split_whitespace()
        .filter(|word| word.starts_with("DHHC"))
        .map(String::from)
        .collect()
}

#[test]
fn a_change_holds_at_once_cuts_off_only_its_host_and_outlives_a_kill() {
    isolated(|| {
        run(Command::new("ip").args(["address", "add", "192.0.2.1/32", "dev", "lo"])).success();
        for mode in Mode::ALL {
            let deployment = Deployment::init(&[
                "--size",
                "4M",
                "--listen",
                ADDRESS,
                "--allow-plaintext",
                "--allow-host",
                OTHER,
            ]);
            let hazel = deployment.start(mode);
            assert_eq!(connect(&hazel, FRIEND).err(), Some(Status::HOST_NOT_ALLOWED));
            assert!(!discovers(&hazel, FRIEND));
            let allowed =
                host(&deployment, &["allow", FRIEND, "--no-secrets", "--volume", "default"]).success();
            assert!(!allowed.stdout.contains("no gateway"), "{}", allowed.stdout);
            let [friend, other] = [FRIEND, OTHER].map(|name| connect(&hazel, name).unwrap());
            assert!(discovers(&hazel, FRIEND));
            other.write(0..1, 1).unwrap();

            host(&deployment, &["deny", OTHER]).success();
            other.write(0..1, 2).unwrap_err();
            friend.assert_holds(0..1, 1);
            assert!(!discovers(&hazel, OTHER));
            let secrets = secrets(host(&deployment, &["allow", FRIEND, "--print-secrets"]));
            friend.read(0..1).unwrap_err();
            assert!(secrets.len() == 2 && !hazel.log().contains("DHHC"));
            drop(hazel);

            let hazel = deployment.start(mode);
            let refusals = [FRIEND, OTHER].map(|name| connect(&hazel, name).err());
            assert_eq!(refusals, [Status::AUTHENTICATION_REQUIRED, Status::HOST_NOT_ALLOWED].map(Some));
            host(&deployment, &["forget", OTHER]).success();
            connect(&hazel, OTHER).unwrap().assert_holds(0..1, 1);
            let entry = |nqn, rule, configured| json!({"volume": "default", "nqn": nqn, "rule": rule, "configured": configured});
            assert_eq!(
                listed(&deployment),
                json!([entry(FRIEND, "authenticated", false), entry(OTHER, "named", true)])
            );
            hazel.stop();
        }
    });
}

#[test]
fn the_rules_stand_while_the_broker_is_down_and_a_change_follows_its_return() {
    let deployment = Deployment::init(&["--size", "4M"]);
    assert!(host(&deployment, &["deny", OTHER]).success().stdout.contains("no gateway runs here"));
    let mut hazel = deployment.start(Mode::Daemons);
    let friend = connect(&hazel, FRIEND).unwrap();
    hazel.kill(Service::Kbs);
    hazel.gateway().wait_log(&["changes of hosts, volumes and policy cannot take hold"]);
    assert_eq!(connect(&hazel, OTHER).err(), Some(Status::HOST_NOT_ALLOWED));
    host(&deployment, &["deny", FRIEND]).failure(1, &["is stored, but the gateway has not applied it"]);
    friend.write(0..1, 1).unwrap();
    hazel.start(Service::Kbs);
    wait_for("the host to be cut off", || friend.read(0..1).is_err());
    assert_eq!(connect(&hazel, FRIEND).err(), Some(Status::HOST_NOT_ALLOWED));
}

#[test]
fn a_denial_returns_only_once_its_hosts_last_write_has_landed() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut hazel = deployment.start(Mode::Daemons);
    let [friend, other] = [FRIEND, OTHER].map(|name| connect(&hazel, name).unwrap());
    // Each queue's way to the server must be open, or the write would be dropped before it was sent.
    (0..40).for_each(|_| friend.write(1..2, 1).unwrap());
    hazel.process(Service::Remote).signal(Signal::SIGSTOP);
    // A queue's commands start in order, so once the second is refused, the write is under way.
    let beyond = 1 << 30..(1 << 30) + 1;
    let second = beyond.clone();
    let outcome =
        friend.run(async |it| or(it.write(0..1, 1, false), async { it.read(second).await.map(drop) }).await);
    assert_eq!(refusal(outcome), Status::LBA_OUT_OF_RANGE);

    let mut deny =
        Process::spawn(command("hazelctl").arg("--dir").arg(&deployment.dir).args(["host", "deny", FRIEND]));
    wait_for("the host to be cut off", || !matches!(friend.read(beyond.clone()), Err(Error::Failed(_))));
    std::thread::sleep(Duration::from_secs(2));
    assert!(deny.is_running());
    hazel.process(Service::Remote).signal(Signal::SIGCONT);
    deny.wait().success();
    other.assert_holds(0..1, 1);
}

#[test]
fn secrets_change_only_on_request() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let allow = |options: &[&str]| {
        secrets(host(&deployment, &[&["allow", FRIEND, "--print-secrets"], options].concat()))
    };
    let first = allow(&[]);
    assert_eq!(allow(&[]), first);
    let (own, file) = (Secret::random().expose(), deployment.root().join("hostkey"));
    fs::write(&file, format!("\u{feff}{}\r\n", *own)).unwrap();
    assert_eq!(allow(&["--secret-file", file.to_str().unwrap()]), [own.as_str(), &first[1]]);
    let renewed = allow(&["--new-secrets"]);
    assert!(renewed[0] != *own && renewed[1] != first[1]);
    host(&deployment, &["deny", FRIEND]).success();
    assert!(allow(&[]).iter().all(|secret| !renewed.contains(secret)));
}

#[test]
fn secrets_are_handed_over_in_a_file_that_only_its_owner_reads() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let hazel = deployment.start(Mode::Up);
    for line in [
        format!("host allow {FRIEND}"),
        format!("attach default --host {FRIEND}"),
        format!("attach default --host {FRIEND} --json"),
    ] {
        let printed = crate::ctl::ok(&deployment, &line);
        assert!(printed.contains("--config") && !printed.contains("DHHC"), "{printed}");
    }
    let attached = crate::ctl::json(&deployment, &format!("attach default --host {FRIEND} --out given"));
    let file = std::path::Path::new(attached["files"][0].as_str().unwrap());
    assert!(file.starts_with(deployment.root().join("given")));
    assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);
    crate::ctl::connect(&attached).unwrap().write(0..1, 1).unwrap();
    assert_eq!(connect(&hazel, FRIEND).err(), Some(Status::AUTHENTICATION_REQUIRED));
}

#[test]
fn a_name_stays_text_in_the_printed_options() {
    let (deployment, name) = (Deployment::init(&["--size", "4M"]), "nqn.it's $(echo odd) \"too\"");
    let printed = host(&deployment, &["allow", name, "--no-secrets"]).success().stdout;
    let script = format!("printf '%s\\n' {}", printed.lines().nth(1).unwrap());
    let words = run(Command::new("sh").args(["-c", &script])).success().stdout;
    assert!(
        words.starts_with(&format!("--hostnqn\n{name}\n--hostid\n")) && words.lines().count() == 4,
        "{words}"
    );
}

#[test]
fn mistakes_are_named_and_change_nothing() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let [good, bad] = ["good", "bad"].map(|name| deployment.root().join(name).display().to_string());
    fs::write(&good, &*Secret::random().expose()).unwrap();
    fs::write(&bad, "hunter2").unwrap();
    let mistakes: [(&[&str], i32, &str); 7] = [
        (&["allow", "laptop"], 2, "nqn."),
        (&["deny", FRIEND, "--volume", "other"], 2, "no volume \"other\""),
        (&["allow", FRIEND, "--secret-file", &bad], 2, "gen-dhchap-key"),
        (&["allow", FRIEND, "--secret-file", "/nonexistent"], 2, "/nonexistent"),
        (&["allow", FRIEND, "--secret-file", &good, "--ctrl-secret-file", &good], 2, "same secret"),
        (&["allow", FRIEND, "--secret-file", &good, "--no-secrets"], 2, "cannot be used with"),
        (&["forget", FRIEND], 1, "not on the list"),
    ];
    for (arguments, status, words) in mistakes {
        let exit = deployment.unchanged_by(|| host(&deployment, arguments)).failure(status, &[words]);
        assert!(!exit.stderr.contains("hunter2"));
    }
}

#[test]
fn a_denial_without_a_volume_covers_them_all() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let _hazel = deployment.start(Mode::Up);
    crate::ctl::ok(&deployment, "volume create data --size 4M");
    let attached = crate::ctl::json(&deployment, &format!("attach data --host {FRIEND}"));
    let client = crate::ctl::connect(&attached).unwrap();
    let said = host(&deployment, &["deny", FRIEND]).success().stdout;
    assert!(said.contains("\"default\" is denied") && said.contains("\"data\" is denied"), "{said}");
    assert!(client.read(0..1).is_err() && crate::ctl::connect(&attached).is_err());
}

#[test]
fn a_full_file_system_refuses_a_change_and_keeps_the_keys() {
    isolated(|| {
        let (tmpfs, mut deployment) = (Tmpfs::mount("64M"), Deployment::planned());
        deployment.dir = tmpfs.path().join("hazel");
        deployment.try_init(&["--size", "4M"]).success();
        let hazel = deployment.start(Mode::Up);
        hazel.connect().write(0..1, 1).unwrap();
        let filler = tmpfs.fill("filler");
        // The last block of the catalog may have room for a few more changes.
        let allow = |number| host(&deployment, &["allow", &format!("{OTHER}{number}")]);
        let taken = (0..20).find(|&number| !allow(number).status.success()).unwrap();
        host(&deployment, &["allow", FRIEND]).failure(1, &["No space left"]);
        assert_eq!(listed(&deployment).as_array().unwrap().len(), taken);
        hazel.stop();
        fs::remove_file(filler).unwrap();
        let hazel = deployment.start(Mode::Up);
        connect(&hazel, FRIEND).unwrap().assert_holds(0..1, 1);
    });
}
