//! A second gateway that takes over when hosts turn to it. The guest tests do that with Linux's multipath.

use hazel_tests::{Mode, Service, wait_for};
use nix::sys::signal::Signal;
use serde_json::json;

use super::{await_states, impatient, start_mirrored};
use crate::ctl::{AS_TENANT, another, connect, ctl, events, json};

#[test]
fn a_standby_takes_over_at_its_first_request_and_no_write_of_the_old_gateway_lands_late() {
    let deployment = impatient();
    let (mut hazel, _, first) = start_mirrored(&deployment, Mode::Daemons);
    let _second = another(&deployment, "second", "local");
    first.write(0..8, 1).unwrap();
    let second =
        connect(&json(&deployment, &format!("--dir second {AS_TENANT} attach m --standby"))).unwrap();
    let standby = || json(&deployment, "volume show m")["standby"].take();
    assert_eq!(standby(), json!(["second"]));
    assert!(events(&deployment, "keys_released").iter().all(|it| it["name"] != "second"));
    ctl(&deployment, &format!("--dir second {AS_TENANT} scrub m")).failure(1, &["standby"]);
    first.write(0..8, 2).unwrap();

    hazel.process(Service::Local).signal(Signal::SIGSTOP);
    std::thread::scope(|scope| {
        let late = scope.spawn(|| first.write(0..8, 3));
        second.assert_holds(0..8, 2);
        second.write(0..8, 4).unwrap();
        hazel.process(Service::Local).signal(Signal::SIGCONT);
        let outcome = late.join().unwrap();
        assert!(
            outcome.as_ref().is_err_and(
                |it| !matches!(it, hazel_nvmf::host::Error::Failed(status) if !status.is_retryable())
            ),
            "{outcome:?}"
        );
    });
    second.assert_holds(0..8, 4);
    assert_eq!((standby(), events(&deployment, "taken_over").len()), (json!(["local"]), 1));

    // The old gateway is the standby now.
    let attached = json(&deployment, "attach m");
    assert_eq!(standby(), json!(["local"]));
    drop(_second);
    connect(&attached).unwrap().assert_holds(0..8, 4);
    await_states(&deployment, "m", &["current"; 2]);
}

#[test]
fn a_standby_does_not_take_over_while_the_servers_are_away() {
    let deployment = impatient();
    let mut hazel = deployment.start(Mode::Daemons);
    let (gateway, _port) = another(&deployment, "second", "local");
    hazel.connect().write(0..8, 1).unwrap();
    let second =
        connect(&json(&deployment, &format!("--dir second {AS_TENANT} attach default --standby"))).unwrap();
    hazel.kill(Service::Remote);
    std::thread::scope(|scope| {
        scope.spawn(|| second.assert_holds(0..8, 1));
        gateway.wait_log(&["it cannot be taken over"]);
        wait_for("hosts to be sent away", || hazel.log().contains("sent to its standby"));
        assert!(events(&deployment, "taken_over").is_empty());
        hazel.start(Service::Remote);
    });
}
