//! Any name that is accepted works wherever a name is given, and a setting that names nothing is pointed out.

use std::fs;

use hazel_tests::{Deployment, Mode, Service, run};
use serde_json::{Value, json};

use crate::ctl::{json, ok, typed};

const HOST: &str = "nqn.2026-01.test:host";

#[test]
fn odd_names_work_in_every_command() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let _hazel = deployment.start(Mode::Up);
    let long = "é".repeat(127) + "x";
    for (number, name) in ["-x", "--json", "a,disk0", ",", " a/b \"c\" $d\\ ", &long].into_iter().enumerate()
    {
        let with_name = |line: &str| {
            let mut command = typed(&deployment, "");
            run(command.args(line.split(' ').map(|word| word.replace("NAME", name)))).success().stdout
        };
        with_name(&format!("disk add {number}.img --size 16M --name=NAME"));
        with_name("volume create --size 4M --disks disk0,NAME -- NAME");
        let shown: Value = serde_json::from_str(&with_name("volume show --json -- NAME")).unwrap();
        assert_eq!((&shown["name"], &shown["disks"]), (&json!(name), &json!(["disk0", name])));
        with_name(&format!("host allow {HOST} --volume NAME"));
        with_name("scrub -- NAME");
        with_name("volume delete --yes -- NAME");
        with_name("disk remove -- NAME");

        let made = with_name("tenant create -- NAME");
        let file = made.split_once("hand it ").and_then(|(_, rest)| rest.split_once(", to use")).unwrap().0;
        run(typed(&deployment, "renew").arg(serde_json::from_str::<String>(file).unwrap())).success();
        with_name(&format!(
            "machine enrol --role local --listen 127.0.0.1:9 --tenant NAME --out {number} -- NAME"
        ));
        with_name("machine revoke -- NAME");
        with_name("tenant revoke -- NAME");
    }
}

#[test]
fn a_setting_that_names_nothing_is_reported_with_its_key_and_line() {
    let deployment = Deployment::init(&["--size", "4M"]);
    for (service, file, key, value, status) in [
        (Service::Local, "local.toml", "tenant", "'defualt'", 2),
        (Service::Local, "local.toml", "listen", "[]", 2),
        (Service::Local, "local.toml", "identity.key", "''", 2),
        (Service::Local, "local.toml", "identity.certificate", "'trusted/lokal.pem'", 1),
        (Service::Remote, "remote.toml", "kbs", "[]", 2),
        (Service::Remote, "remote.toml", "disk", "''", 2),
        (Service::Remote, "remote.toml", "shelf", "''", 2),
        (Service::Remote, "remote.toml", "disk", "'dsik.img'", 1),
        (Service::Remote, "remote.toml", "anchor", "'trusted/ankor'", 1),
        (Service::Kbs, "kbs.toml", "directory", "''", 2),
        (Service::Kbs, "kbs.toml", "directory", "'trusted/kbz'", 1),
        (Service::Kbs, "kbs.toml", "store", "'etcd'", 2),
        (Service::Kbs, "kbs.toml", "store_key.file", "'trusted/stor.key'", 1),
    ] {
        let path = deployment.dir.join(file);
        let (good, name) = (fs::read_to_string(&path).unwrap(), key.rsplit('.').next().unwrap());
        let mut lines: Vec<_> = good.lines().map(String::from).collect();
        let index = lines.iter().position(|line| line.starts_with(&format!("{name} = "))).unwrap();
        lines[index] = format!("{name} = {value}");
        fs::write(&path, lines.join("\n")).unwrap();
        let words = [file, &format!("line {}: `{key}`", index + 1)];
        // Under `up`, the broker is in the same process.
        if key != "kbs" {
            deployment.spawn(Service::Up).wait().failure(status, &words);
        }
        let mut broker = (service != Service::Kbs).then(|| deployment.spawn(Service::Kbs));
        broker.iter_mut().for_each(|broker| broker.wait_ready());
        deployment.spawn(service).wait().failure(status, &words);
        fs::write(&path, good).unwrap();
    }
    deployment.start(Mode::Up).stop();
}

#[test]
fn a_volume_that_is_named_after_anothers_id_hides_nothing() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let id = json(&deployment, "volume show default")["id"].as_str().unwrap().to_owned();
    ok(&deployment, &format!("volume create {id} --size 8M"));
    ok(&deployment, &format!("volume resize {id} --size 12M"));
    ok(&deployment, &format!("volume limit {id} --iops 7"));
    let first = json(&deployment, "volume show default");
    assert_eq!((&first["size"], &first["limits"]["iops"]), (&json!(4 << 20), &json!(7)));
}
