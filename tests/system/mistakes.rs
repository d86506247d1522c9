//! A mistake gets a message that names its cause and the right exit status, and changes nothing.

use std::fs;
use std::net::TcpListener;

use hazel_tests::{Deployment, Hazel, Mode, Process, Service, command, run, wait_for};

const CONFIGS: [(&str, Service); 3] =
    [("kbs.toml", Service::Kbs), ("remote.toml", Service::Remote), ("local.toml", Service::Local)];

#[test]
fn a_bad_argument_is_named() {
    let deployment = Deployment::planned();
    let own_file = deployment.dir.join("trusted/anchor");
    let wildcard = if cfg!(feature = "rdma") { "--remote-advertise" } else { "this build has no RDMA" };
    let cases: [(&[&str], &str); 22] = [
        (&["--size", "big"], "not a size"),
        (&["--size", ""], "not a size"),
        (&["--size", "8X"], "unknown size unit"),
        (&["--size", "0"], "from 4K to 1P"),
        (&["--size", "2P"], "from 4K to 1P"),
        (&["--size", "99999999999999999999999G"], "too large"),
        (&["--size", "5000"], "4096-byte sectors"),
        (&["--protection", "strong"], "freshness, integrity or none"),
        (&["--listen", "127.0.0.1"], "no port"),
        (&["--listen", "127.0.0.1:70000"], "70000"),
        (&["--listen", "::1:4420"], "brackets"),
        (&["--listen", "udp://127.0.0.1:4420"], "udp"),
        (&["--nbd", "rdma://127.0.0.1:9"], "NBD cannot run over RDMA"),
        (&["--kbs-listen", "rdma://127.0.0.1:9"], "speak only TCP"),
        (&["--remote-listen", "rdma://0.0.0.0:9"], wildcard),
        (&["--kbs-listen", "127.0.0.1:0"], "cannot be 0"),
        (&["--kbs-listen", "127.0.0.1:9", "--remote-listen", "127.0.0.1:9"], "both listen"),
        (&["--listen", "127.0.0.1:9", "--listen", "127.0.0.1:9"], "twice"),
        (&["--allow-host", "laptop"], "nqn."),
        (&["--allow-host", "nqn.2026-01.test:a", "--allow-any-host"], "cannot be used with"),
        (&["--disk", own_file.to_str().unwrap()], "needs for itself"),
        (&["--sise", "1G"], "--sise"),
    ];
    for (options, cause) in cases {
        for verb in ["init", "up"] {
            deployment.unchanged_by(|| run(&mut deployment.making(verb, options))).failure(2, &[cause]);
        }
    }
}

#[test]
fn every_program_explains_itself() {
    for program in ["hazelctl", "hazel-kbs", "hazel-remote", "hazel-local"] {
        assert!(run(command(program).arg("--help")).success().stdout.contains("Usage"));
        assert!(run(command(program).arg("--version")).success().stdout.starts_with(program));
        run(&mut command(program)).failure(2, &["Usage"]);
    }
}

#[test]
fn a_bad_config_file_is_named_with_its_fault() {
    let deployment = Deployment::init(&["--size", "4M"]);
    for (name, daemon) in CONFIGS {
        let path = deployment.dir.join(name);
        let good = fs::read_to_string(&path).unwrap();
        let cases = [
            (Some(String::new()), "version"),
            (Some(good.replace("version = 1", "version = 99")), "upgrade"),
            (Some(good.replace("listen =", "lisen =")), "lisen"),
            (Some(good.replace("listen =", "listen")), "line 2"),
            (Some(good.replacen("127.0.0.1:", "127.0.0.1:x", 1)), "port"),
            (Some(good.replace("key =", "# key =")), "key"),
            (None, "No such file"),
        ];
        for (text, cause) in cases {
            text.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text)).unwrap();
            for service in [daemon, Service::Up] {
                deployment.unchanged_by(|| deployment.spawn(service).wait()).failure(2, &[name, cause]);
            }
        }
        fs::write(path, good).unwrap();
    }
}

#[test]
fn a_bad_setting_is_named() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let cases: [(&str, &str, toml::Value); 7] = [
        ("kbs.toml", "lease_size", 0.into()),
        ("remote.toml", "cache_budget", "lots".into()),
        ("remote.toml", "workers", 0.into()),
        ("local.toml", "workers", 100_000.into()),
        ("local.toml", "patience_seconds", (-1).into()),
        ("local.toml", "cipher", "rot13".into()),
        ("local.toml", "allowed_hosts", vec!["laptop"].into()),
    ];
    for (name, key, value) in cases {
        let good = fs::read(deployment.dir.join(name)).unwrap();
        deployment.set(name, key, value);
        deployment.unchanged_by(|| deployment.spawn(Service::Up).wait()).failure(2, &[name, key]);
        fs::write(deployment.dir.join(name), good).unwrap();
    }
}

#[test]
fn budgets_of_nothing_still_make_progress() {
    let deployment = Deployment::init(&["--size", "16M"]);
    deployment.set("remote.toml", "cache_budget", "0");
    deployment.set("remote.toml", "pending_budget", "0");
    deployment.set("local.toml", "resend_budget", "0");
    hazel_tests::Model::new(1, 2048).exercise(&deployment.start(Mode::Daemons).connect(), 100);
}

