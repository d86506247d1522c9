//! An operator can still act when others have taken all space, or all file descriptors.

use std::fs;
use std::io::Read;
use std::net::TcpStream;
use std::process::Command;

use hazel_tests::{Deployment, Hazel, Mode, Port, Process, Service, TIME_LIMIT, Tmpfs, isolated, wait_for};
use serde_json::json;

use crate::ctl::{attach, column, ctl, events, json, ok};

#[test]
fn rights_are_taken_away_and_volumes_deleted_on_a_file_system_that_stays_full() {
    isolated(|| {
        for mode in [Some(Mode::Up), Some(Mode::Daemons), None] {
            let (tmpfs, mut deployment) = (Tmpfs::mount("32M"), Deployment::planned());
            deployment.dir = tmpfs.path().join("hazel");
            deployment.try_init(&["--size", "4M"]).success();
            let admin = format!("--credential {}/trusted/admin.pem", deployment.dir.display());
            ok(&deployment, "tenant create alice");
            for name in ["a", "b"] {
                ok(&deployment, &format!("--credential alice.pem volume create {name} --size 4M"));
            }
            let hazel = mode.map(|mode| deployment.start(mode));
            if hazel.is_some() {
                attach(&deployment, "--credential alice.pem b --host nqn.2026-01.test:b")
                    .write(0..64, 1)
                    .unwrap();
            }

            let mut fillers = Vec::new();
            let mut when_full = |line: &str| {
                fillers.push(tmpfs.fill(&fillers.len().to_string()));
                ctl(&deployment, line)
            };
            // The last block of the catalog may have room for a few more changes.
            let ordinary = |number| format!("volume resize default --size {number}M");
            assert!((5..30).any(|number| !when_full(&ordinary(number)).status.success()));
            when_full("--credential alice.pem volume create c --size 4M").failure(1, &["No space left"]);
            when_full("--credential alice.pem volume delete a --yes").success();
            when_full("host deny nqn.2026-01.test:host").success();
            when_full("volume set default --strict on").success();
            assert_eq!(json(&deployment, "volume show default")["attached_to"], json!(["local"]));
            // A tenant uses up all that it may.
            let tenant = format!("host deny nqn.2026-01.test:{}", "x".repeat(190));
            assert!(
                mode.is_some()
                    || (0..1000)
                        .any(|number| !ctl(&deployment, &format!("{tenant}{number}")).status.success())
            );
            when_full("tenant revoke alice").success();
            when_full(&format!("{admin} volume delete b --yes")).success();
            // A server's report is a change too, and the copy below leaves room for only one.
            hazel_tests::wait_for("the space to be freed", || {
                hazel.is_none() || events(&deployment, "space_freed").len() == 2
            });
            let spare = fs::read(deployment.dir.join("trusted/kbs/catalog.spare")).unwrap();
            assert!(spare.iter().all(|&byte| byte == 0), "the destroyed keys are still there");

            // A copy that is made of links shares the catalog, which must then stay as it is.
            let copy = tmpfs.path().join("copy");
            fs::hard_link(deployment.dir.join("trusted/kbs/catalog"), &copy).unwrap();
            let copied = fs::read(&copy).unwrap();
            when_full("volume limit default --iops 9").success();
            assert!(fs::read(copy).unwrap() == copied);

            drop(hazel);
            assert_eq!(column(&json(&deployment, "volume list")["volumes"], "name"), json!(["default"]));
            assert_eq!(events(&deployment, "volume_deleted").len(), 2);
            assert_eq!(events(&deployment, "tenant_revoked").len(), 1);
        }
    });
}

#[test]
fn an_import_that_fills_the_file_system_gives_the_space_back() {
    isolated(|| {
        let (tmpfs, mut deployment) = (Tmpfs::mount("32M"), Deployment::planned());
        deployment.dir = tmpfs.path().join("hazel");
        deployment.try_init(&["--size", "8M"]).success();
        let hazel = deployment.start(Mode::Up);
        fs::write(deployment.root().join("image"), vec![1; 40 << 20]).unwrap();
        ctl(&deployment, "volume import big image").failure(1, &["no space"]);
        let client = hazel.connect();
        wait_for("room", || client.write(0..2048, 1).is_ok());
    });
}

#[test]
fn a_broker_that_cannot_record_leases_is_not_healthy_until_it_can() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let leases = deployment.dir.join("trusted/kbs/leases");
    fs::write(&leases, "in the way").unwrap();
    let hazel = deployment.start(Mode::Up);
    assert!(ctl(&deployment, "status").failure(1, &[]).stdout.contains("leases cannot be recorded"));
    fs::remove_file(leases).unwrap();
    wait_for("health", || ctl(&deployment, "status").status.success());
    wait_for("a write", || hazel.connect().write(0..1, 1).is_ok());
}

#[test]
fn hosts_and_strangers_leave_descriptors_for_the_operator() {
    let [nbd, control] = [Port::free(), Port::free()];
    let deployment =
        Deployment::init(&["--size", "4M", "--nbd", &nbd.to_string(), "--control", &control.to_string()]);
    deployment.set("local.toml", "workers", 2);
    let (up, mut hazel) = (deployment.command(Service::Up), Hazel::stopped(&deployment));
    let mut limited = Command::new("prlimit");
    limited.arg("--nofile=256:256").arg(up.get_program()).args(up.get_args());
    hazel.adopt(Service::Up, Process::spawn(&mut limited)).wait_ready();
    let client = hazel.connect();
    client.write(0..1, 1).unwrap();

    let greeted = || {
        let mut stream = TcpStream::connect(nbd.address()).unwrap();
        stream.set_read_timeout(Some(TIME_LIMIT)).unwrap();
        (stream.read(&mut [0; 8]).expect("a greeting, or a refusal") > 0).then_some(stream)
    };
    let hosts: Vec<_> = std::iter::from_fn(greeted).take(256).collect();
    assert!((100..=192).contains(&hosts.len()), "{} were served", hosts.len());
    let _strangers: Vec<_> = (0..200).map(|_| TcpStream::connect(control.address()).unwrap()).collect();

    ok(&deployment, "status");
    ok(&deployment, &format!("--gateway {control} status"));
    ok(&deployment, "host deny nqn.2026-01.test:host");
    client.write(0..1, 2).and_then(|()| client.flush()).unwrap();
    let log = hazel.stop();
    assert!(log.contains("ulimit -n") && !log.contains("Too many open files"), "{log}");
}
