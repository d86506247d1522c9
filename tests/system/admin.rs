//! What operators do: status, scrub, salvage and the demo.

use std::fs;
use std::ops::Range;
use std::time::Instant;

use hazel_nvmf::Status;
use hazel_tests::{
    Block, Client, Deployment, Exit, Mode, SECTOR, Service, Stamp, command, refusal, run, wait_for,
};
use serde_json::{Value, json};

use crate::ctl::{ok, open};
use crate::stored::{archives, unpack};

pub(crate) fn hazelctl(deployment: &Deployment, arguments: &[&str]) -> Exit {
    run(command("hazelctl")
        .env("XDG_STATE_HOME", deployment.state())
        .arg("--dir")
        .arg(&deployment.dir)
        .args(arguments))
}

pub(crate) fn first_volume(exit: Exit) -> Value {
    serde_json::from_str::<Value>(&exit.stdout).expect("JSON")["volumes"][0].take()
}

pub(crate) fn span(sectors: Range<u64>) -> Value {
    json!({"offset": sectors.start * SECTOR as u64, "length": (sectors.end - sectors.start) * SECTOR as u64})
}

pub(crate) fn damaged(sectors: Range<u64>, cause: &str) -> Value {
    let mut range = span(sectors);
    range["cause"] = cause.into();
    range
}

/// Writes one sector, and returns the blocks that this changed, the journal's first.
fn write_and_find(deployment: &Deployment, client: &Client, sector: u64, stamp: Stamp) -> Vec<(u64, Block)> {
    let before = deployment.disk().blocks();
    client.write(sector..sector + 1, stamp).and_then(|()| client.flush()).expect("the write succeeds");
    deployment
        .disk()
        .blocks()
        .into_iter()
        .filter(|(number, block)| before.get(number) != Some(block))
        .collect()
}

fn data_block(deployment: &Deployment, client: &Client, sector: u64, stamp: Stamp) -> (u64, Block) {
    crate::tampering::watch_write(client, &deployment.disk(), sector, stamp)
}

/// Flips a bit in the first seal of a set sector, and somewhere harmful in any other block.
fn flip(deployment: &Deployment, (number, mut block): (u64, Block)) {
    block[64] ^= 1;
    deployment.disk().put(number, &block);
}

fn blocks_with(deployment: &Deployment, magic: &[u8]) -> Vec<(u64, Block)> {
    let blocks = deployment.disk().blocks().into_iter();
    blocks
        .filter(|(_, block)| crate::contains(&block[..24], magic) && !crate::tampering::is_of_label(block))
        .collect()
}

/// Starts, writes, and stops cleanly.
fn write_and_stop(deployment: &Deployment, sectors: Range<u64>, stamp: Stamp) {
    let hazel = deployment.start(Mode::Up);
    hazel.connect().write(sectors, stamp).expect("the write succeeds");
    hazel.stop();
}

#[test]
fn status_follows_the_services() {
    let deployment = Deployment::init(&["--size", "16M"]);
    assert!(hazelctl(&deployment, &["status"]).failure(1, &[]).stdout.contains("it is not running"));
    let mut hazel = deployment.start(Mode::Daemons);
    hazel.connect().write(0..1, 1).unwrap();
    let volume = first_volume(
        run(command("hazelctl").args(["status", "--json"]).env("HAZEL_DIR", &deployment.dir)).success(),
    );
    assert_eq!(
        [&volume["size"], &volume["allocated"], &volume["problem"]],
        [&json!(16 << 20), &json!(SECTOR), &Value::Null]
    );

    for (service, line) in [(Service::Kbs, "hazel-kbs: DOWN"), (Service::Remote, "hazel-remote: DOWN")] {
        hazel.kill(service);
        assert!(hazelctl(&deployment, &["status"]).failure(1, &[]).stdout.contains(line));
        hazel.start(service);
        wait_for("a healthy status", || hazelctl(&deployment, &["status"]).status.success());
    }
}

