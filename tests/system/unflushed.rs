//! Writes that were acknowledged but not flushed: they are kept, or their loss is reported until it is accepted.

use std::fs;
use std::process::Command;

use hazel_tests::{Client, Deployment, Hazel, Mode, Port, Service, isolated, run, wait_for};
use nix::sys::signal::Signal;

use crate::ctl::{attach, ctl, json, ok, open, shell};

/// Has stamp 2 acknowledged on top of a flushed 1, kills `victims`, and drops the data as a disk's cache would.
fn lose_a_write(deployment: &Deployment, hazel: &mut Hazel, client: &Client, victims: &[Service]) {
    let anchor = || fs::read(deployment.dir.join("trusted/anchor")).expect("an anchor");
    let (server, disk) = (victims[0], deployment.disk());
    let before = loop {
        client.write(0..1, 1).and_then(|()| client.flush()).expect("a write");
        let (before, anchored) = (disk.ciphertext(), anchor());
        client.write(0..1, 2).expect("a write");
        hazel.process(server).signal(Signal::SIGSTOP);
        // On a busy machine, a timer may have flushed it already.
        if anchor() == anchored {
            break before;
        }
        hazel.process(server).signal(Signal::SIGCONT);
    };
    victims.iter().rev().for_each(|&victim| hazel.kill(victim));
    let changed = disk.ciphertext().into_iter().rfind(|(number, block)| before.get(number) != Some(block));
    let (data, _) = changed.expect("the write has reached the disk");
    disk.put(data, &[0; hazel_tests::SECTOR]);
}

/// Services that start from now on find that the machine has been restarted.
fn reboot() {
    const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
    let (dir, id) = (hazel_tests::temp_dir(), fs::read("/proc/sys/kernel/random/uuid").expect("a new ID"));
    // Only the first time is there no file in its place yet.
    if fs::write(BOOT_ID, &id).is_err() {
        fs::write(dir.path().join("id"), id).expect("a file");
        run(Command::new("mount").arg("--bind").arg(dir.path().join("id")).arg(BOOT_ID)).success();
    }
}

fn saved_files(deployment: &Deployment) -> usize {
    let entries = fs::read_dir(deployment.dir.join("trusted/unflushed")).into_iter().flatten().flatten();
    entries.filter(|entry| entry.path().extension().is_none_or(|it| it != "new")).count()
}

#[test]
fn a_gateway_that_is_restarted_while_its_server_is_away_still_resends() {
    for is_killed in [false, true] {
        let deployment = Deployment::init(&["--size", "4M"]);
        let mut hazel = deployment.start(Mode::Daemons);
        let client = hazel.connect();
        lose_a_write(&deployment, &mut hazel, &client, &[Service::Remote]);
        if is_killed {
            wait_for("the gateway to save its writes", || saved_files(&deployment) == 1);
            hazel.kill(Service::Local);
        } else {
            hazel.terminate(Service::Local);
        }
        shell(&deployment, "cp -a hazel/trusted old");
        [Service::Remote, Service::Local].into_iter().for_each(|service| hazel.start(service));
        let client = hazel.connect();
        client.flush().unwrap();
        client.assert_holds(0..1, 2);
        assert_eq!(saved_files(&deployment), 0);

        // What was saved then must never be sent again.
        client.write(0..1, 3).unwrap();
        hazel.kill(Service::Local);
        shell(&deployment, "cp -a old/unflushed hazel/trusted");
        hazel.start(Service::Local);
        hazel.connect().assert_holds(0..1, 3);
    }
}

#[test]
fn a_gateway_that_was_replaced_by_up_resends_nothing() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut hazel = deployment.start(Mode::Daemons);
    let client = hazel.connect();
    lose_a_write(&deployment, &mut hazel, &client, &[Service::Remote]);
    hazel.process(Service::Local).signal(Signal::SIGSTOP);
    hazel.terminate(Service::Kbs);

    shell(&deployment, "mkdir moved; mv hazel/* moved; cp -a moved/trusted moved/*.toml hazel");
    let (mut moved, port) = (Deployment::planned(), Port::free());
    moved.dir = deployment.root().join("moved");
    moved.set("local.toml", "listen", vec![port.to_string()]);
    let up = moved.start(Mode::Up);
    up.connect().write(0..1, 3).unwrap();
    up.stop();

    let mut daemons = Hazel::stopped(&moved);
    [Service::Kbs, Service::Remote].into_iter().for_each(|service| daemons.start(service));
    hazel.process(Service::Local).signal(Signal::SIGCONT);
    client.read(0..1).expect_err("the old gateway still has the volume");
    daemons.start(Service::Local);
    daemons.connect().assert_holds(0..1, 3);
}

