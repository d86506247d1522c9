//! A broker whose clock is wrong.

use std::fs;
use std::process::Command;

use hazel_tests::{Deployment, Hazel, Process, Service, run};

use crate::ctl::{ctl, events, shell, typed};

/// Has a program see another time of day. `faketime` itself would stand between the test and its process.
fn at(time: &str, mut command: Command) -> Command {
    let library =
        run(Command::new("faketime").args(["-m", "now", "printenv", "LD_PRELOAD"])).success().stdout;
    command.env("LD_PRELOAD", library.trim()).env("FAKETIME", time).env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    command
}

#[test]
fn a_broker_whose_clock_is_behind_ruins_no_certificate() {
    for time in ["@1970-01-01 00:00:05", "-400d"] {
        let deployment = Deployment::planned();
        run(&mut at("-200d", deployment.making("init", &["--size", "4M"]))).success();
        let certificates = || shell(&deployment, "cat hazel/trusted/*.pem");
        let (before, mut hazel) = (certificates(), Hazel::stopped(&deployment));
        hazel
            .adopt(Service::Kbs, Process::spawn(&mut at(time, deployment.command(Service::Kbs))))
            .wait_ready();
        for service in [Service::Remote, Service::Local] {
            hazel.start(service);
            hazel.process(service).wait_log(&["this machine's certificate"]);
        }
        hazel.connect().write(0..1, 1).unwrap();
        assert!(ctl(&deployment, "tenant list").success().stderr.contains("clock"));
        assert_eq!(certificates(), before);

        hazel.stop();
        let renewed = deployment.start(hazel_tests::Mode::Daemons);
        renewed.gateway().wait_log(&["renewed this machine's certificate"]);
        assert!(events(&deployment, "certified").len() < 20);
    }
}

#[test]
fn a_machine_whose_clock_is_not_set_renews_nothing() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let certificate = || fs::read(deployment.dir.join("trusted/kbs.pem")).unwrap();
    let before = certificate();
    run(&mut at("@1970-01-01 00:00:05", typed(&deployment, "renew"))).failure(1, &["clock is not set"]);
    assert_eq!(certificate(), before);
}