#[test]
fn admin_commands_need_a_deployment_and_its_admin_certificate() {
    run(command("hazelctl").arg("status")).failure(2, &["--dir", "HAZEL_DIR"]);
    hazelctl(&Deployment::planned(), &["scrub"]).failure(2, &["holds no deployment"]);
    let [deployment, other] = [(); 2].map(|()| Deployment::init(&["--size", "16M"]));
    hazelctl(&deployment, &["scrub"]).failure(1, &["not running"]);
    let _hazel = deployment.start(Mode::Up);
    hazelctl(&deployment, &["scrub", "--rate", "0"]).failure(2, &["at least 4K"]);
    hazelctl(&deployment, &["salvage", "--yes"]).failure(1, &["already running"]);
    for name in ["admin.pem", "ca.pem"] {
        fs::copy(other.dir.join("trusted").join(name), deployment.dir.join("trusted").join(name)).unwrap();
    }
    hazelctl(&deployment, &["scrub"]).failure(1, &["certificate"]);
}

#[test]
fn a_scrub_tells_forged_sectors_from_stale_ones_until_they_are_rewritten() {
    for mode in Mode::ALL {
        let deployment = Deployment::init(&["--size", "1G"]);
        let hazel = deployment.start(mode);
        let checkpointed = data_block(&deployment, &hazel.connect(), 200_000, 1);
        hazel.stop();
        let hazel = deployment.start(mode);
        let client = hazel.connect();
        client.write(0..300, 2).unwrap();
        assert_eq!(
            first_volume(hazelctl(&deployment, &["scrub", "--json"]).success())["checked"],
            301 * SECTOR
        );

        let journalled = data_block(&deployment, &client, 20, 3);
        for (sector, (_, block)) in [(20, journalled), (200_000, checkpointed)] {
            let (number, _) = data_block(&deployment, &client, sector, 4);
            deployment.disk().put(number, &block);
        }
        for sector in [143, 144] {
            flip(&deployment, data_block(&deployment, &client, sector, 5));
        }
        let found = first_volume(hazelctl(&deployment, &["scrub", "--json"]).failure(3, &["damage"]));
        assert_eq!(
            found["damaged"],
            json!([
                damaged(20..21, "stale"),
                damaged(143..145, "forged"),
                damaged(200_000..200_001, "stale")
            ])
        );
        assert!(
            hazelctl(&deployment, &["scrub"])
                .failure(3, &[])
                .stdout
                .contains("forged      bytes 585728..593920")
        );

        assert_eq!(refusal(client.read(20..21)), Status::UNRECOVERED_READ_ERROR);
        assert_eq!(
            first_volume(hazelctl(&deployment, &["status", "--json"]))["last_refused"]["offset"],
            20 * SECTOR
        );
        client.write(0..300, 6).and_then(|()| client.trim(200_000..200_001)).unwrap();
        hazelctl(&deployment, &["scrub"]).success();
    }
}

#[test]
fn a_scrub_rewrites_the_damaged_metadata_that_memory_still_holds() {
    let deployment = Deployment::init(&["--size", "16M"]);
    write_and_stop(&deployment, 0..192, 1);
    let mut hazel = deployment.start(Mode::Up);
    let client = hazel.connect();
    client.assert_holds(0..96, 1);
    flip(&deployment, write_and_find(&deployment, &client, 1000, 2).remove(0));
    blocks_with(&deployment, b"HazelSet").into_iter().for_each(|block| flip(&deployment, block));
    for magic in [b"HazelLef", b"HazelDsk"] {
        flip(&deployment, blocks_with(&deployment, magic).remove(0));
    }

    let found = first_volume(hazelctl(&deployment, &["scrub", "--json"]).failure(3, &[]));
    assert_eq!(
        [&found["damaged"], &found["damaged_metadata"]],
        [&json!([damaged(96..192, "lost")]), &json!(5)]
    );
    hazel.kill(Service::Up);
    hazel.start(Service::Up);
    let client = hazel.connect();
    client.assert_holds(0..96, 1);
    client.assert_holds(1000..1001, 2);
    client.write(96..192, 3).unwrap();
    hazel.stop();
    let _hazel = deployment.start(Mode::Up);
    hazelctl(&deployment, &["scrub"]).success();
}

#[test]
fn a_scrub_keeps_to_its_rate_and_finds_nothing_wrong_under_load() {
    let deployment = Deployment::init(&["--size", "16M"]);
    let hazel = deployment.start(Mode::Daemons);
    let (client, model) = (hazel.connect(), hazel_tests::Model::new(1, 4096));
    let load = model.load(&client, hazel_tests::Mix::Everything);
    for _ in 0..5 {
        load.advance(300);
        hazelctl(&deployment, &["scrub"]).success();
    }
    load.finish_without_errors();
    client.write(0..4096, 1).unwrap();
    let started = Instant::now();
    hazelctl(&deployment, &["scrub", "--rate", "8M"]).success();
    assert!(started.elapsed().as_secs() >= 2, "16 MiB were read faster than 8 MiB a second");
}

