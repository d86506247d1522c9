//! How services start and stop, and what they need from the machine.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io};

use hazel_nvmf::Endpoint;
use hazel_nvmf::host::{Controller, Options};
use hazel_tests::{
    Deployment, Hazel, Mix, Mode, Model, Port, Process, Service, binaries, command, isolated, run,
};
use nix::sys::signal::{SIGINT, SIGSTOP, SIGTERM};

const NOBODY: u32 = 65534;

#[test]
fn up_makes_a_deployment_with_the_defaults() {
    isolated(|| {
        let deployment = Deployment::planned();
        let mut hazel = Hazel::stopped(&deployment);
        let up = Process::spawn(command("hazelctl").current_dir(deployment.root()).args(["up", "./hazel"]));
        hazel.adopt(Service::Up, up).wait_ready();
        let (Endpoint { address, .. }, subsystem) = hazel.export();
        let namespace = hazel.connect().run(async |connection| *connection.controller.namespace());
        assert_eq!((address.to_string().as_str(), namespace.blocks), ("127.0.0.1:4420", 1 << 18));
        assert_eq!(subsystem.as_str(), format!("nqn.2014-08.org.nvmexpress:uuid:{}", namespace.uuid));
        let stdout = hazel.gateway().stdout();
        assert!(stdout.contains("freshness") && stdout.contains("root and Hazel's own user"), "{stdout}");
        let log = hazel.stop();
        let warnings: Vec<_> =
            log.lines().filter(|line| !line.contains("INFO") && !line.contains("swap")).collect();
        assert!(matches!(warnings[..], [only] if only.contains("in no backup")), "{log}");

        let metadata = |name| deployment.dir.join(name).metadata().unwrap();
        assert_eq!(metadata("trusted").mode() & 0o777, 0o700);
        assert!(metadata("trusted/kbs").is_dir() && deployment.disk().allocated() < 1 << 28);
        deployment.start(Mode::Daemons).connect().write(0..1, 1).unwrap();
    });
}

#[test]
fn every_listener_answers_discovery_and_overrides_last_one_run() {
    let (deployment, ports) = (Deployment::init(&["--size", "4M"]), [Port::free(), Port::free()]);
    let (mut up, mut hazel) = (deployment.command(Service::Up), Hazel::stopped(&deployment));
    up.args(ports.iter().flat_map(|port| ["--listen".into(), port.to_string()]));
    hazel.adopt(Service::Up, Process::spawn(&mut up)).wait_ready();
    for port in &ports {
        let discover =
            async { Controller::connect(port.address(), Options::discovery()).await?.discover().await };
        let entries = hazel_rt::block_on(discover).unwrap().unwrap();
        assert!(
            entries
                .iter()
                .any(|entry| entry.address == port.address() && entry.subsystem == hazel.export().1)
        );
    }
    hazel.stop();
    assert_eq!(deployment.start(Mode::Up).export().0, deployment.listen.address().into());
}

#[test]
fn a_signal_ends_a_service_under_load() {
    let (deployment, model) = (Deployment::init(&["--size", "16M"]), Model::new(1, 2048));
    for signal in [SIGINT, SIGTERM] {
        for mode in Mode::ALL {
            let mut hazel = deployment.start(mode);
            let client = hazel.connect();
            model.check(&client);
            let load = model.load(&client, Mix::Everything);
            load.advance(200);
            // One order leaves the gateway without its peers, and the other leaves them without it.
            let mut services = mode.services().to_vec();
            if signal == SIGINT {
                services.reverse();
            }
            services.into_iter().for_each(|service| drop(hazel.process(service).stop_with(signal)));
            load.finish();
        }
    }
    model.check(&deployment.start(Mode::Up).connect());
}