#[test]
fn another_services_certificate_is_named() {
    let deployment = Deployment::init(&["--size", "4M"]);
    for part in ["pem", "key"] {
        let file = |role| deployment.dir.join(format!("trusted/{role}.{part}"));
        fs::copy(file("kbs"), file("local")).unwrap();
    }
    deployment.unchanged_by(|| deployment.spawn(Service::Local).wait()).failure(1, &["local.pem", "role"]);
}

#[test]
fn a_taken_port_is_named() {
    let (made, planned) = (Deployment::init(&["--size", "4M"]), Deployment::planned());
    let ports = [&made.listen, &made.listen, &made.kbs, &made.remote, &planned.listen];
    let mut taken = Vec::new();
    for port in &ports[1..] {
        wait_for("the port", || {
            TcpListener::bind(port.address()).map(|listener| taken.push(listener)).is_ok()
        });
    }
    // Each waits 5 s for its port. `up` holds the disk meanwhile, so hazel-remote comes after it.
    let start_all = || {
        let [up, local, kbs] = [Service::Up, Service::Local, Service::Kbs].map(|service| made.spawn(service));
        let new = Process::spawn(&mut planned.making("up", &[]));
        let [up, local, kbs, new] = [up, local, kbs, new].map(|mut process| process.wait());
        [up, local, kbs, made.spawn(Service::Remote).wait(), new]
    };
    for (exit, port) in made.unchanged_by(|| planned.unchanged_by(start_all)).into_iter().zip(ports) {
        exit.failure(1, &[&port.to_string(), "in use"]);
    }
}

#[test]
fn a_deployment_runs_only_once() {
    let deployments = Mode::ALL.map(|mode| (Deployment::init(&["--size", "4M"]), mode));
    let running = deployments.each_ref().map(|(deployment, mode)| deployment.start(*mode));
    let clients = running.each_ref().map(Hazel::connect);
    clients.iter().for_each(|client| client.write(0..8, 1).unwrap());

    let ([(up, _), (daemons, _)], spare) = (&deployments, hazel_tests::Port::free());
    let intruders = [
        (up.spawn(Service::Up), "already running"),
        (Process::spawn(up.command(Service::Up).args(["--listen", &spare.to_string()])), "already running"),
        (up.spawn(Service::Remote), "in use"),
        (up.spawn(Service::Kbs), "in use"),
        (daemons.spawn(Service::Up), "in use"),
    ];
    for (mut intruder, cause) in intruders {
        assert_eq!(intruder.wait().failure(1, &[cause]).stdout, "");
    }
    for (client, hazel) in clients.into_iter().zip(running) {
        client.write(8..16, 1).unwrap();
        hazel.stop();
    }
    for (deployment, mode) in &deployments {
        deployment.start(*mode).connect().assert_holds(0..16, 1);
    }
}

#[test]
fn options_must_match_an_existing_deployment() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let (disk, other_disk) = (deployment.disk(), deployment.root().join("other.img"));
    for options in [
        &["--size", "8M"][..],
        &["--protection", "none"],
        &["--strict"],
        &["--disk", other_disk.to_str().unwrap()],
        &["--kbs-listen", "127.0.0.1:9"],
        &["--remote-listen", "127.0.0.1:9"],
        &["--remote-advertise", "127.0.0.1:9"],
    ] {
        let exit = deployment.unchanged_by(|| run(&mut deployment.making("up", options)));
        exit.failure(2, &[options[0], "this deployment has"]);
    }
    let same = ["--size", "4096K", "--protection", "freshness", "--disk", disk.path().to_str().unwrap()];
    Process::spawn(&mut deployment.making("up", &same)).wait_ready();
}

#[test]
fn init_never_overwrites_a_deployment_or_a_part_of_one() {
    let deployment = Deployment::init(&["--size", "4M"]);
    deployment.unchanged_by(|| deployment.try_init(&[])).failure(1, &["already holds a deployment"]);
    CONFIGS.iter().for_each(|(name, _)| fs::remove_file(deployment.dir.join(name)).unwrap());
    deployment.unchanged_by(|| deployment.try_init(&[])).failure(1, &["already holds a deployment"]);
    fs::remove_dir_all(deployment.dir.join("trusted")).unwrap();
    for verb in ["init", "up"] {
        deployment
            .unchanged_by(|| run(&mut deployment.making(verb, &[])))
            .failure(1, &["disk.img", "holds data"]);
    }
}

#[test]
fn init_takes_only_a_disk_that_holds_nothing() {
    let deployment = Deployment::planned();
    let path = |name| deployment.root().join(name).into_os_string().into_string().unwrap();
    fs::write(path("used"), [vec![0; 3 << 20], vec![1]].concat()).unwrap();
    fs::create_dir(path("directory")).unwrap();
    for (name, cause) in
        [("used", "holds data"), ("directory", "neither a file"), ("absent/disk", "No such file")]
    {
        deployment.unchanged_by(|| deployment.try_init(&["--disk", &path(name)])).failure(1, &[name, cause]);
    }
    fs::write(path("zeroes"), vec![0; 3 << 20]).unwrap();
    deployment.try_init(&["--size", "4M", "--disk", &path("zeroes")]).success();
    deployment.start(Mode::Up).connect().write(0..1024, 1).unwrap();
}

#[test]
fn a_file_is_no_directory() {
    let deployment = Deployment::planned();
    fs::write(&deployment.dir, "notes").unwrap();
    for verb in ["init", "up"] {
        deployment.unchanged_by(|| run(&mut deployment.making(verb, &[]))).failure(2, &["not a directory"]);
    }
}