#[test]
fn a_loss_is_reported_through_restarts_until_it_is_accepted() {
    isolated(|| {
        for (mode, victims) in
            [(Mode::Up, &[Service::Up][..]), (Mode::Daemons, &[Service::Remote, Service::Local])]
        {
            // Its hosts may be on other machines, and so live through a power cut here.
            let deployment = Deployment::init(&["--size", "4M", "--allow-any-host", "--nbd", "0.0.0.0:0"]);
            let mut hazel = deployment.start(mode);
            let client = hazel.connect();
            lose_a_write(&deployment, &mut hazel, &client, victims);
            drop(hazel);
            reboot();
            for _ in 0..2 {
                let hazel = deployment.start(mode);
                assert!(ctl(&deployment, "status").failure(1, &[]).stdout.contains("may have lost writes"));
                hazel.stop();
            }
            let _hazel = deployment.start(mode);
            ok(&deployment, "detach default --force");
            for line in ["attach default", "volume export default out.img"] {
                ctl(&deployment, line).failure(1, &["may have lost writes"]);
            }
            let client = attach(&deployment, "default --accept-loss");
            client.assert_holds(0..1, 1);
            client.flush().unwrap();
            ok(&deployment, "status");
        }
    });
}

#[test]
fn a_power_cut_needs_no_operator_if_no_host_can_have_been_misled() {
    isolated(|| {
        // Its hosts went down with it.
        let deployment = Deployment::init(&["--size", "4M"]);
        let mut hazel = deployment.start(Mode::Up);
        let client = hazel.connect();
        lose_a_write(&deployment, &mut hazel, &client, &[Service::Up]);
        reboot();
        deployment.start(Mode::Up).connect().assert_holds(0..1, 1);

        // The volume had been left alone for long enough to be anchored as at rest.
        let deployment = Deployment::init(&["--size", "4M", "--allow-any-host", "--nbd", "0.0.0.0:0"]);
        let mut hazel = deployment.start(Mode::Up);
        hazel.connect().write(0..8, 1).unwrap();
        std::thread::sleep(std::time::Duration::from_secs(12));
        hazel.kill(Service::Up);
        reboot();
        let mut hazel = deployment.start(Mode::Daemons);
        let client = hazel.connect();
        client.assert_holds(0..8, 1);

        // The gateway has lived to resend it, so its successor has nothing to ask.
        lose_a_write(&deployment, &mut hazel, &client, &[Service::Remote]);
        reboot();
        hazel.start(Service::Remote);
        client.assert_holds(0..1, 2);
        hazel.kill(Service::Local);
        hazel.start(Service::Local);
        assert_eq!(json(&deployment, "status")["volumes"][0]["state"], "online");
        open(&deployment, "default").assert_holds(0..1, 2);
    });
}

#[test]
fn a_volume_whose_server_is_away_cannot_keep_the_resend_budget_from_others() {
    let deployment = Deployment::init(&["--size", "16M"]);
    deployment.set("local.toml", "resend_budget", "64K");
    let mut hazel = deployment.start(Mode::Daemons);
    let _second = crate::ctl::another(&deployment, "second", "remote");
    ok(&deployment, "--dir second disk add second/far.img --name far --size 64M");
    ok(&deployment, "volume create far --size 4M --disks far");
    let (near, far) = (hazel.connect(), attach(&deployment, "far"));
    near.write(0..32, 1).unwrap();
    hazel.kill(Service::Remote);
    far.write(0..1024, 2).unwrap();
    far.assert_holds(0..1024, 2);
}

#[test]
fn many_busy_volumes_share_one_resend_budget() {
    let deployment = Deployment::init(&["--size", "4M"]);

    let names: Vec<_> = (0..24).map(|number| format!("v{number}")).collect();
    names.iter().for_each(|name| drop(ok(&deployment, &format!("volume create {name} --size 8M"))));
    let [least, peak] = ["64K", "16M"].map(|budget| {
        deployment.set("local.toml", "resend_budget", budget);
        let hazel = deployment.start(Mode::Daemons);
        let clients: Vec<_> = names.iter().map(|name| open(&deployment, name)).collect();
        let write =
            |client: &Client| client.spawn(async |connection| connection.write(0..2048, 2, false).await);
        clients.iter().map(write).collect::<Vec<_>>().into_iter().for_each(|written| written().unwrap());
        hazel.gateway().peak_memory() >> 20
    });
    // Each worker also keeps the buffers that it has had back.
    assert!(peak < least + 48, "a budget of 16 MiB takes the gateway from {least} to {peak} MiB");
}
