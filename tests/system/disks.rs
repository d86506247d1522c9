//! Several disks, and several servers.

use hazel_tests::{Deployment, Disk, Mix, Mode, Model, Service, wait_for};
use serde_json::json;

use crate::ctl::{another, attach, column, ctl, json, ok, open, shell};

fn add(deployment: &Deployment, name: &str) -> Disk {
    ok(deployment, &format!("disk add hazel/{name}.img --name {name} --size 64M"));
    Disk::at(deployment.dir.join(format!("{name}.img")))
}

#[test]
fn disks_come_and_go_online_and_a_volume_is_striped_over_them() {
    for mode in Mode::ALL {
        let (deployment, model) = (Deployment::init(&["--size", "16M"]), Model::new(1, 4096));
        let mut hazel = deployment.start(mode);
        let disks = [add(&deployment, "a"), add(&deployment, "b"), deployment.disk()];
        ok(&deployment, "volume create wide --size 16M --disks a,b,disk0");
        let client = open(&deployment, "wide");
        let load = model.load(&client, Mix::Everything);
        load.advance(1000);
        hazel.kill(mode.services()[mode.services().len() / 2]);
        drop(hazel);
        load.finish();
        assert!(disks.iter().all(|disk| disk.ciphertext().len() > 256), "each disk holds a part");

        let _hazel = deployment.start(mode);
        model.check(&open(&deployment, "wide"));
        ok(&deployment, "volume rotate wide --reseal");
        ok(&deployment, "scrub wide");
        ok(&deployment, "detach wide");
        ok(&deployment, "volume export wide image");
        ok(&deployment, "volume import narrow image --disks disk0");
        model.check(&open(&deployment, "narrow"));

        assert!(ok(&deployment, "disk grow a").contains("grows on demand"));
        ctl(&deployment, "disk add hazel/a.img").failure(1, &["already"]);
        ctl(&deployment, "disk add c.img --name a").failure(1, &["already"]);
        ctl(&deployment, "volume create x --size 4M --disks a,c").failure(1, &["no disk \"c\""]);
        ctl(&deployment, "disk remove a").failure(1, &["still holds 1 volume"]);
        ok(&deployment, "volume delete wide --yes");
        ok(&deployment, "disk remove a");
        ok(&deployment, "disk remove hazel/b.img");
        assert_eq!(column(&json(&deployment, "disk list")["disks"], "name"), json!(["disk0"]));
        ok(&deployment, "status");
        ctl(&deployment, "disk add hazel/a.img").failure(1, &["holds data"]);
    }
}

#[test]
fn a_refused_or_missing_disk_takes_down_only_its_volumes() {
    for mode in Mode::ALL {
        let deployment = Deployment::init(&["--size", "4M"]);
        let [old, _] = ["old", "gone"].map(|name| add(&deployment, name));
        ["old", "gone"].iter().for_each(|name| {
            drop(ok(&deployment, &format!("volume create {name} --size 4M --disks {name}")))
        });
        let write = |stamp| {
            let hazel = deployment.start(mode);
            ["default", "old", "gone"]
                .iter()
                .for_each(|name| open(&deployment, name).write(0..8, stamp).unwrap());
            hazel.stop();
        };
        write(1);
        let blocks = old.blocks();
        write(2);
        old.restore(&blocks);
        shell(&deployment, "rm hazel/gone.img");

        let _hazel = deployment.start(mode);
        open(&deployment, "default").assert_holds(0..8, 2);
        let status = json(&deployment, "status");
        assert_eq!(column(&status["disks"], "state"), json!(["online", "refused", "down"]));
        assert_eq!(column(&status["volumes"], "state"), json!(["online", "down", "down"]));
        assert!(ctl(&deployment, "status").failure(3, &[]).stdout.contains("rolled back"));
        assert!(old.blocks() == blocks);

        ok(&deployment, "volume delete gone --yes");
        ok(&deployment, "disk remove gone");
        ctl(&deployment, "salvage").failure(2, &["--disk"]);
        ok(&deployment, "salvage --disk old --yes");
        open(&deployment, "old").assert_holds(0..8, 1);
        ok(&deployment, "status");
    }
}

#[test]
fn a_disk_that_comes_back_is_served_again_with_no_help() {
    let deployment = Deployment::init(&["--size", "4M"]);
    add(&deployment, "a");
    ok(&deployment, "volume create late --size 4M --disks a");
    shell(&deployment, "mv hazel/a.img away");
    let _hazel = deployment.start(Mode::Up);
    ctl(&deployment, "status").failure(1, &[]);
    shell(&deployment, "mv away hazel/a.img");
    open(&deployment, "late").write(0..8, 1).unwrap();
}

