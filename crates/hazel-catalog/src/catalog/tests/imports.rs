//! Imports, which take effect at once or not at all.

use super::*;

/// Bob's import, through `gateway1`, which is to replace his volume.
fn importing(catalog: &mut Catalog, id: VolumeId, replaces: VolumeId) {
    let attachment = Attachment { automatic: true, ..Attachment::new(key("gateway1"), false, Vec::new()) };
    catalog.must("bob", create(id, "part", &["disk0"]));
    catalog.must("bob", Change::BeginImport { volume: id, replaces: Some(replaces), resumable: false });
    catalog.must("bob", Change::Attach { volume: id, attachment, takeover: false });
}

fn finish(catalog: &Catalog, volume: VolumeId, replaces: VolumeId) -> Change {
    let attachment = Some(catalog.attachment(replaces, "gateway2"));
    Change::FinishImport { volume, name: name("data"), size: 4096, replaces: Some(replaces), attachment }
}

#[test]
fn a_finished_import_has_its_own_keys_and_all_else_of_the_volume_that_it_replaces() {
    let mut catalog = Catalog::example();
    catalog.must("admin", Change::SetLimits { volume: BOBS, limits: Limits { iops: 5, bandwidth: 6 } });
    let first = catalog.volume(BOBS).clone();
    for (old, new) in [(BOBS, NEW), (NEW, VolumeId::from_bytes([6; 16]))] {
        importing(&mut catalog, new, old);
        assert_eq!(catalog.volume(new).limits, first.limits);
        let (keys, change) = (catalog.keys_of(new), finish(&catalog, new, old));
        for _ in 0..2 {
            catalog.must("bob", change.clone());
            let expected = Volume {
                id: new,
                placement: Placement::on(DISKS[0]),
                key_domain: hazel_core::KeyDomain::of(DISKS[0]),
                known_as: Some(BOBS),
                ..first.clone()
            };
            assert_eq!(Vec::from_iter(catalog.volumes.iter().skip(1)), [&expected]);
            assert!(
                catalog.keys_of(new) == keys && !catalog.salts.contains_key(&old) && catalog.is_deleted(old)
            );
        }
        catalog.must("gateway2", Change::AbandonImport { volume: new });
        assert_eq!(catalog.keys_of(new), keys, "a finished import cannot be abandoned");
    }
    assert!(Catalog::decode(&catalog.encode()) == Some(catalog.clone()));
    catalog.must("server2", Change::ConfirmFreed { device: DISKS[1], volumes: vec![BOBS] });
    catalog.must_not("alice", create(BOBS, "same NQN", &[]), "is taken");
}

#[test]
fn an_import_replaces_only_its_tenants_volume_and_only_as_it_was() {
    let mut catalog = Catalog::example();
    importing(&mut catalog, NEW, BOBS);
    let change = finish(&catalog, NEW, BOBS);
    let detached = |replaces| Change::FinishImport {
        volume: NEW,
        name: name("data"),
        size: 4096,
        replaces,
        attachment: None,
    };
    catalog.must_not("alice", detached(Some(ALICES)), "abandoned");
    catalog.must_not("bob", detached(Some(ALICES)), "deleted or replaced");
    catalog.must_not("bob", detached(Some(BOBS)), "attached or detached");
    catalog.must_not("bob", detached(None), "was made meanwhile");
    catalog.must_not(
        "bob",
        Change::BeginImport { volume: NEW, replaces: Some(ALICES), resumable: false },
        "no volume",
    );
    catalog.must_not(
        "bob",
        Change::BeginImport { volume: BOBS, replaces: None, resumable: false },
        "detach it first",
    );
    catalog.must_not("bob", attach(NEW, "gateway1", false, false), "has not finished");
    catalog.must("bob", Change::Detach { volume: BOBS, attachment: catalog.attachment(BOBS, "gateway2") });
    catalog.must_not("bob", change, "attached or detached");
    catalog.must("bob", Change::SetSettings { volume: BOBS, strict: false, read_only: true });
    catalog.must_not("bob", detached(Some(BOBS)), "settings");
}

#[test]
fn an_import_goes_when_it_is_abandoned_or_loses_its_gateway() {
    let mut catalog = Catalog::example();
    importing(&mut catalog, NEW, BOBS);
    let abandon = Change::AbandonImport { volume: NEW };
    let allowed = PEERS.keys().filter(|who| catalog.clone().change(who, &abandon).is_ok());
    assert_eq!(allowed.copied().collect::<Vec<_>>(), ["bob", "gateway1"]);
    let detach = Change::Detach { volume: NEW, attachment: catalog.attachment(NEW, "gateway1") };
    for (who, change) in
        [("gateway1", abandon), ("bob", detach), ("admin", Change::RevokeTenant { name: name("bob") })]
    {
        let mut catalog = catalog.clone();
        catalog.must(who, change);
        assert_eq!(catalog.volumes.iter().map(|it| it.id).collect::<Vec<_>>(), [ALICES, BOBS]);
        assert!(catalog.is_deleted(NEW) && !catalog.salts.contains_key(&NEW));
    }
}
