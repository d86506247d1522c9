//! Snapshots, clones, schedules and archives.

use hazel_core::ArchiveId;

use super::*;
use crate::{ArchiveRecord, Retention, Schedule, ScheduleState};

const SNAPSHOT: VolumeId = VolumeId::from_bytes([6; 16]);
const UNFINISHED: VolumeId = VolumeId::from_bytes([7; 16]);
const ARCHIVE: ArchiveId = ArchiveId::from_bytes([8; 16]);

fn ask(id: VolumeId, called: &str) -> Change {
    Change::CreateSnapshot { id, volume: BOBS, name: name(called), is_scheduled: false }
}

fn clone_as(id: VolumeId, snapshot: VolumeId) -> Change {
    Change::CloneSnapshot { id, snapshot, name: name("copy") }
}

fn schedule(every: u64) -> Change {
    let schedule =
        Schedule { every, keep: Retention::default(), archive: None, state: ScheduleState::default() };
    Change::SetSchedule { volume: BOBS, schedule: Some(schedule) }
}

fn record(sequence: u64, after: Option<u64>) -> Change {
    let archive =
        ArchiveRecord { id: ARCHIVE, place: "place".into(), sequence, digest: sequence.to_string() };
    Change::RecordArchive { archive, after: after.map(|it| it.to_string()) }
}

fn example() -> Catalog {
    let mut catalog = Catalog::example();
    [ask(SNAPSHOT, "a"), ask(UNFINISHED, "b"), schedule(60)]
        .into_iter()
        .for_each(|it| catalog.must("bob", it));
    catalog.must("gateway2", Change::ConfirmSnapshot { id: SNAPSHOT, time: 1 });
    catalog
}

fn detach(catalog: &mut Catalog) {
    catalog.must("bob", Change::Detach { volume: BOBS, attachment: catalog.attachment(BOBS, "gateway2") });
}

fn keys_of(catalog: &Catalog, volume: VolumeId) -> Vec<[u8; 32]> {
    let mut catalog = catalog.clone();
    catalog.must("bob", attach(volume, "gateway1", false, true));
    catalog
        .released_to("gateway1", volume)
        .unwrap()
        .generations()
        .iter()
        .map(|(_, it)| *it.expose())
        .collect()
}

#[test]
fn each_change_is_for_its_authors_alone_and_takes_effect_once() {
    let (attached, mut detached, failure) = (example(), example(), Some("why".to_owned()));
    detach(&mut detached);
    for (catalog, change, authors) in [
        (&attached, ask(NEW, "c"), &["bob"][..]),
        (&attached, Change::ConfirmSnapshot { id: UNFINISHED, time: 2 }, &["gateway2"]),
        (&attached, clone_as(NEW, SNAPSHOT), &["bob"]),
        (&detached, Change::RollBack { id: NEW, snapshot: SNAPSHOT, replaces: BOBS }, &["bob"]),
        (&attached, Change::DeleteVolume { volume: SNAPSHOT }, &["bob"]),
        (&attached, attach(SNAPSHOT, "gateway2", false, false), &["bob"]),
        (&attached, schedule(5), &["bob"]),
        (&attached, Change::ReportSnapshotFailure { volume: BOBS, failure: failure.clone() }, &["bob"]),
        (&attached, Change::ReportPush { volume: BOBS, pushed: Some(SNAPSHOT), failure }, &["bob"]),
        (&attached, record(1, None), &["alice", "bob"]),
    ] {
        let allowed = PEERS.keys().filter(|who| catalog.clone().change(who, &change).is_ok());
        assert_eq!(allowed.copied().collect::<Vec<_>>(), authors, "{change:?}");
        let mut once = catalog.clone();
        once.must(authors[0], change.clone());
        let mut twice = once.clone();
        twice.must(authors[0], change.clone());
        assert!(once != *catalog && twice == once, "{change:?}");
    }
}

#[test]
fn a_snapshot_that_is_unfinished_or_whose_volume_has_changed_meanwhile_is_of_no_use() {
    let mut catalog = example();
    catalog.must_not("bob", clone_as(NEW, UNFINISHED), "not finished");
    catalog.must_not("bob", attach(UNFINISHED, "gateway2", false, false), "not finished");
    catalog.must("bob", Change::RotateKey { volume: BOBS, revision: 1 });
    catalog.must_not("gateway2", Change::ConfirmSnapshot { id: UNFINISHED, time: 2 }, "changed meanwhile");
    catalog.must("bob", ask(NEW, "b"));
    assert!(catalog.volumes.get(&UNFINISHED).is_none());
}

#[test]
fn a_scrub_gets_a_snapshots_keys_only_to_the_gateway_that_has_its_volume() {
    let mut catalog = example();
    let inspect = |gateway| {
        let attachment = Attachment { automatic: true, ..Attachment::new(key(gateway), false, Vec::new()) };
        Change::Attach { volume: SNAPSHOT, attachment, takeover: false }
    };
    assert!(
        ["admin", "gateway1", "gateway2"]
            .iter()
            .all(|who| catalog.change(who, &inspect("gateway1")).is_err())
    );
    catalog.must("admin", inspect("gateway2"));
    assert!(catalog.volume(SNAPSHOT).is_private() && catalog.released_to("gateway2", SNAPSHOT).is_ok());
    detach(&mut catalog);
    assert!(catalog.released_to("gateway2", SNAPSHOT).is_err());
}

#[test]
fn a_clone_writes_under_a_key_of_its_own_and_a_rollback_takes_up_no_key_that_was_left_behind() {
    let mut catalog = example();
    let first = keys_of(&catalog, BOBS)[0];
    catalog.must("bob", clone_as(NEW, SNAPSHOT));
    catalog.must("bob", Change::RotateKey { volume: BOBS, revision: 1 });
    let (cloned, rotated, id) = (keys_of(&catalog, NEW), keys_of(&catalog, BOBS), VolumeId::random());
    detach(&mut catalog);
    catalog.must("bob", Change::RollBack { id, snapshot: SNAPSHOT, replaces: BOBS });
    let rolled_back = keys_of(&catalog, id);
    assert_eq!(keys_of(&catalog, SNAPSHOT), [first]);
    assert_eq!([cloned[0], rolled_back[0]], [first; 2]);
    assert_eq!(std::collections::BTreeSet::from([first, cloned[1], rotated[1], rolled_back[1]]).len(), 4);
    assert!(
        catalog.volume(SNAPSHOT).is_snapshot_of(catalog.volume(id)) && catalog.volume(id).schedule.is_some()
    );
}

#[test]
fn an_archives_record_never_goes_back_and_its_key_is_its_tenants_alone() {
    let mut catalog = example();
    catalog.must("bob", record(2, None));
    for refused in [record(3, None), record(3, Some(1)), record(1, Some(2))] {
        catalog.must_not("bob", refused, "changed meanwhile");
    }
    catalog.must("bob", record(3, Some(2)));
    let key =
        |who: &str| Some(*catalog.archive_keys(&catalog.admit(&PEERS[who]).ok()?, ARCHIVE).ok()?[1].expose());
    assert_eq!(PEERS.keys().filter(|who| key(who).is_some()).collect::<Vec<_>>(), [&"alice", &"bob"]);
    assert_ne!(key("alice"), key("bob"));
}
