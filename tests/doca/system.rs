//! The real programs, with the stand-in on their library path.

use std::process::Command;
use std::time::Duration;

use doca_stand_in::{Behaviour, Fault, Installation, Release};
use hazel_nvmf::Status;
use hazel_tests::{Deployment, Exit, Hazel, Mode, Model, Process, Service, command, refusal, run};
use serde_json::Value;

fn install(behaviour: &Behaviour) -> Installation {
    Installation::new(Release::Newest, behaviour)
}

fn broken(fault: Fault, healthy_tasks: u64) -> Installation {
    install(&Behaviour { fault: Some(fault), healthy_tasks, ..Behaviour::default() })
}

fn spawn(mut command: Command, doca: Option<&Installation>) -> Process {
    match doca {
        Some(doca) => command.env("LD_LIBRARY_PATH", doca.path()),
        // Most machines have no DOCA, so its absence is logged only at this level.
        None => command.env("HAZEL_LOG", "debug"),
    };
    Process::spawn(&mut command)
}

fn start<'a>(deployment: &'a Deployment, mode: Mode, doca: Option<&Installation>) -> Hazel<'a> {
    let mut hazel = Hazel::stopped(deployment);
    for &service in mode.services() {
        hazel.adopt(service, spawn(deployment.command(service), doca)).wait_ready();
    }
    hazel
}

fn deployment() -> Deployment {
    let deployment = Deployment::init(&["--size", "16M"]);
    deployment.set("local.toml", "workers", 2);
    deployment
}

#[test]
fn auto_takes_a_device_when_there_is_one_and_either_back_end_opens_the_others_data() {
    let (deployment, model, doca) = (deployment(), Model::new(1, 4096), install(&Behaviour::default()));
    for (mode, present) in
        [(Mode::Up, false), (Mode::Up, true), (Mode::Daemons, false), (Mode::Daemons, true)]
    {
        doca.set(&Behaviour::default());
        let hazel = start(&deployment, mode, present.then_some(&doca));
        hazel.gateway().wait_log(&match present {
            true => ["INFO", "cipher=doca", "0000:03:00.1"],
            false => ["DEBUG", "on the CPU", "not installed"],
        });
        let client = hazel.connect();
        model.check(&client);
        model.exercise(&client, 300);
        drop(client);
        let log = hazel.stop();
        assert!(!log.contains("ERROR"), "{log}");

        // The search for a device closes one handle, and then each worker closes its own.
        let reports = doca.reports();
        let (tasks, uncopied) =
            reports.iter().fold((0, 0), |sum, it| (sum.0 + it.tasks, sum.1 + it.in_largest_map));
        assert_eq!((reports.len(), tasks > 300), if present { (3, true) } else { (0, false) });
        assert_eq!(tasks, uncopied);
    }
    model.check(&start(&deployment, Mode::Up, None).connect());
}

#[test]
fn auto_passes_over_an_unfit_device_and_doca_refuses_to_start() {
    let (deployment, model) = (deployment(), Model::new(2, 4096));
    for (doca, level, cause) in [
        (None, "", "DOCA is not installed"),
        (Some(install(&Behaviour { devices: vec![], ..Behaviour::default() })), "INFO", "no capable device"),
        (Some(broken(Fault::WrongCiphertext, 0)), "WARN", "wrong ciphertext"),
        (Some(broken(Fault::AcceptsAnyTag, 0)), "WARN", "accepts a wrong tag"),
    ] {
        deployment.set("local.toml", "cipher", "doca");
        for service in [Service::Up, Service::Local] {
            spawn(deployment.command(service), doca.as_ref())
                .wait()
                .failure(1, &["cipher = \"doca\"", cause]);
        }
        deployment.set("local.toml", "cipher", "auto");
        let hazel = start(&deployment, Mode::Up, doca.as_ref());
        if doca.is_some() {
            hazel.gateway().wait_log(&[level, "on the CPU", cause]);
        }
        model.exercise(&hazel.connect(), 100);
        hazel.stop();
    }
    model.check(&start(&deployment, Mode::Up, None).connect());
}

#[test]
fn a_software_cipher_leaves_the_device_alone() {
    let (deployment, doca) = (deployment(), install(&Behaviour::default()));
    deployment.set("local.toml", "cipher", "aes-gcm");
    let log = start(&deployment, Mode::Up, Some(&doca)).stop();
    assert!(log.contains("cipher=aes-gcm") && doca.reports().is_empty(), "{log}");
}

