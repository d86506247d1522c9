//! Snapshots, and all that is made of them.

mod archives;
mod clones;
mod damage;
mod room;
#[cfg(feature = "s3")]
mod s3;
mod schedules;

use std::ops::Range;

use hazel_tests::{Client, Deployment, Mix, Mode, Model, SECTOR, Service, wait_for};
use serde_json::{Value, json};

use crate::ctl::{attach, column, ctl, json, ok, open, shell};
use crate::volumes::{pipeline, wait_until_unused, with_nbd};

/// The stamp of each sector of a snapshot, or of a volume that is not in use.
#[track_caller]
pub(crate) fn stamps(deployment: &Deployment, name: &str) -> Vec<u64> {
    let file = deployment.root().join("exported");
    ok(deployment, &format!("volume export {name} exported"));
    let image = std::fs::read(&file).expect("it was just written");
    std::fs::remove_file(file).expect("it was just read");
    (0..).zip(image.chunks(SECTOR)).map(|(sector, data)| hazel_tests::stamp_of(sector, data)).collect()
}

/// The stamps of a volume of this many sectors after these writes.
pub(crate) fn after(sectors: usize, writes: &[(Range<usize>, u64)]) -> Vec<u64> {
    let mut stamps = vec![0; sectors];
    writes.iter().for_each(|(range, stamp)| stamps[range.clone()].fill(*stamp));
    stamps
}

fn listed(deployment: &Deployment, field: &str) -> Value {
    column(&json(deployment, "snapshot list")["snapshots"], field)
}

fn used_on_disk(deployment: &Deployment) -> u64 {
    json(deployment, "status")["disks"][0]["used"].as_u64().expect("the disk is up")
}

#[test]
fn a_snapshot_keeps_what_was_acknowledged_through_changes_and_a_crash() {
    for mode in Mode::ALL {
        let (deployment, model) = (Deployment::init(&["--size", "8M"]), Model::new(1, 2048));
        let hazel = deployment.start(mode);
        let client = hazel.connect();
        model.exercise(&client, 500);
        let before = client.read(0..2048).unwrap();
        ok(&deployment, "snapshot create default@one");
        let load = model.load(&client, Mix::Everything);
        load.advance(500);
        ok(&deployment, "snapshot create default@two");
        let two = stamps(&deployment, "default@two");
        load.advance(500);
        assert_eq!(load.errors().len(), 0);
        drop(hazel);
        load.finish();

        let hazel = deployment.start(mode);
        model.check(&hazel.connect());
        assert!(stamps(&deployment, "default@one") == before && stamps(&deployment, "default@two") == two);
        assert_eq!(listed(&deployment, "name"), json!(["default@one", "default@two"]));
        ok(&deployment, "scrub");
        ok(&deployment, "status");
    }
}

#[test]
fn striped_volumes_are_taken_at_one_instant_while_a_host_writes_to_them_in_turn() {
    for mode in Mode::ALL {
        let deployment = Deployment::init(&["--size", "1M"]);
        let _hazel = deployment.start(mode);
        ok(&deployment, "disk add hazel/b.img --name b --size 64M");
        ok(&deployment, "volume create wide --size 1M --disks disk0,b");
        let (wide, narrow) = (open(&deployment, "wide"), open(&deployment, "default"));
        let places: [(&Client, u64); 3] = [(&wide, 0), (&narrow, 0), (&wide, 64)];
        std::thread::scope(|scope| {
            let taking = scope.spawn(|| {
                (0..8)
                    .for_each(|it| drop(ok(&deployment, &format!("snapshot create wide@{it} default@{it}"))))
            });
            for stamp in (1..).take_while(|_| !taking.is_finished()) {
                places.iter().for_each(|(client, at)| client.write(*at..at + 1, stamp).unwrap());
            }
        });
        for snapshot in 0..8 {
            let [wide, narrow] =
                ["wide", "default"].map(|it| stamps(&deployment, &format!("{it}@{snapshot}")));
            let found = [wide[0], narrow[0], wide[64]];
            assert!(found.is_sorted_by(|a, b| a >= b) && found[0] - found[2] <= 1, "{found:?}");
        }
    }
}

#[test]
fn the_list_says_what_a_deletion_frees_and_any_order_of_them_frees_everything() {
    let deployment = Deployment::init(&["--size", "16M"]);
    let hazel = deployment.start(Mode::Up);
    let (client, empty) = (hazel.connect(), used_on_disk(&deployment));
    let writes = [(0..4096, 1), (0..2048, 2), (0..1024, 3)];
    for (range, stamp) in writes.clone() {
        client.write(range.start as u64..range.end as u64, stamp).unwrap();
        ok(&deployment, &format!("snapshot create default@{stamp}"));
    }
    let mebibytes = || {
        let used: Vec<u64> = serde_json::from_value(listed(&deployment, "used")).unwrap();
        Vec::from_iter(used.into_iter().map(|bytes| bytes >> 20))
    };
    assert_eq!(mebibytes(), [8, 4, 0]);
    client.trim(0..4096).unwrap();
    assert_eq!(mebibytes(), [8, 4, 4]);

    ctl(&deployment, "snapshot delete default@2").failure(1, &["nothing was deleted", "--yes"]);
    ok(&deployment, "snapshot delete default@2 --yes");
    wait_for("the others to hold its part", || mebibytes() == [8, 8]);
    assert!(stamps(&deployment, "default@1") == after(4096, &writes[..1]));
    ok(&deployment, "snapshot delete default@1 --yes");
    wait_for("the last to hold everything", || mebibytes() == [16]);
    assert!(stamps(&deployment, "default@3") == after(4096, &writes));
    ok(&deployment, "snapshot delete default@3 --yes");
    wait_for("all the space", || used_on_disk(&deployment) <= empty + (64 << 10));
}

