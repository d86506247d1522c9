//! Adding and dropping copies, and moving volumes off a disk.

use hazel_tests::{Mix, Mode, Model, wait_for};
use serde_json::{Value, json};

use super::{add_disk, await_states, copies, impatient, keep_only, start_mirrored};
use crate::ctl::{column, ctl, json, ok, open, shell, with_passphrase};
use crate::snapshots::{after, stamps};

#[test]
fn copies_come_and_go_and_disks_are_drained_and_replaced_under_load() {
    for mode in Mode::ALL {
        let (deployment, model) = (impatient(), Model::new(2, 4096));
        let _hazel = deployment.start(mode);
        add_disk(&deployment, "a");
        ok(&deployment, "disk add b.img --name b --size 64M --emulate-metadata");
        ok(&deployment, "volume create m --size 16M --disks a");
        ok(&deployment, "volume create bare --size 4M --disks a --protection none");
        let (client, bare, nqn) = (
            open(&deployment, "m"),
            open(&deployment, "bare"),
            json(&deployment, "volume show m")["nqn"].take(),
        );
        bare.write(5..500, 1).unwrap();
        model.exercise(&client, 500);
        let before = client.read(0..4096).unwrap();
        ok(&deployment, "snapshot create m@before");

        let load = model.load(&client, Mix::Everything);
        assert_eq!(json(&deployment, "volume set m --copies 3")["disks"].as_array().map(Vec::len), Some(3));
        load.advance(200);
        ok(&deployment, "volume set m --copies 2 --disks disk0");
        ok(&deployment, "disk replace a c.img --name c");
        assert_eq!(copies(&deployment, "m", "disk"), json!(["b", "c"]));
        keep_only(&deployment, "m", "b");
        ok(&deployment, "disk drain b");
        load.advance(200);
        load.finish_without_errors();

        model.check(&client);
        assert_eq!(bare.read(0..1024).unwrap(), after(1024, &[(5..500, 1)]));
        assert_eq!(stamps(&deployment, "m@before"), before);
        assert_eq!(json(&deployment, "volume show m")["nqn"], nqn);
        assert_eq!(column(&json(&deployment, "disk list")["disks"], "name"), json!(["disk0", "b", "c"]));
        ctl(&deployment, "volume create x --size 4M --disks b").failure(1, &["is drained"]);
        wait_for("the drained disk's space", || {
            json(&deployment, "disk list")["disks"][1]["used"].as_u64() < Some(12 << 20)
        });
        ok(&deployment, "disk remove b");
        ok(&deployment, "scrub");
    }
}

#[test]
fn snapshots_that_are_brought_to_a_new_copy_share_their_data() {
    let deployment = impatient();
    let (_hazel, _, client) = start_mirrored(&deployment, Mode::Up);
    client.write(0..4096, 1).unwrap();
    for number in 2..6 {
        ok(&deployment, &format!("snapshot create m@{number}"));
        client.write(0..16, number).unwrap();
    }
    ok(&deployment, "volume resize m --size 32M");
    let used = || json(&deployment, "disk list")["disks"][0]["used"].as_u64().unwrap();
    let before = used();
    ok(&deployment, "volume set m --copies 3");
    assert!(used() - before < 18 << 20, "{} more", used() - before);
    keep_only(&deployment, "m", "disk0");
    assert_eq!(stamps(&deployment, "m@4"), after(4096, &[(0..4096, 1), (0..16, 3)]));
}

#[test]
fn clones_rollbacks_imports_and_new_keys_keep_a_volume_s_copies() {
    let deployment = impatient();
    let (_hazel, _, client) = start_mirrored(&deployment, Mode::Daemons);
    client.write(0..64, 1).unwrap();
    ok(&deployment, "snapshot create m@one");
    client.write(0..64, 2).unwrap();
    ok(&deployment, "volume rotate m --reseal");
    drop(client);
    crate::volumes::wait_until_unused(&deployment, "m");
    ok(&deployment, "volume clone m@one twin");
    ok(&deployment, "snapshot rollback m@one --yes");
    open(&deployment, "m").assert_holds(0..64, 1);
    crate::volumes::wait_until_unused(&deployment, "m");
    shell(&deployment, "head -c 1M /dev/zero >blank.img");
    ok(&deployment, "volume import m blank.img --yes");
    for volume in ["m", "twin"] {
        await_states(&deployment, volume, &["current"; 2]);
        ok(&deployment, &format!("volume set {volume} --copies 3"));
        keep_only(&deployment, volume, "disk0");
    }
    open(&deployment, "m").assert_holds(0..64, 0);
    open(&deployment, "twin").assert_holds(0..64, 1);
    assert_eq!(stamps(&deployment, "m@one"), after(4096, &[(0..64, 1)]));
}

#[test]
fn an_old_copy_of_the_broker_s_store_finds_a_volume_that_has_moved() {
    for is_restored in [false, true] {
        let deployment = impatient();
        let hazel = deployment.start(Mode::Up);
        add_disk(&deployment, "a");
        ok(&deployment, "volume create m --size 4M --disks a");
        open(&deployment, "m").write(0..8, 1).unwrap();
        with_passphrase(&deployment, "backup keys.bak");
        hazel.stop();
        shell(&deployment, "cp -a hazel/trusted/kbs old");

        let hazel = deployment.start(Mode::Up);
        add_disk(&deployment, "b");
        ok(&deployment, "disk drain a");
        assert_ne!(copies(&deployment, "m", "disk"), Value::from(["a"]));
        open(&deployment, "m").write(0..8, 2).unwrap();
        hazel.stop();
        shell(&deployment, "rm -r hazel/trusted/kbs");
        match is_restored {
            true => with_passphrase(&deployment, "restore keys.bak"),
            false => drop(shell(&deployment, "mv old hazel/trusted/kbs")),
        }
        let _hazel = deployment.start(Mode::Up);
        open(&deployment, "m").assert_holds(0..8, 2);
    }
}