#[test]
fn a_disk_whose_listing_is_lost_is_found_by_its_name_and_path() {
    let deployment = Deployment::init(&["--size", "4M"]);
    add(&deployment, "a");
    ok(&deployment, "volume create data --size 4M --disks a,disk0");
    let hazel = deployment.start(Mode::Up);
    open(&deployment, "data").write(0..1024, 1).unwrap();
    hazel.stop();
    shell(&deployment, "rm -r hazel/trusted/disks");
    let found = json(&deployment, "salvage --disk a --path hazel/a.img --yes");
    assert_eq!(
        [&found["volumes"][0]["authentic"], &found["volumes"][0]["lost"]],
        [&json!(2 << 20), &json!([])]
    );
    let _hazel = deployment.start(Mode::Up);
    open(&deployment, "data").assert_holds(0..1024, 1);
}

#[test]
fn one_gateway_stripes_over_two_servers_and_rides_out_the_loss_of_one() {
    let (deployment, model) = (Deployment::init(&["--size", "16M"]), Model::new(2, 4096));
    let mut hazel = deployment.start(Mode::Daemons);
    let _second = another(&deployment, "second", "remote");
    ok(&deployment, "--dir second disk add second/far.img --name far --size 64M");
    ok(&deployment, "volume create wide --size 16M --disks disk0,far");
    ok(&deployment, "volume create far --size 4M --disks far");
    let (client, far) = (attach(&deployment, "wide"), attach(&deployment, "far"));
    let load = model.load(&client, Mix::Everything);
    load.advance(500);
    hazel.kill(Service::Remote);
    far.write(0..8, 1).and_then(|()| far.flush()).unwrap();
    hazel.start(Service::Remote);
    load.advance(500);
    load.finish_without_errors();
    model.check(&client);
    let states = || column(&json(&deployment, "disk list")["disks"], "state");
    wait_for("the other server's heartbeat", || states() == json!(["online", "online"]));
    wait_for("the other server's own status", || ctl(&deployment, "--dir second status").status.success());
}

#[test]
fn a_file_that_is_deleted_or_truncated_in_use_shows_in_the_status_and_gets_no_new_volume() {
    let deployment = Deployment::init(&["--size", "4M"]);
    ["a", "b"].iter().for_each(|name| drop(add(&deployment, name)));
    let _hazel = deployment.start(Mode::Up);
    shell(&deployment, "rm hazel/a.img; truncate -s 1M hazel/b.img");
    let shown = ctl(&deployment, "status").failure(1, &[]).stdout;
    assert!(
        shown.contains("\"a\": DOWN: it was deleted") && shown.contains("\"b\": DOWN: it was truncated"),
        "{shown}"
    );
    ok(&deployment, "volume create new --size 4M");
    assert_eq!(json(&deployment, "volume show new")["disks"], json!(["disk0"]));
}

#[test]
fn a_volume_that_is_made_while_all_others_are_down_ends_the_wait_for_ready() {
    let deployment = Deployment::init(&["--size", "4M"]);
    add(&deployment, "a");
    shell(&deployment, "rm hazel/disk.img");
    let mut up = deployment.spawn(Service::Up);
    wait_for("the other disk", || json(&deployment, "status")["disks"][1]["state"] == "online");
    ok(&deployment, "volume create new --size 4M");
    up.wait_ready();
}

#[test]
fn a_disk_that_fails_in_use_comes_back_as_another_file_or_after_a_refusal() {
    let deployment = Deployment::init(&["--size", "4M"]);
    deployment.set("local.toml", "patience_seconds", 1);
    add(&deployment, "a");
    ok(&deployment, "volume create data --size 4M --disks a");
    let script = format!("trap '' XFSZ; exec {:?} up hazel", hazel_tests::binaries().join("hazelctl"));
    let mut up = hazel_tests::Process::spawn(
        std::process::Command::new("bash").args(["-c", &script]).current_dir(deployment.root()),
    );
    up.wait_ready();
    let attached = json(&deployment, "attach data");
    let connect = || crate::ctl::connect(&attached);
    let while_writes_fail = |script: &str| {
        let client = connect().unwrap();
        client.write(0..8, 1).and_then(|()| client.flush()).unwrap();
        shell(&deployment, &format!("prlimit --pid {} --fsize=1048576:", up.id()));
        // A failed write of data costs only itself. One of the journal stops the store.
        client.write(8..16, 2).unwrap_err();
        client.trim(8..16).unwrap_err();
        shell(&deployment, &format!("{script}; prlimit --pid {} --fsize=unlimited:", up.id()));
    };
    while_writes_fail("cp hazel/a.img copy; mv hazel/a.img old; mv copy hazel/a.img; : >old");
    wait_for("the disk", || connect().and_then(|client| client.flush()).is_ok());
    connect().unwrap().assert_holds(0..8, 1);

    while_writes_fail("cp hazel/a.img copy; dd if=/dev/zero of=hazel/a.img bs=1M count=1 conv=notrunc");
    wait_for("the refusal", || ctl(&deployment, "status").status.code() == Some(3));
    shell(&deployment, "cp copy hazel/a.img");
    ok(&deployment, "disk online a");
    // It has failed in the middle of changes, and nothing on it can show that none was acknowledged.
    wait_for("the disk", || ctl(&deployment, "attach data --accept-loss").status.success());
    open(&deployment, "data").assert_holds(0..8, 1);
}