#[test]
fn a_disk_that_was_rolled_back_is_salvaged_only_when_confirmed_and_that_is_recorded() {
    let deployment = Deployment::init(&["--size", "16M"]);
    write_and_stop(&deployment, 0..200, 1);
    assert!(
        deployment
            .only_recorded(|| hazelctl(&deployment, &["salvage", "--yes"]))
            .success()
            .stdout
            .contains("nothing to salvage")
    );
    let old = deployment.disk().blocks();
    write_and_stop(&deployment, 100..300, 2);
    deployment.disk().restore(&old);
    deployment.spawn(Service::Up).wait().failure(3, &["rolled back", "hazelctl salvage"]);

    let shown = deployment
        .only_recorded(|| hazelctl(&deployment, &["salvage"]))
        .failure(3, &["nothing was changed", "--yes"]);
    assert!(
        shown.stdout.contains("cannot be proved fresh") && shown.stdout.contains("800.00 KiB are authentic"),
        "{shown:?}"
    );
    hazelctl(&deployment, &["salvage", "--yes"]).success();
    assert!(hazelctl(&deployment, &["status"]).failure(1, &[]).stdout.contains("salvaged 1 time"));
    for mode in Mode::ALL {
        let hazel = deployment.start(mode);
        let client = hazel.connect();
        client.assert_holds(0..200, 1);
        client.assert_holds(200..300, 0);
        client.write(500..501, 3).unwrap();
        assert_eq!(first_volume(hazelctl(&deployment, &["status", "--json"]).success())["salvages"], 1);
        hazel.stop();
    }
    deployment.disk().restore(&old);
    deployment.spawn(Service::Up).wait().failure(3, &["rolled back"]);
}

#[test]
fn a_hole_in_the_journal_costs_only_the_write_that_it_held() {
    let deployment = Deployment::init(&["--size", "16M"]);
    write_and_stop(&deployment, 0..3, 1);
    let hazel = deployment.start(Mode::Up);
    let client = hazel.connect();
    let mut changed = [0, 1, 2].map(|sector| write_and_find(&deployment, &client, sector, 2));
    drop(hazel);
    flip(&deployment, changed[1].remove(0));
    deployment.spawn(Service::Up).wait().failure(3, &["journal", "hazelctl salvage"]);

    let found = first_volume(hazelctl(&deployment, &["salvage", "--yes", "--json"]).success());
    assert_eq!([&found["authentic"], &found["lost"]], [&json!(3 * SECTOR), &json!([])]);
    let hazel = deployment.start(Mode::Up);
    assert_eq!(hazel.connect().read(0..3).unwrap(), [2, 1, 2]);
    hazelctl(&deployment, &["scrub"]).success();
}

#[test]
fn the_data_outlives_an_anchor_that_is_missing_damaged_or_old() {
    let deployment = Deployment::init(&["--size", "16M"]);
    let anchor = deployment.dir.join("trusted/anchor");
    let first = fs::read(&anchor).unwrap();
    for (stamp, replacement) in (1..).zip([None, Some(vec![7; 100]), Some(first)]) {
        write_and_stop(&deployment, 0..200, stamp);
        let hazel = deployment.start(Mode::Up);
        hazel.connect().write(150..160, 10 + stamp).unwrap();
        drop(hazel);
        replacement.map_or_else(|| fs::remove_file(&anchor), |bytes| fs::write(&anchor, bytes)).unwrap();
        assert!(deployment.spawn(Service::Up).wait().stderr.contains("hazelctl salvage"));
        assert!(
            deployment
                .only_recorded(|| hazelctl(&deployment, &["salvage"]))
                .failure(3, &[])
                .stdout
                .contains("its anchor is")
        );
        hazelctl(&deployment, &["salvage", "--yes"]).success();
        let hazel = deployment.start(Mode::Up);
        hazel.connect().assert_holds(0..150, stamp);
        hazel.connect().assert_holds(150..160, 10 + stamp);
    }
}

