//! `hazelctl volume`.

mod export;
mod import;

use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Command;

use hazel_catalog::{Attachment, Change, Settings};
use hazel_core::VolumeId;
use hazel_tests::{Deployment, Exit, Mode, Model, binaries, run, wait_for};
use serde_json::json;

use crate::ctl::{attach, broker_for, column, ctl, json, ok, open, shell};

pub(crate) fn with_nbd() -> Deployment {
    let deployment = Deployment::planned();
    let socket = format!("unix:{}", deployment.root().join("nbd").display());
    deployment.try_init(&["--size", "64M", "--nbd", &socket]).success();
    deployment
}

/// A shell command that has `hazelctl` in it, and fails if any part of a pipe does.
fn piped(deployment: &Deployment, script: &str) -> Command {
    let mut bash = Command::new("bash");
    let path = format!("{}:{}:/usr/sbin", binaries().display(), std::env::var("PATH").expect("PATH is set"));
    bash.args(["-e", "-o", "pipefail", "-c", script]).current_dir(deployment.root());
    bash.env("PATH", path).env("HAZEL_DIR", &deployment.dir);
    bash
}

pub(crate) fn pipeline(deployment: &Deployment, script: &str) -> Exit {
    run(&mut piped(deployment, script))
}

pub(crate) fn wait_until_unused(deployment: &Deployment, volume: &str) {
    let hosts = || json(deployment, &format!("volume show {volume}"))["hosts"].take();
    wait_for("the host to be gone", || hosts() == json!([]));
}

#[test]
fn a_volume_appears_grows_and_gives_its_space_back() {
    for mode in Mode::ALL {
        let deployment = with_nbd();
        let hazel = deployment.start(mode);
        assert!(ok(&deployment, "volume create data --size 16m").contains("nvme connect"));
        ok(&deployment, "volume create huge --size 1P --protection integrity --strict");
        let (client, empty) = (open(&deployment, "data"), deployment.disk().allocated());
        client.write(0..4096, 1).unwrap();
        open(&deployment, "huge").write((1 << 38) - 1..1 << 38, 2).unwrap();
        hazel.connect().assert_holds(0..4096, 0);

        ctl(&deployment, "volume resize data --size 8M").failure(1, &["lose data"]);
        ok(&deployment, "volume resize data --size 1.5T");
        wait_for("the new size", || client.write(1 << 28..(1 << 28) + 1, 3).is_ok());
        wait_for("NBD to see it", || {
            shell(&deployment, "nbdinfo --size 'nbd+unix:///data?socket=nbd'") == "1649267441664\n"
        });
        let listed = json(&deployment, "volume list")["volumes"].take();
        assert_eq!(column(&listed, "protection"), json!(["freshness", "freshness", "integrity"]));
        assert_eq!(listed[1]["hosts"].as_array().unwrap().len(), 1);

        ctl(&deployment, "volume create data --size 4M").failure(1, &["already"]);
        ctl(&deployment, "volume delete data --yes").failure(1, &["is attached", "in use"]);
        drop(client);
        wait_until_unused(&deployment, "data");
        ctl(&deployment, "volume delete data").failure(1, &["nothing was deleted", "--yes"]);
        ok(&deployment, "attach data");
        ctl(&deployment, "volume delete data --yes").failure(1, &["is attached", "hazelctl detach"]);
        ok(&deployment, "detach data");
        ok(&deployment, "volume delete data --yes");
        wait_for("its space", || deployment.disk().allocated() < empty + (4 << 20));
        ok(&deployment, "volume create data --size 16M");
        open(&deployment, "data").assert_holds(0..4096, 0);
        drop(hazel);

        ok(&deployment, "volume delete default --yes");
        let _hazel = deployment.start(mode);
        open(&deployment, "huge").assert_holds((1 << 38) - 1..1 << 38, 2);
    }
}

#[test]
fn a_read_only_volume_takes_no_change_by_any_protocol() {
    let deployment = with_nbd();
    let _hazel = deployment.start(Mode::Up);
    open(&deployment, "default").write(0..8, 1).unwrap();
    wait_for("the host to be gone", || {
        ctl(&deployment, "volume set default --read-only on").status.success()
    });
    let client = open(&deployment, "default");
    [client.write(0..1, 2), client.trim(0..1)].into_iter().for_each(|change| drop(change.unwrap_err()));
    shell(&deployment, "nbdinfo --is read-only 'nbd+unix:///?socket=nbd'; echo x >image");
    ctl(&deployment, "volume import default image --yes").failure(1, &["read-only"]);
    ok(&deployment, "volume export default copy");
    client.assert_holds(0..8, 1);
}

