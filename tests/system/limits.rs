//! A volume's limits make its hosts wait, and nobody else.

use std::process::Command;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hazel_nvmf::host::Options;
use hazel_tests::{Client, Deployment, Mode, Port, run};

use crate::ctl::{attach, host_options, json, ok};

#[test]
fn a_backlog_far_beyond_the_time_limit_waits_and_gets_no_error() {
    let nbd = Port::free();
    let deployment = Deployment::init(&["--size", "8M", "--nbd", &nbd.to_string()]);
    deployment.set("local.toml", "patience_seconds", 1);
    let hazel = deployment.start(Mode::Up);
    let client = hazel.connect();
    ok(&deployment, "volume limit default --bandwidth 2M");
    let start = Instant::now();
    let outcomes = client.run(async |connection| {
        join_all((0..32).map(|index| connection.write(index * 32..(index + 1) * 32, 1, false))).await
    });
    assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
    let commands = ["-f", "raw", "-c", "write -P 7 4M 2M", "-c", "read -P 7 4M 2M"];
    run(Command::new("qemu-io").args(commands).arg(format!("nbd://{nbd}"))).success();
    // Each of the three may start a transfer and a tenth of a second early.
    assert!(start.elapsed() > Duration::from_millis(3500), "8 MiB took only {:?}", start.elapsed());
}

#[test]
fn hundreds_of_queues_behind_a_limit_hold_nothing_that_another_volume_needs() {
    let deployment = Deployment::init(&["--size", "4M"]);
    deployment.set("local.toml", "patience_seconds", 60_000);
    let _hazel = deployment.start(Mode::Up);
    ok(&deployment, "volume create slow --size 4M");
    let connect = |_| {
        let (address, options) = host_options(&json(&deployment, "attach slow"));
        Client::connect(address, Options { io_queues: 64, ..options }).unwrap()
    };
    let (free, limited): (_, Vec<_>) = (attach(&deployment, "default"), (0..10).map(connect).collect());
    ok(&deployment, "volume limit slow --bandwidth 64K");
    let backlogs: Vec<_> = limited
        .iter()
        .map(|client| {
            client.spawn(async |connection| join_all((0..256).map(|_| connection.read(0..32))).await)
        })
        .collect();
    std::thread::sleep(Duration::from_secs(1));
    free.write(0..1024, 1).unwrap();
    free.assert_holds(0..1024, 1);

    // They would take more than an hour, unless a new limit counts for those that are waiting too.
    ok(&deployment, "volume limit slow --bandwidth 100G");
    assert!(backlogs.into_iter().flat_map(|backlog| backlog()).all(|read| read.is_ok()));
}
