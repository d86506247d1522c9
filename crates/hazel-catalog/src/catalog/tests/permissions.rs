//! Who may make each change.

use super::*;

/// Every kind of change, with all who may make it in the example.
fn table(catalog: &Catalog) -> Vec<(Change, &'static [&'static str])> {
    let (attachment, limits) = (catalog.attachment(BOBS, "gateway2"), Limits { iops: 1, bandwidth: 2 });
    vec![
        (Change::Enrol { machine: machine("stranger") }, &["admin"]),
        (Change::RevokeMachine { name: name("gateway1") }, &["admin"]),
        (Change::Advertise { address: "[::1]:9".parse().ok() }, &["server1", "server2"]),
        (create_tenant("carol", Fingerprint([1; 32])), &["admin"]),
        (Change::RevokeTenant { name: name("bob") }, &["admin"]),
        (Change::RecoverTenant { name: name("bob"), key: Fingerprint([1; 32]) }, &["kbs"]),
        (needs_a_tpm(), &["admin", "alice", "bob"]),
        (Change::AddDevice { id: DeviceId::random(), name: None }, &["server1", "server2"]),
        (Change::RemoveDevice { id: SPARE }, &["admin", "server1"]),
        (Change::ConfirmFreed { device: DISKS[0], volumes: vec![NEW] }, &["server1"]),
        (create(VolumeId::random(), "more", &[]), &["alice", "bob"]),
        (Change::GrowVolume { volume: ALICES, size: 2 << 30 }, &["alice"]),
        (Change::SetSettings { volume: ALICES, strict: true, read_only: true }, &["alice"]),
        (Change::SetLimits { volume: ALICES, limits }, &["admin", "alice"]),
        (Change::SetTenant { name: name("alice"), limits, quota: None }, &["admin"]),
        (Change::Reserve { volume: ALICES, size: 1 << 40 }, &["alice"]),
        (Change::RenameVolume { volume: ALICES, name: name("other") }, &["alice"]),
        (Change::DeleteVolume { volume: ALICES }, &["alice"]),
        (set_host(ALICES, 1, authenticated()), &["alice"]),
        (set_host(BOBS, 0, None), &["bob"]),
        (attach(ALICES, "gateway1", false, false), &["alice"]),
        (attach(BOBS, "gateway1", false, true), &["bob"]),
        (Change::Detach { volume: BOBS, attachment }, &["bob"]),
        (Change::RotateKey { volume: BOBS, revision: 1 }, &["bob"]),
        (Change::ReturnKey { key: Key::random() }, &["gateway1", "gateway2"]),
        (Change::ConfirmKeys { volume: BOBS, revision: 1 }, &["gateway2"]),
        (Change::RetireKeys { volume: BOBS, revision: 1, attachment }, &["bob"]),
    ]
}

const SPARE: DeviceId = DeviceId::from_bytes([9; 16]);

fn example() -> Catalog {
    let mut catalog = Catalog::example();
    catalog.must("server1", Change::AddDevice { id: SPARE, name: None });
    catalog.must("alice", create(NEW, "gone", &["disk0"]));
    catalog.must("alice", Change::DeleteVolume { volume: NEW });
    catalog
}

#[test]
fn each_change_is_for_its_authors_alone() {
    let catalog = example();
    for (change, authors) in table(&catalog) {
        let allowed = PEERS.keys().filter(|who| catalog.clone().change(who, &change).is_ok());
        assert_eq!(allowed.copied().collect::<Vec<_>>(), authors, "{change:?}");
    }
}

#[test]
fn only_an_admin_ends_a_suspension_and_until_then_only_the_first_tenant_is_heard() {
    let mut catalog = example();
    catalog.await_restriction(u64::MAX - 1);
    let confirms = |who: &&&str| catalog.clone().change(who, &Change::ConfirmAccess {}).is_ok();
    assert_eq!(PEERS.keys().filter(confirms).collect::<Vec<_>>(), [&"admin"]);
    let grow = |volume| Change::GrowVolume { volume, size: 2 << 30 };
    catalog.must("alice", grow(ALICES));
    assert!(catalog.change("bob", &grow(BOBS)).is_err());
    catalog.must("admin", Change::ConfirmAccess {});
    catalog.must("bob", grow(BOBS));
}

#[test]
fn each_change_takes_effect_once_however_often_it_is_sent() {
    let catalog = example();
    for (change, authors) in table(&catalog) {
        let mut once = catalog.clone();
        once.must(authors[0], change.clone());
        let mut twice = once.clone();
        let names_a_revision = matches!(change, Change::RotateKey { .. } | Change::RetireKeys { .. });
        assert_eq!(twice.change(authors[0], &change).is_err(), names_a_revision, "{change:?}");
        // The catalog lacks no key, so it has no use for that one.
        let is_unwanted = matches!(change, Change::ReturnKey { .. });
        assert!((once == catalog) == is_unwanted && twice == once, "{change:?}");
    }
}

#[test]
fn another_tenants_volume_looks_like_none() {
    let mut catalog = Catalog::example();
    let changes: [fn(VolumeId) -> Change; 9] = [
        |volume| Change::GrowVolume { volume, size: 1 },
        |volume| Change::SetSettings { volume, strict: true, read_only: true },
        |volume| Change::RenameVolume { volume, name: name("other") },
        |volume| Change::DeleteVolume { volume },
        |volume| set_host(volume, 0, None),
        |volume| attach(volume, "gateway1", false, false),
        |volume| Change::Detach { volume, attachment: 0 },
        |volume| Change::RotateKey { volume, revision: 0 },
        |volume| Change::RetireKeys { volume, revision: 0, attachment: 0 },
    ];
    for change in changes {
        let [bobs, none] = [BOBS, NEW]
            .map(|id| catalog.change("alice", &change(id)).unwrap_err().message.replace(&id.to_string(), ""));
        assert_eq!(bobs, none);
    }
}

#[test]
fn a_key_counts_only_in_the_role_that_it_was_enrolled_for() {
    let (mut catalog, key) = (Catalog::example(), PrivateKey::random());
    let [tenant, admin] = [Role::Tenant, Role::Admin].map(|role| peer(&key, role));
    assert_refuses(catalog.admit(&tenant), "is not enrolled");
    assert_refuses(catalog.subject(key.public()), "is not enrolled");
    catalog.must("admin", create_tenant("carol", tenant.key()));
    assert_eq!(catalog.admit(&tenant).unwrap().name, name("carol"));
    assert_eq!(catalog.subject(key.public()).unwrap().role, Role::Tenant);
    assert_refuses(catalog.admit(&admin), "enrolled for the tenant role, not for admin");
}

#[test]
fn a_tenant_may_lower_its_volumes_limits_and_never_raise_them() {
    let mut catalog = Catalog::example();
    let set = |iops, bandwidth| Change::SetLimits { volume: ALICES, limits: Limits { iops, bandwidth } };
    catalog.must("admin", set(100, 0));
    catalog.must("alice", set(100, 5000));
    for raised in [set(101, 5000), set(0, 5000), set(50, 5001), set(50, 0)] {
        catalog.must_not("alice", raised, "only an admin");
    }
    assert_eq!(catalog.volume(ALICES).limits, Limits { iops: 100, bandwidth: 5000 });
}