#[test]
fn salvage_rescues_a_damaged_set_sector_and_what_a_truncated_disk_still_has() {
    let deployment = Deployment::init(&["--size", "16M"]);
    write_and_stop(&deployment, 0..96, 1);
    flip(&deployment, blocks_with(&deployment, b"HazelSet").remove(0));
    let (last, _) = deployment.disk().ciphertext().pop_last().unwrap();
    fs::File::options()
        .write(true)
        .open(deployment.disk().path())
        .unwrap()
        .set_len(last * SECTOR as u64)
        .unwrap();

    let found = first_volume(hazelctl(&deployment, &["salvage", "--yes", "--json"]).success());
    assert_eq!([&found["rescued"], &found["lost"]], [&json!([span(0..95)]), &json!([span(95..96)])]);
    deployment.start(Mode::Up).connect().assert_holds(0..95, 1);
}

#[test]
fn salvage_never_passes_a_replayed_sector_as_the_latest() {
    let deployment = Deployment::init(&["--size", "16M"]);
    let hazel = deployment.start(Mode::Up);
    let (_, old) = data_block(&deployment, &hazel.connect(), 0, 1);
    hazel.stop();
    let hazel = deployment.start(Mode::Up);
    let (number, _) = data_block(&deployment, &hazel.connect(), 0, 2);
    drop(hazel);
    deployment.disk().put(number, &old);
    let found = first_volume(hazelctl(&deployment, &["salvage", "--json"]).failure(3, &[]));
    assert_eq!([&found["authentic"], &found["rescued"]], [&json!(0), &json!([span(0..1)])]);
}

#[test]
fn salvage_never_touches_a_blank_or_foreign_disk_or_another_disks_anchor() {
    let [deployment, other] = [(); 2].map(|()| Deployment::init(&["--size", "16M"]));
    let salvage = || deployment.only_recorded(|| hazelctl(&deployment, &["salvage", "--yes"]));
    deployment.disk().restore(&other.disk().blocks());
    salvage().failure(3, &["foreign"]);
    deployment.disk().restore(&Default::default());
    salvage().failure(3, &["blank"]);
    let anchor = deployment.dir.join("trusted/anchor");
    fs::copy(other.dir.join("trusted/anchor"), &anchor).unwrap();
    salvage().failure(1, &["another machine key"]);

    // The first release's anchors are under no key.
    let [own, foreign] =
        ["plain", "inline"].map(|layout| unpack(&archives().join(format!("0.1.0-{layout}-stopped.tar.gz"))));
    fs::copy(foreign.dir.join("trusted/anchor"), own.dir.join("trusted/anchor")).unwrap();
    fs::remove_dir_all(own.dir.join("trusted/disks")).unwrap();
    own.only_recorded(|| hazelctl(&own, &["salvage", "--yes"])).failure(1, &["another disk"]);
}

#[test]
fn the_demo_catches_every_attack_and_leaves_nothing_behind() {
    let scratch = hazel_tests::temp_dir();
    let shown = run(command("hazelctl").arg("demo").env("TMPDIR", scratch.path())).success().stdout;
    for attack in ["Corrupt", "Swap", "Replay", "Roll back"] {
        assert!(shown.lines().any(|line| line.starts_with(attack) && line.contains("refused")), "{shown}");
    }
    assert!(shown.contains("\"alice has 0\"\nWait") && shown.contains("the disk is healed"), "{shown}");
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
}

#[test]
fn a_scrub_counts_each_damaged_set_sector_of_a_stripe_or_a_copy_once() {
    for (shape, sectors_on_disk) in [("", 4096u64), ("--copies 2", 8192)] {
        let deployment = Deployment::init(&["--size", "16M"]);
        let hazel = deployment.start(Mode::Up);
        ok(&deployment, "disk add hazel/other.img --name other");
        ok(&deployment, &format!("volume create wide --size 32M --disks other,disk0 {shape}"));
        open(&deployment, "wide").write(0..8192, 1).unwrap();
        hazel.stop();

        let _hazel = deployment.start(Mode::Up);
        // This brings the set sectors of all copies into memory.
        ok(&deployment, "scrub wide");
        blocks_with(&deployment, b"HazelSet").into_iter().for_each(|block| flip(&deployment, block));
        let found = first_volume(hazelctl(&deployment, &["scrub", "wide", "--json"]).failure(3, &[]));
        let expected = json!(sectors_on_disk.div_ceil(96));
        assert_eq!([&found["damaged"], &found["damaged_metadata"]], [&json!([]), &expected]);
        ok(&deployment, "scrub wide");
    }
}
