//! `--nbd`, and the life of a Unix socket.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use hazel_tests::{Deployment, Hazel, Mode, Process, Service, isolated, run};

use super::{qemu_io, tool, uri, with_nbd};

fn start<'a>(deployment: &'a Deployment, up: &mut Command) -> Hazel<'a> {
    let mut hazel = Hazel::stopped(deployment);
    hazel.adopt(Service::Up, Process::spawn(up)).wait_ready();
    hazel
}

#[test]
fn a_unix_socket_is_private_outlives_a_kill_and_goes_at_a_stop() {
    // The path of a socket is short, and the repository's may not be.
    let (mut deployment, short) = (Deployment::planned(), tempfile::tempdir().unwrap());
    deployment.dir = short.path().join("new");
    let socket = deployment.dir.join("it's & odd");
    let mut up = deployment.making("up", &["--size", "4M", "--nbd", "unix:new/it's & odd"]);
    let mut hazel = start(&deployment, up.current_dir(short.path()));
    assert_eq!(socket.metadata().unwrap().mode() & 0o777, 0o600);
    qemu_io(&uri(&hazel), &["write -P 7 1 5000"]).success();

    let rival = Deployment::planned();
    let mut up = rival.making("up", &["--nbd", &format!("unix:{}", socket.display())]);
    rival.unchanged_by(|| run(&mut up).failure(1, &["in use"]));
    hazel.kill(Service::Up);
    assert!(socket.exists());

    let hazel = deployment.start(Mode::Daemons);
    qemu_io(&uri(&hazel), &["read -P 7 1 5000"]).success();
    hazel.stop();
    assert!(!socket.exists());

    fs::write(&socket, "kept").unwrap();
    run(&mut deployment.command(Service::Up)).failure(1, &["not a socket"]);
    assert_eq!(fs::read(&socket).unwrap(), b"kept");
}

#[test]
fn the_option_overrides_for_one_run_only() {
    let (deployment, short) = (with_nbd(&["--size", "4M"]), tempfile::tempdir().unwrap());
    let address = format!("unix:{}/socket", short.path().display());
    let hazel = start(&deployment, deployment.command(Service::Up).args(["--nbd", &address]));
    assert!(uri(&hazel).starts_with("nbd+unix:///default?socket=/"));
    tool("nbdinfo", &[&uri(&hazel)]).success();
    hazel.stop();
    assert!(uri(&deployment.start(Mode::Up)).starts_with("nbd://127.0.0.1:"));
}

#[test]
fn an_address_off_loopback_needs_allow_any_host() {
    isolated(|| {
        let (deployment, open) = (Deployment::planned(), ["--size", "4M", "--nbd", "0.0.0.0:0"]);
        let refused = |command: &mut Command| {
            deployment.unchanged_by(|| run(command).failure(2, &["--allow-any-host"]));
        };
        refused(&mut deployment.making("up", &open));
        refused(&mut deployment.making("init", &open));
        deployment.try_init(&["--size", "4M"]).success();
        refused(deployment.command(Service::Up).args(open));

        let hazel = start(&deployment, deployment.command(Service::Up).args(open).arg("--allow-any-host"));
        tool("nbdinfo", &[&uri(&hazel)]).success();
        assert!(hazel.gateway().stdout().contains("any host can read and write"));
        hazel.stop();
        deployment.set("local.toml", "nbd", "0.0.0.0:0");
        refused(&mut deployment.command(Service::Local));
    });
}