#[test]
fn a_renamed_volume_keeps_its_data_and_its_nqn_and_answers_to_its_new_name_over_nbd() {
    let deployment = with_nbd();
    let _hazel = deployment.start(Mode::Up);
    let nqn = json(&deployment, "volume create data --size 4M")["nqn"].take();
    open(&deployment, "data").write(0..8, 1).unwrap();
    ctl(&deployment, "volume rename data default").failure(1, &["already"]);
    wait_for("the host to be gone", || ctl(&deployment, "volume rename data other").status.success());
    wait_for("it to be served", || json(&deployment, "volume show other")["state"] == "online");
    assert_eq!(json(&deployment, "volume show other")["nqn"], nqn);
    open(&deployment, "other").assert_holds(0..8, 1);
    shell(
        &deployment,
        "nbdinfo 'nbd+unix:///other?socket=nbd'; if nbdinfo 'nbd+unix:///data?socket=nbd'; then false; fi",
    );
}

#[test]
fn a_volume_becomes_strict_while_a_host_uses_it() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let _hazel = deployment.start(Mode::Up);
    let (client, anchor) = (open(&deployment, "default"), deployment.dir.join("trusted/anchor"));
    // The store also anchors by itself, but only once a second.
    let anchored_writes = || {
        let is_anchored = |_: &u64| {
            let before = std::fs::read(&anchor).unwrap();
            client.write(0..1, 1).unwrap();
            std::fs::read(&anchor).unwrap() != before
        };
        (0..50).filter(is_anchored).count()
    };
    ok(&deployment, "volume set default --strict on");
    assert_eq!(anchored_writes(), 50);
    ok(&deployment, "volume set default --strict off");
    assert!(anchored_writes() < 50);
}

#[test]
fn images_go_in_and_out_with_their_holes() {
    for mode in Mode::ALL {
        let deployment = with_nbd();
        let _hazel = deployment.start(mode);
        let image = std::fs::File::create(deployment.root().join("image")).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        for (offset, len) in [(512, 3 << 20), (900 << 20, 5000), (1 << 30, 777)] {
            image
                .write_all_at(
                    &std::iter::repeat_with(|| random.u8(1..)).take(len).collect::<Vec<_>>(),
                    offset,
                )
                .unwrap();
        }
        image.write_all_at(&vec![0; 8 << 20], 100 << 20).unwrap();
        ok(&deployment, "volume import copy image --detached");
        assert_eq!(json(&deployment, "volume show copy")["state"], "detached");
        ok(&deployment, "volume export copy out");
        shell(&deployment, "qemu-img compare -f raw -F raw image out");
        let out = deployment.root().join("out").metadata().unwrap();
        assert!(
            out.len() == (1 << 30) + 4096 && out.blocks() * 512 < 4 << 20 && out.mode() & 0o077 == 0,
            "{out:?}"
        );

        ctl(&deployment, "volume export copy out").failure(1, &["never overwrites"]);
        ctl(&deployment, "volume import default image").failure(1, &["resize it first"]);
        ctl(&deployment, "volume import new absent").failure(1, &["absent", "No such file"]);
        shell(&deployment, "truncate -s 1M blank");
        ctl(&deployment, "volume import copy blank").failure(1, &["holds data", "--yes"]);
        let client = attach(&deployment, "copy");
        ctl(&deployment, "volume export copy busy").failure(1, &["in use by host"]);
        ctl(&deployment, "volume import copy blank --yes").failure(1, &["in use by host"]);
        assert_eq!(shell(&deployment, "ls | grep -c -e busy -e part || true"), "0\n");
        drop(client);
        wait_for("the host to be gone", || {
            ctl(&deployment, "volume import copy blank --yes").status.success()
        });
        attach(&deployment, "copy").assert_holds(0..1000, 0);
    }
}

