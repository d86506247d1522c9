//! Nothing of one tenant's volume is open to another.

use futures_lite::future::block_on;
use hazel_catalog::{Attachment, Change};
use hazel_control::Role;
use hazel_core::VolumeId;
use hazel_nvmf::target::HostRule;
use hazel_nvmf::{Credentials, Secret};

use crate::deployment::{attach, create_volume, key, machine};
use crate::served::{Served, assert_refused};

const NOT_ITS_OWN: &str = "that this credential may change";

fn set_host(volume: VolumeId, rule: Option<HostRule>) -> Change {
    Change::SetHost { volume, host: "nqn.2026-01.test:host".parse().unwrap(), rule }
}

fn authenticated() -> HostRule {
    HostRule::Authenticated(Credentials::new(Secret::random(), Secret::random()).unwrap())
}

#[test]
fn a_tenant_lists_only_its_own_volumes() {
    let served = Served::new();
    let (other, own) = (served.add_tenant("other"), VolumeId::random());
    block_on(other.apply([create_volume(own, "data")])).unwrap();
    for (broker, volume) in [(other, own), (served.client(Role::Tenant), served.deployment.volume)] {
        let view = block_on(broker.view()).unwrap();
        assert!(view.volumes.iter().map(|it| it.id).eq([volume]) && view.tenants.len() == 1, "{view:?}");
        assert_eq!(block_on(broker.unsaved_volumes()), Ok([volume].into()));
    }
}

#[test]
fn neither_another_tenant_nor_its_gateway_attaches_a_volume_or_gets_its_keys() {
    let served = Served::new();
    let (deployment, volume) = (&served.deployment, served.deployment.volume);
    let (other, own) = (served.add_tenant("other"), VolumeId::random());
    let gateway = deployment.issue(&deployment.new_files("second", Role::Local), Role::Local);
    served.apply(Role::Admin, Change::Enrol { machine: machine("second", &gateway) });
    block_on(other.apply([create_volume(own, "data"), attach(own, &gateway)])).unwrap();
    let (theirs, before) =
        (served.connect(&gateway), block_on(served.client(Role::Admin).view()).unwrap().volumes);

    for author in [&other, &theirs, &served.client(Role::Admin)] {
        for takeover in [false, true] {
            let attachment = Attachment::new(key(&gateway), true, Vec::new());
            assert_refused(author.apply([Change::Attach { volume, attachment, takeover }]), NOT_ITS_OWN);
        }
        assert_refused(
            author.apply([Change::Detach { volume, attachment: before.first().unwrap().attachments[0].id }]),
            NOT_ITS_OWN,
        );
    }
    assert_refused(other.apply([create_volume(volume, "same ID")]), "is taken");
    let mixed = [Change::GrowVolume { volume: own, size: 1 << 40 }, attach(volume, &gateway)];
    assert_refused(other.apply(mixed), NOT_ITS_OWN);
    assert_eq!(block_on(served.client(Role::Admin).view()).unwrap().volumes, before);

    assert_refused(other.volume_keys(volume), "the tenant role may not");
    assert_refused(theirs.volume_keys(volume), "is attached to machine \"second\"");
    assert!(block_on(theirs.view()).unwrap().volumes.iter().map(|it| it.id).eq([own]));
    assert_ne!(
        block_on(theirs.volume_keys(own)).unwrap(),
        block_on(served.client(Role::Local).volume_keys(volume)).unwrap()
    );
    assert_eq!(served.audited_refusal(NOT_ITS_OWN)["name"], "other");
}

#[test]
fn only_its_tenant_changes_a_volumes_hosts_and_only_its_gateway_sees_them_too() {
    let served = Served::new();
    let (volume, rule) = (served.deployment.volume, authenticated());
    served.apply(Role::Tenant, set_host(volume, Some(rule.clone())));
    let [tenant, local, remote, admin] =
        [Role::Tenant, Role::Local, Role::Remote, Role::Admin].map(|it| served.client(it));
    let other = served.add_tenant("other");
    for author in [&other, &local, &remote, &admin] {
        for rule in [None, Some(HostRule::Denied), Some(authenticated())] {
            assert_refused(author.apply([set_host(volume, rule)]), NOT_ITS_OWN);
        }
    }
    for (broker, sees) in [(tenant, true), (local, true), (remote, false), (admin, false), (other, false)] {
        let rules = block_on(broker.view())
            .unwrap()
            .volumes
            .iter()
            .flat_map(|it| it.hosts.values().cloned())
            .collect::<Vec<_>>()
            .into_iter();
        assert!(rules.eq(sees.then(|| rule.clone())));
    }
    assert!(matches!(&served.audited("host_changed")[..], [record] if !record.to_string().contains("DHHC")));
}
