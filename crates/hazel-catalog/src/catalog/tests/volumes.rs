//! A volume's life, its hosts, and the limits on both.

use super::*;
use crate::catalog::volumes::{MAX_HOSTS, MAX_VOLUMES};

#[test]
fn names_are_a_tenants_own_and_ids_are_nobodys_twice() {
    let mut catalog = Catalog::example();
    assert_eq!(catalog.volume(ALICES).name, catalog.volume(BOBS).name);
    catalog.must_not("alice", create(NEW, "data", &[]), "already");
    catalog.must("alice", Change::DeleteVolume { volume: ALICES });
    for id in [ALICES, BOBS, VolumeId::from_bytes([0; 16])] {
        catalog.must_not("alice", create(id, "data", &[]), "is taken");
    }
    catalog.must("alice", create(NEW, "data", &[]));
}

#[test]
fn a_reserved_volume_grows_only_as_far_as_its_own_disk_says_that_it_keeps_room() {
    let (mut catalog, size) = (Catalog::example(), 1 << 40);
    let report =
        |size, is_kept| Change::ReportReservation { device: DISKS[0], volume: ALICES, size, is_kept };
    let grow = |size| Change::GrowVolume { volume: ALICES, size };
    catalog.must_not("alice", Change::Reserve { volume: ALICES, size: 4096 }, "cannot reserve fewer");
    catalog.must("alice", Change::Reserve { volume: ALICES, size });
    catalog.must_not("server2", report(size, true), "another server");
    for answer in [report(size / 2, true), report(size, false)] {
        catalog.must("server1", answer);
        catalog.must_not("alice", grow(size), "do not keep the room");
    }
    catalog.must("server1", report(size, true));
    catalog.must_not("alice", grow(2 * size), "do not keep the room");
    catalog.must("alice", grow(size));
}

#[test]
fn a_size_is_whole_sectors_and_never_falls() {
    let mut catalog = Catalog::example();
    for size in [0, 512, 4097, (1 << 50) + 4096, u64::MAX] {
        catalog.must_not("alice", create_as(NEW, "new", size, Settings::default(), &[]), "from 4K to 1P");
    }
    catalog.must("alice", create_as(NEW, "new", 4096, Settings::default(), &[]));
    let grow = |size| Change::GrowVolume { volume: NEW, size };
    catalog.must_not("alice", grow(4097), "from 4K to 1P");
    catalog.must("alice", grow(1 << 50));
    catalog.must_not("alice", grow(4096), "shrinking");
    assert_eq!(catalog.volume(NEW).size, 1 << 50);
}

#[test]
fn a_volume_goes_to_the_named_disks_or_the_emptiest_that_is_served() {
    let mut catalog = Catalog::example();
    let placed = |catalog: &Catalog, disks: &[&str]| {
        let mut catalog = catalog.clone();
        catalog
            .change("alice", &create(NEW, "new", disks))
            .map(|()| catalog.volume(NEW).placement.devices().collect::<Vec<_>>())
    };
    catalog.must("alice", Change::GrowVolume { volume: ALICES, size: 2 << 30 });
    assert_eq!(placed(&catalog, &[]), Ok(vec![DISKS[1]]));
    assert_eq!(placed(&catalog, &["disk1", "disk0"]), Ok(vec![DISKS[1], DISKS[0]]));
    assert_refuses(placed(&catalog, &["disk0", "disk0"]), "given twice");
    assert_refuses(placed(&catalog, &["disk0"; 33]), "at most 32");
    assert_refuses(placed(&catalog, &["disk2"]), "no disk");
    catalog.must("admin", Change::RevokeMachine { name: name("server2") });
    assert_eq!(placed(&catalog, &[]), Ok(vec![DISKS[0]]));
    catalog.must("admin", Change::RevokeMachine { name: name("server1") });
    assert_refuses(placed(&catalog, &[]), "no disk can take");
}

#[test]
fn an_attached_volume_keeps_its_settings_and_is_not_deleted() {
    let mut catalog = Catalog::example();
    catalog.must_not(
        "bob",
        Change::SetSettings { volume: BOBS, strict: true, read_only: true },
        "detach it first",
    );
    catalog.must_not("bob", Change::DeleteVolume { volume: BOBS }, "detach it first");
}

#[test]
fn an_admin_deletes_only_what_a_revoked_tenant_left() {
    let mut catalog = Catalog::example();
    catalog.must("admin", Change::RevokeTenant { name: name("bob") });
    catalog.must_not("admin", Change::DeleteVolume { volume: ALICES }, "no volume");
    catalog.must_not("alice", Change::DeleteVolume { volume: BOBS }, "no volume");
    catalog.must("admin", Change::DeleteVolume { volume: BOBS });
    assert_eq!(DISKS.map(|id| catalog.device(id).unwrap().deleted.clone()), [vec![], vec![BOBS]]);
}

