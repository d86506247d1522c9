//! What each role sees.

use super::*;

fn names<'a>(names: impl Iterator<Item = &'a Name>) -> String {
    names.map(Name::as_str).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_sees_what_it_needs_and_no_more() {
    const ALL: &str = "kbs admin gateway1 gateway2 server1 server2";
    const SERVICES: &str = "kbs gateway1 gateway2 server1 server2";
    let catalog = Catalog::example();
    for (who, tenants, machines, devices, volumes, hosts) in [
        ("kbs", "alice bob", ALL, "disk0 disk1", &[ALICES, BOBS][..], 0),
        ("admin", "alice bob", ALL, "disk0 disk1", &[ALICES, BOBS], 0),
        ("alice", "alice", SERVICES, "disk0 disk1", &[ALICES], 1),
        ("bob", "bob", SERVICES, "disk0 disk1", &[BOBS], 1),
        ("gateway1", "", "gateway1", "", &[], 0),
        ("gateway2", "bob", "gateway2 server2", "disk1", &[BOBS], 1),
        ("server1", "alice", "server1", "disk0", &[ALICES], 0),
    ] {
        let view = catalog.seen_by(who);
        assert_eq!(names(view.tenants.iter().map(|it| &it.name)), tenants, "{who}");
        assert_eq!(names(view.machines.iter().map(|it| &it.name)), machines, "{who}");
        assert_eq!(names(view.devices.iter().map(|it| &it.name)), devices, "{who}");
        assert_eq!(view.volumes.iter().map(|it| it.id).collect::<Vec<_>>(), volumes, "{who}");
        assert_eq!(view.volumes.iter().map(|it| it.hosts.len()).sum::<usize>(), hosts, "{who}");
    }
}

#[test]
fn only_its_server_and_the_owners_hear_of_a_deleted_volume() {
    let mut catalog = Catalog::example();
    catalog.must("alice", create(NEW, "gone", &["disk1"]));
    catalog.must("alice", Change::DeleteVolume { volume: NEW });
    let hears =
        |who: &&str| *who != "stranger" && catalog.seen_by(who).devices.iter().any(|it| it.deleted == [NEW]);
    assert_eq!(PEERS.keys().copied().filter(hears).collect::<Vec<_>>(), ["admin", "kbs", "server2"]);
}

#[test]
fn a_tenants_policy_withholds_its_own_volumes_only() {
    let mut catalog = Catalog::example();
    catalog.must("alice", attach(ALICES, "gateway2", false, false));
    catalog.must("bob", needs_a_tpm());
    let view = catalog.seen_by("gateway2");
    assert_eq!(Vec::from_iter(view.volumes.iter()), [catalog.volume(ALICES)]);
    assert_eq!(view.trust, Trust::default());
    let cause = catalog.released_to("gateway2", BOBS).unwrap_err().message;
    assert!(cause.contains("withheld by its tenant") && cause.contains("expected tpm"), "{cause}");
    assert_eq!(view.withheld, [cause]);
    catalog.released_to("gateway2", ALICES).unwrap();
}

#[test]
fn the_deployments_policy_shuts_a_machine_out_and_reaches_all_others() {
    let mut catalog = Catalog::example();
    catalog.must("admin", needs_a_tpm());
    assert_refuses(catalog.admit(&PEERS["gateway2"]), "expected tpm");
    assert!(catalog.seen_by("server2").trust.admit(&PEERS["gateway2"]).is_err());
    assert_eq!(catalog.seen_by("bob").tenants[0].policy, Policy::default());
}

#[test]
fn a_view_of_one_volume_has_only_that_and_its_disks() {
    let catalog = Catalog::example();
    let seen = |who: &str, called: &str| {
        let view = catalog.view_of_volume(&catalog.admit(&PEERS[who]).unwrap(), &name(called));
        (
            Vec::from_iter(view.volumes.iter().map(|it| it.id)),
            Vec::from_iter(view.devices.iter().map(|it| it.id)),
        )
    };
    for called in ["data", "bob/data", &BOBS.to_string()] {
        assert_eq!(seen("bob", called), (vec![BOBS], vec![DISKS[1]]));
    }
    assert_eq!(seen("admin", "data").0, [ALICES, BOBS]);
    assert_eq!(seen("alice", "bob/data"), (vec![], vec![]));
}

#[test]
fn updates_and_records_carry_each_change_and_nothing_else() {
    let mut catalog = Catalog::example();
    catalog.count_merge(1);
    for (who, change, volumes_touched) in [
        ("alice", create(NEW, "new", &["disk1"]), 1),
        ("alice", attach(NEW, "gateway2", false, false), 1),
        ("alice", attach(ALICES, "gateway2", false, false), 1),
        ("bob", needs_a_tpm(), 1),
        ("admin", Change::RevokeTenant { name: name("alice") }, 2),
        ("admin", Change::DeleteVolume { volume: ALICES }, 1),
    ] {
        let old = catalog.clone();
        catalog.must(who, change);
        catalog.count_change(&old, 1);
        assert!(
            Catalog::from_records(Some(&old), catalog.records_since(Some(&old))).as_ref() == Some(&catalog)
        );
        assert!(Catalog::from_records(None, catalog.records_since(None)).as_ref() == Some(&catalog));
        for who in ["admin", "gateway1", "gateway2", "server1", "server2"] {
            let before = old.seen_by(who);
            let update = ViewUpdate::between(
                Some(&before),
                &catalog.view_after(&catalog.admit(&PEERS[who]).unwrap(), &before),
            );
            assert!(update.volumes.len() <= volumes_touched, "{who}");
            assert_eq!(update.clone().apply_to(Some(&View { revision: 1, ..before.clone() })), None);
            assert_eq!(update.apply_to(Some(&before)), Some(catalog.seen_by(who)), "{who}");
        }
    }
}
