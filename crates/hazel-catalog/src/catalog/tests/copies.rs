use super::*;
use crate::CopyState::{Current, New, Stale};

const WRITER: u64 = 7;

/// Bob's volume has a new copy on the first disk.
fn growing() -> Catalog {
    let mut catalog = Catalog::example();
    catalog.must("bob", Change::SetCopies { volume: BOBS, copies: 2, disks: Vec::new() });
    catalog
}

fn mirrored() -> Catalog {
    let mut catalog = growing();
    catalog.must("gateway2", list(&catalog, &DISKS));
    catalog
}

fn list(catalog: &Catalog, current: &[DeviceId]) -> Change {
    let epoch = catalog.volume(BOBS).placement.epoch;
    Change::SetCurrent { volume: BOBS, epoch, writer: WRITER, current: current.into() }
}

/// On the first disk and on the second.
fn states(catalog: &Catalog, id: VolumeId) -> [crate::CopyState; 2] {
    DISKS.map(|disk| catalog.volume(id).placement.copy_on(disk).unwrap().state)
}

fn stand_by(gateway: &str) -> Change {
    let attachment = Attachment { standby: true, ..Attachment::new(key(gateway), false, Vec::new()) };
    Change::Attach { volume: BOBS, attachment, takeover: false }
}

#[test]
fn each_change_of_copies_is_for_its_authors_alone() {
    let mut catalog = mirrored();
    catalog.must("bob", stand_by("gateway1"));
    catalog.must("server1", Change::AddDevice { id: DeviceId::random(), name: None });
    let from = Some(catalog.attachment(BOBS, "gateway2"));
    let table: [(Change, &[&str]); 8] = [
        (Change::SetCopies { volume: BOBS, copies: 1, disks: Vec::new() }, &["bob"]),
        (Change::DrainDevice { id: DISKS[1], onto: None }, &["admin", "server2"]),
        (Change::ClearDevice { id: DISKS[1] }, &["admin", "server2"]),
        (list(&catalog, &DISKS[..1]), &["gateway2"]),
        (Change::CloseCopies { volume: BOBS, writer: WRITER }, &["gateway2"]),
        (Change::ReplaceCopy { volume: BOBS, device: DISKS[0], bytes: 0 }, &["gateway2"]),
        (Change::PromoteCopy { volume: BOBS, device: DISKS[0] }, &["bob"]),
        (Change::TakeOver { volume: BOBS, from }, &["gateway1", "gateway2"]),
    ];
    for (change, authors) in table {
        let allowed = PEERS.keys().filter(|who| catalog.clone().change(who, &change).is_ok());
        assert_eq!(allowed.copied().collect::<Vec<_>>(), authors, "{change:?}");
    }
    assert_refuses(catalog.released_to("gateway1", BOBS), "no volume");
    assert!(Catalog::decode(&catalog.encode()) == Some(catalog));
}

#[test]
fn the_list_changes_only_from_its_epoch_and_never_loses_its_last_copy() {
    let mut catalog = mirrored();
    let late = list(&catalog, &DISKS);
    catalog.must("gateway2", list(&catalog, &DISKS[..1]));
    assert_eq!(states(&catalog, BOBS), [Current, Stale]);
    catalog.must_not("gateway2", late, "changed meanwhile");
    catalog.must_not("gateway2", list(&catalog, &[]), "last current copy");

    catalog.must("bob", stand_by("gateway1"));
    catalog.must_not("gateway1", Change::TakeOver { volume: BOBS, from: None }, "changed hands");
    catalog.must(
        "gateway1",
        Change::TakeOver { volume: BOBS, from: Some(catalog.attachment(BOBS, "gateway2")) },
    );
    catalog.must_not("gateway2", list(&catalog, &DISKS), "no volume");
}

