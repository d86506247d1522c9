//! Rotation, re-sealing and destruction of a volume's key.

use hazel_nvmf::Status;
use hazel_tests::{Deployment, Mix, Mode, Model, refusal};

use crate::ctl::{ctl, json, ok, open, shell, with_passphrase};

#[test]
fn new_writes_take_the_new_key_and_a_reseal_leaves_nothing_under_the_old() {
    let deployment = Deployment::init(&["--size", "4M"]);
    with_passphrase(&deployment, "backup old");
    // What somebody could read who had only the keys from before the rotation.
    let readable_with_old_keys = || {
        shell(&deployment, "mv hazel/trusted/kbs new-store");
        with_passphrase(&deployment, "restore old");
        let hazel = deployment.start(Mode::Up);
        let readable = [0..8, 8..16].map(|sectors| match hazel.connect().read(sectors) {
            Ok(_) => true,
            refused => {
                assert_eq!(refusal(refused), Status::UNRECOVERED_READ_ERROR);
                false
            }
        });
        assert!(hazel.stop().contains("restore a later backup"));
        assert!(ok(&deployment, "salvage --yes").contains("nothing to salvage"));
        shell(&deployment, "rm -r hazel/trusted/kbs; mv new-store hazel/trusted/kbs");
        readable
    };
    deployment.start(Mode::Up).connect().write(0..16, 1).unwrap();
    ok(&deployment, "volume rotate default");
    assert_eq!(json(&deployment, "volume show default")["needs_backup"], true);
    deployment.start(Mode::Up).connect().write(8..16, 2).unwrap();
    assert_eq!(readable_with_old_keys(), [true, false]);

    let hazel = deployment.start(Mode::Up);
    assert!(ok(&deployment, "volume reseal default").contains("re-sealed 32.00 KiB"));
    assert_eq!(hazel.connect().read(7..9).unwrap(), [1, 2]);
    hazel.stop();
    assert_eq!(readable_with_old_keys(), [false, false]);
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
    let (number, block) = deployment.disk().blocks().pop_last().unwrap();
    deployment.disk().put(number, &[1; 4096]);
    ctl(&deployment, "volume rotate default --reseal").failure(1, &["old keys stay"]);
    deployment.disk().put(number, &block);
    client.assert_holds(0..8, 1);
    drop(client);
    ok(&deployment, "detach default");
    ok(&deployment, "volume reseal default");
    assert_eq!(json(&deployment, "volume show default")["state"], "detached");
}