#[test]
fn small_sectors_never_harm_their_neighbours_even_in_a_kill() {
    let deployment = with_nbd();
    ok(&deployment, "volume create small --size 1M --sector-size 512");
    let fio = "fio --name=small --ioengine=nbd --uri='nbd+unix:///small?socket=nbd' --iodepth=16 --verify=crc32c --verify_state_save=0";
    // Every other sector keeps its first content, while those between are written until the kill.
    let even = format!("{fio} --bs=512 --rw=write:512 --size=1M --io_size=512K");
    let mut hazel = deployment.start(Mode::Up);
    shell(&deployment, &even);
    for _ in 0..3 {
        let odd = format!(
            "exec {fio} --bs=512 --rw=write:512 --offset=512 --size=1023K --verify=0 --time_based --runtime=60"
        );
        let _writer = hazel_tests::Process::spawn(
            std::process::Command::new("bash").args(["-c", &odd]).current_dir(deployment.root()),
        );
        let writes = || {
            json(&deployment, "top -n 1 --interval 0.1")["volumes"][0]["writes"]["requests_per_second"]
                .as_u64()
        };
        wait_for("writes", || writes() > Some(0));
        hazel.kill(hazel_tests::Service::Up);
        hazel.start(hazel_tests::Service::Up);
        shell(&deployment, &format!("{even} --verify_only"));
    }
}

#[test]
fn a_thousand_volumes_are_served_and_come_back_after_a_kill() {
    let deployment = Deployment::init(&["--size", "64M"]);
    let hazel = deployment.start(Mode::Daemons);
    let broker = broker_for(&deployment, "hazel/trusted/tenant.pem");
    futures_lite::future::block_on(async {
        let gateway = broker.view().await.unwrap().volumes.first().unwrap().attachments[0].machine;
        let volume = |number| {
            let (id, name, settings) =
                (VolumeId::random(), format!("v{number}").parse().unwrap(), Settings::default());
            let attach = Change::Attach {
                volume: id,
                attachment: Attachment::new(gateway, false, Vec::new()),
                takeover: false,
            };
            [Change::CreateVolume { copies: 1, id, name, size: 1 << 40, settings, disks: Vec::new() }, attach]
        };
        broker.apply((2..1000).flat_map(volume).collect::<Vec<_>>()).await.unwrap();
    });
    let all_are_online =
        |count: &str| wait_for("all volumes", || ctl(&deployment, "status").stdout.contains(count));
    all_are_online("999 online");
    ok(&deployment, "volume create last --size 16M");
    let model = Model::new(1, 2048);
    model.exercise(&open(&deployment, "last"), 200);
    open(&deployment, "v500").write(0..8, 500).unwrap();
    assert!(ok(&deployment, "status").lines().count() < 24);
    drop(hazel);
    for mode in Mode::ALL {
        let mut hazel = deployment.start(mode);
        all_are_online("1000 online");
        for &service in mode.services() {
            let open_files =
                std::fs::read_dir(format!("/proc/{}/fd", hazel.process(service).id())).unwrap().count();
            assert!(open_files < 500, "{service:?} has {open_files} descriptors");
        }
        model.check(&open(&deployment, "last"));
        open(&deployment, "v500").assert_holds(0..8, 500);
        hazel.stop();
    }
}

#[test]
fn nbds_empty_name_never_moves_to_another_volume() {
    let deployment = with_nbd();
    ok(&deployment, "volume create other --size 4M");
    ok(&deployment, "detach default --force");
    let _hazel = deployment.start(Mode::Up);
    let size = || shell(&deployment, "nbdinfo --size 'nbd+unix:///?socket=nbd' || true");
    assert_eq!(size(), "");
    ok(&deployment, "attach default");
    assert_eq!(size(), "67108864\n");
}

#[test]
fn a_copy_that_borrows_a_volume_leaves_it_to_whoever_attaches() {
    let deployment = with_nbd();
    let _hazel = deployment.start(Mode::Up);
    shell(&deployment, "head -c 4M /dev/urandom >image; mkfifo pipe");
    ok(&deployment, "volume import slow image --detached");
    let mut export =
        hazel_tests::Process::spawn(&mut piped(&deployment, "hazelctl volume export slow - >pipe"));
    let pipe = std::fs::File::open(deployment.root().join("pipe")).unwrap();
    wait_for("the export", || json(&deployment, "volume show slow")["state"] == "online");
    ok(&deployment, "attach slow");
    assert_eq!(std::io::copy(&mut &pipe, &mut std::io::sink()).unwrap(), 4 << 20);
    export.wait().success();
    assert_eq!(json(&deployment, "volume show slow")["state"], "online");
}

#[test]
fn a_person_at_a_terminal_is_asked_before_a_volume_is_deleted() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let hazelctl = hazel_tests::binaries().join("hazelctl");
    for (answer, left) in [("y", json!(["default"])), ("yes", json!([]))] {
        let script =
            format!("echo {answer} | script -qc '{hazelctl:?} --dir hazel volume delete default' /dev/null");
        assert!(shell(&deployment, &script).contains("Type yes to destroy volume \"default\""));
        assert_eq!(column(&json(&deployment, "volume list")["volumes"], "name"), left);
    }
}