#[test]
fn a_snapshot_is_served_read_only_over_nbd_and_nvme() {
    let deployment = with_nbd();
    let hazel = deployment.start(Mode::Daemons);
    let client = hazel.connect();
    client.write(0..100, 1).unwrap();
    ok(&deployment, "snapshot create default@old");
    client.write(50..200, 2).unwrap();

    let snapshot = attach(&deployment, "default@old");
    assert_eq!(snapshot.read(98..102).unwrap(), [1, 1, 0, 0]);
    [snapshot.write(0..1, 3), snapshot.trim(0..1)].into_iter().for_each(|change| drop(change.unwrap_err()));
    let uri = "'nbd+unix:///default@old?socket=nbd'";
    let compare = format!(
        "nbdinfo --is read-only {uri}; nbdcopy {uri} copy; hazelctl volume export default@old - | cmp - copy"
    );
    pipeline(&deployment, &compare).success();
    ctl(&deployment, "snapshot delete default@old --yes").failure(1, &["attached"]);
    drop(snapshot);
    wait_for("the host to be gone", || ctl(&deployment, "detach default@old").status.success());
    ok(&deployment, "snapshot delete default@old --yes");
}

#[test]
fn a_snapshot_counts_against_the_quota_by_what_it_alone_holds() {
    let deployment = Deployment::init(&["--size", "8M"]);
    let hazel = deployment.start(Mode::Up);
    let client = hazel.connect();
    ok(&deployment, "tenant set default --quota 12M");
    client.write(0..2048, 1).unwrap();
    ok(&deployment, "snapshot create default@a");
    ok(&deployment, "snapshot create default@b");
    ok(&deployment, "snapshot delete default@b --yes");
    ctl(&deployment, "volume clone default@a copy").failure(1, &["quota"]);

    client.write(0..2048, 2).unwrap();
    let counted = || {
        json(&deployment, "--credential hazel/trusted/tenant.pem snapshot list")["snapshots"][0]["used"]
            .take()
    };
    wait_for("the broker to hear of it", || counted().as_u64() >= Some(8 << 20));
    wait_for("a refusal", || {
        let exit = ctl(&deployment, "volume create more --size 1M --detached");
        exit.stderr.contains("quota") || !ok(&deployment, "volume delete more --yes").contains("deleted")
    });
    ctl(&deployment, "snapshot create default@c").failure(1, &["snapshots", "quota is 12M"]);
    ok(&deployment, "snapshot delete default@a --yes");
    ok(&deployment, "snapshot create default@c");
}

#[test]
fn snapshots_follow_a_volume_that_is_detached_renamed_or_grown() {
    let deployment = Deployment::init(&["--size", "1M"]);
    let _hazel = deployment.start(Mode::Daemons);
    ok(&deployment, "volume create data --size 1M");
    open(&deployment, "data").write(0..8, 1).unwrap();
    wait_until_unused(&deployment, "data");
    ok(&deployment, "detach data");
    ok(&deployment, "snapshot create data@small");
    assert_eq!(json(&deployment, "volume show data")["state"], "detached");
    ok(&deployment, "volume rename data other");
    ok(&deployment, "volume resize other --size 200G");
    let client = attach(&deployment, "other");
    client.write(4..300, 2).and_then(|()| client.write(50_000_000..50_000_001, 2)).unwrap();
    ok(&deployment, "snapshot create other@large");
    assert_eq!(listed(&deployment, "size"), json!([1_u64 << 20, 200_u64 << 30]));
    assert!(stamps(&deployment, "other@small") == after(256, &[(0..8, 1)]));
    ok(&deployment, "snapshot delete other@small --yes");
    assert_eq!(attach(&deployment, "other@large").read(3..5).unwrap(), [1, 2]);
    ok(&deployment, "scrub");
}

#[test]
fn mistakes_are_named_and_leave_no_snapshot() {
    let deployment = Deployment::init(&["--size", "1M"]);
    let mut hazel = deployment.start(Mode::Daemons);
    ok(&deployment, "volume create weak --size 1M --protection integrity");
    ok(&deployment, "snapshot create default@a");
    ok(&deployment, "tenant create eve");
    shell(&deployment, "echo x >image");
    for (line, code, words) in [
        ("snapshot create default", 2, "VOLUME@NAME"),
        ("snapshot create default@", 2, "VOLUME@NAME"),
        ("snapshot create default@b default@c", 2, "twice"),
        ("snapshot create default@a", 1, "already"),
        ("snapshot create default@a@b", 1, "is a snapshot"),
        ("snapshot create default@b weak@b", 1, "need protection freshness"),
        ("snapshot create nothing@b", 2, "no volume"),
        ("snapshot delete default@b --yes", 2, "no snapshot"),
        ("snapshot delete default --yes", 2, "is a volume"),
        ("snapshot rollback default@b --yes", 2, "no snapshot"),
        ("schedule set weak --every 1h", 1, "need protection freshness"),
        ("volume delete default@a --yes", 2, "snapshot delete"),
        ("volume delete default --yes", 1, "--with-snapshots"),
        ("volume resize default@a --size 2M", 1, "never changes"),
        ("volume import default@a image --yes", 1, "snapshot"),
        ("volume clone default@a weak", 1, "already"),
        ("--credential eve.pem volume clone default@a mine", 2, "no snapshot"),
    ] {
        ctl(&deployment, line).failure(code, &[words]);
    }
    hazel.kill(Service::Local);
    ctl(&deployment, "snapshot create default@b").failure(1, &["gateway"]);
    assert_eq!(listed(&deployment, "name"), json!(["default@a"]));
}