#[test]
fn a_new_volume_gets_its_tenants_limits() {
    let (mut catalog, carol) = (Catalog::example(), peer(&PrivateKey::random(), Role::Tenant));
    let limits = Limits { iops: 100, bandwidth: 200 };
    catalog.must("admin", Change::CreateTenant { name: name("carol"), key: carol.key(), limits });
    catalog.apply(&catalog.admit(&carol).unwrap(), &create(NEW, "new", &[])).unwrap();
    assert_eq!([NEW, ALICES].map(|id| catalog.volume(id).limits), [limits, Limits::default()]);
}

#[test]
fn neither_a_tenant_nor_a_disk_has_too_many_volumes() {
    let mut catalog = Catalog::example();
    let model = catalog.volume(ALICES).clone();
    let copy =
        |number| Volume { id: VolumeId::random(), name: name(&format!("copy{number}")), ..model.clone() };
    (2..MAX_VOLUMES).for_each(|number| catalog.volumes.insert(copy(number)));
    catalog.must("alice", create(VolumeId::random(), "last", &["disk0"]));
    catalog.must_not("alice", create(NEW, "new", &["disk1"]), "which is the limit");
    catalog.must_not("bob", create(NEW, "new", &["disk0"]), "all the volumes it can");
    catalog.must("bob", create(NEW, "new", &["disk1"]));
}

#[test]
fn a_full_list_takes_changes_but_no_new_host_and_stops_no_other_tenant() {
    let mut catalog = Catalog::example();
    let (alice, named) =
        (catalog.admit(&PEERS["alice"]).unwrap(), |number| set_host(ALICES, number, Some(HostRule::Named)));
    (0..MAX_HOSTS).for_each(|number| catalog.apply(&alice, &named(number)).unwrap());
    catalog.must_not("alice", named(MAX_HOSTS), "which is the limit");
    catalog.must("bob", set_host(BOBS, 1, authenticated()));
    catalog.must("alice", set_host(ALICES, 0, Some(HostRule::Denied)));
    catalog.must("alice", set_host(ALICES, 1, None));
    catalog.must("alice", named(MAX_HOSTS));
}

#[test]
fn a_quota_stops_every_way_to_grow_and_nothing_else() {
    let mut catalog = Catalog::example();
    let quota =
        |bytes| Change::SetTenant { name: name("alice"), limits: Limits::default(), quota: Some(bytes) };
    catalog.must("admin", quota(2 << 30));
    catalog.must_not(
        "alice",
        Change::GrowVolume { volume: ALICES, size: 3 << 30 },
        "3G in all, and its quota is 2G",
    );
    catalog.must_not("alice", create_as(NEW, "new", 2 << 30, Settings::default(), &[]), "quota");
    catalog.must("alice", create(NEW, "new", &[]));
    catalog.must("alice", Change::BeginImport { volume: NEW, replaces: None, resumable: false });
    let finish = |size| Change::FinishImport {
        volume: NEW,
        name: name("new"),
        size,
        replaces: None,
        attachment: None,
    };
    catalog.must_not("alice", finish(2 << 30), "quota");
    catalog.must("bob", Change::GrowVolume { volume: BOBS, size: 9 << 30 });

    catalog.must("admin", quota(4096));
    catalog.must("alice", finish(1 << 30));
    catalog.must("alice", attach(ALICES, "gateway1", false, false));
    catalog.must("alice", Change::DeleteVolume { volume: NEW });
}

#[test]
fn a_detached_volume_takes_any_name_that_its_tenant_does_not_use() {
    let (mut catalog, rename) =
        (Catalog::example(), |volume, to| Change::RenameVolume { volume, name: name(to) });
    let keys = catalog.keys_of(ALICES);
    catalog.must("alice", create(NEW, "new", &[]));
    catalog.must_not("alice", rename(ALICES, "new"), "already");
    catalog.must_not("bob", rename(BOBS, "other"), "detach it first");
    (0..2).for_each(|_| catalog.must("alice", rename(ALICES, "other")));
    catalog.must("alice", rename(NEW, "data"));
    assert_eq!((&catalog.volume(ALICES).name, catalog.keys_of(ALICES)), (&name("other"), keys));
    catalog.must_not("admin", Change::RemoveDevice { id: DISKS[1] }, r#""bob/data""#);
}
