//! Machines, tenants and disks.

use super::*;

#[test]
fn no_key_or_name_is_given_out_twice() {
    let mut catalog = Catalog::example();
    let enrol = |machine| Change::Enrol { machine };
    for taken in ["gateway1", "alice"] {
        catalog.must_not("admin", enrol(Machine { key: key(taken), ..machine("stranger") }), "belongs to");
        catalog.must_not("admin", create_tenant("carol", key(taken)), "belongs to");
        catalog.must_not("kbs", Change::RecoverTenant { name: name("bob"), key: key(taken) }, "belongs to");
    }
    catalog.must_not("admin", enrol(Machine { name: name("server1"), ..machine("stranger") }), "already");
    catalog.must_not("admin", enrol(Machine { role: Role::Admin, ..machine("server1") }), "already");
    catalog.must_not("admin", enrol(Machine { role: Role::Tenant, ..machine("stranger") }), "only a service");
    catalog.must_not("admin", create_tenant("alice", key("stranger")), "already");
    catalog.must_not("server2", Change::AddDevice { id: DISKS[0], name: None }, "another server");
    catalog.must_not(
        "server2",
        Change::AddDevice { id: DeviceId::random(), name: Some(name("disk0")) },
        "already",
    );
}

#[test]
fn a_revoked_machine_stays_out_and_its_successor_gets_its_disks() {
    let mut catalog = Catalog::example();
    catalog.must_not("admin", Change::RevokeMachine { name: name("admin") }, "cannot revoke itself");
    catalog.must("admin", Change::RevokeMachine { name: name("server1") });
    assert_refuses(catalog.admit(&PEERS["server1"]), "is revoked");
    assert_eq!(catalog.seen_by("gateway1").trust.revoked, [key("server1")].into());
    catalog.must_not("admin", Change::Enrol { machine: machine("server1") }, "belongs to");
    catalog
        .must("admin", Change::Enrol { machine: Machine { name: name("server1"), ..machine("stranger") } });
    assert_eq!(DISKS.map(|id| catalog.device(id).unwrap().server), [key("stranger"), key("server2")]);
    assert_refuses(catalog.admit(&PEERS["server1"]), "is revoked");
}

#[test]
fn a_revoked_tenant_is_detached_but_keeps_its_keys_for_a_recovery() {
    let mut catalog = Catalog::example();
    let keys = catalog.released_to("gateway2", BOBS).unwrap();
    catalog.must("admin", Change::RevokeTenant { name: name("bob") });
    assert_refuses(catalog.admit(&PEERS["bob"]), "is revoked");
    assert_refuses(catalog.released_to("gateway2", BOBS), "is attached to");
    catalog.must_not("admin", create_tenant("bob", key("bob")), "already");

    let successor = peer(&PrivateKey::random(), Role::Tenant);
    catalog.must("kbs", Change::RecoverTenant { name: name("bob"), key: successor.key() });
    assert_refuses(catalog.admit(&PEERS["bob"]), "not enrolled");
    catalog.apply(&catalog.admit(&successor).unwrap(), &attach(BOBS, "gateway2", false, false)).unwrap();
    assert_eq!(catalog.released_to("gateway2", BOBS), Ok(keys));
}

#[test]
fn a_disk_goes_only_once_it_is_empty_and_then_frees_its_name() {
    let mut catalog = Catalog::example();
    catalog.must_not("admin", Change::RemoveDevice { id: DISKS[0] }, "still holds 1 volume");
    catalog.must("alice", Change::DeleteVolume { volume: ALICES });
    catalog.must("admin", Change::RemoveDevice { id: DISKS[0] });
    let id = DeviceId::random();
    catalog.must("server2", Change::AddDevice { id, name: None });
    assert_eq!(catalog.device(id).unwrap().name, name("disk0"));
}

#[test]
fn a_huge_policy_is_refused() {
    let policy = serde_json::json!({ "local": vec![serde_json::json!({ "kind": "certificate" }); 4096] });
    let policy = serde_json::from_value(policy).unwrap();
    Catalog::example().must_not("alice", Change::SetPolicy { policy }, "at most 64 KiB");
}

#[test]
fn only_the_stores_owner_enrols_a_broker_or_changes_its_tpm() {
    let mut catalog = Catalog::example();
    let new = Machine { role: Role::Kbs, ..machine("stranger") };
    for machine in [new, Machine { attestation_key: Some(key("bob")), ..machine("kbs") }] {
        catalog.must_not("admin", Change::Enrol { machine: machine.clone() }, "may not");
        catalog.must("kbs", Change::Enrol { machine });
    }
}