#[test]
fn a_copy_is_listed_only_with_every_snapshot_and_none_spans_a_change_of_the_list() {
    let mut catalog = growing();
    let take =
        |id| Change::CreateSnapshot { id, volume: BOBS, name: name(&id.to_string()), is_scheduled: false };
    catalog.must("bob", take(NEW));
    catalog.must("gateway2", Change::ConfirmSnapshot { id: NEW, time: 1 });
    assert_eq!(states(&catalog, NEW), [New, Current]);
    catalog.must_not("gateway2", list(&catalog, &DISKS), "lacks a snapshot");
    catalog.must_not("server2", Change::ConfirmCopy { snapshot: NEW, device: DISKS[0] }, "another server");
    catalog.must("server1", Change::ConfirmCopy { snapshot: NEW, device: DISKS[0] });

    let id = VolumeId::random();
    catalog.must("bob", take(id));
    catalog.must("gateway2", list(&catalog, &DISKS));
    catalog.must_not("gateway2", Change::ConfirmSnapshot { id, time: 2 }, "changed meanwhile");
}

#[test]
fn a_copy_that_has_left_is_freed_but_its_volume_is_not_taken_for_deleted() {
    let mut catalog = mirrored();
    let remove = |catalog: &Catalog| Change::RemoveCopy {
        volume: BOBS,
        epoch: catalog.volume(BOBS).placement.epoch,
        device: DISKS[1],
    };
    catalog.must("bob", Change::SetCopies { volume: BOBS, copies: 1, disks: vec![name("disk1")] });
    catalog.must_not("gateway2", remove(&catalog), "still needs");
    catalog.must("gateway2", list(&catalog, &DISKS[..1]));
    catalog.must("gateway2", remove(&catalog));
    catalog.tidy();
    assert_eq!(catalog.volume(BOBS).placement.devices().collect::<Vec<_>>(), DISKS[..1]);
    assert_eq!(catalog.device(DISKS[1]).unwrap().vacated, [BOBS]);
    catalog.must_not(
        "bob",
        Change::SetCopies { volume: BOBS, copies: 2, disks: vec![name("disk1")] },
        "yet to free",
    );
}

#[test]
fn a_refused_disk_is_given_up_only_when_nothing_depends_on_it() {
    let (mut catalog, abandon) =
        (mirrored(), |device| Change::AbandonCopies { device, cause: "it is old".into() });
    catalog.must_not("server2", abandon(DISKS[1]), "has yet to drop");
    catalog.must("gateway2", Change::CloseCopies { volume: BOBS, writer: WRITER });
    catalog.must_not("server1", abandon(DISKS[0]), "only current copy of \"alice/data\"");
    assert!(!catalog.can_do_without(DISKS[1]));
    catalog.must("server2", abandon(DISKS[1]));
    assert_eq!(states(&catalog, BOBS), [Current, Stale]);
    assert!(catalog.can_do_without(DISKS[1]) && !catalog.can_do_without(DISKS[0]));
}

#[test]
fn a_restored_catalog_serves_a_mirror_only_after_every_label_or_on_its_tenant_s_word() {
    let mut restored = mirrored();
    let mut later = restored.clone();
    later.must("gateway2", list(&later, &DISKS[1..]));
    restored.start_recovery(None);
    restored.hear(DISKS[0], &[ALICES, BOBS], None);
    assert_refuses(restored.released_to("gateway2", BOBS), "volume promote");
    restored.must_not("gateway2", list(&restored, &DISKS[..1]), "may be old");

    let mut merged = restored.clone();
    merged.merge(later.records(Some(DISKS[1])), false);
    assert_eq!(states(&merged, BOBS), [Stale, Current]);
    restored.serial = 1 << 50;
    restored.must("bob", Change::PromoteCopy { volume: BOBS, device: DISKS[0] });
    assert!(restored.released_to("gateway2", BOBS).is_ok());
    restored.merge(later.records(Some(DISKS[1])), true);
    assert_eq!(states(&restored, BOBS), [Current, Stale]);
}

#[test]
fn a_restored_catalog_changes_no_copies_until_every_label_and_then_outranks_the_epochs_that_were_lost() {
    let mut restored = mirrored();
    restored.start_recovery(None);
    restored.hear(DISKS[0], &[ALICES, BOBS], None);
    restored.must_not("bob", Change::SetCopies { volume: BOBS, copies: 1, disks: Vec::new() }, "may be old");
    restored.must_not("admin", Change::DrainDevice { id: DISKS[1], onto: None }, "may be old");
    assert_refuses(restored.drop_copies_on(DISKS[1]), "may be old");
    restored.serial = 1 << 50;
    restored.hear(DISKS[1], &[BOBS], None);
    assert!(restored.volume(BOBS).placement.epoch > 1 << 50);
}