#[test]
fn a_signal_ends_a_gateway_whose_peers_hang_or_never_came() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut alone = deployment.spawn(Service::Local);
    alone.wait_log(&["waiting for"]);
    alone.stop_with(SIGINT);

    let mut hazel = deployment.start(Mode::Daemons);
    let client = hazel.connect();
    client.write(0..8, 1).unwrap();
    hazel.process(Service::Kbs).signal(SIGSTOP);
    hazel.process(Service::Remote).signal(SIGSTOP);
    hazel.terminate(Service::Local);
}

/// The ports that are open in this network namespace.
fn listening() -> BTreeSet<String> {
    let sockets =
        run(Command::new("ss").args(["--no-header", "--listening", "--numeric", "--tcp", "--udp", "--raw"]));
    sockets
        .success()
        .stdout
        .lines()
        .map(|line| line.split_whitespace().nth(4).expect("an address").into())
        .collect()
}

#[test]
fn only_the_configured_ports_are_open() {
    isolated(|| {
        let deployment = Deployment::init(&["--size", "4M"]);
        let ports = [&deployment.listen, &deployment.kbs, &deployment.remote].map(Port::to_string);
        for (mode, ports) in [(Mode::Up, &ports[..1]), (Mode::Daemons, &ports[..])] {
            let hazel = deployment.start(mode);
            hazel.connect().write(0..1, 1).unwrap();
            assert_eq!(listening(), ports.iter().cloned().collect());
            hazel.stop();
        }
    });
}

#[test]
fn no_privilege_is_needed() {
    // The build may lie where other users cannot reach it.
    let (place, mut deployment) = (tempfile::tempdir().unwrap(), Deployment::planned());
    fs::set_permissions(&place, fs::Permissions::from_mode(0o777)).unwrap();
    deployment.dir = place.path().join("hazel");
    let programs = ["hazelctl", "hazel-kbs", "hazel-remote", "hazel-local"].map(|name| binaries().join(name));
    run(Command::new("install").args(programs).arg(place.path())).success();
    let unprivileged = |original: Command| {
        let name = std::path::Path::new(original.get_program()).file_name().unwrap();
        let mut command = Command::new(place.path().join(name));
        command.args(original.get_args()).current_dir("/").env("XDG_STATE_HOME", place.path().join("state"));
        if nix::unistd::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        Process::spawn(&mut command)
    };

    unprivileged(deployment.making("init", &["--size", "16M"])).wait().success();
    assert_ne!(deployment.dir.metadata().unwrap().uid(), 0);
    let model = Model::new(2, 2048);
    for mode in Mode::ALL {
        let mut hazel = Hazel::stopped(&deployment);
        for &service in mode.services() {
            hazel.adopt(service, unprivileged(deployment.command(service))).wait_ready();
        }
        model.exercise(&hazel.connect(), 500);
        hazel.stop();
    }
}

/// Makes `io_uring_setup` fail as Docker's default seccomp profile does.
fn without_io_uring(mut command: Command) -> Command {
    let step =
        |code: u32, jf, k| libc::sock_filter { code: code.try_into().expect("an opcode"), jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_io_uring_setup.try_into().expect("a small number")),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM.cast_unsigned()),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let install = move || {
        nix::sys::prctl::set_no_new_privs()?;
        let program = libc::sock_fprog { len: 4, filter: filter.as_mut_ptr() };
        // SAFETY: the program and its four instructions outlive the call, which copies them.
        let result =
            unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    // SAFETY: between fork and exec this makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(install) };
    command
}

#[test]
fn a_blocked_io_uring_is_named_with_its_remedy() {
    let (planned, made) = (Deployment::planned(), Deployment::init(&["--size", "4M"]));
    let new = ["init", "up"].map(|verb| (&planned, planned.making(verb, &[])));
    let existing =
        [Service::Up, Service::Remote, Service::Local].map(|service| (&made, made.command(service)));
    for (deployment, command) in new.into_iter().chain(existing) {
        let exit = deployment.unchanged_by(|| run(&mut without_io_uring(command)));
        exit.failure(1, &["io_uring is blocked", "seccomp", "kernel.io_uring_disabled"]);
    }
}