#[test]
fn a_tampered_sector_fails_its_own_reads_alone() {
    let (deployment, doca) =
        (deployment(), install(&Behaviour { latency_micros: 500, ..Behaviour::default() }));
    deployment.set("local.toml", "cipher", "doca");
    let (hazel, disk) = (start(&deployment, Mode::Up, Some(&doca)), deployment.disk());
    let client = hazel.connect();
    client.write(0..1, 1).and_then(|()| client.flush()).unwrap();
    // Ciphertext has about 16 zero bytes in a block, and metadata has many more.
    let mut data = disk.blocks();
    data.retain(|_, block| {
        block.iter().filter(|&&byte| byte == 0).count() < 60 && !block.starts_with(b"Hazel")
    });
    assert_eq!(data.len(), 1);
    let (place, mut block) = data.pop_first().unwrap();
    client.write(1..256, 1).unwrap();
    block[9] ^= 1;
    disk.put(place, &block);

    let read = |first: u64| client.spawn(async move |connection| connection.read(first..first + 8).await);
    for _ in 0..10 {
        let mut reads = (0..256).step_by(8).map(read).collect::<Vec<_>>().into_iter();
        assert_eq!(refusal(reads.next().unwrap()()), Status::UNRECOVERED_READ_ERROR);
        reads.for_each(|read| assert_eq!(read().unwrap(), [1; 8]));
    }
    client.assert_holds(1..8, 1);
    let scrub = run(command("hazelctl").arg("--dir").arg(&deployment.dir).arg("scrub")).failure(3, &[]);
    assert!(scrub.stdout.contains("bytes 0..4096 "), "{}", scrub.stdout);
    client.write(0..1, 1).unwrap();
    client.assert_holds(0..256, 1);
    drop(client);
    assert!(!hazel.stop().contains("gives up"));
}

#[test]
fn a_device_that_breaks_in_service_costs_only_a_pause() {
    for fault in [Fault::Dies, Fault::Hangs] {
        let (deployment, model, doca) = (deployment(), Model::new(3, 4096), broken(fault, 200));
        deployment.set("local.toml", "cipher", "doca");
        let hazel = start(&deployment, Mode::Up, Some(&doca));
        model.exercise(&hazel.connect(), 1000);
        hazel.gateway().wait_log(&["ERROR", "gives up the DOCA device"]);
        hazel.stop();
        model.check(&start(&deployment, Mode::Daemons, Some(&install(&Behaviour::default()))).connect());
    }
}

#[test]
fn an_idle_gateway_uses_no_processor() {
    let (deployment, doca) = (deployment(), install(&Behaviour::default()));
    let hazel = start(&deployment, Mode::Daemons, Some(&doca));
    let client = hazel.connect();
    client.write(0..256, 1).and_then(|()| client.flush()).unwrap();
    let before = hazel.gateway().cpu_time();
    std::thread::sleep(Duration::from_secs(1));
    assert!(hazel.gateway().cpu_time() - before <= Duration::from_millis(30));
}

fn selftest(options: &[&str], doca: Option<&Installation>) -> Exit {
    let mut hazelctl = command("hazelctl");
    hazelctl.arg("selftest").args(options);
    spawn(hazelctl, doca).wait()
}

/// The entry for DOCA, after checking that those for the CPU have passed.
fn doca_entry(exit: &Exit) -> Value {
    let mut report: Value = serde_json::from_str(&exit.stdout).expect("JSON");
    assert_eq!(report["passed"], exit.status.success());
    let entries = report["ciphers"].as_array_mut().expect("a list");
    let doca = entries.pop().expect("an entry");
    assert!(entries.len() >= 2 && doca["name"] == "doca");
    for entry in entries {
        assert!(entry["state"] == "passed" && entry["seal_bytes_per_second"].as_u64() > Some(0), "{entry}");
    }
    doca
}

#[test]
fn selftest_tries_each_back_end_that_is_present() {
    let absent = doca_entry(&selftest(&["--json"], None).success());
    assert!(absent["state"] == "absent" && absent["open_bytes_per_second"].is_null(), "{absent}");

    let doca = install(&Behaviour::default());
    let passed = doca_entry(&selftest(&["--json"], Some(&doca)).success());
    assert!(passed["state"] == "passed" && passed["open_bytes_per_second"].as_u64() > Some(0), "{passed}");
    assert!(doca.reports().iter().any(|report| report.tasks > 256));

    // This one passes the known-answer test, and the CPU would hide its later failures.
    let failed =
        doca_entry(&selftest(&["--json"], Some(&broken(Fault::FailsSome, 100))).failure(1, &["doca"]));
    assert!(failed["state"] == "failed" && failed["seal_bytes_per_second"].is_null(), "{failed}");

    let text = selftest(&[], Some(&broken(Fault::AcceptsAnyTag, 0))).failure(1, &["doca"]).stdout;
    assert!(text.contains("aws-lc: passed") && text.contains("doca: FAILED"), "{text}");
    assert!(text.contains("accepts a wrong tag"), "{text}");
}
