//! The `inline` layout, on a file that emulates an SSD with metadata.

use std::fs::File;
use std::os::unix::fs::FileExt;

use hazel_nvmf::Status;
use hazel_tests::{Deployment, Mix, Mode, Model, refusal, run, wait_for};
use serde_json::{Value, json};

use crate::admin::{damaged, first_volume, hazelctl, span};

const SET: u64 = 224;

fn emulating(protection: &str) -> Deployment {
    Deployment::init(&["--size", "16M", "--emulate-metadata", "--protection", protection])
}

fn fast_and_slow(deployment: &Deployment) -> [u64; 2] {
    let volume = first_volume(hazelctl(deployment, &["status", "--json"]).success());
    ["fast_reads", "slow_reads"].map(|name| volume[name].as_u64().expect("a count"))
}

#[test]
fn init_says_which_layout_it_chose_and_status_shows_it() {
    let (plain, inline) = (Deployment::planned(), Deployment::planned());
    assert!(!plain.try_init(&[]).success().stdout.contains("layout"), "a file has no choice");
    let said = inline.try_init(&["--emulate-metadata"]).success().stdout;
    assert!(said.contains("layout: inline, since the file emulates") && said.contains("power cut"), "{said}");
    plain.unchanged_by(|| {
        run(&mut plain.making("up", &["--emulate-metadata"])).failure(2, &["--emulate-metadata"])
    });
    Deployment::planned()
        .try_init(&["--emulate-metadata", "--disk", "/dev/null"])
        .failure(2, &["only a file"]);

    let _running = [&plain, &inline].map(|deployment| deployment.start(Mode::Up));
    let volume = first_volume(hazelctl(&plain, &["status", "--json"]).success());
    assert_eq!([&volume["layout"], &volume["fast_reads"]], [&json!("plain"), &Value::Null]);
    assert!(
        hazelctl(&inline, &["status"])
            .success()
            .stdout
            .contains("layout inline, with 0 fast and 0 slow reads")
    );
}

#[test]
fn every_protection_level_matches_the_model_across_a_restart() {
    for protection in ["freshness", "integrity", "none"] {
        let (deployment, model) = (emulating(protection), Model::new(1, 4096));
        for mode in Mode::ALL {
            let hazel = deployment.start(mode);
            let client = hazel.connect();
            model.check(&client);
            let load = model.load(&client, Mix::Everything);
            load.advance(500);
            load.finish_without_errors();
            model.check(&client);
            hazelctl(&deployment, &["scrub"]).success();
            hazel.stop();
        }
    }
}

#[test]
fn the_gatherer_brings_a_much_read_set_back_unless_it_is_turned_off() {
    let deployment = emulating("freshness");
    deployment.set("remote.toml", "cache_budget", 0);
    for (sectors, stamp) in [(0..SET, 1), (0..1, 2)] {
        let hazel = deployment.start(Mode::Up);
        hazel.connect().write(sectors, stamp).unwrap();
        hazel.stop();
    }
    deployment.set("remote.toml", "refresh_rate", 0);
    let hazel = deployment.start(Mode::Daemons);
    let client = hazel.connect();
    (0..100).for_each(|sector| client.assert_holds(sector..sector + 1, 1 + u64::from(sector == 0)));
    assert_eq!(fast_and_slow(&deployment), [0, 100]);
    hazel.stop();

    deployment.set("remote.toml", "refresh_rate", "8M");
    let hazel = deployment.start(Mode::Up);
    let client = hazel.connect();
    wait_for("a fast read", || {
        (0..10).for_each(|_| client.assert_holds(SET - 1..SET, 1));
        fast_and_slow(&deployment)[0] > 0
    });
    hazel.stop();
    let hazel = deployment.start(Mode::Up);
    hazel.connect().assert_holds(1..SET, 1);
    assert_eq!(fast_and_slow(&deployment)[1], 0);
}

#[test]
fn a_replayed_sector_is_refused_named_stale_and_rescued_only_by_a_salvage() {
    let deployment = emulating("freshness");
    let disk = deployment.disk();
    let hazel = deployment.start(Mode::Up);
    let (old, data) = disk.written_by(|| hazel.connect().write(0..8, 1).unwrap()).remove(3);
    // The file has its mark, and then 256 bytes of metadata for each block that follows those.
    let record_of = |block: u64| 16 * 4096 + (block - 16 - 4096) * 256;
    let (file, mut record) = (File::options().read(true).write(true).open(disk.path()).unwrap(), [0; 256]);
    file.read_exact_at(&mut record, record_of(old)).unwrap();
    hazel.stop();
    let hazel = deployment.start(Mode::Up);
    let (new, _) = disk.written_by(|| hazel.connect().write(3..4, 2).unwrap()).remove(0);
    hazel.stop();
    disk.put(new, &data);
    file.write_all_at(&record, record_of(new)).unwrap();

    let hazel = deployment.start(Mode::Up);
    let client = hazel.connect();
    assert_eq!(refusal(client.read(3..4)), Status::UNRECOVERED_READ_ERROR);
    client.assert_holds(4..8, 1);
    let found = first_volume(hazelctl(&deployment, &["scrub", "--json"]).failure(3, &["damage"]));
    assert_eq!(found["damaged"], json!([damaged(3..4, "stale")]));
    hazel.stop();

    let found = first_volume(hazelctl(&deployment, &["salvage", "--yes", "--json"]).success());
    assert_eq!([&found["rescued"], &found["lost"]], [&json!([span(3..4)]), &json!([])]);
    let hazel = deployment.start(Mode::Up);
    hazel.connect().assert_holds(0..8, 1);
    hazel.connect().write(3..4, 3).unwrap();
    hazel.stop();
    deployment.start(Mode::Up).connect().assert_holds(3..4, 3);
}
