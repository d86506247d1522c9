//! Rotation, re-sealing and destruction of a volume's key.

use hazel_nvmf::Status;
use hazel_tests::{Deployment, Mix, Mode, Model, refusal};

use crate::ctl::{ctl, json, ok, open, shell};

#[test]
fn new_writes_take_the_new_key_and_a_reseal_leaves_nothing_under_the_old() {
    let deployment = Deployment::init(&["--size", "4M"]);
    shell(&deployment, "cp -a hazel/trusted/kbs old-store");
    // How much of the disk does not open with the keys from before the rotation.
    let bytes_under_the_new_key = || {
        shell(&deployment, "mv hazel/trusted/kbs new-store; cp -a old-store hazel/trusted/kbs");
        let found = json(&deployment, "salvage");
        shell(&deployment, "rm -r hazel/trusted/kbs; mv new-store hazel/trusted/kbs");
        assert_eq!(found["needed"], false);
        found["volumes"][0]["keyless"].as_u64().unwrap()
    };
    deployment.start(Mode::Up).connect().write(0..16, 1).unwrap();
    ok(&deployment, "volume rotate default");
    assert_eq!(json(&deployment, "volume show default")["needs_backup"], true);
    deployment.start(Mode::Up).connect().write(8..16, 2).unwrap();
    assert_eq!(bytes_under_the_new_key(), 8 * 4096);

    let hazel = deployment.start(Mode::Up);
    assert!(ok(&deployment, "volume reseal default").contains("re-sealed 32.00 KiB"));
    assert_eq!(hazel.connect().read(7..9).unwrap(), [1, 2]);
    hazel.stop();
    assert_eq!(bytes_under_the_new_key(), 16 * 4096);
}

#[test]
fn a_volume_whose_current_key_is_lost_for_good_goes_on_under_a_new_one() {
    let deployment = Deployment::init(&["--size", "4M"]);
    deployment.start(Mode::Up).connect().write(0..16, 1).unwrap();
    shell(&deployment, "cp hazel/trusted/kbs/catalog old");
    ok(&deployment, "volume rotate default");
    deployment.start(Mode::Up).connect().write(8..16, 2).unwrap();
    shell(&deployment, "cp old hazel/trusted/kbs/catalog");
    let _up = deployment.spawn(hazel_tests::Service::Up);

    hazel_tests::wait_for("a new key", || ctl(&deployment, "status").stdout.contains("volume rotate"));
    ok(&deployment, "volume rotate default");
    let client = open(&deployment, "default");
    client.assert_holds(0..8, 1);
    assert_eq!(refusal(client.read(8..16)), Status::UNRECOVERED_READ_ERROR);
    client.write(8..16, 3).unwrap();
}

#[test]
fn generations_come_round_again_under_load_and_a_kill_loses_nothing() {
    for mode in Mode::ALL {
        let (deployment, model) = (Deployment::init(&["--size", "8M"]), Model::new(1, 2048));
        let hazel = deployment.start(mode);
        let client = hazel.connect();
        let load = model.load(&client, Mix::Everything);
        for _ in 0..=hazel_core::VolumeKeys::GENERATIONS {
            load.advance(50);
            ok(&deployment, "volume rotate default --reseal");
        }
        load.finish_without_errors();
        assert_eq!(json(&deployment, "volume show default")["key_generations"], 1);
        drop(hazel);
        model.check(&deployment.start(mode).connect());
    }
}

#[test]
fn a_damaged_sector_stops_a_reseal_and_keeps_the_old_key() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let _hazel = deployment.start(Mode::Up);
    let client = open(&deployment, "default");
    client.write(0..8, 1).unwrap();
    let (number, block) = deployment.disk().ciphertext().pop_last().unwrap();
    deployment.disk().put(number, &[1; 4096]);
    ctl(&deployment, "volume rotate default --reseal").failure(1, &["old keys stay"]);
    deployment.disk().put(number, &block);
    client.assert_holds(0..8, 1);
    drop(client);
    ok(&deployment, "detach default");
    ok(&deployment, "volume reseal default");
    assert_eq!(json(&deployment, "volume show default")["state"], "detached");
}
